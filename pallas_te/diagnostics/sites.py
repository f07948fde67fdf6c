"""Numbers the products of a traced program, and finds the parameter that each multiplies by.

Following the data needs no help from the layers, so it serves NNX, Linen and plain functions alike.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from pallas_te._walker import Scope, Walker
from pallas_te.ops.product.observe import site_p


class Loop(NamedTuple):
    """A `scan` around a product. A `cond` counts as a loop of unknown length."""

    length: int | None
    reverse: bool = False


class Origin(NamedTuple):
    """The parameters that a value is made of alone, and the depths of the loops that slice it from a stack."""

    names: frozenset[str] = frozenset()
    depths: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True)
class Site:
    """One product, with the origins of its operands. An operand that depends on the batch has `None`."""

    lhs: Origin | None
    rhs: Origin | None
    loops: dict[int, Loop]  # By their depth.
    scope: str


def numbered(program: Jaxpr, origins: Sequence[Origin | None]) -> tuple[Jaxpr, list[Site]]:
    """`program` with its products numbered from 1, and those products."""
    walker = _Sites()
    program, _ = walker.walk(program, origins)
    return program, walker.found


class _Sites(Walker[Origin, Site]):
    literal = Origin()

    def visit(
        self, equation: JaxprEqn, operands: list[Origin | None], scope: Scope
    ) -> tuple[JaxprEqn, Sequence[Origin | None]]:
        if equation.primitive is site_p:
            self.found.append(Site(operands[0], operands[1], _loops(scope), str(equation.source_info.name_stack)))
            equation = equation.replace(params={"site": len(self.found)})
        return equation, [_joined(operands)] * len(equation.outvars)

    def merged(self, first: Origin | None, second: Origin | None) -> Origin | None:
        return _joined([first, second])

    def sliced(self, fact: Origin, depth: int) -> Origin:
        return fact._replace(depths=fact.depths | {depth})

    def stacked(self, fact: Origin, depth: int) -> Origin:
        return fact._replace(depths=fact.depths - {depth})


def _loops(scope: Scope) -> dict[int, Loop]:
    loops = {}
    for depth, level in enumerate(scope):
        if level.name in ("scan", "cond"):
            loops[depth] = Loop(level.equation.params.get("length"), level.equation.params.get("reverse", False))
    return loops


def _joined(origins: Sequence[Origin | None]) -> Origin | None:
    known = [origin for origin in origins if origin is not None]
    if len(known) < len(origins):
        return None
    return Origin(frozenset().union(*(o.names for o in known)), frozenset().union(*(o.depths for o in known)))
