"""The same layers for both Flax APIs: `from pallas_te.layers import nnx, linen`."""

from pallas_te.layers import linen, nnx
from pallas_te.layers.conversion import conversion_table, convert
from pallas_te.layers.lora import add_lora, merge_lora

__all__ = ["add_lora", "conversion_table", "convert", "linen", "merge_lora", "nnx"]
