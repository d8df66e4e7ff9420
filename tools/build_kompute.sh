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

CMAKE_TOOLCHAIN_FILE="$work/offline.cmake" "$python" -m pip install --no-deps "$@" kp==0.9.0
