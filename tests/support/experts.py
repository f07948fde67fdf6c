"""The oracle of grouped products and of a mixture of experts: a loop over the groups, in NumPy and float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import pallas_te as te
from pallas_te.layers import linen
from tests.support import oracle
from tests.support.oracle import f64

WIDE = te.Recipe(None, None, None)


def _dense(recipe, x, w):
    """Rows of zeros fill a group's last run of 16, which is then rotated like the others."""

    def padded(rows):
        return np.pad(rows, [(0, -len(rows) % 16), (0, 0)])

    def pullback(dy):
        dx, dw = whole_pullback(padded(dy))
        return dx[: len(x)], dw

    y, whole_pullback = oracle.dense(recipe, padded(x), w)
    return y[: len(x)], pullback


def ragged_dot(recipe, x, w, sizes, dy):
    """Returns y, dx and dw: each group is a dense layer of its own."""
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    x, w, dy = f64(x), f64(w), f64(dy)
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        if size:
            rows = slice(end - size, end)
            y[rows], pullback = _dense(recipe, x[rows], w[group])
            dx[rows], dw[group] = pullback(dy[rows])
    return y, dx, dw


def _softmax(x):
    return np.exp(x - x.max(-1, keepdims=True).real) / np.exp(x - x.max(-1, keepdims=True).real).sum(-1, keepdims=True)


def _scores(config, logits):
    return _softmax(logits) if config.scores == "softmax" else 1 / (1 + np.exp(-logits))


def choose(config, logits, bias=None):
    """A mask `(tokens, experts)` of each token's choices."""
    ranks = _scores(config, logits) + (0 if bias is None else f64(bias))
    chosen = np.zeros(ranks.shape, bool)
    for token, own in enumerate(ranks):
        groups = np.split(np.arange(config.num_experts), config.num_groups)
        groups.sort(key=lambda members: -np.sort(own[members])[-2 if config.selection_bias else -1 :].sum())
        open_experts = np.concatenate(groups[: config.top_groups])
        chosen[token, sorted(open_experts, key=lambda expert: -own[expert])[: config.top_k]] = True
    return chosen


def gates(config, logits, chosen):
    scores = _scores(config, logits) * chosen
    return config.gate_scale * (scores / scores.sum(-1, keepdims=True) if config.normalize else scores)


def balance_loss(config, logits, chosen):
    scores = _scores(config, logits)
    return config.num_experts * (chosen.sum(0) / chosen.sum()) @ (scores / scores.sum(-1, keepdims=True)).mean(0)


def moe(recipe, config, parameters, x, dy, activation="swiglu", dtype=np.float32, bias=None):
    """Returns y, dx and the parameters' gradients. wgrad sees a dispatched tensor as the other GEMM's codes have it."""
    recipe = recipe or WIDE
    x, dy, router = f64(x), f64(dy), f64(parameters["router"])
    wi, wo = f64(parameters["expert_wi_kernel"]), f64(parameters["expert_wo_kernel"])
    chosen = choose(config, x @ router, bias)
    gate = gates(config, x @ router, chosen)
    y, dx, dwi, dwo, dgate = map(np.zeros_like, (x, x, wi, wo, gate))

    def stored(array):
        return f64(array.astype(np.float32).astype(dtype))

    travels_wide = recipe.forward is not None and recipe.forward.lhs.format == te.E2M1

    def as_sent(rows, how):
        return rows if travels_wide else oracle.rounded(rows, how and how.lhs)

    for expert in np.flatnonzero(chosen.any(0)):
        tokens = chosen[:, expert]
        up, own_gate = wi[expert].reshape(len(router), -1), gate[tokens, expert, None]
        z, up_pullback = _dense(recipe, x[tokens], up)
        hidden, activation_pullback = oracle.activation(activation, stored(z).reshape(-1, *wi.shape[2:]))
        result, down_pullback = _dense(recipe, hidden, wo[expert])
        y[tokens] += own_gate * stored(result)
        dgate[tokens, expert] = (stored(result) * dy[tokens]).sum(-1)
        dresult = stored(own_gate * dy[tokens]) if travels_wide else own_gate * dy[tokens]
        (dhidden, _), (_, dwo[expert]) = down_pullback(dresult), down_pullback(as_sent(dresult, recipe.dlhs))
        dz = activation_pullback(stored(dhidden)).reshape(z.shape)
        dx[tokens] += stored(up_pullback(dz)[0])
        _, sent_pullback = _dense(recipe, as_sent(x[tokens], recipe.forward), up)
        dwi[expert] = sent_pullback(dz)[1].reshape(wi.shape[1:])
    steps = 1e-30j * np.eye(config.num_experts)  # The complex step gives each logit's slope to full precision.
    dlogits = np.stack([(gates(config, x @ router + step, chosen).imag * dgate).sum(-1) for step in steps], 1) * 1e30
    return y, dx + dlogits @ router.T, {"router": x.T @ dlogits, "expert_wi_kernel": dwi, "expert_wo_kernel": dwo}


def problem(config, tokens, hidden, width, *, parts=2, dtype=jnp.float32):
    """Parameters, x and dy. Experts differ in size, so that a scale that was shared between them would show."""
    sizes = 4.0 ** (np.arange(config.num_experts) % 3 - 1)
    wi = oracle.normal(1, config.num_experts, hidden, parts, width, dtype=np.float32, deviation=hidden**-0.5)
    wo = oracle.normal(2, config.num_experts, width, hidden, dtype=np.float32, deviation=width**-0.5)
    parameters = {
        "router": oracle.normal(0, hidden, config.num_experts, dtype=np.float32, deviation=hidden**-0.5),
        "expert_wi_kernel": wi * np.float32(sizes**0.5)[:, None, None, None],
        "expert_wo_kernel": wo / np.float32(sizes)[:, None, None],
    }
    return parameters, oracle.normal(3, *tokens, hidden, dtype=dtype), oracle.normal(4, *tokens, hidden, dtype=dtype)


def layer_for(config, parameters, recipe, **options):
    return linen.MoE(parameters["expert_wo_kernel"].shape[1], config, recipe=recipe, **options)


def step(layer, parameters, x, dy, collections=None, **arguments):
    """Returns y, dx, the parameters' gradients and the routing."""

    def forward(parameters, x):
        return layer.apply({"params": parameters, **(collections or {})}, x, return_routing=True, **arguments)

    y, pullback, routing = jax.vjp(forward, parameters, x, has_aux=True)
    dparameters, dx = pullback(dy)
    return y, dx, dparameters, routing


def errors(actual, expected):
    """The relative error of each array, by its path."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    return {jax.tree_util.keystr(path): oracle.error(got, want) for (path, got), want in pairs}


def assert_close(actual, expected, tolerance):
    found = errors(actual, expected)
    assert max(found.values()) <= tolerance, found


def with_quantizers(recipe, **changes):
    """`recipe` with these fields of every quantizer changed."""

    def changed(how):
        return dataclasses.replace(how, **{side: dataclasses.replace(getattr(how, side), **changes) for side in sides})

    sides = "lhs", "rhs"
    return te.Recipe(*(changed(how) for how in (recipe.forward, recipe.dlhs, recipe.drhs)))
