"""Top-k routing, in float32 and plain JAX."""

import dataclasses
import math
from numbers import Real
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.formats import check_count, check_flag
from pallas_te.sharding import collectives
from pallas_te.sharding.axes import Axes


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """The experts of an `MoE` layer, and how each token chooses among them.

    Attributes:
      num_experts: How many there are to choose from, on all devices together.
      top_k: How many each token goes to.
      scores: `"softmax"` of the router's logits over all experts, or the `"sigmoid"` of each.
      normalize: Whether a token's chosen scores are divided by their sum, to give its gates.
      gate_scale: What the gates are then multiplied by: DeepSeek's `routed_scaling_factor`.
      selection_bias: Whether the layer has a bias for each expert, which counts in the choice but not in the gates.
      num_groups: For grouped top-k, how many equal groups of consecutive experts there are.
      top_groups: How many of those a token may choose from. A group ranks by its best score, as in DeepSeek-V2, or with
        a selection bias by the sum of its best two, as in DeepSeek-V3.
      shared_experts: How many more experts every token goes to, with a gate of 1.
      capacity_factor: With expert parallelism, the rows that a device has room for, over those that it gets when the
        load is even. If any device gets more, the result is NaN. By default there is room for the worst case.
    """

    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    gate_scale: float = 1.0
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    shared_experts: int = 0
    capacity_factor: float | None = None

    def __post_init__(self) -> None:
        check_count("num_experts", self.num_experts, 1)
        check_count("top_k", self.top_k, 1, self.num_experts)
        check_count("num_groups", self.num_groups, 1, self.num_experts)
        check_count("top_groups", self.top_groups, 1, self.num_groups)
        check_count("shared_experts", self.shared_experts, 0)
        check_flag("normalize", self.normalize)
        check_flag("selection_bias", self.selection_bias)
        if self.scores not in ("softmax", "sigmoid"):
            raise ValueError(f"scores must be 'softmax' or 'sigmoid', got {self.scores!r}.")
        if self.num_experts % self.num_groups:
            raise ValueError(f"num_groups must divide the {self.num_experts} experts, got {self.num_groups}.")
        if self.top_k > (choices := self.top_groups * self.num_experts // self.num_groups):
            raise ValueError(f"top_groups={self.top_groups} leaves {choices} experts, too few for top_k={self.top_k}.")
        if not (isinstance(self.gate_scale, Real) and 0 < self.gate_scale < math.inf):
            raise ValueError(f"gate_scale must be a positive number, got {self.gate_scale!r}.")
        if (factor := self.capacity_factor) is not None and not (isinstance(factor, Real) and 1 <= factor < math.inf):
            raise ValueError(f"capacity_factor must be a number of at least 1, or None, got {factor!r}.")


class Routing(NamedTuple):
    """How one call spread its tokens, on all devices together and without padding.

    Attributes:
      balance_loss: Switch Transformer's: the sum over experts of their share of the choices times their mean normalized
        score, times their number. It is 1 for an even load. Add about 0.01 times it to the loss.
      counts: Int32, the tokens that each expert got.
    """

    balance_loss: jax.Array
    counts: jax.Array


class Choices(NamedTuple):
    """Each token's experts and their float32 gates, `(tokens, top_k)`. Padding has the expert past the last."""

    experts: jax.Array
    gates: jax.Array


def route(
    config: MoEConfig, x: jax.Array, router: jax.Array, bias: jax.Array | None, is_real: jax.Array, token_axes: Axes
) -> tuple[Choices, Routing]:
    """For this device's tokens `(tokens, hidden)`. The manual `token_axes` have the others."""
    is_real = is_real[:, None]
    features = jnp.where(is_real, x, 0).astype(jnp.float32)
    logits = jnp.dot(features, router.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    # Normalizing logarithms, by a softmax, stays finite where the scores themselves underflow.
    log_scores = jax.nn.log_softmax(logits) if config.scores == "softmax" else jax.nn.log_sigmoid(logits)
    ranks = lax.stop_gradient(logits if bias is None else jnp.exp(log_scores) + bias.astype(jnp.float32)[None])
    _, experts = lax.top_k(_within_best_groups(config, ranks), config.top_k)

    # A mask, and not a gather, whose gradient would be a scatter.
    is_chosen = experts[..., None] == jnp.arange(config.num_experts, dtype=jnp.int32)[None, None]
    chosen = jnp.where(is_chosen, log_scores[:, None], 0).sum(-1)
    gates = config.gate_scale * (jax.nn.softmax(chosen) if config.normalize else jnp.exp(chosen))

    counts = (is_chosen & is_real[..., None]).sum((0, 1), dtype=jnp.int32)
    score_sums = jnp.where(is_real, jax.nn.softmax(log_scores), 0).sum(0)
    counts, score_sums = collectives.total((counts, score_sums), token_axes)
    choices = jnp.maximum(counts.sum(), 1).astype(jnp.float32)
    shares, mean_scores = counts.astype(jnp.float32) / choices, score_sums * config.top_k / choices
    routing = Routing(config.num_experts * (shares * mean_scores).sum(), counts)
    return Choices(jnp.where(is_real, experts, config.num_experts), gates), routing


def _within_best_groups(config: MoEConfig, ranks: jax.Array) -> jax.Array:
    """Ranks the experts of every other group last."""
    if config.top_groups == config.num_groups:
        return ranks
    size = config.num_experts // config.num_groups
    by_group = ranks.reshape(len(ranks), config.num_groups, size)
    best, _ = lax.top_k(by_group, min(2 if config.selection_bias else 1, size))
    _, groups = lax.top_k(best.sum(-1), config.top_groups)
    is_open = (groups[..., None] == jnp.arange(config.num_groups, dtype=jnp.int32)[None, None]).any(1)
    return jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(ranks.shape)
