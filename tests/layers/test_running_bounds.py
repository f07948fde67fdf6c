"""`RunningBound`, NNX and Linen, against worked examples and a float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn
from jax import P

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.nnx import BoundConfig
from tests.support.layouts import WAYS, cpu_mesh

array = functools.partial(np.array, dtype=np.float32)
FIRST, SECOND = array([[1, -1], [7, -7]]), array([[0, 2], [2, 4]])
LARGEST = np.finfo(np.float32).max
METHODS = ["mixed", "centered", "maxima"]
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])


def build(api, config, channels=None):
    """The layer's first state, and `(state, x, **options) -> (bound, state)`."""
    if api == "linen":
        layer = layers.linen.RunningBound(config, per_channel=channels is not None)

        def call(state, x, **options):
            bound, variables = layer.apply({"batch_stats": state}, x, mutable="batch_stats", **options)
            return bound, variables["batch_stats"]

        return layer.init({}, np.ones(channels or 1, np.float32))["batch_stats"], call

    def call(state, x, **options):
        layer = layers.nnx.RunningBound(channels, config)
        nnx.update(layer, state)
        return layer(x, **options), nnx.to_pure_dict(nnx.state(layer, nnx.BatchStat))

    return nnx.to_pure_dict(nnx.state(layers.nnx.RunningBound(channels, config), nnx.BatchStat)), call


def run(api, config, batches, channels=None, **each):
    """The bound after each batch, and the last state. Each option has a value for every batch."""
    (state, call), bounds = build(api, config, channels), []
    call = jax.jit(call)
    for index, x in enumerate(batches):
        bound, state = call(state, x, **{name: values[index] for name, values in each.items()})
        bounds.append(bound)
    return np.array(bounds), state


def oracle(config, batches):
    """For one tensor or channel, whose batches hold only the elements that count."""
    count, means, bound = 0, np.zeros(5), config.initial
    for x in map(np.float64, batches):
        if x.size:
            count += 1
            means += (config.ema or 1 / count) * ([x.mean(), abs(x).mean(), (x * x).mean(), x.min(), x.max()] - means)
            mean, mean_abs, square, low, high = means
            bound = {
                "mixed": config.mix * config.stddev_coeff * square**0.5
                + (1 - config.mix) * config.absdev_coeff * mean_abs,
                "centered": abs(mean) + config.stddev_coeff * max(square - mean**2, 0) ** 0.5,
                "maxima": max(abs(low), abs(high)),
            }[config.method]
        yield bound


def assert_same(state, other):
    jax.tree.map(np.testing.assert_array_equal, state, other)


@each_api
@pytest.mark.exhaustive(unless="nnx|-2-")
@pytest.mark.parametrize(
    ("options", "channels", "bounds"),
    [
        ({"stddev_coeff": 3, "absdev_coeff": 2, "mix": 0.5}, None, [11.5, 8.905506]),
        ({"ema": 0.25}, None, [4.75, 4.9812026]),
        ({"method": "centered"}, None, [15, 12.42366]),
        ({"method": "maxima"}, None, [7, 5.5]),
        ({"reset": True}, None, [11.5, 5.674235]),
        ({"reset": True, "exclude_zeros": True}, None, [11.5, 6.9093075]),
        ({}, 2, [[11.5, 11.5], [8.011353, 9.77495]]),
    ],
)
def test_worked_examples(api, options, channels, bounds):
    np.testing.assert_allclose(run(api, BoundConfig(initial=6, **options), [FIRST, SECOND], channels)[0], bounds, 1e-6)


@each_api
def test_the_stored_state(api):
    config = BoundConfig("maxima", initial=6)
    assert {name: (value.dtype.name, value.tolist()) for name, value in build(api, config, 2)[0].items()} == {
        "bound": ("float32", [6, 6]),
        "count": ("int32", [0, 0]),
        **dict.fromkeys(["mean", "mean_abs", "stddev", "minimum", "maximum"], ("float32", [0, 0])),
    }
    assert jax.tree.map(float, run(api, config, [array([-3, 5])])[1]) == {
        "bound": 5, "count": 1, "mean": 1, "mean_abs": 4, "stddev": 4, "minimum": -3, "maximum": 5
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.exhaustive(unless="^1$")
def test_only_finite_unmasked_elements_count_at_any_magnitude(seed):
    rng = np.random.default_rng(seed)
    config = BoundConfig(METHODS[seed % 3], ema=[None, 0.1, 1][(seed + seed // 3) % 3], exclude_zeros=bool(seed % 2))
    batches = array((rng.normal(size=(6, 2, 3, 4)) + 0.5) * [1e-30, 1, 1e3, 1e36])
    spoiled = rng.random(batches.shape) < 0.3
    batches[spoiled] = rng.choice([0, np.inf, -np.inf, np.nan], spoiled.sum())
    batches[[0, 3], ..., 1] = np.nan
    masks = rng.random((6, 2, 3, 1)) < 0.7
    valid = np.isfinite(batches) & masks & ((batches != 0) | (not config.exclude_zeros))
    channels = [[x[..., c][ok[..., c]] for x, ok in zip(batches, valid, strict=True)] for c in range(4)]
    bounds, _ = run("linen", config, batches, 4, mask=masks)
    np.testing.assert_allclose(bounds.T, [list(oracle(config, channel)) for channel in channels], 2e-6)


def test_a_small_deviation_from_a_large_mean_is_kept():
    _, state = run("linen", BoundConfig("centered"), [array([4096.25, 4095.75])] * 2)
    np.testing.assert_allclose(state["stddev"], 0.25, 1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("repeats", [1, 7, 111])
@pytest.mark.exhaustive(unless="^7-centered")
def test_the_largest_floats_leave_everything_finite(method, repeats):
    batches = np.tile(LARGEST * array([[1, 1, 1], [-1, -1, -1], [1, -1, 1], [-1, -1, -1]]), repeats)
    bounds, state = run("linen", config := BoundConfig(method), batches)
    assert all(np.isfinite(value) for value in state.values())
    np.testing.assert_allclose(bounds, np.minimum(list(oracle(config, batches)), LARGEST), 1e-6, 1e-6 * LARGEST)


def test_the_count_stops_at_the_largest_int32():
    state, call = build("linen", BoundConfig())
    assert jax.jit(call)(state | {"count": np.int32(2**31 - 1)}, FIRST)[1]["count"] == 2**31 - 1


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.exhaustive(unless="False")
def test_a_batch_with_nothing_valid_changes_nothing(reset):
    state, call = build("linen", BoundConfig(exclude_zeros=True, reset=reset))
    call = jax.jit(call)
    for before in (state, call(state, FIRST)[1]):
        for x in (array([[0, np.nan], [np.inf, 0]]), np.zeros((0, 2), np.float32)):
            assert_same(call(before, x), (before["bound"], before))


@each_api
@pytest.mark.exhaustive(unless="linen")
def test_the_two_switches_are_separate_and_may_be_traced(api):
    batches, switches = [FIRST, SECOND, 9 * FIRST, SECOND], np.array([[1, 1, 0, 1], [0, 0, 1, 0]], bool)
    bounds, state = run(api, BoundConfig(reset=True), batches, update_stats=switches[0], update_bound=switches[1])
    np.testing.assert_allclose(bounds, [-1, -1, 8.905506, 8.905506], 1e-6)
    assert (state["count"], state["mean"]) == (1, 2)


def test_a_negative_initial_bound_leaves_a_layer_unquantized_until_the_first_update():
    class Model(nnx.Module):
        def __init__(self):
            self.bound = layers.nnx.RunningBound(config=BoundConfig("maxima"))

        def __call__(self, x, step):
            return te.fake_quantize(x, te.Int(4), bound=self.bound(x, update_bound=step >= 1))

    model, x = Model(), array([0.3, -3.5])
    train = nnx.jit(nnx.value_and_grad(lambda model, x, step: model(x, step)[0], argnums=1))
    assert [jax.tree.map(np.ndarray.tolist, jax.device_get(train(model, x, step))) for step in (0, 1)] == [
        (x[0], [1, 0]),
        (0.5, [1, 0]),
    ]


@each_api
def test_the_bound_has_no_gradient(api):
    state, call = build(api, BoundConfig())
    assert not np.any(jax.jit(jax.grad(lambda x: call(state, x)[0]))(FIRST))


def test_nnx_evaluation_changes_nothing():
    layer, call = layers.nnx.RunningBound(config=BoundConfig("maxima")), nnx.jit(lambda layer, x: layer(x))
    assert call(layer, FIRST) == 7
    assert nnx.view(layer, use_running_average=True)(SECOND) == layer(SECOND, use_running_average=True) == 7
    layer.eval()
    assert jax.jit(lambda x: layer(x, update_bound=True))(SECOND) == 7  # Writing to a closed-over layer would raise.
    layer.train()
    assert call(layer, SECOND) == 5.5


def test_linen_init_and_evaluation_change_nothing_and_an_update_needs_a_mutable_collection():
    layer = layers.linen.RunningBound(BoundConfig(initial=6))
    bound, variables = layer.init_with_output({}, FIRST)
    assert (bound, variables["batch_stats"]["count"]) == (6, 0)
    assert layer.apply(variables, FIRST, use_running_average=True) == 6
    assert layer.clone(use_running_average=True).apply(variables, FIRST) == 6
    with pytest.raises(errors.ModifyScopeVariableError):
        jax.eval_shape(layer.apply, variables, FIRST)


def test_a_bound_for_each_channel_feeds_a_dense_layer():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            bound = layers.linen.RunningBound(BoundConfig("maxima"), per_channel=True)(x)
            recipe = te.Recipe(te.Matmul(te.Quantizer(te.Int(2)), None), None, None)
            return layers.linen.Dense(2, recipe=recipe, kernel_init=lambda *_: jnp.eye(2))(x, lhs_bound=bound)

    x, model = array([[1, 3], [0.25, 4]]), Model()
    y, _ = jax.jit(lambda x: model.apply(model.init(jax.random.key(0), x), x, mutable="batch_stats"))(x)
    assert y.tolist() == [[1, 4], [0, 4]]


@each_api
@pytest.mark.parametrize("channels", [None, 4])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.exhaustive(unless="^(explicit-4-linen|manual-4-nnx)$")
def test_the_state_does_not_depend_on_the_mesh(api, channels, way):
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32) + 1
    mask = np.arange(8)[:, None] >= 3  # Devices hold 0, 1 and 2 valid rows.
    state, call = build(api, BoundConfig("centered"), channels)
    options = {"axis_names": ("d", "f")} if channels and "unchecked" in way else {}

    def step(state, x, mask):
        return jax.lax.scan(lambda state, _: call(state, x, mask=mask, **options)[::-1], state, length=1)[0]

    specs = P("t") if channels and "manual" in way else P(), P(("d", "f"), "t"), P(("d", "f"))
    with jax.set_mesh(cpu_mesh(way)):
        operands = jax.device_put((state, x, mask), specs)
        if "over" in way:
            step = jax.shard_map(step, in_specs=(P(), P("d"), P("d")), out_specs=P(), axis_names={"d"})
        elif "manual" in way:
            step = jax.shard_map(step, in_specs=specs, out_specs=specs[0], check_vma="unchecked" not in way)
        state = jax.jit(step)(*operands)
    rows = np.float64(x[3:] if channels else x[3:].ravel())
    wanted = {"mean": rows.mean(0), "stddev": rows.std(0), "minimum": rows.min(0), "maximum": rows.max(0), "count": 1}
    wanted |= {"mean_abs": abs(rows).mean(0), "bound": abs(rows.mean(0)) + 3 * rows.std(0)}
    for name, value in state.items():
        for shard in value.addressable_shards:
            np.testing.assert_allclose(shard.data, np.broadcast_to(wanted[name], value.shape)[shard.index], 1e-6)


def test_an_unchecked_shard_map_must_say_which_axes_split_the_batch():
    state, call = build("linen", BoundConfig(), 2)
    step = jax.shard_map(call, mesh=cpu_mesh("auto"), in_specs=(P(), P("d")), out_specs=P(), check_vma=False)
    with pytest.raises(ValueError, match="Name those that split the batch in axis_names"):
        jax.eval_shape(step, state, FIRST)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "max"}, "method must be 'mixed', 'centered' or 'maxima'"),
        ({"ema": 0}, "ema must be None, or a number above 0"),
        ({"mix": 1.5}, "mix must be a number from 0 to 1"),
        ({"stddev_coeff": -1}, "stddev_coeff must be a finite number, zero or more"),
        ({"initial": np.nan}, "initial must be a finite number"),
        ({"reset": 1}, "reset must be True or False"),
        ({"method": "maxima", "stddev_coeff": 4}, "'maxima' does not use stddev_coeff"),
        ({"mix": 1, "stddev_coeff": 0}, "always give a bound of zero"),
    ],
)
def test_a_bad_config_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        BoundConfig(**options)


@each_api
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.ones((2, 3), np.float32)}, ValueError, r"state.* shape.*\(2,\)"),
        ({"x": np.ones((2, 2), np.int32)}, TypeError, "x must be bfloat16, float16 or float32"),
        ({"mask": np.ones((2, 2))}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(2, bool)}, ValueError, "mask must have x's rank"),
        ({"update_bound": 100}, ValueError, "update_bound must be True, False or a boolean scalar"),
        ({"axis_names": "d"}, ValueError, "axis_names names mesh axis 'd'"),
    ],
)
def test_a_bad_call_names_the_cause(api, options, error, message):
    state, call = build(api, BoundConfig(), 2)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: call(state, **{"x": FIRST} | options))


def test_a_state_converted_to_a_narrow_dtype_is_refused():
    state, call = build("linen", BoundConfig())
    with pytest.raises(TypeError, match="mean must be float32, got bfloat16"):
        call(state | {"mean": jnp.bfloat16(0)}, FIRST)
