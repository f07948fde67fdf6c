"""`kernels.cast` on N-D arrays that may be split over Auto mesh axes."""

import dataclasses
import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_te.kernels import cast as kernels
from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.expression import Dims, Expression, SweepRequest, SweepResults
from pallas_te.kernels.heads import Heads
from pallas_te.kernels.target import Target
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.formats import FORMATS
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tiling import move_to_end
from pallas_te.sharding import amax as global_amaxes
from pallas_te.sharding import auto, collectives

# The last four are the vectors of partial amaxes that a kernel reads and writes.
_NEVER_SPLIT = "parts", "outputs", "blocks", "given", "found", "given_rotated", "found_rotated"


class ShardyNames:
    """A name for each dimension of an expression, and from those the Shardy rule for each array of a pass."""

    def __init__(
        self, value: Expression, rows: tuple[str, ...] | None = None, columns: tuple[str, ...] | None = None
    ) -> None:
        """`rows` covers the batch dimensions too."""
        self._value = value = jax.eval_shape(lambda: value)  # Shardy keeps its callback, which must hold no arrays.
        own_batch, own_rows, own_columns = map(auto.names, "brc", value.dims)
        self.rows = own_batch + own_rows if rows is None else rows
        self.columns = own_columns if columns is None else columns
        self.parts = ("outputs",) if len(value.shape) > sum(value.dims) else ()
        self.all = self.rows + self.parts + self.columns

    @property
    def inputs(self) -> Expression:
        value = self._value
        matrices: dict[str, Any] = {}
        for name in value.matrices:
            parts = ("parts",) if value.parts_of(name) else ()
            matrices[name] = " ".join(self.rows + parts + self.columns)
            if isinstance(heads := value.matrices[name], Heads):
                kv_heads, _, size = self.columns
                q, kv = " ".join((*self.rows, kv_heads, "group", size)), " ".join((*self.rows, kv_heads, size))
                matrices[name] = Heads(q, kv, kv, heads.is_swapped)
        per_row: dict[str, Any] = dict.fromkeys(value.per_row, " ".join(self.rows))
        per_column: dict[str, Any] = dict.fromkeys(value.per_column, " ".join(self.columns))
        return Expression(matrices, per_row, per_column, value.formula, value.dims)

    @property
    def whole(self) -> tuple[str, ...]:
        """Those that must not be split."""
        has_heads = any(isinstance(x, Heads) for x in self._value.matrices.values())
        return (*_NEVER_SPLIT, "group", *self.columns[1:]) if has_heads else _NEVER_SPLIT

    @property
    def column_sums(self) -> str:
        return " ".join(self.parts + self.columns)

    @property
    def noise(self) -> Noise:
        halves: Any = " ".join(self.rows), " ".join(self.parts + self.columns)
        return Noise(*halves)

    def scales(self, spec: CastSpec) -> str:
        return " ".join(spec.tiling(self._value).scale_dims(self._value.shape, self.all, "blocks"))

    def amaxes(self, spec: CastSpec) -> str:
        if spec.rotated:
            return "given_rotated"
        return "given" if spec.scheme.is_global or spec.scheme.is_two_level else self.scales(spec)

    def codes(self, spec: CastSpec, has_scales: bool) -> Codes:
        data: Any = " ".join(spec.stored(self._value, self.all))
        scales, tensor_scale = self.scales(spec) if has_scales else None, "" if spec.scheme.is_two_level else None
        return Codes(data, scales, spec.tiling(self._value), spec.transposed, tensor_scale_inv=tensor_scale)

    def max_shards(self, specs: CastSpecs) -> dict[str, int]:
        """How far the value can be split without cutting a block."""
        limits = (spec.tiling(self._value).max_shards(self._value.shape) for spec in specs)
        return {self.all[dim]: count for limit in limits for dim, count in limit.items()}


def cast(
    target: Target,
    value: Expression,
    specs: CastSpecs,
    *,
    amaxes: Amaxes | None = None,
    scale: jax.Array | None = None,
    noise: Noises | None = None,
    find_amax: bool = False,
    sums_dtype: DTypeLike | None = None,
) -> CastResult:
    """`kernels.cast.cast`, with the whole tensor's amax. Given a dtype, column sums cross the wire in it."""
    names, nothing = ShardyNames(value), (None,) * len(specs)
    amaxes, noise = amaxes or nothing, noise or nothing

    def on_one_device(value: Expression, amaxes: Amaxes, scale: Any, noise: Noises) -> CastResult:
        options: dict[str, Any] = {"find_amax": find_amax, "column_sums": sums_dtype is not None}
        return kernels.cast(target, value, specs, amaxes=amaxes, scale=scale, noise=noise, **options)

    operands = value, amaxes, scale, noise
    whole = jax.eval_shape(on_one_device, *operands)

    def on_shards(split: auto.Split, *shards: Any) -> CastResult:
        codes, amax, sums = on_one_device(*shards)
        sums = None if sums is None else collectives.total(sums.astype(sums_dtype), split.axes(names.rows))
        return CastResult(codes, global_amaxes.of_whole_tensor(amax, split.axes(), whole.amax), sums)

    operand_dims = (
        names.inputs,
        tuple(None if amax is None else names.amaxes(spec) for spec, amax in zip(specs, amaxes, strict=True)),
        None if scale is None else "",
        tuple(None if words is None else names.noise for words in noise),
    )
    result_dims = CastResult(
        tuple(names.codes(spec, codes.scale_inv is not None) for spec, codes in zip(specs, whole.codes, strict=True)),
        "found" if find_amax else None,
        None if sums_dtype is None else names.column_sums,
    )
    limits = names.max_shards(specs)
    return auto.call(target, on_shards, operands, operand_dims, result_dims, whole=names.whole, max_shards=limits)


def measure(target: Target, value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """`kernels.cast.measure`, with each row's amax taken over the whole row, and a tensor's over all of it."""
    names, is_two_level = ShardyNames(value), specs[0].scheme.is_two_level
    wholes = jax.eval_shape(functools.partial(kernels.measure, target, specs=specs), value)

    def on_shards(split: auto.Split, value: Expression) -> tuple[jax.Array, ...]:
        amaxes: list[Any] = []
        for spec, amax, whole in zip(specs, kernels.measure(target, value, specs), wholes, strict=True):
            if is_two_level:
                amaxes.append(global_amaxes.of_whole_tensor(amax, split.axes(), whole))
            else:
                along_row = spec.tiling(value).groups(names.all).contracted if spec.scheme.is_per_row else ()
                amaxes.append(global_amaxes.each_across(amax, split.axes(along_row)))
        return tuple(amaxes)

    result_dims, limits = (
        tuple("found" if is_two_level else names.scales(spec) for spec in specs),
        names.max_shards(specs),
    )
    return auto.call(target, on_shards, (value,), (names.inputs,), result_dims, whole=names.whole, max_shards=limits)


def sweep(
    target: Target,
    value: Expression,
    request: SweepRequest,
    sums_dtype: DTypeLike = "float32",
    known_amax: jax.Array | None = None,
) -> SweepResults:
    """`kernels.cast.sweep`, reduced over the whole tensor. Column sums cross the wire in `sums_dtype`."""
    names = ShardyNames(value)
    whole = jax.eval_shape(functools.partial(kernels.sweep, target, request=request), value, known_amax=known_amax)

    def on_shards(split: auto.Split, value: Expression, known_amax: Any) -> SweepResults:
        wide, amax, column_sums, row_sums = kernels.sweep(target, value, request, known_amax)
        column_sums = None if column_sums is None else column_sums.astype(sums_dtype)
        return SweepResults(
            wide,
            global_amaxes.of_whole_tensor(amax, split.axes(), whole.amax),
            collectives.total(column_sums, split.axes(names.rows)),
            collectives.total(row_sums, split.axes(names.columns)),
        )

    result_dims = SweepResults(
        None if request.wide is None else " ".join(names.all),
        "found" if request.amax else None,
        names.column_sums if request.column_sums else None,
        " ".join(names.rows + names.parts) if request.row_sums else None,
    )
    operand_dims = names.inputs, None if known_amax is None else ""
    return auto.call(target, on_shards, (value, known_amax), operand_dims, result_dims, whole=names.whole)


def transpose(target: Target, codes: Codes) -> Codes:
    """The same codes in the other orientation. Widening and narrowing them again is exact."""
    dims = Dims(codes.batch, codes.stored_tiling.rows, codes.stored_tiling.columns)
    if codes.data.dtype in FORMATS:
        spec = CastSpec(FORMATS[codes.data.dtype], transposed=True)
        data = cast(target, Expression.of(codes.data, dims), (spec,)).codes[0].data
    else:  # An emulated format, which only the twins run.
        data = move_to_end(codes.data, dims.batch, dims.rows)
    return dataclasses.replace(codes, data=data, transposed=not codes.transposed)
