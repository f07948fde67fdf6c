"""`numerics_report`: runs one step, and adds up what the products say of their casts."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pallas_te.diagnostics import sites
from pallas_te.diagnostics.report import TENSORS, NumericsReport, Row
from pallas_te.diagnostics.sites import Loop, Origin, Site
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops.product import observe
from pallas_te.ops.product.observe import Measures
from pallas_te.ops.weights.precast import names_of

# What one run of a product measured: for each of its three tensors, each cast.
type Call = Sequence[Sequence[Measures]]


def numerics_report(loss: Callable[..., jax.Array], parameters: Any, *batch: Any) -> NumericsReport:
    """Takes the gradient of `loss` once, and reports what each quantized product's casts did.

    It sees any product that the gradient reaches: in layers, converted models and plain ops, under `jit`,
    `scan` and `checkpoint`, and on a mesh. Nothing is updated. Call it outside any JAX transformation.

    Args:
      loss: Called as `loss(parameters, *batch)`, it returns a scalar.
      parameters: Linen variables, an NNX module or state, or any pytree. A product is named for its kernel's path.
      *batch: Pytrees of arrays.

    Returns:
      A `NumericsReport`, with the layers in the order of the forward pass.

    >>> import pallas_te as te
    >>> x, parameters = jnp.array([[1.0, 1e-6]]), {"kernel": jnp.ones((2, 3))}
    >>> row = numerics_report(lambda p, x: te.dense(x, p["kernel"]).sum(), parameters, x).rows[0]
    >>> row.layer, row.tensor, row.amax, row.flushed
    ('kernel', 'activation', 1.0, 0.5)
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((parameters, batch))):
        raise TypeError("numerics_report runs a step and reads the results, so call it outside jit, grad and vmap.")
    calls: dict[int, dict[tuple[int, ...], list[Call]]] = collections.defaultdict(dict)
    recipes: dict[int, Recipe] = {}

    def listen(site: int, place: tuple[int, ...], recipe: Recipe, call: Call) -> None:
        recipes[site] = recipe
        calls[site].setdefault(place, []).append(call)

    with observe.listener(listen):
        program, result = jax.make_jaxpr(loss, return_shape=True)(parameters, *batch)
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(f"loss must return one floating-point scalar, got {result}.")
    origins = [Origin(frozenset({"/".join(names_of(path))})) for path, _ in jax.tree.leaves_with_path(parameters)]
    program, found = sites.numbered(program, [*origins, *[None] * len(jax.tree.leaves(batch))])
    leaves = jax.tree.leaves((parameters, batch))
    floats = tuple(
        index for index, leaf in enumerate(leaves) if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jnp.floating)
    )
    if floats:
        gradient = jax.grad(lambda *leaves: jaxpr_as_fun(program)(*leaves)[0], floats)
        jax.block_until_ready(jax.jit(gradient)(*leaves))
        jax.effects_barrier()
    if not calls:
        raise ValueError(
            "The gradient of loss reaches no quantized product, so there is nothing to report. "
            "Give the model a recipe, and pass its parameters as the second argument."
        )

    rows: list[Row] = []
    uses = collections.Counter[str]()
    for number, site in [*enumerate(found, 1), (0, Site(None, None, {}, ""))]:
        if number in calls:
            name = _name(site)
            uses[name] += 1
            if uses[name] > 1:
                name += f" #{uses[name]}"
            rows += _rows(name, site, recipes[number], list(calls[number].values()))
    return NumericsReport(tuple(rows))


def _weight(site: Site) -> Origin | None:
    return next((origin for origin in (site.rhs, site.lhs) if origin is not None and origin.names), None)


def _name(site: Site) -> str:
    weight = _weight(site)
    if weight is None:
        return site.scope or "product"
    return " + ".join(sorted(weight.names)) or "kernel"


def _rows(name: str, site: Site, recipe: Recipe, shards: list[list[Call]]) -> Iterator[Row]:
    """A row for each tensor of each of the layers that `scan` stacks here."""
    weight = _weight(site)
    by_layer = _by_layer(site.loops, weight.depths if weight else frozenset(), shards)
    activation, kernel, gradient = TENSORS
    lhs, rhs = (kernel if origin is not None and origin is weight else activation for origin in (site.lhs, site.rhs))
    for index, calls in sorted(by_layer.items()):
        for position, (tensor, formats) in enumerate(zip((lhs, rhs, gradient), _formats(recipe), strict=True)):
            if casts := [_figures(measures) for measures in zip(*(call[position] for call in calls), strict=True)]:
                layer = f"{name}{list(index)}" if index else name
                yield Row(layer, tensor, formats, *map(float, np.max(casts, axis=0)))


def _by_layer(
    loops: dict[int, Loop], depths: frozenset[int], shards: list[list[Call]]
) -> dict[tuple[int, ...], list[Call]]:
    """Groups the calls by their iteration of the loops at `depths`."""
    lengths = [loop.length or 0 for loop in loops.values()]
    if not depths or not all(lengths):  # Under a `cond`, the calls do not show which iterations made them.
        return {(): [call for calls in shards for call in calls]}
    groups = collections.defaultdict(list)
    for calls in shards:
        for count, call in enumerate(reversed(calls)):  # The backward pass comes to the last iteration first.
            iterations = np.unravel_index(count * math.prod(lengths) // len(calls), lengths)
            index = []
            for (depth, loop), length, iteration in zip(loops.items(), lengths, map(int, iterations), strict=True):
                if depth in depths:
                    index.append(length - 1 - iteration if loop.reverse else iteration)
            groups[tuple(index)].append(call)
    return groups


def _formats(recipe: Recipe) -> list[str]:
    """The formats of x, the weight and dy."""
    roles = (
        (("forward", "lhs"), ("drhs", "rhs")),
        (("forward", "rhs"), ("dlhs", "rhs")),
        (("dlhs", "lhs"), ("drhs", "lhs")),
    )
    quantizers = [[getattr(getattr(recipe, product), side, None) for product, side in role] for role in roles]
    return [", ".join(dict.fromkeys(repr(quantizer.format) for quantizer in pair if quantizer)) for pair in quantizers]


def _figures(measures: Sequence[Measures]) -> tuple[float, float, float, float]:
    """One cast's amax, shares flushed and saturated, and error, over all its shards and calls."""
    amax, nonzero, flushed, saturated, squares, squared_errors = np.array(measures, np.float64).T
    if not np.isfinite(amax).all():
        return amax.max(), math.nan, math.nan, math.nan
    count, energy = max(nonzero.sum(), 1), (squares * amax**2).sum()
    error = math.sqrt((squared_errors * amax**2).sum() / energy) if energy else 0.0
    return amax.max(), flushed.sum() / count, saturated.sum() / count, error
