"""Fixtures that the examples' tests share."""

import jax
import pytest


@pytest.fixture
def quick_compiles():
    """For programs that take far longer to compile than to run. It reaches the interpreter's threads too."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
