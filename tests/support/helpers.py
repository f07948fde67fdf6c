"""Parameters and small tools that tests at several levels share."""

import jax
import jax.numpy as jnp
import pytest

import pallas_te as te
from pallas_te.kernels import devices
from pallas_te.kernels.target import INTERPRETERS, Target

WIDE = [jnp.bfloat16, jnp.float16, jnp.float32]

# Every case runs on the twin, in the interpreter and, where there is one, on the GPU.
BACKENDS = ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
each_backend = pytest.mark.parametrize("backend", BACKENDS)

# The presets with no state, by name.
RECIPES = {
    "current": te.CurrentScaling(),
    "rowwise": te.RowwiseScaling(),
    "block": te.BlockScaling(),
    "mxfp8": te.MXFP8(),
    "nvfp4": te.NVFP4(stochastic=False),
}


def target_of(backend, chip=None):
    """A test of one chip's own kernel names it, and is marked `gpu(chip)`."""
    device = devices.device()
    return (
        INTERPRETERS[chip or "hopper"]
        if backend == "interpret"
        else Target(backend, device.sms, chip=device.chip or "hopper")
    )


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_gradients(function):
    """`(dy, *args) -> (function(*args), gradients)`."""

    def step(dy, *args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(dy)

    return step
