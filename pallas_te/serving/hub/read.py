"""`read_safetensors`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_te.numerics import frozen
from pallas_te.numerics.formats import E4M3, WIDE_DTYPES, check_wide
from pallas_te.numerics.frozen import MATRIX, FrozenWeight
from pallas_te.serving import placement, record
from pallas_te.serving.hub import files, four_bits, schemes
from pallas_te.serving.hub.files import Stored
from pallas_te.serving.hub.four_bits import PackedWeight

# What follows a weight's name in the tensors that say how to read it, in the schemes that are known and in others.
_COMPANIONS = "_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_packed", "_g_idx"
_MODELOPT_CONFIG = "hf_quant_config.json"


def read_safetensors(
    folder: str | os.PathLike[str],
    sharding: Callable[[str, tuple[int, ...]], Any] | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> dict[str, Any]:
    """Reads a checkpoint in Hugging Face's layout, a tensor at a time. Quantized weights keep their codes.

    It knows DeepSeek's and Qwen3's blocks, compressed-tensors' FP8 by tensor, channel or block, and the NVFP4 of
    compressed-tensors and ModelOpt.

    Args:
      folder: It has `config.json`, and `model.safetensors` or an index and its shards.
      sharding: Given a result's name and shape, returns its sharding or device, or `None` for the default device.
      dtype: What the frozen weights stand for. The default is the checkpoint's dtype, or else bfloat16.

    Returns:
      By name, a `FrozenWeight` of shape `(inputs, outputs)` for each such weight, with its scales. Every
      other tensor is an array as it is stored, so a wide weight is `(outputs, inputs)`.
    """
    folder = Path(folder).expanduser()
    config, stored = files.read_json(folder / files.CONFIG), files.contents(folder)
    settings = (config.get("text_config") or {}) | config  # A multimodal model has its language model's apart.
    named = settings.get("dtype") or settings.get("torch_dtype")
    default = next((known for known in WIDE_DTYPES if np.dtype(known).name == named), jnp.bfloat16)
    dtype = check_wide("dtype", default if dtype is None else dtype)
    config["quantization_config"] = config.get("quantization_config") or _modelopt_config(folder)
    weights: dict[str, Any] = _packed_weights(stored, config, dtype)
    packed = {name + suffix for name in weights for suffix in ("", *_COMPANIONS)}
    in_fp8 = (name for name, tensor in stored.items() if _are_codes(tensor) and name not in packed)
    weights |= {name: _weight(name, stored, config, dtype) for name in in_fp8}
    owners = {name + suffix: name for name in weights for suffix in ("", *_COMPANIONS)}
    for name in stored:
        if name not in owners and name.endswith(tuple(f".weight{suffix}" for suffix in _COMPANIONS)):
            raise ValueError(
                f"{name} belongs to a quantized weight, but the checkpoint has no such weight in FP8 or NVFP4."
            )

    tensors = {}
    for name in dict.fromkeys(owners.get(name, name) for name in stored):
        tensor = weights[name] if name in weights else stored[name].mapped()
        tensor = tensor.unpacked() if isinstance(tensor, PackedWeight) else tensor
        tensors[name] = _placed(tensor, None if sharding is None else sharding(name, tensor.shape))
    return tensors


def _modelopt_config(folder: Path) -> Any:
    """ModelOpt may describe its checkpoint only in a file of its own."""
    if not (folder / _MODELOPT_CONFIG).exists():
        return None
    settings = files.read_json(folder / _MODELOPT_CONFIG).get("quantization")
    return {"quant_method": schemes.MODELOPT} | (settings if isinstance(settings, dict) else {})


def _packed_weights(stored: Mapping[str, Stored], config: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Checks the NVFP4 weights. Their codes are not read yet."""
    if config["quantization_config"] is None:
        return {}
    codes = (name for name, x in stored.items() if _are_codes(x) or x.dtype.kind in "iu")
    convention, weights = _convention(next(codes, "this checkpoint"), config), {}
    for name in four_bits.names_in(stored, convention):
        _check_companions(name, stored, four_bits.SUFFIXES[convention.method])
        weights[name] = PackedWeight.of(name, stored, convention.method, dtype)
    return weights


def _check_companions(name: str, stored: Mapping[str, Stored], known: Sequence[str]) -> None:
    """Raises if a weight has a tensor besides those with the `known` suffixes."""
    for companion in (name + suffix for suffix in ("", *_COMPANIONS) if suffix not in known):
        is_idle = companion.endswith("_zero_point") and companion in stored and not stored[companion].mapped().any()
        if companion in stored and not is_idle:
            raise ValueError(f"{companion} would change the values of {name}, and this scheme has no such tensor.")


def _are_codes(tensor: Stored) -> bool:
    return tensor.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2)


def _convention(name: str, config: Mapping[str, Any]) -> schemes.Convention:
    try:
        return schemes.parse(config.get("quantization_config"))
    except ValueError as error:
        raise ValueError(f"Cannot read {name}, which is quantized in a scheme that is not known: {error}.") from None


def _weight(name: str, stored: Mapping[str, Stored], config: Mapping[str, Any], dtype: np.dtype) -> FrozenWeight:
    """Checks one FP8 weight. Its codes are not read yet."""
    convention, codes = _convention(name, config), stored[name]
    if codes.dtype != E4M3.dtype or len(codes.shape) != 2:
        raise ValueError(f"{name} must be a matrix of E4M3 codes, got {codes.dtype} of shape {codes.shape}.")
    if not (in_fp8 := [scheme for scheme in convention.schemes if not scheme.is_two_level]):
        suffixes = four_bits.SUFFIXES[convention.method]
        if name.endswith(suffixes.block_scales):
            missing = name.removesuffix(suffixes.block_scales) + suffixes.codes
            raise ValueError(f"{name} has NVFP4 scales, but {convention.method}'s uint8 codes, {missing}, are missing.")
        raise ValueError(f"{name} is in FP8, but the quantization_config describes only NVFP4.")
    scale_name = name + convention.scale_suffix
    if (scales := stored.get(scale_name)) is None:
        raise ValueError(f"{name} is in FP8, but its scales, {scale_name}, are missing.")
    _check_companions(name, stored, ("", convention.scale_suffix))
    shapes = {schemes.scale_shape(scheme, *codes.shape): scheme for scheme in in_fp8}
    if (scheme := shapes.get(scales.shape or (1,))) is None:
        raise ValueError(
            f"{scale_name} has shape {scales.shape}, but {name} of shape {codes.shape} needs "
            f"{' or '.join(map(str, shapes))}."
        )
    if scales.dtype not in (*WIDE_DTYPES, jnp.float8_e8m0fnu):
        raise ValueError(f"{scale_name} must hold floats of at most 32 bits, got {scales.dtype}.")
    scale_inv: Any = scales.mapped().astype(np.float32)  # That is exact.
    if not (np.isfinite(scale_inv) & (scale_inv >= 0)).all():
        raise ValueError(f"{scale_name} has a scale that is negative or not finite.")
    arrays: dict[str, Any] = {"codes": codes.mapped(), "scale_inv": scale_inv}
    weight = FrozenWeight(**arrays, format=E4M3, granularity=scheme.granularity, dtype=dtype, layout=MATRIX)
    return frozen.with_scales(weight, scale_inv.reshape(frozen.natural_shape(weight)))


def _placed(tensor: Any, where: Any) -> Any:
    """Copies out of the file, so that nothing depends on it afterwards. Each device reads only its own part."""

    def put(x: np.ndarray, where: Any) -> Any:
        if record.is_too_wide(x.dtype):
            return np.array(x)
        if isinstance(where, jax.sharding.Sharding):
            return jax.make_array_from_callback(x.shape, where, lambda index: np.array(x[index]))
        return jax.device_put(np.array(x), where)

    if isinstance(where, jax.P):
        where = jax.NamedSharding(jax.sharding.get_mesh(), where)
    if isinstance(tensor, np.ndarray):
        return put(tensor, where)
    return jax.tree.map(put, tensor, placement.placed(tensor, where), is_leaf=lambda x: x is None)
