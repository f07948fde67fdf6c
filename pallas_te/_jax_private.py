"""Every import from `jax._src` but the interpreter's, so that a JAX upgrade has few files to break."""

from jax._src import compiler as xla_compiler
from jax._src.core import get_axis_env, remove_explicit_mesh_axis_names
from jax._src.cudnn import fused_attention_stablehlo as cudnn_attention
from jax._src.lib import xla_client
from jax._src.sharding_impls import parse_flatten_op_sharding

__all__ = [
    "cudnn_attention",
    "get_axis_env",
    "parse_flatten_op_sharding",
    "remove_explicit_mesh_axis_names",
    "xla_client",
    "xla_compiler",
]
