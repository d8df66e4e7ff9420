"""The switch for Khronos's validation layer, which the tests set before they first use Vulkan."""

LAYER = "VK_LAYER_KHRONOS_validation"

requested = False
active = False  # it was requested, and is installed
messages: list[str] = []
