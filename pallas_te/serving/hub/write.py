"""`write_safetensors`."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pallas_te.numerics.formats import E2M1, E4M3, E5M2, check_count
from pallas_te.numerics.frozen import MATRIX, FrozenWeight
from pallas_te.numerics.scheme import BLOCK_SIZE, NV_BLOCK
from pallas_te.ops.weights import frozen as frozen_weights
from pallas_te.ops.weights.weight import is_frozen
from pallas_te.serving.hub import files, four_bits, schemes
from pallas_te.serving.hub.schemes import INPUT_GLOBAL_SCALE, INPUT_SCALE, Convention

# The modules of one parent that a server such as vLLM joins into one matrix as it loads them.
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa")
_WEIGHT, _HEAD = ".weight", "lm_head"


def write_safetensors(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    *,
    quant_method: str | None = None,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes a checkpoint in Hugging Face's layout. The folder appears whole, or not at all.

    The parts that a server fuses, such as q, k and v, must share any scale for the whole tensor. They get the largest.
    A part that had a smaller one has its codes rounded again or, in NVFP4, its block scales.

    Args:
      folder: A new or empty one.
      tensors: As `read_safetensors` returns them. The frozen weights must be E4M3 or NVFP4 matrices, all alike.
        Per-tensor weights may each have an `input_scale` beside them, and otherwise inputs are scaled dynamically.
        NVFP4 weights may have that or an `input_global_scale`, and otherwise a server leaves their inputs wide.
      config: The model's `config.json`. Its `quantization_config` is replaced by one that describes `tensors`,
        but for any `kv_cache_scheme`.
      quant_method: For FP8 blocks, `"fp8"`, which is DeepSeek's and the default, or `"compressed-tensors"`.
      shard_bytes: The size at which a new file is begun. One shard is in host memory at a time.
    """
    folder = Path(folder).expanduser().resolve()
    check_count("shard_bytes", shard_bytes, 1)
    if not isinstance(tensors, Mapping) or not tensors or not all(isinstance(name, str) for name in tensors):
        raise TypeError("tensors must map each tensor's name to an array or a FrozenWeight.")
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be the content of config.json, as a dict, got {type(config).__name__}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder. Write to a new one.")
    weights = {name: _checked(name, x) for name, x in tensors.items() if is_frozen(x)}
    config = dict(config)
    earlier = config.pop("quantization_config", None) or {}
    convention = _convention(weights, quant_method) if weights else None
    if convention is not None:
        if convention.schemes == (NV_BLOCK,):
            tensors = _with_input_global_scales(tensors)
        config["quantization_config"] = _quantization_config(convention, tensors, weights)
        if cache_scheme := earlier.get("kv_cache_scheme"):  # It describes tensors such as `k_scale`, which are kept.
            config["quantization_config"]["kv_cache_scheme"] = cache_scheme
    text = json.dumps(config, indent=2) + "\n"

    folder.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    try:
        (draft := workspace / "draft").mkdir()  # The workspace itself is private to this user.
        files.write(draft, _groups(convention, tensors, weights), shard_bytes)
        (draft / files.CONFIG).write_text(text)
        for file in draft.iterdir():
            shutil.copymode(draft / files.CONFIG, file)  # The library's files are private too.
        draft.rename(folder)
    finally:
        shutil.rmtree(workspace)


def _with_input_global_scales(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With compressed-tensors' scale of an NVFP4 layer's inputs in place of ModelOpt's."""
    renamed = {}
    for name, x in tensors.items():
        if name.endswith(INPUT_SCALE):
            name, x = name.removesuffix(INPUT_SCALE) + INPUT_GLOBAL_SCALE, 1 / np.asarray(x, np.float32).reshape(1)
        if name in renamed:
            raise ValueError(f"{name} is the inverse of the input_scale beside it. Give only one of them.")
        renamed[name] = x
    return renamed


def _checked(name: str, weight: FrozenWeight) -> FrozenWeight:
    if not (weight.format == E4M3 or weight.scheme.is_two_level) or weight.layout != MATRIX or weight.ndim != 2:
        raise ValueError(
            f"{name} must be a matrix (inputs, outputs) that is frozen in E4M3 or NVFP4 for x @ weight, got "
            f"{weight.format} of shape {weight.shape}. Dequantize it, cut it into such matrices, and freeze those."
        )
    if not name.endswith(_WEIGHT):
        raise ValueError(f"The name of a frozen weight must end in {_WEIGHT!r}, got {name!r}.")
    frozen_weights.checked(name, weight)
    if not np.isfinite(np.asarray(weight.tensor_scale_inv if weight.scheme.is_two_level else weight.scale_inv)).all():
        raise ValueError(f"{name} was frozen from values that are not finite.")
    if weight.scheme.is_two_level and weight.shape[0] % NV_BLOCK.block_length:
        raise ValueError(f"{name} has {weight.shape[0]} inputs, and NVFP4 is stored only in whole blocks of 16.")
    return weight


def _convention(weights: Mapping[str, FrozenWeight], method: str | None) -> Convention:
    (first_name, first), *others = weights.items()
    for name, weight in others:
        if schemes.as_stored(weight.scheme) != schemes.as_stored(first.scheme):
            raise ValueError(
                f"A checkpoint has one kind of scales, but those of {first_name} are {first.scheme.description} and "
                f"those of {name} {weight.scheme.description}."
            )
    convention = schemes.convention_for(first_name, first.scheme, method)
    ragged = [name for name, weight in weights.items() if any(size % BLOCK_SIZE for size in weight.shape)]
    if ragged and convention.method == schemes.FP8:
        warnings.warn(
            f"{ragged[0]} of shape {weights[ragged[0]].shape} ends in partial blocks. Where transformers dequantizes "
            "this format, as on a CPU, it refuses or misreads those. It reads quant_method='compressed-tensors'.",
            stacklevel=3,
        )
    return convention


def _quantization_config(convention: Convention, tensors: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    modules = [name.removesuffix(_WEIGHT) for name in weights]
    suffixes: Sequence[str] = (convention.scale_suffix,)
    input_scale = INPUT_SCALE
    if convention.schemes == (NV_BLOCK,):
        suffixes, input_scale = four_bits.SUFFIXES[convention.method], INPUT_GLOBAL_SCALE
    if taken := [name + suffix for name in weights for suffix in suffixes if name + suffix in tensors]:
        raise ValueError(f"{taken[0]} is the name of a frozen weight's own scales or codes. Leave it out of tensors.")
    lacking = [module + input_scale for module in modules if module + input_scale not in tensors]
    if lacking and len(lacking) < len(modules):
        raise ValueError(f"{lacking[0]} is missing. Give every frozen weight an {input_scale[1:]}, or none.")
    if not lacking and convention.method == schemes.FP8:
        raise ValueError(f"{modules[0]}{INPUT_SCALE} has no place in a format whose inputs are scaled dynamically.")
    matrices = [
        name for name, x in tensors.items() if name not in weights and name.endswith(_WEIGHT) and np.ndim(x) > 1
    ]
    wide = [name.removesuffix(_WEIGHT) for name in matrices]
    if _HEAD + _WEIGHT not in tensors:  # A tied head is a module with no tensor.
        wide.append(_HEAD)
    return schemes.describe(convention, list(weights.values()), wide, has_input_scales=not lacking)


def _fused_with(module: str, suffix: str, tensors: Mapping[str, Any]) -> list[Any]:
    """The tensors with this suffix of the modules that are fused with `module`, and its own."""
    parent, dot, own = module.rpartition(".")
    names = (f"{parent}{dot}{part}{suffix}" for part in next((parts for parts in _FUSED if own in parts), (own,)))
    return [tensors[name] for name in names if name in tensors]


def _groups(
    convention: Convention | None, tensors: Mapping[str, Any], weights: Mapping[str, FrozenWeight]
) -> Iterator[dict[str, np.ndarray]]:
    for name, tensor in tensors.items():
        if name in weights and tensor.scheme.is_two_level:
            yield four_bits.as_stored(name, tensor, _fused_with(name.removesuffix(_WEIGHT), _WEIGHT, weights))
        elif name in weights:
            assert convention is not None
            codes, scales = np.asarray(tensor.codes), np.asarray(tensor.scale_inv)
            if tensor.scheme.is_global:
                parts = _fused_with(name.removesuffix(_WEIGHT), _WEIGHT, weights)
                codes, scales = _at_scale(codes, scales, np.max([part.scale_inv for part in parts]))
            shape = schemes.scale_shape(tensor.scheme, *codes.shape)
            yield {name: codes, name + convention.scale_suffix: scales.reshape(shape)}
        elif name.endswith(INPUT_SCALE):
            yield {name: np.max(_fused_with(name.removesuffix(INPUT_SCALE), INPUT_SCALE, tensors), axis=0)}
        elif name.endswith(INPUT_GLOBAL_SCALE):
            parts = _fused_with(name.removesuffix(INPUT_GLOBAL_SCALE), INPUT_GLOBAL_SCALE, tensors)
            yield {name: np.min(parts, axis=0)}
        elif (array := np.asarray(tensor)).dtype in (object, E4M3.dtype, E5M2.dtype, E2M1.dtype):
            raise TypeError(
                f"{name} must be a wide array or a FrozenWeight, got {type(tensor).__name__} of {array.dtype}."
            )
        else:
            yield {name: array}


def _at_scale(codes: np.ndarray, scale: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shared scale is no smaller, so nothing saturates."""
    if scale == shared:
        return codes, scale
    return (codes.astype(np.float32) * (scale / shared)).astype(codes.dtype), np.asarray(shared)
