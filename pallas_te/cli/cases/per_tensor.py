"""The tile kernel's cases: casts with one scale, current or delayed, alone and behind a formula."""

import dataclasses
import math
from collections.abc import Iterator

import jax

from pallas_te.cli.cases.common import (
    F32,
    LARGE,
    LARGE_ELEMENTS,
    NORMS,
    SMALL,
    Case,
    Outputs,
    activated,
    case_name,
    normed,
    outputs,
    plain,
    variants,
)
from pallas_te.cli.inputs import Random, noise_for
from pallas_te.cli.tolerances import Tolerance, exact, neighbouring_codes
from pallas_te.kernels import stream
from pallas_te.kernels.cast import per_tensor
from pallas_te.kernels.expression import Expression, Request
from pallas_te.kernels.target import H100_SMS, Target
from pallas_te.numerics.formats import E4M3, E5M2, WIDE_DTYPES, Format
from pallas_te.numerics.formulas import ACTIVATIONS, Activation


def cases(on_gpu: bool) -> list[Case]:
    return [*_casts(on_gpu), *_activations(on_gpu), *_norms(on_gpu)]


def sweep(kind: str, value: Expression, request: Request, scale: float | None = None) -> Case:
    """A cast works out its scale from an amax, unless it is given one or its input is codes already."""
    first = next(iter(value.matrices.values()))
    scalars = {}
    if scale is not None:
        scalars["scale"] = Random((), F32, scale, 0 if request.rounding == "half_up" else scale / 20)  # Keeps the ties.
    elif request.format is not None and first.dtype in WIDE_DTYPES:
        # As many partials as the amax kernel would leave: few and many are read in different ways.
        blocks = 2 * H100_SMS if math.prod(first.shape) >= LARGE_ELEMENTS else 1
        scalars["amax"] = Random((stream.amax_slots(blocks),), F32, 4.0, 0.25)
    noise = {name: noise_for(value) for name in request.stochastic}

    def call(target: Target, value: Expression, scalars: dict[str, jax.Array], noise: per_tensor.Noises) -> Outputs:
        return outputs(**per_tensor.sweep(target, value, request, **scalars, noise=noise)._asdict())

    # A GPU's division is approximate, so a scale that the kernel derives can be an ulp off.
    codes = exact if value.array is not None and "amax" not in scalars else neighbouring_codes
    tolerances: dict[str, Tolerance] = {"plain": codes, "transposed": codes}
    if value.array is not None:
        tolerances |= {"amax": exact, "wide": exact}
    return Case(case_name(kind, first.dtype, first.shape), (value, scalars, noise), call, tolerances)


def _casts(on_gpu: bool) -> Iterator[Case]:
    # The explicit scales put the largest code at 3 deviations, so some values saturate.
    kinds = {
        "amax": (Request(amax=True), None),
        "cast plain": (Request(format=E4M3, plain=True), None),
        "cast transposed": (Request(format=E5M2, transposed=True), E5M2.max / 3),
        "cast both, column sums": (Request(format=E5M2, plain=True, transposed=True, column_sums=True), None),
        "cast both, explicit scale": (Request(format=E4M3, plain=True, transposed=True, amax=True), E4M3.max / 3),
        "delayed cast one way": (Request(format=E4M3, plain=True, amax=True), E4M3.max / 3),
        "delayed cast, column sums": (_delayed(E5M2, column_sums=True), E5M2.max / 3),
    }
    for turn, (kind, (request, scale)) in enumerate(kinds.items()):
        for dtype, shape in variants(on_gpu, turn, (2, *SMALL) if turn % 2 else SMALL, LARGE):
            yield sweep(kind, plain(Random(shape, dtype)), request, scale)
    for format, shape in ((E4M3, SMALL), (E5M2, (1, 1)), (E5M2, LARGE))[: 3 if on_gpu else 1]:
        yield sweep("transpose", plain(Random.codes(shape, format)), Request(format=format, transposed=True))


def _delayed(format: Format, column_sums: bool = False) -> Request:
    """Delayed scaling casts at a given scale, and finds the amax on the way."""
    return Request(format=format, plain=True, transposed=True, amax=True, column_sums=column_sums)


def _activations(on_gpu: bool) -> Iterator[Case]:
    for turn, name in enumerate(ACTIVATIONS):
        for step, shape in enumerate((SMALL, LARGE) if on_gpu else (SMALL,)):
            dtype = WIDE_DTYPES[(turn + step) % len(WIDE_DTYPES)]
            forward, backward = activated(Activation(name), dtype, shape)
            yield sweep(f"{name} cast", forward, Request(format=E4M3, plain=True, transposed=True))
            request = Request(format=E5M2, plain=True, transposed=True, column_sums=True)
            yield sweep(f"{name} backward cast", backward, request)
            if shape == (LARGE if on_gpu else SMALL):
                yield sweep(f"{name} delayed cast", forward, _delayed(E4M3), E4M3.max / 3)
                yield sweep(f"{name} backward delayed cast", backward, _delayed(E5M2, True), E5M2.max / 3)
            if name == "swiglu":  # These differ from the casts only in what does not depend on the formula.
                yield sweep(f"{name} amax", forward, Request(amax=True))
                yield sweep(f"{name} backward amax", backward, Request(amax=True))
                yield sweep(f"{name} backward wide", backward, Request(wide=dtype))
                yield sweep(f"{name} backward delayed cast, no sums", backward, _delayed(E5M2), E5M2.max / 3)
                yield sweep(f"{name} backward cast, no sums", backward, dataclasses.replace(request, column_sums=False))
                yield from _one_way(name, forward)


def _norms(on_gpu: bool) -> Iterator[Case]:
    for turn, norm in enumerate(NORMS):
        for dtype, shape in variants(on_gpu, turn, SMALL, LARGE):
            value = normed(norm, dtype, shape)
            yield sweep(f"{norm.name} cast", value, Request(format=E4M3, plain=True, transposed=True))
            yield sweep(f"{norm.name} delayed cast", value, _delayed(E4M3), E4M3.max / 3)
            yield from _one_way(norm.name, value)


def one_way_training(on_gpu: bool) -> Iterator[Case]:
    """On Blackwell training needs no transposed codes either, so every activation and gradient is cast one way."""
    request, scale = Request(format=E5M2, plain=True, column_sums=True), E5M2.max / 3
    delayed, shape = dataclasses.replace(request, amax=True), LARGE if on_gpu else SMALL
    gradients = {"gradient": plain(Random(shape, WIDE_DTYPES[0]))}
    for turn, name in enumerate(ACTIVATIONS):
        forward, gradients[f"{name} backward"] = activated(
            Activation(name), WIDE_DTYPES[turn % len(WIDE_DTYPES)], shape
        )
        if on_gpu and name != "swiglu":  # That one is checked on every chip.
            yield from _one_way(name, forward)
    for kind, value in gradients.items():
        if on_gpu or kind in ("gradient", "swiglu backward"):
            yield sweep(f"{kind} one-way cast", value, request)
            yield sweep(f"{kind} one-way delayed cast", value, delayed, scale)
    kind, value = "swiglu backward one-way", gradients["swiglu backward"]
    yield sweep(f"{kind} cast, no sums", value, dataclasses.replace(request, column_sums=False))
    yield sweep(f"{kind} delayed cast, no sums", value, dataclasses.replace(delayed, column_sums=False), scale)


def _one_way(kind: str, value: Expression) -> Iterator[Case]:
    """Inference needs no transposed codes."""
    yield sweep(f"{kind} one-way cast", value, Request(format=E4M3, plain=True))
    yield sweep(f"{kind} one-way delayed cast", value, Request(format=E4M3, plain=True, amax=True), E4M3.max / 3)
