"""Compiles for an H100 or a B200 on a machine without one, and reads the result. Needs the `offline` extra."""

from pallas_te.offline.compiler import compile_for_gpu
from pallas_te.offline.topology import gpu_mesh

__all__ = ["compile_for_gpu", "gpu_mesh"]
