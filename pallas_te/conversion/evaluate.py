"""Runs a traced program with some of its products quantized.

Every other equation is bound as it is. A call with such a product inside is rebuilt with JAX's public function for it,
and also passes in the products' scaling states and a key.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from pallas_te import _walker
from pallas_te.conversion import gemm as gemms
from pallas_te.conversion.gemm import Gemm, StoredWeight
from pallas_te.ops import checkpoint
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes

type Arrays = Sequence[Any]


class Step(NamedTuple):
    """One step of the way to a product: an equation, and which of its programs to enter.

    `is_stacked` says of a `scan` that each iteration has its own weight, and so its own scaling state.
    """

    position: int
    branch: int
    is_stacked: bool


class Site(NamedTuple):
    """A product to quantize, and the way to it."""

    way: tuple[Step, ...]
    gemm: Gemm


@dataclasses.dataclass(frozen=True)
class Body:
    """A program and what to change in it. A function that a model calls for each layer gives equal bodies.

    Attributes:
      program: As it was traced.
      sites: Its products to quantize, in program order.
      has_own_ops: Whether the function also calls pallas_te's ops itself.
      local_axes: Manual mesh axes along which some devices may not run this program, so none can wait for another.
    """

    program: Jaxpr
    sites: tuple[Site, ...]
    has_own_ops: bool
    local_axes: Axes = ()


def evaluate(body: Body, operands: Arrays, states: Arrays, key: Any) -> list[Any]:
    """The program's results. `states` has each site's scaling state or `None`, and `key` may be `NoKeyYet`."""
    program = body.program
    values = dict(zip([*program.constvars, *program.invars], [*program.consts, *operands], strict=True))
    producers: dict[Any, JaxprEqn] = {}
    sites_at = collections.defaultdict(list)
    for site, state in zip(body.sites, states, strict=True):
        sites_at[site.way[0].position].append((site, state))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for position, equation in enumerate(program.eqns):
        arguments, source = read(equation.invars), equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack), equation.ctx.manager:
            if position not in sites_at:
                results = _bind(equation, arguments)
            elif _walker.programs(equation):
                call = _Call(equation, body, *zip(*sites_at[position], strict=True))
                results = _REBUILDERS[equation.primitive.name](call, arguments, _folded(key, position))
            else:
                [(site, state)] = sites_at[position]
                weight = StoredWeight.of(equation.invars[site.gemm.weight_position], producers)
                arguments[site.gemm.weight_position] = values[weight.variable]
                results = [
                    gemms.run(site.gemm, weight.order, body.local_axes, arguments, state, _folded(key, position))
                ]
        values.update(zip(equation.outvars, results, strict=True))
        producers.update(dict.fromkeys(equation.outvars, equation))
    return read(program.outvars)


def _bind(equation: JaxprEqn, operands: Arrays) -> Arrays:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _folded(key: Any, number: Any) -> Any:
    return jax.tree.map(lambda key: jax.random.fold_in(key, number), key)


class _Call(NamedTuple):
    """An equation of `caller` that has `sites` in its programs."""

    equation: JaxprEqn
    caller: Body
    sites: tuple[Site, ...]
    states: Arrays

    def body(self, branch: int = 0, predicate: Any = None) -> tuple[Body, Arrays]:
        """One of the programs, and its states. `predicate` is the program's variable that decides whether it runs."""
        chosen = [index for index, site in enumerate(self.sites) if site.way[0].branch == branch]
        sites = tuple(Site(self.sites[index].way[1:], self.sites[index].gemm) for index in chosen)
        local_axes = self.caller.local_axes + (() if predicate is None else _may_differ(predicate))
        body = Body(_walker.programs(self.equation)[branch], sites, self.caller.has_own_ops, local_axes)
        return body, [self.states[index] for index in chosen]


def _may_differ(variable: Any) -> Axes:
    """The manual mesh axes along which devices may have different values of a program's variable."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not mesh_axes.types_are_tracked():
        return manual_axes
    return tuple(axis for axis in manual_axes if axis in variable.aval.mat.varying)


def _jit(call: _Call, operands: Arrays, key: Any) -> Arrays:
    params, (body, states) = call.equation.params, call.body()
    inputs, outputs = (
        [sharding if isinstance(sharding, jax.sharding.Sharding) else None for sharding in params[side]]
        for side in ("in_shardings", "out_shardings")
    )
    options: dict[str, Any] = {}
    if any(inputs + outputs):
        options = {"in_shardings": (inputs, None, None), "out_shardings": outputs}
    with jax.named_scope(params["name"]):
        return jax.jit(evaluate, static_argnums=0, **options)(body, list(operands), states, key)


def _scan(call: _Call, operands: Arrays, key: Any) -> Arrays:
    params, (body, states) = call.equation.params, call.body()
    constants, carry, stacks = _walker.scan_operands(call.equation, operands)
    stacked_states = {index: states[index] for index, site in enumerate(call.sites) if site.way[0].is_stacked}
    keys = jax.tree.map(lambda key: jax.random.split(key, params["length"]), key)

    def step(carry: list[Any], slices: Any) -> tuple[list[Any], list[Any]]:
        own_operands, own_states, own_key = slices
        all_states = [own_states.get(index, state) for index, state in enumerate(states)]
        results = evaluate(body, constants + carry + own_operands, all_states, own_key)
        return results[: len(carry)], results[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, outputs = lax.scan(step, carry, (stacks, stacked_states, keys), **options)
    return carry + outputs


def _while(call: _Call, operands: Arrays, key: Any) -> Arrays:
    condition_constants, constants, carry = _walker.while_operands(call.equation, operands)
    (predicate,) = _walker.programs(call.equation)[0].outvars
    (condition, condition_states), (body, states) = call.body(0, predicate), call.body(1, predicate)

    def goes_on(loop: tuple[list[Any], Any]) -> jax.Array:
        carry, key = loop
        return evaluate(condition, condition_constants + carry, condition_states, _folded(key, 0))[0]

    def step(loop: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        carry, key = loop
        return evaluate(body, constants + carry, states, _folded(key, 1)), _folded(key, 2)

    if predicate.aval.ndim:  # type: ignore[attr-defined]
        return _while_any(goes_on, step, carry, key)
    return lax.while_loop(goes_on, step, (carry, key))[0]


def _while_any(goes_on: Callable[..., Any], step: Callable[..., Any], carry: list[Any], key: Any) -> Arrays:
    """A loop under `vmap` runs until every example has ended, and an example that has ended keeps its carry."""

    def masked_step(loop: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        (new_carry, key), is_running = step(loop), goes_on(loop)
        masks = [lax.broadcast_in_dim(is_running, x.shape, range(is_running.ndim)) for x in new_carry]
        return list(map(lax.select, masks, new_carry, loop[0])), key

    return lax.while_loop(lambda loop: jnp.any(goes_on(loop)), masked_step, (carry, key))[0]


def _cond(call: _Call, operands: Arrays, key: Any) -> Arrays:
    # The sum of a state's gradient over these devices has to come after the branches.
    call = call._replace(states=mesh_axes.vary(call.states, _may_differ(call.equation.invars[0])))

    def branch(number: int, *arguments: Any) -> Arrays:
        body, states = call.body(number, call.equation.invars[0])
        return evaluate(body, arguments, states, key)

    count = len(_walker.programs(call.equation))
    return lax.switch(operands[0], [functools.partial(branch, number) for number in range(count)], *operands[1:])


@dataclasses.dataclass(frozen=True)
class _Policy:
    """A policy of `jax.checkpoint` that is asked about each converted product as the equation that it was."""

    policy: Callable[..., Any]
    gemms: frozenset[Gemm]
    has_own_ops: bool

    @functools.cached_property
    def _by_name(self) -> dict[str, Gemm]:
        return {gemm.checkpoint_name: gemm for gemm in self.gemms}

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        name = params["name"] if primitive.name == "name" else None
        if gemm := self._by_name.get(name):  # type: ignore[arg-type]
            return self.policy(gemm.primitive, *gemm.operands, **dict(gemm.params))
        if name in (checkpoint.PRODUCT, checkpoint.BATCHED_PRODUCT) and not self.has_own_ops:
            return False  # The same result, under the name that the op gave it.
        return self.policy(primitive, *operands, **params)


def _checkpoint(call: _Call, operands: Arrays, key: Any) -> Arrays:
    (body, states), policy, prevent_cse = call.body(), *map(call.equation.params.get, ("policy", "prevent_cse"))
    if policy is not None:
        policy = _Policy(policy, frozenset(site.gemm for site in call.sites), body.has_own_ops)
    if isinstance(prevent_cse, tuple):
        prevent_cse = list(prevent_cse), False, False
    checkpointed = jax.checkpoint(evaluate, static_argnums=0, policy=policy, prevent_cse=prevent_cse)  # type: ignore[arg-type]
    return checkpointed(body, list(operands), states, key)


def _shard_map(call: _Call, operands: Arrays, key: Any) -> Arrays:
    params, (body, states) = call.equation.params, call.body()
    mapped = jax.shard_map(
        functools.partial(evaluate, body),
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), jax.P(), jax.P()),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return mapped(list(operands), states, key)


def _custom_jvp(call: _Call, operands: Arrays, key: Any) -> Arrays:
    """Quantized values, with the derivative that the function's own rule gives. The wide values are dead code."""
    body, states = call.body()
    quantized = evaluate(body, lax.stop_gradient(list(operands)), states, key)
    return _with_tangents_of(quantized, list(_bind(call.equation, operands)))


@jax.custom_jvp
def _with_tangents_of(values: list[Any], others: list[Any]) -> list[Any]:
    del others
    return values


@_with_tangents_of.defjvp
def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    return _with_tangents_of(*primals), tangents[1]


_REBUILDERS: dict[str, Callable[[_Call, Arrays, Any], Arrays]] = {
    "jit": _jit,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
}
