"""The `quantization_config`s of FP8 and NVFP4 checkpoints, and how each names and shapes a weight's scales."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.scheme import BLOCK_SIZE, NV_BLOCK, ROW, SQUARE, TENSOR, ScaleScheme

FP8, COMPRESSED, MODELOPT = "fp8", "compressed-tensors", "modelopt"
INPUT_SCALE = ".input_scale"
INPUT_GLOBAL_SCALE = ".input_global_scale"  # compressed-tensors' for NVFP4: the inverse of ModelOpt's `input_scale`.
_STRATEGIES = {TENSOR: "tensor", ROW: "channel", SQUARE: "block"}
_NVFP4_FORMAT = "nvfp4-pack-quantized"
_BLOCK = [BLOCK_SIZE, BLOCK_SIZE]
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_NVFP4 = _FLOAT8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": NV_BLOCK.block_length}


class Convention(NamedTuple):
    """How a checkpoint stores quantized weights: its `quant_method`, and the scale schemes that it may use."""

    method: str
    schemes: tuple[ScaleScheme, ...]

    @property
    def scale_suffix(self) -> str:
        """After a weight's name, that of its scales. Under either name, the value is the code times the scale."""
        return "_scale_inv" if self.method == FP8 else "_scale"


def scale_shape(scheme: ScaleScheme, outputs: int, inputs: int) -> tuple[int, ...]:
    """That of the stored scales of a weight `(outputs, inputs)`."""
    if scheme.is_global:
        return (1,)
    return (outputs, 1) if scheme.is_per_row else (-(-outputs // BLOCK_SIZE), -(-inputs // BLOCK_SIZE))


def parse(config: Any) -> Convention:
    """Raises `ValueError`, with the reason alone, for a `quantization_config` that is not known."""
    if not isinstance(config, Mapping):
        raise ValueError("config.json has no quantization_config")
    _expect(config, "quant_method", FP8, COMPRESSED, MODELOPT)
    if config["quant_method"] == MODELOPT:
        _expect(config, "quant_algo", "NVFP4")
        _expect(config, "group_size", NV_BLOCK.block_length, None)
        return Convention(MODELOPT, (NV_BLOCK,))
    if config["quant_method"] == FP8:
        _expect(config, "fmt", "e4m3", None)
        _expect(config, "weight_block_size", _BLOCK)
        _expect(config, "scale_fmt", "float", "ue8m0", None)
        return Convention(FP8, (SQUARE,))
    _expect(config, "format", "float-quantized", "naive-quantized", _NVFP4_FORMAT, "mixed-precision")
    _expect(config, "quantization_status", "compressed", None)
    _expect(config, "transform_config", {}, None)  # The weights would be rotated.
    _expect(config.get("sparsity_config") or {}, "format", "dense", None)
    groups = config.get("config_groups")
    if not isinstance(groups, Mapping) or not all(isinstance(group, Mapping) for group in groups.values()):
        raise ValueError("its config_groups are missing or malformed")
    return Convention(COMPRESSED, tuple(_scheme(group["weights"]) for group in groups.values() if group.get("weights")))


def _scheme(weights: Mapping[str, Any]) -> ScaleScheme:
    _expect(weights, "type", "float")
    _expect(weights, "num_bits", 8, 4)
    _expect(weights, "symmetric", True, None)
    if weights["num_bits"] == 4:
        _expect(weights, "strategy", _NVFP4["strategy"])
        _expect(weights, "group_size", _NVFP4["group_size"])
        return NV_BLOCK
    _expect(weights, "strategy", *_STRATEGIES.values())
    scheme = next(scheme for scheme, name in _STRATEGIES.items() if name == weights["strategy"])
    if scheme.is_2d:
        _expect(weights, "block_structure", _BLOCK)
    return scheme


def _expect(settings: Mapping[str, Any], name: str, *known: Any) -> None:
    if (value := settings.get(name)) not in known:
        wanted = " or ".join(json.dumps(each) for each in known if each is not None)
        raise ValueError(f"its {name} is {'missing' if value is None else json.dumps(value)}, and must be {wanted}")


def as_stored(scheme: ScaleScheme) -> ScaleScheme:
    """A checkpoint has a scale for each row of NVFP4's squares."""
    return scheme.as_1d if scheme.is_two_level else scheme


def convention_for(name: str, scheme: ScaleScheme, method: str | None) -> Convention:
    """The one in which to write weights like `name`."""
    scheme = as_stored(scheme)
    if scheme not in (*_STRATEGIES, NV_BLOCK):
        raise ValueError(
            f"{name} has scales in {scheme.description}, and safetensors has a convention only for a tensor's, a "
            "row's, or 128 x 128 blocks, and for NVFP4. Freeze it under CurrentScaling, RowwiseScaling, BlockScaling "
            "or NVFP4."
        )
    allowed = (FP8, COMPRESSED) if scheme.is_2d else (COMPRESSED,)
    if method not in (None, *allowed):
        raise ValueError(f"For scales {scheme.description}, quant_method must be one of {allowed}, got {method!r}.")
    return Convention(method or allowed[0], (scheme,))


def describe(
    convention: Convention, weights: Sequence[FrozenWeight], wide: Sequence[str], *, has_input_scales: bool
) -> dict[str, Any]:
    """The `quantization_config` of `weights`. `wide` names the modules that are not quantized."""
    (scheme,) = convention.schemes
    if convention.method == FP8:
        config = {"quant_method": FP8, "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": _BLOCK}
        # `transformers` reads the first list, and vLLM the second.
        lists = {"modules_to_not_convert": list(wide), "ignored_layers": list(wide)}
        are_powers_of_two = all((np.frexp(np.asarray(weight.scale_inv))[0] == 0.5).all() for weight in weights)
        return config | lists | ({"scale_fmt": "ue8m0"} if are_powers_of_two else {})
    stored: dict[str, Any] = _NVFP4 if scheme.is_two_level else _FLOAT8 | {"strategy": _STRATEGIES[scheme]}
    stored = stored | {"dynamic": False} | ({"block_structure": _BLOCK} if scheme.is_2d else {})
    group = {"targets": ["Linear"], "weights": stored, "input_activations": _inputs(scheme, weights, has_input_scales)}
    return {
        "quant_method": COMPRESSED,
        "format": _NVFP4_FORMAT if scheme.is_two_level else "float-quantized",
        "quantization_status": "compressed",
        "ignore": list(wide),
        "config_groups": {"group_0": group},
    }


def _inputs(scheme: ScaleScheme, weights: Sequence[FrozenWeight], has_input_scales: bool) -> dict[str, Any] | None:
    """How a server is to quantize the inputs. compressed-tensors cannot cut them into partial blocks."""
    if scheme.is_two_level:  # Its block scales can be dynamic, but not its tensor scale.
        return _NVFP4 | {"dynamic": "local"} if has_input_scales else None
    if has_input_scales or scheme.is_global:
        return _FLOAT8 | {"strategy": "tensor", "dynamic": not has_input_scales}
    if scheme.is_per_row:
        return _FLOAT8 | {"strategy": "token", "dynamic": True}
    if any(weight.shape[0] % BLOCK_SIZE for weight in weights):
        return None
    return _FLOAT8 | {"strategy": "group", "group_size": BLOCK_SIZE, "dynamic": True}
