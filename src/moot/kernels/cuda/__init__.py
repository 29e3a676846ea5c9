"""Triton kernels, cuBLAS matrix products, and a CUDA graph for each shape of step."""
