"""`freeze` on plain functions: what it freezes, that the result stays, and what it refuses."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_te as te
from pallas_te.offline import compiler, traffic
from tests.support.freezing import INT8, check, frozen_names, normal
from tests.support.helpers import shaped


def forward_only(lhs, rhs, **options):
    return te.Recipe(te.Matmul(lhs, rhs, **options), None, None)


ROWS = te.Quantizer(te.Int(8), "row")
RECIPES = {
    "int8": INT8,
    "current": te.CurrentScaling(),
    "block": te.BlockScaling(),
    "mxfp8": te.MXFP8(),
    "nvfp4": te.NVFP4(),
    "nvfp4 strips": te.NVFP4(square_weights=False, four_over_six=True),
    "weight-only": forward_only(None, te.Quantizer(te.Int(4), "row", rounding="half_up")),
    "rowwise": te.RowwiseScaling(power_of_two=True),
    "strips": forward_only(*[te.Quantizer(te.Int(8), (1, 128))] * 2),
    "tensor-int8": forward_only(*[te.Quantizer(te.Int(8), power_of_two=True)] * 2),
    "fake": forward_only(ROWS, te.Quantizer(te.Int(2, half_shift=True), "row"), fake=True),
    "minifloat": forward_only(None, te.Quantizer(te.MiniFloat(-3, 3, 2, scaled=True))),
}


def dense(parameters, x, recipe=INT8):
    return te.dense(x, parameters["w"], recipe=recipe)


@pytest.fixture(scope="module")
def x():
    return normal(4, 8)


@pytest.fixture(scope="module")
def served(x):
    return te.freeze(dense, {"w": normal(8, 8)}, x)


@pytest.mark.exhaustive(unless="^xla-(int8|current|block|weight-only)")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("backend", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_a_frozen_product_gives_the_same_bytes(backend, recipe):
    if backend != "xla" and recipe in ("fake", "minifloat"):
        pytest.skip("these formats have no kernels")
    with te.backend(backend):
        apply = functools.partial(dense, recipe=RECIPES[recipe])
        check(apply, {"w": normal(136, 3, 48)}, normal(5, 136, dtype=jnp.bfloat16), names="w")


def test_the_worked_example_freezes_to_its_codes_and_serves_from_them():
    four = te.Quantizer(te.Int(4, bound_at="edge"), "row")
    apply = functools.partial(dense, recipe=forward_only(four, four))
    x = jnp.array([[1, -2, 7.5], [0.5, 3.75, -1.25]])
    served = te.freeze(apply, {"w": jnp.array([[1, -15], [2.5, 4], [-7.5, 7]])}, x)
    codes, scale_inv = jax.tree.leaves(served)
    assert (codes.dtype, codes.T.tolist(), scale_inv.tolist()) == (jnp.int8, [[1, -7], [2, 2], [-7, 4]], [[1], [2]])
    assert apply(served, x).tolist() == [[-52, 34], [14.5, -1]]
    assert served["w"].dequantize().tolist() == [[1, -14], [2, 4], [-7, 8]]


@pytest.mark.parametrize(
    ("recipe", "most"), [("int8", 0.503), ("current", 0.503), ("block", 0.503), ("mxfp8", 33 / 64), ("nvfp4", 0.2813)]
)
def test_a_frozen_weight_takes_half_the_bytes_of_bf16_or_less(recipe, most):
    apply = functools.partial(dense, recipe=RECIPES[recipe])
    served = jax.eval_shape(functools.partial(te.freeze, apply), {"w": shaped(1024, 512)}, shaped(8, 1024))
    assert sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(served)) / (16 * 1024 * 512) <= most


@pytest.mark.exhaustive(unless="^int8-etd,fde")
@pytest.mark.parametrize("subscripts", ["etd,edf->etf", "td,hdk->thk", "td,fd->tf", "thd,dfh->tf", "etd,fde->tef"])
@pytest.mark.parametrize("recipe", ["int8", "current", "block"])
def test_any_dimension_numbers_freeze(recipe, subscripts):
    sizes = {"e": 2, "t": 3, "d": 8, "f": 5, "h": 4, "k": 6}
    x, w = (normal(*map(sizes.get, letters)) for letters in subscripts.split("->")[0].split(","))
    check(lambda p, x: te.einsum(subscripts, x, p["w"], recipe=RECIPES[recipe]), {"w": w}, x, names="w")


def test_only_weights_that_nothing_else_reads_are_frozen(x):
    def apply(p, x):
        product = functools.partial(te.dense, recipe=INT8)
        x = product(product(x, p["twice"]), p["twice"]) + p["tied"][0]
        x = te.dense(product(x, p["tied"]), p["wide"], recipe=None)
        x = te.dense(product(x, p["two recipes"]), p["two recipes"], recipe=te.CurrentScaling())
        x = te.einsum("td,fd->tf", product(x, p["two ways"]), p["two ways"], recipe=INT8)
        x = product(product(x, 2 * p["scaled"]), p["bounded"], rhs_bound=1.0)
        x = product(product(x, p["folded"], lhs_bound=np.arange(1.0, 9)), p["clipped x"], lhs_bound=2.0)
        return product(product(x, lax.cond(x[0, 0] > 0, lambda: p["either"], lambda: p["or"])), p["or"])

    names = ["twice", "tied", "wide", "two recipes", "two ways", "scaled"]
    names += ["bounded", "folded", "clipped x", "either", "or", "unused"]
    parameters = dict.fromkeys(names, normal(8, 8))
    served = te.freeze(apply, parameters, x)
    assert frozen_names(served) == {"twice", "clipped x"}
    assert served["tied"] is parameters["tied"]
    assert frozen_names(te.freeze(apply, parameters, x, where=lambda path: path == ("twice",))) == {"twice"}


def test_weights_are_followed_through_loops_branches_and_maps(x):
    def apply(p, x):
        layer = jax.checkpoint(lambda x, w: te.dense(x, w, recipe=INT8))
        x = lax.scan(lambda x, w: (layer(x, w), None), x, p["scanned"])[0]
        x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], p["looped"])), (0, x))[1]
        x = lax.cond(x.sum() != 0, lambda: layer(x, p["branch"]), lambda: x)
        return jax.vmap(jax.jit(layer), (None, 0))(x, p["mapped"])

    parameters = {"scanned": normal(2, 8, 8), "looped": normal(8, 8), "branch": normal(8, 8), "mapped": normal(2, 8, 8)}
    check(apply, parameters, x, names=parameters)


def test_a_function_that_was_compiled_before_is_still_seen_into(x):
    apply, parameters = jax.jit(dense), {"w": normal(8, 8)}
    apply(parameters, x)
    check(apply, parameters, x, names="w")


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["int8", "current", "block"])
def test_a_weight_that_is_not_finite_still_shows(recipe, x):
    apply = functools.partial(dense, recipe=RECIPES[recipe])
    served = te.freeze(apply, {"w": normal(8, 8).at[2, 3].set(jnp.inf)}, x)
    assert np.isnan(apply(served, x)[:, 3]).all()


@pytest.mark.parametrize("recipe", [None, te.RowwiseScaling(), RECIPES["tensor-int8"], forward_only(ROWS, None)])
def test_another_recipe_is_refused(recipe, served, x):
    with pytest.raises(ValueError, match=r"kernel is frozen as Int\(8\) with granularity 'row', but the recipe"):
        dense(served, x, recipe)


def test_another_use_is_refused(served, x):
    with pytest.raises(ValueError, match="frozen for a product over other dimensions"):
        te.einsum("td,fd->tf", x, served["w"], recipe=INT8)
    with pytest.raises(ValueError, match="its operand is quantized already"):
        te.dense(x, served["w"], recipe=INT8, rhs_bound=1.0)
    with pytest.raises(TypeError, match="Convert dtypes before freezing"):
        dense(jax.tree.map(lambda array: array.astype(jnp.bfloat16), served), x)
    with pytest.raises(ValueError, match="Scan or map over a stack"):
        dense(jax.tree.map(lambda array: array[None], served), x)
    with pytest.raises(ValueError, match=r"need scales of shape \(4, 1\)"):
        dense({"w": dataclasses.replace(served["w"], codes=served["w"].codes[:4])}, x)
    for use in (np.asarray, lambda w: te.dense(w, x), functools.partial(te.einsum, "td,df->tf", x, recipe=None)):
        with pytest.raises(TypeError, match="is a frozen weight"):
            use(served["w"])


def test_no_gradient_goes_to_a_frozen_weight(x):
    apply = functools.partial(dense, recipe=te.CurrentScaling())  # JAX would differentiate FP8 codes.
    served = te.freeze(apply, {"w": normal(8, 8)}, x)
    with pytest.raises(ValueError, match="A frozen weight is for serving"):
        jax.grad(jax.jit(lambda p, x: apply(p, x).sum()))(served, x)
    head = jax.grad(jax.jit(lambda head, p: (apply(p, x) * head).sum()))(jnp.ones((4, 8)), served)
    np.testing.assert_array_equal(head, apply(served, x))


def test_what_cannot_be_frozen_is_refused(x):
    parameters = {"w": normal(8, 8)}
    with pytest.raises(ValueError, match="no weight to freeze"):
        te.freeze(functools.partial(dense, recipe=None), parameters, x)
    with pytest.raises(TypeError, match="needs the values of w"):
        te.freeze(dense, {"w": shaped(8, 8, dtype=jnp.float32)}, x)
    noisy = forward_only(ROWS, dataclasses.replace(ROWS, rounding="stochastic"))
    with pytest.raises(ValueError, match="rounds w stochastically"):
        te.freeze(lambda p, x: te.dense(x, p["w"], recipe=noisy, key=jax.random.key(0)), parameters, x)
    with pytest.raises(AttributeError, match="but not with the frozen ones"):
        te.freeze(lambda p, x: dense({"w": p["w"].astype(jnp.float32)}, x), parameters, x)


@pytest.mark.offline
@pytest.mark.exhaustive(unless="int8")
@pytest.mark.parametrize("recipe", ["int8", "current", "rowwise", "block"])
def test_on_an_h100_only_the_matmuls_read_the_weights(recipe):
    def apply(p, x):
        return te.norm_mlp(x, p["wi"], p["wo"], activation="swiglu", recipe=RECIPES[recipe])

    parameters, x = {"wi": shaped(512, 2, 768), "wo": shaped(768, 512)}, shaped(128, 512)
    served = jax.eval_shape(functools.partial(te.freeze, apply), parameters, x)
    launches = traffic.launches(compiler.compile_for_gpu(apply, served, x))
    large = [step for step in launches if any(np.prod(b.shape) >= 512 * 768 for b in step.inputs + step.outputs)]
    assert [(step.kernel or step.kind).startswith("te_matmul") for step in large] == [True, True]
