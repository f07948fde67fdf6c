"""The catalogue of fused epilogues: a line pairs a matmul with one of the passes of `catalogue`."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from pallas_te.harness import inputs
from pallas_te.harness.catalogue import ARRAY, SWIGLU
from pallas_te.harness.inputs import Random, SmallIntegers
from pallas_te.harness.sizes import BF16
from pallas_te.harness.variants import CastOperands, CastVariant, MatmulVariant, both_ways, one_way
from pallas_te.kernels.cast.spec import CastSpecs, plain_and_rotated
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.target import Chip, Target
from pallas_te.numerics.formats import E4M3, E5M2, Format
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Add, Formula
from pallas_te.numerics.scheme import MX, NV_BLOCK, SQUARE, TENSOR


@dataclasses.dataclass(frozen=True)
class EpilogueVariant:
    """One call of `kernels.matmul.fused`.

    Attributes:
      then: The pass. Its `sizes` and `bench` are not used.
      matmul: The matmul before it.
      has_bias: Whether that adds a bias.
      keeps_product: Whether its own result is written too.
      recipes: The presets that run it in every step.
    """

    then: CastVariant
    matmul: MatmulVariant
    _: dataclasses.KW_ONLY
    has_bias: bool = False
    keeps_product: bool = False
    recipes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"epilogue {self.then.name} after {self.matmul}"

    @property
    def request(self) -> EpilogueRequest:
        then = self.then
        return EpilogueRequest(
            specs=then.specs if then.job == "cast" else (),
            wide=then.job == "wide",
            amax=then.find_amax or then.job == "amax",
            rotated_amax=any(spec.rotated for spec in then.specs),
            column_sums=then.column_sums,
            keeps_product=self.keeps_product,
        )

    def sizes_in(self, tokens: int, hidden: int, intermediate: int) -> tuple[int, int, int]:
        """The rows, columns and K that it has in an MLP."""
        return (tokens, hidden, intermediate) if isinstance(self.then.formula, Add) else (tokens, intermediate, hidden)

    def random_inputs(
        self, rows: int, columns: int, k: int, *, is_exact: bool = False
    ) -> tuple[Expression, CastOperands]:
        """The arguments of `run`, for a value of `rows` by `columns`. An exact product is the same on any hardware."""
        plain = self.then.random_value(BF16, (rows, columns))
        is_gradient = isinstance(self.then.formula, ActivationGradient)
        leaf = "dy" if is_gradient else next(iter(plain.matrices))
        shape, how = plain.matrices[leaf].shape, self.matmul
        problem = Problem(1, rows, math.prod(shape[1:]), k)
        formats = E5M2 if is_gradient and how.scheme.is_global else how.format, how.format
        draw = SmallIntegers.codes if is_exact else Random.codes
        codes = [draw((1, *sizes), format) for sizes, format in zip(how.shapes(*problem[1:]), formats, strict=True)]
        means = [1 / (operand.deviation * k**0.25) for operand in codes]
        scales = inputs.matmul_scales(problem, how.scheme, means, powers_of_two=is_exact)
        arrays: list[Any] = [*codes, *scales, Random((problem.n,), BF16) if self.has_bias else None]
        product = Accumulator(*arrays, shape, BF16, how.accumulation, how.scheme, how.mn_major)  # type: ignore[call-arg]
        value = dataclasses.replace(plain, matrices=plain.matrices | {leaf: product})
        return value, self.then.random_operands(plain, amax_blocks=1)

    def run(
        self, target: Target, config: MatmulConfig | None, value: Expression, operands: CastOperands
    ) -> EpilogueResults:
        """In one kernel of `config`. With `None`, or on the twins, as a matmul and then a pass."""
        if config is not None and target.backend != "xla":
            return fused.in_epilogue(target, value, self.request, config, operands.scale, operands.amax)
        assert value.deferred is not None
        product = value.matrices[value.deferred].compute(target)
        return fused.in_own_pass(target, value, product, self.request, operands.scale, operands.amax)


@dataclasses.dataclass(frozen=True)
class _Chip:
    """What differs between the chips' lines.

    Attributes:
      fprop: The forward matmul with one scale a tensor.
      dgrad: The backward one.
      native: Both, with the block scales for which the chip has epilogues.
      native_recipe: The preset that has those scales.
      orientations: In how many training writes codes with one scale.
    """

    fprop: MatmulVariant
    dgrad: MatmulVariant
    native: MatmulVariant
    native_recipe: str
    orientations: int

    def delayed(self, format: Format) -> CastSpecs:
        return both_ways(TENSOR, format)[: self.orientations]

    def blocks(self, formula: Formula) -> CastSpecs:
        # ReLU is exact, so at any other scale a GPU's approximate division would decide its ties.
        return both_ways(self.native.scheme.as_1d, power_of_two=formula.name.startswith("relu"))


_CHIPS: dict[Chip, _Chip] = {
    "hopper": _Chip(MatmulVariant("fast"), MatmulVariant("precise"), MatmulVariant("precise", SQUARE), "block", 2),
    "blackwell": _Chip(
        MatmulVariant("fast", mn_major=(False, True)),
        MatmulVariant("precise"),
        MatmulVariant("precise", MX),
        "mxfp8",
        1,
    ),
}
_NVFP4 = MatmulVariant("precise", NV_BLOCK)


def _training(chip: _Chip, activation: Activation, has_bias: bool) -> Iterator[EpilogueVariant]:
    """What an MLP runs under each recipe. With a bias, the gradient's cast also sums its columns."""
    for formula in (activation, ActivationGradient(activation)):
        is_forward, name = formula == activation, formula.name.replace("_backward", " backward")
        per_tensor, format = (chip.fprop, E4M3) if is_forward else (chip.dgrad, E5M2)
        line = functools.partial(EpilogueVariant, has_bias=is_forward and has_bias)
        cast = functools.partial(CastVariant, column_sums=has_bias and not is_forward)
        amax = CastVariant(f"{name} amax", formula, job="amax")
        delayed = cast(f"{name} delayed cast", formula, chip.delayed(format), given=True, find_amax=True)
        blocks = cast(f"{name} block cast", formula, chip.blocks(formula))
        yield line(amax, per_tensor, keeps_product=True, recipes=("current",))
        yield line(delayed, per_tensor, keeps_product=is_forward, recipes=("delayed",))
        yield line(dataclasses.replace(amax, name=f"{name} amax, not known", known_amax=0.0), per_tensor)
        yield line(blocks, chip.native, keeps_product=is_forward, recipes=(chip.native_recipe,))


def _residuals(chip: _Chip, has_bias: bool) -> Iterator[EpilogueVariant]:
    add = CastVariant("bias and residual" if has_bias else "residual", Add(), job="wide")
    yield EpilogueVariant(add, chip.fprop, has_bias=has_bias, recipes=("current", "delayed"))
    yield EpilogueVariant(add, chip.native, has_bias=has_bias, recipes=(chip.native_recipe,))


def _nvfp4(activation: Activation, has_bias: bool) -> Iterator[EpilogueVariant]:
    """An NVFP4 cast waits for its amaxes, so those are what the epilogues find."""
    for formula in (activation, ActivationGradient(activation)):
        name = formula.name.replace("_backward", " backward")
        amaxes = CastVariant(f"{name} rotated amax", formula, plain_and_rotated(), job="amax")
        adds_bias = has_bias and formula == activation
        yield EpilogueVariant(amaxes, _NVFP4, has_bias=adds_bias, keeps_product=True, recipes=("nvfp4",))


def _nvfp4_residual(has_bias: bool) -> EpilogueVariant:
    add = CastVariant("bias and residual" if has_bias else "residual", Add(), job="wide")
    return EpilogueVariant(add, _NVFP4, has_bias=has_bias, recipes=("nvfp4",))


def of_an_mlp(chip: Chip, activation: Activation = SWIGLU, has_bias: bool = False) -> list[EpilogueVariant]:
    """Those that an MLP with a residual connection runs in every step, under any preset. The defaults are Llama's."""
    lines = *_training(_CHIPS[chip], activation, has_bias), *_residuals(_CHIPS[chip], has_bias)
    if chip == "blackwell":
        lines += *_nvfp4(activation, has_bias), _nvfp4_residual(has_bias)
    return [line for line in lines if line.recipes]


def _lines(chip: _Chip) -> Iterator[EpilogueVariant]:
    for activation in map(Activation, ACTIVATIONS):
        for line in _training(chip, activation, has_bias=activation != SWIGLU):
            is_tight = line.request.scheme.needs_promotion and activation.parts > 1 and not line.keeps_product
            if not is_tight:
                yield line
            elif activation.name != "geglu":  # That one is not fused, and the others only without sums.
                yield dataclasses.replace(line, then=dataclasses.replace(line.then, column_sums=False))
    yield from _residuals(chip, has_bias=False)
    yield from _residuals(chip, has_bias=True)
    backward, blocks = ActivationGradient(SWIGLU), chip.blocks(SWIGLU)
    yield EpilogueVariant(CastVariant("swiglu amax, known", SWIGLU, job="amax", known_amax=0.5), chip.fprop)
    sums = CastVariant("swiglu backward delayed cast, sums", backward, chip.delayed(E5M2), column_sums=True)
    yield EpilogueVariant(dataclasses.replace(sums, given=True, find_amax=True), chip.dgrad)
    # Inference, whose frozen weights are K-major, and training that needs only one of the two backward GEMMs.
    served = CastVariant("swiglu one-way delayed cast", SWIGLU, one_way(TENSOR), given=True, find_amax=True)
    yield EpilogueVariant(served, MatmulVariant("fast"))
    yield EpilogueVariant(CastVariant("swiglu one-way block cast", SWIGLU, blocks[:1]), chip.native)
    yield EpilogueVariant(CastVariant("swiglu backward block cast for dgrad", backward, blocks[:1]), chip.native)
    yield EpilogueVariant(CastVariant("swiglu backward block cast for wgrad", backward, blocks[1:]), chip.native)
    # `Quantize` after `Dense`.
    yield EpilogueVariant(CastVariant("array amax", ARRAY, job="amax"), chip.fprop, has_bias=True, keeps_product=True)
    yield EpilogueVariant(CastVariant("array block cast", ARRAY, blocks[:1]), chip.native, has_bias=True)
    yield EpilogueVariant(CastVariant("residual, K-major", Add(), job="wide"), chip.dgrad)


def _nvfp4_lines() -> Iterator[EpilogueVariant]:
    for activation in map(Activation, ACTIVATIONS):
        yield from _nvfp4(activation, has_bias=activation != SWIGLU)
    yield from map(_nvfp4_residual, (False, True))
    # Inference, training with no rotation or with no wgrad, and `Quantize` after `Dense`.
    for name, formula in (("swiglu", SWIGLU), ("swiglu backward", ActivationGradient(SWIGLU)), ("array", ARRAY)):
        yield EpilogueVariant(CastVariant(f"{name} plain amax", formula, job="amax"), _NVFP4, keeps_product=True)


EPILOGUES: dict[Chip, tuple[EpilogueVariant, ...]] = {
    "hopper": (*_lines(_CHIPS["hopper"]),),
    "blackwell": (*_lines(_CHIPS["blackwell"]), *_nvfp4_lines()),
}
