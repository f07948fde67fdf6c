"""Everything works, and gives the same numbers, under JAX's debugging and strict modes."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import P

import pallas_te as te
from pallas_te import layers, offline
from pallas_te.layers import linen
from tests.support import oracle
from tests.support.cudnn_model import pretend_cudnn
from tests.support.helpers import RECIPES
from tests.support.layouts import cpu_mesh

STRICT = [
    functools.partial(jax.numpy_rank_promotion, "raise"),
    functools.partial(jax.numpy_dtype_promotion, "strict"),
    functools.partial(jax.debug_key_reuse, True),
    functools.partial(jax.enable_checks, True),
    functools.partial(jax.debug_nans, True),
    functools.partial(jax.debug_infs, True),
    jax.checking_leaks,
]
MODES = {"strict": STRICT, "x64": [*STRICT, jax.enable_x64], "stepwise": [*STRICT, jax.disable_jit]}

X = oracle.normal(0, 2, 8, 16).at[0, 0].set(0)  # A row with no amax and no variance.
W, V = oracle.normal(1, 16, 16, dtype=np.float32), oracle.normal(2, 16, dtype=np.float32)
MINI = te.MiniFloat(-6, 7, 3)
ALL_RECIPES = RECIPES | {
    "delayed": te.DelayedScaling(history=2),
    "int8": te.Int8(stochastic=True),
    "none": None,
}
IDS = np.repeat(np.int32([[0, 1], [0, 0]]), 4, axis=1)
EXTRAS = {"padding_mask": np.arange(8) < np.int32([[8], [5]]), "segment_ids": IDS, "bias": W[None, None, :8, :8]}


@pytest.fixture(autouse=True)
def _quick_leak_checks():
    """The leak check collects garbage after each trace, and need not look through what earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def under(mode):
    with contextlib.ExitStack() as stack:
        for setting in MODES[mode]:
            stack.enter_context(setting())
        yield


def total(y):
    return jnp.square(y.astype(jnp.float32)).sum()


def step(function):
    return jax.value_and_grad(lambda *args: total(function(*args)), (0, 1, 2), allow_int=True)


def stochastic(x, w, v):
    return te.dense(x, w, v, recipe=te.Int8(stochastic=True), key=jax.random.key(0))


def rounded(x, w, v):
    return te.fake_quantize(x, te.Quantizer(te.Int(4), "row", rounding="stochastic"), key=jax.random.key(0))


OPS = {
    "dense": te.dense,
    "stochastic": stochastic,
    "bounds": lambda x, w, v: te.dense(x, w, lhs_bound=jnp.abs(v), recipe=te.Int8()),
    "layer_norm": lambda x, w, v: te.layer_norm(x, v, v),
    "rms_norm": lambda x, w, v: te.rms_norm(x, v, quantizer=te.Quantizer(te.E4M3)).dequantize(),
    "norm_dense": lambda x, w, v: te.norm_dense(x, w, v, scale=v, norm_bias=v),
    "norm_mlp": lambda x, w, v: te.norm_mlp(x, jnp.stack([w, w], 1), w, jnp.stack([v, v]), v, activation="swiglu"),
    "einsum": lambda x, w, v: te.einsum("btd,de,bte->bt", x, w.astype(x.dtype), x),
    "quantize": lambda x, w, v: te.quantize(x, te.E4M3, scale=2.0).dequantize(),
    "blocks": lambda x, w, v: te.quantize(x, te.Quantizer(te.E4M3, (1, 32))).dequantize(),
    "fake_quantize": rounded,
    "fake minifloat": lambda x, w, v: te.fake_quantize(x, MINI, bound=jnp.abs(v)),
    "emulated softmax": lambda x, w, v: te.emulated.softmax(x, MINI, accumulator=MINI),
    "emulated norm": lambda x, w, v: te.emulated.layer_norm(x, MINI, v, v),
    "vmap": jax.vmap(te.dense, (0, None, None)),
    "checkpoint": jax.checkpoint(te.dense, policy=te.dots_saveable),
} | {
    f"mlp {name}": lambda x, w, v, recipe=recipe: te.norm_mlp(x, w[:, None], w, v[None], v, scale=v, recipe=recipe)
    for name, recipe in (RECIPES | {"none": None}).items()
}


def assert_works_under(mode, run):
    with under(mode):
        actual = jax.block_until_ready(run())
    for got, expected in zip(*map(jax.tree.leaves, (actual, run())), strict=True):
        assert got.dtype == expected.dtype
        if mode == "strict":  # The others round differently, or draw other random numbers.
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(unless="strict-(?!mlp)|-dense")
def test_ops(mode, name):
    assert_works_under(mode, lambda: jax.jit(step(OPS[name]))(*map(jnp.asarray, (X, W, V))))


@pytest.mark.parametrize("name", ["dense", "layer_norm", "stochastic"])
def test_ops_outside_jit(name):
    assert_works_under("strict", lambda: step(OPS[name])(*map(jnp.asarray, (X, W, V))))


def test_a_nan_in_a_result_is_still_caught():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        te.dense(np.full((2, 16), np.inf, np.float32), W)


def test_a_compiled_step_moves_nothing_between_host_and_device():
    arguments = jax.device_put((X, W, V))
    with jax.transfer_guard("disallow"):
        loss, _ = jax.jit(step(OPS["norm_mlp"]))(*arguments)
    assert loss > 0


@pytest.mark.parametrize("name", ["norm_dense", "stochastic", *(f"mlp {name}" for name in RECIPES)])
@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive(unless="hopper-norm_dense")
@pytest.mark.offline
def test_kernels(chip, name):
    shapes = [jax.ShapeDtypeStruct([64 * size for size in x.shape], x.dtype) for x in (X[0], W, V)]
    with under("x64"):
        compiled = offline.compile_for_gpu(step(OPS[name]), *shapes, chip=chip)
    is_emulated = chip == "hopper" and name in ("mlp mxfp8", "mlp nvfp4")
    assert ("mosaic_gpu" in compiled.as_text()) != is_emulated


@pytest.mark.parametrize("name", ["norm_mlp", "stochastic", "mlp rowwise"])
@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("mode", ["strict", "x64"])
@pytest.mark.exhaustive(unless="strict-.*norm_mlp")
def test_on_a_mesh(mode, way, name):
    with jax.set_mesh(cpu_mesh(way)):
        arguments = jax.device_put((X, W, V), (P(None, "t"), P(), P()))
        assert_works_under(mode, lambda: jax.jit(step(OPS[name]))(*arguments))


def heads(**options):
    return linen.AttentionConfig(2, num_kv_heads=1, causal=True, rotary_base=100.0, **options)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.DenseGeneral((2, 8), dtype=x.dtype)(nn.Dense(16, dtype=x.dtype)(x))
        return nn.Einsum((2, 8, 4), "bthd,hde->bte", dtype=x.dtype)(x)


class Bounded(nn.Module):
    @nn.compact
    def __call__(self, x):
        return te.fake_quantize(x, te.Int(8), bound=linen.RunningBound(per_channel=True)(x, mask=IDS[..., None] == 0))


LAYERS = {
    "transformer": (linen.TransformerLayer(heads(dropout_rate=0.1), 16), EXTRAS | {"deterministic": False}),
    "blockwise": (linen.MultiHeadAttention(heads(implementation="blockwise", sliding_window=3)), EXTRAS),
    "sequential": (
        linen.Sequential([linen.RMSNorm(), linen.Dense(32), linen.Activation("geglu"), linen.Bias(), linen.Dense(8)]),
        {},
    ),
    "converted": (layers.convert(Stock()), {}),
    "bounded": (Bounded(), {}),
}


def train(layer, options, recipe=RECIPES["current"]):
    """One step from `init` on."""
    optimizer = te.with_scaling_state(optax.sgd(0.1))

    def rngs(seed):
        return dict(zip(("params", "dropout", "rounding"), jax.random.split(jax.random.key(seed), 3), strict=True))

    def loss(trained, fixed):
        return total(layer.apply(trained | fixed, jnp.asarray(X), **options, rngs=rngs(1), mutable="batch_stats")[0])

    @jax.jit
    def run():
        trained = layer.init(rngs(0), jnp.asarray(X), **options)
        fixed = {"batch_stats": trained.pop("batch_stats", {})}
        value, gradients = jax.value_and_grad(loss)(trained, fixed)
        return value, optax.apply_updates(trained, optimizer.update(gradients, optimizer.init(trained), trained)[0])

    with te.autocast(recipe, dtype=X.dtype):  # As in Flax, promoting bf16 with float32 parameters is not strict.
        return run()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(unless="strict")
def test_layers(mode, name):
    assert_works_under(mode, lambda: train(*LAYERS[name]))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("mode", ["strict", "stepwise"])
@pytest.mark.exhaustive(unless="strict-delayed")
def test_recipes_in_layers(mode, recipe):
    assert_works_under(mode, lambda: train(*LAYERS["sequential"], ALL_RECIPES[recipe]))


@pytest.mark.parametrize(
    "extras", [{}, {"padding_mask": EXTRAS["padding_mask"]}, EXTRAS], ids=["plain", "padded", "all"]
)
@pytest.mark.exhaustive(unless="all")
def test_cudnn(extras):
    def run():
        with pretend_cudnn(), jax.check_tracer_leaks(False):
            return train(linen.MultiHeadAttention(heads(implementation="cudnn")), extras)

    assert_works_under("x64", run)


def test_the_default_attention_leaves_cudnn_under_the_leak_check_which_jaxs_wrappers_fail():
    layer = linen.MultiHeadAttention(heads(), dtype=X.dtype)
    with pretend_cudnn(), under("strict"), pytest.warns(UserWarning, match="jax_check_tracer_leaks is on"):
        jax.jit(lambda x: layer.init_with_output(jax.random.key(0), x)).lower(X)


@pytest.mark.exhaustive
def test_nnx_layers_and_serving():
    def run():
        layer = layers.nnx.TransformerLayer(16, heads(), 16, rngs=nnx.Rngs(0))
        graph, state = nnx.split(layer)

        def apply(state, x):
            return nnx.merge(graph, state)(x)

        x = jnp.asarray(X)
        cast = te.with_cast_weights(state, te.cast_weights(state))
        return jax.jit(apply)(te.freeze(apply, state, x), x), jax.jit(apply)(cast, x)

    with te.autocast(te.CurrentScaling(), dtype=X.dtype):
        assert_works_under("strict", run)


def test_the_numerics_report():
    with under("strict"):
        report = te.numerics_report(lambda w, x: total(te.dense(x, w["kernel"], V)), {"kernel": jnp.asarray(W)}, X)
    assert report.rows


@pytest.mark.parametrize("recipe", ["current", "block", "delayed", "int8", "none"])
@pytest.mark.parametrize("mode", ["strict", "x64"])
@pytest.mark.exhaustive
def test_experts(mode, recipe):
    config = linen.MoEConfig(4, 2, selection_bias=True, num_groups=2, shared_experts=1)
    layer = linen.MoE(8, config, norm="rms", dtype=X.dtype, expert_axes="t", recipe=ALL_RECIPES[recipe])
    variables = nn.unbox(jax.jit(layer.init)(jax.random.key(0), X))

    def loss(variables, x):
        rngs = {"rounding": jax.random.key(1)}
        y, routing = layer.apply(variables, x, padding_mask=EXTRAS["padding_mask"], return_routing=True, rngs=rngs)
        return total(y) + routing.balance_loss

    def run():
        # JAX finds a leak of its own in the gradient of any shard_map that has a collective.
        with jax.set_mesh(cpu_mesh("explicit")), jax.check_tracer_leaks(False):
            return jax.jit(jax.value_and_grad(loss))(variables, X)

    assert_works_under(mode, run)


@pytest.mark.exhaustive
def test_experts_on_one_device_leak_nothing():
    layer = linen.MoE(8, linen.MoEConfig(4, 2), dtype=X.dtype)
    variables = jax.jit(layer.init)(jax.random.key(0), X)
    assert_works_under("strict", lambda: jax.jit(jax.grad(lambda *args: total(layer.apply(*args))))(variables, X))


@pytest.mark.exhaustive(unless="x64-block")
@pytest.mark.parametrize("recipe", ["current", "block", "none"])
@pytest.mark.parametrize("mode", MODES)
def test_ragged_dot(mode, recipe):
    def product(x, w, sizes):
        return te.ragged_dot(x, w, sizes, recipe=ALL_RECIPES[recipe])

    weights = jnp.stack([W, -W])
    assert_works_under(mode, lambda: step(product)(X[0], weights, np.array([3, 4]))[1][:2])


@pytest.mark.exhaustive
@pytest.mark.offline
def test_the_experts_kernels():
    layer, x = linen.MoE(128, linen.MoEConfig(4, 2), dtype=X.dtype), jax.ShapeDtypeStruct((64, 128), X.dtype)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with jax.enable_x64():
        compiled = offline.compile_for_gpu(jax.grad(lambda *args: total(layer.apply(*args))), variables, x)
    assert "te_matmul_ragged_k" in compiled.as_text()
