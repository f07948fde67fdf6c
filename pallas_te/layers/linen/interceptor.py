"""The interceptor that quantizes Flax's Linen layers, wherever their scope is marked as converted.

The mark is one of the scope's flags. Flax hands flags down to every child and through every lifted
transformation, and `nn.jit` has them in its cache key, so stock and converted models never share a trace.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from pallas_te.conversion.rules import LayerRecipe, Path, Plan
from pallas_te.layers import _conversion_table, _rules, _shared, _stock
from pallas_te.layers.linen import basic
from pallas_te.numerics.frozen import refuse
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops.context import left_wide, resolve_recipe
from pallas_te.ops.weights.weight import is_frozen

MARK = "pallas_te.mark"
# While a table is made, the list of the paths seen so far. As it grows, it keeps `nn.jit` from skipping a module.
SEEN = "pallas_te.seen"

type Visits = dict[Path, tuple[nn.Module, LayerRecipe | str | None]]

visits: contextvars.ContextVar[Visits] = contextvars.ContextVar("visits")
_innermost: contextvars.ContextVar[object | None] = contextvars.ContextVar("innermost", default=None)


class Mark:
    """Says that the scopes from `root` down follow `plan`, whose rules know `root` as `prefix`.

    `shapes` has the parameters' shapes by their paths below `root`, once they exist. `verdicts` has, for each
    module that has been called, its recipe or why it can have none.
    """

    def __init__(self, plan: Plan, prefix: Path, root: Path, shapes: dict[Path, Any]) -> None:
        self.plan, self.prefix, self.root, self.shapes = plan, prefix, root, shapes
        self.verdicts: dict[Path, LayerRecipe | str] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mark) and (self.plan, self.prefix, self.root) == (other.plan, other.prefix, other.root)

    def __hash__(self) -> int:
        return hash((self.plan, self.prefix, self.root))

    def relative(self, path: Path) -> Path:
        """A scope's path as the rules know it."""
        return self.prefix + path[len(self.root) :]

    def check_effect(self, parameters: Iterable[Path]) -> None:
        """See `Plan.check_effect`. A module that has not been called may be a dense layer."""
        owners = (path[:-1] for path in parameters)
        self.plan.check_effect({path: self.verdicts.get(path) or self.plan.choose(path) for path in owners})


def is_active() -> bool:
    """Whether a converted module is being called."""
    return _innermost.get() is not None


@contextlib.contextmanager
def active() -> Iterator[None]:
    """Intercepts Linen's methods. Of nested uses only the innermost acts, after any interceptors of the caller's."""

    def interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if _innermost.get() is not interceptor or context.module.scope is None:
            return call(*args, **kwargs)
        return _intercept(call, args, kwargs, context)

    token = _innermost.set(interceptor)
    try:
        with nn.intercept_methods(interceptor):
            yield
    finally:
        _innermost.reset(token)


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    mark, verdict = layer.scope.flags.get(MARK), _verdict(layer)
    if (seen := layer.scope.flags.get(SEEN)) is not None and layer.path not in visits.get():
        visits.get()[layer.path] = layer, verdict
        seen.append("/".join(layer.path))
    if mark is not None and not isinstance(mark.verdicts.get(path := mark.relative(layer.path)), LayerRecipe):
        mark.verdicts[path] = verdict or _conversion_table.why_not_dense(layer)
    if mark is None or not isinstance(verdict, LayerRecipe):
        return call(*args, **kwargs)
    _check_jit_lookalikes(layer, mark)
    if _rules.takes_a_recipe(layer):
        object.__setattr__(layer, "recipe", verdict.recipe)  # A bound module is a copy, made for this call.
        return call(*args, **kwargs)
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if (recipe := resolve_recipe(verdict.recipe)) is None:
        with _promoting_for_autocast(layer), left_wide():
            return call(*args, **kwargs)
    if call is not context.orig_method:
        raise ValueError(
            f"{'/'.join(layer.path)!r} is called under an nn.intercept_methods that was entered inside the converted "
            "model, and quantizing it would skip that interceptor. Enter it around apply, or leave the layer out."
        )
    if isinstance(layer, nn.Einsum):
        return _einsum(layer, recipe, *args, **kwargs)
    return _dense(layer, recipe, *args, **kwargs)


def _verdict(layer: Any) -> LayerRecipe | str | None:
    """A dense layer's recipe, or why it has none. `None` for any other module."""
    mark = layer.scope.flags.get(MARK)
    if _rules.takes_a_recipe(layer):
        return mark.plan.choose(mark.relative(layer.path), layer.recipe) if mark else _rules.unconverted(layer.recipe)
    for stock in (nn.Dense, nn.DenseGeneral, nn.Einsum):
        if isinstance(layer, stock):
            choice = mark.plan.choose(mark.relative(layer.path)) if mark else _conversion_table.NOT_CONVERTED
            return _stock.obstacle(layer, stock) or choice
    return None


def _check_jit_lookalikes(layer: Any, mark: Mark) -> None:
    """`nn.jit` uses one trace for equal modules, whatever their paths, so rules must not tell them apart."""
    path, names = layer.path[len(mark.root) :], layer.scope.debug_path[len(mark.root) :]
    for depth, name in enumerate(names, 1):
        if not mark.plan.rules or "jit(" not in name:
            continue
        subtrees: dict[Path, dict[Path, Any]] = {}
        for parameter, shape in mark.shapes.items():
            for cut in range(1, len(parameter)):
                subtrees.setdefault(parameter[:cut], {})[parameter[cut:]] = shape
        recipe = mark.plan.choose(mark.prefix + path).recipe
        for other, subtree in subtrees.items():
            if subtree == subtrees.get(path[:depth]) and (
                mark.plan.choose(mark.prefix + other + path[depth:]).recipe != recipe
            ):
                raise ValueError(
                    f"The rules treat {'/'.join(path[:depth])!r} and {'/'.join(other)!r} differently, but the first is "
                    "under nn.jit, which may use its trace for both. Treat them alike, or jit the whole model instead."
                )


@contextlib.contextmanager
def _promoting_for_autocast(layer: Any) -> Iterator[None]:
    """Lets Flax's own code run with `autocast`'s dtype, and with a kernel that has codes."""
    if is_frozen(layer.get_variable("params", "kernel")):  # Flax would object to its shape first.
        refuse(f"The kernel of {'/'.join(layer.path)!r}, which has no recipe,")
    stock = layer.promote_dtype

    def promote(*operands: Any, dtype: Any) -> Any:
        return stock(*map(_stock.wide, operands), dtype=_stock.layer_dtype(layer))

    object.__setattr__(layer, "promote_dtype", promote)
    try:
        yield
    finally:
        object.__setattr__(layer, "promote_dtype", stock)


def _declare(layer: Any, recipe: Recipe, parameters: dict[str, tuple[Callable[..., Any], Any]]) -> _shared.Values:
    """Creates or fetches the parameters in Flax's order, so that a key gives Flax's values."""
    values: _shared.Values = {"bias": None}
    for name in ("kernel", "bias") if layer.use_bias else ("kernel",):
        init, shape = parameters[name]
        values[name] = basic.param(layer, name, shape, init, shape, layer.param_dtype)
    options = SimpleNamespace(recipe=recipe)
    states = _shared.scaling_states(options, values)
    values = _shared.with_states(
        values, {name: basic.scaling_state(layer, name, make) for name, make in states.items()}
    )
    return _shared.with_keys(options, values, lambda: basic.rounding_key(layer))


def _dense(layer: Any, recipe: Recipe, inputs: Any) -> jax.Array:
    shape, features = jnp.shape(inputs), _shared.as_tuple(layer.features)
    if isinstance(layer, nn.Dense):
        axis, batch_dims = -1, ()
        parameters = {"kernel": (layer.kernel_init, shape[-1:] + features), "bias": (layer.bias_init, features)}
    else:
        axis, batch_dims = layer.axis, layer.batch_dims
        batch = shape[: len(_shared.as_tuple(batch_dims))]
        fan_in = batch + tuple(shape[dim] for dim in _shared.contracted_dims(axis, batch_dims, len(shape)))
        parameters = {
            "kernel": (_flattened(layer.kernel_init, len(fan_in)), fan_in + features),
            "bias": (_flattened(layer.bias_init, 0), batch + features),
        }
    return _stock.apply_dense(layer, recipe, inputs, _declare(layer, recipe, parameters), None, axis, batch_dims)


def _flattened(init: Callable[..., Any], inputs: int) -> Callable[..., Any]:
    """`DenseGeneral` initializes its kernel as a matrix and its bias as a vector."""
    return lambda key, shape, dtype: _shared.Parameter(shape, init, inputs).initialize(key, dtype)


def _einsum(layer: Any, recipe: Recipe, inputs: Any, einsum_str: str | None = None) -> jax.Array:
    subscripts = nn.merge_param("einsum_str", layer.einsum_str, einsum_str)
    bias_shape = _stock.einsum_bias_shape(subscripts, jnp.shape(inputs), tuple(layer.shape))
    parameters = {"kernel": (layer.kernel_init, layer.shape), "bias": (layer.bias_init, bias_shape)}
    return _stock.apply_einsum(layer, recipe, inputs, _declare(layer, recipe, parameters), None, subscripts)
