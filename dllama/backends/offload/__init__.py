"""The CPU backend with its matmuls sent to a small driver: Kompute, OpenCL or HIP."""
