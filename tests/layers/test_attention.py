"""`MultiHeadAttention` and `TransformerLayer` on one device, against NumPy in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.nnx import TRAINED, AttentionConfig
from tests.support import oracle
from tests.support.cudnn_model import pretend_cudnn
from tests.support.helpers import RECIPES
from tests.support.variables import FLOAT32_CHAIN, KEY, random_variables, sines

BATCH, LENGTH, HIDDEN, MEMORY_LENGTH = 2, 6, 16, 5
X, MEMORY = (
    np.asarray(oracle.normal(seed, BATCH, *shape, dtype=np.float32))
    for seed, shape in enumerate([(LENGTH, HIDDEN), (MEMORY_LENGTH, 12)])
)
GROUPED = AttentionConfig(6, num_kv_heads=2, head_dim=4)
LLAMA = dataclasses.replace(GROUPED, causal=True, rotary_base=100.0)

_rng = np.random.default_rng(0)
LEFT_PADDED = np.arange(LENGTH) >= np.array([[0], [2]])
MASK = _rng.random((BATCH, 6, LENGTH, LENGTH)) < 0.4
BIAS = _rng.standard_normal((1, 6, LENGTH, LENGTH)).astype(np.float32)
POSITIONS = _rng.integers(0, 20, (BATCH, LENGTH))
MEMORY_PADDING = np.arange(MEMORY_LENGTH) < np.array([[3], [0]])


def as_nnx(build, variables):
    graph, params, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    nnx.replace_by_pure_dict(params, variables["params"])
    return nnx.merge(graph, params, rest)


def project(p, x, recipe, suffix="", inputs=1):
    kernel = p[suffix + "kernel"]
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    matrix = oracle.f64(kernel).reshape(rows.shape[1], -1)
    y = rows @ matrix if recipe is None else oracle.dense(recipe, rows, matrix)[0]
    return y.reshape(x.shape[:2] + kernel.shape[inputs:]) + p.get(suffix + "bias", 0)


def normed(p, x, epsilon=1e-6):
    return oracle.norm(x, p["scale"], p.get("ln_bias"), centred="ln_bias" in p, epsilon=epsilon)[0]


def turned(config, vector, position):
    """Rotary embeddings as a product of complex numbers."""
    half = len(vector) // 2
    speeds = config.rotary_frequencies
    if config.rotary_base:
        speeds = [config.rotary_base ** (-i / half) for i in range(half)]
    z = (vector[:half] + 1j * vector[half:]) * np.exp(1j * position * np.array(speeds or 0))
    return np.concatenate([z.real, z.imag])


def attention(config, p, x, memory=None, *, recipe=None, epsilon=1e-6, **extras):
    """One query of one head at a time, over the list of the keys that it sees."""
    group = config.num_heads // (config.num_kv_heads or config.num_heads)
    if memory is None:
        qkv = project(p["qkv"], normed(p["qkv"], x, epsilon), recipe)
        q, kv = np.stack([qkv[:, :, h // group, h % group] for h in range(config.num_heads)], 2), qkv[:, :, :, -2:]
    else:
        q, kv = project(p["query"], normed(p["query"], x, epsilon), recipe), project(p["key_value"], memory, recipe)
    shape = len(x), config.num_heads, x.shape[1], kv.shape[1]
    mask, bias = (np.broadcast_to(extras.get(name, default), shape) for name, default in [("mask", 1), ("bias", 0)])
    real = np.broadcast_to(extras.get("padding_mask", 1), shape[::3])
    at = np.broadcast_to(extras.get("positions", np.arange(max(shape[2:]))), (len(x), max(shape[2:])))
    y = np.zeros_like(q)
    for b, h, i in np.ndindex(shape[:3]):
        seen = [j for j in range(i + 1 if config.causal else shape[3]) if real[b, j] and mask[b, h, i, j]]
        if seen := [j for j in seen if bias[b, h, i, j] > -np.inf]:
            keys = np.array([turned(config, kv[b, j, h // group, 0], at[b, j]) for j in seen])
            weights = np.exp(keys @ turned(config, q[b, i, h], at[b, i]) / np.sqrt(q.shape[3]) + bias[b, h, i, seen])
            y[b, i, h] = weights / weights.sum() @ kv[b, seen, h // group, 1]
    return project(p["out"], y, recipe, inputs=2)


def block(config, p, x, memory=None, *, activation="gelu", recipe=None, epsilon=1e-6, **extras):
    options = {"recipe": recipe, "epsilon": epsilon}
    crossing = {name.removeprefix("memory_"): extras.pop(name) for name in list(extras) if name.startswith("memory_")}
    x = x + attention(config, p["self_attention"], x, **options, **extras)
    if memory is not None:
        plain = AttentionConfig(config.num_heads, num_kv_heads=config.num_kv_heads)
        x = x + attention(plain, p["cross_attention"], x, memory, **options, **crossing)
    wide = project(p["mlp"], normed(p["mlp"], x, epsilon), recipe, "wi_")
    return x + project(p["mlp"], oracle.activation(activation, wide)[0], recipe, "wo_")


CASES = {
    "plain": (AttentionConfig(4), {}),
    "one kv head": (AttentionConfig(4, num_kv_heads=1, rotary_base=1e4), {"positions": POSITIONS[0]}),
    "left padding": (LLAMA, {"padding_mask": LEFT_PADDED.astype(np.int32), "positions": POSITIONS}),
    "own frequencies": (dataclasses.replace(GROUPED, rotary_frequencies=np.array([0.3, 2.0])), {}),
    "mask and bias": (LLAMA, {"mask": MASK, "bias": BIAS}),
    "infinite bias": (GROUPED, {"bias": np.where(MASK, BIAS, -np.inf)}),
    "cross": (GROUPED, {"memory": MEMORY, "padding_mask": MEMORY_PADDING}),
}


@pytest.mark.parametrize("path", ["auto", "xla", "dropout"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="(padding|frequencies|bias|cross)-auto|mask and bias")
def test_attention_and_its_gradient_match_numpy(case, path):
    config, extras = CASES[case]
    memory = [extras["memory"]] if "memory" in extras else []
    variables = random_variables(layers.linen.MultiHeadAttention(config), X, *memory)
    config = dataclasses.replace(config, implementation="auto" if path == "auto" else "xla")
    # A rate that drops nothing still takes the path that is written out.
    layer = layers.linen.MultiHeadAttention(
        dataclasses.replace(config, dropout_rate=1e-12 * (path == "dropout")), deterministic=False, recipe=None
    )
    dy, direction = (oracle.f64(oracle.normal(seed, *X.shape)) for seed in (2, 3))

    @jax.jit
    def run(x):
        y, pullback = jax.vjp(lambda x: layer.apply(variables, x, **extras, rngs={"dropout": KEY}), x)
        return y, pullback(dy.astype(np.float32))[0]

    y, dx = run(X)
    expected = functools.partial(attention, config, variables["params"], **extras)
    assert oracle.error(y, expected(X)) < FLOAT32_CHAIN
    slope = np.vdot(dy, expected(X + 1e-6 * direction) - expected(X - 1e-6 * direction)) / 2e-6
    assert abs(np.vdot(oracle.f64(dx), direction) - slope) < 5 * FLOAT32_CHAIN * np.linalg.norm(dx)


@pytest.mark.parametrize("recipe", [None, te.CurrentScaling()], ids=["plain", "fp8"])
@pytest.mark.parametrize("kind", ["llama", "decoder"])
@pytest.mark.exhaustive(unless="llama-fp8|decoder-plain")
def test_both_apis_have_one_parameter_tree_and_match_numpy(kind, recipe):
    if kind == "llama":
        options, memory = {"activation": "swiglu", "epsilon": 0.1}, []
        fields, extras = {"norm": "rms", "use_bias": False}, {"bias": BIAS, "positions": POSITIONS}
    else:
        options, memory, fields = {}, [MEMORY], {}
        extras = {"padding_mask": LEFT_PADDED, "mask": MASK}
        extras |= {"memory_padding_mask": MEMORY_PADDING, "memory_mask": MASK[..., :MEMORY_LENGTH]}
    linen = layers.linen.TransformerLayer(LLAMA, 24, **options, **fields)
    variables = random_variables(linen, X, *memory)

    def build():
        features = MEMORY.shape[-1] if memory else None
        return layers.nnx.TransformerLayer(
            HIDDEN, LLAMA, 24, memory_features=features, rngs=nnx.Rngs(0), **options, **fields
        )

    shapes = jax.eval_shape(lambda: nnx.to_pure_dict(nnx.state(build())))
    assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, variables["params"])
    expected = block(LLAMA, variables["params"], X, *memory, recipe=recipe, **options, **extras)
    with te.autocast(recipe):
        for layer in (functools.partial(linen.apply, variables), as_nnx(build, variables)):
            assert oracle.error(jax.jit(lambda x, f=layer: f(x, *memory, **extras))(X), expected) < FLOAT32_CHAIN


@pytest.mark.parametrize(("given", "computed"), [(jnp.bfloat16, None), (jnp.float32, jnp.bfloat16)])
def test_the_residual_stream_keeps_its_dtype(given, computed):
    layer = layers.linen.TransformerLayer(LLAMA, 24, dtype=computed, recipe=None)
    assert jax.eval_shape(layer.init_with_output, KEY, X.astype(given), MEMORY)[0].dtype == given


@pytest.mark.parametrize("shape", [(0, 3, HIDDEN), (2, 0, HIDDEN)])
def test_an_empty_batch_or_sequence_gives_an_empty_result(shape):
    layer = layers.linen.MultiHeadAttention(LLAMA, recipe=None)
    assert jax.eval_shape(layer.init_with_output, KEY, np.zeros(shape, np.float32))[0].shape == shape


def test_cudnn_takes_masks_that_broadcast_and_a_bias_in_another_dtype():
    config, x = dataclasses.replace(LLAMA, head_dim=8), X.astype(jnp.bfloat16)
    xla, cudnn = (
        layers.linen.MultiHeadAttention(dataclasses.replace(config, implementation=name), dtype=x.dtype, recipe=None)
        for name in ("xla", "cudnn")
    )
    variables, extras = random_variables(xla, x), {"padding_mask": LEFT_PADDED, "bias": BIAS[:, :, :1]}
    with pretend_cudnn():
        actual, expected = (jax.jit(layer.apply)(variables, x, **extras) for layer in (cudnn, xla))
    assert oracle.error(actual, expected) < 3 * oracle.rounding(x.dtype)  # The bias, the heads and the result.


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_packed_sequences_give_what_each_gives_alone(api):
    config = dataclasses.replace(LLAMA, sliding_window=3)
    linen = layers.linen.TransformerLayer(config, 24, recipe=None)
    variables = random_variables(linen, X, MEMORY)
    layer = functools.partial(linen.apply, variables)
    if api == "nnx":
        options = {"memory_features": MEMORY.shape[-1], "recipe": None}
        layer = as_nnx(lambda: layers.nnx.TransformerLayer(HIDDEN, config, 24, **options, rngs=nnx.Rngs(0)), variables)
    ids = {"segment_ids": np.array([[7, 7, 0, 0, 0, 0]]), "memory_segment_ids": np.array([[7, 7, 7, 0, 0]])}
    packed = jax.jit(lambda: layer(X, MEMORY, **ids))()
    in_window = np.subtract.outer(range(4), range(4)) < 3
    first = block(LLAMA, variables["params"], X[:, :2], MEMORY[:, :3])
    second = block(LLAMA, variables["params"], X[:, 2:], MEMORY[:, 3:], mask=in_window)
    assert oracle.error(packed, np.concatenate([first, second], axis=1)) < FLOAT32_CHAIN


@pytest.mark.gpu
def test_cudnn_attends_as_xla_does():
    config, x = AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=1e4), oracle.normal(0, 2, 128, 256)
    xla, cudnn = (
        layers.linen.MultiHeadAttention(dataclasses.replace(config, implementation=name), dtype=x.dtype, recipe=None)
        for name in ("xla", "cudnn")
    )
    variables, real = xla.init(KEY, x), np.arange(128) >= np.array([[0], [9]])
    actual, expected = (jax.jit(layer.apply)(variables, x, padding_mask=real) for layer in (cudnn, xla))
    assert oracle.error(actual, expected) < 3 * oracle.rounding(x.dtype)  # The weights, the heads and the result.


def test_attention_dropout_zeroes_single_weights_and_scales_the_rest():
    # Scores are all 0 and the values are one-hot, so the result is the matrix of the weights.
    size, rate = 32, 0.25
    identity = np.eye(size, dtype=np.float32)
    params = {
        "query": {"scale": identity[0], "kernel": 0 * identity[:, None]},
        "key_value": {"kernel": np.stack([identity, identity], 1)[:, None]},
        "out": {"kernel": identity[None]},
    }
    layer = layers.linen.MultiHeadAttention(AttentionConfig(1, dropout_rate=rate), "rms", use_bias=False, recipe=None)
    x = np.stack([identity] * 2)
    weights = jax.jit(lambda: layer.apply({"params": params}, x, x, deterministic=False, rngs={"dropout": KEY}))()
    weights = np.asarray(weights)
    np.testing.assert_allclose(np.unique(weights), [0, 1 / size / (1 - rate)], rtol=1e-6)
    assert abs((weights == 0).mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / weights.size)
    assert len(np.unique(weights.reshape(-1, size), axis=0)) == 2 * size


def test_residual_dropout_drops_each_branch_on_its_own_and_never_the_stream():
    layer = layers.linen.TransformerLayer(GROUPED, 8, dropout_rate=0.5, deterministic=False, recipe=None)
    variables = jax.tree.map(np.zeros_like, random_variables(layer.clone(deterministic=True), X))
    variables["params"]["self_attention"]["out"]["bias"] += 1
    variables["params"]["mlp"]["wo_bias"] += 10
    y = jax.jit(layer.apply)(variables, np.full_like(X, 100), rngs={"dropout": KEY})
    assert np.unique(y).tolist() == [100, 102, 120, 122]


@pytest.mark.parametrize("where", ["attention", "residual"])
@pytest.mark.exhaustive(unless="attention")
def test_nnx_dropout_follows_train_eval_view_and_the_calls_arguments(where):
    config, rate = AttentionConfig(2, dropout_rate=0.5 * (where == "attention")), 0.5 * (where == "residual")

    @jax.jit
    def run():
        layer = layers.nnx.TransformerLayer(
            HIDDEN, config, 8, dropout_rate=rate, kernel_init=sines, recipe=None, rngs=nnx.Rngs(0)
        )
        off = [layer(X, deterministic=True), nnx.view(layer, deterministic=True)(X)]
        on = [layer(X), layer(X, rngs=nnx.Rngs(dropout=1))]
        layer.eval()
        off.append(layer(X))
        repeated = layer(X, deterministic=False, rngs=nnx.Rngs(dropout=1))
        layer.train()
        return off, [*on, layer(X)], repeated

    off, on, repeated = run()
    assert max(oracle.error(y, off[0]) for y in off) == oracle.error(repeated, on[1]) == 0
    assert len({np.asarray(y).tobytes() for y in [off[0], *on]}) == 4


class LinenStack(nn.Module):
    recipe: te.Recipe | None

    @nn.compact
    def __call__(self, x):
        @functools.partial(nn.remat, policy=te.dots_saveable)
        def step(layer, x):
            return layer(x, padding_mask=LEFT_PADDED), None

        layer = layers.linen.TransformerLayer(LLAMA, 8, kernel_init=sines, recipe=self.recipe, name="layers")
        scan = nn.scan(step, variable_axes={"params": 0, "scaling": 0}, split_rngs={"params": True}, length=2)
        return scan(layer, x)[0]


def linen_stack(recipe):
    model = LinenStack(recipe)
    return (
        model.init(KEY, X),
        lambda variables: model.apply(variables, X),
        lambda variables: variables["params"]["layers"],
    )


def nnx_stack(recipe):
    @nnx.vmap
    def build(rngs):
        return layers.nnx.TransformerLayer(HIDDEN, LLAMA, 8, kernel_init=sines, recipe=recipe, rngs=rngs)

    @nnx.scan(out_axes=nnx.Carry)
    @nnx.remat(policy=te.dots_saveable)
    def run(x, layer):
        return layer(x, padding_mask=LEFT_PADDED)

    graph, state = nnx.split(build(nnx.Rngs(jax.random.split(KEY, 2))), TRAINED)
    return state, lambda state: run(X, nnx.merge(graph, state)), nnx.to_pure_dict


@pytest.mark.parametrize("recipe", [None, te.DelayedScaling(history=2)], ids=["plain", "delayed"])
@pytest.mark.parametrize("stack", [linen_stack, nnx_stack])
@pytest.mark.exhaustive(unless="linen_stack-plain|nnx_stack-delayed")
def test_a_scan_of_checkpointed_layers_matches_numpy_and_trains_each_one(stack, recipe):
    @jax.jit
    def step():
        variables, apply, params = stack(recipe)
        y, pullback = jax.vjp(apply, variables)
        optimizer = te.with_scaling_state(optax.sgd(0.1)) if recipe else optax.sgd(0.1)
        updated = optax.apply_updates(
            variables, optimizer.update(*pullback(y), optimizer.init(variables), variables)[0]
        )
        return y, params(variables), params(updated), updated

    y, before, after, updated = jax.device_get(step())
    expected = X
    for index in range(2):
        old, new = (jax.tree.map(lambda x, i=index: x[i], tree) for tree in (before, after))
        expected = block(LLAMA, old, expected, recipe=recipe and te.CurrentScaling(), padding_mask=LEFT_PADDED)
        assert jax.tree.all(jax.tree.map(lambda x, y: np.isfinite(y).all() and (x != y).any(), old, new))
    assert oracle.error(y, expected) < 2 * FLOAT32_CHAIN
    if recipe:
        recorded = [np.count_nonzero(amaxes, axis=-1).tolist() for amaxes in te.amax_histories(updated).values()]
        assert recorded == [[[1, 1, 1]] * 2] * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_heads": 0}, "num_heads must be a positive integer, got 0"),
        ({"num_heads": 3}, "num_heads must divide the 16 features"),
        ({"num_kv_heads": 3}, "num_kv_heads must divide num_heads, 4, got 3"),
        ({"rotary_base": True}, "rotary_base must be a number above 1"),
        ({"rotary_base": 1e4, "head_dim": 3}, "head_dim must be even, got 3"),
        ({"rotary_base": 1e4, "rotary_frequencies": [1, 2]}, "not both"),
        ({"rotary_frequencies": [1.0]}, "must have head_dim / 2 = 2 entries, got 1"),
        ({"dropout_rate": 1.0}, "dropout_rate must be at least 0 and below 1"),
        ({"implementation": "flash"}, "must be 'auto', 'cudnn', 'blockwise' or 'xla'"),
        ({"sliding_window": 0}, "sliding_window must be a positive integer, got 0"),
        ({"implementation": "cudnn", "dropout_rate": 0.1}, "cannot drop attention weights"),
    ],
)
def test_a_bad_configuration_is_explained(fields, message):
    with pytest.raises(ValueError, match=message):
        layers.nnx.MultiHeadAttention(HIDDEN, AttentionConfig(**{"num_heads": 4} | fields), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("config", "arguments", "error", "message"),
    [
        (4, {}, TypeError, "attention must be an AttentionConfig"),
        (LLAMA, {"x": X[0]}, ValueError, r"x must have shape \(batch, length, features\)"),
        (LLAMA, {"mask": MASK.astype(np.float32)}, TypeError, "Pass an additive mask as bias"),
        (LLAMA, {"mask": MASK[0]}, ValueError, r"mask must have shape \(batch, heads, queries, keys\)"),
        (LLAMA, {"bias": MASK}, TypeError, "Pass a boolean one as mask"),
        (LLAMA, {"padding_mask": MEMORY_PADDING}, ValueError, r"padding_mask must have shape .* \(2, 6\)"),
        (LLAMA, {"positions": POSITIONS.T}, ValueError, r"positions must have shape \(2, 6\)"),
        (LLAMA, {"positions": POSITIONS.astype(jnp.bfloat16)}, TypeError, "positions must be integers or float32"),
        (GROUPED, {"positions": POSITIONS}, ValueError, "positions only affect rotary embeddings"),
        (LLAMA, {"segment_ids": LEFT_PADDED}, TypeError, "segment_ids must be integers"),
        (LLAMA, {"segment_ids": POSITIONS[0]}, ValueError, r"segment_ids must have shape .* \(2, 6\)"),
        (LLAMA, {"memory_segment_ids": POSITIONS}, ValueError, "Got memory_segment_ids, but"),
        (GROUPED, {"memory": MEMORY, "segment_ids": POSITIONS}, ValueError, "both segment_ids and memory_segment_ids"),
        (AttentionConfig(4, sliding_window=2), {"memory": MEMORY}, ValueError, "or have a sliding window"),
        (LLAMA, {"memory": MEMORY}, ValueError, "cross-attention cannot be causal or rotary"),
        (GROUPED, {"memory": MEMORY[:1]}, ValueError, "memory must have x's batch size, 2"),
        (AttentionConfig(4, dropout_rate=0.1), {}, ValueError, "deterministic"),
    ],
)
def test_a_bad_call_is_explained(config, arguments, error, message):
    layer = layers.linen.MultiHeadAttention(config, recipe=None)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer.init(KEY, **{"x": X} | arguments))


@pytest.mark.parametrize(
    ("is_decoder", "arguments", "message"),
    [
        (True, {}, "needs a memory"),
        (False, {"memory": MEMORY}, "Got memory, but this layer has no cross-attention"),
        (False, {"memory_padding_mask": MEMORY_PADDING}, "Got memory_padding_mask, but"),
    ],
)
def test_cross_attention_is_never_skipped_in_silence(is_decoder, arguments, message):
    linen = layers.linen.TransformerLayer(GROUPED, 8, recipe=None)
    variables, features = random_variables(linen, X, *[MEMORY] * is_decoder), 12 if is_decoder else None
    module = nnx.eval_shape(
        lambda: layers.nnx.TransformerLayer(HIDDEN, GROUPED, 8, memory_features=features, rngs=nnx.Rngs(0))
    )
    for layer in (functools.partial(linen.apply, variables), module):
        with pytest.raises(ValueError, match=message):
            layer(X, **arguments)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block", "mxfp8"])
@pytest.mark.exhaustive(unless="current|rowwise")
def test_later_tokens_reach_earlier_outputs_only_through_a_tensors_scale(recipe):
    layer = layers.linen.MultiHeadAttention(layers.linen.AttentionConfig(2, causal=True), recipe=RECIPES[recipe])
    x = oracle.normal(0, 1, 8, 32, dtype=np.float32)
    apply = functools.partial(jax.jit(layer.apply), jax.jit(layer.init)(jax.random.key(0), x))
    moved = oracle.error(apply(x.at[:, 4:, 0].set(9))[:, :4], apply(x)[:, :4])
    assert 0.02 < moved < 0.1 if recipe == "current" else moved == 0
