"""The Vulkan instance, and what each physical device can do."""

import mmap
import os
from functools import cache
from typing import Any, Literal, NamedTuple

from dllama.backends.vulkan import validation
from dllama.backends.vulkan.api import Handle, create, ffi, lib, listed, vk
from dllama.errors import DllamaError, UsageError

PORTABLE, DOT, MATRIX, FRAGMENTS = "portable", "dot", "matrix", "fragments"
MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
ROBUSTNESS_EXTENSION = "VK_EXT_pipeline_robustness"
HOST_MEMORY_EXTENSION = "VK_EXT_external_memory_host"
VULKAN_1_1, VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 1, 0), vk.VK_MAKE_VERSION(1, 3, 0)
_PORTABILITY = "VK_KHR_portability_enumeration"  # MoltenVK is listed only on request
_KINDS: dict[int, Literal["discrete", "software"]] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_LARGEST_BINDING = 1 << 30  # every device can allocate this much at once
_ASSUMED_CORES = {"discrete": 32, "integrated": 8, "software": 2}


class MatrixShape(NamedTuple):
    """The device's cooperative product, (m x k) times (k x n), and the subgroup that does it."""

    m: int
    n: int
    k: int
    subgroup_size: int


FRAGMENT_SHAPE = MatrixShape(16, 16, 16, 32)  # whose layout, on NVIDIA, fragments.glsl describes
_NVIDIA = 0x10DE


def _text(characters: Handle) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def _extensions(function: Any, *arguments: Handle) -> set[str]:
    found = listed(function, "VkExtensionProperties", *arguments, ffi.NULL)
    return {_text(extension.extensionName) for extension in found}


def _function(instance: Handle, name: str) -> Any:
    return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))


@cache
def _validation_callback() -> Handle:
    def note(severity: int, kinds: int, data: Handle, user: Handle) -> int:
        validation.messages.append(_text(data.pMessage))
        return 0

    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", note)


def _create_instance() -> Handle:
    if "MESA_VK_DEVICE_SELECT" not in os.environ:
        # Mesa's layer looks for a display, and complains on standard error if there is none.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    extensions = list({_PORTABILITY} & _extensions(lib.vkEnumerateInstanceExtensionProperties))
    fields = {
        "flags": vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        "pApplicationInfo": vk.VkApplicationInfo(pApplicationName="dllama", apiVersion=VULKAN_1_3),
    }
    validation.active = validation.requested and any(
        _text(layer.layerName) == validation.LAYER
        for layer in listed(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
    )
    if not validation.active:
        return create("Instance", ppEnabledExtensionNames=extensions, **fields)
    # Without this, newer layers do not look at what shaders read and write.
    os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
    synchronization = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
    instance = create(
        "Instance",
        pNext=vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=[synchronization]),
        ppEnabledLayerNames=[validation.LAYER],
        ppEnabledExtensionNames=[*extensions, "VK_EXT_debug_utils", "VK_EXT_validation_features"],
        **fields,
    )
    messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
    )
    messenger.pfnUserCallback = _validation_callback()
    _function(instance, "vkCreateDebugUtilsMessengerEXT")(
        instance, ffi.addressof(messenger), ffi.NULL, ffi.new("VkDebugUtilsMessengerEXT*")
    )
    return instance


class Adapter:
    """A physical device with Vulkan 1.1 or later."""

    def __init__(self, instance: Handle, handle: Handle, index: int) -> None:
        self._instance, self.handle, self.index = instance, handle, index
        self._general = vk.vkGetPhysicalDeviceProperties(handle)
        self.limits = self._general.limits
        self.name: str = self._general.deviceName
        self.kind: Literal["discrete", "integrated", "software"] = _KINDS.get(
            self._general.deviceType, "integrated"
        )
        self.extensions = _extensions(lib.vkEnumerateDeviceExtensionProperties, handle)
        self.memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
        local = {
            index: heap.size
            for index, heap in enumerate(self.memory.memoryHeaps[0 : self.memory.memoryHeapCount])
            if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
        }
        self.heap = max(local, key=lambda index: local[index])
        self.memory_bytes: int = local[self.heap]
        self.can_skip_bounds_checks = ROBUSTNESS_EXTENSION in self.extensions and bool(
            self._features("PipelineRobustnessFeaturesEXT").pipelineRobustness
        )
        self.can_borrow = HOST_MEMORY_EXTENSION in self.extensions and (
            self._properties("ExternalMemoryHostPropertiesEXT").minImportedHostPointerAlignment
            <= mmap.PAGESIZE
        )
        self.binding_bytes: int = min(self.limits.maxStorageBufferRange, _LARGEST_BINDING)
        self.matrix_shape: MatrixShape | None = None
        self.tiers: tuple[str, ...] = (PORTABLE,)
        if self._general.apiVersion >= VULKAN_1_3 and self._has_fast_dot():
            self.matrix_shape = self._find_matrix_shape()
            self.tiers = (MATRIX, DOT, PORTABLE) if self.matrix_shape else (DOT, PORTABLE)
        if self.matrix_shape == FRAGMENT_SHAPE and self._general.vendorID == _NVIDIA:
            self.tiers = (FRAGMENTS, *self.tiers)

    @property
    def model(self) -> list[object]:
        return [self.name, self._general.vendorID, self._general.deviceID]

    @property
    def identity(self) -> list[object]:
        """Changes with the device's model and its driver."""
        general = self._general
        return [*self.model, general.driverVersion, bytes(general.pipelineCacheUUID).hex()]

    @property
    def uuid(self) -> str:
        """Of this very device, in every process."""
        return bytes(self._properties("IDProperties").deviceUUID).hex()

    def free_bytes(self) -> int:
        if "VK_EXT_memory_budget" not in self.extensions:
            return self.memory_bytes
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        chain = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget)
        lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, ffi.addressof(chain))
        return max(0, int(budget.heapBudget[self.heap] - budget.heapUsage[self.heap]))

    def cores(self) -> int:
        """Only NVIDIA and AMD say how many they have."""
        if "VK_NV_shader_sm_builtins" in self.extensions:
            return int(self._properties("ShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if "VK_AMD_shader_core_properties" in self.extensions:
            amd = self._properties("ShaderCorePropertiesAMD")
            arrays = amd.shaderEngineCount * amd.shaderArraysPerEngineCount
            return int(arrays * amd.computeUnitsPerShaderArray)
        return _ASSUMED_CORES[self.kind]

    def _properties(self, name: str) -> Any:
        wanted = getattr(vk, f"VkPhysicalDevice{name}")()
        chain = vk.VkPhysicalDeviceProperties2(pNext=wanted)
        lib.vkGetPhysicalDeviceProperties2(self.handle, ffi.addressof(chain))
        return wanted

    def _features(self, name: str) -> Any:
        wanted = getattr(vk, f"VkPhysicalDevice{name}")()
        chain = vk.VkPhysicalDeviceFeatures2(pNext=wanted)
        lib.vkGetPhysicalDeviceFeatures2(self.handle, ffi.addressof(chain))
        return wanted

    def _has_fast_dot(self) -> bool:
        """Vulkan 1.3 always has the instruction, but some GPUs only emulate it."""
        properties = self._properties("Vulkan13Properties")
        return self.kind == "software" or bool(
            properties.integerDotProduct4x8BitPackedSignedAccelerated
        )

    def _find_matrix_shape(self) -> MatrixShape | None:
        sizes = self._properties("Vulkan13Properties")
        needed = vk.VK_SUBGROUP_FEATURE_VOTE_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        if not (
            MATRIX_EXTENSION in self.extensions
            and self._features("CooperativeMatrixFeaturesKHR").cooperativeMatrix
            and self._features("Vulkan12Features").shaderFloat16
            and sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and self._properties("SubgroupProperties").supportedOperations & needed == needed
        ):
            return None
        offered = listed(
            _function(self._instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
            sType=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        subgroup_size = min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        shapes = [
            MatrixShape(shape.MSize, shape.NSize, shape.KSize, subgroup_size)
            for shape in offered
            if shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and shape.AType == shape.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and {shape.MSize, shape.NSize, shape.KSize} <= {8, 16}
        ]
        return max(shapes, default=None)


@cache
def adapters() -> tuple[Adapter, ...]:
    try:
        instance = _create_instance()
    except DllamaError:  # no driver
        return ()
    usable = [
        handle
        for handle in listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance)
        if vk.vkGetPhysicalDeviceProperties(handle).apiVersion >= VULKAN_1_1
    ]
    return tuple(Adapter(instance, handle, index) for index, handle in enumerate(usable))


def find_adapter(index: int) -> Adapter:
    if not 0 <= index < len(adapters()):
        raise UsageError(f"there is no Vulkan device {index}: `dllama devices` lists them")
    return adapters()[index]
