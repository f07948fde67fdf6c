"""A Llama layer and a whole training step, in pallas_te and in its peers. All have the same attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from pallas_te.harness import models
from pallas_te.harness.inputs import Random, Tokens
from pallas_te.layers import _attention, linen
from pallas_te.ops.loss.head import linear_cross_entropy

_OPTIMIZER = optax.adamw(1e-5)  # Slow enough that a few hundred steps on one batch keep the values typical.
_ROTARY_BASE = 500_000.0


class Model(NamedTuple):
    """The sizes of a Llama. The defaults are Llama 3's."""

    name: str
    hidden: int
    intermediate: int
    qkv: int
    head_dim: int = 128
    vocabulary: int = 128_256

    @property
    def attention(self) -> linen.AttentionConfig:
        heads, kv_heads = self.hidden // self.head_dim, (self.qkv - self.hidden) // (2 * self.head_dim)
        return linen.AttentionConfig(heads, num_kv_heads=kv_heads, causal=True, rotary_base=_ROTARY_BASE)

    def layer_flops(self, tokens: int) -> int:
        """Forward and backward: three products for each weight, and six over the causal half of the scores."""
        weights = self.hidden * (self.qkv + self.hidden + 3 * self.intermediate)
        return 3 * 2 * tokens * weights + 6 * tokens**2 * self.hidden


class Layer(nn.Module):
    """A pre-norm layer in bf16, by one of `models.IMPLEMENTATIONS`. Ours has no option set but its recipe."""

    implementation: str
    model: Model
    param_dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, hidden, intermediate, qkv, head_dim, _ = self.model
        attention = self.model.attention
        types: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": self.param_dtype}
        if recipe := models.OUR_RECIPES.get(self.implementation):
            ours = linen.TransformerLayer(
                attention, intermediate, "swiglu", "rms", use_bias=False, recipe=recipe, **types
            )
            return ours(x)
        dense = functools.partial(nn.Dense, use_bias=False, **types, **models.PEER_OPTIONS[self.implementation])
        projected = jnp.split(dense(features=qkv)(nn.RMSNorm(**types)(x)), [hidden, (hidden + qkv) // 2], axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], -1, head_dim) for part in projected)
        x += dense(features=hidden)(_attention.attend(attention, q, k, v, _attention.Extras(), None).reshape(x.shape))
        return x + models.Block(self.implementation, intermediate, self.param_dtype)(x)


class LanguageModel(nn.Module):
    """From tokens to the mean loss, with float32 master weights. Every implementation has the same fused bf16 head."""

    implementation: str
    model: Model
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.model.vocabulary, self.model.hidden)(tokens[:, :-1]).astype(jnp.bfloat16)
        for _ in range(self.depth):
            x = Layer(self.implementation, self.model, jnp.float32)(x)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.model.hidden, self.model.vocabulary))
        return linear_cross_entropy(nn.RMSNorm(dtype=x.dtype)(x), kernel, tokens[:, 1:])


def training_step(model: LanguageModel) -> Callable[..., Any]:
    """`((variables, optimizer's state), tokens) -> (the same after a step of AdamW, loss)`."""

    def step(state: tuple[Any, Any], tokens: jax.Array) -> Any:
        variables, moments = state
        loss, gradients = jax.value_and_grad(functools.partial(models.apply, model))(variables, tokens)
        updates, moments = _OPTIMIZER.update(gradients["params"], moments, variables["params"])
        # Flax's FP8 ops return their new scales and histories as gradients.
        return (gradients | {"params": optax.apply_updates(variables["params"], updates)}, moments), loss

    return step


def step_inputs(model: LanguageModel, tokens: int) -> tuple[Any, Tokens]:
    """The arguments of `training_step`, for one sequence."""
    batch = Tokens((1, tokens + 1), jnp.int32, deviation=model.model.vocabulary)
    variables = models.random_variables(model, batch)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables["params"])
    moments = jax.tree.map(lambda x: Random(x.shape, x.dtype, deviation=0.0), jax.eval_shape(_OPTIMIZER.init, shapes))
    return (variables, moments), batch
