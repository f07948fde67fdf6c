"""The same layers for both Flax APIs: `from pallas_te.layers import nnx, linen`."""

from pallas_te.layers import linen, nnx

__all__ = ["linen", "nnx"]
