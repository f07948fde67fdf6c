"""`Operand`: one tensor as one GEMM reads it, and how it gets there: cast, then gathered."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.cast import can_share_a_pass
from pallas_te.kernels.cast.spec import CastResult, CastSpec
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.numerics import fake
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.recipe import Matmul, Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.scheme import ROW, TENSOR
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import Tiling, rotate
from pallas_te.ops.stages import across_shards, scales
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import cast, collectives, tensors
from pallas_te.sharding.axes import Spec

_FLOAT32 = np.dtype(jnp.float32)


class OperandLayout(NamedTuple):
    """How x, the weight or dy lies in a dense stage. It is the same in both GEMMs that read the tensor.

    Attributes:
      name: `"x"`, `"w"` or `"dy"`.
      names: A name for each dimension, from `GemmDims`.
      dims: How the dimensions are grouped.
      gather: The mesh axes that each is gathered over.
      split: The axes that split each even then. Only row and block scales, and noise, need to know.
    """

    name: str
    names: tuple[str, ...]
    dims: Dims
    gather: Spec
    split: Spec

    @property
    def held(self) -> Spec:
        """The axes that split each dimension before the gather."""
        return mesh_axes.nested(self.split, self.gather)

    @property
    def gathers_transposed(self) -> bool:
        """Whether only columns are gathered. XLA gathers along major dimensions, or else adds a transpose."""
        _, rows, _, columns = self.dims.split(self.gather)
        return any(columns) and not any(rows)


class Operand(NamedTuple):
    """One of a GEMM's two inputs.

    Attributes:
      layout: The tensor's.
      contracts_rows: Whether the GEMM sums over its rows.
      quantizer: How it is cast, or `None` to leave it wide.
      noise_stream: For stochastic rounding. Each operand has its own, so that no two share codes.
      may_be_mn_major: Whether the GEMM reads codes in either orientation.
      recast: For a backward GEMM, whether the recipe would rather cast it again than save its codes.
      is_served: As in `Weight`.
      rotated: Whether it is cast after the Hadamard rotation, as the GEMM's other operand then is too.
    """

    layout: OperandLayout
    contracts_rows: bool
    quantizer: Quantizer | None = None
    noise_stream: int = 0
    may_be_mn_major: bool = False
    recast: bool = False
    is_served: bool = False
    rotated: bool = False

    @property
    def tiling(self) -> Tiling:
        scheme = TENSOR if self.quantizer is None else self.quantizer.scheme
        return Tiling(scheme, self.layout.dims.rows, self.layout.dims.columns, self.contracts_rows)

    @property
    def needs_amax_pass(self) -> bool:
        return self.quantizer is not None and self.quantizer.needs_amax_pass

    @property
    def cast_spec(self) -> CastSpec:
        """Codes are stored as the GEMM reads them, unless a gather decides."""
        assert self.quantizer is not None
        if any(self.layout.gather):
            transposed = self.layout.gathers_transposed
        else:
            transposed = self.contracts_rows and not self.may_be_mn_major
        return scales.spec_for(
            self.quantizer, contracts_rows=self.contracts_rows, transposed=transposed, rotated=self.rotated
        )

    def after_gather(self) -> "Operand":
        """The same operand for a tensor that has been gathered already."""
        return self._replace(layout=self.layout._replace(gather=((),) * len(self.layout.gather)))

    def cuts_blocks(self, shape: tuple[int, ...]) -> bool:
        """Whether a shard of `shape` holds only part of some block."""
        return not self.tiling.is_aligned(shape, self.layout.held)

    def noise(self, x: LazyTensor) -> Noise | None:
        assert self.quantizer is not None
        return x.noise(self.quantizer, self.noise_stream, self.layout.held)

    def wide(self, x: jax.Array) -> Codes:
        """An array, for a GEMM that does not multiply codes."""
        return Codes(x, None, self.tiling._replace(scheme=TENSOR))

    def cast(self, ctx: TraceContext, x: LazyTensor, dtype: np.dtype) -> Codes:
        """`cast_for` with this operand alone."""
        return cast_for(ctx, x, [self], dtype).codes[0]

    def cast_at_bound(self, ctx: TraceContext, x: LazyTensor, bound: jax.Array) -> Codes:
        """With a bound in place of the amax: a scalar, or one for each row of the GEMM."""
        assert self.quantizer is not None
        if bound.ndim:
            spec = self.cast_spec._replace(scheme=ROW)
            result = scales.per_row_or_block(
                ctx, x.expression, (spec,), (self.noise(x),), self.layout.held, bound=bound
            )
        else:
            spec, scale = self.cast_spec._replace(scheme=TENSOR), fake.scale_for(bound, self.quantizer)
            result = scales.at_given_scale(ctx, x.expression, (spec,), (self.noise(x),), scale)
        return result.codes[0]

    def emulate(self, x: LazyTensor, bound: jax.Array) -> Codes:
        """The tensor rounded by XLA, at a bound of any shape."""
        assert self.quantizer is not None
        noise = self.noise(x)
        return fake.rounded(x.expression.evaluate(), self.quantizer, bound, noise and noise.bits())

    def existing_codes(self, tensor: QuantizedTensor) -> Codes | None:
        """Codes of `tensor` whose scales suit this operand, if it has any."""
        if self.quantizer is None or self.quantizer.scheme != tensor.scheme or self.rotated:
            return None
        if self.is_served:  # They were frozen for this very GEMM.
            return self.as_stored(tensor)
        if (scale_inv := self._existing_scales(tensor)) is None:
            return None
        transposed = self._transposed_codes(tensor)
        # Under a global or a square scale both orientations hold the same codes. Otherwise each serves one sum.
        is_interchangeable = tensor.scheme.is_global or tensor.scheme.is_2d
        if transposed is not None and (self.cast_spec.transposed if is_interchangeable else self.contracts_rows):
            return Codes(transposed, scale_inv, self.tiling, transposed=True, tensor_scale_inv=tensor.tensor_scale_inv)
        return Codes(tensor.data, scale_inv, self.tiling, tensor_scale_inv=tensor.tensor_scale_inv)

    def as_stored(self, tensor: QuantizedTensor) -> Codes:
        """The codes of a frozen weight, whose scales are known to serve this operand's sum."""
        scale_inv = self.tiling.from_natural(tensor.scale_inv, tensor.shape)
        return Codes(tensor.data, scale_inv, self.tiling, tensor_scale_inv=tensor.tensor_scale_inv)

    def _transposed_codes(self, tensor: QuantizedTensor) -> jax.Array | None:
        """They have the first dimension last, which is this operand's transpose only if that is all its rows."""
        return tensor.transposed if (self.layout.dims.batch, self.layout.dims.rows) == (0, 1) else None

    def _existing_scales(self, tensor: QuantizedTensor) -> jax.Array | None:
        """The scales for this operand's sum, in the kernel layout."""
        if tensor.tiling is None:
            return tensor.scale_inv
        is_grouped_alike = tensor.tiling._replace(contracts_rows=self.contracts_rows) == self.tiling
        if self.layout.dims.batch or not is_grouped_alike or self.cuts_blocks(tensor.shape):
            return None
        if self.contracts_rows and self._transposed_codes(tensor) is not None:
            scale_inv = tensor.transposed_scale_inv
        elif tensor.tiling == self.tiling or tensor.scheme.is_2d:
            scale_inv = self.tiling.from_natural(tensor.scale_inv, tensor.shape)
        else:
            return None
        along_row = mesh_axes.flatten(self.tiling.groups(self.layout.held).contracted)
        if tensor.scheme.is_per_row and set(along_row) & set(mesh_axes.may_differ(scale_inv)):
            return None  # The scales may come from a shard's part of each row.
        return scale_inv

    def gather(self, codes: Codes) -> Codes:
        """The whole of codes that were cast shard by shard."""
        if codes.is_gathered:
            return codes
        dims, spec, scale_inv = self.layout.dims, self.layout.gather, codes.scale_inv
        if codes.transposed:
            spec = rotate(spec, dims.batch, dims.rows)
        if not codes.scheme.is_global:
            scale_inv = tensors.gather_scales(scale_inv, codes.stored_tiling, codes.data.shape, spec)
        data = collectives.gather(codes.data, spec, is_stored=self.is_served)
        return dataclasses.replace(codes, data=data, scale_inv=scale_inv)


class Gemm(NamedTuple):
    """fprop, dgrad or wgrad.

    Attributes:
      how: The recipe's entry for it.
      dtype: That of its result.
      wire_dtype: That of its partial results, where Auto mesh axes split its sum.
      compute_dtype: That of its operands, unless it multiplies codes.
    """

    how: Matmul
    lhs: Operand
    rhs: Operand
    dtype: np.dtype
    wire_dtype: np.dtype
    compute_dtype: np.dtype


def as_array(codes: Codes, dtype: np.dtype) -> jax.Array:
    """What a GEMM that does not multiply codes reads, in the order in which they are stored."""
    if codes.scale_inv is None:
        return codes.data
    x, shard = codes.dequantize().astype(dtype), codes.padded_shard
    if shard is None:
        return x
    return shard.unpad(x, x.ndim - 1).reshape(x.shape[: -len(shard.shape)] + shard.shape)


def cast_for(
    ctx: TraceContext, x: LazyTensor, operands: Sequence[Operand], dtype: np.dtype, sums_dtype: np.dtype | None = None
) -> CastResult:
    """Casts one tensor for each of `operands`, in as few passes as their quantizers allow.

    Operands that stay wide get an array of `dtype`. Given `sums_dtype`, the first pass also sums the columns.
    """
    if x.quantized is not None:
        return CastResult(_from_codes(ctx, x, x.quantized, operands, dtype))
    made: dict[Operand, Codes] = {}
    if wide := [operand for operand in operands if operand.quantizer is None]:
        array = ctx.materialize(x, dtype).astype(dtype)
        made |= {operand: operand.wide(array) for operand in wide}
    unaligned = [operand for operand in operands if operand.cuts_blocks(x.value.shape)]
    x = ctx.with_amaxes(x, [each.cast_spec for each in operands if each.needs_amax_pass and each not in unaligned])
    groups, sums = passes([operand for operand in operands if operand not in wide + unaligned]), None
    if len(groups) > 1 or unaligned:
        x = x.without_pending()
    for group in groups:
        result = _cast_in_one_pass(ctx, x, group, sums_dtype if sums is None else None)
        made |= zip(group, result.codes, strict=True)
        sums = result.column_sums if sums is None else sums
    if unaligned:
        made |= _cast_after_gather(ctx, x, unaligned)
    if sums_dtype is not None and sums is None:
        sums = cast.sweep(ctx.target, x.expression, SweepRequest(column_sums=True), sums_dtype).column_sums
    return CastResult(tuple(made[operand] for operand in operands), column_sums=sums)


def passes(operands: Sequence[Operand]) -> list[list[Operand]]:
    """Groups operands by the kernel launch that casts them: global scales first, and packed scales last."""
    groups: list[list[Operand]] = []
    for operand in sorted(operands, key=lambda each: (not each.tiling.scheme.is_global, each.tiling.scheme.is_packed)):
        for group in groups:
            if all(_share_a_pass(operand, other) for other in group):
                group.append(operand)
                break
        else:
            groups.append([operand])
    return groups


def _share_a_pass(first: Operand, second: Operand) -> bool:
    if first.tiling.scheme.is_global and first.quantizer != second.quantizer:
        return False
    return share_codes(first, second) or can_share_a_pass(first.cast_spec, second.cast_spec)


def share_codes(first: Operand, second: Operand) -> bool:
    """Codes with a global scale serve a sum in either direction."""
    is_alike = first.cast_spec._replace(contracts_rows=second.contracts_rows) == second.cast_spec
    return is_alike and first.tiling.scheme.is_global and first.noise_stream == second.noise_stream


def _cast_in_one_pass(
    ctx: TraceContext, x: LazyTensor, operands: Sequence[Operand], sums_dtype: np.dtype | None
) -> CastResult:
    first, *others = operands
    is_shared = bool(others) and all(share_codes(first, other) for other in others)
    distinct = [first] if is_shared else operands
    specs, noise = tuple(operand.cast_spec for operand in distinct), tuple(operand.noise(x) for operand in distinct)
    assert first.quantizer is not None
    if first.quantizer.scheme.is_global:
        result = scales.per_tensor(ctx, x, first.quantizer, specs, noise, sums_dtype)
    elif first.quantizer.scheme.is_two_level:
        result = scales.two_level(ctx, x, specs, noise, sums_dtype)
    else:
        fused = scales.blocks_in_epilogue(x, specs, sums_dtype)
        result = fused or scales.per_row_or_block(ctx, x.expression, specs, noise, first.layout.held, sums_dtype)
    if not is_shared:
        return result
    return result._replace(codes=tuple(result.codes[0].contracting(operand.contracts_rows) for operand in operands))


def _cast_after_gather(ctx: TraceContext, x: LazyTensor, operands: Sequence[Operand]) -> dict[Operand, Codes]:
    """Where shards cut through blocks, the tensor is gathered in float32 first."""
    layout, made = operands[0].layout, {}
    array = collectives.gather(ctx.materialize(x, _FLOAT32), layout.gather)
    whole = LazyTensor(Expression.of(array, layout.dims), seeds=x.seeds)
    for operand in operands:
        noise = operand.after_gather().noise(whole)
        codes = across_shards.codes_of(ctx, whole.expression, operand.cast_spec, noise, layout.split)
        made[operand] = dataclasses.replace(codes, is_gathered=True)
    return made


def _from_codes(
    ctx: TraceContext, x: LazyTensor, tensor: QuantizedTensor, operands: Sequence[Operand], dtype: np.dtype
) -> tuple[Codes, ...]:
    """An operand that needs other scales than the tensor has, such as blocks across its own, casts it again."""
    layout = operands[0].layout
    if tensor.tiling is not None and not tensor.tiling.is_aligned(tensor.shape, layout.held):
        raise ValueError(
            f"A QuantizedTensor's shard of shape {tensor.shape}, split over {layout.held}, cuts through its blocks. "
            f"Pass the array instead, or make the shards multiples of {tensor.scheme.alignment}."
        )
    made = {operand: operand.existing_codes(tensor) for operand in operands}
    if again := [operand for operand in operands if operand.quantizer is not None and made[operand] is None]:
        wide = LazyTensor(Expression.of(tensor.dequantize(_FLOAT32), layout.dims), None, x.history, x.seeds)
        made |= zip(again, cast_for(ctx, wide, again, dtype).codes, strict=True)
    return tuple(made[operand] or operand.wide(tensor.dequantize(dtype)) for operand in operands)
