"""Global amaxes, collectives, and the partitioning of kernels over a mesh.

Only `global_amax` is public.
"""

from pallas_te.sharding.amax import global_amax

__all__ = ["global_amax"]
