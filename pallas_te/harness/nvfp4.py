"""The catalogue's NVFP4 casts, a line each."""

import functools
from collections.abc import Iterator
from typing import Any

from pallas_te.harness.sizes import BF16, BLOCKS, F16, F32, FEW_BLOCKS, TILES, WHOLE, all_dtypes, dtype_in_turn, once
from pallas_te.harness.variants import CastVariant, both_ways, crossed
from pallas_te.kernels.cast.spec import CastSpec, CastSpecs, plain_and_rotated
from pallas_te.numerics.formats import E2M1
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Identity, Norm
from pallas_te.numerics.rounding import Rounding
from pallas_te.numerics.scheme import NV_BLOCK, NV_SQUARE


def _for_training(rounding: Rounding) -> CastSpecs:
    along_features, over_tokens = both_ways(NV_BLOCK, E2M1, rounding)
    return along_features, over_tokens._replace(rotated=True)


# What the preset makes of a layer's three tensors.
INPUT, GRADIENT, WEIGHT = _for_training("nearest"), _for_training("stochastic"), both_ways(NV_SQUARE, E2M1)

_check_only = functools.partial(CastVariant, bench=())


def with_four_over_six(specs: CastSpecs) -> CastSpecs:
    return tuple(spec._replace(four_over_six=True) for spec in specs)


def _arrays() -> Iterator[CastVariant]:
    array, batched = Identity(), FEW_BLOCKS.small_batched()

    def timed(name: str, specs: CastSpecs, **options: Any) -> CastVariant:
        return CastVariant(name, array, specs, bench_name=f"array {name}", **options)

    yield timed("nvfp4 amax", plain_and_rotated(), sizes=all_dtypes(BF16, BLOCKS), job="amax")
    yield _check_only("nvfp4 amax along rows", array, plain_and_rotated(False), all_dtypes(F32, batched), job="amax")
    yield timed("nvfp4 cast", INPUT, sizes=all_dtypes(BF16, BLOCKS) + once(F16, WHOLE))
    yield timed("nvfp4 stochastic cast", GRADIENT, sizes=all_dtypes(BF16, FEW_BLOCKS))
    yield timed("nvfp4 square cast", WEIGHT, sizes=all_dtypes(F32, BLOCKS))
    yield timed("nvfp4 four-over-six cast", with_four_over_six(INPUT), sizes=all_dtypes(BF16, FEW_BLOCKS))
    yield _check_only("nvfp4 four-over-six square cast", array, with_four_over_six(WEIGHT), all_dtypes(F16, FEW_BLOCKS))
    yield _check_only("nvfp4 cast, column sums", array, GRADIENT, all_dtypes(F32, batched), column_sums=True)
    yield _check_only("nvfp4 cast, not rotated", array, both_ways(NV_BLOCK, E2M1), all_dtypes(F16, FEW_BLOCKS))
    yield _check_only("nvfp4 one-way cast", array, INPUT[:1], all_dtypes(BF16, FEW_BLOCKS))
    yield _check_only("nvfp4 cast rotated along rows", array, (INPUT[0]._replace(rotated=True),), once(BF16, BLOCKS))
    yield _check_only("nvfp4 cast crossed", array, crossed(GRADIENT), all_dtypes(BF16, FEW_BLOCKS))
    yield _check_only("nvfp4 square cast crossed", array, crossed(WEIGHT), all_dtypes(F32, FEW_BLOCKS))
    yield timed("nvfp4 transpose", (CastSpec(E2M1, transposed=True),), sizes=once(E2M1.dtype, TILES), job="transpose")


def _norms() -> Iterator[CastVariant]:
    for norm, dtype in ((Norm(centred=False), BF16), (Norm(centred=True, zero_centered=True), F16)):
        sizes = all_dtypes(dtype, FEW_BLOCKS)
        yield CastVariant(f"{norm.name} nvfp4 amax", norm, plain_and_rotated(), sizes, job="amax")
        yield CastVariant(f"{norm.name} nvfp4 cast", norm, INPUT, sizes)
        yield _check_only(f"{norm.name} nvfp4 one-way cast", norm, INPUT[:1], sizes)
        yield _check_only(f"{norm.name} nvfp4 cast crossed", norm, crossed(INPUT), once(dtype, FEW_BLOCKS))


def _activations() -> Iterator[CastVariant]:
    """SwiGLU stands for all the activations in `bench`."""
    for turn, name in enumerate(ACTIVATIONS):
        forward, backward = Activation(name), ActivationGradient(Activation(name))
        line = CastVariant if name == "swiglu" else _check_only
        dtype = BF16 if name == "swiglu" else dtype_in_turn(turn)
        sizes, whole = once(dtype, FEW_BLOCKS), once(dtype, FEW_BLOCKS.with_whole_blocks())
        yield line(f"{name} nvfp4 amax", forward, plain_and_rotated(), sizes, job="amax")
        yield line(f"{name} nvfp4 cast", forward, INPUT, sizes)
        yield line(f"{name} backward nvfp4 amax", backward, plain_and_rotated(), whole, job="amax")
        yield line(f"{name} backward nvfp4 cast", backward, GRADIENT, whole, column_sums=name != "swiglu")
        if name == "swiglu":
            yield _check_only(f"{name} nvfp4 one-way cast", forward, INPUT[:1], sizes)
            yield _check_only(f"{name} backward nvfp4 cast across parts", backward, GRADIENT, sizes)
        if name == "reglu":  # It is exact. With another formula, noise could tip a block from one scale to the other.
            yield _check_only(f"{name} nvfp4 four-over-six cast", forward, with_four_over_six(INPUT), sizes)
            yield _check_only(f"{name} backward nvfp4 four-over-six cast", backward, with_four_over_six(INPUT), whole)


CASTS = (*_arrays(), *_norms(), *_activations())
