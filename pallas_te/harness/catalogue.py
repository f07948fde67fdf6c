"""Every variant of every kernel, a line each. `check`, `bench`, `report` and the tests all read this list.

A new cast needs only `CastVariant(name, formula, specs)`. A case's name includes its dtype and shape, and `--seed`
hashes that name, so the `sizes` of a line that exists should stay as they are.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pallas_te.harness import nvfp4
from pallas_te.harness.sizes import (
    BF16,
    BLOCKS,
    F16,
    F32,
    FEW_BLOCKS,
    TILES,
    WHOLE,
    CheckSizes,
    Shapes,
    all_dtypes,
    dtype_in_turn,
    once,
)
from pallas_te.harness.variants import (
    ALL_CHIPS,
    CastVariant,
    Chips,
    MatmulVariant,
    NormVariant,
    both_ways,
    crossed,
    one_way,
)
from pallas_te.kernels.cast.spec import CastSpec, CastSpecs
from pallas_te.kernels.target import Chip
from pallas_te.numerics.formats import E4M3, E5M2, Format, Int
from pallas_te.numerics.formulas import (
    ACTIVATIONS,
    Activation,
    ActivationGradient,
    Formula,
    Identity,
    Norm,
    RotaryGradient,
)
from pallas_te.numerics.rounding import Rounding
from pallas_te.numerics.scheme import BLOCK, MX, NV_BLOCK, ROW, SQUARE, TENSOR, ScaleScheme
from pallas_te.numerics.tiling import Shape

INT = Int(8)
ARRAY, RMS_NORM, LAYER_NORM = Identity(), Norm(centred=False), Norm(centred=True, zero_centered=True)
SWIGLU = Activation("swiglu")
SWIGLU_BACKWARD = ActivationGradient(SWIGLU)

# Blackwell's matmul reads codes with a global scale either way round, so training there casts one way.
_HOPPER: Chips = ("hopper",)
_BLACKWELL: Chips = ("blackwell",)
# Delayed scaling casts at a given scale, and finds the amax on the way.
_DELAYED: dict[str, Any] = {"given": True, "find_amax": True}

_check_only = functools.partial(CastVariant, bench=())
_bench_only = functools.partial(CastVariant, sizes=CheckSizes())


def _crossed(scheme: ScaleScheme) -> CastSpecs:
    return crossed((both_ways(scheme, E5M2)[0], both_ways(scheme)[1]))


def _transposed(format: Format) -> CastSpecs:
    return (CastSpec(format, transposed=True),)


def _array(name: str, specs: CastSpecs, sizes: CheckSizes, **options: Any) -> CastVariant:
    """A cast of a plain array, which `bench` names as it names those of a formula."""
    return CastVariant(name, ARRAY, specs, sizes, bench_name=f"array {name}", **options)


def _arrays_with_a_global_scale() -> Iterator[CastVariant]:
    batched, e4m3, e5m2 = TILES.small_batched(), both_ways(TENSOR), both_ways(TENSOR, E5M2)
    yield CastVariant("amax", ARRAY, (), all_dtypes(BF16, TILES), job="amax")
    yield CastVariant("cast plain", ARRAY, one_way(TENSOR), all_dtypes(F16, batched))
    yield _bench_only("cast both", ARRAY, e4m3)
    yield _check_only("cast transposed", ARRAY, _transposed(E5M2), all_dtypes(F32, TILES), given=True)
    yield _check_only("cast both, column sums", ARRAY, e5m2, all_dtypes(BF16, batched), column_sums=True)

    delayed = functools.partial(CastVariant, given=True, find_amax=True)
    sizes, name = all_dtypes(F16, TILES), "array delayed cast"
    yield delayed("cast both, explicit scale", ARRAY, e4m3, sizes, bench=_HOPPER, bench_name=name)
    sizes, name = all_dtypes(F32, batched), "array one-way delayed cast"
    yield delayed("delayed cast one way", ARRAY, one_way(TENSOR), sizes, bench=_BLACKWELL, bench_name=name)
    yield delayed("delayed cast, column sums", ARRAY, e5m2, all_dtypes(BF16, TILES), column_sums=True, bench=())
    yield from _one_way_gradients("gradient", ARRAY, once(BF16, TILES))


def _amaxes_unless_known() -> Iterator[CastVariant]:
    """Delayed scaling's amax pass, which runs on the first step and is skipped on the others."""
    amax = functools.partial(_check_only, job="amax")
    yield amax("amax, known", ARRAY, (), once(BF16, TILES), known_amax=0.5)
    yield amax("amax, not known", ARRAY, (), all_dtypes(BF16, TILES), known_amax=0.0)
    for formula in (RMS_NORM, LAYER_NORM, SWIGLU, SWIGLU_BACKWARD):
        yield amax(f"{formula.name} amax, not known", formula, (), once(BF16, TILES), known_amax=0.0)


def _one_way_gradients(name: str, formula: Formula, sizes: CheckSizes) -> Iterator[CastVariant]:
    gradient = functools.partial(_check_only, column_sums=True, chips=_BLACKWELL)
    yield gradient(f"{name} one-way cast", formula, one_way(TENSOR, E5M2), sizes)
    yield gradient(f"{name} one-way delayed cast", formula, one_way(TENSOR, E5M2), sizes, **_DELAYED)


def _arrays_with_row_or_block_scales() -> Iterator[CastVariant]:
    batched, mixed = BLOCKS.small_batched(), (both_ways(BLOCK)[0], both_ways(SQUARE)[1])
    with_sums = functools.partial(_check_only, column_sums=True)
    yield _array("row amax", both_ways(ROW), all_dtypes(F32, BLOCKS), job="amax")
    yield _array("row cast", both_ways(ROW), all_dtypes(BF16, batched))
    yield with_sums("row cast, column sums", ARRAY, both_ways(ROW, E5M2, power_of_two=True), all_dtypes(F16, BLOCKS))
    yield _array("block cast", both_ways(BLOCK), all_dtypes(BF16, BLOCKS))
    specs = both_ways(BLOCK, E5M2, power_of_two=True)
    yield with_sums("block cast, column sums", ARRAY, specs, all_dtypes(F16, batched))
    yield _check_only("block cast one way", ARRAY, one_way(BLOCK), all_dtypes(F32, BLOCKS))
    yield _check_only("block cast crossed", ARRAY, _crossed(BLOCK), all_dtypes(BF16, batched))
    yield _array("square cast", both_ways(SQUARE), all_dtypes(F16, BLOCKS))
    yield _check_only("square cast one way", ARRAY, both_ways(SQUARE, power_of_two=True)[1:], all_dtypes(F32, batched))
    # These two serve blocks that continue on another device.
    yield _check_only("block amax", ARRAY, mixed, all_dtypes(BF16, BLOCKS), job="amax")
    yield _check_only("block cast, given amaxes", ARRAY, mixed, all_dtypes(F16, batched), given=True)


def _arrays_with_mx_scales() -> Iterator[CastVariant]:
    batched = FEW_BLOCKS.small_batched()
    yield _array("mx cast", both_ways(MX), all_dtypes(BF16, BLOCKS) + all_dtypes(F16, WHOLE))
    sizes = all_dtypes(F16, batched) + all_dtypes(F32, WHOLE)
    yield _check_only("mx cast, column sums", ARRAY, both_ways(MX, E5M2), sizes, column_sums=True)
    sizes = all_dtypes(F32, BLOCKS) + all_dtypes(BF16, WHOLE).gpu_only()
    yield _check_only("mx cast along rows", ARRAY, one_way(MX), sizes)
    sizes = all_dtypes(BF16, batched) + all_dtypes(F16, WHOLE).gpu_only()
    yield _check_only("mx cast over rows", ARRAY, both_ways(MX)[1:], sizes)
    yield _check_only("mx cast crossed", ARRAY, _crossed(MX), all_dtypes(F16, BLOCKS) + all_dtypes(F32, WHOLE))
    sizes = all_dtypes(F32, batched) + all_dtypes(BF16, WHOLE)
    yield _array("E4M3 stochastic mx cast", both_ways(MX, E4M3, "stochastic"), sizes)


def _arrays_in_int8_or_other_roundings() -> Iterator[CastVariant]:
    # With the weight's gradient left wide, only weights are cast both ways.
    yield _bench_only("array int8 one-way row cast", ARRAY, one_way(ROW, INT))
    yield _bench_only("array int8 stochastic one-way row cast", ARRAY, one_way(ROW, INT, "stochastic"))
    yield _array("int8 cast", both_ways(TENSOR, INT), all_dtypes(BF16, TILES), bench=_HOPPER)
    yield _array("int8 one-way cast", one_way(TENSOR, INT), all_dtypes(F32, TILES), bench=_BLACKWELL)
    yield _array("int8 row cast", both_ways(ROW, INT), all_dtypes(BF16, BLOCKS))
    yield _array("int8 block cast", both_ways(BLOCK, INT), all_dtypes(F16, BLOCKS))

    # At a given scale, or a power of two, these can be compared byte for byte.
    exact, batched = functools.partial(_check_only, given=True), TILES.batched()
    unsigned = Int(7, signed=False)  # It is stored as int8 too, but floors, and clips at zero.
    yield exact("int8 cast, given scale", ARRAY, both_ways(TENSOR, INT), all_dtypes(F16, batched))
    yield exact("int8 unsigned cast", ARRAY, both_ways(TENSOR, unsigned), all_dtypes(BF16, TILES))
    yield exact("int8 half-up cast", ARRAY, both_ways(TENSOR, INT, "half_up"), all_dtypes(F32, TILES))
    yield exact("int8 stochastic cast", ARRAY, both_ways(TENSOR, INT, "stochastic"), all_dtypes(BF16, batched))
    yield exact("E4M3 stochastic cast", ARRAY, both_ways(TENSOR, E4M3, "stochastic"), all_dtypes(F16, TILES))
    specs = both_ways(BLOCK, INT, "half_up", power_of_two=True)
    yield _check_only("int8 half-up block cast", ARRAY, specs, all_dtypes(F16, BLOCKS))

    yield from _with_a_derived_scale("array int8 half-up", INT, "half_up")
    yield _bench_only("array int8 half-up row cast", ARRAY, both_ways(ROW, INT, "half_up"))
    yield _bench_only("array int8 half-up block cast", ARRAY, both_ways(BLOCK, INT, "half_up"))
    yield from _with_a_derived_scale("array int8 stochastic", INT, "stochastic")
    yield _array("int8 stochastic row cast", both_ways(ROW, INT, "stochastic"), all_dtypes(F32, BLOCKS.batched()))
    yield _bench_only("array int8 stochastic block cast", ARRAY, both_ways(BLOCK, INT, "stochastic"))
    yield from _with_a_derived_scale("array E5M2 stochastic", E5M2, "stochastic")
    yield _bench_only("array E5M2 stochastic row cast", ARRAY, both_ways(ROW, E5M2, "stochastic"))
    yield _array("E5M2 stochastic block cast", both_ways(BLOCK, E5M2, "stochastic"), all_dtypes(BF16, BLOCKS))


def _with_a_derived_scale(name: str, format: Format, rounding: Rounding) -> Iterator[CastVariant]:
    yield _bench_only(f"{name} cast", ARRAY, both_ways(TENSOR, format, rounding), bench=_HOPPER)
    yield _bench_only(f"{name} one-way cast", ARRAY, one_way(TENSOR, format, rounding), bench=_BLACKWELL)


def _transposes() -> Iterator[CastVariant]:
    def sizes(format: Format, *shapes: Shape) -> CheckSizes:
        return CheckSizes(on_gpu=tuple((format.dtype, shape) for shape in shapes))

    def interpreted(format: Format) -> CheckSizes:
        return CheckSizes(interpreted=((format.dtype, TILES.small),))

    transpose = functools.partial(CastVariant, "transpose", ARRAY, job="transpose")
    yield transpose(_transposed(E4M3), interpreted(E4M3) + sizes(E4M3, TILES.small))
    yield transpose(_transposed(E5M2), sizes(E5M2, (1, 1), TILES.large), bench=())
    yield transpose(_transposed(INT), interpreted(INT) + sizes(INT, *TILES), bench_name="transpose int8")


def _norm_outputs(norm: Norm, dtype: np.dtype, mx_shapes: Shapes) -> Iterator[CastVariant]:
    name, tiles, blocks = norm.name, all_dtypes(dtype, TILES), all_dtypes(dtype, BLOCKS)
    yield CastVariant(f"{name} cast", norm, both_ways(TENSOR), tiles, bench=_HOPPER)
    yield CastVariant(f"{name} delayed cast", norm, both_ways(TENSOR), tiles, bench=_HOPPER, **_DELAYED)
    yield CastVariant(f"{name} one-way cast", norm, one_way(TENSOR), tiles, bench=_BLACKWELL)
    yield CastVariant(f"{name} one-way delayed cast", norm, one_way(TENSOR), tiles, bench=_BLACKWELL, **_DELAYED)
    yield CastVariant(f"{name} row amax", norm, both_ways(ROW), blocks, job="amax")
    yield CastVariant(f"{name} row cast", norm, both_ways(ROW), blocks)
    yield CastVariant(f"{name} block cast", norm, both_ways(BLOCK), blocks)
    yield _check_only(f"{name} one-way block cast", norm, one_way(BLOCK), blocks)
    yield CastVariant(f"{name} mx cast", norm, both_ways(MX), all_dtypes(dtype, mx_shapes))
    yield _check_only(f"{name} one-way mx cast", norm, one_way(MX), all_dtypes(dtype, mx_shapes))
    yield _bench_only(f"{name} int8 one-way row cast", norm, one_way(ROW, INT))


class _ActivationSizes(NamedTuple):
    """An activation's variants take one dtype each, and on a GPU some take a second."""

    tiles_twice: CheckSizes
    tiles_delayed: CheckSizes
    tiles: CheckSizes
    blocks: CheckSizes
    mx: CheckSizes
    # A gated gradient is cast as it is computed only if no block runs from one part into the next.
    whole_blocks: CheckSizes
    whole_mx: CheckSizes

    @classmethod
    def of(cls, activation: Activation) -> "_ActivationSizes":
        turn = list(ACTIVATIONS).index(activation.name)
        dtype, second_dtype = dtype_in_turn(turn), dtype_in_turn(turn + 1)
        small, large = ((dtype, TILES.small),), ((second_dtype, TILES.large),)
        blocks, is_gated = BLOCKS if activation == SWIGLU else FEW_BLOCKS, activation.parts > 1
        return cls(
            tiles_twice=CheckSizes(small, small + large),
            tiles_delayed=CheckSizes(small, large),
            tiles=once(dtype, TILES),
            blocks=once(dtype, blocks),
            mx=once(dtype, FEW_BLOCKS),
            whole_blocks=once(dtype, blocks.with_whole_blocks() if is_gated else blocks),
            whole_mx=once(dtype, FEW_BLOCKS.with_whole_blocks() if is_gated else FEW_BLOCKS),
        )


def _activation(activation: Activation) -> Iterator[CastVariant]:
    """SwiGLU stands for all the activations in `bench`, and wherever the formula makes no difference."""
    name, gradient, sizes = activation.name, ActivationGradient(activation), _ActivationSizes.of(activation)
    e4m3, e5m2 = both_ways(TENSOR), both_ways(TENSOR, E5M2)
    # ReLU is exact. With another formula, noise in an amax could double a power-of-two scale.
    blocks = both_ways(BLOCK, power_of_two=name == "relu")
    if activation == SWIGLU:
        forward = functools.partial(CastVariant, bench=ALL_CHIPS)
        two_way = functools.partial(CastVariant, bench=_HOPPER)
        single = functools.partial(CastVariant, sizes=sizes.tiles_twice, bench=_BLACKWELL)
        yield from _one_way_gradients(f"{name} backward", gradient, sizes.tiles)
    else:
        forward = two_way = _check_only
        single = functools.partial(_check_only, sizes=sizes.tiles.gpu_only(), chips=_BLACKWELL)
        yield from _one_way_gradients(f"{name} backward", gradient, sizes.tiles.gpu_only())
    yield two_way(f"{name} cast", activation, e4m3, sizes.tiles_twice)
    yield two_way(f"{name} delayed cast", activation, e4m3, sizes.tiles_delayed, **_DELAYED)
    yield single(f"{name} one-way cast", activation, one_way(TENSOR))
    yield single(f"{name} one-way delayed cast", activation, one_way(TENSOR), **_DELAYED)
    yield forward(f"{name} row amax", activation, both_ways(ROW), sizes.blocks, job="amax")
    yield forward(f"{name} row cast", activation, both_ways(ROW), sizes.blocks)
    yield forward(f"{name} block cast", activation, blocks, sizes.blocks)
    yield forward(f"{name} mx cast", activation, both_ways(MX), sizes.mx)
    yield forward(f"{name} backward row amax", gradient, both_ways(ROW), sizes.blocks, job="amax")

    with_sums = functools.partial(_check_only, column_sums=True)
    yield with_sums(f"{name} backward cast", gradient, e5m2, sizes.tiles_twice)
    yield with_sums(f"{name} backward delayed cast", gradient, e5m2, sizes.tiles_delayed, **_DELAYED)
    yield with_sums(f"{name} backward row cast", gradient, both_ways(ROW), sizes.blocks)
    yield with_sums(f"{name} backward block cast", gradient, blocks, sizes.whole_blocks)
    yield with_sums(f"{name} backward mx cast", gradient, both_ways(MX), sizes.whole_mx)


def _more_of_swiglu() -> Iterator[CastVariant]:
    sizes = _ActivationSizes.of(SWIGLU)
    yield CastVariant("swiglu amax", SWIGLU, (), sizes.tiles_twice, job="amax")
    yield _check_only("swiglu one-way block cast", SWIGLU, one_way(BLOCK), sizes.blocks)
    yield _check_only("swiglu one-way mx cast", SWIGLU, one_way(MX), sizes.mx)
    yield _check_only("swiglu mx cast crossed", SWIGLU, _crossed(MX), sizes.mx)
    yield _check_only("swiglu int8 cast", SWIGLU, both_ways(TENSOR, INT), all_dtypes(F16, TILES))
    yield CastVariant("swiglu int8 one-way row cast", SWIGLU, one_way(ROW, INT), all_dtypes(BF16, BLOCKS))
    yield _check_only("swiglu wide", SWIGLU, (), all_dtypes(BF16, TILES), job="wide")


def _more_of_swiglus_gradient() -> Iterator[CastVariant]:
    def backward(name: str, specs: CastSpecs, sizes: CheckSizes, **options: Any) -> CastVariant:
        """`bench` times a layer with no bias, so its names need not say that there are no sums."""
        name = f"swiglu backward {name}"
        bench_name = name.removesuffix(", no sums").removesuffix(" across parts")
        return CastVariant(name, SWIGLU_BACKWARD, specs, sizes, bench_name=bench_name, **options)

    sizes, two_way, single = _ActivationSizes.of(SWIGLU), both_ways(TENSOR, E5M2), one_way(TENSOR, E5M2)
    aligned = once(F32, Shapes((128, 128), WHOLE.large))
    yield backward("amax", (), sizes.tiles_twice, job="amax")
    yield backward("wide", (), sizes.tiles_twice, job="wide", bench=())
    yield backward("cast, no sums", two_way, sizes.tiles_twice, bench=_HOPPER)
    yield backward("delayed cast, no sums", two_way, sizes.tiles_twice, bench=_HOPPER, **_DELAYED)
    yield backward("one-way cast, no sums", single, sizes.tiles, chips=_BLACKWELL)
    yield backward("one-way delayed cast, no sums", single, sizes.tiles, chips=_BLACKWELL, **_DELAYED)
    yield backward("row cast, no sums", both_ways(ROW), sizes.blocks)
    yield backward("block cast, no sums", both_ways(BLOCK), sizes.whole_blocks)
    yield backward("block cast across parts", both_ways(BLOCK), sizes.blocks, bench=())
    yield backward("mx cast, no sums", both_ways(MX, E5M2), aligned, bench=())
    yield backward("mx cast across parts", both_ways(MX), sizes.mx)
    yield backward("int8 one-way row cast", one_way(ROW, INT), CheckSizes())
    yield backward("int8 stochastic one-way row cast", one_way(ROW, INT, "stochastic"), CheckSizes())
    yield backward("int8 stochastic row cast", both_ways(ROW, INT, "stochastic"), all_dtypes(F16, BLOCKS), bench=())
    yield backward("E5M2 stochastic cast", both_ways(TENSOR, E5M2, "stochastic"), all_dtypes(F32, TILES), bench=())
    yield backward("E4M3 stochastic mx cast", both_ways(MX, E4M3, "stochastic"), sizes.whole_mx, bench=())


def _rotary_gradient() -> Iterator[CastVariant]:
    """A layer fuses it only in bf16, and only with these casts."""
    sizes, single, two_way = (
        once(BF16, Shapes((70, 1536), (16390, 4608))),
        one_way(TENSOR, E5M2),
        both_ways(TENSOR, E5M2),
    )

    def line(name: str, specs: CastSpecs = (), **options: Any) -> CastVariant:
        return CastVariant(f"rotary backward {name}", RotaryGradient(), specs, sizes, **options)

    yield line("amax", job="amax")
    yield line("amax, not known", job="amax", known_amax=0.0, bench=())
    yield line("wide", job="wide", bench=())  # For shards that cut through blocks.
    for suffix, sums in (("", {}), (", column sums", {"column_sums": True, "bench": ()})):
        yield line(f"cast{suffix}", two_way, **{"bench": _HOPPER} | sums)
        yield line(f"delayed cast{suffix}", two_way, **{"bench": _HOPPER} | _DELAYED | sums)
        yield line(f"one-way cast{suffix}", single, **{"bench": _BLACKWELL} | sums)
        yield line(f"one-way delayed cast{suffix}", single, **{"bench": _BLACKWELL} | _DELAYED | sums)
        yield line(f"block cast{suffix}", both_ways(BLOCK), **sums)
        yield line(f"mx cast{suffix}", both_ways(MX), **sums)
    yield line("one-way block cast", one_way(BLOCK), bench=())
    yield line("one-way mx cast", one_way(MX), bench=())


CASTS = (
    *_arrays_with_a_global_scale(),
    *_amaxes_unless_known(),
    *_arrays_with_row_or_block_scales(),
    *_arrays_with_mx_scales(),
    *_arrays_in_int8_or_other_roundings(),
    *_transposes(),
    *_norm_outputs(RMS_NORM, BF16, WHOLE),
    _check_only("rms_norm int8 cast", RMS_NORM, both_ways(TENSOR, INT), all_dtypes(F16, TILES)),
    # An int8 layer writes its input out for the weight's gradient, which stays wide.
    _check_only("rms_norm wide", RMS_NORM, (), all_dtypes(F32, TILES), job="wide"),
    *_norm_outputs(LAYER_NORM, F16, FEW_BLOCKS),
    _check_only("layer_norm int8 row cast", LAYER_NORM, both_ways(ROW, INT), all_dtypes(F32, BLOCKS)),
    *(variant for name in ACTIVATIONS for variant in _activation(Activation(name))),
    *_more_of_swiglu(),
    *_more_of_swiglus_gradient(),
    *_rotary_gradient(),
    *nvfp4.CASTS,
)

NORMS = {
    norm: (
        NormVariant(norm, "forward"),
        NormVariant(norm, "amax"),
        NormVariant(norm, "statistics"),
        NormVariant(norm, "backward"),
        NormVariant(norm, "backward add"),
    )
    for norm in (RMS_NORM, LAYER_NORM)
}


class MatmulVariants(NamedTuple):
    """Each has a kernel of its own in every tile configuration: FP8 with a global scale, floats with more, and int8."""

    tensor: tuple[MatmulVariant, ...]
    tiled: tuple[MatmulVariant, ...]
    int8: tuple[MatmulVariant, ...]


_TILED = tuple(MatmulVariant("precise", scheme) for scheme in (ROW, SQUARE, BLOCK))
_INT8 = tuple(MatmulVariant("precise", scheme, int8=True) for scheme in (TENSOR, ROW, BLOCK, SQUARE))
# Blackwell's kernel has one accumulation, and takes codes with a global scale as they lie. The first three of
# these are a dense layer's products.
_ORIENTED = (
    MatmulVariant("fast", mn_major=(False, True)),
    MatmulVariant("precise"),
    MatmulVariant("precise", mn_major=(True, True)),
    MatmulVariant("precise", mn_major=(True, False)),
)
_ORIENTED_INT8 = tuple(
    MatmulVariant("precise", int8=True, mn_major=variant.mn_major) for variant in _ORIENTED if any(variant.mn_major)
)
MATMULS: dict[Chip, MatmulVariants] = {
    "hopper": MatmulVariants(
        tensor=(MatmulVariant("fast"), MatmulVariant("precise")),
        tiled=(MatmulVariant("fast", ROW), *_TILED),
        int8=_INT8,
    ),
    "blackwell": MatmulVariants(
        tensor=_ORIENTED,
        tiled=(*_TILED, MatmulVariant("precise", MX), MatmulVariant("precise", NV_BLOCK)),
        int8=(*_INT8, *_ORIENTED_INT8),
    ),
}
