"""Sum, softmax and LayerNorm with every intermediate value rounded to a `MiniFloat`."""

from pallas_te.ops.emulation.functions import layer_norm, softmax, sum

__all__ = ["layer_norm", "softmax", "sum"]
