"""Follows the inputs of a traced program, to find those that only quantized products read, as their weight."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from pallas_te._walker import IDENTITIES, Scope, Walker
from pallas_te.numerics.frozen import Layout
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.weights.frozen import weight_p


class WeightUse(NamedTuple):
    """How a product reads its weight. `state` has the input that is the scaling state, if there is a state."""

    quantizer: Quantizer
    layout: Layout
    state: tuple[int | None, ...]


def weights(program: Jaxpr) -> dict[int, WeightUse]:
    """The inputs that have just one kind of use, by position. Constants are numbered after the arguments."""
    arguments, walker = len(program.invars), _Uses()
    walker.walk(program, range(arguments), constants=range(arguments, arguments + len(program.constvars)))
    uses = collections.defaultdict(set)
    for index, use in walker.found:
        uses[index].add(use)
    found = {}
    for index, (use, *other_uses) in uses.items():
        if index is not None and use is not None and not other_uses:
            found[index] = use
    return found


class _Uses(Walker[int, tuple[int | None, WeightUse | None]]):
    """A value's fact is the input that it is, or is one layer of. A finding is a read: as a weight, or otherwise."""

    def visit(
        self, equation: JaxprEqn, operands: list[int | None], scope: Scope
    ) -> tuple[JaxprEqn, Sequence[int | None]]:
        if equation.primitive.name in IDENTITIES:
            return equation, operands
        if equation.primitive is weight_p:
            weight, *state = operands
            self.found.append(
                (weight, WeightUse(equation.params["quantizer"], equation.params["layout"], tuple(state)))
            )
        else:
            self.found += [(index, None) for index in operands]
        return equation, [None] * len(equation.outvars)

    def merged(self, first: int | None, second: int | None) -> None:
        self.found += [(first, None), (second, None)]
