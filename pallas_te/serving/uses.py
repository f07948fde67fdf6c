"""Follows the inputs of a traced program, to find those that only quantized products read, as their weight."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from pallas_te.numerics.frozen import Layout
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.weights.frozen import weight_p

# Primitives that return their operands unchanged, except perhaps for their sharding.
_IDENTITIES = {"sharding_constraint", "reshard", "pvary", "stop_gradient", "name", "optimization_barrier"}
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "shard_map", "scan", "custom_jvp_call", "custom_vjp_call"}

type Inputs = Sequence[int | None]  # For each variable, the input that it is, or is one layer of.


class WeightUse(NamedTuple):
    """How a product reads its weight. `state` has the input that is the scaling state, if there is a state."""

    quantizer: Quantizer
    layout: Layout
    state: tuple[int | None, ...]


def weights(program: Any) -> dict[int, WeightUse]:
    """The inputs that have just one kind of use, by position. Constants are numbered after the arguments."""
    uses: dict[int | None, set[WeightUse | None]] = collections.defaultdict(set)
    variables = [*program.jaxpr.invars, *program.jaxpr.constvars]
    _follow(program.jaxpr, dict(zip(variables, range(len(variables)), strict=True)), uses)
    found = {}
    for index, (use, *other_uses) in uses.items():
        if index is not None and use is not None and not other_uses:
            found[index] = use
    return found


def _follow(jaxpr: Any, found: dict[Any, int | None], uses: dict[int | None, set[WeightUse | None]]) -> Inputs:
    def read(variables: Sequence[Any]) -> Inputs:
        return [None if isinstance(variable, core.Literal) else found.get(variable) for variable in variables]

    def enter(program: Any, operands: Inputs) -> Inputs:
        inner = getattr(program, "jaxpr", program)
        return _follow(inner, dict(zip(inner.invars, operands, strict=True)), uses)

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, list(read(equation.invars))
        results: Inputs = []
        other_reads: Inputs = []
        if equation.primitive is weight_p:
            weight, *state = operands
            uses[weight].add(WeightUse(params["quantizer"], params["layout"], tuple(state)))
        elif name in _IDENTITIES:
            results = operands
        elif name in _CALLS:
            results = enter(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], operands)
        elif name == "cond":
            other_reads = [result for branch in params["branches"] for result in enter(branch, operands[1:])]
        elif name == "while":
            start, carried = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            enter(params["cond_jaxpr"], operands[:start] + operands[carried:])
            other_reads = [*enter(params["body_jaxpr"], operands[start:]), *operands[carried:]]
        else:
            other_reads = operands
        for index in other_reads:
            uses[index].add(None)
        found |= zip(equation.outvars, results, strict=False)
    return read(jaxpr.outvars)
