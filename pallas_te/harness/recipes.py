"""The preset recipes by name, and the matmuls that they run."""

from collections.abc import Iterator

from pallas_te.kernels.matmul.config import MnMajor
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.target import Chip
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.presets import MXFP8, NVFP4, BlockScaling, CurrentScaling, DelayedScaling, Int8, RowwiseScaling
from pallas_te.numerics.recipe import Matmul, Recipe

RECIPES = {
    "current": CurrentScaling(),
    "delayed": DelayedScaling(),
    "rowwise": RowwiseScaling(),
    "block": BlockScaling(),
    "mxfp8": MXFP8(),
    "int8": Int8(),
    "nvfp4": NVFP4(),
}


def lacks(recipe: Recipe, chip: Chip, int8: bool) -> str | None:
    """What a GPU's tensor cores would need for `recipe`, given its chip and whether it multiplies `int8`."""
    if chip != "blackwell" and recipe.has_two_level_scales:
        return "four-bit products"
    if chip != "blackwell" and any(quantizer.scheme.is_packed for quantizer in recipe.quantizers):
        return "MX scales"
    if not int8 and any(quantizer.format.dtype == INT8 for quantizer in recipe.quantizers):
        return "int8 products"
    return None


def products(sizes: tuple[int, ...], dtype: str, bias: bool, recipe: Recipe, chip: Chip) -> Iterator[GemmKey]:
    """Those of a dense layer's three matmuls that one of `RECIPES` quantizes."""
    tokens, inputs, outputs = sizes

    def key(how: Matmul | None, mnk: tuple[int, ...], out: str, mn_major: MnMajor, bias: bool = False) -> GemmKey:
        assert how is not None and how.lhs is not None and how.rhs is not None
        # In wgrad x goes first, to give the weight's layout.
        lhs, rhs = (how.rhs, how.lhs) if mn_major[0] else (how.lhs, how.rhs)
        formats = lhs.format.dtype.name, rhs.format.dtype.name
        # Only Blackwell reads codes as the tensors lie, and only with a global scale. Other casts put K last.
        stored = mn_major if chip == "blackwell" and rhs.scheme.is_global else (False, False)
        m, n, k = mnk
        return GemmKey(1, m, n, k, *formats, out, how.accumulation, bias, lhs.scheme.of_gemm(rhs.scheme).name, *stored)

    yield key(recipe.forward, (tokens, outputs, inputs), dtype, (False, True), bias)
    yield key(recipe.dlhs, (tokens, inputs, outputs), dtype, (False, False))
    if recipe.drhs is None:
        return
    yield key(recipe.drhs, (inputs, outputs, tokens), dtype, (True, True))
    if dtype != "float32":  # wgrad has the weight's own dtype, which may be float32.
        yield key(recipe.drhs, (inputs, outputs, tokens), "float32", (True, True))
