"""`convert_function` enters JAX's transformations. Each case is written once, for `jnp.dot` and for `te.dense`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import AxisType

import pallas_te as te
from pallas_te.layers import conversion_table
from tests.support import oracle
from tests.support.converting import assert_same_step, normal, step

X, WS = normal(0, 8, 16), normal(1, 3, 16, 16) / 4


def layer(dot, x, w):
    return jnp.tanh(dot(x, w))


def scanned(dot, ws, x, **options):
    return lax.scan(lambda x, w: (layer(dot, x, w), x), x, ws, **options)


def carried(dot, ws, x):
    """Under `checkpoint`, JAX does not see that the loop leaves the weight as it is."""
    body = jax.checkpoint(lambda carry, _: ((layer(dot, *carry), carry[1]), None))
    return lax.scan(body, (x, ws[0]), length=2)[0][0]


def looped(dot, ws, x):
    def body(carry):
        return carry[0] + 1, layer(dot, carry[1], ws[carry[0]])

    return lax.while_loop(lambda carry: carry[0] < 1 + (dot(x, ws[0])[0, 0] > 0), body, (0, x))[1]


TRANSFORMS = {
    "jit": lambda dot, ws, x: jax.jit(lambda ws, x: layer(dot, x, ws[0]))(ws, x),
    "a weight out of a jit": lambda dot, ws, x: dot(x, jax.jit(lambda ws: ws[2].T)(ws)),
    "scan": scanned,
    "reversed and unrolled": functools.partial(scanned, reverse=True, unroll=2),
    "layers along axis 1": lambda dot, ws, x: scanned(dot, ws.reshape(16, 3, 16).swapaxes(0, 1), x),
    "a shared weight in a scan": lambda dot, ws, x: lax.map(lambda row: layer(dot, row, ws[0]), x),
    "a carried weight": carried,
    "fori_loop": lambda dot, ws, x: lax.fori_loop(0, 3, lambda i, x: layer(dot, x, ws[i]), x),
    "checkpoint": lambda dot, ws, x: jax.checkpoint(functools.partial(layer, dot), prevent_cse=(True, False))(x, ws[0]),
    "cond": lambda dot, ws, x: lax.cond(x[0, 0] > 0, lambda: dot(x, ws[0]), lambda: layer(dot, x, ws[1])),
    "switch": lambda dot, ws, x: lax.switch(jnp.argmax(jnp.arange(3)), [lambda: x, lambda: -x, lambda: dot(x, ws[1])]),
    "all at once": lambda dot, ws, x: jax.jit(lambda: scanned(jax.checkpoint(jax.jit(dot)), ws, x))(),
}


def converted_and_expected(model, recipe=te.INHERIT):
    converted = te.convert_function(functools.partial(model, jnp.dot), recipe)
    return converted, functools.partial(model, functools.partial(te.dense, recipe=recipe))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_results_and_gradients_equal_the_ops(name):
    assert_same_step(*converted_and_expected(TRANSFORMS[name]), WS, X)


@pytest.mark.filterwarnings("error")
def test_with_no_recipe_results_are_identical():
    def everything(ws, x):
        return [model(jnp.dot, ws, x) for model in TRANSFORMS.values()]

    jax.tree.map(
        np.testing.assert_array_equal, step(te.convert_function(everything, None), WS, X), step(everything, WS, X)
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_while_loop_and_its_condition(sign):
    converted, expected = converted_and_expected(looped)
    np.testing.assert_allclose(converted(WS, sign * X), expected(WS, sign * X), atol=1e-5)
    assert [row.recipe is not None for row in conversion_table(converted, WS, X).rows] == [True, True]


def test_examples_of_a_mapped_while_loop_end_one_by_one():
    converted, expected = converted_and_expected(
        lambda dot, ws, xs: jax.vmap(lambda x: looped(dot, ws, x))(xs), te.RowwiseScaling()
    )
    xs = jnp.stack([X, -X])
    np.testing.assert_allclose(converted(WS, xs), expected(WS, xs), atol=1e-5)


def test_a_cond_that_each_example_decides_has_its_products_quantized():
    converted = te.convert_function(jax.vmap(lambda w, x: lax.cond(x[0] > 0, lambda: x @ w, lambda: x), (None, 0)))
    assert conversion_table(converted, WS[0], X).share == 1
    assert 1e-3 < oracle.error(converted(WS[0], X), converted.__wrapped__(WS[0], X)) < 0.05


def test_a_weight_that_a_loop_changes_is_no_weight():
    def model(p, x):
        return x @ p["head"], lax.scan(lambda w, _: (w * 2, x @ w), p["w"], length=2)[1]

    rows = conversion_table(te.convert_function(model), {"head": WS[0], "w": WS[0]}, X).rows
    assert [row.reason for row in rows] == ["", "an operand is computed from w, by mul"]


def test_it_can_be_mapped_and_exported():
    converted, expected = converted_and_expected(scanned)
    ensemble = jnp.stack([WS, 2 * WS])
    assert_same_step(jax.vmap(converted, (0, None)), jax.vmap(expected, (0, None)), ensemble, X)
    exported = jax.export.export(jax.jit(converted))(WS, X)
    np.testing.assert_allclose(exported.call(WS, X)[0], expected(WS, X)[0], atol=1e-5)


def test_a_custom_jvp_gets_a_quantized_value_and_keeps_its_rule():
    @jax.custom_jvp
    def doubled_gradient(w, x):
        return x @ w, jnp.argmax(x)

    doubled_gradient.defjvp(
        lambda p, t: (doubled_gradient(*p), (2 * (t[1] @ p[0] + p[1] @ t[0]), np.zeros((), jax.dtypes.float0)))
    )
    converted = te.convert_function(lambda w, x: doubled_gradient(w, x)[0], te.DelayedScaling())
    y, gradients = step(converted, WS[0], X)
    np.testing.assert_allclose(y, te.dense(X, WS[0]), atol=1e-5)
    jax.tree.map(np.testing.assert_allclose, gradients, step(converted.__wrapped__, WS[0], X)[1])
    assert conversion_table(converted, WS[0], X).rows[0].reason.startswith("only forward")


policies = jax.checkpoint_policies
POLICIES = {
    "none": None,
    "dots": policies.dots_saveable,
    "unbatched dots": policies.dots_with_no_batch_dims_saveable,
    "offloaded": policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "named": policies.save_only_these_names("up"),
    "all other names": policies.save_any_names_but_these("up"),
    "by shape": lambda primitive, *operands, **_: primitive is lax.dot_general_p and operands[1].shape == (16, 24),
    "ours": te.dots_saveable,
}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_checkpoints_policy_saves_what_it_saved_before(policy, capsys):
    @functools.partial(jax.checkpoint, policy=POLICIES[policy])
    def block(p, x):
        x = jnp.sin(checkpoint_name(x @ p["up"], "up"))
        x = jnp.sin(x.reshape(2, 4, 24) @ p["experts"])
        return jnp.sin(x @ p["down"])

    def saved(function):
        print_saved_residuals(
            function, {"up": normal(0, 16, 24), "experts": normal(1, 2, 24, 32), "down": normal(2, 32, 8)}, X
        )
        return sorted(re.findall(r"^\S+", capsys.readouterr().out, re.MULTILINE))

    assert saved(te.convert_function(block)) == saved(block)


def on_mesh(kind):
    return jax.make_mesh((2, 4), ("data", "tensor"), (kind, kind))


def manual(ws, x, check_vma):
    def local(x, up, down):
        up = lax.all_gather(up, "data", tiled=True)
        return lax.psum(jnp.tanh(x @ up) @ down, "tensor")

    specs = P("data"), P("data", "tensor"), P("tensor")
    return jax.shard_map(local, in_specs=specs, out_specs=P("data"), check_vma=check_vma)(x, ws[0], ws[1])


def explicit(ws, x):
    x, up, down = jax.reshard((x, ws[0], ws[1]), (P("data"), P(None, "tensor"), P("tensor")))
    return jax.lax.dot_general(down, jnp.tanh(x @ up), (((0,), (1,)), ((), ())), out_sharding=P("tensor", "data")).T


def automatic(ws, x):
    up = jax.jit(jnp.dot, in_shardings=(P("data"), P("data", "tensor")), out_shardings=P("data", "tensor"))
    return jnp.tanh(up(x, ws[0])) @ lax.with_sharding_constraint(ws[1], P("tensor"))


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (AxisType.Auto, functools.partial(manual, check_vma=True)),
        (AxisType.Auto, functools.partial(manual, check_vma=False)),
        (AxisType.Explicit, explicit),
        (AxisType.Auto, automatic),
    ],
    ids=["shard_map", "unchecked", "explicit", "auto"],
)
def test_a_mesh_gives_one_devices_results(kind, model):
    x = X.at[0, 0].set(30.0)  # On one shard, so that a local scale would show.
    expected = step(lambda ws, x: te.dense(jnp.tanh(te.dense(x, ws[0])), ws[1]), WS, x)

    def replicated(ws, x):
        y = te.convert_function(model)(ws, x)
        assert jax.typeof(y) == jax.typeof(model(ws, x))
        return jax.reshard(y, P()) if kind == AxisType.Explicit else y

    with jax.set_mesh(on_mesh(kind)):
        got = step(replicated, np.asarray(WS), np.asarray(x))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), got, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_that_take_different_branches_do_not_wait_for_each_other(check_vma):
    def stage(w, x):
        return lax.cond(lax.axis_index("data") == 0, lambda: x @ w, lambda: x)

    model = jax.shard_map(stage, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check_vma)
    with jax.set_mesh(on_mesh(AxisType.Auto)):
        y = jax.jit(te.convert_function(model))(np.asarray(WS[0]), np.asarray(X))
    np.testing.assert_allclose(y, jnp.concatenate([te.dense(X[:4], WS[0]), X[4:]]), atol=1e-5)


def test_the_numerics_report_names_each_converted_layer():
    converted = te.convert_function(lambda p, x: TRANSFORMS["all at once"](jnp.dot, p["w"], x)[0].sum())
    rows = te.numerics_report(converted, {"w": WS}, X).rows
    weights = {row.layer: row.amax for row in rows if row.tensor == "weight"}
    assert weights == {f"w[{index}]": float(jnp.abs(w).max()) for index, w in enumerate(WS)}
