"""What `convert` does alike in NNX and Linen: the products, the rules, the table and training."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rich.console
from flax import linen as nn
from flax import nnx, serialization

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import conversion_table, convert
from tests.support import oracle
from tests.support.converting import built, function_of, quantized, variables_of, verdicts

BF16, F32 = jnp.bfloat16, jnp.float32
RANDOM = nn.initializers.normal(1.0)
CURRENT, ROWWISE, DELAYED = te.CurrentScaling(), te.RowwiseScaling(), te.DelayedScaling(history=4)
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])


@dataclasses.dataclass
class Case:
    subscripts: str
    x: tuple
    kernel: tuple
    bias: tuple  # As it is added.
    kind: str = "einsum"

    def make(self, api, **options):
        bias = tuple(size for size in self.bias if size > 1)
        if api == "linen":
            return {
                "dense": lambda: nn.Dense(3, **options),
                "general": lambda: nn.DenseGeneral((3, 6), (3, 1), 0, **options),
                "einsum": lambda: nn.Einsum(self.kernel, self.subscripts, **options),
            }[self.kind]()
        makers = {
            "dense": lambda rngs: nnx.Linear(8, 3, rngs=rngs, **options),
            "general": lambda rngs: nnx.LinearGeneral(
                (4, 8), (3, 6), axis=(1, 3), batch_axis={0: 2}, rngs=rngs, **options
            ),
            "einsum": lambda rngs: nnx.Einsum(self.subscripts, self.kernel, bias, rngs=rngs, **options),
        }
        return built(makers[self.kind])


CASES = {
    "dense": Case("btd,df->btf", (2, 5, 8), (8, 3), (3,), "dense"),
    "general": Case("bhtd,bhdfg->btfg", (2, 4, 5, 8), (2, 4, 8, 3, 6), (2, 1, 3, 6), "general"),
    "heads": Case("bdt,dhk->kbth", (2, 8, 5), (8, 3, 4), (4, 1, 1, 3)),
    "experts": Case("ted,edf->tef", (5, 2, 8), (2, 8, 3), (2, 3)),
    "transposed": Case("...d, hdk->...hk", (2, 5, 8), (3, 8, 4), (3, 4)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def kernel_and_bias(variables):
    bias, kernel = jax.tree.leaves(variables)
    return kernel, bias


@each_api
@each_case
def test_a_layer_multiplies_its_quantized_input_and_stored_kernel(api, case):
    stock, x = case.make(api), oracle.normal(0, *case.x, dtype=F32)
    variables = variables_of(stock, x)
    kernel, bias = kernel_and_bias(variables)
    operands = (oracle.fake_quantize(value, jnp.float8_e4m3fn) for value in (x, kernel))
    expected = np.einsum(case.subscripts, *operands) + oracle.f64(bias).reshape(case.bias)
    assert oracle.error(jax.jit(function_of(convert(stock)))(variables, x), expected) < 1e-6


@pytest.mark.exhaustive(unless="transposed-nnx|heads-linen")
@each_api
@each_case
def test_gradients_are_the_stock_layers_but_for_quantization(api, case):
    stock, x = case.make(api), oracle.normal(0, *case.x, dtype=F32)
    variables = variables_of(stock, x)
    # Operands that FP8 holds exactly at their own scales leave only float32's rounding.
    variables, x = jax.tree.map(np.sign, (variables, x))
    dy = np.sign(oracle.normal(1, *jax.eval_shape(function_of(stock), variables, x).shape, dtype=F32))

    def gradients(model):
        return jax.tree.leaves(jax.jit(lambda *args: jax.vjp(function_of(model), *args)[1](dy))(variables, x))

    for actual, expected in zip(gradients(convert(stock)), gradients(stock), strict=True):
        assert oracle.error(actual, expected) < 1e-6


@pytest.mark.exhaustive(unless="general-nnx|heads-linen")
@each_api
@each_case
def test_with_no_recipe_a_layer_has_the_stock_program(api, case):
    stock, x = case.make(api), oracle.normal(0, *case.x)
    args = variables_of(stock, x), x
    assert str(jax.make_jaxpr(function_of(convert(stock, None)))(*args)) == str(
        jax.make_jaxpr(function_of(stock))(*args)
    )


@pytest.mark.parametrize(("api", "name"), [("nnx", "dense"), ("linen", "transposed")])
def test_a_float32_kernel_is_not_rounded_to_the_compute_dtype_first(api, name):
    case = CASES[name]
    stock, x = case.make(api, dtype=BF16, preferred_element_type=F32), oracle.normal(0, *case.x)
    variables = variables_of(stock, x)
    # 17.01 rounds to 18 in E4M3, but to 17 in bfloat16 and from there to 16.
    kernel = np.full(case.kernel, 17.01, np.float32)
    kernel.flat[0] = 448
    variables = jax.tree.map(lambda value: kernel if value.shape == kernel.shape else 0 * value, variables)
    y = jax.jit(function_of(convert(stock)))(variables, x)
    expected = np.einsum(case.subscripts, oracle.fake_quantize(x, jnp.float8_e4m3fn), np.where(kernel < 20, 18, 448))
    assert y.dtype == F32
    assert oracle.error(y, expected) < 1e-6


@pytest.mark.parametrize("recipe", [CURRENT, None], ids=["current", "none"])
@pytest.mark.parametrize(("api", "name"), [("nnx", "heads"), ("linen", "dense")])
def test_kernels_may_come_with_their_codes(api, name, recipe):
    stock, x = CASES[name].make(api), oracle.normal(0, *CASES[name].x, dtype=F32)
    variables, apply = variables_of(stock, x), function_of(convert(stock, recipe))

    @jax.jit
    def run(variables):
        frozen = jax.tree.map(lambda value: te.quantize(value, te.E4M3) if value.shape[0] == 8 else value, variables)
        cast = te.with_cast_weights(variables, te.cast_weights(variables))
        return apply(variables, x), apply(cast, x), apply(frozen, x)

    plain, cast, frozen = run(variables)
    assert oracle.error(cast, plain) < 1e-6
    assert oracle.error(frozen, plain) < 1e-6 if recipe else 1e-3 < oracle.error(frozen, plain) < 0.05
    if recipe:
        cast = jax.eval_shape(lambda v: te.with_cast_weights(v, te.cast_weights(v)), variables)
        assert quantized(apply, cast, x) == 0.5  # Only the input is cast.


@each_api
def test_dtypes_follow_the_layer_then_autocast_then_flax(api):
    def dtype(x, recipe=te.INHERIT, **options):
        stock, x = CASES["dense"].make(api, **options), jax.ShapeDtypeStruct((2, 8), x)
        return jax.eval_shape(function_of(convert(stock, recipe)), variables_of(stock, x), x).dtype

    assert dtype(BF16) == dtype(jnp.int32) == F32
    assert dtype(jnp.int32, param_dtype=BF16) == BF16
    with te.autocast(dtype=BF16):
        assert dtype(F32) == dtype(F32, None) == BF16
        assert dtype(F32, dtype=jnp.float16) == dtype(F32, None, dtype=jnp.float16) == jnp.float16
    with pytest.raises(TypeError, match="would compute in complex64"):
        dtype(jnp.complex64)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)
        self.norm, self.head = nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x + self.attention(x)))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(name="norm")(x + nn.MultiHeadDotProductAttention(2, name="attention")(x))
        return nn.Dense(2, name="head")(x)


X = oracle.normal(0, 2, 6, 8, dtype=F32)


def model_of(api):
    return built(NnxModel) if api == "nnx" else LinenModel()


@each_api
def test_the_first_matching_rule_decides_and_the_original_stays_stock(api):
    stock = model_of(api)
    model = convert(stock, rules={"*/o?t": ROWWISE, "attention/[kv]*": None, "head": None})
    assert verdicts(model, X) == {
        "attention": "attention's scores and weighted sum have no weights",
        "attention/query": CURRENT,
        "attention/key": "rule 'attention/[kv]*'",
        "attention/value": "rule 'attention/[kv]*'",
        "attention/out": ROWWISE,
        "head": "rule 'head'",
    }
    variables = variables_of(stock, X)
    assert quantized(function_of(model), variables, X) == 2
    assert quantized(function_of(stock), variables, X) == 0
    assert quantized(function_of(convert(model, rules={"attention": None})), variables, X) == 1
    assert isinstance(model, type(stock))


@each_api
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"haed": None}, r"'haed' matches no module.*\['head'"),
        ({"query": None}, "'query' matches no module"),
        ({"attention": None, "attention/out": ROWWISE}, "'attention/out' has no effect"),
    ],
)
def test_a_rule_that_decides_nothing_is_an_error(api, rules, message):
    stock = model_of(api)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(function_of(convert(stock, rules=rules)), variables_of(stock, X), X)
    with pytest.raises(ValueError, match=message):
        variables_of(convert(stock, None, rules=rules), X)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"model must be an instance.*the class Dense"):
        convert(nn.Dense)
    with pytest.raises(TypeError, match="rules must map path patterns"):
        convert(nn.Dense(1), rules=["head"])
    with pytest.raises(ValueError, match=r"rules\['head'\]: recipe must be"):
        convert(nn.Dense(1), rules={"head": "fp8"})
    with pytest.raises(ValueError, match="recipe must be"):
        convert(nn.Dense(1), te.CurrentScaling)


@each_api
def test_changing_autocast_retraces_and_nothing_else_does(api):
    stock, traces = CASES["dense"].make(api), []
    variables = variables_of(stock, X)

    def run(model, variables):
        traces.append(model)
        return model.apply(variables, X) if api == "linen" else nnx.merge(model, variables)(X)

    def call():
        model = convert(stock)
        return step(model if api == "linen" else nnx.graphdef(model), variables)

    step = jax.jit(run, static_argnums=0)
    first, _ = call(), call()
    assert len(traces) == 1
    with te.autocast(None):
        np.testing.assert_array_equal(call(), plain := jax.jit(lambda v: function_of(stock)(v, X))(variables))
    assert 1e-3 < oracle.error(first, plain) < 0.1


@pytest.mark.exhaustive(unless="nnx-current|linen-delayed")
@pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=["current", "delayed"])
@each_api
def test_a_model_with_flaxs_attention_trains_and_its_checkpoint_loads_into_the_stock_model(api, recipe):
    stock, target = model_of(api), X[..., :2]
    model, optimizer = convert(stock, recipe), te.with_scaling_state(optax.adam(0.03))
    variables = variables_of(model, X)

    def loss(model, variables):
        return jnp.mean((function_of(model)(variables, X) - target) ** 2)

    @jax.jit
    def step(variables, state):
        value, gradients = jax.value_and_grad(loss, 1)(model, variables)
        updates, state = optimizer.update(gradients, state, variables)
        return optax.apply_updates(variables, updates), state, value

    state, losses = jax.jit(optimizer.init)(variables), []
    for _ in range(60):
        variables, state, value = step(variables, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 10
    histories = jax.jit(te.amax_histories)(variables)
    assert len(histories) == (5 if recipe.history else 0)
    assert all(np.all(np.asarray(history) > 0) for history in histories.values())

    fresh = variables_of(stock, X)
    if api == "linen":
        loaded = serialization.from_bytes(fresh, serialization.to_bytes({"params": variables["params"]}))
    else:
        loaded = nnx.filter_state(variables, nnx.Param)
    assert jax.tree.structure(loaded) == jax.tree.structure(fresh)
    assert jax.jit(lambda variables: loss(stock, variables))(loaded) < losses[0] / 10


class NnxOwnCall(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class NnxRenamed(nnx.Linear):
    pass


class NnxRaw(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros((8, 8)))

    def __call__(self, x):
        return x @ self.w[...]


class LinenOwnCall(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class LinenRenamed(nn.Dense):
    pass


class LinenRaw(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", RANDOM, (8, 8))


def custom_dot(*args, **kwargs):
    return jax.lax.dot_general(*args, **kwargs)


OPTIONS = [{"precision": "highest"}, {"dot_general": custom_dot}, {"param_dtype": jnp.complex64}]


def assortment(api):
    if api == "linen":
        own = layers.linen.Dense
        first = [nn.Embed(4, 8), nn.Conv(8, 1), LinenRaw(), LinenOwnCall(8), LinenRenamed(8)]
        return nn.Sequential([*first, own(8), own(8, recipe=CURRENT), own(8), *(nn.Dense(8, **o) for o in OPTIONS)])

    def make(rngs):
        def dense(cls, **options):
            return cls(8, 8, rngs=rngs, **options)

        own = layers.nnx.Dense
        first = [nnx.Embed(4, 8, rngs=rngs), dense(nnx.Conv, kernel_size=1), NnxRaw(), dense(NnxOwnCall)]
        second = [dense(NnxRenamed), dense(own), dense(own, recipe=CURRENT), dense(own)]
        return nnx.Sequential(*first, *second, *(dense(nnx.Linear, **o) for o in OPTIONS))

    return built(make)


@each_api
def test_the_table_says_what_runs_quantized_and_why_the_rest_does_not(api):
    model, tokens = convert(assortment(api), ROWWISE, rules={"layers?[7]": None}), np.zeros((2, 3), np.int32)
    assert [verdict for _, verdict in sorted(verdicts(model, tokens).items(), key=lambda row: int(row[0][7:]))] == [
        "an embedding: neither the lookup nor attend is quantized",
        "a convolution",
        "raw weights in a custom module",
        "a subclass with its own __call__",
        ROWWISE,
        ROWWISE,
        CURRENT,
        "rule 'layers?[7]'",
        "precision=highest",
        "custom dot_general",
        "param_dtype=complex64",
    ]
    assert quantized(function_of(model), variables_of(model, tokens), tokens) == 3
    table, console = conversion_table(model, tokens), rich.console.Console(width=120, record=True)
    console.print(table)
    for text in (str(table), console.export_text()):
        assert all(part in text for part in ("rule 'layers?[7]'", "E4M3, per row", "192 of 672 weights"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dense", "heads", "transposed"])
def test_out_sharding_reaches_the_result(name):
    case, mesh = CASES[name], jax.make_mesh((2,), ("data",))
    model, x = convert(case.make("nnx")), oracle.normal(0, *case.x, dtype=F32)
    spec = jax.P(None, "data") if name == "heads" else jax.P("data")
    expected = jax.jit(lambda model: model(x))(model)
    with jax.set_mesh(mesh):
        y = jax.jit(lambda model, x: model(x, out_sharding=spec))(model, x)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), y.ndim)
    assert oracle.error(y, expected) < 1e-6


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["heads", "transposed"])
def test_the_kernels_run_a_converted_einsum(name):
    model, x = convert(CASES[name].make("nnx")), oracle.normal(0, *CASES[name].x, dtype=F32)
    run = jax.jit(lambda model: model(x))
    expected = run(model)
    with te.backend("interpret"):
        assert oracle.error(run(model), expected) < 1e-6
