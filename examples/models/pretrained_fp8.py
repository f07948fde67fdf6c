"""Between an FP8 or NVFP4 checkpoint's separate projections and the frozen, fused and stacked kernels of a `Llama`."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_te as te
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import PROJECTIONS, Weights, layer_tensor
from examples.support.common import UsageError

# What `--format` freezes the projections with.
FORMATS = {
    "fp8-block": te.BlockScaling(),
    "fp8-channel": te.RowwiseScaling(),
    "fp8-tensor": te.CurrentScaling(),
    "nvfp4": te.NVFP4(square_weights=False, four_over_six=True),
}
_QKV, _GATE_AND_UP = [f"self_attn.{x}_proj" for x in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]
BLOCK = 128


def _projections(config: Config) -> list[str]:
    return [layer_tensor(index, part) for index in range(config.layers) for part in PROJECTIONS]


def is_quantized(weights: Weights) -> bool:
    """Whether the checkpoint has any weight in FP8 or NVFP4."""
    return any(isinstance(weight, te.FrozenWeight) for weight in weights.values())


def _block_length(weight: Any) -> int | None:
    """0 for a tensor's or a row's scales, and `None` for a weight that is wide."""
    if not isinstance(weight, te.FrozenWeight):
        return None
    return weight.granularity[1] if isinstance(weight.granularity, tuple) else 0


def recipe_for(config: Config, weights: Weights) -> te.Recipe:
    """One under which the fused kernels hold the checkpoint's values exactly."""
    kinds = {name: _block_length(weights.get(name)) for name in _projections(config)}
    block_length = next(iter(kinds.values()))
    for name, kind in kinds.items():
        if kind is None or kind != block_length:
            raise UsageError(f"--lora needs a model whose projections are all quantized alike, and {name} is not")
    if not block_length:
        return te.RowwiseScaling()  # Rows can hold q's, k's and v's different tensor scales.
    if block_length != BLOCK:
        return te.NVFP4(square_weights=False)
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
        try:
            kernels = [te.join_frozen(each, inputs, outputs, groups=groups, granularity=granularity) for each in layers]
        except ValueError as error:
            raise UsageError(f"cannot fuse {', '.join(parts)}: {error}") from error
        return jax.tree.map(lambda *arrays: np.stack(arrays), *kernels)

    width, by_kv_head = (config.width,), (config.kv_heads, config.heads // config.kv_heads + 2, config.head_dim)
    return {
        "self_attention/qkv/kernel": stacked(_QKV, width, by_kv_head, config.kv_heads),
        "self_attention/out/kernel": stacked(["self_attn.o_proj"], (config.heads, config.head_dim), width),
        "mlp/wi_kernel": stacked(_GATE_AND_UP, width, (2, config.mlp_width)),
        "mlp/wo_kernel": stacked(["mlp.down_proj"], (config.mlp_width,), width),
    }


def quantized(config: Config, weights: Weights, format: str) -> Weights:
    """Wide tensors with their projections frozen, and the others in bf16."""

    def product(weight: Any, x: jax.Array) -> jax.Array:
        return te.dense(x, weight, recipe=FORMATS[format])

    def frozen(weight: np.ndarray) -> Any:
        made = te.freeze(product, weight.T, jax.ShapeDtypeStruct(weight.shape[1:], weight.dtype))
        return dataclasses.replace(jax.device_get(made), dtype=jnp.dtype(jnp.bfloat16))

    tensors: dict[str, Any] = {}
    if format == "nvfp4":  # A server fuses these, so they are frozen as one, and share their tensor scale.
        for index, parts in itertools.product(range(config.layers), (_QKV, _GATE_AND_UP)):
            names = [layer_tensor(index, part) for part in parts]
            whole = frozen(np.concatenate([weights[name] for name in names]))
            ends = np.cumsum([len(weights[name]) for name in names])[:-1]
            pieces = zip(names, np.split(whole.codes, ends), np.split(whole.scale_inv, ends, axis=1), strict=True)
            tensors |= {name: dataclasses.replace(whole, codes=x, scale_inv=scales) for name, x, scales in pieces}
    tensors |= {name: frozen(weights[name]) for name in _projections(config) if name not in tensors}
    return {name: tensors[name] if name in tensors else x.astype(jnp.bfloat16) for name, x in weights.items()}


def quant_method(config: Config, format: str) -> str | None:
    """`transformers` reads DeepSeek's format on a CPU only if every block is whole."""
    sizes = config.width, config.mlp_width, config.heads * config.head_dim, config.kv_heads * config.head_dim
    return "compressed-tensors" if format == "fp8-block" and any(size % BLOCK for size in sizes) else None
