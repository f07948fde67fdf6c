"""A Linen decoder in MaxText's style: its own dense layer, `nn.scan` along axis 1, remat and logical axis rules."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import lax

RULES = (
    ("batch", "fsdp"),
    ("embed", "fsdp"),
    ("mlp", "tensor"),
    ("heads", "tensor"),
    ("vocab", "tensor"),
    *((name, None) for name in ("length", "activation_embed", "kv", "layers", "norm")),
)


class Config(NamedTuple):
    layers: int = 2
    embed: int = 32
    heads: int = 2
    mlp: int = 64
    vocab: int = 32
    scan: bool = True
    policy: object = None


class DenseGeneral(nn.Module):
    features: tuple[int, ...]
    kernel_axes: tuple[str, ...]

    @nn.compact
    def __call__(self, x):
        count = len(self.kernel_axes) - len(self.features)
        init = nn.initializers.variance_scaling(
            1, "fan_in", "normal", range(count), range(count, len(self.kernel_axes))
        )
        kernel = self.param(
            "kernel", nn.with_logical_partitioning(init, self.kernel_axes), x.shape[-count:] + self.features
        )
        numbers = (range(x.ndim - count, x.ndim), range(count)), ((), ())
        return lax.dot_general(x, jnp.asarray(kernel, x.dtype), numbers, precision=lax.Precision("default"))


def norm(name):
    return nn.RMSNorm(
        dtype=jnp.bfloat16, scale_init=nn.with_logical_partitioning(nn.initializers.ones, ("norm",)), name=name
    )


def stream(x):
    return nn.with_logical_constraint(x, ("batch", "length", "activation_embed"))


class Layer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, _=None):
        config = self.config
        project = functools.partial(
            DenseGeneral, (config.heads, config.embed // config.heads), ("embed", "heads", "kv")
        )
        normalized = stream(norm("attention_norm")(stream(x)))
        q, k, v = (
            nn.with_logical_constraint(project(name=name)(normalized), ("batch", "length", "heads", "kv"))
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")
        x = stream(x + DenseGeneral((config.embed,), ("heads", "kv", "embed"), name="out")(attended))
        normalized = stream(norm("mlp_norm")(x))
        gate, up = (DenseGeneral((config.mlp,), ("embed", "mlp"), name=name)(normalized) for name in ("wi_0", "wi_1"))
        hidden = nn.with_logical_constraint(nn.silu(gate) * up, ("batch", "length", "mlp"))
        return stream(x + DenseGeneral((config.embed,), ("mlp", "embed"), name="wo")(hidden)), None


class Decoder(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens):
        config = self.config
        init = nn.with_logical_partitioning(nn.initializers.normal(1.0), ("vocab", "embed"))
        x = nn.Embed(config.vocab, config.embed, jnp.bfloat16, embedding_init=init, name="embedder")(tokens)
        layer = nn.remat(Layer, prevent_cse=not config.scan, policy=config.policy)
        if config.scan:
            options = {"variable_axes": {"params": 1}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
            stack = nn.scan(layer, split_rngs={"params": True}, length=config.layers, **options)
            x, _ = stack(config, name="layers")(x, None)
        else:
            for index in range(config.layers):
                x, _ = layer(config, name=f"layers_{index}")(x)
        logits = DenseGeneral((config.vocab,), ("embed", "vocab"), name="logits")(stream(norm("final_norm")(x)))
        return nn.with_logical_constraint(logits, ("batch", "length", "vocab")).astype(jnp.float32)


def loss_of(config):
    """`(variables, tokens) -> loss`, for predicting each next token."""

    def loss(variables, tokens):
        with nn.logical_axis_rules(RULES):
            logits = Decoder(config).apply(variables, tokens)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(jnp.roll(tokens, -1, 1), config.vocab)).mean()

    return loss


def abstract_variables(config, mesh=None):
    """Without Flax's annotations, and on a mesh with the shardings that they stand for."""
    boxed = jax.eval_shape(Decoder(config).init, jax.random.key(0), jnp.zeros((1, 8), int))
    if mesh is None:
        return boxed
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, RULES)
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), nn.unbox(boxed), shardings)
