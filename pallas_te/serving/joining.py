"""`join_frozen`: from a checkpoint's separate matrices to the kernel of a fused layer, with no second rounding."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_te.numerics import frozen
from pallas_te.numerics.formats import check_count
from pallas_te.numerics.frozen import MATRIX, FrozenWeight, Layout
from pallas_te.numerics.scheme import Granularity, ScaleScheme
from pallas_te.ops.weights.weight import is_frozen


def join_frozen(
    parts: Sequence[FrozenWeight],
    inputs: Sequence[int],
    outputs: Sequence[int],
    *,
    groups: int = 1,
    granularity: Granularity | None = None,
) -> FrozenWeight:
    """Puts frozen matrices side by side as one kernel of shape `(*inputs, *outputs)`. Every value stays as it is.

    Args:
      parts: Matrices `(inputs, outputs)` with one format and granularity, such as gate and up. One alone is reshaped.
      inputs: The dimensions that the kernel's product sums over.
      outputs: The others.
      groups: Cuts each part's outputs into this many runs, and takes a run of each part in turn. For the `qkv` of
        `MultiHeadAttention`, that is the number of key and value heads.
      granularity: The result's, by default the parts'. Parts with different tensor scales need `"row"`, and runs that
        cut through 128 x 128 blocks need `(1, 128)`. NVFP4's parts must have one tensor scale.

    Returns:
      A `FrozenWeight`, for a recipe whose weights have that granularity.
    """
    if not parts or not all(is_frozen(part) and part.layout == MATRIX and part.ndim == 2 for part in parts):
        raise TypeError("parts must be a list of frozen matrices (inputs, outputs), as read_safetensors returns them.")
    check_count("groups", groups, 1)
    first, (inputs, outputs) = parts[0], (tuple(inputs), tuple(outputs))
    if len({(part.format, part.scheme) for part in parts}) > 1:
        raise ValueError("parts must have one format and one granularity.")
    if first.scheme.is_two_level and any(part.tensor_scale_inv != first.tensor_scale_inv for part in parts):
        raise ValueError(
            "NVFP4 parts can be joined exactly only if they share their tensor_scale_inv, and these do not. "
            "Keep them as separate layers, or dequantize them and freeze the joined kernel."
        )
    rows, widths = {part.shape[0] for part in parts}, [part.shape[1] for part in parts]
    if rows != {math.prod(inputs)} or sum(widths) != math.prod(outputs) or any(width % groups for width in widths):
        raise ValueError(
            f"Parts of shapes {[part.shape for part in parts]}, in {groups} group(s), do not make a kernel with "
            f"inputs {inputs} and outputs {outputs}."
        )
    scheme = ScaleScheme.of(first.granularity if granularity is None else granularity)
    if scheme.block_length != first.scheme.block_length:
        raise ValueError(f"Scales {first.scheme.description} cannot become scales {scheme.description} exactly.")

    def joined(arrays: Sequence[jax.Array]) -> jax.Array:
        """Of arrays with a row for each output."""
        runs = [x.reshape(groups, len(x) // groups, x.shape[1]) for x in arrays]
        return jnp.concatenate(runs, axis=1).reshape(sum(widths), arrays[0].shape[1])

    by_output = joined([_scales_by_output(part) for part in parts])
    run = len(by_output) if scheme.is_global else scheme.block_rows
    scales = by_output[::run]
    if (jnp.repeat(scales, run, axis=0)[: len(by_output)] != by_output).any():
        finer = scheme.as_1d.granularity if scheme.has_blocks else "row"
        raise ValueError(f"Joined, these parts have no scales {scheme.description}. Pass granularity={finer!r}.")
    codes = joined([part.codes for part in parts]).reshape(outputs + inputs)
    layout = Layout.of(codes.ndim, (), range(len(inputs)))
    weight = dataclasses.replace(first, codes=codes, granularity=scheme.granularity, layout=layout)
    return frozen.with_scales(weight, scales.reshape(frozen.natural_shape(weight)))


def _scales_by_output(part: FrozenWeight) -> jax.Array:
    """`(outputs, blocks of inputs)`."""
    scales, outputs = frozen.as_tensor(part).scale_inv, part.shape[1]
    if part.scheme.is_global:
        return jnp.broadcast_to(scales, (outputs, 1))
    return jnp.repeat(scales, part.scheme.block_rows, axis=0)[:outputs]
