"""Operands that arrive already cast: how their scales are sharded, and whether a product can use their codes."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from pallas_te.numerics import frozen
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.tensor import CastWeight, QuantizedTensor, rotate
from pallas_te.numerics.tiling import Tiling
from pallas_te.ops.product import DenseStage
from pallas_te.ops.stages import Parameters, Stage
from pallas_te.sharding.axes import Spec, device_count


def partition(spec: Spec) -> jax.P:
    """`spec` as JAX spells it."""
    return jax.P(*(axes or None for axes in spec))


def partitions(x: Any, spec: Spec) -> Any:
    """A `PartitionSpec` for each array in `x`."""
    if isinstance(x, CastWeight):
        return CastWeight(partitions(x.master, spec), partitions(x.codes, spec))
    if isinstance(x, FrozenWeight):
        spec, tiling = x.layout.stored(spec), x.layout.tiling(x.granularity)
        scales = tiling.natural_dims(x.codes.shape, spec, ()) if tiling else spec[: x.ndim - len(x.layout.order)]
        arrays: dict[str, Any] = {"codes": partition(spec), "scale_inv": partition(frozen.scale_dims(x, scales, ()))}
        return dataclasses.replace(x, **arrays)
    if not isinstance(x, QuantizedTensor):
        return partition(spec)
    specs = {"data": spec, "carrier": spec, "transposed": rotate(spec, 0, 1), "scale_inv": ()}
    if x.tiling is not None:
        specs["scale_inv"] = x.tiling.natural_dims(x.shape, spec, ())
        specs["transposed_scale_inv"] = x.tiling._replace(over_rows=True).scale_dims(x.shape, spec, ())
    fields: dict[str, Any] = {name: partition(s) for name, s in specs.items() if getattr(x, name) is not None}
    return dataclasses.replace(x, **fields)


def tilings(tiling: Tiling, transposed: bool) -> list[Tiling]:
    """Those of a tensor's codes, and of its transposed ones if it has them."""
    return [tiling, tiling._replace(over_rows=True)][: 1 + transposed]


def along_blocks(shape: tuple[int, ...], spec: Spec, tilings: Sequence[Tiling], mesh: Any) -> Spec:
    """`spec` without the inner axes that would cut through a block."""
    kept = list(spec)
    for tiling in tilings:
        for dim, pieces in tiling.most_pieces(shape).items():
            while pieces % device_count(mesh, kept[dim]):
                kept[dim] = kept[dim][:-1]
    return tuple(kept)


def splittable(x: Any, spec: Spec, mesh: Any) -> Any:
    """`x`, or the array that it stands for if `spec` cuts through its blocks, whose scales could then not be split."""
    if isinstance(x, FrozenWeight):
        tensor = frozen.as_tensor(x)
        return x if splittable(tensor, x.layout.stored(spec), mesh) is tensor else x.dequantize()
    codes = x.codes if isinstance(x, CastWeight) else x
    if not isinstance(codes, QuantizedTensor) or codes.tiling is None:
        return x
    if along_blocks(x.shape, spec, tilings(codes.tiling, codes.transposed is not None), mesh) == spec:
        return x
    warn_cast_again(x.shape, f"shards split over {spec} cut through its blocks")
    return x.master if isinstance(x, CastWeight) else x.dequantize()


def with_kernel_chosen(stage: Stage, parameters: Parameters) -> Parameters:
    """Replaces a weight from `with_cast_weights` by its codes if both products can use them, or else by itself."""
    weight = parameters.get("kernel")
    if not isinstance(weight, CastWeight) or not isinstance(stage, DenseStage):
        return parameters
    codes = weight.codes
    for use in stage.uses.kernel:
        assert use.quantizer is not None
        is_alike = (use.quantizer.format, use.quantizer.power_of_two) == (codes.format, codes.power_of_two)
        is_plain = not use.quantizer.is_stochastic and not use.quantizer.clip_gradient
        if not is_alike or not is_plain or stage.operands[1].reused(codes, use) is None:
            warn_cast_again(codes.shape, f"its codes do not suit {use.quantizer} in this product and layout")
            return parameters | {"kernel": weight.master}
    return parameters | {"kernel": dataclasses.replace(codes, carrier=weight.master)}


def warn_cast_again(shape: tuple[int, ...], reason: str) -> None:
    """Says that codes which were made ahead cannot be used."""
    warnings.warn(f"An operand of shape {shape} that was cast ahead is being cast again: {reason}.", stacklevel=2)
