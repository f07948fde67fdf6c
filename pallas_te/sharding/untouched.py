"""Keeps a frozen weight's codes out of identities on their way to becoming a residual.

A `scan` over layers hands its backward pass an operand as it is. But it saves a second stack of anything that has been
through an equation, even one that changes nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def are_codes(x: Any) -> bool:
    """Whether `x` is a matrix of one-byte codes, which has no gradient to stop or to sum."""
    return jnp.ndim(x) > 1 and jax.typeof(x).dtype.itemsize == 1 and jax.typeof(x).dtype != bool


def but_codes[T](identity: Callable[[Any], Any], tree: T) -> T:
    """Applies `identity` to every other array."""
    return jax.tree.map(lambda x: x if are_codes(x) else identity(x), tree)
