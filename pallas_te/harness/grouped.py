"""The catalogue of grouped kernels: the dense catalogues' lines, on rows in the padded layout of `Groups`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_te.harness import catalogue, epilogues, inputs, nvfp4
from pallas_te.harness.catalogue import ARRAY, INT, SWIGLU
from pallas_te.harness.epilogues import EpilogueVariant
from pallas_te.harness.inputs import Constant, PowersOfTwo, Random
from pallas_te.harness.recipes import products
from pallas_te.harness.sizes import BF16, F32
from pallas_te.harness.variants import CastOperands, CastVariant, MatmulVariant, both_ways, one_way
from pallas_te.kernels.cast import gather
from pallas_te.kernels.cast.gather import Picks
from pallas_te.kernels.cast.spec import CastSpec, plain_and_rotated
from pallas_te.kernels.expression import MATRIX, Expression
from pallas_te.kernels.groups import Groups, Unpadded, alignment_for, room_for
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.matmul.config import Problem, Ragged
from pallas_te.kernels.matmul.grouped import GroupedAccumulator
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Chip, Target
from pallas_te.numerics.formats import E4M3, E5M2, FORMATS
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Dequantize, Formula
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.scheme import BLOCK, MX, ROW, TENSOR, ScaleScheme


def uneven_sizes(rows: int, groups: int) -> tuple[int, ...]:
    """They are up to a fifth off their mean."""
    shares = np.cumsum([0, *np.linspace(0.8, 1.2, groups)])
    return tuple(np.diff(np.rint(shares / shares[-1] * rows)).astype(int).tolist())


class Split(NamedTuple):
    """Groups whose sizes the harness knows, though its kernels get them at run time. `rows` are the padded layout's."""

    sizes: tuple[int, ...]
    rows: int
    alignment: int

    @classmethod
    def of(cls, sizes: Sequence[int], alignment: int) -> "Split":
        return cls(tuple(sizes), room_for(sum(sizes), len(sizes), alignment), alignment)

    @classmethod
    def typical(cls, key: GemmKey) -> "Split":
        """Uneven groups, with about as many rows as the key has room for."""
        rows = key.m if key.ragged == "m" else key.k
        total = max(rows - key.groups * (key.alignment - 1), min(key.groups, rows // key.alignment))
        return cls(uneven_sizes(total, key.groups), rows, key.alignment)

    @property
    def starts(self) -> list[int]:
        """Each group's first padded row, and then the end of the last group's padding."""
        return np.cumsum([0, *(round_up(size, self.alignment) for size in self.sizes)]).tolist()

    @property
    def groups(self) -> Groups:
        arrays: Any = Constant.of(self.sizes, jnp.int32), Constant.of(True, jnp.bool_)
        return Groups(arrays[0], arrays[1], self.rows, self.alignment)


# Matmuls.


# fprop, dgrad and wgrad with no quantization.
_WIDE = [
    (ragged, MatmulVariant("fast", mn_major=mn_major, is_wide=True))
    for ragged, mn_major in (("m", (False, True)), ("m", (False, False)), ("k", (True, True)))
]


def matmul_variants(chip: Chip, int8: bool = True) -> list[tuple[Ragged, MatmulVariant]]:
    """Each has a kernel of its own in every grouped configuration. Over tokens, squares are read as 1 x 128 blocks."""
    tensor, tiled, integer = catalogue.MATMULS[chip]
    variants = *tensor, *tiled, *(integer if int8 else ())
    ragged_rows = [("m", variant) for variant in variants if not variant.mn_major[0]]
    ragged_sums = [("k", variant) for variant in variants if not variant.scheme.is_2d]
    return ragged_rows + ragged_sums + list(_WIDE)


def grouped_key(dense: GemmKey, ragged: Ragged, rows: int, groups: int, alignment: int) -> GemmKey:
    """`dense` with `rows` padded rows in place of its ragged dimension."""
    grouped = dense._replace(ragged=ragged, groups=groups, alignment=alignment, bias=False)
    return grouped._replace(batch=1, m=rows) if ragged == "m" else grouped._replace(batch=groups, k=rows)


def dense_key(key: GemmKey, rows: int) -> GemmKey:
    """The dense matmul that does as much work as a grouped one whose groups have `rows` in all."""
    dense = key._replace(batch=1, ragged="", groups=0, alignment=0)
    return dense._replace(m=rows) if key.ragged == "m" else dense._replace(k=rows)


def products_of(sizes: tuple[int, ...], dtype: str, recipe: Recipe, chip: Chip) -> Iterator[GemmKey]:
    """`recipes.products` for a `ragged_dot` with these rows, groups, inputs and outputs."""
    rows, groups, n_inputs, n_outputs = sizes
    alignment = alignment_for(chip, rows, groups, recipe.has_two_level_scales)
    for index, dense in enumerate(products((rows, n_inputs, n_outputs), dtype, False, recipe, chip)):
        is_wgrad = index >= 2
        yield grouped_key(dense, "k" if is_wgrad else "m", room_for(rows, groups, alignment), groups, alignment)


def random_dense_product(key: GemmKey) -> Accumulator:
    """One of the key's batches, with `Random` for its arrays."""
    variant, (_, m, n, k) = MatmulVariant.of(key), key.problem

    def operand(shape: tuple[int, int], dtype: np.dtype) -> Random:
        return Random((1, *shape), dtype) if variant.is_wide else Random.codes((1, *shape), FORMATS[dtype])

    lhs, rhs = map(operand, variant.shapes(m, n, k), map(np.dtype, (key.lhs, key.rhs)))
    scales = inputs.matmul_scales(Problem(1, m, n, k), key.scheme, [1 / lhs.deviation, 1 / rhs.deviation])
    arrays: Any = lhs, rhs, *scales, None, (m, n), np.dtype(key.out), variant.accumulation, key.scheme, key.mn_major
    return Accumulator(*arrays)


def random_product(key: GemmKey, split: Split) -> GroupedAccumulator:
    """With `Random` for its arrays."""
    product = _by_group(random_dense_product(key), key.ragged, split)
    return product if key.ragged == "m" else dataclasses.replace(product, shape=(key.groups, *product.shape))


def _by_group(dense: Any, ragged: Ragged, split: Split) -> GroupedAccumulator:
    """Gives each group its own of what a dense matmul has one of."""
    count, scheme, fields = len(split.sizes), dense.scheme, dict(vars(dense))

    def for_each_group(x: Random) -> Random:
        return dataclasses.replace(x, shape=(count, *x.shape[1:]))

    for name in ("lhs_scale_inv", "rhs_scale_inv"):
        scales, is_weight = fields[name], ragged == "m" and name == "rhs_scale_inv"
        if scheme.is_two_level:
            words = for_each_group(scales.words) if is_weight else scales.words
            fields[name] = TwoLevel(words, for_each_group(scales.tensor))
        elif is_weight or scheme.is_global or (ragged == "k" and scheme.is_per_row):
            fields[name] = for_each_group(scales)
    if ragged == "m":
        fields["rhs"] = for_each_group(fields["rhs"])
    return GroupedAccumulator(**fields, groups=split.groups, ragged=ragged)


# Casts.


@dataclasses.dataclass(frozen=True)
class GroupedCast:
    """One of the catalogue's passes, over groups.

    Attributes:
      then: The pass. Its `sizes` and `bench` are not used.
      source: `"unpadded"` for an array whose groups lie end to end, or for `Dequantize` the codes' scheme.
      recipes: The presets that run it in every step.
    """

    then: CastVariant
    source: Literal["padded", "unpadded"] | ScaleScheme = "padded"
    recipes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"grouped {self.then.name}"

    def random_value(self, dtype: np.dtype, rows: int, columns: int) -> Expression:
        """As if there were no groups."""
        if not isinstance(scheme := self.source, ScaleScheme):
            return self.then.random_value(dtype, (rows, columns))
        codes = Random.codes((rows, columns), self.then.specs[0].format)
        scales: Any
        if not scheme.has_blocks:
            scales = {"scale_inv": Random((rows,), F32, 1 / codes.deviation, 0.1 / codes.deviation)}
            return Expression({"codes": codes}, scales, {}, Dequantize(), MATRIX)
        shape = math.ceil(columns / scheme.block_length), rows
        kind, scale_dtype = (PowersOfTwo, BF16) if scheme.needs_power_of_two else (Random, F32)
        scales = {"scale_inv": kind(shape, scale_dtype, 1 / codes.deviation, 0.1 / codes.deviation)}
        return Expression({"codes": codes}, {}, {}, Dequantize(), MATRIX, None, scales, scheme.block_length)

    def random_inputs(self, dtype: np.dtype, split: Split, columns: int) -> tuple[Expression, CastOperands]:
        """The arguments of `then.run`."""
        value = self.random_value(dtype, split.rows, columns)
        operands = self.then.random_operands(value, amax_blocks=1)
        if self.then.scheme.is_two_level and operands.amaxes:
            by_group = (dataclasses.replace(amax, shape=(len(split.sizes),)) for amax in operands.amaxes)
            operands = operands._replace(amaxes=tuple(by_group))
        if self.source == "unpadded":
            value = Expression.of(Unpadded(Random((sum(split.sizes), columns), dtype), split.rows), value.dims)
        return dataclasses.replace(value, groups=split.groups), _with_a_scale_for_each(operands, split)


def _with_a_scale_for_each(operands: CastOperands, split: Split) -> CastOperands:
    if operands.scale is None:
        return operands
    return operands._replace(scale=dataclasses.replace(operands.scale, shape=(len(split.sizes),)))


def _casts_of(formula: Formula, name: str, source: Any, chip: Chip, is_complete: bool) -> Iterator[GroupedCast]:
    """What `LazyRows` may ask for. A row that runs over tokens is cast as blocks with given amaxes."""

    def line(kind: str, specs: Any = (), recipes: tuple[str, ...] = (), **options: Any) -> GroupedCast:
        return GroupedCast(CastVariant(f"{name} {kind}", formula, specs, **options), source, recipes * is_complete)

    format = E5M2 if isinstance(formula, ActivationGradient) else E4M3
    trained = one_way(TENSOR, format) if chip == "blackwell" else both_ways(TENSOR, format)
    rows = both_ways(ROW)[0], both_ways(BLOCK)[1]
    is_fused = source == "padded"  # Where an epilogue makes these, a pass is for smaller shapes.
    yield line("cast", trained, ("current",), given=True)
    yield line("block cast", both_ways(BLOCK), () if is_fused and chip == "hopper" else ("block",))
    yield line("mx cast", both_ways(MX), () if is_fused else ("mxfp8",))
    is_gradient = isinstance(formula, ActivationGradient)
    yield line("nvfp4 amax", plain_and_rotated(), () if is_fused else ("nvfp4",), job="amax")
    yield line("nvfp4 cast", nvfp4.GRADIENT if is_gradient else nvfp4.INPUT, ("nvfp4",))
    if not is_complete:
        return
    yield line("amax", recipes=() if is_fused else ("current",), job="amax")
    yield line("amax, known", job="amax", known_amax=0.5)
    yield line("amax, not known", job="amax", known_amax=0.0)
    yield line("delayed cast", trained, given=True, find_amax=True)
    yield line("row amax", rows, ("rowwise",), job="amax")
    yield line("row cast", rows, ("rowwise",), given=True)
    yield line("wide", job="wide")
    yield line("one-way cast", one_way(TENSOR), given=True)
    yield line("one-way block cast", one_way(BLOCK))
    yield line("one-way mx cast", one_way(MX))
    yield line("int8 one-way row cast", one_way(ROW, INT))
    yield line("int8 stochastic one-way row cast", one_way(ROW, INT, "stochastic"))
    yield line("one-way nvfp4 cast", (nvfp4.GRADIENT if is_gradient else nvfp4.INPUT)[:1])
    if formula == ARRAY:
        yield line("nvfp4 stochastic cast", nvfp4.GRADIENT, ("nvfp4",))
        yield line("nvfp4 four-over-six cast", nvfp4.with_four_over_six(nvfp4.INPUT))


def _casts(chip: Chip) -> Iterator[GroupedCast]:
    yield from _casts_of(ARRAY, "pad", "unpadded", chip, is_complete=True)
    for activation in map(Activation, ACTIVATIONS):
        is_complete = activation == SWIGLU
        yield from _casts_of(activation, activation.name, "padded", chip, is_complete)
        yield from _casts_of(ActivationGradient(activation), f"{activation.name} backward", "padded", chip, is_complete)
    # Tokens that were dispatched wide.
    for kind, specs in (("amax", plain_and_rotated()), ("cast", nvfp4.INPUT), ("stochastic cast", nvfp4.GRADIENT)):
        job: Any = "amax" if kind == "amax" else "cast"
        yield GroupedCast(CastVariant(f"array nvfp4 {kind}", ARRAY, specs, job=job), recipes=("nvfp4",))
    # Dispatched codes, for wgrad.
    again = functools.partial(CastVariant, formula=Dequantize())
    over_tokens = both_ways(BLOCK)[1:]
    transpose = CastVariant("transpose", ARRAY, (CastSpec(E4M3, transposed=True),), job="transpose")
    yield GroupedCast(transpose, recipes=("current", "delayed") if chip == "hopper" else ())
    yield GroupedCast(again("dequantize row amax", specs=over_tokens, job="amax"), ROW, ("rowwise",))
    yield GroupedCast(again("dequantize row cast", specs=over_tokens, given=True), ROW, ("rowwise",))
    yield GroupedCast(again("dequantize block cast", specs=over_tokens), BLOCK, ("block",))
    yield GroupedCast(again("dequantize mx cast", specs=both_ways(MX)[1:]), MX, ("mxfp8",))
    # For a wgrad that has other scales than the GEMM before it, or none.
    yield GroupedCast(again("dequantize block wide", specs=over_tokens, job="wide"), BLOCK)
    yield GroupedCast(again("dequantize block tensor cast", specs=transpose.specs, given=True, find_amax=True), BLOCK)
    yield GroupedCast(again("dequantize mx wide", specs=both_ways(MX)[1:], job="wide"), MX)
    yield GroupedCast(again("dequantize int8 wide", specs=one_way(ROW, INT), job="wide"), ROW)


def casts(chip: Chip) -> list[GroupedCast]:
    """Those that `chip` runs."""
    return [line for line in _casts(chip) if line.then.runs_on(chip)]


class Gather(NamedTuple):
    """One call of the kernel that dispatches tokens, and the presets that make it."""

    name: str
    spec: CastSpec
    recipes: tuple[str, ...] = ()

    def random_inputs(self, dtype: np.dtype, tokens: int, rows: int, hidden: int, count: int) -> tuple[Any, ...]:
        """The arguments of `run`. About one row in `tokens` is padding, and a few values saturate."""
        blocks, scale = math.ceil(hidden / (self.spec.scheme.block_length or hidden)), self.spec.format.max / 3
        multipliers = Random((rows, blocks), F32, scale, scale / 10)
        picks = Picks(_Rows((rows,), jnp.int32, deviation=tokens + 1), multipliers, Constant.of(count, jnp.int32))
        noise = inputs.noise_for(inputs.array_value(Random((rows, hidden), dtype))) if self.spec.is_stochastic else None
        return Random((tokens, hidden), dtype), picks, noise

    def run(self, target: Target, x: Any, picks: Picks, noise: Any) -> Any:
        return gather.cast(target, x, picks, self.spec, noise)


class _Rows(inputs.Tokens):
    """From -1 on."""

    def _from_normal(self, normal: Any) -> Any:
        return super()._from_normal(normal) - 1


def gathers(chip: Chip) -> list[Gather]:
    """Those that `chip` runs. One scale an expert is one a row here."""
    lines = [
        Gather("gather cast", CastSpec(E4M3), ("current", "delayed", "rowwise")),
        Gather("gather block cast", CastSpec(E4M3, BLOCK), ("block",)),
        Gather("gather mx cast", CastSpec(E4M3, MX, power_of_two=True), ("mxfp8",)),
        Gather("gather E5M2 stochastic block cast", CastSpec(E5M2, BLOCK, rounding="stochastic")),
        Gather("gather int8 cast", CastSpec(INT, ROW), ("int8",)),
        Gather("gather int8 stochastic cast", CastSpec(INT, ROW, rounding="stochastic")),
    ]
    return [line for line in lines if chip == "blackwell" or not line.spec.scheme.is_packed]


# Epilogues.


def epilogue_variants(chip: Chip) -> list[EpilogueVariant]:
    """The dense lines that experts can ask for: those of an activation, without a bias."""
    lines = (
        line for line in epilogues.EPILOGUES[chip] if isinstance(line.then.formula, Activation | ActivationGradient)
    )
    plain = (
        dataclasses.replace(line, has_bias=False, then=dataclasses.replace(line.then, column_sums=False))
        for line in lines
        if not line.then.name.endswith((", sums", "for wgrad"))
    )
    return list(plain)


def random_epilogue_inputs(
    variant: EpilogueVariant, split: Split, columns: int, k: int, *, is_exact: bool = False
) -> tuple[Expression, CastOperands]:
    """`variant.random_inputs` over groups."""
    value, operands = variant.random_inputs(split.rows, columns, k, is_exact=is_exact)
    assert value.deferred is not None
    value = value.with_computed(_by_group(value.matrices[value.deferred], "m", split))
    return dataclasses.replace(value, groups=split.groups), _with_a_scale_for_each(operands, split)
