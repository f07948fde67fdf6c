"""`Walker`: follows the data through a traced program, and through the programs that it calls.

Freezing, the numerics report and `convert_function` each ask which parameter an operand comes from. Only this file
knows how `jit`, `scan`, `cond` and the rest hand their operands on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

# Primitives that return their operands unchanged, except perhaps for their sharding.
IDENTITIES = frozenset({"sharding_constraint", "reshard", "pvary", "stop_gradient", "name", "optimization_barrier"})


class Level(NamedTuple):
    """An equation that the walk is inside.

    Attributes:
      equation: It calls one or more programs.
      position: Its place in its own program.
      branch: Which of its `programs` the walk is in.
    """

    equation: JaxprEqn
    position: int
    branch: int = 0

    @property
    def name(self) -> str:
        return self.equation.primitive.name


type Scope = tuple[Level, ...]


def programs(equation: JaxprEqn) -> tuple[Jaxpr, ...]:
    """Those that the equation runs on its operands. A kernel's body, which takes references, is none."""
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return tuple(params["branches"])
    if name == "while":
        return params["cond_jaxpr"], params["body_jaxpr"]
    program = params.get("jaxpr", params.get("call_jaxpr"))
    if not isinstance(program, Jaxpr):
        return ()
    is_call = (len(program.invars), len(program.outvars)) == (len(equation.invars), len(equation.outvars))
    return (program,) if is_call else ()


def _with_programs(equation: JaxprEqn, new: Sequence[Jaxpr]) -> JaxprEqn:
    name, params = equation.primitive.name, dict(equation.params)
    if name == "cond":
        params["branches"] = tuple(new)
    elif name == "while":
        params["cond_jaxpr"], params["body_jaxpr"] = new
    else:
        (params["jaxpr" if "jaxpr" in params else "call_jaxpr"],) = new
    return equation.replace(params=params)


def scan_operands[T](equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """A `scan`'s constants, carry and stacks. Only a stack has another rank inside the loop than outside."""

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = [[getattr(variable.aval, "ndim", None) for variable in side] for side in (outer, inner)]
        return sum(outside == inside for outside, inside in zip(*ranks, strict=True))

    (body,) = programs(equation)
    whole, carried = count_whole(equation.invars, body.invars), count_whole(equation.outvars, body.outvars)
    return list(operands[: whole - carried]), list(operands[whole - carried : whole]), list(operands[whole:])


def while_operands[T](equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants of a `while_loop`'s condition, those of its body, and its carry."""
    body_start = equation.params["cond_nconsts"]
    carry_start = body_start + equation.params["body_nconsts"]
    return list(operands[:body_start]), list(operands[body_start:carry_start]), list(operands[carry_start:])


class Walker[Fact, Finding]:
    """A subclass says what a fact about a value is, and how an equation passes facts on. `None` is no fact.

    Attributes:
      found: What `visit` has noted, in program order. A loop is walked again until the facts of its carry settle,
        and only the last walk's findings stay. So a subclass keeps no other record.
    """

    literal: Fact | None = None

    def __init__(self) -> None:
        self.found: list[Finding] = []

    def visit(
        self, equation: JaxprEqn, operands: list[Fact | None], scope: Scope
    ) -> tuple[JaxprEqn, Sequence[Fact | None]]:
        """For an equation that is not entered, and is the last level of `scope`: its replacement, and its results."""
        raise NotImplementedError

    def enters(self, equation: JaxprEqn) -> bool:
        """Whether to follow the data into an equation's programs."""
        return True

    def merged(self, first: Fact | None, second: Fact | None) -> Fact | None:
        """Of a value that is one of two different ones, as a loop's carry and the result of a `cond` can be."""
        return None

    def sliced(self, fact: Fact, depth: int) -> Fact:
        """Of one iteration's part of a stack, for the `scan` at `depth` of the scope."""
        return fact

    def stacked(self, fact: Fact, depth: int) -> Fact:
        """The inverse of `sliced`."""
        return fact

    def walk(
        self, program: Jaxpr, inputs: Sequence[Fact | None], scope: Scope = (), constants: Sequence[Fact | None] = ()
    ) -> tuple[Jaxpr, list[Fact | None]]:
        """Returns the program, with any equations replaced, and the facts of its results."""
        facts = dict(zip(program.invars, inputs, strict=True)) | dict(zip(program.constvars, constants, strict=False))

        def read(variables: Sequence[Any]) -> list[Fact | None]:
            return [self.literal if isinstance(variable, Literal) else facts.get(variable) for variable in variables]

        equations = []
        for position, equation in enumerate(program.eqns):
            operands, inside = read(equation.invars), (*scope, Level(equation, position))
            step = self._enter if programs(equation) and self.enters(equation) else self.visit
            replacement, results = step(equation, operands, inside)
            facts.update(zip(equation.outvars, results, strict=True))
            equations.append(replacement)
        is_same = all(new is old for new, old in zip(equations, program.eqns, strict=True))
        return program if is_same else program.replace(eqns=equations), read(program.outvars)

    def _enter(
        self, equation: JaxprEqn, operands: list[Fact | None], scope: Scope
    ) -> tuple[JaxprEqn, Sequence[Fact | None]]:
        called, depth = programs(equation), len(scope) - 1
        scopes = [(*scope[:-1], scope[-1]._replace(branch=branch)) for branch in range(len(called))]
        match equation.primitive.name:
            case "cond":
                walks = [self.walk(branch, operands[1:], inside) for branch, inside in zip(called, scopes, strict=True)]
                new, results = [program for program, _ in walks], walks[0][1]
                for _, others in walks[1:]:
                    results = self._merge(results, others)
            case "scan":
                constants, carry, stacks = scan_operands(equation, operands)
                slices = [None if fact is None else self.sliced(fact, depth) for fact in stacks]
                body, carry, outputs = self._loop(called[0], constants, carry, slices, scope)
                new, results = [body], carry + [None if fact is None else self.stacked(fact, depth) for fact in outputs]
            case "while":
                condition_constants, constants, carry = while_operands(equation, operands)
                body, results, _ = self._loop(called[1], constants, carry, [], scopes[1])
                condition, _ = self.walk(called[0], condition_constants + results, scopes[0])
                new = [condition, body]
            case _:
                program, results = self.walk(called[0], operands, scope)
                new = [program]
        is_same = all(program is old for program, old in zip(new, called, strict=True))
        return equation if is_same else _with_programs(equation, new), results

    def _loop(
        self,
        body: Jaxpr,
        constants: list[Fact | None],
        carry: list[Fact | None],
        slices: list[Fact | None],
        scope: Scope,
    ) -> tuple[Jaxpr, list[Fact | None], list[Fact | None]]:
        while True:
            start = len(self.found)
            program, results = self.walk(body, constants + carry + slices, scope)
            end = len(self.found)
            merged = self._merge(carry, results[: len(carry)])
            if merged == carry:
                return program, carry, results[len(carry) :]
            del self.found[start:end]
            carry = merged

    def _merge(self, firsts: Sequence[Fact | None], seconds: Sequence[Fact | None]) -> list[Fact | None]:
        pairs = zip(firsts, seconds, strict=True)
        return [first if first == second else self.merged(first, second) for first, second in pairs]
