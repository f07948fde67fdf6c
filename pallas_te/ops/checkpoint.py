"""Policies for `jax.checkpoint` that know this library's products. JAX's own see only `lax.dot_general`."""

import math
from collections.abc import Callable
from typing import Any

from jax import checkpoint_policies, lax
from jax.ad_checkpoint import Offloadable

# The names that results carry.
PRODUCT, BATCHED_PRODUCT, ATTENTION = "pallas_te_product", "pallas_te_batched_product", "pallas_te_attention"

_is_ours = checkpoint_policies.save_only_these_names(PRODUCT, BATCHED_PRODUCT, ATTENTION)
_is_ours_unbatched = checkpoint_policies.save_only_these_names(PRODUCT)


def dots_saveable(primitive: Any, *operands: Any, **parameters: Any) -> bool:
    """Saves the results of matmuls and of attention, but never attention's scores.

    In attention that is not this library's, scores are known by their size: a `lax.dot_general` with batch
    dimensions is computed again if its result has more elements than its operands together.
    """
    if primitive is lax.dot_general_p and _is_like_scores(*operands, **parameters):
        return False
    is_jaxs = checkpoint_policies.dots_saveable(primitive, *operands, **parameters)
    return is_jaxs or _is_ours(primitive, *operands, **parameters)


def dots_with_no_batch_dims_saveable(primitive: Any, *operands: Any, **parameters: Any) -> bool:
    """Saves the results of matmuls without batch dimensions, such as a dense layer's. Attention is computed again."""
    is_jaxs = checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *operands, **parameters)
    return is_jaxs or _is_ours_unbatched(primitive, *operands, **parameters)


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Callable[..., Any]:
    """A policy that moves what `dots_with_no_batch_dims_saveable` saves to another memory until it is needed.

    Args:
      offload_src: The kind of memory that computes, `"device"`.
      offload_dst: The kind that holds the results in between, such as `"pinned_host"`.
    """
    jaxs = checkpoint_policies.offload_dot_with_no_batch_dims(offload_src, offload_dst)

    def policy(primitive: Any, *operands: Any, **parameters: Any) -> Any:
        if _is_ours_unbatched(primitive, *operands, **parameters):
            return Offloadable(src=offload_src, dst=offload_dst)
        return jaxs(primitive, *operands, **parameters)

    return policy


def _is_like_scores(lhs: Any, rhs: Any, *, dimension_numbers: Any, **_: Any) -> bool:
    lhs_contracted, lhs_batch = (lhs_dims for lhs_dims, rhs_dims in dimension_numbers)
    if not (lhs_batch and lhs.size and rhs.size):
        return False
    batch, k = (math.prod(lhs.shape[dim] for dim in dims) for dims in (lhs_batch, lhs_contracted))
    m, n = lhs.size // (batch * k), rhs.size // (batch * k)
    return m * n > (m + n) * k
