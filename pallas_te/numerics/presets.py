"""The recipes that have names."""

import dataclasses

from pallas_te.numerics.formats import E2M1, E4M3, E5M2, Format, Int, check_count, check_flag
from pallas_te.numerics.recipe import Algorithm, Matmul, Quantizer, Recipe
from pallas_te.numerics.scheme import BLOCK, MX, NV_BLOCK, NV_SQUARE, SQUARE


def CurrentScaling(*, forward_format: Format = E4M3, gradient_format: Format = E5M2, recast: bool = False) -> Recipe:
    """One scale a tensor, from the amax it has now. Accumulates fast forward, precisely backward.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> CurrentScaling().dlhs.lhs
    Quantizer(format=E5M2)
    """
    return _fast_forward(Quantizer(forward_format), Quantizer(gradient_format), recast)


def DelayedScaling(
    *,
    history: int = 1024,
    margin: int = 0,
    algorithm: Algorithm = "max",
    forward_format: Format = E4M3,
    gradient_format: Format = E5M2,
    recast: bool = False,
) -> Recipe:
    """One scale a tensor, from the amaxes of earlier steps, so that a cast takes one pass.

    The layers keep the history and `with_scaling_state` moves it. Values beyond its amax saturate.

    Args:
      history: How many optimizer steps to remember.
      margin: As in `Quantizer`.
      algorithm: As in `Quantizer`.
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.
    """
    check_count("history", history, 1)
    value = Quantizer(forward_format, history=history, margin=margin, algorithm=algorithm)
    return _fast_forward(value, dataclasses.replace(value, format=gradient_format), recast)


def RowwiseScaling(
    *, forward_format: Format = E4M3, gradient_format: Format = E4M3, power_of_two: bool = False, recast: bool = False
) -> Recipe:
    """A scale for each row of a product's left operand and each column of its right one.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      power_of_two: As in `Quantizer`.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.
    """
    value = Quantizer(forward_format, "row", power_of_two=power_of_two)
    return _fast_forward(value, dataclasses.replace(value, format=gradient_format), recast)


def BlockScaling(
    *, forward_format: Format = E4M3, gradient_format: Format = E4M3, power_of_two: bool = False, recast: bool = False
) -> Recipe:
    """DeepSeek-V3's recipe: 1 x 128 blocks for activations and gradients, 128 x 128 for weights.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      power_of_two: As in `Quantizer`.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> BlockScaling(power_of_two=True).forward.rhs
    Quantizer(format=E4M3, granularity=(128, 128), power_of_two=True)
    """
    value = Quantizer(forward_format, BLOCK.granularity, power_of_two=power_of_two)
    weight = dataclasses.replace(value, granularity=SQUARE.granularity)
    gradient = dataclasses.replace(value, format=gradient_format)
    return Recipe(Matmul(value, weight), Matmul(gradient, weight), Matmul(gradient, value), recast=recast)


def MXFP8(*, forward_format: Format = E4M3, gradient_format: Format = E4M3, recast: bool = False) -> Recipe:
    """An E8M0 scale, a power of two, for each 32 values along the contraction. Blackwell's tensor cores apply them.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> MXFP8().forward.rhs
    Quantizer(format=E4M3, granularity=(1, 32), power_of_two=True)
    """
    value, gradient = Quantizer(forward_format, MX.granularity), Quantizer(gradient_format, MX.granularity)
    return Recipe(Matmul(value, value), Matmul(gradient, value), Matmul(gradient, value), recast=recast)


def NVFP4(
    *,
    square_weights: bool = True,
    hadamard: bool = True,
    stochastic: bool = True,
    four_over_six: bool = False,
    recast: bool = False,
) -> Recipe:
    """E2M1 codes, an E4M3 scale for each 16 along the contraction, and a float32 scale a tensor. For Blackwell.

    Args:
      square_weights: Scale weights in 16 x 16 blocks, so that both passes multiply by the same values.
      hadamard: As in `Matmul`, for the weight's gradient.
      stochastic: Round incoming gradients stochastically. The backward pass then needs a key.
      four_over_six: As in `Quantizer`, for every operand that is rounded to nearest.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> NVFP4().dlhs.lhs
    Quantizer(format=E2M1, granularity=(1, 16), rounding='stochastic')
    """
    check_flag("square_weights", square_weights)
    check_flag("stochastic", stochastic)
    value = Quantizer(E2M1, NV_BLOCK.granularity, four_over_six=four_over_six)
    weight = dataclasses.replace(value, granularity=NV_SQUARE.granularity) if square_weights else value
    gradient = Quantizer(E2M1, NV_BLOCK.granularity, rounding="stochastic") if stochastic else value
    wgrad = Matmul(gradient, value, hadamard=hadamard)
    return Recipe(Matmul(value, weight), Matmul(gradient, weight), wgrad, recast=recast)


def Int8(*, stochastic: bool = False, weight_gradient: bool = False, recast: bool = False) -> Recipe:
    """int8, with a scale for each row of a product's left operand and each column of its right one.

    Args:
      stochastic: Round incoming gradients stochastically, so that small ones count on average. It needs a key.
      weight_gradient: Quantize the product that gives the weight's gradient too. It sums over all
        tokens, so one large token sets the scale of the rest, and by default it stays wide.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> Int8(stochastic=True).dlhs.lhs
    Quantizer(format=Int(8), granularity='row', rounding='stochastic')
    """
    check_flag("stochastic", stochastic)
    check_flag("weight_gradient", weight_gradient)
    value = Quantizer(Int(8), "row")
    backward = Matmul(dataclasses.replace(value, rounding="stochastic") if stochastic else value, value)
    return Recipe(Matmul(value, value), backward, backward if weight_gradient else None, recast=recast)


def _fast_forward(value: Quantizer, gradient: Quantizer, recast: bool) -> Recipe:
    backward = Matmul(gradient, value, "precise")
    return Recipe(Matmul(value, value, "fast"), backward, backward, recast=recast)
