"""Row and block scales, and products left in bf16, through every op."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te import E4M3, E5M2, Matmul, Quantizer, Recipe
from tests.support import oracle
from tests.support.helpers import RECIPES, each_backend, with_gradients
from tests.support.products import check_dense

ROW, BLOCK, MXFP8 = RECIPES["rowwise"], RECIPES["block"], RECIPES["mxfp8"]
STRIP, SQUARE = Quantizer(E4M3, (1, 128)), Quantizer(E4M3, (128, 128))
PRESETS = {name: recipe for name, recipe in RECIPES.items() if name != "current"}
each_preset = pytest.mark.parametrize("recipe", PRESETS.values(), ids=PRESETS)
CUSTOM = {
    "powers of two": te.BlockScaling(power_of_two=True, gradient_format=E5M2),
    "rowwise powers of two": te.RowwiseScaling(power_of_two=True),
    "bf16 weight gradient": dataclasses.replace(BLOCK, drhs=None),
    "bf16 input gradient": dataclasses.replace(ROW, dlhs=None),
    "bf16 forward": dataclasses.replace(BLOCK, forward=None),
    "one operand": Recipe(Matmul(None, SQUARE), Matmul(STRIP, None), Matmul(None, Quantizer(E4M3, "row"))),
    "a bit of everything": Recipe(
        Matmul(Quantizer(E4M3, "row"), Quantizer(E4M3, power_of_two=True)), Matmul(SQUARE, STRIP), Matmul(STRIP, SQUARE)
    ),
    "mxfp8 with E5M2 gradients, recast": te.MXFP8(gradient_format=E5M2, recast=True),
    "mxfp8 beside blocks": Recipe(MXFP8.forward, BLOCK.dlhs, Matmul(MXFP8.drhs.lhs, None)),
    "recast": te.BlockScaling(recast=True),
}


@each_backend
@each_preset
@pytest.mark.exhaustive(unless="xla|block")
def test_a_product_and_its_gradients_match_the_oracle(backend, recipe):
    with te.backend(backend):
        check_dense(recipe, 150, 270, 131, oracle.BF16)


@pytest.mark.parametrize("name", CUSTOM)
def test_other_recipes_match_the_oracle(name):
    check_dense(CUSTOM[name], 150, 270, 131)


@each_preset
@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 200, 3), (3, 0, 5), (256, 128, 384)], ids=str)
def test_any_size_works(recipe, sizes):
    check_dense(recipe, *sizes)


@each_preset
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bmk,bnk->bmn", [(2, 140, 130), (2, 150, 130)]),
        ("km,kn->mn", [(130, 140), (130, 150)]),
        ("bthd,hdo->bto", [(3, 50, 4, 64), (4, 64, 130)]),
        ("btd,dhk->bthk", [(2, 128, 130), (130, 3, 50)]),
        ("k,kn->n", [(130,), (130, 5)]),
        ("m,n->mn", [(130,), (140,)]),
    ],
)
@pytest.mark.exhaustive(unless="block")
def test_blocks_run_along_the_flattened_contraction_of_any_einsum(recipe, subscripts, shapes):
    (left, right), out = subscripts.split("->")[0].split(","), subscripts.split("->")[1]
    b, m, k, n = (
        [c for c in dict.fromkeys(left + right) if (c in left, c in right, c in out) == key]
        for key in [(True, True, True), (True, False, True), (True, True, False), (False, True, True)]
    )
    sizes = dict(zip(left + right, shapes[0] + shapes[1], strict=True))

    def matrices(x, letters, *groups):
        x = np.transpose(x, [letters.index(c) for group in groups for c in group])
        return x.reshape([int(np.prod([sizes[c] for c in group])) for group in groups])

    lhs, rhs, dy = (oracle.uneven(i, *map(sizes.get, s)).astype(np.float32) for i, s in enumerate((left, right, out)))
    y, (dlhs, drhs) = jax.jit(with_gradients(functools.partial(te.einsum, subscripts, recipe=recipe)))(dy, lhs, rhs)
    exact, pullback = oracle.dense(recipe, matrices(lhs, left, b, m, k), matrices(rhs, right, b, k, n))
    actual = matrices(y, out, b, m, n), matrices(dlhs, left, b, m, k), matrices(drhs, right, b, k, n)
    assert max(map(oracle.error, actual, (exact, *pullback(matrices(dy, out, b, m, n))))) < oracle.rounding(np.float32)


@pytest.mark.parametrize(("backend", "width"), [("xla", 100), ("xla", 128), ("interpret", 128)])
@each_preset
@pytest.mark.exhaustive(unless="xla")
def test_the_mlp_and_its_gradients_match_the_oracle(backend, width, recipe):
    shapes = (140, 130), (140, 130), (130, 2, width), (width, 130), (130,)
    dy, x, wi, wo, scale = (oracle.normal(i, *s, dtype=np.float32, deviation=0.2) for i, s in enumerate(shapes))

    def mlp(x, wi, wo, scale):
        return te.norm_mlp(x, wi, wo, scale=scale, activation="swiglu", recipe=recipe)

    with te.backend(backend):
        y, gradients = jax.jit(with_gradients(mlp))(dy, x, wi, wo, scale)
    normed, norm_back = oracle.norm(x, scale, centred=True)
    z, first_back = oracle.dense(recipe, normed, wi.reshape(130, -1))
    hidden, activation_back = oracle.activation("swiglu", z.reshape(140, 2, width))
    exact, second_back = oracle.dense(recipe, hidden, wo)
    dhidden, dwo = second_back(dy)
    dnormed, dwi = first_back(activation_back(dhidden).reshape(140, -1))
    dx, dscale, _ = norm_back(dnormed)
    # float32 tips a few ties, each worth a step of one code. Other scales would be off by 3e-2.
    assert max(map(oracle.error, (y, *gradients), (exact, dx, dwi.reshape(wi.shape), dwo, dscale))) < 3e-3


@pytest.mark.parametrize("recipe", [ROW, BLOCK, MXFP8], ids=["rowwise", "block", "mxfp8"])
def test_an_outlier_costs_the_other_rows_nothing(recipe):
    x, w = oracle.normal(0, 256, 256).at[0, 0].set(1e7), oracle.normal(1, 256, 64)
    exact = (oracle.f64(x) @ oracle.f64(w))[1:]
    assert oracle.error(te.dense(x, w, recipe=recipe)[1:], exact) < 0.04
    assert oracle.error(te.dense(x, w, recipe=te.CurrentScaling())[1:], exact) > 0.9


@each_preset
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_operand_shows_in_every_product_that_reads_it(recipe, bad):
    step = jax.jit(with_gradients(functools.partial(te.dense, recipe=recipe)))
    for index in range(3):
        operands = [oracle.normal(seed, 130, 130) for seed in range(3)]
        operands[index] = operands[index].at[129, 5].set(bad)
        y, (dx, dw) = step(*operands)
        assert [bool(jnp.isfinite(result).all()) for result in (y, dx, dw)] == [index == other for other in range(3)]


@pytest.mark.parametrize(
    ("granularity", "axis", "scales"),
    [
        ("row", -1, (140, 1)),
        ("row", 0, (1, 300)),
        ((1, 128), -1, (140, 3)),
        ((1, 128), 0, (2, 300)),
        ((128, 128), -1, (2, 3)),
    ],
    ids=str,
)
def test_quantize_gives_a_scale_for_each_row_or_block(granularity, axis, scales):
    x, quantizer = oracle.uneven(0, 140, 300, dtype=np.float32), Quantizer(E4M3, granularity)
    q = te.quantize(x, quantizer, axis=axis)
    exact = oracle.rounded(x, quantizer) if axis else oracle.rounded(x.T, quantizer).T
    assert (q.data.shape, q.scale_inv.shape, q.granularity) == (x.shape, scales, granularity)
    assert oracle.error(q.dequantize(), exact) < 1e-6
    by_hand = q.scale_inv
    for dim, count in enumerate(scales):
        by_hand = (
            by_hand if count in (1, x.shape[dim]) else np.take(np.asarray(by_hand), np.arange(x.shape[dim]) // 128, dim)
        )
    assert oracle.error(oracle.f64(q.data) * by_hand, exact) < 1e-6
    stack = jax.vmap(functools.partial(te.quantize, format=quantizer, axis=axis))(jnp.stack([x, 2 * x]))
    assert oracle.error(stack.dequantize()[1], 2 * exact) < 1e-6


@each_preset
def test_dense_takes_quantized_operands_and_recasts_them_across_their_scales(recipe):
    dy, x, w = (oracle.uneven(seed, 140, 140, dtype=np.float32) for seed in range(3))

    def layer(x, w):
        normed = te.rms_norm(x, None, quantizer=recipe.forward.lhs)
        return te.dense(normed, te.quantize(w, recipe.forward.rhs, axis=0), recipe=recipe)

    y, (_, dw) = jax.jit(with_gradients(layer))(dy, x, w)
    normed = oracle.rounded(oracle.norm(x, centred=False)[0], recipe.forward.lhs)
    exact, pullback = oracle.dense(recipe, normed, w)
    assert oracle.error(y, exact) < 1e-3
    assert oracle.error(dw, pullback(dy)[1]) < 1e-2  # Values on one grid meet many ties on another.


def test_an_mx_scale_is_the_amax_over_448_rounded_up_to_a_power_of_two():
    amax = np.float32([[448, 449, 3.5, 3.6, 0, np.inf, 1e-37]])
    q = te.quantize(np.repeat(amax, 32, 1)[:, :-7], MXFP8.forward.lhs)
    assert q.scale_inv.dtype == jnp.float8_e8m0fnu
    assert np.asarray(q.scale_inv).view(np.uint8).tolist() == [[127, 128, 120, 121, 127, 255, 1]]
    assert oracle.f64(q.data)[0, :128:32].tolist() == [448, 224, 448, 224]


X = jnp.ones((4, 256))
ERRORS = {
    "and no others": lambda: Quantizer(E4M3, (1, 64)),
    "only in E4M3 or E5M2": lambda: Quantizer(te.Int(8), (1, 32)),
    r"Give both operands \(1, 32\)": lambda: Matmul(MXFP8.forward.lhs, STRIP),
    "granularity must be": lambda: Quantizer(E4M3, "column"),
    "Give both operands blocks": lambda: Matmul(STRIP, Quantizer(E4M3)),
    "accumulation='precise'": lambda: Matmul(STRIP, SQUARE, "fast"),
    "leave history out": lambda: Quantizer(E4M3, "row", history=4),
    "Give history= too": lambda: Quantizer(E4M3, margin=1),
    "history must be an integer of at least 1": lambda: te.DelayedScaling(history=0),
    "margin must be an integer from 0": lambda: te.DelayedScaling(margin=-1),
    "'max' or 'most_recent'": lambda: te.DelayedScaling(algorithm="mean"),
    "agree on the length": lambda: dataclasses.replace(te.DelayedScaling(), drhs=te.DelayedScaling(history=2).drhs),
    "with_history": lambda: te.dense(X, X.T, recipe=te.DelayedScaling()),
    "nowhere to keep one": lambda: te.make_dot_general(te.DelayedScaling())(X, X.T, (((1,), (0,)), ((), ()))),
    "Leave history out": lambda: te.quantize(X, te.DelayedScaling().forward.lhs),
    "contradicts": lambda: te.quantize(X, STRIP, scale=1.0),
    "first or last": lambda: te.quantize(X[None], STRIP, axis=1),
    "the recipe's own Quantizer": lambda: te.dense(te.quantize(X, E4M3), X.T, recipe=BLOCK),
    "with axis=0": lambda: te.dense(X, te.quantize(X.T, ROW.forward.rhs), recipe=ROW),
    "along with the codes": lambda: te.dense(
        dataclasses.replace(te.quantize(X, STRIP), data=X[:2].astype(E4M3.dtype)), X.T
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_recipe_that_cannot_work_says_what_to_do(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize("recipe", [BLOCK, MXFP8], ids=["block", "mxfp8"])
def test_cublaslt_refuses_block_scales(recipe):
    with te.backend("pallas", matmul="cublaslt"), pytest.raises(ValueError, match="Use matmul='pallas'"):
        jax.eval_shape(functools.partial(te.dense, recipe=recipe), X, X.T)
