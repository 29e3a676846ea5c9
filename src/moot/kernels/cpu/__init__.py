"""Vectorised, threaded kernels, compiled for the host by Numba."""
