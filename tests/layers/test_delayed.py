"""Delayed scaling's state: what it records, when it moves, and what cannot corrupt it."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import P

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.layers import nnx as layers
from pallas_te.numerics.delayed import history, reports
from tests.support import oracle
from tests.support.helpers import each_backend, with_gradients
from tests.support.layouts import MLP, WAYS, called, cpu_mesh

DELAYED = te.DelayedScaling(history=4)
DENSE = linen.Dense(8, recipe=DELAYED)
SGD = te.with_scaling_state(optax.sgd(0.01))
UNIT = oracle.normal(0, 16, 8, dtype=np.float32)
UNIT /= jnp.abs(UNIT).max()  # Its amax is exactly 1.
VARIABLES = DENSE.init(jax.random.key(0), UNIT)


def loss(variables, x, layer=DENSE):
    return (layer.apply(variables, x) * UNIT).sum()


gradient = jax.jit(jax.grad(loss), static_argnums=2)


@functools.partial(jax.jit, static_argnums=0)
def applied(optimizer, variables, state, gradients):
    updates, state = optimizer.update(gradients, state, variables)
    return optax.apply_updates(variables, updates), state


def train(amaxes, optimizer=SGD, layer=DENSE, variables=VARIABLES, state=None):
    state = optimizer.init(variables) if state is None else state
    for amax in amaxes:
        variables, state = applied(optimizer, variables, state, gradient(variables, amax * UNIT, layer))
    return variables, state


def recorded(variables, tensor=0):
    (amaxes,) = te.amax_histories(variables).values()
    return amaxes[..., tensor, :].tolist()


def assert_identical(actual, expected):
    assert all(jax.tree.leaves(jax.tree.map(oracle.same_bytes, actual, expected)))


def test_each_step_records_the_amax_of_input_kernel_and_gradient_and_the_oldest_drops_out():
    before, _ = train([1e-30, 3e30, 0.1, 7])
    after, _ = train([2], variables=before)
    assert recorded(after) == np.float32([2, 7, 0.1, 3e30]).tolist()
    assert recorded(after, 1)[0] == jnp.abs(before["params"]["kernel"]).max()
    assert recorded(after, 2) == [1] * 4


@each_backend
def test_the_first_step_is_current_scaling_and_later_ones_scale_by_the_history(backend):
    variables, _ = train([3], te.with_scaling_state(optax.sgd(0.0)))
    kernel, x = variables["params"]["kernel"], UNIT * 1e-7
    with te.backend(backend):
        first, later = (jax.jit(DENSE.apply)(v, x) for v in (VARIABLES, variables))
        doubled = jax.jit(DENSE.apply)(variables, 2 * UNIT)
    assert oracle.error(first, oracle.product("mk,kn->mn", x, kernel)[0]) < 1e-6
    assert not later.any()  # 1e-7 is far below the smallest code for an amax of 3.
    codes = oracle.f64(oracle.cast(2 * UNIT, oracle.E4M3, np.float32(448) / 3))
    assert oracle.error(doubled, codes * 3 / 448 @ oracle.fake_quantize(kernel, oracle.E4M3)) < 1e-6


@pytest.mark.parametrize(
    ("options", "largest"),
    [({}, 8), ({"algorithm": "most_recent"}, 2), ({"margin": 2}, 32), ({"recast": True}, 8)],
    ids=str,
)
def test_values_saturate_where_the_algorithm_and_margin_say(options, largest):
    layer = linen.Dense(8, kernel_init=lambda *_: jnp.eye(8), recipe=te.DelayedScaling(history=4, **options))
    variables, _ = train([8, 2], te.with_scaling_state(optax.sgd(0.0)), layer, layer.init(jax.random.key(0), UNIT))
    assert jnp.abs(layer.apply(variables, 1000 * UNIT)).max() == pytest.approx(largest)


@pytest.mark.parametrize("divisor", [1, 4])
def test_microbatches_under_scan_record_their_largest_amax_once(divisor):
    def add(total, x):
        return jax.tree.map(lambda total, g: total + g / divisor, total, gradient(VARIABLES, x, DENSE)), None

    xs = jnp.array([100.0, 1, 1, 1])[:, None, None] * UNIT
    accumulated, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, VARIABLES), xs)
    through = jax.grad(lambda v: jax.lax.map(functools.partial(jax.checkpoint(loss), v), xs).sum() / divisor)(VARIABLES)
    for gradients in (accumulated, through):
        assert recorded(applied(SGD, VARIABLES, SGD.init(VARIABLES), gradients)[0]) == [100, 0, 0, 0]


@pytest.mark.parametrize("inside", [True, False])
def test_microbatches_under_multisteps_do_too(inside):
    optimizer = te.with_scaling_state(optax.MultiSteps(optax.sgd(0.01), 4)) if inside else optax.MultiSteps(SGD, 4)
    assert recorded(train([100, 1, 1], optimizer)[0]) == [0] * 4
    assert recorded(train([100, 1, 1, 1, 1, 2, 1, 1, 50], optimizer)[0]) == [2, 100, 0, 0]


def test_a_layer_used_twice_records_the_larger_amax():
    gradients = jax.grad(lambda v: loss(v, 3 * UNIT) + loss(v, 5 * UNIT))(VARIABLES)
    assert recorded(applied(SGD, VARIABLES, SGD.init(VARIABLES), gradients)[0]) == [5, 0, 0, 0]


def test_close_amaxes_in_one_step_are_recorded_within_a_percent_above_the_largest_and_never_below():
    amaxes = np.random.default_rng(0).uniform(1, np.geomspace(1.001, 3, 50), (32, 3, 50)).astype(np.float32).T
    ratio = reports.decode(reports.encode(amaxes).mean(-2)) / amaxes.max(-1)
    assert ratio.min() >= 1
    assert ratio.max() <= 1 + 2**-7
    in_bf16 = amaxes.astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(reports.decode(reports.encode(in_bf16).mean(-2)), in_bf16.max(-1))


def through_bf16(tree):
    return jax.tree.map(lambda g: g.astype(jnp.bfloat16).astype(jnp.float32), tree)


def scaled(factor):
    return lambda tree: jax.tree.map(lambda g: g * np.float32(factor), tree)


def transformed(transformation):
    return lambda tree: transformation.update(tree, transformation.init(tree))[0]


# What is done to one microbatch's gradients, or to their sum.
TREATMENTS = st.lists(
    st.one_of(
        st.sampled_from([2.0**-24, 2.0**-16, 1 / 3, 1 / 8192 / 4096, 2.0**15, 1e4]).map(scaled),
        st.just(through_bf16),
        st.sampled_from([optax.clip_by_global_norm(1e-2), optax.clip(1e-3), optax.zero_nans()]).map(transformed),
    ),
    max_size=1,
)


def treated(tree, treatments):
    return functools.reduce(lambda tree, treat: treat(tree), treatments, tree)


@given(
    st.lists(st.tuples(st.floats(2**-7, 2**7, width=32), TREATMENTS), min_size=1, max_size=6),
    st.lists(TREATMENTS, max_size=2),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_the_recorded_amax_does_not_depend_on_what_happens_to_the_gradients(microbatches, afterwards, accumulator):
    def recorded_from(gradients):
        return np.float32(recorded(applied(SGD, VARIABLES, SGD.init(VARIABLES), gradients)[0])[0])

    each = [gradient(VARIABLES, np.float32(amax) * UNIT, DENSE) for amax, _ in microbatches]
    plain = recorded_from(jax.tree.map(lambda *g: sum(g), *each))
    each = [treated(g, treatments) for g, (_, treatments) in zip(each, microbatches, strict=True)]
    total = jax.tree.map(lambda *g: sum(term.astype(accumulator) for term in g), *each)
    assert recorded_from(functools.reduce(treated, afterwards, total)) == plain
    largest = max(amax for amax, _ in microbatches)
    assert largest <= plain <= largest * (1 + 2**-7 * (len(microbatches) > 1))


def test_gradients_in_float16_are_refused_and_after_passing_through_it_leave_no_stale_history():
    variables, state = train([2, 3])
    halves = jax.tree.map(lambda g: g.astype(jnp.float16), gradient(variables, 100 * UNIT, DENSE))
    with pytest.raises(TypeError, match="is float16, which flushes"):
        SGD.update(halves, state, variables)
    variables, _ = applied(SGD, variables, state, jax.tree.map(jnp.float32, halves))
    assert recorded(variables) == [0] * 4  # So the layer takes each tensor's own amax.


def test_a_layer_that_did_not_run_keeps_its_history():
    @jax.jit
    def maybe(variables, x, runs):
        return jax.grad(lambda v: jax.lax.cond(runs, lambda: loss(v, x), lambda: 0.0))(variables)

    variables, state = VARIABLES, SGD.init(VARIABLES)
    for amax, runs in [(100, True), *[(1, False)] * 3, (1, True)]:
        variables, state = applied(SGD, variables, state, maybe(variables, amax * UNIT, runs))
    assert recorded(variables) == [1, 100, 0, 0]
    assert oracle.error(DENSE.apply(variables, 100 * UNIT), nn.Dense(8).apply(variables, 100 * UNIT)) < 0.06


def test_a_layer_whose_result_is_masked_out_keeps_the_history_of_its_gradient():
    variables, state = train([2])
    masked = jax.grad(lambda v: 0 * loss(v, 3 * UNIT))(variables)
    variables, _ = applied(SGD, variables, state, masked)
    assert (recorded(variables), recorded(variables, 2)) == ([3, 2, 0, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
def test_training_only_an_adapter_in_front_warns_and_the_cure_moves_the_history(transform, recwarn):
    layer = DENSE.clone(features=5 + len(transform.__name__))  # JAX keeps derivatives, and so warns once for each.
    variables = layer.init(jax.random.key(0), UNIT)

    @transform
    def adapted(trained):
        return layer.apply(variables | trained, UNIT * trained["adapter"]["gain"]).sum()

    trained = {"adapter": {"gain": jnp.float32(4)}, "scaling": variables["scaling"]}
    trained, _ = applied(SGD, trained, SGD.init(trained), jax.grad(adapted)(trained))
    assert (recorded(trained), recwarn.list) == ([4, 0, 0, 0], [])
    with pytest.warns(UserWarning, match="history will not move.*with_scaling_state"):
        jax.grad(adapted)({"adapter": trained["adapter"]})


def test_the_optimizer_never_sees_the_state():
    plain = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.1, weight_decay=0.5))
    variables, state = train([2], te.with_scaling_state(plain))
    params = {"params": VARIABLES["params"]}
    expected = applied(plain, params, plain.init(params), {"params": gradient(VARIABLES, 2 * UNIT, DENSE)["params"]})
    assert_identical(jax.tree.leaves((variables["params"], state.inner_state)), jax.tree.leaves(expected))
    assert recorded(train([2, 3, 4], te.with_scaling_state(plain))[0]) == [4, 3, 2, 0]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(1e-4),
        optax.adamw(1e-4),
        optax.chain(SGD, optax.scale(0.5)),
        optax.chain(SGD, optax.add_decayed_weights(-0.1)),
    ],
    ids=["bare sgd", "bare adamw", "scaled after", "decayed after"],
)
def test_a_history_that_an_optimizer_has_touched_is_not_used(optimizer):
    variables, _ = train([1, 1], optimizer, variables=train([1, 1])[0])
    current = dataclasses.replace(DENSE, recipe=te.CurrentScaling())
    assert oracle.error(DENSE.apply(variables, 9 * UNIT), current.apply(variables, 9 * UNIT)) < 1e-6
    assert recorded(train([1, 2, 3], variables=variables)[0])[:2] == [3, 2]


GUARDED = {
    "inside": te.with_scaling_state(optax.apply_if_finite(optax.adam(0.01), 5)),
    "outside": optax.apply_if_finite(te.with_scaling_state(optax.adam(0.01)), 5),
}


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("where", ["x", "dy", "another gradient"])
@pytest.mark.parametrize("name", GUARDED)
def test_a_non_finite_step_is_as_if_it_had_not_happened(name, where, bad):
    optimizer, spoilt = GUARDED[name], (9 * UNIT).at[3, 3].set(bad)
    variables, state = train([1, 2], optimizer)
    _, pullback = jax.vjp(lambda v: DENSE.apply(v, spoilt if where == "x" else 9 * UNIT), variables)
    (gradients,) = pullback(spoilt if where == "dy" else UNIT)
    if where == "another gradient":
        gradients["params"]["bias"] *= bad
    variables, state = applied(optimizer, variables, state, gradients)
    assert_identical(train([3], optimizer, variables=variables, state=state)[0], train([1, 2, 3], optimizer)[0])


def test_without_a_guard_a_non_finite_amax_still_stays_out():
    assert recorded(train([2, np.inf])[0]) == [2, 0, 0, 0]


def test_a_skipped_microbatch_leaves_no_trace():
    optimizer = te.with_scaling_state(optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.01), 2), 5))
    assert_identical(train([2, np.nan, 1, 3, 1], optimizer)[0], train([2, 1, 3, 1], optimizer)[0])


class Stack(nnx.Module):
    def __init__(self, rngs):
        build = nnx.vmap(lambda rngs: layers.LayerNormMLP(8, 16, activation="swiglu", recipe=DELAYED, rngs=rngs))
        self.layers = build(nnx.Rngs(jax.random.split(rngs.params(), 3)))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)(x, self.layers)


@nnx.jit
def nnx_step(model, optimizer, x):
    graph, trained, rest = nnx.split(model, layers.TRAINED, ...)
    optimizer.update(model, jax.grad(lambda trained: jnp.square(nnx.merge(graph, trained, rest)(x)).mean())(trained))


def test_in_nnx_every_scanned_layers_history_moves_and_evaluation_changes_nothing():
    def run(evaluates):
        model = Stack(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, SGD, wrt=layers.TRAINED)
        for step in range(10):
            nnx_step(model, optimizer, UNIT)
            if step == 4 and evaluates:
                assert jnp.isfinite(nnx.jit(Stack.__call__)(model, 1000 * UNIT)).all()
        return nnx.state(model)

    state = run(evaluates=True)
    assert_identical(state, run(evaluates=False))
    histories = te.amax_histories(state)
    assert {path: amaxes.shape for path, amaxes in histories.items()} == {
        ("layers", "wi_scaling_state"): (3, 3, 4),
        ("layers", "wo_scaling_state"): (3, 3, 4),
    }
    assert all(len(np.unique(amaxes)) == amaxes.size and amaxes.all() for amaxes in histories.values())


def test_differentiating_the_kernel_without_its_state_is_an_error():
    with pytest.raises(ValueError, match="with_scaling_state"):
        jax.jit(jax.grad(lambda params, scaling: loss({"params": params, "scaling": scaling}, UNIT)))(
            *VARIABLES.values()
        )
    with pytest.raises(ValueError, match="TRAINED"):
        nnx.grad(lambda model: model(UNIT).sum())(Stack(nnx.Rngs(0)))
    with warnings.catch_warnings(action="ignore"):  # The input's gradient alone is only warned of.
        assert jax.grad(loss, argnums=1)(VARIABLES, UNIT).any()


def test_state_that_cannot_be_kept_or_read_is_an_error():
    built_without = layers.Dense(8, 8, rngs=nnx.Rngs(0))
    with te.autocast(DELAYED), pytest.raises(ValueError, match="built with the recipe"):
        built_without(UNIT)
    with pytest.raises(ValueError, match="variable_axes"):
        nn.vmap(linen.Dense, variable_axes={"params": 0}, split_rngs={"params": True})(8, recipe=DELAYED).init(
            jax.random.key(0), UNIT
        )
    with pytest.raises(TypeError, match="must stay float32"):
        DENSE.apply(jax.tree.map(jnp.bfloat16, VARIABLES), UNIT)
    with pytest.raises(ValueError, match="history of 4 steps"):
        linen.Dense(8, recipe=te.DelayedScaling()).apply(VARIABLES, UNIT)
    with pytest.raises(ValueError, match="the whole tree"):
        SGD.update(VARIABLES, SGD.init(VARIABLES))


def test_a_stock_checkpoint_loads_and_the_state_sets_itself_up():
    stock = nn.Dense(8).init(jax.random.key(1), UNIT)
    y, created = DENSE.apply(stock, UNIT, mutable="scaling")
    assert oracle.same_bytes(DENSE.apply(stock, UNIT), y)
    with pytest.warns(UserWarning, match="mutable='scaling'"):
        jax.grad(loss)(stock, UNIT)
    trained, _ = train([2], variables=stock | created)
    assert recorded(trained) == [2, 0, 0, 0]
    assert oracle.error(nn.Dense(8).apply({"params": trained["params"]}, UNIT), DENSE.apply(trained, UNIT)) < 0.06

    model = layers.Dense(8, 8, recipe=DELAYED, rngs=nnx.Rngs(0))
    nnx.update(model, nnx.state(theirs := nnx.Linear(8, 8, rngs=nnx.Rngs(1))))
    assert oracle.error(model(UNIT), theirs(UNIT)) < 0.06


def test_a_checkpoint_taken_between_microbatches_resumes_exactly(tmp_path):
    optimizer, amaxes = te.with_scaling_state(optax.MultiSteps(optax.adam(0.01), 3)), range(20, 0, -1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "10", train(amaxes[:10], optimizer))
        checkpointer.wait_until_finished()
        variables, state = checkpointer.restore(tmp_path / "10", (VARIABLES, optimizer.init(VARIABLES)))
    assert_identical(train(amaxes[10:], optimizer, variables=variables, state=state), train(amaxes, optimizer))


def test_the_stored_format_is_two_flagged_banks_and_an_empty_inbox():
    state = train([2, 3])[0]["scaling"]["scaling_state"]
    assert (state.shape, state.dtype) == ((3, 3082), np.float32)
    assert state[0].tolist() == [0] * 5 + [1, 3, 2, 0, 0] + [0] * 3072


def test_an_exported_step_and_weights_cast_ahead_record_the_same():
    exported = jax.export.export(jax.jit(jax.grad(loss)))(VARIABLES, UNIT).call(VARIABLES, 3 * UNIT)
    assert_identical(exported, gradient(VARIABLES, 3 * UNIT, DENSE))
    cast = te.cast_weights(VARIABLES, recipe=DELAYED)
    ahead = jax.jit(jax.grad(lambda v: loss(te.with_cast_weights(v, cast), 3 * UNIT)))(VARIABLES)
    assert oracle.error(ahead["params"]["kernel"], exported["params"]["kernel"]) < 1e-6
    assert recorded(applied(SGD, VARIABLES, SGD.init(VARIABLES), ahead)[0]) == [3, 0, 0, 0]


def test_under_vmap_each_example_starts_with_its_own_scale_and_the_largest_is_recorded():
    xs = jnp.stack([UNIT, 100 * UNIT])
    assert oracle.error(jax.vmap(DENSE.apply, (None, 0))(VARIABLES, xs)[0], DENSE.apply(VARIABLES, UNIT)) < 1e-6
    gradients = jax.grad(lambda v: jax.vmap(loss, (None, 0))(v, xs).sum())(VARIABLES)
    assert recorded(applied(SGD, VARIABLES, SGD.init(VARIABLES), gradients)[0]) == [100, 0, 0, 0]


def test_a_product_left_in_bf16_changes_only_its_own_gradient():
    layer = dataclasses.replace(DENSE, recipe=dataclasses.replace(DELAYED, drhs=None))
    assert (
        oracle.error(gradient(VARIABLES, UNIT, layer)["params"]["kernel"], oracle.f64(UNIT).T @ oracle.f64(UNIT)) < 1e-6
    )
    assert recorded(train([2, 3], layer=layer)[0]) == [3, 2, 0, 0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.exhaustive(unless="^(explicit|auto)$")
def test_on_any_mesh_two_steps_record_and_give_what_one_device_does(way):
    def op(x, wi, wo, wi_bias, wo_bias, scale, scaling, **axes):
        params = {"wi_kernel": wi, "wo_kernel": wo, "wi_bias": wi_bias, "wo_bias": wo_bias, "scale": scale}
        layer = linen.LayerNormMLP(wo.shape[0], "swiglu", "rms", recipe=DELAYED)
        return layer.apply({"params": params, "scaling": scaling}, x, **axes)

    def two_steps(op, dy, x, *weights):
        scaling, step = (
            dict.fromkeys(["wi_scaling_state", "wo_scaling_state"], history.initial(4)),
            jax.jit(with_gradients(op)),
        )
        for factor in (1, 0.7):
            y, (*gradients, report) = step(dy, factor * x, *weights, scaling)
            scaling, _ = applied(SGD, scaling, SGD.init(scaling), report)
        return jax.device_get((y, gradients, te.amax_histories(scaling)))

    shapes = (8, 8, 32), (8, 8, 32), (32, 2, 48), (48, 32), (2, 48), (32,), (32,)
    arguments = [oracle.uneven(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes)]
    layout = MLP["sequence" if "over" in way else "fsdp, sequence"]
    with jax.set_mesh(cpu_mesh(way)):
        sharded = called(way, op, layout._replace(operands=(*layout.operands, P())))
        actual = two_steps(sharded, *jax.device_put(arguments, [layout.result, *layout.operands]))
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, two_steps(op, *arguments)))) < 1e-4


def test_pipeline_stages_keep_their_own_histories():
    def local(variables, x):
        own = jax.tree.map(lambda leaf: leaf[0], variables)
        return (DENSE.apply(own, x[0], amax_axes=("f", "t")) * UNIT[:4]).sum()[None]

    stages = jax.tree.map(lambda leaf: np.stack([leaf] * 2), VARIABLES)
    with jax.set_mesh(cpu_mesh("auto")):
        mapped = jax.shard_map(local, in_specs=(P("d"), P("d", ("f", "t"))), out_specs=P(("d", "f", "t")))
        gradients = jax.jit(
            jax.grad(lambda v: mapped(v, np.stack([2 * np.asarray(UNIT), 7 * np.asarray(UNIT)])).sum())
        )(stages)
    assert recorded(applied(SGD, stages, SGD.init(stages), jax.device_get(gradients))[0]) == [
        [2, 0, 0, 0],
        [7, 0, 0, 0],
    ]


def test_devices_whose_histories_differ_each_scale_by_their_own():
    stages = jax.device_get([VARIABLES, train([0.25])[0], train([3.0])[0], VARIABLES])

    def local(variables):
        return DENSE.apply(jax.tree.map(lambda leaf: leaf[0], variables), np.asarray(UNIT))[None]

    with jax.set_mesh(cpu_mesh("auto")):
        mapped = jax.shard_map(local, in_specs=P(("d", "f")), out_specs=P(("d", "f")))
        y = np.asarray(jax.jit(mapped)(jax.tree.map(lambda *leaves: np.stack(leaves), *stages)))
    for stage in (1, 2):
        np.testing.assert_allclose(y[stage], DENSE.apply(stages[stage], UNIT), rtol=1e-5, atol=1e-6)
    assert np.isfinite(y).all()


def test_64_bit_mode_changes_nothing():
    with jax.enable_x64(True):
        assert recorded(train([2, 3])[0]) == [3, 2, 0, 0]
