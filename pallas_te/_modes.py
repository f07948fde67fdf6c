"""JAX's strict modes are for a user's own code. As in `jnp` itself, the library's arithmetic is exempt."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """A context or a decorator. Whatever JAX traces later, such as a custom gradient, needs its own."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        if jax.config.jax_disable_jit:  # These would then see the unused branch of every `where`.
            stack.enter_context(jax.debug_nans(False))
            stack.enter_context(jax.debug_infs(False))
        yield
