"""Between an FP8 checkpoint's separate projections and the frozen, fused and stacked kernels of a `Llama`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_te as te
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import PROJECTIONS, Weights, layer_tensor
from examples.support.common import UsageError

# What `--format` freezes the projections with.
FORMATS = {"fp8-block": te.BlockScaling(), "fp8-channel": te.RowwiseScaling(), "fp8-tensor": te.CurrentScaling()}
BLOCK = 128


def _projections(config: Config) -> list[str]:
    return [layer_tensor(index, part) for index in range(config.layers) for part in PROJECTIONS]


def is_quantized(weights: Weights) -> bool:
    """Whether the checkpoint has any FP8 weight."""
    return any(isinstance(weight, te.FrozenWeight) for weight in weights.values())


def recipe_for(config: Config, weights: Weights) -> te.Recipe:
    """One under which the fused kernels hold the checkpoint's values exactly."""
    kinds = {name: getattr(weights.get(name), "granularity", None) for name in _projections(config)}
    has_blocks = isinstance(next(iter(kinds.values())), tuple)
    for name, kind in kinds.items():
        if kind is None or isinstance(kind, tuple) != has_blocks:
            raise UsageError(f"--lora needs an FP8 model whose projections are all quantized alike, and {name} is not")
    if not has_blocks:
        return te.RowwiseScaling()  # Rows can hold q's, k's and v's different tensor scales.
    if config.head_dim % BLOCK == 0 and config.mlp_width % BLOCK == 0:
        return te.BlockScaling()
    # Fusing cuts through the squares, so each output keeps the scales that its square had.
    blocks = te.Quantizer(te.E4M3, (1, BLOCK))
    return te.Recipe(*[te.Matmul(blocks, blocks)] * 3)


def frozen_kernels(config: Config, weights: Weights, recipe: te.Recipe) -> dict[str, Any]:
    """The kernels of `Llama.layers`, by their path, for the recipe from `recipe_for`."""
    assert recipe.forward and recipe.forward.rhs
    granularity = recipe.forward.rhs.granularity

    def stacked(parts: list[str], inputs: tuple[int, ...], outputs: tuple[int, ...], groups: int = 1) -> Any:
        layers = [[weights[layer_tensor(index, part)] for part in parts] for index in range(config.layers)]
        kernels = [te.join_frozen(layer, inputs, outputs, groups=groups, granularity=granularity) for layer in layers]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *kernels)

    width, by_kv_head = (config.width,), (config.kv_heads, config.heads // config.kv_heads + 2, config.head_dim)
    return {
        "self_attention/qkv/kernel": stacked(
            [f"self_attn.{x}_proj" for x in "qkv"], width, by_kv_head, config.kv_heads
        ),
        "self_attention/out/kernel": stacked(["self_attn.o_proj"], (config.heads, config.head_dim), width),
        "mlp/wi_kernel": stacked(["mlp.gate_proj", "mlp.up_proj"], width, (2, config.mlp_width)),
        "mlp/wo_kernel": stacked(["mlp.down_proj"], (config.mlp_width,), width),
    }


def quantized(config: Config, weights: Weights, format: str) -> Weights:
    """Wide tensors with their projections frozen, and the others in bf16."""

    def product(weight: Any, x: jax.Array) -> jax.Array:
        return te.dense(x, weight, recipe=FORMATS[format])

    tensors: dict[str, Any] = {}
    projections = set(_projections(config))
    for name, weight in weights.items():
        if name in projections:
            frozen = te.freeze(product, weight.T, jax.ShapeDtypeStruct(weight.shape[1:], weight.dtype))
            tensors[name] = dataclasses.replace(jax.device_get(frozen), dtype=jnp.dtype(jnp.bfloat16))
        else:
            tensors[name] = weight.astype(jnp.bfloat16)
    return tensors


def quant_method(config: Config, format: str) -> str | None:
    """`transformers` reads DeepSeek's format on a CPU only if every block is whole."""
    sizes = config.width, config.mlp_width, config.heads * config.head_dim, config.kv_heads * config.head_dim
    return "compressed-tensors" if format == "fp8-block" and any(size % BLOCK for size in sizes) else None
