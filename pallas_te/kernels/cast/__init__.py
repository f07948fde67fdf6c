"""One pass over an `Expression`: `cast` makes its codes, `measure` its row or block amaxes, and `sweep` the rest.

Behind these functions are four kernels, `per_tensor`, `per_block`, `mx` and `nvfp4`, and their one `twin` in plain
`jnp`. A fifth, `gather`, permutes the rows of an array as it casts them.
"""

import functools
import itertools
import math

import jax

from pallas_te.kernels.cast import mx, nvfp4, per_block, per_tensor, twin
from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.expression import Expression, SweepRequest, SweepResults
from pallas_te.kernels.target import Target


@functools.partial(jax.jit, static_argnums=(0, 2), static_argnames=("specs", "find_amax", "column_sums"), inline=True)
def cast(
    target: Target,
    value: Expression,
    specs: CastSpecs,
    *,
    amaxes: Amaxes | None = None,
    scale: jax.Array | None = None,
    noise: Noises | None = None,
    find_amax: bool = False,
    column_sums: bool = False,
) -> CastResult:
    """Reads `value`'s arrays once, and makes the codes of every spec.

    Args:
      target: What runs.
      value: The tensor.
      specs: The codes to make. Each pair must satisfy `can_share_a_pass`.
      amaxes: For each spec, what its scales come from. Rows need `measure`'s result. Blocks find their own amaxes if
        given `None`, and MX blocks take only `None`. A global scale takes a vector of partial amaxes, the same for
        each spec. Two-level scales take such a vector too, from after any rotation, or each group's amax.
      scale: For a global scale, in place of `amaxes`: the float32 multiplier. With neither, the scale is 1.
        A value with groups takes only this, with an entry for each.
      noise: For each spec that rounds stochastically.
      find_amax: With a global scale, also find the value's amax, as delayed scaling does.
      column_sums: Also sum the value over batch and rows, as a bias gradient does.
    """
    nothing = (None,) * len(specs)
    amaxes, noise = amaxes or nothing, noise or nothing
    _check(specs, amaxes, noise, uses_global_options=scale is not None or find_amax)
    if value.groups is not None and (column_sums or (specs[0].scheme.is_global and amaxes[0] is not None)):
        raise ValueError("A value with groups has no column sums, and takes its global scales as `scale`.")
    if _takes_twin(target, value):
        return twin.cast(value, specs, amaxes, scale, noise, find_amax, column_sums)
    if specs[0].scheme.is_global:
        return per_tensor.cast(target, value, specs, amaxes[0], scale, noise, find_amax, column_sums)
    if specs[0].scheme.is_two_level:
        return nvfp4.cast(target, value, specs, amaxes, noise, column_sums)
    if specs[0].scheme.is_packed:
        return mx.cast(target, value, specs, noise, column_sums)
    return per_block.cast(target, value, specs, amaxes, noise, column_sums)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def measure(target: Target, value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """The amaxes that each spec's row or block scales would come from, in `Tiling`'s kernel layout.

    For two-level scales it is the tensor's amax after any rotation, as `SweepResults` has an amax.
    """
    if _takes_twin(target, value):
        return twin.measure(value, specs)
    return (nvfp4 if specs[0].scheme.is_two_level else per_block).measure(target, value, specs)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def sweep(
    target: Target, value: Expression, request: SweepRequest, known_amax: jax.Array | None = None
) -> SweepResults:
    """Writes the value out, or reduces it, without a cast.

    A positive `known_amax` is returned as the amax, and the kernel then reads nothing. A `lax.cond` around the kernel
    would make the host wait for its predicate.
    """
    if known_amax is not None and request != SweepRequest(amax=True):
        raise ValueError(f"known_amax skips the whole pass, so ask for the amax alone. Got {request}.")
    if value.groups is not None and request.column_sums:
        raise ValueError("A value with groups has no column sums: its unused bands hold anything.")
    if _takes_twin(target, value):
        return twin.sweep(value, request, known_amax)
    return per_tensor.sweep(target, value, request, known_amax)


def can_share_a_pass(first: CastSpec, second: CastSpec) -> bool:
    """Whether one kernel makes both specs. With a global scale it makes one set of codes in each orientation."""
    if first.scheme.is_global or second.scheme.is_global:
        mirrored = second._replace(contracts_rows=first.contracts_rows, transposed=not second.transposed)
        return first == mirrored
    return first.scheme.scale_dtype == second.scheme.scale_dtype


def _takes_twin(target: Target, value: Expression) -> bool:
    return target.backend == "xla" or not math.prod(value.shape)  # An empty tensor leaves nothing to launch.


def _check(specs: CastSpecs, amaxes: Amaxes, noise: Noises, uses_global_options: bool) -> None:
    if not all(can_share_a_pass(*pair) for pair in itertools.combinations(specs, 2)):
        raise ValueError(f"No kernel makes all of {specs} in one pass.")
    for spec, amax, words in zip(specs, amaxes, noise, strict=True):
        scheme = spec.scheme
        if spec.is_stochastic and words is None:
            raise ValueError(f"{spec} rounds stochastically, and was given no noise.")
        if scheme.needs_power_of_two and not spec.power_of_two:
            raise ValueError(f"MX scales are stored as exponents, so every cast needs power_of_two, got {spec}.")
        if uses_global_options and not scheme.is_global:
            raise ValueError(f"scale and find_amax are for one scale a tensor, got {spec}.")
        if amax is None and (scheme.is_per_row or scheme.is_two_level):
            raise ValueError(f"{spec} needs the amaxes that `measure` finds.")
        # Mosaic cannot take a scalar's bits, which a global power of two would need.
        if amax is not None and (scheme.needs_power_of_two or (scheme.is_global and spec.power_of_two)):
            raise ValueError(f"The kernel for {spec} takes no amaxes.")
