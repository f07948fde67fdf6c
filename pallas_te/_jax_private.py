"""Every import from `jax._src`, so that a JAX upgrade has one file to break."""

from jax._src import callback
from jax._src import compiler as xla_compiler
from jax._src.cudnn import fused_attention_stablehlo as cudnn_attention
from jax._src.dispatch import runtime_tokens
from jax._src.lib import xla_client
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import primitives as gpu_primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax._src.sharding_impls import parse_flatten_op_sharding

__all__ = [
    "callback",
    "cudnn_attention",
    "gpu_callbacks",
    "gpu_primitives",
    "jaxpr_interpret",
    "parse_flatten_op_sharding",
    "runtime_tokens",
    "shared_memory",
    "thread_map",
    "xla_client",
    "xla_compiler",
]
