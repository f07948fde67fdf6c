"""NVFP4 weights as compressed-tensors and ModelOpt store them: two codes to a byte, and two levels of scales."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_te.numerics import frozen
from pallas_te.numerics.formats import E2M1, E4M3, WIDE_DTYPES
from pallas_te.numerics.frozen import MATRIX, FrozenWeight
from pallas_te.numerics.nvfp4 import WIDTH
from pallas_te.numerics.scheme import NV_BLOCK
from pallas_te.serving.hub.files import Stored
from pallas_te.serving.hub.schemes import COMPRESSED, MODELOPT, Convention

_WEIGHT = ".weight"


class Suffixes(NamedTuple):
    """What follows a weight's name in those of its three tensors."""

    codes: str
    block_scales: str
    tensor_scale: str


# compressed-tensors divides by its tensor scale, and ModelOpt multiplies by its own.
SUFFIXES = {COMPRESSED: Suffixes("_packed", "_scale", "_global_scale"), MODELOPT: Suffixes("", "_scale", "_scale_2")}


def names_in(stored: Mapping[str, Stored], convention: Convention) -> list[str]:
    """Those of the NVFP4 weights, as they would be without quantization."""
    if NV_BLOCK not in convention.schemes:
        return []
    suffix = SUFFIXES[convention.method].codes
    packed = (name for name, x in stored.items() if name.endswith(_WEIGHT + suffix) and (suffix or x.dtype == np.uint8))
    return [name.removesuffix(suffix) for name in packed]


class PackedWeight(NamedTuple):
    """One weight, checked. Its codes have not been read."""

    codes: Stored
    block_scales: np.ndarray
    tensor_scale_inv: np.ndarray
    dtype: np.dtype

    @classmethod
    def of(cls, name: str, stored: Mapping[str, Stored], method: str, dtype: np.dtype) -> "PackedWeight":
        """Raises `ValueError`, with the tensor's name, if one is missing or is not what the codes need."""
        codes_name, scale_name, tensor_name = (name + suffix for suffix in SUFFIXES[method])
        codes = stored[codes_name]
        if codes.dtype != np.uint8 or len(codes.shape) != 2 or 2 * codes.shape[1] % WIDTH:
            raise ValueError(
                f"{codes_name} must be a uint8 matrix of whole blocks of {WIDTH} codes, got {codes.dtype} of shape "
                f"{codes.shape}."
            )
        for needed in (scale_name, tensor_name):
            if needed not in stored:
                raise ValueError(f"{name} is in NVFP4, but {needed} is missing.")
        if (smoothing := name.removesuffix(_WEIGHT) + ".pre_quant_scale") in stored:
            raise ValueError(f"{smoothing} would scale the inputs of {name}, and this scheme has no such tensor.")
        scales, tensor = stored[scale_name], stored[tensor_name]
        shape = codes.shape[0], 2 * codes.shape[1] // WIDTH
        if (scales.dtype, scales.shape) != (E4M3.dtype, shape):
            raise ValueError(f"{scale_name} must be E4M3 of shape {shape}, got {scales.dtype} of shape {scales.shape}.")
        if not (scales.mapped().astype(np.float32) >= 0).all():  # The tensor cores would ignore a sign.
            raise ValueError(f"{scale_name} has a scale that is negative or not finite.")
        if tensor.dtype not in WIDE_DTYPES or tensor.shape not in ((), (1,)):
            raise ValueError(f"{tensor_name} must be one float, got {tensor.dtype} of shape {tensor.shape}.")
        scale = tensor.mapped().astype(np.float32).reshape(())
        if not 0 < scale < np.inf:
            raise ValueError(f"{tensor_name} must be positive and finite, got {scale}.")
        return cls(codes, scales.mapped(), np.asarray(1 / scale if method == COMPRESSED else scale), dtype)

    def unpacked(self) -> FrozenWeight:
        """In the host's memory, where a code takes a byte. Of two codes, the even one is the low nibble."""
        packed = self.codes.mapped()
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), 2 * packed.shape[1]).view(E2M1.dtype)
        arrays: dict[str, Any] = {"codes": codes, "scale_inv": self.block_scales}
        arrays["tensor_scale_inv"] = self.tensor_scale_inv
        weight = FrozenWeight(**arrays, format=E2M1, granularity=NV_BLOCK.granularity, dtype=self.dtype, layout=MATRIX)
        return frozen.with_scales(weight, weight.scale_inv)


def as_stored(name: str, weight: FrozenWeight, fused: Sequence[FrozenWeight]) -> dict[str, np.ndarray]:
    """compressed-tensors' three tensors. The `fused` weights, this one among them, get their largest inverse scale."""
    nibbles = np.asarray(weight.codes).view(np.uint8)
    scales = np.asarray(weight.scale_inv)[0].repeat(weight.scheme.block_rows, axis=0)[: len(nibbles)]
    own, shared = np.asarray(weight.tensor_scale_inv), np.max([np.asarray(part.tensor_scale_inv) for part in fused])
    if own != shared:  # The codes stay, and the block scales are rounded again.
        scales = (scales.astype(np.float32) * (own / shared)).astype(E4M3.dtype)
    arrays = nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales, np.reshape(1 / shared, 1)
    return {name + suffix: array for suffix, array in zip(SUFFIXES[COMPRESSED], arrays, strict=True)}
