"""Delayed scaling and stochastic rounding with the state and the key as explicit values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import pallas_te as te
from tests.support.converting import normal

DELAYED = te.DelayedScaling(history=4)
X, W = normal(0, 8, 16), normal(1, 16, 16)
WS = jnp.stack([W, 2 * W, 4 * W])
SIZES = jnp.array([3, 0, 5])


def amax(x):
    return float(jnp.abs(x).max())


def after_a_step(loss, trained):
    optimizer = te.with_scaling_state(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.0)))

    @jax.jit
    def step(trained):
        updates, _ = optimizer.update(jax.grad(loss)(trained), optimizer.init(trained), trained)
        return optax.apply_updates(trained, updates)

    return step(trained)


def recorded(function, parameters, *args):
    """By name, the amaxes of x, the weight and dy after one step."""
    converted = te.convert_function(function, DELAYED)
    trained = parameters, converted.init_scaling_state(parameters, *args)
    _, state = after_a_step(lambda trained: 3 * converted(trained[0], *args, scaling_state=trained[1]).sum(), trained)
    return {name: np.asarray(history[..., 0]) for (name, _), history in te.amax_histories(state).items()}


def test_each_layer_of_a_scan_has_its_own_history():
    def model(p, x):
        return lax.map(jax.checkpoint(jax.jit(lambda w: x @ w)), p["layers"]["w"])

    [(name, amaxes)] = recorded(model, {"layers": {"w": WS}}, X).items()
    assert name == "layers/w[i]"
    np.testing.assert_array_equal(amaxes, [[amax(X), amax(w), 3] for w in WS])


def test_the_names_of_states_are_those_that_the_docs_promise():
    def model(p, x):
        parts = p["stack"][0], p["stack"][2], jnp.split(p["fused"], 2, 1)[1], p["stack"][jnp.argmax(x[0, :3])]
        grouped = lax.ragged_dot(x, p["stack"], SIZES)
        return sum((x @ w).sum() for w in parts) + grouped.sum() + (x @ p["stack"]).sum()

    state = te.convert_function(model, DELAYED).init_scaling_state({"stack": WS, "fused": W}, X)
    assert {name: entry["scaling_state"].shape[:-2] for name, entry in state.items()} == {
        "stack[0:1]": (),
        "stack[2:3]": (),
        "fused[:,8:16]": (),
        "stack[?]": (),
        "stack": (3,),
        "stack #2": (),
    }


def test_uses_of_one_weight_record_the_largest_amax():
    def model(p, x):
        return lax.map(lambda factor: factor * x @ p["w"], jnp.array([1.0, 4.0, 2.0])).sum() + (x @ p["w"]).sum()

    np.testing.assert_allclose(recorded(model, {"w": W}, X)["w"], [4 * amax(X), amax(W), 3], rtol=0.008)


def test_each_group_has_its_own_history():
    amaxes = recorded(lambda w, x: lax.ragged_dot(x, w, SIZES), WS, X)["weight"]
    np.testing.assert_array_equal(amaxes[:, 0], [amax(X[:3]), 0, amax(X[3:])])


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_records_the_whole_tensors_amax(check_vma):
    model = jax.shard_map(lambda w, x: x @ w, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check_vma)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        amaxes = recorded(model, np.asarray(W), np.asarray(X))["weight"]
    np.testing.assert_array_equal(amaxes, [amax(X), amax(W), 3])


def test_a_device_that_skips_a_product_is_not_waited_for():
    def stage(w, x):
        w = lax.pcast(w, "stage", to="varying")
        return lax.cond(lax.axis_index("stage") == 0, lambda: x @ w, lambda: x)

    with jax.set_mesh(jax.make_mesh((2,), ("stage",), (AxisType.Auto,))):
        model = jax.shard_map(stage, in_specs=(P(), P("stage")), out_specs=P("stage"))
        amaxes = recorded(model, np.asarray(W), np.asarray(X))["weight"]
    np.testing.assert_array_equal(amaxes, [amax(X[:4]), amax(W), 3])


def test_the_history_sets_the_next_scale_and_survives_a_checkpoint(tmp_path):
    converted = te.convert_function(lambda p, x: x @ p["a"]["w"][1], DELAYED)
    parameters = {"a": {"w": WS}}
    trained = {"params": parameters, "scaling": converted.init_scaling_state(parameters, X)}
    trained = after_a_step(lambda t: converted(t["params"], X, scaling_state=t["scaling"]).sum(), trained)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", trained)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "step", trained)["scaling"]
    saturated = jnp.clip(10 * X, -amax(X), amax(X))
    np.testing.assert_allclose(
        converted(parameters, 10 * X, scaling_state=state), te.dense(saturated, WS[1]), atol=1e-4
    )


def test_a_missing_or_unsuitable_state_is_named():
    converted = te.convert_function(lambda p, x: lax.map(lambda w: x @ w, p["w"]), DELAYED)
    state = converted.init_scaling_state({"w": WS}, X)
    with pytest.raises(ValueError, match=r"history for w\[i\], and scaling_state= has none.*init_scaling_state"):
        converted({"w": WS}, X)
    with pytest.raises(
        ValueError, match=r"scaling_state\['w\[i\]'\] has shape \(3, 3, \d+\), but this call needs \(2,"
    ):
        converted({"w": WS[:2]}, X, scaling_state=state)
    with pytest.raises(TypeError, match="must stay float32"):
        converted({"w": WS}, X, scaling_state=jax.tree.map(jnp.bfloat16, state))
    with pytest.raises(ValueError, match="its scaling state is not"):
        jax.grad(lambda p: converted(p, X, scaling_state=state).sum())({"w": WS})


def test_one_training_loop_serves_every_recipe():
    converted = te.convert_function(lambda w, x: x @ w, te.BlockScaling())
    assert converted.init_scaling_state(W, X) == te.init_scaling_state(te.BlockScaling()) == {}
    y = converted(W, X, scaling_state={}, rounding_key=jax.random.key(0))
    np.testing.assert_allclose(y, te.dense(X, te.with_history(W, {}), recipe=te.BlockScaling()), atol=1e-5)


MESH = jax.make_mesh((2,), ("tensor",), (AxisType.Auto,))
OPS = {
    "dense": te.dense,
    "dot_general": lambda x, w, **o: te.dot_general(x, w, (((1,), (1,)), ((), ())), **o),
    "einsum": functools.partial(te.einsum, "td,df->ft"),
    "norm_dense": te.norm_dense,
    "norm_mlp": lambda x, w, **o: te.norm_mlp(x, te.with_history(W[:, None], te.init_scaling_state(DELAYED)), w, **o),
    "linear_cross_entropy": lambda x, w, **o: te.linear_cross_entropy(x, w, jnp.arange(8), **o),
    "row_parallel_dense": functools.partial(te.row_parallel_dense, tensor_axes="tensor", mesh=MESH),
}


@pytest.mark.parametrize("op", OPS)
def test_a_plain_op_keeps_a_history(op):
    def loss(p, recipe=DELAYED):
        return OPS[op](X, te.with_history(p["w"], p["seen"]), recipe=recipe).sum()

    parameters = after_a_step(loss, {"w": W, "seen": te.init_scaling_state(DELAYED)})
    x_amax, w_amax, dy_amax = te.amax_histories(parameters)["seen", "scaling_state"][:, 0]
    assert w_amax == amax(W) and x_amax > 0 and dy_amax > 0
    np.testing.assert_allclose(
        jax.jit(loss, static_argnums=1)(parameters, None), OPS[op](X, W, recipe=None).sum(), 1e-5
    )


def test_a_plain_ragged_dot_keeps_a_history_for_each_group():
    def loss(p):
        return te.ragged_dot(X, te.with_history(p["w"], p["seen"]), SIZES, recipe=DELAYED).sum()

    parameters = after_a_step(loss, {"w": WS, "seen": te.init_scaling_state(DELAYED, 3)})
    assert te.amax_histories(parameters)["seen", "scaling_state"][:, 0, 0].tolist() == [amax(X[:3]), 0, amax(X[3:])]


def test_a_state_in_the_wrong_place_is_named():
    state = te.init_scaling_state(DELAYED)
    with pytest.raises(TypeError, match="a whole result of init_scaling_state"):
        te.with_history(W, state["scaling_state"])
    with pytest.raises(TypeError, match="must be the right operand"):
        te.einsum("df,td->tf", te.with_history(W, state), X, recipe=DELAYED)
    with pytest.raises(ValueError, match="needs one history of 4"):
        te.dense(X, te.with_history(W, te.init_scaling_state(DELAYED, 3)), recipe=DELAYED)


NOISY = te.Quantizer(te.E4M3, rounding="stochastic")
STOCHASTIC = te.Recipe(te.Matmul(NOISY, te.Quantizer(te.E4M3)), None, None)


def test_every_product_and_every_iteration_has_its_own_noise():
    def model(w, x):
        block = jax.jit(lambda: x @ w)
        looped = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].at[c[0]].set(x @ w)), (0, WS[:2, :8]))[1]
        return jnp.stack([x @ w, x @ w, block(), block(), *lax.map(lambda _: x @ w, jnp.arange(2)), *looped])

    converted = jax.jit(te.convert_function(model, STOCHASTIC))
    first, again, second = (np.asarray(converted(W, X, rounding_key=jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len({y.tobytes() for y in (*first, *second)}) == 16


def test_stochastic_rounding_is_unbiased():
    converted, identity = te.convert_function(lambda w, x: x @ w, STOCHASTIC), jnp.eye(16)
    ys = jax.vmap(lambda key: converted(identity, X, rounding_key=key))(jax.random.split(jax.random.key(0), 256))
    assert jnp.linalg.norm(ys.mean(0) - X) < jnp.linalg.norm(ys[0] - X) / 10  # 1 / 16 is expected.


def test_only_a_pass_that_rounds_stochastically_needs_the_key():
    converted = te.convert_function(lambda w, x: (x @ w).sum(), te.Int8(stochastic=True))
    np.testing.assert_allclose(converted(W, X), te.dense(X, W, recipe=te.Int8()).sum(), 1e-5)
    with pytest.raises(ValueError, match="rounding_key= to a converted function"):
        jax.grad(converted, 1)(W, X)
    with pytest.raises(TypeError, match="must be one key"):
        converted(W, X, rounding_key=0)
