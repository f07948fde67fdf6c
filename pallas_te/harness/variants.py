"""What a line of the catalogue says, and how each kind of line calls its kernel."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from pallas_te.harness import inputs
from pallas_te.harness.inputs import Random
from pallas_te.harness.sizes import BF16, BLOCKS, F32, CheckSizes, all_dtypes
from pallas_te.kernels import cast, stream
from pallas_te.kernels.cast.spec import CastSpec, CastSpecs
from pallas_te.kernels.expression import Expression, SweepRequest
from pallas_te.kernels.matmul.config import MnMajor
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.norm import Output
from pallas_te.kernels.target import CARDS, Chip, Target
from pallas_te.numerics.formats import E2M1, E4M3, FORMATS, INT8, Format
from pallas_te.numerics.formulas import Formula, Norm
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.rounding import Rounding
from pallas_te.numerics.scheme import TENSOR, ScaleScheme
from pallas_te.numerics.tiling import Shape
from pallas_te.sharding import norms

type Chips = tuple[Chip, ...]
ALL_CHIPS: Chips = tuple(CARDS)
_DEFAULT_SIZES = all_dtypes(BF16, BLOCKS)


def both_ways(
    scheme: ScaleScheme, format: Format = E4M3, rounding: Rounding = "nearest", power_of_two: bool = False
) -> CastSpecs:
    """What training makes of a tensor: codes for a sum over its columns, and transposed ones for one over its rows."""
    plain = CastSpec(format, scheme, power_of_two=power_of_two or scheme.needs_power_of_two, rounding=rounding)
    return plain, plain._replace(contracts_rows=True, transposed=True)


def one_way(scheme: ScaleScheme, format: Format = E4M3, rounding: Rounding = "nearest") -> CastSpecs:
    """What inference makes: the first of `both_ways`."""
    return both_ways(scheme, format, rounding)[:1]


def crossed(specs: CastSpecs) -> CastSpecs:
    """A gather chooses how codes are stored, whichever way their blocks run."""
    return tuple(spec._replace(transposed=not spec.transposed) for spec in specs)


class CastOperands(NamedTuple):
    """What a cast reads besides its value.

    Attributes:
      amax: The partial amaxes that a global scale comes from, or the known amax that lets a pass be skipped.
      scale: Or that scale itself.
      amaxes: For each spec with row or block scales, unless the kernel finds them. For NVFP4, the tensor's.
      noise: For each spec, or `None` where it does not round stochastically.
    """

    amax: Any = None
    scale: Any = None
    amaxes: Any = None
    noise: Any = None


@dataclasses.dataclass(frozen=True)
class CastVariant:
    """One call of `kernels.cast`.

    Attributes:
      name: Its cases' names start with this.
      formula: What the kernel computes as it reads.
      specs: The codes that it makes, or whose amaxes it finds.
      sizes: What `check` tries it on.
      job: `"cast"`; `"transpose"`, a cast of codes; `"amax"`, the tensor's or else the specs'; or `"wide"`, which
        writes the value out.
      given: Whether the caller gives a global scale and not an amax, or gives blocks their amaxes.
      known_amax: For the tensor's amax under delayed scaling: the history's, or 0 while that is empty.
      find_amax: Whether a cast also finds the tensor's amax.
      column_sums: Whether it also sums each column.
      chips: Those whose programs run it. MX and NVFP4 casts are Blackwell's alone, whatever this says.
      bench: The chips for which `bench` and `report` take it.
      bench_name: What they call it, if not `name`.
    """

    name: str
    formula: Formula
    specs: CastSpecs = ()
    sizes: CheckSizes = _DEFAULT_SIZES
    _: dataclasses.KW_ONLY
    job: Literal["cast", "transpose", "amax", "wide"] = "cast"
    given: bool = False
    known_amax: float | None = None
    find_amax: bool = False
    column_sums: bool = False
    chips: Chips = ALL_CHIPS
    bench: Chips = ALL_CHIPS
    bench_name: str | None = None

    @property
    def scheme(self) -> ScaleScheme:
        """The first spec's, which decides the kernel."""
        return self.specs[0].scheme if self.specs else TENSOR

    @property
    def rounding(self) -> Rounding:
        return self.specs[0].rounding if self.specs else "nearest"

    @property
    def is_extra(self) -> bool:
        """Whether no preset runs it by default."""
        if self.scheme.is_two_level:
            return self.specs[0].four_over_six
        return self.rounding != "nearest"

    def runs_on(self, chip: Chip) -> bool:
        needs_blackwell = any(spec.scheme.is_packed or spec.format == E2M1 for spec in self.specs)
        return chip in self.chips and (chip == "blackwell" or not needs_blackwell)

    def random_value(self, dtype: np.dtype, shape: Shape) -> Expression:
        """The value, with `Random` for its arrays. Codes ignore `dtype`."""
        if self.job == "transpose":
            return inputs.array_value(Random.codes(shape, self.specs[0].format))
        return inputs.value_of(self.formula, dtype, shape, with_ties=self.rounding == "half_up")

    def random_operands(self, value: Expression, amax_blocks: int) -> CastOperands:
        """The rest of the inputs, after an amax kernel that ran `amax_blocks` blocks. A few values will saturate."""
        if self.known_amax is not None:
            return CastOperands(amax=Random((), F32, self.known_amax, 0))
        if self.job != "cast":
            return CastOperands()
        noise = tuple(inputs.noise_for(value) if spec.is_stochastic else None for spec in self.specs)
        partial_amaxes = Random((stream.amax_slots(amax_blocks),), F32, 4.0, 0.25)
        if self.scheme.is_two_level:
            return CastOperands(amaxes=(partial_amaxes,) * len(self.specs), noise=noise)
        if self.scheme.is_global and not self.given:
            return CastOperands(amax=partial_amaxes, noise=noise)
        if self.scheme.is_global and self.rounding == "half_up":
            return CastOperands(scale=Random((), F32, inputs.Ties.SCALE, 0), noise=noise)
        if self.scheme.is_global:
            scale = self.specs[0].format.max / 3
            return CastOperands(scale=Random((), F32, scale, scale / 20), noise=noise)
        if self.given or self.scheme.is_per_row:
            shapes = (spec.tiling(value).scale_shape(value.shape) for spec in self.specs)
            return CastOperands(amaxes=tuple(Random(shape, F32, 3.0, 0.3) for shape in shapes), noise=noise)
        return CastOperands(noise=noise)

    def run(self, target: Target, value: Expression, operands: CastOperands) -> Any:
        """The result of `cast.sweep`, `cast.measure` or `cast.cast`."""
        if self.job == "wide":
            dtype = inputs.first_matrix(value).dtype
            return cast.sweep(target, value, SweepRequest(wide=BF16 if dtype in FORMATS else dtype))
        if self.job == "amax" and self.specs:
            return cast.measure(target, value, self.specs)
        if self.job == "amax":
            return cast.sweep(target, value, SweepRequest(amax=True), operands.amax)
        return cast.cast(
            target,
            value,
            self.specs,
            amaxes=operands.amaxes if operands.amax is None else (operands.amax,) * len(self.specs),
            scale=operands.scale,
            noise=operands.noise,
            find_amax=self.find_amax,
            column_sums=self.column_sums,
        )


class NormVariant(NamedTuple):
    """One call of the norm kernels: a forward pass that gives the output, its amax or neither, or a backward pass.

    That may also add the gradient along a residual connection.
    """

    norm: Norm
    job: Literal["forward", "amax", "statistics", "backward", "backward add"]

    @property
    def name(self) -> str:
        return f"{self.norm.name} {self.job}"

    def random_inputs(self, dtype: np.dtype, shape: Shape) -> tuple[Any, ...]:
        """The arguments of `run`."""
        x, parameters, statistics = inputs.norm_inputs(self.norm, dtype, shape)
        if not self.job.startswith("backward"):
            return x, parameters
        return x, Random(shape, dtype), parameters, statistics, None if self.job == "backward" else Random(shape, dtype)

    def run(self, target: Target, x: jax.Array, *rest: Any, feature_axes: tuple[str, ...] = ()) -> Any:
        """The result of `norms.forward` or `norms.backward`."""
        if self.job == "backward" or self.job == "backward add":
            dy, parameters, statistics, skipped = rest
            return norms.backward(target, self.norm, x, dy, parameters, statistics, feature_axes, skipped)
        (parameters,) = rest
        output: Output = x.dtype if self.job == "forward" else self.job
        return norms.forward(target, self.norm, x, parameters, output, feature_axes)


class MatmulVariant(NamedTuple):
    """How a matmul sums, scales and finds its operands. The sum of int8 codes is exact in either accumulation."""

    accumulation: Accumulation
    scheme: ScaleScheme = TENSOR
    int8: bool = False
    mn_major: MnMajor = (False, False)
    is_wide: bool = False

    @classmethod
    def of(cls, key: GemmKey) -> "MatmulVariant":
        accumulation: Accumulation = "fast" if key.accumulation == "fast" else "precise"
        return cls(accumulation, key.scheme, key.lhs == INT8.name, key.mn_major, np.dtype(key.lhs) not in FORMATS)

    @property
    def is_extra(self) -> bool:
        """Whether no preset runs it by default."""
        return self.int8 and self.scheme.has_blocks

    @property
    def format(self) -> Format:
        """That of both operands' codes, where FP8's other format is not being tried."""
        if self.scheme.is_two_level:
            return E2M1
        return FORMATS[INT8] if self.int8 else E4M3

    def shapes(self, m: int, n: int, k: int) -> list[tuple[int, int]]:
        """Those of the two operands, as they are stored."""
        return [(k, rows) if mn_major else (rows, k) for rows, mn_major in zip((m, n), self.mn_major, strict=True)]

    def __str__(self) -> str:
        if self.int8:
            words = ["int8", self.scheme.name]
        elif self.is_wide:
            words = ["16-bit"]
        elif self.scheme.is_global:
            words = [self.accumulation]
        else:
            words = [self.scheme.name, self.accumulation]
        words += (f"{side}.T" for side, mn_major in zip(("lhs", "rhs"), self.mn_major, strict=True) if mn_major)
        return " ".join(words)
