"""The cast kernels."""
