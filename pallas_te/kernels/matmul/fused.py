"""A matmul and a pass over a formula of its result: in one kernel if there is one and it pays, and otherwise in two."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.kernels import cast, matmul
from pallas_te.kernels.cast import nvfp4
from pallas_te.kernels.cast.per_tensor import amaxes_by_group
from pallas_te.kernels.cast.quadrants import QuadrantReader
from pallas_te.kernels.cast.reader import COLUMNS, Reader
from pallas_te.kernels.cast.spec import CastSpec, plain_and_rotated
from pallas_te.kernels.expression import Expression, SweepRequest
from pallas_te.kernels.matmul import blackwell, hopper
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.matmul.epilogue.fused import FusedEpilogue
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.matmul.tuning import EpilogueKey
from pallas_te.kernels.target import Chip, Target
from pallas_te.numerics.formats import Float8, are_float8
from pallas_te.numerics.formulas import Activation, ActivationGradient
from pallas_te.numerics.scheme import ScaleScheme

# The configurations that have a fused epilogue, the best first. Smaller tiles serve matmuls too small to fill the chip,
# whose results stay in L2 for the next pass anyway. A lone Blackwell block would have room for too few stages.
CONFIGS: dict[Chip, tuple[MatmulConfig, ...]] = {
    "hopper": (MatmulConfig(128, 256, cluster=2), MatmulConfig(128, 256)),
    "blackwell": (MatmulConfig(128, 256, cluster=2),),
}
_TILE = MatmulConfig(128, 256)
_SHARES = {"hopper": hopper.epilogue_shares, "blackwell": blackwell.epilogue_shares}


def _accumulator(value: Expression) -> tuple[str, Accumulator]:
    assert value.deferred is not None
    return value.deferred, value.matrices[value.deferred]


def _epilogue(target: Target, value: Expression, request: EpilogueRequest, scalars: tuple[str, ...]) -> FusedEpilogue:
    leaf, _ = _accumulator(value)
    shares = _SHARES[target.chip](_TILE, value.parts_of(leaf) or 1)
    return FusedEpilogue(QuadrantReader(*Reader.describe(value), COLUMNS), leaf, request, scalars, *shares)


def tuning_key(target: Target, value: Expression, request: EpilogueRequest) -> EpilogueKey:
    """What a tuning file knows this pair of a matmul and a pass by."""
    _, accumulator = _accumulator(value)
    return EpilogueKey(accumulator.key, _epilogue(target, value, request, ()).name)


def _has_epilogue(target: Target, scheme: ScaleScheme, request: EpilogueRequest) -> bool:
    """Whether, at some shapes, a matmul with `scheme`'s scales has an epilogue for `request`.

    Those cast to FP8, to nearest, at most once in each orientation, and with scales like the matmul's own.
    An NVFP4 cast has to wait for the tensor's amaxes, so there the epilogue finds those.
    """
    if target.backend == "xla" or target.cublaslt:
        return False
    if scheme.is_two_level:
        return not (request.specs or request.column_sums or (request.wide and request != EpilogueRequest(wide=True)))
    if request.rotated_amax:
        return False
    is_native = scheme.is_packed if target.chip == "blackwell" else scheme.is_2d
    if not (scheme.is_global or is_native):
        return False

    def is_covered(spec: CastSpec) -> bool:
        is_k_major = spec.scheme.is_global or spec.transposed == spec.contracts_rows
        is_fp8 = isinstance(spec.format, Float8) and spec.format == request.specs[0].format
        return spec.scheme == scheme.as_1d and spec.rounding == "nearest" and is_k_major and is_fp8

    if request.wide:  # The value takes the accumulator's place in shared memory.
        return request == EpilogueRequest(wide=True)
    if len({spec.transposed for spec in request.specs}) < len(request.specs):
        return False
    return all(map(is_covered, request.specs)) and (scheme.is_global or not request.amax)


def _would_spill(value: Expression, request: EpilogueRequest) -> bool:
    """A gated gradient's blocks take nearly all of Hopper's registers. Sums or GELU's longer formula are too much."""
    is_tight = request.scheme.needs_promotion and value.extents.parts > 1
    return is_tight and (request.column_sums or value.formula == ActivationGradient(Activation("geglu")))


def has_kernel(target: Target, value: Expression, request: EpilogueRequest) -> bool:
    """Whether the pair can be fused. An epilogue has no masks, so whole tiles must cover the value."""
    leaf, accumulator = _accumulator(value)
    key, (batch, rows, _, columns) = accumulator.key, value.extents
    return (
        _has_epilogue(target, key.scheme, request)
        and (key.scheme.is_two_level or are_float8(accumulator.lhs.dtype, accumulator.rhs.dtype))
        and (target.reads_mn_major or not any(key.mn_major))
        and all(x.dtype == jnp.bfloat16 for x in value.matrices.values())
        and not (request.wide and (value.parts_of(leaf) or value.extents.parts > 1))
        and not _would_spill(value, request)
        and not (value.per_row or value.per_column)
        and (batch, key.batch, rows) == (1, 1, key.m)
        and math.prod(key.problem) > 0
        and rows % _TILE.tile_m == 0
        and columns % (_TILE.tile_n // (value.parts_of(leaf) or 1)) == 0
    )


def configs_for(target: Target, value: Expression, request: EpilogueRequest) -> list[MatmulConfig]:
    """Those in which the pair can be fused, the best first."""
    if not has_kernel(target, value, request):
        return []
    _, accumulator = _accumulator(value)
    return [config for config in CONFIGS[target.chip] if accumulator.key.allows(config, target.chip)]


def choose(target: Target, value: Expression, request: EpilogueRequest) -> MatmulConfig | None:
    """The configuration of the one kernel, or `None` for a matmul and then a pass.

    Unless the pair was tuned, it is fused if the matmul alone would run in such a configuration.
    """
    if not (configs := configs_for(target, value, request)):
        return None
    key = tuning_key(target, value, request)
    alone = matmul.choose(target, key.gemm)
    if not dict(target.tuned).get(key, alone in configs):
        return None
    return next((config for config in configs if config == alone), configs[0])


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def in_epilogue(
    target: Target,
    value: Expression,
    request: EpilogueRequest,
    config: MatmulConfig,
    scale: jax.Array | None = None,
    known_amax: jax.Array | None = None,
) -> EpilogueResults:
    """Runs the one kernel.

    Args:
      target: What runs.
      value: A formula, one of whose matrices is an `Accumulator`.
      request: What to make of it.
      config: From `choose`.
      scale: For codes with a global scale, the float32 multiplier, or each group's.
      known_amax: As in `kernels.cast.sweep`. If it is positive, not even the matmul runs.
    """
    if known_amax is not None and request != EpilogueRequest(amax=True):
        raise ValueError(f"known_amax skips the whole kernel, so ask for the amax alone. Got {request}.")
    leaf, accumulator = _accumulator(value)
    if scale is not None and value.groups is not None:
        scale = scale[value.groups.band_groups]
    scalars = {name: x.ravel() for name, x in (("scale", scale), ("known_amax", known_amax)) if x is not None}
    epilogue = _epilogue(target, value, request, tuple(scalars))
    others = {name: x.reshape(1, value.extents.rows, -1) for name, x in value.matrices.items() if name != leaf}
    out = matmul.launch_kernel(
        target,
        accumulator.key,
        config,
        accumulator.operands,
        accumulator.bias,
        epilogue,
        value.groups,
        **others,
        **scalars,
    )
    if request.amax and value.groups is not None:
        out["amax"] = amaxes_by_group(value.groups, out["amax"], known_amax)
    codes = (spec.codes(value, out[f"codes{i}"], out.get(f"scale_inv{i}")) for i, spec in enumerate(request.specs))
    return EpilogueResults(
        codes=tuple(codes),
        wide=out["wide"].reshape(value.shape) if request.wide else None,
        amax=out.get("amax"),
        column_sums=epilogue.value.summed_columns(value, out["column_sums"]) if request.column_sums else None,
        product=out["product"].reshape(accumulator.shape) if request.keeps_product else None,
        rotated_amax=nvfp4.from_partials(value, out["rotated_amax"]) if request.rotated_amax else None,
    )


def in_own_pass(
    target: Target,
    value: Expression,
    product: jax.Array,
    request: EpilogueRequest,
    scale: jax.Array | None = None,
    known_amax: jax.Array | None = None,
) -> EpilogueResults:
    """`in_epilogue`, for a matmul that has run. Split K, sums across devices, cuBLASLt and the twin all come here."""
    value, kept = value.with_computed(product), product if request.keeps_product else None
    wide = value.evaluate().astype(product.dtype) if request.wide else None  # XLA may fuse it with what follows.
    if request.specs:
        options: dict[str, Any] = {"scale": scale, "find_amax": request.amax, "column_sums": request.column_sums}
        codes, amax, sums = cast.cast(target, value, request.specs, **options)
        return EpilogueResults(codes, wide, amax, sums, kept)
    if request.rotated_amax:
        amax, rotated_amax = cast.measure(target, value, plain_and_rotated())
        return EpilogueResults(amax=amax, product=kept, rotated_amax=rotated_amax)
    if not (request.amax or request.column_sums):
        return EpilogueResults(wide=wide, product=kept)
    found = cast.sweep(target, value, SweepRequest(amax=request.amax, column_sums=request.column_sums), known_amax)
    return EpilogueResults((), wide, found.amax, found.column_sums, kept)
