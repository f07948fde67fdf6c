"""What the cast tests run: every variant of the catalogue, and shapes and combinations that `check` does not try."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import pytest

from pallas_te import E4M3, E5M2, Int
from pallas_te.harness import catalogue, nvfp4
from pallas_te.harness.catalogue import ARRAY, RMS_NORM, SWIGLU, SWIGLU_BACKWARD
from pallas_te.harness.variants import CastVariant, both_ways, crossed, one_way
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.expression import Dims
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.scheme import BLOCK, MX, ROW, SQUARE, TENSOR
from tests.support.kernels.casts import MATRIX, Example

LAYER_NORM, BATCHES = Norm(centred=True), Dims(1, 2, 2)
F16, F32 = jnp.float16, jnp.float32


class Examples(NamedTuple):
    """Those of one family of casts, by name.

    The interpreter and the compiler are slow, so they take only `for_kernels`. The twin also takes `for_twin`, the
    variants that only combine what others in `for_kernels` already have.
    """

    for_kernels: dict[str, Example]
    for_twin: dict[str, Example]

    def parametrize(self):
        """Gives a test each `example` of the kernels."""
        return pytest.mark.parametrize("example", self.for_kernels.values(), ids=self.for_kernels)

    def parametrize_with_backends(self, chip=None, twin=True):
        """Gives a test each `example`, with each `backend` that takes it."""
        on_gpu = pytest.mark.gpu(chip) if chip else pytest.mark.gpu
        runs = []
        for name, example in (self.for_kernels | self.for_twin).items():
            if twin:
                runs.append(pytest.param(example, "xla", id=f"{name}-xla"))
            if name in self.for_kernels:
                runs.append(pytest.param(example, "interpret", id=f"{name}-interpret"))
                runs.append(pytest.param(example, "pallas", id=f"{name}-pallas", marks=on_gpu))
        return pytest.mark.parametrize(("example", "backend"), runs)


def _features(variant):
    """What chooses the code that a kernel is made of."""
    layout = tuple((spec.scheme, spec.contracts_rows, spec.transposed) for spec in variant.specs)
    options = variant.job, variant.given, variant.known_amax, variant.find_amax, variant.column_sums
    encodings = {(spec.scheme, spec.format, spec.rounding) for spec in variant.specs}
    # `test_activations.py` runs every activation.
    is_activation = isinstance(variant.formula, Activation | ActivationGradient)
    formula = type(variant.formula) if is_activation else variant.formula.name
    return {(layout, options), formula, *encodings}


def _with_the_catalogue(variants, *examples):
    """Adds `variants` to the examples. The kernels take each variant that has a feature that none before it had."""
    found = Examples({example.variant.name: example for example in examples}, {})
    seen = set().union(*(_features(example.variant) for example in examples))
    for variant in variants:
        group = found.for_twin if _features(variant) <= seen else found.for_kernels
        group[f"catalogue: {variant.name}"] = Example(variant)
        seen |= _features(variant)
    return found


def _example(name, formula, specs, shape=(70, 128), dtype=jnp.bfloat16, dims=MATRIX, **options):
    return Example(CastVariant(name, formula, specs, **options), shape, dtype, dims)


_with_sums = functools.partial(_example, column_sums=True)


def gradient_of(name):
    return ActivationGradient(Activation(name))


def _family(variant):
    """Which tests take a variant. The oracle rounds only to FP8, and only to nearest."""
    if variant in nvfp4.CASTS:
        return "nvfp4"
    if variant.job != "cast":
        return variant.job
    is_nearest_fp8 = variant.rounding == "nearest" and not isinstance(variant.specs[0].format, Int)
    if variant.scheme.is_packed:
        return "mx" if is_nearest_fp8 else "rounded mx"
    if not is_nearest_fp8:
        return "rounded"
    return "per tensor" if variant.scheme.is_global else "per block"


def _variants(*families):
    return [variant for variant in catalogue.CASTS if _family(variant) in families]


PER_TENSOR = _with_the_catalogue(
    _variants("per tensor"),
    _with_sums("one element", ARRAY, both_ways(TENSOR), (1, 1)),
    _with_sums("round the ring", ARRAY, both_ways(TENSOR, E5M2), (2000, 128)),
    _example("transposed", ARRAY, both_ways(TENSOR)[1:], (67, 200), F16),
    _example("ragged", ARRAY, both_ways(TENSOR, E5M2), (130, 321), F32),
    _example("two row dimensions", ARRAY, one_way(TENSOR), (5, 3, 1001), F32, Dims(0, 2, 1)),
    _with_sums("batches", ARRAY, both_ways(TENSOR), (3, 9, 8, 2, 50), dims=BATCHES),
    _with_sums("one way", ARRAY, one_way(TENSOR, E5M2), (72, 192), F16),
)

_CROSSED_BLOCKS = CastSpec(E5M2, BLOCK, transposed=True), CastSpec(E4M3, BLOCK, contracts_rows=True, power_of_two=True)
PER_BLOCK = _with_the_catalogue(
    _variants("per block"),
    _with_sums("strips", ARRAY, both_ways(BLOCK), (300, 520)),  # Each block goes round its ring.
    _example("squares", ARRAY, both_ways(SQUARE), (130, 321), F32),
    _with_sums("rows", ARRAY, both_ways(ROW, E5M2, power_of_two=True), (192, 200), F16),
    _example("crossed", ARRAY, _CROSSED_BLOCKS, (67, 129)),
    _example("one element", ARRAY, both_ways(SQUARE, power_of_two=True)[1:], (1, 1)),
    _example("given blocks", ARRAY, (both_ways(BLOCK)[0], both_ways(SQUARE)[1]), (130, 200), given=True),
    _with_sums("batches", ARRAY, both_ways(BLOCK), (2, 3, 50, 2, 128), dims=BATCHES),
    _example("layer norm", LAYER_NORM, both_ways(BLOCK), (192, 200)),
    _example("rms norm rows", RMS_NORM, both_ways(ROW), (67, 200), F32),
    _example("swiglu", SWIGLU, both_ways(BLOCK, power_of_two=True), (130, 200)),
    _with_sums("swiglu gradient", SWIGLU_BACKWARD, both_ways(BLOCK), (130, 256)),
    _example("geglu gradient rows", gradient_of("geglu"), both_ways(ROW), (67, 200), F32),
    # These two need the most registers.
    _with_sums("gelu gradient", gradient_of("gelu"), both_ways(BLOCK), (67, 200)),
    _with_sums("geglu gradient", gradient_of("geglu"), both_ways(BLOCK), (67, 128), F16),
    _example("squares of a norm", LAYER_NORM, (both_ways(SQUARE)[0], both_ways(BLOCK)[1]), (130, 130)),
    _with_sums("blocks across parts", gradient_of("reglu"), both_ways(BLOCK), (67, 100)),
)

MICROSCALED = _with_the_catalogue(
    _variants("mx"),
    _with_sums("aligned", ARRAY, both_ways(MX), (256, 384)),  # Each block goes round its ring.
    _with_sums("ragged", ARRAY, both_ways(MX, E5M2), (130, 70), F32),
    _example("crossed", ARRAY, crossed(both_ways(MX)), (128, 161), F16),
    _example("one element", ARRAY, both_ways(MX)[1:], (1, 1)),
    _with_sums("along columns", ARRAY, one_way(MX), (67, 256)),
    _example("one direction twice", ARRAY, (both_ways(MX)[1], crossed(both_ways(MX, E5M2))[1]), (128, 128)),
    _with_sums("batches", ARRAY, both_ways(MX), (2, 2, 64, 2, 128), dims=BATCHES),
    _with_sums("ragged batches", ARRAY, both_ways(MX), (2, 3, 11, 2, 50), dims=BATCHES),
    _example("layer norm", LAYER_NORM, both_ways(MX), (70, 100)),
    _with_sums("rms norm", RMS_NORM, both_ways(MX), (128, 200), F32),
    _example("swiglu", SWIGLU, both_ways(MX), (130, 200)),
    _example("gelu", Activation("gelu"), crossed(both_ways(MX)), (256, 128), F16),
    _with_sums("swiglu gradient", SWIGLU_BACKWARD, both_ways(MX, E5M2), (128, 256)),
    _with_sums("silu gradient", gradient_of("silu"), both_ways(MX), (67, 200), F32),
    _with_sums("blocks across parts", gradient_of("reglu"), both_ways(MX), (67, 100)),
    _with_sums("parts that fill a tile together", SWIGLU_BACKWARD, both_ways(MX)[1:], (67, 64)),
)

ROUNDED_MX = _with_the_catalogue(
    _variants("rounded mx"),
    _example("stochastic", ARRAY, both_ways(MX, E4M3, "stochastic"), (70, 130)),
    _example("stochastic crossed", ARRAY, crossed(both_ways(MX, E5M2, "stochastic")), (128, 70), F32),
    _example("stochastic gradient", SWIGLU_BACKWARD, both_ways(MX, E5M2, "stochastic")),
)


def _without_division(variant):
    """At a given scale or at powers of two, so that no division can tip a rounding."""
    if variant.scheme.is_global:
        return dataclasses.replace(variant, given=True)
    return dataclasses.replace(variant, specs=tuple(spec._replace(power_of_two=True) for spec in variant.specs))


def _rounded(name, formula, scheme, format, rounding="nearest"):
    return Example(_without_division(CastVariant(name, formula, both_ways(scheme, format, rounding))))


ROUNDED = _with_the_catalogue(
    map(_without_division, _variants("rounded")),
    _rounded("tensor", ARRAY, TENSOR, Int(8)),
    _rounded("tensor, unsigned", ARRAY, TENSOR, Int(7, signed=False)),
    _rounded("tensor, half up", RMS_NORM, TENSOR, Int(4), "half_up"),
    _rounded("tensor, stochastic", ARRAY, TENSOR, Int(8), "stochastic"),
    _rounded("tensor, stochastic FP8", SWIGLU_BACKWARD, TENSOR, E5M2, "stochastic"),
    _rounded("row", SWIGLU, ROW, Int(8)),
    _rounded("row, norm", LAYER_NORM, ROW, Int(8)),
    _rounded("row, half up", ARRAY, ROW, Int(8, bound_at="edge"), "half_up"),
    _rounded("row, stochastic", SWIGLU_BACKWARD, ROW, Int(8), "stochastic"),
    _rounded("row, stochastic FP8", ARRAY, ROW, E4M3, "stochastic"),
    _rounded("strip", SWIGLU_BACKWARD, BLOCK, Int(8)),
    _rounded("strip, stochastic", SWIGLU, BLOCK, Int(8), "stochastic"),
    _rounded("strip, stochastic FP8", SWIGLU_BACKWARD, BLOCK, E4M3, "stochastic"),
    _rounded("square", ARRAY, SQUARE, Int(8)),
    _rounded("square, stochastic", ARRAY, SQUARE, E4M3, "stochastic"),
)

# The casts above run the amax kernels first, and `test_activations.py` writes values out.
_NO_CODES = {variant.name: Example(variant) for variant in _variants("amax", "wide")}
WITHOUT_CODES = Examples({}, {name: each for name, each in _NO_CODES.items() if each.variant.known_amax is None})
# The catalogue's skipped pass shares its kernel with one of these.
UNLESS_KNOWN = {name: each for name, each in _NO_CODES.items() if each.variant.known_amax == 0}
TRANSPOSES = {variant.specs[0].format: variant for variant in _variants("transpose")}
