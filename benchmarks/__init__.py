"""Benchmarks against llama.cpp. Run them from the repository: `python -m benchmarks.compare`."""
