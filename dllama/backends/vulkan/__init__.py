"""Runs a shard on a GPU. Only `devices` and `validation` can be imported without Vulkan."""
