"""A product runs only the backward GEMMs whose results are differentiated, and the gradients stay the same."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te import offline
from pallas_te.layers import linen
from pallas_te.offline import traffic
from tests.support import oracle
from tests.support.helpers import RECIPES, shaped
from tests.support.layouts import DENSE, WAYS, called, cpu_mesh

ALL_RECIPES = RECIPES | {"int8": te.Int8(stochastic=True), "recast": te.CurrentScaling(recast=True)}


def operands(**shapes):
    return {
        name: jnp.asarray(oracle.normal(seed, *shape), jnp.bfloat16)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def gradients(function, arrays, names):
    def loss(differentiated):
        return jnp.square(function(**arrays | differentiated).astype(jnp.float32)).sum()

    return jax.grad(loss)({name: arrays[name] for name in names})


def assert_same(some, every):
    for name, gradient in some.items():
        assert np.any(gradient), name
        np.testing.assert_array_equal(gradient, every[name], name)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_gradient_is_the_same_whatever_else_is_differentiated(recipe):
    arrays = operands(
        x=(24, 32), wi_kernel=(32, 2, 40), wo_kernel=(40, 32), wi_bias=(2, 40), wo_bias=(32,), scale=(32,)
    )

    def mlp(**arrays):
        return te.norm_mlp(**arrays, activation="swiglu", recipe=ALL_RECIPES[recipe], key=jax.random.key(0))

    every = gradients(mlp, arrays, arrays)
    for names in (["x"], ["wo_kernel"], ["wo_bias"], ["wi_bias", "wo_kernel"]):
        assert_same(gradients(mlp, arrays, names), every)


def scanned(x, kernel):
    return jax.lax.scan(lambda x, _: (te.dense(x, kernel), None), x, length=2)[0]


@pytest.mark.parametrize(
    "function",
    [te.dense, jax.checkpoint(te.dense), scanned, lambda x, kernel: jax.vmap(te.dense, (0, None))(x, kernel)],
    ids=["plain", "checkpoint", "scan", "vmap"],
)
def test_one_traced_function_can_be_differentiated_in_several_ways_at_once(function):
    """The operands have one shape, so a pullback that got another's residuals would go unnoticed by JAX."""
    arrays, traced_once = operands(x=(16, 16), kernel=(16, 16)), jax.jit(lambda x, kernel: function(x, kernel))
    every = gradients(traced_once, arrays, arrays)

    def loss(differentiated):
        ys = [traced_once(**arrays | {name: value}) for name, value in differentiated.items()]
        return sum(jnp.square(y.astype(jnp.float32)).sum() for y in ys)

    assert_same(jax.grad(loss)(arrays), every)
    assert_same(gradients(traced_once, arrays, ["kernel"]), every)


@pytest.mark.parametrize("way", WAYS)
def test_on_a_mesh_a_weight_with_no_gradient_has_no_wgrad(way):
    layout, mesh = DENSE["column, sequence, fsdp"], cpu_mesh(way)
    arrays = operands(x=(4, 8, 32), kernel=(32, 48), bias=(48,))
    dense = called(way, te.dense, layout)

    def step(names, arrays):
        return gradients(lambda x, kernel, bias: dense(x, kernel, bias), arrays, names)

    with jax.set_mesh(mesh):
        arrays = dict(zip(arrays, jax.device_put(tuple(arrays.values()), layout.operands), strict=True))
        some, every = (jax.jit(step, static_argnums=0).trace(names, arrays) for names in (("x",), ("x", "kernel")))
        assert (str(some.jaxpr).count("dot_general"), str(every.jaxpr).count("dot_general")) == (2, 3)
        assert_same(some.lower().compile()(arrays), every.lower().compile()(arrays))


def test_the_history_of_a_layer_that_is_not_trained_gets_every_amax():
    model, x = linen.Dense(8, recipe=te.DelayedScaling(history=2)), operands(x=(4, 16))["x"]
    variables = model.init(jax.random.key(0), x)

    def apply(x, params, scaling):
        return model.apply({"params": params, "scaling": scaling}, x)

    arrays = {"x": x, **variables}
    reports = [
        gradients(apply, arrays, names)["scaling"]["scaling_state"] for names in (arrays, ["x", "scaling"], ["scaling"])
    ]
    assert np.any(reports[0], axis=1).all()
    np.testing.assert_array_equal(reports[1], reports[0])
    np.testing.assert_array_equal(reports[2], reports[0])


@pytest.mark.offline
@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
@pytest.mark.parametrize(
    ("names", "gemms", "copies"),
    [
        (["x", "kernel"], 3, {"x": 2, "kernel": 2, "dy": 2}),
        (["x"], 2, {"x": 1, "kernel": 2, "dy": 1}),
        (["kernel"], 2, {"x": 2, "kernel": 1, "dy": 1}),
    ],
    ids=["both", "x", "kernel"],
)
def test_only_the_codes_that_a_needed_gemm_reads_are_written(recipe, names, gemms, copies):
    arrays = {"x": shaped(2048, 512), "kernel": shaped(512, 1024), "dy": shaped(2048, 1024)}

    def step(arrays):
        def dense(differentiated):
            given = arrays | differentiated
            return te.dense(given["x"], given["kernel"], recipe=RECIPES[recipe])

        y, pullback = jax.vjp(dense, {name: arrays[name] for name in names})
        return y, pullback(arrays["dy"])

    launches = traffic.launches(offline.compile_for_gpu(step, arrays))
    written = [math.prod(x.shape) for launch in launches for x in launch.outputs if x.dtype.startswith("f8")]
    assert {name: written.count(x.size) for name, x in arrays.items()} == copies
    assert sum("matmul" in (launch.kernel or "") for launch in launches) == gemms
