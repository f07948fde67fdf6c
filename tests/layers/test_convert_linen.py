"""Converted Linen models, in each of the ways that Linen lets a model be written and called."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training import train_state

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import conversion_table, convert
from tests.support import oracle
from tests.support.converting import KEY, quantized, variables_of, verdicts

X = oracle.normal(0, 4, 8, dtype=jnp.float32)
CURRENT, DELAYED = te.CurrentScaling(), te.DelayedScaling(history=4)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(8)(x), None


class Coder(nn.Module):
    decoder: nn.Module

    def setup(self):
        self.encoders = [nn.Dense(8), nn.Dense(8)]

    def encode(self, x):
        return self.encoders[1](self.encoders[0](x))

    def __call__(self, x, twice=False):
        return self.decoder(self.encode(x)) * (2 if twice else 1)


CODER = Coder(nn.Sequential((nn.Dense(8), nn.Dense(8))))
RULES = {"encoders_1": None, "decoder/layers_0": None}


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda model, v: model.apply(v, X), 2),
        (lambda model, v: model.apply(v, X, method="encode"), 1),
        (lambda model, v: model.apply(v, X, method=Coder.encode), 1),
        (lambda model, v: model.apply(v, X, method=model.encode), 1),
        (lambda model, v: model.apply(v, X, method="decoder"), 1),
        (lambda model, v: model.apply(v, X, method=lambda m, x: m.encoders[0](x)), 1),
        (lambda model, v: model.apply(v, X, mutable=True, capture_intermediates=True), 2),
        (lambda model, v: model.bind(v).encode(X), 1),
        (lambda model, v: model.bind(v).encoders[0](X), 1),
        (lambda model, v: model.bind(v).encoders[1](X), 0),
        (lambda model, v: model.bind(v).decoder.layers[1](X), 1),
        (lambda model, v: nn.Module.apply(*model.bind(v).unbind(), X), 2),
        (lambda model, v: (lambda part, v: part.apply(v, X))(*model.bind(v).decoder.unbind()), 1),
        (lambda model, v: model.clone().apply(v, X), 2),
    ],
)
def test_every_way_into_a_model_follows_the_rules(call, expected):
    variables = jax.eval_shape(CODER.init, KEY, X)
    assert quantized(functools.partial(call, convert(CODER, rules=RULES)), variables) == expected


class Holder(nn.Module):
    first: nn.Module
    second: nn.Module

    @nn.compact
    def __call__(self, x):
        x = self.first.decoder(self.first.encode(x))
        return convert(Block())(nn.Dense(8)(self.second(x)))[0]


def test_a_converted_submodule_keeps_its_paths_and_converts_nothing_else():
    model = Holder(convert(CODER, rules=RULES), Coder(nn.Sequential([nn.Dense(8), nn.Dense(8)])))
    variables = variables_of(model, X)
    assert set(variables["params"]) == {"first", "second", "Dense_0", "Block_0"}
    assert quantized(model.apply, variables, X) == 3
    table = verdicts(model, X)
    assert [path for path in table if table[path] == CURRENT] == [
        "first/encoders_0",
        "first/decoder/layers_1",
        "Block_0/Dense_0",
    ]
    assert table["Dense_0"] == table["second/encoders_0"] == "outside any converted model"
    assert quantized(convert(model).apply, variables, X) == 8  # The inner conversion keeps its rules.


def test_a_module_whose_layers_are_bound_elsewhere_is_refused():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return convert(nn.Sequential([nn.Dense(8)]))(x)

    with pytest.raises(ValueError, match="already bound"):
        variables_of(Outer(), X)


def test_the_table_takes_shapes_static_arguments_and_a_method():
    model, x = convert(CODER), jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert len(conversion_table(model, x, twice=True).rows) == 4
    assert list(verdicts(model, x, method="encode")) == list(verdicts(model, x, method=Coder.encode))
    with te.autocast(None):
        assert set(verdicts(model, x).values()) == {"the recipe is None"}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda **options: nn.Dense(3, **options), marks=pytest.mark.exhaustive),
        lambda **options: nn.DenseGeneral((2, 3), batch_dims=0, **options),
        pytest.param(lambda **options: nn.Einsum((3, 8), "bd,fd->fb", **options), marks=pytest.mark.exhaustive),
    ],
)
def test_init_gives_the_stock_values_and_annotations(make):
    def init(key, shape, dtype):  # Shows the key, and the shape that it was asked for.
        return jnp.full(shape, jax.random.key_data(key)[0] % 1024 + shape[0] / 64, dtype)

    stock = make(kernel_init=nn.with_partitioning(init, (None, "model")), bias_init=init)
    actual, expected = jax.jit(lambda: (convert(stock).init(KEY, X), stock.init(KEY, X)))()
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert isinstance(actual["params"]["kernel"], nn.Partitioned)
    assert quantized(convert(stock).apply, actual, X) == 1


def test_train_states_of_equal_conversions_compare_equal():
    first, second = (convert(CODER, rules=dict(RULES)) for _ in range(2))
    assert first == second
    assert hash(first) == hash(second)
    assert first not in (CODER, convert(CODER))
    traces = []

    @jax.jit
    def step(state):
        traces.append(jax.eval_shape(state.apply_fn, state.params, X))
        return state

    step(step(train_state.TrainState(np.int32(0), first.apply, variables_of(CODER, X), optax.sgd(1.0), ())))
    assert len(traces) == 1


class Stack(nn.Module):
    collections: tuple = ("params", "scaling")

    @nn.compact
    def __call__(self, x):
        axes, split = dict.fromkeys(self.collections, 0), {"params": True}
        x, _ = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=split, length=3)(name="blocks")(x, None)
        return nn.vmap(nn.Dense, variable_axes=axes, split_rngs=split)(2, name="heads")(x)


def test_layers_stacked_by_scan_and_vmap_have_a_history_each():
    model, optimizer = convert(Stack(), DELAYED), te.with_scaling_state(optax.sgd(0.0))
    variables = variables_of(model, X)

    @jax.jit
    def step(variables):
        gradients = jax.grad(lambda variables: model.apply(variables, X).sum())(variables)
        updates, _ = optimizer.update(gradients, optimizer.init(variables), variables)
        return te.amax_histories(optax.apply_updates(variables, updates))

    histories = step(variables | {"scaling": jax.tree.map(np.zeros_like, variables["scaling"])})
    for path in (("blocks", "Dense_0"), ("heads",)):
        kernel = functools.reduce(dict.get, path, variables["params"])["kernel"]
        recorded = np.asarray(histories["scaling", *path, "scaling_state"])[:, 1, 0]
        np.testing.assert_array_equal(recorded, np.abs(kernel).max((1, 2)))
    assert [row.weights for row in conversion_table(model, X).rows] == [3 * 64, 4 * 16]


def test_a_scan_that_leaves_out_the_scaling_collection_is_told_so():
    assert set(verdicts(convert(Stack(("params",))), X).values()) == {CURRENT}
    with pytest.raises(ValueError, match="variable_axes"):
        variables_of(convert(Stack(("params",)), DELAYED), X)


JitBlock = nn.jit(Block)


class Jitted(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(JitBlock(name="b")(JitBlock(name="a")(x)[0])[0])


def test_nn_jit_shares_no_trace_between_models_or_across_a_rule():
    variables = variables_of(Jitted(), X)
    counts = [quantized(model.apply, variables, X) for model in (Jitted(), convert(Jitted(), rules={"head": None}))]
    assert [*counts, quantized(Jitted().apply, variables, X)] == [0, 2, 0]
    for _ in range(2):
        assert list(verdicts(convert(Jitted()), X)) == ["a/Dense_0", "b/Dense_0", "head"]
    with pytest.raises(ValueError, match=r"'a' and 'b' differently.*nn\.jit"):
        quantized(convert(Jitted(), rules={"b": None}).apply, variables, X)


def test_other_interceptors_are_never_skipped():
    seen = []

    def watch(call, args, kwargs, context):
        seen.append(type(context.module).__name__)
        return call(*args, **kwargs)

    class Watching(nn.Module):
        @nn.compact
        def __call__(self, x):
            with nn.intercept_methods(watch):
                return nn.Dense(8)(x)

    variables = variables_of(Block(), X)
    with nn.intercept_methods(watch):
        assert quantized(convert(Block()).apply, variables, X) == 1
    assert "Dense" in seen
    with pytest.raises(ValueError, match="would skip that interceptor"):
        quantized(convert(Watching()).apply, variables, X)


def test_a_rule_gives_one_of_the_packages_own_layers_its_state():
    stock = nn.Sequential([layers.linen.LayerNormMLP(16, recipe=None), layers.linen.Dense(2)])
    variables = jax.eval_shape(convert(stock, rules={"layers_0": DELAYED}).init, KEY, X)
    assert jax.tree.map(lambda _: 0, variables["scaling"]) == {
        "layers_0": {"wi_scaling_state": 0, "wo_scaling_state": 0}
    }
    assert stock.layers[0].recipe is None
