"""NNX layers.

As in Flax, `dtype` is the compute dtype, `param_dtype` the stored one, and initializers wrapped
in `nnx.with_partitioning` carry sharding annotations. `dtype` and `recipe` default to `autocast`'s.
Calls take `out_sharding` and, inside `shard_map`, the axis arguments of `pallas_te.dense`.
"""

from pallas_te.layers._attention import AttentionConfig
from pallas_te.layers._cache import KVCache
from pallas_te.layers.nnx.attention import MultiHeadAttention, TransformerLayer
from pallas_te.layers.nnx.basic import (
    TRAINED,
    Dense,
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    RMSNorm,
    ScalingState,
)
from pallas_te.layers.nnx.moe import MoE, SelectionBias
from pallas_te.layers.nnx.running_bound import RunningBound
from pallas_te.layers.nnx.sequential import Activation, Bias, Quantize, Sequential
from pallas_te.numerics.running import BoundConfig
from pallas_te.ops.moe.routing import MoEConfig, Routing

__all__ = [
    "TRAINED",
    "Activation",
    "AttentionConfig",
    "Bias",
    "BoundConfig",
    "Dense",
    "DenseGeneral",
    "KVCache",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MoE",
    "MoEConfig",
    "MultiHeadAttention",
    "Quantize",
    "RMSNorm",
    "Routing",
    "RunningBound",
    "ScalingState",
    "SelectionBias",
    "Sequential",
    "TransformerLayer",
]
