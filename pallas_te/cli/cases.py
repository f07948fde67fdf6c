"""What `check` runs: every kernel, on shapes that end in the middle of a tile.

The interpreter gets each kernel once, with the dtypes taking turns. A GPU gets more variants,
and also sizes at which every block goes round its ring of buffers many times.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.cli.inputs import Random
from pallas_te.cli.tolerances import FLOAT32_NOISE, Close, Tolerance, accumulator_noise, exact, neighbouring_codes
from pallas_te.cli.workloads import ACCUMULATIONS
from pallas_te.kernels import matmul, stream, tiles, tuning
from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.matmul_config import TILE_K, Problem, candidates
from pallas_te.kernels.target import H100_SMS, Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import E4M3, E5M2, FORMATS, WIDE_DTYPES
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Norm
from pallas_te.numerics.recipe import Accumulation
from pallas_te.sharding import norms

type Outputs = dict[str, jax.Array]
type Shape = tuple[int, ...]

_BF16, _F16, _F32 = WIDE_DTYPES
_MATRIX = Dims(0, 1, 1)
_SMALL, _LARGE = (70, 100), (16390, 4100)
_LARGE_ELEMENTS = _LARGE[0] * _LARGE[1]
_ROW_WIDTHS = (100, 1000, 4100)  # 16 rows a step, 4 and 1.
_TOO_WIDE = 60001  # For a block's shared memory, in any dtype.


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a kernel.

    Attributes:
      name: What it is, with its dtype and shape.
      inputs: Pytrees of `Random`.
      call: Takes a target and the inputs, and returns arrays by name.
      tolerances: By output. The rest are `Close()`.
      reference: Takes the inputs. The default is `call` on the twins.
    """

    name: str
    inputs: tuple[Any, ...]
    call: Callable[..., Outputs]
    tolerances: Mapping[str, Tolerance] = dataclasses.field(default_factory=dict)
    reference: Callable[..., Outputs] | None = None


def all_cases(target: Target) -> list[Case]:
    """The cases that suit `target`."""
    on_gpu = target.backend == "pallas"
    return [*_casts(on_gpu), *_activations(on_gpu), *_norms(on_gpu), *_matmuls(on_gpu)]


def _name(kind: str, dtype: Any, shape: Shape) -> str:
    return f"{kind} {np.dtype(dtype).name} {'x'.join(map(str, shape))}"


def _outputs(**arrays: jax.Array | None) -> Outputs:
    """Drops what was not asked for. How an amax is split into partials is the kernel's business."""
    return {name: scaling.amax_of(x) if name == "amax" else x for name, x in arrays.items() if x is not None}


def _variants(on_gpu: bool, turn: int, small: Shape, large: Shape) -> list[tuple[np.dtype, Shape]]:
    dtype = WIDE_DTYPES[turn % len(WIDE_DTYPES)]
    return [*((each, small) for each in WIDE_DTYPES), (dtype, large)] if on_gpu else [(dtype, small)]


def _sweep(kind: str, value: Expression, request: Request, scale: float | None = None) -> Case:
    """A cast works out its scale from an amax, unless it is given one or its input is codes already."""
    first = next(iter(value.matrices.values()))
    scalars = {}
    if scale is not None:
        scalars["scale"] = Random((), _F32, scale, scale / 20)
    elif request.format is not None and first.dtype in WIDE_DTYPES:
        # As many partials as the amax kernel would leave: few and many are read in different ways.
        blocks = 2 * H100_SMS if math.prod(first.shape) >= _LARGE_ELEMENTS else 1
        scalars["amax"] = Random((stream.amax_slots(blocks),), _F32, 4.0, 0.25)

    def call(target: Target, value: Expression, scalars: dict[str, jax.Array]) -> Outputs:
        return _outputs(**tiles.sweep(target, value, request, **scalars)._asdict())

    # A GPU's division is approximate, so a scale that the kernel derives can be an ulp off.
    codes = exact if value.array is not None and "amax" not in scalars else neighbouring_codes
    tolerances: dict[str, Tolerance] = {"plain": codes, "transposed": codes}
    if value.array is not None:
        tolerances |= {"amax": exact, "wide": exact}
    return Case(_name(kind, first.dtype, first.shape), (value, scalars), call, tolerances)


def _expression(formula: Any, matrices: Any, per_row: Any = (), per_column: Any = ()) -> Expression:
    return Expression(matrices, dict(per_row), dict(per_column), formula, _MATRIX)


def _plain(x: Any) -> Expression:
    return Expression.of(x, Dims(len(x.shape) - 2, 1, 1))


def _casts(on_gpu: bool) -> Iterator[Case]:
    # The explicit scales put the largest code at 3 deviations, so some values saturate.
    kinds = {
        "amax": (Request(amax=True), None),
        "cast plain": (Request(format=E4M3, plain=True), None),
        "cast transposed": (Request(format=E5M2, transposed=True), E5M2.max / 3),
        "cast both, column sums": (Request(format=E5M2, plain=True, transposed=True, column_sums=True), None),
        "cast both, explicit scale": (Request(format=E4M3, plain=True, transposed=True, amax=True), E4M3.max / 3),
    }
    for turn, (kind, (request, scale)) in enumerate(kinds.items()):
        for dtype, shape in _variants(on_gpu, turn, (2, *_SMALL) if turn % 2 else _SMALL, _LARGE):
            yield _sweep(kind, _plain(Random(shape, dtype)), request, scale)
    for format, shape in ((E4M3, _SMALL), (E5M2, (1, 1)), (E5M2, _LARGE))[: 3 if on_gpu else 1]:
        yield _sweep("transpose", _plain(Random.codes(shape, format)), Request(format=format, transposed=True))


def _activations(on_gpu: bool) -> Iterator[Case]:
    for turn, name in enumerate(ACTIVATIONS):
        activation = Activation(name)
        for step, (rows, columns) in enumerate((_SMALL, _LARGE) if on_gpu else (_SMALL,)):
            dtype = WIDE_DTYPES[(turn + step) % len(WIDE_DTYPES)]
            z = {"z": Random((rows, activation.parts, columns), dtype)}
            forward = _expression(activation, z)
            backward = _expression(ActivationGradient(activation), z | {"dy": Random((rows, columns), dtype)})
            yield _sweep(f"{name} cast", forward, Request(format=E4M3, plain=True, transposed=True))
            request = Request(format=E5M2, plain=True, transposed=True, column_sums=True)
            yield _sweep(f"{name} backward cast", backward, request)
            if name == "swiglu":  # These differ from the casts only in what does not depend on the formula.
                yield _sweep(f"{name} amax", forward, Request(amax=True))
                yield _sweep(f"{name} backward wide", backward, Request(wide=dtype))


def _norm_inputs(norm: Norm, dtype: np.dtype, shape: Shape) -> tuple[Random, dict[str, Random], dict[str, Random]]:
    """The input, the parameters, and statistics like the input's."""
    parameters = {"scale": Random(shape[1:], dtype, 0.0 if norm.zero_centered else 1.0, 0.2)}
    statistics = {"rstd": Random(shape[:1], _F32, 1.0, 0.1)}
    if norm.centred:
        parameters["bias"], statistics["mean"] = Random(shape[1:], dtype), Random(shape[:1], _F32, 0.5, 0.1)
    return Random(shape, dtype, mean=0.5), parameters, statistics


def _norm_pair(kind: str, norm: Norm, dtype: np.dtype, shape: Shape, amax: bool, split: bool = False) -> list[Case]:
    """Forward and backward. Rows that are `split`, if only over one device, take the passes at any width."""
    x, parameters, statistics = _norm_inputs(norm, dtype, shape)
    axes = ("features",) if split else ()

    def manual(function: Callable[..., Any]) -> Callable[..., Any]:
        if not split:
            return function
        mesh = jax.sharding.Mesh(np.array(jax.local_devices(backend="cpu")[:1]), axes)
        return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)

    def forward(target: Target, x: jax.Array, parameters: Outputs) -> Outputs:
        y = manual(lambda x, p: norms.forward(target, norm, x, p, "amax" if amax else dtype, axes))(x, parameters)
        return _outputs(**y.statistics, y=y.wide, amax=y.amax)

    def backward(target: Target, *arrays: Any) -> Outputs:
        dx, gradients = manual(lambda x, dy, p, stats: norms.backward(target, norm, x, dy, p, stats, axes))(*arrays)
        return {"dx": dx} | {f"d{name}": gradient for name, gradient in gradients.items()}

    return [
        Case(_name(f"{kind} {'amax' if amax else 'forward'}", dtype, shape), (x, parameters), forward),
        Case(_name(f"{kind} backward", dtype, shape), (x, Random(shape, dtype), parameters, statistics), backward),
    ]


def _norms(on_gpu: bool) -> Iterator[Case]:
    for index, norm in enumerate((Norm(centred=False), Norm(centred=True, zero_centered=True))):
        for turn, width in enumerate(_ROW_WIDTHS, index):
            # Fewer rows of a wide norm, since each is a step of its own.
            small, large = (37 if width == min(_ROW_WIDTHS) else 5, width), (_LARGE_ELEMENTS // width | 1, width)
            for step, (dtype, shape) in enumerate(_variants(on_gpu, turn, small, large)):
                yield from _norm_pair(norm.name, norm, dtype, shape, amax=(turn + step) % 2 == 1)
        for dtype, shape in _variants(on_gpu, index, _SMALL, _LARGE):
            x, parameters, statistics = _norm_inputs(norm, dtype, shape)
            value = _expression(norm, {"x": x}, statistics, parameters)
            yield _sweep(f"{norm.name} cast", value, Request(format=E4M3, plain=True, transposed=True))
        kind = f"{norm.name} in passes"
        if on_gpu:
            yield from _norm_pair(kind, norm, WIDE_DTYPES[index], (1100, _TOO_WIDE), amax=not norm.centred)
        elif norm.centred:  # Rows too wide for a block would take the interpreter minutes.
            yield from _norm_pair(kind, norm, _BF16, (5, 100), amax=False, split=True)


@jax.jit
def _float32_product(lhs: jax.Array, rhs: jax.Array, scales: list[jax.Array], bias: jax.Array | None) -> Outputs:
    y = jnp.einsum("bmk,bnk->bmn", lhs, rhs, precision=lax.Precision.HIGHEST) * scales[0] * scales[1]
    return {"y": y if bias is None else y + bias.astype(_F32)}


def _matmul_reference(lhs: jax.Array, rhs: jax.Array, *rest: Any) -> Outputs:
    # Widened in a program of their own. If XLA saw the codes it would hand them to cuBLASLt,
    # which has the same short accumulator as the kernel.
    return _float32_product(lhs.astype(_F32), rhs.astype(_F32), *rest)


def _matmul(
    on_gpu: bool, turn: int, problem: Problem, config: tuning.Choice | None, accumulation: Accumulation
) -> Case:
    """Formats, result dtype and bias follow `turn`, with periods that share no factor."""
    pairs = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]
    lhs, rhs = (format.dtype.name for format in pairs[turn % len(pairs)])
    out = WIDE_DTYPES[turn % len(WIDE_DTYPES)].name
    return matmul_case(tuning.Case(*problem, lhs, rhs, out, accumulation, bool(turn % 2)), config, on_gpu)


def matmul_case(case: tuning.Case, choice: tuning.Choice | None, on_gpu: bool) -> Case:
    """One matmul, run as `choice` says or else as picked, against a float32 product."""
    batch, m, n, k = case.problem
    formats, dtype = [FORMATS[np.dtype(name)] for name in (case.lhs, case.rhs)], np.dtype(case.out)
    accumulation = cast(Accumulation, case.accumulation)
    operands = [Random.codes((batch, rows, k), format) for rows, format in zip((m, n), formats, strict=True)]
    scales = [Random((), _F32, 1 / x.deviation, 0.1 / x.deviation) for x in operands]
    bias = Random((n,), dtype, deviation=k**0.5) if case.bias else None

    def call(target: Target, lhs: jax.Array, rhs: jax.Array, scales: list[jax.Array], bias: Any) -> Outputs:
        return {"y": matmul.matmul(target, lhs, rhs, scales[0], scales[1], bias, dtype, accumulation, choice)}

    kind = f"matmul {accumulation} {choice or 'as picked'} {formats[0]}.{formats[1]}{' bias' if bias else ''}"
    noise = FLOAT32_NOISE + (accumulator_noise(k, accumulation) if on_gpu else 0)
    return Case(
        _name(kind, dtype, case.problem), (*operands, scales, bias), call, {"y": Close(noise)}, _matmul_reference
    )


def _matmuls(on_gpu: bool) -> Iterator[Case]:
    small, large = Problem(1, 250, 140, 200), Problem(1, 8190, 4100, 2000)
    configs = candidates(small._replace(k=TILE_K), sms=2)
    runs: list[tuple[Problem, tuning.Choice | None, Accumulation]] = []
    for index, config in enumerate(configs):
        if on_gpu:
            runs += [(problem, config, mode) for problem in (small, large) for mode in ACCUMULATIONS]
        else:
            runs.append((small, config, ACCUMULATIONS[index % 2]))
    split = functools.partial(dataclasses.replace, configs[-1])
    runs.append((Problem(2, 30, 70, 500), split(split_k=2), "precise"))
    if on_gpu:
        others = [(Problem(3, 250, 300, 16380), split(split_k=16)), (Problem(24, 1020, 1030, 1000), None)]
        others.append((Problem(1, 1, 4100, 4090), None))
        runs += [(*other, mode) for other, mode in itertools.product(others, ACCUMULATIONS)]
    # Skipping a turn now and then keeps the bias from always coming with one mode.
    return (_matmul(on_gpu, index + index // 4, *run) for index, run in enumerate(runs))
