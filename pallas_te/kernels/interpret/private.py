"""The interpreter's imports from `jax._src`. A JAX upgrade that breaks them breaks only backend `"interpret"`."""

from jax._src import callback
from jax._src.dispatch import runtime_tokens
from jax._src.lib import xla_client
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import primitives as gpu_primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory

__all__ = [
    "callback",
    "gpu_callbacks",
    "gpu_primitives",
    "jaxpr_interpret",
    "runtime_tokens",
    "shared_memory",
    "thread_map",
    "xla_client",
]
