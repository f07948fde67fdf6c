"""Tools for the tests of `convert` and `convert_function`."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

from pallas_te.layers import conversion_table

KEY = jax.random.key(0)


def built(make):
    """An NNX model with random parameters. Running its initializers would take longer than the tests."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, filled(state))


def filled(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape).astype(x.dtype)), shapes)


def variables_of(model, *args):
    return nnx.state(model) if isinstance(model, nnx.Module) else filled(jax.eval_shape(model.init, KEY, *args))


def function_of(model):
    """`(variables, *args) -> output`."""
    if isinstance(model, nn.Module):
        return model.apply
    graph = nnx.graphdef(model)
    return lambda state, *args: nnx.merge(graph, state)(*args)


def quantized(function, *args):
    """How many products of a forward pass are quantized: each casts two arrays."""

    def casts(jaxpr):
        own = sum(eqn.params.get("new_dtype") == jnp.float8_e4m3fn for eqn in jaxpr.eqns)
        return own + sum(map(casts, jax.extend.core.subjaxprs(jaxpr)))

    return casts(jax.make_jaxpr(function)(*args).jaxpr) / 2


def verdicts(model, *args, **kwargs):
    return {row.path: row.recipe or row.reason for row in conversion_table(model, *args, **kwargs).rows}


def reasons(converted, *args, **kwargs):
    """For a converted function: why each weight's product has the recipe that it has."""
    return {row.path: row.reason for row in conversion_table(converted, *args, **kwargs).rows if row.path}


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def step(function, *args):
    """The result and all gradients, for a fixed cotangent."""

    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jax.tree.map(lambda y: normal(7, *y.shape, dtype=y.dtype), y))

    return jax.jit(run)(*args)


def assert_same_step(function, expected, *args):
    """Equal up to the rounding of the results, which is far below what another set of codes would change."""
    for got, wanted in zip(*(jax.tree.leaves(step(f, *args)) for f in (function, expected)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.linalg.norm(got - wanted) <= 2e-3 * np.linalg.norm(wanted)
