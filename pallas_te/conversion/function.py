"""`convert_function`: FP8 for any function of a pytree of parameters."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.conversion import arguments, decisions, evaluate, products
from pallas_te.conversion.arguments import TracedCall
from pallas_te.conversion.decisions import Decision
from pallas_te.conversion.rules import Plan
from pallas_te.conversion.table import ProductTable
from pallas_te.numerics.delayed import history
from pallas_te.ops.context import INHERIT, RecipeLike, left_wide
from pallas_te.ops.stages import noise
from pallas_te.ops.weights import delayed

_KEYWORDS = "scaling_state", "rounding_key"


def convert_function(
    function: Callable[..., Any], recipe: RecipeLike = INHERIT, *, rules: Mapping[str, RecipeLike] | None = None
) -> "ConvertedFunction":
    """`function`, with every `dot_general` and `ragged_dot` that has a weight as an operand quantized.

    A weight is a float array of the first argument, perhaps cast, reshaped, transposed, sliced or resharded. Other
    products, and those that ask for a higher precision, stay as they are. `layers.conversion_table` lists them all.

    Args:
      function: Called as `function(parameters, *args, **kwargs)`. `parameters` is any pytree: plain arrays, an
        Equinox or NNX module, or Linen variables. Convert the model or its loss, and differentiate the result.
      recipe: A `Recipe`, `None` for no quantization, or `INHERIT` for `autocast`'s at each call.
      rules: Other recipes for some weights, by a shell-style pattern of their path in `parameters`: `"head"`,
        `"*/router"`. A pattern covers everything below what it matches, and the first match decides. A rule that
        decides nothing, or whose recipe no product can take, is an error when the function is called.

    Returns:
      A function with the same arguments. It also takes `rounding_key=`, for a recipe that rounds stochastically, and
      `scaling_state=`, for delayed scaling, which its method `init_scaling_state` makes.

    >>> def model(parameters, x):
    ...     return x @ parameters["kernel"]
    >>> convert_function(model)({"kernel": jnp.array([[448.0, 17.2]])}, jnp.ones(1, jnp.bfloat16)).round().tolist()
    [448.0, 18.0]
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}.")
    if isinstance(function, ConvertedFunction):
        raise TypeError("function is converted already. Convert its __wrapped__, with one recipe and one set of rules.")
    held = jax.tree.leaves(getattr(function, "__self__", function))
    if any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) for x in held):
        raise TypeError(
            "function holds arrays of its own, but the weights to quantize must be its first argument. For a module, "
            "convert `lambda model, x: model(x)`, and pass the module to that."
        )
    return ConvertedFunction(function, Plan.of(recipe, rules))


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """The converted function's. Flax's and Equinox's transformations bind arguments by it."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in.
        signature = inspect.signature(lambda parameters, /, *args, **kwargs: None)
    if taken := set(_KEYWORDS) & set(signature.parameters):
        raise ValueError(f"The converted function takes {min(taken)}= itself, so rename that argument of function.")
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _KEYWORDS]
    return signature.replace(parameters=sorted([*signature.parameters.values(), *added], key=lambda each: each.kind))


class ConvertedFunction:
    """The result of `convert_function`."""

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._plan, self.__signature__ = function, plan, _signature(function)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a module's method, its parameters are the module."""
        return self if instance is None else types.MethodType(self, instance)

    def __call__(
        self, parameters: Any, /, *args: Any, scaling_state: Any = None, rounding_key: Any = None, **kwargs: Any
    ) -> Any:
        """Calls the function. A recipe that has no use for `scaling_state` or `rounding_key` ignores it."""
        call, decided = self._decide(parameters, args, kwargs)
        quantized = [decision for decision in decided if decision.recipe]
        body = evaluate.Body(call.program, tuple(each.site for each in quantized), decisions.has_own_ops(decided))
        is_stochastic = any(site.gemm.recipe.is_stochastic for site in body.sites)
        key = noise.checked(rounding_key) if is_stochastic and rounding_key is not None else noise.NoKeyYet()
        with left_wide():
            return call.finish(evaluate.evaluate(body, call.inputs, _states(quantized, scaling_state), key))

    def init_scaling_state(self, parameters: Any, /, *args: Any, **kwargs: Any) -> dict[str, delayed.State]:
        """Empty amax histories for a call with these arguments, whose arrays may be `ShapeDtypeStruct`s.

        Differentiate the result together with the parameters, and wrap the optimizer in `with_scaling_state`.
        It is empty if no product has delayed scaling.
        """
        _, decided = self._decide(parameters, args, kwargs)
        return {
            name: delayed.init_scaling_state(decision.recipe, decision.state_stack)
            for name, decision in zip(decisions.state_names(decided), decided, strict=True)
            if name is not None
        }

    def _decide(self, parameters: Any, args: Any, kwargs: Any) -> tuple[TracedCall, list[Decision]]:
        call = arguments.trace(self._function, parameters, args, kwargs)
        self._plan.check((path for path in call.paths if path is not None), "parameter")
        found, read = products.find(call.program, call.paths)
        decided = [decisions.decide(self._plan, product) for product in found]
        decisions.check_effect(self._plan, decided, read)
        return call, decided


def table_of(converted: ConvertedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ProductTable:
    """For `layers.conversion_table`."""
    if not args:
        raise TypeError("A converted function's table needs the arguments of a call, as arrays or ShapeDtypeStructs.")
    kwargs = {name: value for name, value in kwargs.items() if name not in _KEYWORDS}
    _, decided = converted._decide(args[0], args[1:], kwargs)
    return ProductTable.of(decided)


def _states(quantized: list[Decision], given: Any) -> list[Any]:
    """Each product's array of `scaling_state`, or `None`."""
    states: list[Any] = []
    for name, decision in zip(decisions.state_names(quantized), quantized, strict=True):
        if name is None:
            states.append(None)
            continue
        if not isinstance(given, Mapping) or name not in given:
            raise ValueError(
                f"Delayed scaling keeps an amax history for {name}, and scaling_state= has none. "
                "Pass the result of this function's init_scaling_state(parameters, ...), made for a call like this one."
            )
        state = delayed.array_of(f"scaling_state[{name!r}]", given[name])
        assert decision.recipe is not None
        expected = history.shape(decision.recipe.history, decision.state_stack)
        if state.shape != expected:
            raise ValueError(
                f"scaling_state[{name!r}] has shape {state.shape}, but this call needs {expected}. "
                "Use the recipe and the layers that it was made for, or make it anew with init_scaling_state."
            )
        states.append(state)
    return states
