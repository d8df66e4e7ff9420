"""The CPU backend: a small C core, and the Python that lays out its memory and its ops."""
