"""The mesh axes that a job can use, and what each one splits."""

import argparse
import math
from collections.abc import Mapping

import jax
from flax import nnx

from examples.support.common import DATA_AXIS, UsageError

FSDP_AXIS = "fsdp"  # Splits the batch as `DATA_AXIS` does, and also the weights and their optimizer state.
TENSOR_AXIS = "tensor"  # Splits the heads and the MLP's width and, in between them, the sequence.
EXPERT_AXIS = "expert"  # Splits the batch too, and the experts, between which tokens travel.
AXES = (DATA_AXIS, FSDP_AXIS, EXPERT_AXIS, TENSOR_AXIS)
BATCH_AXES = (DATA_AXIS, FSDP_AXIS, EXPERT_AXIS)

type Split = str | tuple[str, ...] | None


def parse(text: str) -> dict[str, int]:
    """An `argparse` type for sizes such as `data=2,tensor=4`. It leaves out axes that would split nothing."""
    sizes: dict[str, int] = {}
    for entry in text.split(","):
        axis, _, size = map(str.strip, entry.partition("="))
        if axis not in AXES:
            raise argparse.ArgumentTypeError(f"unknown axis {axis!r}; the axes are {', '.join(AXES)}, as in data=2")
        if axis in sizes:
            raise argparse.ArgumentTypeError(f"axis {axis!r} is given twice")
        if not size.isdecimal() or int(size) < 1:
            raise argparse.ArgumentTypeError(f"axis {axis!r} needs a size of 1 or more, as in {axis}=2, got {entry!r}")
        sizes[axis] = int(size)
    # In the order of `AXES`, so that the axis that communicates most joins neighbouring devices.
    return {axis: sizes[axis] for axis in AXES if sizes.get(axis, 1) > 1} or {DATA_AXIS: 1}


def check_divides(sizes: Mapping[str, int], axes: tuple[str, ...], what: str, size: int) -> None:
    """Raises `UsageError` unless those of `axes` that are in `sizes` together split `size` evenly."""
    used = [axis for axis in axes if axis in sizes]
    if size % math.prod(sizes[axis] for axis in used):
        names = " x ".join(f"{axis}={sizes[axis]}" for axis in used)
        raise UsageError(f"the mesh's {names} must divide {what}, which is {size}")


def present(axes: Split) -> tuple[str, ...]:
    """Those of `axes` that the mesh in force has, so that one model suits every mesh."""
    wanted = (axes,) if isinstance(axes, str) else axes or ()
    return tuple(axis for axis in wanted if axis in jax.sharding.get_abstract_mesh().axis_names)


def batch_devices() -> int:
    """How many parts the mesh in force splits a batch into."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in present(BATCH_AXES))


def spec(*dimensions: Split) -> jax.P:
    """A `PartitionSpec` with only the axes that are `present`."""
    return jax.P(*(present(axes) or None for axes in dimensions))


def partitioned(initializer: nnx.Initializer, *dimensions: Split) -> nnx.Initializer:
    """`initializer`, for a parameter that is split as `spec(*dimensions)`."""
    return nnx.with_partitioning(initializer, tuple(spec(*dimensions)))
