"""`ragged_dot`: each group is a dense layer of its own, whatever the sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from tests.support import experts, oracle
from tests.support.experts import assert_close
from tests.support.helpers import RECIPES

TENSOR, ROW, SQUARE = (te.Quantizer(te.E4M3, granularity) for granularity in ("tensor", "row", (128, 128)))
UNUSUAL = {
    "int8": te.Int8(weight_gradient=True),
    "tensor by row": te.Recipe(te.Matmul(TENSOR, ROW), te.Matmul(ROW, TENSOR), te.Matmul(TENSOR, ROW)),
    "row by tensor": te.Recipe(te.Matmul(ROW, TENSOR), te.Matmul(TENSOR, ROW), te.Matmul(ROW, TENSOR)),
    "squares": te.Recipe(*[te.Matmul(SQUARE, SQUARE)] * 3),
    "fake": te.Recipe(te.Matmul(ROW, TENSOR, fake=True), te.Matmul(None, ROW), te.Matmul(ROW, None)),
    "forward only": te.Recipe(te.Matmul(TENSOR, TENSOR), None, None),
    "recast": te.BlockScaling(recast=True),
}
# Each has rows past the last group, but for the one that says otherwise.
SIZES = {
    "uneven": [37, 0, 150, 1, 100],
    "single rows": [1, 1, 1, 1, 1],
    "all rows in one group": [0, 0, 0, 300, 0],
    "whole bands": [128, 0, 128, 0, 0],
    "no rows": [0, 0, 0, 0, 0],
}
ROWS = 300
KERNELS = [
    pytest.param("interpret", chip, name, id=f"{chip}-{name}")
    for chip in ("hopper", "blackwell")
    for name in RECIPES
    if chip == "blackwell" or name not in ("mxfp8", "nvfp4")
]
ON_A_GPU = [pytest.param("pallas", None, name, marks=pytest.mark.gpu) for name in ("current", "rowwise", "block")]


def operands(rows, inputs, outputs, groups, dtype=jnp.float32):
    shapes = (rows, inputs), (groups, inputs, outputs), (rows, outputs)
    return [oracle.uneven(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


@functools.partial(jax.jit, static_argnums=0)
def step(recipe, x, w, sizes, dy):
    y, pullback = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, recipe=recipe), x, w)
    return y, *pullback(dy)


@pytest.mark.parametrize("name", RECIPES | UNUSUAL)
def test_each_group_is_a_dense_layer_of_its_own(name):
    recipe, (x, w, dy) = (RECIPES | UNUSUAL)[name], operands(ROWS, 131, 77, 5)
    for sizes in SIZES.values():
        assert_close(step(recipe, x, w, np.array(sizes), dy), experts.ragged_dot(recipe, x, w, sizes, dy), 1e-5)


@pytest.mark.exhaustive(unless="hopper-block|blackwell-current")
@pytest.mark.parametrize(("backend", "chip", "name"), KERNELS + ON_A_GPU)
def test_the_kernels_give_the_same_at_odd_sizes_and_stay_in_bounds(backend, chip, name):
    x, w, dy = operands(ROWS, 131, 77, 3)
    tolerance = 1e-5 if backend == "interpret" else 1e-2  # Hopper's accumulator is short.
    with te.backend(backend, chip=chip):
        for sizes in ([37, 0, 150], [0, 300, 0]):
            expected = experts.ragged_dot(RECIPES[name], x, w, sizes, dy)
            assert_close(step(RECIPES[name], x, w, np.array(sizes), dy), expected, tolerance)
        assert all(np.isnan(result).all() for result in step(RECIPES[name], x, w, np.array([200, 1000, -5]), dy))


@pytest.mark.parametrize("name", ["current", "block"])
def test_256_groups(name):
    sizes = np.random.default_rng(0).integers(0, 4, 256)
    x, w, dy = operands(sizes.sum() + 9, 24, 16, 256)
    assert_close(step(RECIPES[name], x, w, sizes, dy), experts.ragged_dot(RECIPES[name], x, w, sizes, dy), 1e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 4), (1, 1, 1), (6, 0, 4), (6, 8, 0)])
@pytest.mark.parametrize("name", RECIPES)
def test_sizes_of_zero_and_one(name, rows, inputs, outputs):
    (x, w, dy), sizes = operands(rows, inputs, outputs, 2), np.array([0, rows])
    assert_close(step(RECIPES[name], x, w, sizes, dy), experts.ragged_dot(RECIPES[name], x, w, sizes, dy), 1e-5)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("fault", [1e6, np.inf, np.nan])
def test_a_fault_stays_in_its_own_group(name, fault):
    sizes, clean = np.array(SIZES["uneven"]), operands(ROWS, 131, 77, 5)
    others = np.r_[0:37, 187:ROWS], np.r_[0:37, 187:ROWS], np.r_[0, 1, 3, 4]
    expected = step(RECIPES[name], clean[0], clean[1], sizes, clean[2])
    for operand, place in enumerate([(37, 3), (2, 3, 3), (186, 3)]):
        x, w, dy = (array.at[place].set(fault) if index == operand else array for index, array in enumerate(clean))
        results = step(RECIPES[name], x, w, sizes, dy)
        for got, want, kept in zip(results, expected, others, strict=True):
            assert oracle.same_bytes(got[kept], want[kept])
        assert all(np.isfinite(result).all() for result in results) == np.isfinite(fault)


@pytest.mark.parametrize("name", RECIPES)
def test_rows_past_the_last_group_are_never_read(name):
    (x, w, dy), sizes = operands(ROWS, 131, 77, 5), np.array(SIZES["uneven"])
    y, dx, dw = step(RECIPES[name], x.at[288:].set(np.nan), w, sizes, dy.at[288:].set(np.nan))
    assert not np.any(y[288:]) and not np.any(dx[288:]) and not np.any(dw[1])
    assert all(map(oracle.same_bytes, (y, dx, dw), step(RECIPES[name], x, w, sizes, dy)))


@pytest.mark.parametrize(
    "sizes",
    [np.array([5, -1, 3]), np.array([4, 4, 3]), np.int32([2**31 - 1, 2**31 - 1, 2]), np.int64([2**32, 1, 1])],
    ids=["negative", "too many", "a sum that wraps", "a size that wraps"],
)
@pytest.mark.parametrize("recipe", [te.CurrentScaling(), te.BlockScaling(), None], ids=["current", "block", "none"])
def test_impossible_sizes_give_nan(recipe, sizes):
    x, w, dy = operands(10, 8, 4, 3)
    y, pullback = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, recipe=recipe), x, w)
    assert np.isnan(y).all()
    assert recipe is None or all(np.isnan(gradient).all() for gradient in pullback(dy))


def test_new_sizes_need_no_new_program_and_no_callback():
    (x, w, dy), traces = operands(10, 8, 4, 3), []
    counted = jax.jit(lambda sizes: traces.append(1) or step(te.BlockScaling(), x, w, sizes, dy))
    assert not np.array_equal(counted(np.array([1, 2, 3]))[0], counted(np.array([7, 0, 3]))[0])
    assert len(traces) == 1
    assert "callback" not in counted.lower(np.array([1, 2, 3])).as_text()


def test_without_a_recipe_it_is_jaxs_own_and_dtypes_follow_jax():
    (x, w, _), sizes = operands(10, 8, 4, 3, jnp.bfloat16), jnp.array([2, 0, 7], jnp.uint8)
    assert oracle.same_bytes(te.ragged_dot(x, w, sizes, recipe=None), jax.lax.ragged_dot(x, w, sizes))
    for weights, wanted in ((w, None), (w, jnp.float32), (w.astype(jnp.float32), None)):
        expected = jax.lax.ragged_dot(x, weights, sizes, preferred_element_type=wanted)
        y = te.ragged_dot(x, weights, sizes, preferred_element_type=wanted)
        assert y.dtype == expected.dtype and oracle.error(y, expected) < 0.06


def test_transformations_change_nothing():
    (x, w, _), sizes = operands(40, 16, 8, 3), jnp.array([[9, 0, 30], [1, 39, 0]])

    def loss(x, w, sizes):
        return jnp.sin(te.ragged_dot(x, w, sizes, recipe=te.BlockScaling())).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    expected = jax.tree.map(lambda *each: jnp.stack(each), *(gradient(x, w, own) for own in sizes))
    rematerialized = jax.grad(jax.checkpoint(loss, policy=te.dots_saveable), (0, 1))
    assert_close(jax.vmap(gradient, (None, None, 0))(x, w, sizes), expected, 1e-6)
    assert_close(jax.lax.map(lambda own: rematerialized(x, w, own), sizes), expected, 1e-6)
    for index in range(2):
        assert_close(jax.grad(loss, index)(x, w, sizes[0]), expected[index][0], 1e-6)
    with pytest.raises(NotImplementedError, match="second-order"):
        jax.grad(lambda x: jax.grad(loss)(x, w, sizes[0]).sum())(x)


def test_stochastic_rounding_is_unbiased_and_needs_a_key():
    recipe, (x, w, _) = experts.with_quantizers(te.RowwiseScaling(), rounding="stochastic"), operands(40, 16, 8, 3)
    product = functools.partial(te.ragged_dot, x, w, jnp.array([9, 1, 30]))
    samples = jax.vmap(lambda key: product(recipe=recipe, key=key))(jax.random.split(jax.random.key(0), 100))
    assert oracle.error(samples.mean(0), product(recipe=None)) < oracle.error(samples[0], product(recipe=None)) / 5
    with pytest.raises(ValueError, match="random numbers"):
        product(recipe=recipe)


@pytest.mark.parametrize("name", RECIPES)
def test_frozen_weights_give_the_same(name):
    (x, w, _), sizes = operands(40, 160, 130, 3), jnp.array([9, 0, 30])
    apply = functools.partial(lambda w, x: te.ragged_dot(x, w["w"], sizes, recipe=RECIPES[name]))
    frozen = te.freeze(apply, {"w": w}, x)
    assert frozen["w"].codes.shape == (3, 130, 160)
    assert oracle.error(apply(frozen, x), apply({"w": w}, x)) < 1e-6
    with pytest.raises(ValueError, match="frozen weight is for serving"):
        jax.grad(lambda frozen: apply(frozen, x).sum())(frozen)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": jnp.ones((2, 4, 8))}, ValueError, r"lhs must have shape \(rows, inputs\)"),
        ({"rhs": jnp.ones((2, 7, 4))}, ValueError, r"got \(4, 8\) and \(2, 7, 4\)"),
        ({"rhs": jnp.ones((2, 8, 4), jnp.float16)}, TypeError, "rhs must have x's dtype"),
        ({"group_sizes": jnp.ones(2)}, TypeError, "must be integers"),
        ({"group_sizes": jnp.ones(3, int)}, ValueError, "each of rhs's 2 groups"),
        ({"group_offset": jnp.array(1)}, ValueError, "group_offset"),
        ({"precision": "highest"}, ValueError, "contradicts quantization"),
        ({"recipe": te.DelayedScaling()}, ValueError, "nowhere to keep one"),
        ({"recipe": experts.with_quantizers(te.CurrentScaling(), clip_gradient=True)}, ValueError, "no clip_gradient"),
        ({"recipe": te.CurrentScaling(forward_format=te.Int(4, half_shift=True))}, ValueError, "no half_shift"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        te.ragged_dot(**{"lhs": jnp.ones((4, 8)), "rhs": jnp.ones((2, 8, 4)), "group_sizes": [2, 2]} | changes)
