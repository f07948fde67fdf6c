"""Converting an NNX model: in a clone of it, each of Flax's dense layers becomes a subclass that quantizes."""

import functools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_te.conversion.rules import LayerRecipe, Path, Plan
from pallas_te.layers import _conversion_table, _rules, _shared, _stock
from pallas_te.layers._conversion_table import Row
from pallas_te.layers._shared import ROUNDING
from pallas_te.layers.nnx import basic
from pallas_te.numerics.delayed import history
from pallas_te.ops.context import INHERIT, RecipeLike, left_wide, resolve_recipe
from pallas_te.sharding.tensors import OutSharding


class Converted(nnx.Module):
    """What the subclasses share."""

    recipe: RecipeLike

    def _values(self: Any) -> _shared.Values:
        values = {"kernel": self.kernel.get_value(), "bias": None if self.bias is None else self.bias.get_value()}
        return basic.with_state(self, values)

    def _unquantized(self: Any, inputs: Any, *args: Any) -> jax.Array:
        """Flax's own code, on a stand-in that has `autocast`'s dtype and a kernel with no codes."""
        stand_in = object.__new__(type(self))
        vars(stand_in).update(vars(self), dtype=_stock.layer_dtype(self), kernel=_stock.wide(self.kernel.get_value()))
        with left_wide():
            return _stock_class(self).__call__(stand_in, _stock.wide(inputs), *args)


class Linear(Converted, nnx.Linear):
    """A converted `nnx.Linear`."""

    def __call__(self, inputs: Any, out_sharding: OutSharding = None) -> jax.Array:
        if (recipe := resolve_recipe(self.recipe)) is None:
            return self._unquantized(inputs, out_sharding)
        return _stock.apply_dense(self, recipe, inputs, self._values(), out_sharding, -1, ())


class LinearGeneral(Converted, nnx.LinearGeneral):
    """A converted `nnx.LinearGeneral`."""

    def __call__(self, inputs: Any, out_sharding: OutSharding = None) -> jax.Array:
        if (recipe := resolve_recipe(self.recipe)) is None:
            return self._unquantized(inputs, out_sharding)
        return _stock.apply_dense(self, recipe, inputs, self._values(), out_sharding, self.axis, tuple(self.batch_axis))


class Einsum(Converted, nnx.Einsum):
    """A converted `nnx.Einsum`."""

    def __call__(self, inputs: Any, einsum_str: str | None = None, out_sharding: OutSharding = None) -> jax.Array:
        if (recipe := resolve_recipe(self.recipe)) is None:
            return self._unquantized(inputs, einsum_str, out_sharding)
        subscripts = self.einsum_str if einsum_str is None else einsum_str
        return _stock.apply_einsum(self, recipe, inputs, self._values(), out_sharding, subscripts)


_CONVERTED: dict[type, type] = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Einsum: Einsum}


def _stock_class(layer: nnx.Module) -> Any:
    return next((stock for stock in _CONVERTED if isinstance(layer, stock)), None)


@functools.cache  # One subclass for each class, so that two conversions of a model have equal graphs.
def _converted_class(cls: type, stock: type) -> type:
    def reduce(self: Any, protocol: int) -> Any:  # Pickle could not find this class by its name.
        return _blank, (cls, stock), self.__getstate__()

    if cls is stock:
        return _CONVERTED[stock]
    # `LoRALinear` adds its adapter to what its base class computes, so the converted class goes behind it.
    bases = (cls, _CONVERTED[stock]) if issubclass(cls, nnx.LoRALinear) else (_CONVERTED[stock], cls)
    return type(cls.__name__, bases, {"__reduce_ex__": reduce})


def _blank(cls: type, stock: type) -> Any:
    return object.__new__(_converted_class(cls, stock))


def _modules(model: nnx.Module) -> Iterator[tuple[Path, Any]]:
    return ((tuple(map(str, path)), module) for path, module in nnx.iter_modules(model, graph=True))


def _parameters(module: nnx.Module) -> dict[str, Any]:
    """The module's own parameters, also from its lists and dictionaries."""
    leaves = jax.tree.leaves_with_path(vars(module), lambda node: isinstance(node, nnx.Variable | nnx.Module))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf.get_value()
        for path, leaf in leaves
        if isinstance(leaf, nnx.Param)
    }


def convert(model: nnx.Module, plan: Plan) -> nnx.Module:
    """See `pallas_te.layers.convert`."""
    model = nnx.clone(model, graph=True)
    modules = list(_modules(model))
    plan.check(path for path, module in modules if _parameters(module))
    for path, layer in modules:
        if (stock := _stock_class(layer)) and not isinstance(layer, Converted):
            if _stock.obstacle(layer, stock):
                continue
            object.__setattr__(layer, "__class__", _converted_class(layer.__class__, stock))
            layer.recipe, layer._states = INHERIT, ()
        if _rules.takes_a_recipe(layer):
            layer._built_with = getattr(layer, "_built_with", layer.recipe)  # For a second conversion.
            layer.recipe, layer._recipe_source = plan.choose(path, layer._built_with)
            if isinstance(layer, Converted | basic.Layer):
                _fit_states(path, layer)
                _fit_stream(path, layer)
    owners = ((path, layer) for path, layer in modules if _parameters(layer))
    plan.check_effect({path: _verdict(layer) or _conversion_table.why_not_dense(layer) for path, layer in owners})
    return model


def _fit_states(path: Path, layer: Any) -> None:
    """Gives the layer the scaling state that its recipe needs. A history of the right length is kept."""
    wanted = _shared.scaling_states(layer, _parameters(layer))
    for name in set(layer._states) - set(wanted):
        delattr(layer, name)
    for name, initial in wanted.items():
        empty = initial()
        if name not in layer._states:
            stack = _stack_shape(path, layer, name.replace(history.NAME, "kernel"))
        elif (shape := getattr(layer, name).shape)[-empty.ndim :] != empty.shape:
            stack = shape[: -empty.ndim]
        else:
            continue
        setattr(layer, name, basic.ScalingState(jnp.broadcast_to(empty, stack + empty.shape)))
    layer._states = tuple(wanted)


def _fit_stream(path: Path, layer: Any) -> None:
    """Gives the layer keys if its recipe needs them. The keys come from its path, until `nnx.reseed` sets others."""
    if _shared.rounds_stochastically(layer) and not hasattr(layer, ROUNDING):
        name = next(name for name in _parameters(layer) if name.endswith("kernel"))
        key = jax.random.key(zlib.crc32("/".join(path).encode()) >> 1)
        stack = _stack_shape(path, layer, name)
        setattr(layer, ROUNDING, nnx.RngStream(jax.random.split(key, stack) if stack else key, tag=ROUNDING))


def _stack_shape(path: Path, layer: Any, name: str) -> tuple[int, ...]:
    """The leading dimensions that a layer made under `vmap` or `scan` has, beyond a single layer's."""
    kernel = getattr(layer, name).shape
    if isinstance(layer, basic.Layer):
        ranks: dict[str, Any] = dict(zip(layer._names, layer._ranks, strict=True))
        return kernel[: len(kernel) - ranks[name]]
    depths = [depth for depth in range(len(kernel) + 1) if _could_be_stacked(layer, kernel, depth)]
    if len(depths) != 1:
        raise ValueError(
            f"This recipe needs state for each stacked layer, but the kernel of {'/'.join(path)!r}, of shape "
            f"{kernel}, does not show which leading dimensions are a stack. Convert inside the function that is mapped "
            "to make the layers."
        )
    return kernel[: depths[0]]


def _could_be_stacked(layer: Any, kernel: tuple[int, ...], depth: int) -> bool:
    single = kernel[depth:]
    if isinstance(layer, nnx.Linear):
        return single == (layer.in_features, layer.out_features)
    if isinstance(layer, nnx.LinearGeneral):
        return single == (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
    return single == tuple(layer.kernel_shape)


def _verdict(layer: Any) -> LayerRecipe | str | None:
    """A dense layer's recipe, or why it has none. `None` for any other module."""
    if _rules.takes_a_recipe(layer):
        return LayerRecipe(layer.recipe, getattr(layer, "_recipe_source", _rules.unconverted(layer.recipe).source))
    if stock := _stock_class(layer):
        return _stock.obstacle(layer, stock) or _conversion_table.NOT_CONVERTED
    return None


def survey(model: nnx.Module, args: Any, kwargs: Any) -> Iterator[Row]:
    """See `pallas_te.layers.conversion_table`. An NNX model shows its layers with no call."""
    del args, kwargs
    for path, layer in _modules(model):
        yield from _conversion_table.rows_of(path, layer, _parameters(layer), _verdict(layer))
