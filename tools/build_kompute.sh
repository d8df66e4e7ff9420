#!/bin/sh
# Builds Kompute's `kp` without the downloads that its own build makes, and installs it.
# Usage: tools/build_kompute.sh PYTHON [flags for pip install]
# Needs cmake, g++, and the headers of fmt and Vulkan (Debian: libfmt-dev libvulkan-dev).
set -eu
python=${1:?usage: $0 PYTHON [flags for pip install]}
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# kp asks for NumPy 1 only because its own pybind11 is too old for NumPy 2.
"$python" -m pip install --quiet --target "$work" "pybind11>=2.12,<3"

cat > "$work/offline.cmake" <<END
foreach(part SPDLOG FMT GOOGLE_TEST PYBIND11 VULKAN_HEADER)
    set(KOMPUTE_OPT_USE_BUILT_IN_\${part} OFF CACHE BOOL "" FORCE)
endforeach()
set(KOMPUTE_OPT_INSTALL OFF CACHE BOOL "" FORCE)
set(KOMPUTE_OPT_DISABLE_VK_DEBUG_LAYERS ON CACHE BOOL "" FORCE)
set(pybind11_DIR "$work/pybind11/share/cmake/pybind11" CACHE PATH "" FORCE)
set(PYTHON_EXECUTABLE "$("$python" -c 'import sys; print(sys.executable)')" CACHE PATH "" FORCE)
# Most of the build's time would go to parsing vulkan.hpp for each file, and to optimising.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "" FORCE)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0 CACHE STRING "" FORCE)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF CACHE BOOL "" FORCE)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "" FORCE)
END

"$python" -m pip download --quiet --no-deps --no-binary kp --dest "$work" kp==0.9.0
tar -xzf "$work/kp-0.9.0.tar.gz" -C "$work"

# kp makes a fence for each submission, which takes NVIDIA's driver half a millisecond, and sleeps
# on it. Keep one fence, and poll it for a while first.
sequence="$work/kp-0.9.0/src/Sequence.cpp"
signalled="mDevice->getFenceStatus(mFence) != vk::Result::eNotReady"
sed -e 's/this->mFence = this->mDevice->createFence/if (!this->mFence) &/' \
    -e '/^    this->mDevice->destroy($/{N;s/.*mFence.*/this->mDevice->resetFences(this->mFence);/;}' \
    -e 's/^    if (this->mFreeCommandBuffer) {/mDevice->destroyFence(mFence); mFence = nullptr; &/' \
    -e 's/^    vk::Result result =$/for (int i = 0; i < 20000; i++) { if ('"$signalled"') break; } &/' \
    "$sequence" > "$work/patched.cpp"
mv "$work/patched.cpp" "$sequence"

# kp takes the first memory that the host can see. On a graphics card that is uncached, and reading a
# result from it takes longer than the product. Take cached memory where there is some.
cat > "$work/prefer_cached.inc" <<END
    auto cached = memoryPropertyFlags | vk::MemoryPropertyFlagBits::eHostCached;
    if (memoryPropertyFlags & vk::MemoryPropertyFlagBits::eHostVisible)
        for (uint32_t i = 0; i < memoryProperties.memoryTypeCount; i++)
            if ((memoryRequirements.memoryTypeBits >> i & 1) &&
                (memoryProperties.memoryTypes[i].propertyFlags & cached) == cached)
                memoryPropertyFlags = cached;
END
tensor="$work/kp-0.9.0/src/Tensor.cpp"
sed "/^    bool memoryTypeIndexFound = false;/r $work/prefer_cached.inc" "$tensor" > "$work/patched.cpp"
mv "$work/patched.cpp" "$tensor"

CMAKE_TOOLCHAIN_FILE="$work/offline.cmake" "$python" -m pip install --no-deps "$@" "$work/kp-0.9.0"
