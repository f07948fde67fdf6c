"""Generation with a key-value cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.linen import AttentionConfig, KVCache, MoEConfig, MultiHeadAttention, TransformerLayer
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.converting import built, variables_of
from tests.support.helpers import RECIPES, shaped

X = oracle.normal(0, 2, 9, 32, dtype=np.float32)
PROMPT = 5
CAUSAL = functools.partial(AttentionConfig, 4, causal=True)
ROTARY = CAUSAL(num_kv_heads=2, rotary_base=100.0)
CONFIGS = {"plain": CAUSAL(), "rotary": ROTARY, "window": CAUSAL(rotary_base=100.0, sliding_window=3, qk_norm=True)}


def generate(call, cache, x, padding_mask=None):
    """Prefills the prompt, and decodes the other tokens one by one."""

    def decode(cache, token):
        y, cache = call(token[:, None], cache=cache)
        return cache, y[:, 0]

    prefilled, cache = call(x[:, :PROMPT], cache=cache, padding_mask=padding_mask)
    _, decoded = lax.scan(decode, cache, x[:, PROMPT:].swapaxes(0, 1))
    return jnp.concatenate([prefilled, decoded.swapaxes(0, 1)], 1)


def layer_call(config, **options):
    layer = TransformerLayer(config, 48, recipe=None, **options)
    return functools.partial(layer.apply, variables_of(layer, X))


def both_ways(call, config, dtype=jnp.float32):
    return jax.jit(lambda x: (generate(call, KVCache.empty(config, 32, 2, 12, dtype), x), call(x)))(X)


@pytest.mark.parametrize("name", CONFIGS)
def test_decoding_equals_the_full_forward_pass(name):
    assert oracle.error(*both_ways(layer_call(CONFIGS[name]), CONFIGS[name])) < 1e-5


@pytest.mark.parametrize(
    "kind", [layers.nnx.MultiHeadAttention, functools.partial(layers.nnx.TransformerLayer, intermediate_dim=48)]
)
def test_nnx_layers_take_the_same_cache(kind):
    config = CONFIGS["window"]
    assert oracle.error(*both_ways(built(lambda rngs: kind(32, config, recipe=None, rngs=rngs)), config)) < 1e-5


def test_experts_return_their_routing_after_the_cache():
    call = layer_call(ROTARY, moe=MoEConfig(4, 2), activation="swiglu")
    _, cache, routing = jax.eval_shape(lambda: call(X, cache=KVCache.empty(ROTARY, 32, 2, 12), return_routing=True))
    assert isinstance(cache, KVCache) and routing.counts.shape == (4,)


@pytest.mark.parametrize("real", [slice(2, None), slice(3)], ids=["left", "right"])
def test_a_padded_prompt_gives_what_it_gives_alone(real):
    config, mask = CONFIGS["window"], np.ones((2, PROMPT), bool)
    call, mask[0] = layer_call(config), np.isin(np.arange(PROMPT), np.arange(PROMPT)[real])
    kept = np.concatenate([mask[0], np.ones(X.shape[1] - PROMPT, bool)])
    x = X.at[0, ~kept].set(jnp.nan)
    y = jax.jit(lambda x: generate(call, KVCache.empty(config, 32, 2, 9, jnp.float32), x, mask))(x)
    assert oracle.error(y[0, kept], jax.jit(call)(X[:1, kept])[0]) < 1e-5
    assert oracle.error(y[1], jax.jit(call)(X[1:])[0]) < 1e-5


def test_an_fp8_cache_rounds_each_tokens_head_by_its_own_scale():
    layer = MultiHeadAttention(ROTARY, recipe=None)
    call = functools.partial(layer.apply, variables_of(layer, X))
    wide, narrow = (
        jax.jit(call)(X, cache=KVCache.empty(ROTARY, 32, 2, 9, dtype))[1] for dtype in (jnp.float32, te.E4M3)
    )
    assert narrow.keys.dtype == narrow.values.dtype == jnp.float8_e4m3fn
    for codes, scales, exact in (
        (narrow.keys, narrow.key_scales, wide.keys),
        (narrow.values, narrow.value_scales, wide.values),
    ):
        assert oracle.error(oracle.f64(codes) * scales, oracle.rounded(exact, te.Quantizer(te.E4M3, "row"))) < 1e-6
    assert 1e-3 < oracle.error(*both_ways(call, ROTARY, te.E4M3)) < 0.04  # E4M3 rounds each value by about 3%.


def test_writing_past_the_capacity_gives_nan():
    y = jax.jit(lambda x: generate(layer_call(ROTARY), KVCache.empty(ROTARY, 32, 2, 7), x))(X)
    assert np.isfinite(y[:, :7]).all() and np.isnan(y[:, 7:]).all()


def test_a_mesh_gives_one_devices_tokens():
    call = layer_call(ROTARY)
    expected = jax.jit(call)(X)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"))):
        cache = KVCache.empty(ROTARY, 32, 2, 12, jnp.float32, batch_axes="data", head_axes="tensor")
        y = jax.jit(functools.partial(generate, call))(cache, jax.device_put(X, P("data")), np.ones((2, PROMPT), bool))
    assert cache.keys.sharding.shard_shape(cache.keys.shape) == (1, 1, 12, 8)
    assert oracle.error(y, expected) < 1e-5


@pytest.mark.parametrize(
    ("config", "options", "error", "message"),
    [
        (AttentionConfig(4), {}, ValueError, "needs causal self-attention"),
        (CAUSAL(), {"cache": {}}, TypeError, "must be a KVCache"),
        (CAUSAL(), {"segment_ids": np.zeros((2, 9), int)}, ValueError, "takes no segment_ids"),
        (CAUSAL(), {"padding_mask": np.ones((2, 12), bool)}, ValueError, r"padding_mask must have shape .*\(2, 9\)"),
        (ROTARY, {}, ValueError, r"this call needs \(2, 2, capacity, 8\)"),
        (CAUSAL(), {"cache": KVCache.empty(CAUSAL(), 32, 2, 12, layers=3)}, ValueError, "each layer its own cache"),
        (
            CAUSAL(),
            {"cache": KVCache.empty(CAUSAL(), 32, 2, 8)},
            ValueError,
            "capacity of 8 tokens, and this call alone has 9",
        ),
    ],
)
def test_what_a_cache_cannot_do_is_refused(config, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer_call(config)(X, **{"cache": KVCache.empty(CAUSAL(), 32, 2, 12)} | options))


def test_an_fp8_cache_refuses_a_gradient():
    with pytest.raises(TypeError, match="An FP8 cache has no gradient"):
        jax.eval_shape(
            jax.grad(lambda x: layer_call(ROTARY)(x, cache=KVCache.empty(ROTARY, 32, 2, 9, te.E4M3))[0].sum()), X
        )


@pytest.mark.offline
@pytest.mark.exhaustive(unless="block-hopper")
@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
def test_a_decoding_step_reads_each_frozen_weight_once_as_codes(recipe, chip):
    config = AttentionConfig(32, num_kv_heads=8, causal=True, rotary_base=500_000.0)
    options = {
        "activation": "swiglu",
        "norm": "rms",
        "use_bias": False,
        "dtype": jnp.bfloat16,
        "recipe": RECIPES[recipe],
    }
    layer, x = (
        nnx.eval_shape(lambda: layers.nnx.TransformerLayer(4096, config, 14336, **options, rngs=nnx.Rngs(0))),
        shaped(8, 1, 4096),
    )
    frozen = jax.eval_shape(lambda layer: te.freeze(lambda layer, x: layer(x), layer, x), layer)
    cache = jax.eval_shape(lambda: KVCache.empty(config, 4096, 8, 1024, te.E4M3))
    step = compiler.compile_for_gpu(
        lambda layer, x, cache: layer(x, cache=cache), frozen, x, cache, chip=chip, donate_argnums=2
    )

    weights = sorted(leaf.size for leaf in jax.tree.leaves(frozen) if leaf.dtype == jnp.float8_e4m3fn)
    launches = traffic.launches(step)
    large = [
        (launch, buffer)
        for launch in launches
        for buffer in launch.inputs + launch.outputs
        if buffer.bytes >= weights[0]
    ]
    assert sorted(buffer.bytes for _, buffer in large) == weights
    assert all(
        "matmul" in launch.kernel and buffer in launch.inputs and buffer.dtype == "f8e4m3fn" for launch, buffer in large
    )
    # The cache is read once too. Its update is in place, but is counted as a read and a write.
    assert traffic.mib_moved(step) < 1.12 * sum(weights) / 2**20 + 3 * 17
