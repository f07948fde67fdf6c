"""Numbers the products of a traced program, and finds the parameter that each multiplies by.

Following the data needs no help from the layers, so it serves NNX, Linen and plain functions alike.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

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
    loops: tuple[Loop, ...]
    scope: str


type Origins = Sequence[Origin | None]


def numbered(program: Any, origins: Origins) -> tuple[Any, list[Site]]:
    """`program`, a closed jaxpr, with its products numbered from 1; and those products."""
    sites: list[Site] = []
    return _rewritten(program, origins, (), sites)[0], sites


def _joined(origins: Origins) -> Origin | None:
    known = [origin for origin in origins if origin is not None]
    if len(known) < len(origins):
        return None
    return Origin(frozenset().union(*(o.names for o in known)), frozenset().union(*(o.depths for o in known)))


def _open(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _rewritten(program: Any, inputs: Origins, loops: tuple[Loop, ...], sites: list[Site]) -> tuple[Any, Origins]:
    jaxpr, equations = _open(program), []
    found: dict[Any, Origin | None] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> Origins:
        return [Origin() if isinstance(variable, core.Literal) else found.get(variable) for variable in variables]

    for equation in jaxpr.eqns:
        operands, params = read(equation.invars), dict(equation.params)
        results: Origins = [_joined(operands)] * len(equation.outvars)
        if equation.primitive is site_p:
            sites.append(Site(operands[0], operands[1], loops, str(equation.source_info.name_stack)))
            params["site"] = len(sites)
        elif equation.primitive.name == "cond":
            inside = *loops, Loop(None)
            params["branches"] = tuple(_rewritten(b, operands[1:], inside, sites)[0] for b in params["branches"])
        elif equation.primitive.name == "scan":
            sliced = []
            for origin, outer, inner in zip(operands, equation.invars, _open(params["jaxpr"]).invars, strict=True):
                if origin is not None and inner.aval.shape != outer.aval.shape:
                    origin = origin._replace(depths=origin.depths | {len(loops)})
                sliced.append(origin)
            inside = *loops, Loop(params["length"], params["reverse"])
            params["jaxpr"] = _rewritten(params["jaxpr"], sliced, inside, sites)[0]
        elif key := next((key for key in ("jaxpr", "call_jaxpr") if _is_call(equation, params.get(key))), None):
            params[key], results = _rewritten(params[key], operands, loops, sites)
        found |= zip(equation.outvars, results, strict=True)
        equations.append(equation.replace(params=params))
    rewritten = jaxpr.replace(eqns=equations)
    return (rewritten if jaxpr is program else program.replace(jaxpr=rewritten)), read(jaxpr.outvars)


def _is_call(equation: Any, program: Any) -> bool:
    """Whether the equation just passes its operands to `program`, as `jit`, `checkpoint` and `shard_map` do."""
    jaxpr = _open(program)
    if not isinstance(jaxpr, core.Jaxpr):
        return False
    return (len(jaxpr.invars), len(jaxpr.outvars)) == (len(equation.invars), len(equation.outvars))
