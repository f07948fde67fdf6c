"""Which products `convert_function` quantizes, and that each then equals the op."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import pallas_te as te
from pallas_te.layers import conversion_table, convert
from tests.support import oracle
from tests.support.converting import assert_same_step, normal, quantized, reasons
from tests.support.helpers import RECIPES, shaped

X, W = normal(0, 2, 6, 16), normal(1, 16, 24)


@pytest.mark.parametrize("recipe", [*RECIPES.values(), te.Int8()], ids=[*RECIPES, "int8"])
def test_a_product_and_its_gradients_equal_denses(recipe):
    converted = te.convert_function(lambda p, x: x @ p["w"], recipe)
    assert_same_step(converted, lambda p, x: te.dense(x, p["w"], recipe=recipe), {"w": W}, X)


def test_it_runs_on_the_kernels():
    x, w = normal(0, 8, 128, dtype=jnp.bfloat16), normal(1, 64, 128)
    with te.backend("interpret"):
        y = te.convert_function(lambda w, x: x @ w.astype(x.dtype).T)(w, x)
    assert oracle.error(y, te.dense(x, w.T)) < 2e-3


# For each way to multiply: the parameter's shape, the function, and the same with the op.
FORMS = {
    "on the left": ((24, 16), lambda w, x: w @ x[0].T, lambda w, x: te.dense(x[0], w.T).T),
    "transposed": ((24, 16), lambda w, x: x @ w.T, lambda w, x: te.dense(x, w.T)),
    "permuted": (
        (3, 8, 16),
        lambda w, x: jnp.einsum("btd,dkh->btkh", x, w.transpose(2, 1, 0)),
        lambda w, x: te.dense(x, w.transpose(2, 1, 0)),
    ),
    "permuted, on the left": (
        (16, 3, 8),
        lambda w, x: lax.dot_general(w.transpose(2, 0, 1), x, (((1,), (2,)), ((), ()))),
        lambda w, x: te.dense(x, w).transpose(3, 2, 0, 1),
    ),
    "batched": ((2, 16, 8), lambda w, x: x @ w, lambda w, x: te.einsum("btd,bdf->btf", x, w)),
    "two sums": ((6, 16, 8), lambda w, x: jnp.tensordot(x, w), lambda w, x: te.einsum("btd,tdf->bf", x, w)),
    "reshaped": ((384,), lambda w, x: x @ w.reshape(16, 24), lambda w, x: te.dense(x, w.reshape(16, 24))),
    "sliced": ((3, 16, 8), lambda w, x: x @ w[1], lambda w, x: te.dense(x, w[1])),
    "at a traced index": ((3, 16, 8), lambda w, x: x @ w[jnp.argmax(jnp.arange(2))], lambda w, x: te.dense(x, w[1])),
    "split": ((16, 8), lambda w, x: x @ jnp.split(w, 2, 1)[1], lambda w, x: te.dense(x, w[:, 4:])),
    "unstacked": ((2, 16, 8), lambda w, x: x @ jnp.unstack(w)[1], lambda w, x: te.dense(x, w[1])),
    "a vector": ((16,), lambda w, x: x @ w, lambda w, x: te.dense(x, w[:, None])[..., 0]),
    "for one example": (
        (24, 16),
        lambda w, x: jax.vmap(jax.vmap(lambda token: w @ token))(x),
        lambda w, x: te.dense(x, w.T),
    ),
    "cast from float32": (
        (16, 24),
        lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16),
        lambda w, x: te.dense(x.astype(jnp.bfloat16), w),
    ),
    "into float32": (
        (16, 24),
        lambda w, x: jnp.dot(x.astype(jnp.bfloat16), w, preferred_element_type=jnp.float32),
        lambda w, x: te.dense(x.astype(jnp.bfloat16).astype(jnp.float32), w),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_is_found_however_it_is_multiplied(form):
    shape, function, expected = FORMS[form]
    with te.autocast(te.RowwiseScaling()):  # Its scales depend on which operand is the weight, and on its layout.
        assert_same_step(te.convert_function(function), expected, normal(1, *shape), X)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_ragged_dot_equals_the_op(recipe):
    sizes, recipe = jnp.array([4, 0, 7]), RECIPES[recipe]
    converted = te.convert_function(lambda w, x: lax.ragged_dot(x, w.swapaxes(1, 2), sizes), recipe)
    expected = lambda w, x: te.ragged_dot(x, w.swapaxes(1, 2), sizes, recipe=recipe)  # noqa: E731
    assert_same_step(converted, expected, normal(1, 3, 8, 16), X.reshape(12, 16))


@pytest.mark.parametrize("shape", [(0, 16), (1, 16), (16,)])
def test_any_number_of_tokens_works(shape):
    assert_same_step(te.convert_function(lambda w, x: x @ w), lambda w, x: te.dense(x, w), W, normal(0, *shape))


def test_a_nan_reaches_the_result():
    assert jnp.isnan(te.convert_function(lambda w, x: x @ w)(W, X.at[0, 0, 0].set(jnp.nan))[0, 0]).all()


@jax.custom_vjp
def own_gradient(w, x):
    return x @ w


own_gradient.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, dy: (0 * saved[0], dy @ saved[0].T))
CONVOLUTION = (1,), "SAME", None, None, ("NHC", "HIO", "NHC")

STAYS = {
    "neither operand is a weight": lambda w, x: x @ x.mT,
    "precision=HIGHEST": lambda w, x: jnp.dot(x, w, precision="highest"),
    "an operand is computed from other, by mul": lambda w, x: x @ (2 * w),
    "it sums over no dimension": lambda w, x: jnp.einsum("btd,d->btd", x, w[:, 0]),
    "a product in int32": lambda w, x: x.astype(int) @ w.astype(int),
    "a convolution": lambda w, x: lax.conv_general_dilated(x, w[None], *CONVOLUTION),
    "an op of pallas_te, which keeps its own recipe": lambda w, x: te.dense(x, w, recipe=te.Int8()),
    "left wide by an op, a layer or a conversion of pallas_te": lambda w, x: te.dense(x, w, recipe=None),
}
OUT_OF_REACH = {
    "inside custom_vjp": own_gradient,
    "inside platform_dependent": lambda w, x: lax.platform_dependent(cuda=lambda: x @ w, default=lambda: x @ w),
    "passed to custom_linear_solve": lambda w, x: lax.custom_linear_solve(
        lambda v: w[:, :16] @ v, x[0, 0], lambda matvec, b: matvec(b)
    ),
}


def beside_a_dense_layer(function):
    return te.convert_function(lambda p, x: (x @ p["dense"], function(p["other"], x)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reason", STAYS)
def test_other_products_stay_as_they_are(reason):
    converted, parameters = beside_a_dense_layer(STAYS[reason]), {"dense": W, "other": W}
    np.testing.assert_array_equal(converted(parameters, X)[1], STAYS[reason](W, X))
    assert [row.reason for row in conversion_table(converted, parameters, X).rows] == ["", reason]


@pytest.mark.parametrize("reason", OUT_OF_REACH)
def test_what_cannot_be_entered_is_reported(reason):
    converted, parameters = beside_a_dense_layer(OUT_OF_REACH[reason]), {"dense": W, "other": W}
    with pytest.warns(UserWarning, match=rf"cannot reach.*other \({reason}\)"):
        np.testing.assert_array_equal(converted(parameters, X)[1], OUT_OF_REACH[reason](W, X))
    with warnings.catch_warnings(action="error"):
        accepted = te.convert_function(converted.__wrapped__, rules={"other": None})
        assert reasons(accepted, parameters, X) == {"dense": "", "other": reason}


def test_every_way_of_asking_for_a_wide_product_is_kept():
    wide_linear = convert(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), None)

    def model(p, x):
        w = p["w"]
        te.einsum("btd,df->btf", x, w, recipe=None)
        te.dot_general(x, w, (((2,), (0,)), ((), ())), recipe=None)
        te.ragged_dot(x[0], w[None], jnp.array([6]), recipe=None)
        te.convert_function(jax.jit(lambda w, x: x @ w), None)(w, x)
        convert(nn.Dense(24, use_bias=False), None).apply({"params": {"kernel": w}}, x)
        return p["linear"](x), x @ w

    rows = conversion_table(te.convert_function(model), {"w": W, "linear": wide_linear}, X).rows
    assert [row.recipe is not None for row in rows] == [False] * 6 + [True]


def test_a_row_at_a_traced_index_is_an_activation():
    converted = te.convert_function(lambda p, token: p["embed"][token] @ p["w"], rules={"embed": None})
    assert reasons(converted, {"embed": W.T, "w": W}, jnp.int32(3)) == {"w": ""}


def test_a_gradient_inside_the_function_is_not_quantized_as_a_forward_product():
    converted = te.convert_function(jax.grad(lambda w, x: jnp.sum((x @ w) ** 2), 1))
    with pytest.warns(UserWarning, match="convert the loss, and differentiate that"):
        assert quantized(converted, W, X) == 1


def test_an_embeddings_rows_are_activations_and_its_transpose_is_a_weight():
    def model(p, tokens):
        x = p["embedding"][tokens]
        return (x @ x.T @ x) @ p["embedding"].T

    rows = conversion_table(te.convert_function(model), {"embedding": W}, jnp.arange(4)).rows
    assert [(row.path, row.recipe is not None) for row in rows] == [("", False), ("", False), ("embedding", True)]


def stack(p, x):
    x, _ = lax.scan(lambda x, layer: (x @ layer["up"] @ layer["down"], None), x, p["layers"])
    return (x @ x.T @ x) @ p["head"]


STACK = {"layers": {"up": shaped(3, 16, 32), "down": shaped(3, 32, 16)}, "head": shaped(16, 64)}, shaped(8, 16)


def test_rules_choose_by_path_and_the_table_counts_the_work():
    rules = {"head": None, "*/down": te.BlockScaling()}
    table = conversion_table(te.convert_function(stack, te.RowwiseScaling(), rules=rules), *STACK)
    assert [(row.path, row.work, row.recipe, row.reason) for row in table.rows] == [
        ("layers/up", 3 * 8 * 16 * 32, te.RowwiseScaling(), ""),
        ("layers/down", 3 * 8 * 16 * 32, te.BlockScaling(), "rule '*/down'"),
        ("", 8 * 16 * 8, None, "neither operand is a weight"),
        ("", 8 * 16 * 8, None, "neither operand is a weight"),
        ("head", 8 * 16 * 64, None, "rule 'head'"),
    ]
    assert table.share == 24 / 34
    assert "70.6% of the matmul work is quantized" in repr(table)


def test_the_default_recipe_is_autocasts_at_each_call():
    converted = jax.jit(te.convert_function(lambda w, x: x @ w))
    for recipe in (te.RowwiseScaling(), None, te.CurrentScaling()):
        with te.autocast(recipe):
            np.testing.assert_allclose(converted(W, X), te.dense(X, W), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"heda": None}, "matches no parameter. The nearest paths are \\['head'"),
        ({"layers": None, "layers/up": None}, "earlier rules take all"),
        ({"scale": te.BlockScaling()}, "scale \\(no product has it as its weight\\)"),
    ],
)
def test_a_rule_that_decides_nothing_is_an_error(rules, message):
    converted = te.convert_function(lambda p, x: stack(p, x * p["scale"]), rules=rules)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(converted, STACK[0] | {"scale": shaped(16)}, STACK[1])


def test_a_rule_may_name_a_weight_that_this_call_does_not_use():
    converted = te.convert_function(stack, rules={"extra": te.BlockScaling()})
    assert "extra" not in reasons(converted, STACK[0] | {"extra": shaped(16, 16)}, STACK[1])


@pytest.mark.parametrize(
    ("function", "rules", "why"),
    [
        (lambda p, x: x @ W, {}, "no product has a weight as an operand"),
        (lambda p, x: x @ p["w"], {"w": None}, "w \\(rule 'w'\\)"),
        (lambda p, x: jnp.dot(x, p["w"], precision="high"), {}, "w \\(precision=HIGH\\)"),
    ],
)
def test_converting_nothing_warns(function, rules, why):
    with pytest.warns(UserWarning, match=f"quantizes no product: {why}") as caught:
        te.convert_function(function, rules=rules)({"w": W}, X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: te.convert_function({"w": W}), TypeError, "must be callable, got dict"),
        (lambda: te.convert_function(nnx.Linear(2, 2, rngs=nnx.Rngs(0))), TypeError, "must be its first argument"),
        (lambda: te.convert_function(stack, "fp8"), ValueError, "recipe must be a Recipe"),
        (lambda: te.convert_function(stack, rules=["head"]), TypeError, "rules must map"),
        (lambda: te.convert_function(te.convert_function(stack)), TypeError, "converted already"),
        (lambda: te.convert_function(lambda p, scaling_state: p), ValueError, "takes scaling_state= itself"),
        (lambda: conversion_table(te.convert_function(stack)), TypeError, "needs the arguments of a call"),
        (lambda: conversion_table(stack, *STACK), TypeError, "use pallas_te.convert_function"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
