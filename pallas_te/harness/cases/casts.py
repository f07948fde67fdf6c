"""A case for each cast of the catalogue, at each of its sizes, against the twin."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.harness import catalogue, inputs
from pallas_te.harness.cases import mx_layout
from pallas_te.harness.cases.case import Case, Outputs, case_name, outputs
from pallas_te.harness.sizes import LARGE_ELEMENTS
from pallas_te.harness.tolerances import Tolerance, codes_at_own_scale, exact, neighbouring_codes, neighbouring_values
from pallas_te.harness.variants import CastOperands, CastVariant
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.target import H100_SMS, Chip, Target
from pallas_te.numerics import scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.tiling import Shape


def cases(on_gpu: bool, chip: Chip) -> Iterator[Case]:
    for variant in catalogue.CASTS:
        if variant.runs_on(chip):
            yield from (_case(variant, dtype, shape) for dtype, shape in variant.sizes.taken(on_gpu))


def _case(variant: CastVariant, dtype: np.dtype, shape: Shape) -> Case:
    value = variant.random_value(dtype, shape)
    matrix = inputs.first_matrix(value)
    # As many partial amaxes as the amax kernel would leave: few and many are read in different ways.
    amax_blocks = 2 * H100_SMS if math.prod(matrix.shape) >= LARGE_ELEMENTS else 1
    return Case(
        name=case_name(variant.name, matrix.dtype, matrix.shape),
        inputs=(value, variant.random_operands(value, amax_blocks)),
        call=functools.partial(_call, variant),
        tolerances=tolerances(variant, value),
    )


def _call(variant: CastVariant, target: Target, value: Expression, operands: CastOperands) -> Outputs:
    result = variant.run(target, value, operands)
    if not variant.specs:
        return outputs(wide=result.wide, amax=result.amax)
    if variant.job == "amax":
        amaxes = map(scaling.amax_of, result) if variant.scheme.is_two_level else result
        return {f"amax {index}": amax for index, amax in enumerate(amaxes)}
    return cast_outputs(variant, value, result)


def cast_outputs(variant: CastVariant, value: Expression, result: Any) -> Outputs:
    """The codes, scales and reductions of a cast, as they are compared."""
    found = outputs(amax=result.amax, column_sums=result.column_sums)
    for index, codes in enumerate(result.codes):
        data, scale_inv = codes.data, codes.scale_inv
        if _is_compared_as_values(variant, value):
            data, scale_inv = _values_and_exponents(codes, value)
        if codes.scheme.is_two_level:
            scale_inv = lax.bitcast_convert_type(scale_inv, codes.scheme.scale_dtype)
            found[f"tensor_scale_inv {index}"] = codes.tensor_scale_inv
        found |= outputs(**{f"codes {index}": data, f"scale_inv {index}": scale_inv})
    return found


def _is_compared_as_values(variant: CastVariant, value: Expression) -> bool:
    """A formula's noise can double or halve an MX scale, and so move all of a block's codes."""
    return variant.scheme.needs_power_of_two and value.array is None


def _values_and_exponents(codes: Codes, value: Expression) -> tuple[jax.Array, jax.Array]:
    batch, rows, parts, columns = value.extents
    free, k = (parts * columns, rows) if codes.tiling.contracts_rows else (rows, parts * columns)
    data = codes.data.reshape(batch, free, k) if codes.is_k_major else codes.data.reshape(batch, k, free).mT
    words = codes.scale_inv.reshape(batch, -1, free)
    return data.astype(jnp.float32) * mx_layout.scales(words, k), (mx_layout.exponents(words) - 127).astype(jnp.int8)


def tolerances(variant: CastVariant, value: Expression) -> dict[str, Tolerance]:
    """For `cast_outputs`, and for those of the other jobs."""
    is_array = value.array is not None
    found: dict[str, Tolerance] = {"amax": exact, "wide": exact} if is_array else {}
    for index, spec in enumerate(variant.specs):
        found[f"codes {index}"] = _tolerance_of_codes(variant, spec, value)
        if is_array:
            found[f"amax {index}"] = exact
        if spec.scheme.is_packed:
            found[f"scale_inv {index}"] = exact if is_array else neighbouring_codes
            found[f"tensor_scale_inv {index}"] = exact
    return found


def _tolerance_of_codes(variant: CastVariant, spec: CastSpec, value: Expression) -> Tolerance:
    if _is_compared_as_values(variant, value):
        return neighbouring_values(spec.format)
    if value.array is None:
        return neighbouring_codes
    # A GPU's division is approximate, so only a scale that the kernel derives by dividing can be an ulp off.
    if variant.job == "transpose" or variant.given or spec.scheme.is_per_row or spec.power_of_two:
        return exact
    if spec.scheme.is_two_level:  # It corrects its quotients.
        return exact
    # A random amax leaves no ties, and nor does noise.
    if spec.scheme.is_global or spec.is_stochastic:
        return neighbouring_codes
    return codes_at_own_scale(value.array.dtype, spec.format)
