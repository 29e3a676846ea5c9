"""The same few operations three times: reference (PyTorch), cpu (Numba) and cuda (Triton)."""
