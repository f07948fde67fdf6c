"""The functions in docs/guide/migrating.md turn TransformerEngine's parameters into ones that compute the same."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from pallas_te.layers import linen

HIDDEN, HEADS, HEAD_DIM = 12, 4, 6
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def layer_from_te():
    page, namespace = (Path(__file__).parents[1] / "docs/guide/migrating.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["layer_from_te"]


def draw(**shapes):
    return {name: RANDOM.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def te_attention_parameters(storage, kv_heads):
    def dense(*features):
        return draw(kernel=(HIDDEN, *features), bias=features)

    queries, keys, norm = HEADS * HEAD_DIM, kv_heads * HEAD_DIM, draw(scale=HIDDEN, ln_bias=HIDDEN)
    projections = {
        "qkv": {"qkv": norm | dense(3, queries)},
        "kv": {"query": norm | dense(queries), "kv": dense(2, keys)},
        "separate": {"query": norm | dense(queries), "key": dense(keys), "value": dense(keys)},
    }
    return projections[storage] | {"out": draw(kernel=(queries, HIDDEN), bias=HIDDEN)}


def normalize(x, p):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["ln_bias"]


def te_attention(p, x, memory, scaled, rotary):
    """One sequence in float64. Self-attention is causal, and `rotary` turns neighbouring features."""

    def project(name, x):
        return np.tensordot(x, p[name]["kernel"], 1) + p[name]["bias"]

    def turn(x):
        angles = np.arange(len(x))[:, None, None] / 10_000 ** (np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        return (np.ascontiguousarray(x).view(complex) * np.exp(1j * angles)).view(float)

    x = normalize(x, p.get("qkv") or p["query"])
    source = x if memory is None else memory
    if "qkv" in p:
        parts = project("qkv", x).swapaxes(0, 1)
    elif "kv" in p:
        parts = project("query", x), *project("kv", source).swapaxes(0, 1)
    else:
        parts = project("query", x), project("key", source), project("value", source)
    q, k, v = (part.reshape(len(part), -1, HEAD_DIM) for part in parts)
    q, k = (turn(q), turn(k)) if rotary else (q, k)
    k, v = (np.repeat(part, HEADS // part.shape[1], axis=1) for part in (k, v))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / (np.sqrt(HEAD_DIM) if scaled else 1))
    weights = np.tril(weights) if memory is None else weights
    return project("out", np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(x), -1))


@pytest.mark.parametrize(
    ("storage", "kv_heads", "scaled", "rotary", "decoder"),
    [("qkv", 4, False, True, False), ("kv", 2, False, False, True), ("separate", 2, True, True, False)],
)
def test_a_converted_layer_computes_what_te_did(layer_from_te, storage, kv_heads, scaled, rotary, decoder):
    names = ("self_attention", "encoder_decoder_attention") if decoder else ("attention",)
    old = {name: te_attention_parameters(storage, kv_heads) for name in names}
    mlp = draw(scale=HIDDEN, ln_bias=HIDDEN, wi_kernel=(HIDDEN, 2, 8), wi_bias=(2, 8))
    mlp |= draw(wo_kernel=(8, HIDDEN), wo_bias=HIDDEN)
    inputs = list(draw(x=(1, 5, HIDDEN), memory=(1, 3, HIDDEN)).values())[: len(names)]

    expected = inputs[0][0].astype(float)
    for name in names:
        memory = inputs[1][0].astype(float) if name == "encoder_decoder_attention" else None
        expected += te_attention(old[name], expected, memory, scaled, rotary)
    gate, linear = (np.tensordot(normalize(expected, mlp), mlp["wi_kernel"], 1) + mlp["wi_bias"]).swapaxes(0, 1)
    expected += (np.maximum(gate, 0) * linear) @ mlp["wo_kernel"] + mlp["wo_bias"]

    base = 10_000.0 if rotary else None
    heads = linen.AttentionConfig(HEADS, num_kv_heads=kv_heads, head_dim=HEAD_DIM, causal=True, rotary_base=base)
    layer = linen.TransformerLayer(heads, 8, activation="reglu", recipe=None)
    params = layer_from_te(old | {"mlp": mlp}, HEAD_DIM, scaled=scaled, consecutive=rotary)
    np.testing.assert_allclose(jax.jit(layer.apply)({"params": params}, *inputs)[0], expected, atol=2e-5)


def test_parameters_with_no_counterpart_are_not_dropped(layer_from_te):
    old = {"attention": te_attention_parameters("qkv", HEADS), "mlp": {}, "relpos_bias": {}}
    with pytest.raises(ValueError, match="relpos_bias"):
        layer_from_te(old, HEAD_DIM, scaled=False, consecutive=False)
