"""Finds the products of a traced program: which weight each has, how much work it is, and what keeps it wide."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from pallas_te._reverse_mode import is_selective
from pallas_te._walker import IDENTITIES, Scope, Walker
from pallas_te.conversion import gemm
from pallas_te.conversion.rules import Path
from pallas_te.ops.context import LEFT_WIDE

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "transpose"}
_SLICES = {"slice", "split", "unstack"}
_MOVES = {"copy", "device_put", "all_gather", "all_gather_invariant"}
# A weight that has been through these, or has been sliced, is still a weight.
_VIEWS = IDENTITIES | _RESHAPES | _MOVES | {"convert_element_type"}
_PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_KERNELS = {"pallas_call", "mpmd_map", "ffi_call", "call_hi_primitive"}  # They may multiply, and do not show it.
_REBUILT = {"jit", "scan", "while", "cond", "remat2", "shard_map", "custom_jvp_call"}  # See `evaluate`.


class Source(NamedTuple):
    """The parameter that a value comes from.

    Attributes:
      path: The parameter's.
      part: The slices that were taken of it, such as `[2:3]`, and `[i]` for a `scan`'s.
      depths: Where in the scope those scans are.
      computed_by: If the value is no longer a weight, the first primitive that changed it.
    """

    path: Path
    part: str = ""
    depths: frozenset[int] = frozenset()
    computed_by: str | None = None


class Operand(NamedTuple):
    """An operand that is a weight: the first or the second of its equation."""

    position: int
    source: Source


@dataclasses.dataclass(frozen=True)
class Product:
    """A product, or a call whose products cannot be seen.

    Attributes:
      scope: The equations around it, and then its own.
      weights: Its operands that are weights, the largest first.
      obstacle: Why it cannot be quantized.
      is_out_of_reach: Whether that obstacle is a call that conversion cannot enter.
    """

    scope: Scope
    weights: tuple[Operand, ...]
    obstacle: str | None
    is_out_of_reach: bool = False

    @property
    def equation(self) -> JaxprEqn:
        return self.scope[-1].equation

    @property
    def work(self) -> int | None:
        """Multiply-adds, over all iterations of a `scan` and all devices of a `shard_map`. `None` if unknown."""
        if self.equation.primitive.name not in _PRODUCTS:
            return None
        work = math.prod(self.equation.outvars[0].aval.shape) * _terms(self.equation)  # type: ignore[attr-defined]
        for level in self.scope:
            params = level.equation.params
            if level.name == "scan":
                work *= params["length"]
            elif level.name == "shard_map":
                work *= math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        return work


def find(program: Jaxpr, paths: Sequence[Path | None]) -> tuple[list[Product], set[Path]]:
    """The products in program order, and the parameters that the program reads at all."""
    finder = _Finder()
    finder.walk(program, [None if path is None else Source(path) for path in paths])
    products = [finding for finding in finder.found if isinstance(finding, Product)]
    return products, {finding.path for finding in finder.found if isinstance(finding, Source)}


class _Finder(Walker[Source, Product | Source]):
    """Finds each product, and each `Source` that something computes with."""

    def enters(self, equation: JaxprEqn) -> bool:
        return not is_selective(equation)

    def sliced(self, fact: Source, depth: int) -> Source:
        return fact._replace(part=f"{fact.part}[i]", depths=fact.depths | {depth})

    def stacked(self, fact: Source, depth: int) -> Source:
        return fact._replace(part=fact.part.removesuffix("[i]"), depths=fact.depths - {depth})

    def merged(self, first: Source | None, second: Source | None) -> Source | None:
        if first is None or second is None:
            return None
        return Source(first.path, computed_by=first.computed_by or second.computed_by or "a loop or a branch")

    def visit(
        self, equation: JaxprEqn, operands: list[Source | None], scope: Scope
    ) -> tuple[JaxprEqn, Sequence[Source | None]]:
        name, count = equation.primitive.name, len(equation.outvars)
        if name in _VIEWS:
            return equation, operands[:count]
        if name in _SLICES or _picks_matrices(equation):
            whole = operands[0]
            return equation, [whole and whole._replace(part=whole.part + part) for part in _parts(equation)]
        if name == "select_n" and operands[1] and len(set(operands[1:])) == 1:  # As `vmap` passes a `cond`'s operand.
            return equation, operands[1:2]
        sources = [source for source in operands if source is not None]
        self.found += sources
        if name in _PRODUCTS:
            self.found.append(_product(scope, operands[:2]))
        elif sources and (product := _hidden_product(scope, operands)):
            self.found.append(product)
        # An array that is no parameter makes the result an activation. A scalar, such as a LoRA's factor, does not.
        ranks = [_rank(variable) for variable, source in zip(equation.invars, operands, strict=True) if source is None]
        if not sources or any(ranks):
            return equation, [None] * count
        return equation, [Source(sources[0].path, computed_by=sources[0].computed_by or name)] * count


def _rank(variable: Any) -> int:
    return getattr(variable.aval, "ndim", 0)


def _picks_matrices(equation: JaxprEqn) -> bool:
    """That is `stack[index]`, under `vmap` too. An embedding's lookup picks rows, which are activations."""
    is_indexing = equation.primitive.name in ("dynamic_slice", "gather")
    return is_indexing and sum(size > 1 for size in equation.params["slice_sizes"]) > 1


def _parts(equation: JaxprEqn) -> list[str]:
    """For each result of a slicing primitive, which part of the operand it is."""
    name, params = equation.primitive.name, equation.params
    if name in ("dynamic_slice", "gather"):
        return ["[?]"]
    if name == "slice":
        shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
        bounds = zip(params["start_indices"], params["limit_indices"], shape, strict=True)
        ranges = [":" if (start, stop) == (0, size) else f"{start}:{stop}" for start, stop, size in bounds]
        while ranges[-1:] == [":"]:
            ranges.pop()
        return [f"[{','.join(ranges)}]" if ranges else ""]
    sizes = params["sizes"] if name == "split" else [1] * len(equation.outvars)
    edges = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [f"[{':,' * params['axis']}{start}:{stop}]" for start, stop in edges]


def _weights(equation: JaxprEqn, operands: Sequence[Source | None]) -> tuple[Operand, ...]:
    """Of two of one size the second comes first, as in `x @ w`."""
    weights = [Operand(index, source) for index, source in enumerate(operands) if source and not source.computed_by]
    sizes = [getattr(variable.aval, "size", 0) for variable in equation.invars]
    return tuple(sorted(weights, key=lambda weight: (sizes[weight.position], weight.position), reverse=True))


def _product(scope: Scope, operands: Sequence[Source | None]) -> Product:
    equation = scope[-1].equation
    weights = _weights(equation, operands)
    if not weights:
        if source := next(filter(None, reversed(operands)), None):
            return Product(scope, (), f"an operand is computed from {'/'.join(source.path)}, by {source.computed_by}")
        return Product(scope, (), "neither operand is a weight")
    if equation.primitive.name == "ragged_dot_general":
        weights = tuple(weight for weight in weights if weight.position == 1) or weights
    if obstacle := gemm.obstacle(equation, weights[0].position):
        return Product(scope, weights, obstacle)
    if any(LEFT_WIDE in str(level.equation.source_info.name_stack) for level in scope):
        return Product(scope, weights, "left wide by an op, a layer or a conversion of pallas_te")
    barrier = _barrier(scope)
    return Product(scope, weights, barrier, is_out_of_reach=barrier is not None)


def _barrier(scope: Scope) -> str | None:
    """What around a product cannot be rebuilt with the product replaced."""
    for level in scope:
        equation = level.equation
        if "transpose(" in str(equation.source_info.name_stack):
            return "part of a gradient that the function takes itself: convert the loss, and differentiate that"
        if level is scope[-1]:
            break
        if level.name not in _REBUILT:
            return f"inside {level.name.removesuffix('_call')}"
        if equation.params.get("branches_platforms") is not None:
            return "inside platform_dependent"
        if level.name == "custom_jvp_call" and equation.effects:
            return "inside a custom_jvp that has side effects"
    return None


def _hidden_product(scope: Scope, operands: Sequence[Source | None]) -> Product | None:
    """For an equation that was not entered, if it may multiply by a weight."""
    equation = scope[-1].equation
    name = equation.primitive.name
    is_own = is_selective(equation)
    if not (is_own or name in _KERNELS or _may_multiply(equation)):
        return None
    weights = tuple(weight for weight in _weights(equation, operands) if _rank(equation.invars[weight.position]) > 1)
    if not weights:
        return None
    if is_own:
        return Product(scope, weights, "an op of pallas_te, which keeps its own recipe")
    return Product(scope, weights, f"passed to {name}", is_out_of_reach=True)


def _may_multiply(equation: JaxprEqn) -> bool:
    inside = (inner for program in jaxprs_in_params(equation.params) for inner in program.eqns)
    return any(inner.primitive.name in _PRODUCTS | _KERNELS or _may_multiply(inner) for inner in inside)


def _terms(equation: JaxprEqn) -> int:
    """How many terms are summed into each element of the result."""
    name, params = equation.primitive.name, equation.params
    lhs, rhs = (variable.aval.shape for variable in equation.invars[:2])  # type: ignore[attr-defined]
    if name == "conv_general_dilated":
        _outputs_dim, *summed_dims = params["dimension_numbers"].rhs_spec
        return math.prod(rhs[dim] for dim in summed_dims)
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return math.prod(lhs[dim] for dim in contracted)
    numbers = params["ragged_dot_dimension_numbers"]
    (contracted, _), _ = numbers.dot_dimension_numbers
    is_sum_ragged = numbers.lhs_ragged_dimensions[0] in contracted  # The groups then share its terms.
    groups = equation.invars[2].aval.shape[-1] if is_sum_ragged else 1  # type: ignore[attr-defined]
    return math.prod(lhs[dim] for dim in contracted) // max(groups, 1)
