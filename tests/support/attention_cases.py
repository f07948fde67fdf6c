"""Heads, masks and a float64 oracle for the tests of attention between heads."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.layers import _attention
from pallas_te.layers._attention import AttentionConfig, Extras
from tests.support import oracle

BATCH, HEADS, KV_HEADS, DIM = 4, 4, 2, 8
LENGTH = 23  # Odd, and five blocks of 4 with a rest of 3.
_rng = np.random.default_rng(0)
PLACES = np.arange(LENGTH)
RIGHT_PADDED = np.array([[LENGTH], [9], [1], [0]]) > PLACES
LEFT_PADDED = RIGHT_PADDED[:, ::-1]
SEGMENTS = np.cumsum(_rng.random((BATCH, LENGTH)) < 0.2, axis=1)
SEGMENTS[0] = PLACES % 3  # Not even contiguous.
MASK = _rng.random((BATCH, HEADS, LENGTH, LENGTH)) < 0.3
BIAS = _rng.standard_normal((1, HEADS, LENGTH, LENGTH))

CASES = {
    "plain": ({}, {}),
    "causal": ({"causal": True}, {}),
    "window": ({"causal": True, "sliding_window": 5}, {}),
    "window of one": ({"causal": True, "sliding_window": 1}, {}),
    "window both ways": ({"sliding_window": 3}, {}),
    "right padding": ({}, {"padding_mask": RIGHT_PADDED}),
    "causal right padding": ({"causal": True}, {"padding_mask": RIGHT_PADDED}),
    "shared padding": ({"causal": True}, {"padding_mask": RIGHT_PADDED[1:2]}),
    "window and padding": ({"causal": True, "sliding_window": 5}, {"padding_mask": RIGHT_PADDED}),
    "left padding": ({"causal": True}, {"padding_mask": LEFT_PADDED}),
    "holes": ({"causal": True, "sliding_window": 6}, {"padding_mask": MASK[:, 0, 0]}),
    "packed": ({"causal": True}, {"segment_ids": SEGMENTS}),
    "packed window": ({"sliding_window": 4}, {"segment_ids": SEGMENTS, "padding_mask": RIGHT_PADDED}),
    "mask and bias": ({"causal": True}, {"mask": MASK, "bias": BIAS}),
    "bias by key": ({}, {"bias": _rng.standard_normal((BATCH, 1, 1, LENGTH))}),
    "infinite bias": ({}, {"bias": np.where(MASK[:1], BIAS, -np.inf)}),
    "memory": ({}, {"padding_mask": RIGHT_PADDED[:, :10], "keys": 10}),
    "packed memory": ({}, {"segment_ids": SEGMENTS, "memory_segment_ids": SEGMENTS[:, ::3], "keys": 8}),
}


def operands(case, dtype):
    """The masks by name, and dy with what is differentiated: q, k, v and any bias."""
    extras = dict(CASES[case][1])
    keys, bias = extras.pop("keys", LENGTH), extras.pop("bias", None)
    shapes = [(BATCH, LENGTH, HEADS, DIM)] * 2 + [(BATCH, keys, KV_HEADS, DIM)] * 2
    heads = [np.asarray(oracle.normal(seed, *shape, dtype=dtype)) for seed, shape in enumerate(shapes)]
    return extras, (*heads, None if bias is None else bias.astype(dtype))


def function(case, implementation):
    """`(masks, q, k, v, bias) -> y`."""
    config = AttentionConfig(HEADS, num_kv_heads=KV_HEADS, implementation=implementation, **CASES[case][0])
    return lambda masks, q, k, v, bias: _attention.attend(config, q, k, v, Extras(**masks, bias=bias), None)


def step(attend):
    def run(masks, dy, *differentiated):
        y, pullback = jax.vjp(lambda *differentiated: attend(masks, *differentiated), *differentiated)
        return y, *pullback(dy)

    return run


def expected(case, masks, dy, q, k, v, bias):
    """y and the gradients of q, k, v and the bias, one query of one head at a time."""
    settings = CASES[case][0]
    dy, q, k, v = map(oracle.f64, (dy, q, k, v))
    shape = len(q), HEADS, q.shape[1], k.shape[1]
    biases = np.broadcast_to(0.0 if bias is None else oracle.f64(bias), shape)
    mask, real = np.broadcast_to(masks.get("mask", 1), shape), np.broadcast_to(masks.get("padding_mask", 1), shape[::3])
    ids = masks.get("segment_ids", np.zeros(shape[::2]))
    key_ids = masks.get("memory_segment_ids", ids)
    y, dq, dk, dv, dbias = *map(np.zeros_like, (q, q, k, v)), np.zeros(shape)
    for b, h, i in np.ndindex(shape[:3]):
        seen = [
            j
            for j in range(i + 1 if settings.get("causal") else shape[3])
            if abs(i - j) < settings.get("sliding_window", np.inf) and ids[b, i] == key_ids[b, j]
            if real[b, j] and mask[b, h, i, j] and biases[b, h, i, j] > -np.inf
        ]
        if not seen:
            continue
        at = b, seen, h // (HEADS // KV_HEADS)
        weights = np.exp(k[at] @ q[b, i, h] / np.sqrt(DIM) + biases[b, h, i, seen])
        weights /= weights.sum()
        y[b, i, h] = weights @ v[at]
        dbias[b, h, i, seen] = dscores = weights * ((v[at] - y[b, i, h]) @ dy[b, i, h])
        dq[b, i, h] = dscores @ k[at] / np.sqrt(DIM)
        dk[at] += np.outer(dscores, q[b, i, h]) / np.sqrt(DIM)
        dv[at] += np.outer(weights, dy[b, i, h])
    if bias is not None:
        dbias = dbias.sum(tuple(axis for axis in range(4) if bias.shape[axis] == 1), keepdims=True)
    return y, dq, dk, dv, None if bias is None else dbias


def assert_close(actual, wanted, dtype):
    """Up to three roundings lie on any path: the weights' or the saved result's, a block's sum, and the total's."""
    for name, x, y in zip(("y", "dq", "dk", "dv", "dbias"), actual, wanted, strict=True):
        if y is not None:
            # A window of one has no gradient for q and k, so errors are held against values of order 1 at least.
            size = max(np.linalg.norm(y), 0 if y.any() else np.sqrt(y.size))
            assert x.dtype == jnp.dtype(dtype)
            assert np.linalg.norm(oracle.f64(x) - y) < 3 * oracle.rounding(dtype) * size, name
