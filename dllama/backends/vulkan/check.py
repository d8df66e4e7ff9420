"""Checks a device's shader tiers at its first use: some drivers return garbage silently."""

import sys
from functools import partial

from dllama.backends.check import find_fault
from dllama.backends.vulkan.adapter import find_adapter
from dllama.backends.vulkan.pipelines import manifest
from dllama.backends.vulkan.program import VulkanProgram
from dllama.errors import DllamaError
from dllama.storage import recall, remember

_KIND = "gpu-checks"


def trusted_tier(index: int) -> str:
    """The best tier that passes the short check, run once for a device, driver and release."""
    adapter = find_adapter(index)
    key = [adapter.identity, manifest()["sources"]]
    tier = recall(_KIND, key, str)
    if tier in adapter.tiers:
        return tier
    for tier in adapter.tiers:
        fault = find_fault(partial(VulkanProgram, index=index, tier=tier), thorough=False)
        if not fault:
            remember(_KIND, key, tier)
            return tier
        if tier != adapter.tiers[-1]:
            print(f"{adapter.name}: not using the {tier} shaders ({fault})", file=sys.stderr)
    raise DllamaError(
        f"{adapter.name} fails its check ({fault}): update its driver, or pass --accelerator 0"
    )
