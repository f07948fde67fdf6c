"""Integer and fake products: their compiled form, their range, their bounds, and every way of sharding them."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import pallas_te as te
from pallas_te import Int, Matmul, Quantizer, Recipe, layers
from tests.support import layouts, oracle
from tests.support.helpers import shaped, with_gradients

normal = functools.partial(oracle.uneven, dtype=jnp.float32)
ROW, TENSOR = Quantizer(Int(8), "row"), Quantizer(Int(8))
FLOAT32 = oracle.rounding(jnp.float32)


def rounded(x, bound=None):
    """To int8, along the last dimension."""
    x = np.asarray(x, np.float32)
    scale = np.float32(127) / np.asarray(np.abs(x).max(-1, keepdims=True) if bound is None else bound, np.float32)
    return np.rint(np.clip(x * scale, -127, 127)) / oracle.f64(scale)


def products(recipe):
    """The operand and result types of each product in the step that XLA is given."""
    step = with_gradients(functools.partial(te.dense, recipe=recipe))
    text = jax.jit(step).lower(shaped(8, 4), shaped(8, 16), shaped(16, 4)).compiler_ir("hlo").as_hlo_text()
    types = dict(re.findall(r"(\S+) = (\w+)\[", text))
    return [(types[a], types[b], out) for out, a, b in re.findall(r"= (\w+)\[\S+ dot\((\S+), (\S+)\)", text)]


INTEGER, WIDE = ("s8", "s8", "s32"), ("bf16",) * 3


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (te.Int8(), [INTEGER, INTEGER, WIDE]),
        (te.Int8(weight_gradient=True), [INTEGER] * 3),
        (Recipe(Matmul(Quantizer(Int(7, signed=False)), Quantizer(Int(2))), None, None), [INTEGER, WIDE, WIDE]),
        (Recipe(Matmul(Quantizer(Int(8, signed=False)), ROW), None, None), [("f32",) * 3, WIDE, WIDE]),
        (Recipe(Matmul(Quantizer(Int(4, half_shift=True)), ROW), None, None), [("f32",) * 3, WIDE, WIDE]),
        (Recipe(Matmul(ROW, ROW, fake=True), None, None), [WIDE] * 3),
    ],
)
def test_codes_that_fit_are_multiplied_as_int8_into_int32(recipe, expected):
    assert sorted(products(recipe)) == sorted(expected)


@pytest.mark.parametrize("weight_gradient", [False, True])
def test_the_preset_matches_the_oracle(weight_gradient):
    x, w, dy = normal(0, 12, 40), normal(1, 40, 8), normal(2, 12, 8)
    dense = functools.partial(te.dense, recipe=te.Int8(weight_gradient=weight_gradient))
    y, (dx, dw) = jax.jit(with_gradients(dense))(dy, x, w)
    last = rounded if weight_gradient else oracle.f64
    assert oracle.error(y, rounded(x) @ rounded(w.T).T) < FLOAT32
    assert oracle.error(dx, rounded(dy) @ rounded(w).T) < FLOAT32
    assert oracle.error(dw, last(x.T) @ last(dy.T).T) < FLOAT32


formats = st.builds(
    lambda bits, kind: Int(bits, **kind),
    st.integers(1, 22),
    st.sampled_from([{}, {"half_shift": True}, {"signed": False}]),
)


@settings(max_examples=6)
@given(formats, formats, st.sampled_from([None, 1.5, np.linspace(1, 2, 5)[:, None]]))
def test_fake_and_integer_products_agree_up_to_rounding(lhs, rhs, bound):
    def product(x, w, fake):
        recipe = Recipe(Matmul(Quantizer(lhs), Quantizer(rhs, "row"), fake=fake), None, None)
        return te.dense(x, w, recipe=recipe, lhs_bound=bound)

    both = jax.jit(lambda x, w: [product(x, w, fake) for fake in (False, True)])
    assert oracle.error(*both(normal(0, 5, 32), normal(1, 32, 4))) < FLOAT32


@pytest.mark.parametrize("fake", [False, True])
def test_a_float16_product_of_ones_does_not_overflow(fake):
    x, matmul = jnp.ones((2, 4096), jnp.float16), Matmul(ROW, ROW, fake=fake)
    y, (dx, _) = jax.jit(with_gradients(functools.partial(te.dense, recipe=Recipe(matmul, matmul, matmul))))(
        x[:, :2], x, x.T
    )
    assert (y.dtype, y.tolist(), float(dx.max())) == (jnp.float16, [[4096] * 2] * 2, 2)


def test_a_sum_too_long_for_int32_does_not_wrap():
    x = jnp.ones((1, 140_000))
    assert float(te.dense(x, x.T, recipe=te.Int8())[0, 0]) == pytest.approx(140_000, rel=1e-6)


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("shape", [(), (12, 1), (40,)], ids=["tensor", "rows", "channels"])
def test_the_gradient_stops_where_a_bound_clipped_and_nowhere_once_it_is_off(shape, fake):
    x, w, dy, bound = normal(0, 12, 40), normal(1, 40, 8), normal(2, 12, 8), 0.5 + jnp.abs(normal(3, *shape or (1,)))
    recipe = Recipe(Matmul(dataclasses.replace(TENSOR, clip_gradient=True), ROW, fake=fake), None, None)
    step = jax.jit(with_gradients(lambda x, w, bound: te.dense(x, w, recipe=recipe, lhs_bound=bound)))
    wide_dx, wide_dw = oracle.f64(dy) @ oracle.f64(w).T, oracle.f64(x).T @ oracle.f64(dy)
    _, (dx, dw, dbound) = step(dy, x, w, bound)
    assert 0.1 < np.mean(np.abs(x) > bound) < 0.9
    assert oracle.error(dx, wide_dx * np.asarray(np.abs(x) <= bound)) < FLOAT32
    assert oracle.error(dw, wide_dw) < FLOAT32
    assert not dbound.any()
    y, (dx, _, _) = step(dy, x, w, -bound)
    assert oracle.error(y, oracle.f64(x) @ rounded(w.T).T) < FLOAT32
    assert oracle.error(dx, wide_dx) < FLOAT32


def test_bounds_follow_their_operands_into_any_dimension_numbers():
    x, w = normal(0, 7, 3, 5), normal(1, 4, 7, 3)  # (k, batch, m) and (n, k, batch).
    lhs_bound, rhs_bound = 1 + jnp.abs(normal(2, 3, 5)), 1 + jnp.abs(normal(3, 4, 1, 1))
    numbers, recipe = (((0,), (1,)), ((1,), (2,))), Recipe(Matmul(TENSOR, TENSOR), None, None)
    y = jax.jit(lambda *bounds: te.dot_general(x, w, numbers, recipe=recipe, lhs_bound=bounds[0], rhs_bound=bounds[1]))
    expected = np.einsum("kbm,nkb->bmn", rounded(x, lhs_bound), rounded(w, rhs_bound))
    assert oracle.error(y(lhs_bound, rhs_bound), expected) < FLOAT32


def test_a_layer_takes_a_bound_for_the_dimension_that_it_contracts():
    x, bound = normal(0, 6, 5), 1 + jnp.abs(normal(1, 5))
    layer = layers.linen.DenseGeneral(3, axis=0, use_bias=False, recipe=te.Int8())
    y, variables = jax.jit(lambda: layer.init_with_output(jax.random.key(0), x, lhs_bound=bound))()
    assert oracle.error(y, rounded(x, bound).T @ rounded(variables["params"]["kernel"].T).T) < FLOAT32


def test_reusing_the_codes_saves_nothing_but_them_and_their_scales():
    backward = Matmul(ROW, ROW, reuse_codes=True)
    dense = functools.partial(te.dense, recipe=Recipe(Matmul(ROW, ROW), backward, backward))
    pullback = jax.eval_shape(lambda x, w: jax.vjp(dense, x, w)[1], shaped(8, 16), shaped(16, 4))
    saved = sorted((leaf.dtype.name, leaf.size) for leaf in jax.tree.leaves(pullback) if leaf.size)
    witness = "float32", 1  # It makes a second derivative an error.
    assert saved == [witness, ("float32", 4), ("float32", 8), ("int8", 64), ("int8", 128)]


def stochastic(quantizer):
    return dataclasses.replace(quantizer, rounding="stochastic")


def everywhere(quantizer, **options):
    return Recipe(Matmul(quantizer, quantizer), *[Matmul(quantizer, quantizer, **options)] * 2)


CLIPPED = dataclasses.replace(ROW, clip_gradient=True)
CASES = {
    "preset": (te.Int8(stochastic=True, weight_gradient=True), {}),
    "stochastic": (everywhere(stochastic(TENSOR)), {}),
    "stochastic blocks": (everywhere(stochastic(Quantizer(te.E4M3, (1, 128)))), {}),
    "reuse": (everywhere(stochastic(ROW), reuse_codes=True), {}),
    "bound": (everywhere(CLIPPED, reuse_codes=True), {"lhs_bound": 1.5, "rhs_bound": 2.0}),
    "row bounds": (everywhere(CLIPPED), {"lhs_bound": np.linspace(1, 2, 32).reshape(8, 4, 1)}),
    "channel bounds": (everywhere(CLIPPED), {"lhs_bound": np.linspace(1, 2, 192)}),
    "fake": (Recipe(Matmul(stochastic(CLIPPED), ROW, fake=True), None, None), {"lhs_bound": np.linspace(-1, 2, 192)}),
}


@pytest.mark.parametrize(
    ("case", "layout", "way"),
    [
        (case, layout, way)
        for case, (_, bounds) in CASES.items()
        for layout in ("column, sequence, fsdp", "row, sequence, fsdp")
        for way in ("explicit", "auto", "manual")
        if way != "manual" or not any(map(np.ndim, bounds.values()))
    ],
)
@pytest.mark.exhaustive(unless="preset-col.*explicit|^reuse-row.*manual|stochastic-row.*auto")
def test_noise_bounds_and_reused_codes_do_not_depend_on_the_mesh(case, layout, way):
    (recipe, bounds), layout = CASES[case], layouts.DENSE[layout]
    operands, dy = (normal(0, 8, 4, 192), normal(1, 192, 16), normal(2, 16)), normal(3, 8, 4, 16)

    def dense(*operands, **options):
        return te.dense(*operands, recipe=recipe, key=jax.random.key(0), **bounds, **options)

    expected = jax.jit(with_gradients(dense))(dy, *operands)
    with jax.set_mesh(layouts.cpu_mesh(way)):
        step = jax.jit(with_gradients(layouts.called(way, dense, layout)))
        actual = step(jax.device_put(dy, layout.result), *map(jax.device_put, operands, layout.operands))
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < FLOAT32


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.parametrize("granularity", ["tensor", "row"])
@pytest.mark.exhaustive(unless="row-explicit|tensor-manual")
def test_a_stochastic_cast_gives_one_devices_bytes(granularity, way):
    x, quantizer = normal(0, 8, 4, 16), stochastic(Quantizer(Int(4), granularity))

    def casts(x, **axes):
        options = {"key": jax.random.key(0), **axes}
        return te.quantize(x, quantizer, **options).dequantize(), te.fake_quantize(x, quantizer, **options)

    expected, spec = jax.jit(casts)(x), P(("d", "f"), None, "t")
    with jax.set_mesh(layouts.cpu_mesh(way)):
        local = (
            jax.shard_map(functools.partial(casts, contracting_axes="t"), out_specs=spec) if way == "manual" else casts
        )
        actual = jax.jit(local)(jax.device_put(x, spec))
    assert all(oracle.same_bytes(result, expected[0]) for result in (*actual, expected[1]))


@pytest.mark.exhaustive
def test_a_sequence_parallel_mlp_has_one_devices_noise():
    operands = normal(0, 4, 8, 32), normal(1, 32, 2, 16) / 8, normal(2, 16, 32)
    options = {"activation": "swiglu", "recipe": everywhere(stochastic(ROW)), "key": jax.random.key(0)}
    expected = jax.jit(with_gradients(functools.partial(te.norm_mlp, **options)))(operands[0], *operands)
    mesh = layouts.cpu_mesh("auto")
    mlp = functools.partial(
        te.parallel_mlp, tensor_axes="t", data_axes="d", fsdp_axes="f", sequence_parallel=True, mesh=mesh, **options
    )
    actual = jax.jit(with_gradients(mlp))(operands[0], *operands)
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < FLOAT32
