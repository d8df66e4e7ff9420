"""Run an LLM across CPU threads, GPUs and machines."""
