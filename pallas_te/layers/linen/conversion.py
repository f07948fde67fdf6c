"""Converting a Linen model: a subclass of it marks its scope, and runs its methods under the interceptor.

A subclass, unlike a wrapper, has the model's name, fields, methods and parameter paths.
"""

import contextvars
import dataclasses
import functools
import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from flax.core import FrozenDict

from pallas_te.conversion.rules import Path, Plan
from pallas_te.layers import _conversion_table
from pallas_te.layers._conversion_table import Row
from pallas_te.layers.linen import interceptor
from pallas_te.layers.linen.interceptor import MARK, SEEN, Mark

_new_marks: contextvars.ContextVar[list[Mark]] = contextvars.ContextVar("new_marks")


def convert(model: Any, plan: Plan) -> nn.Module:
    """See `pallas_te.layers.convert`."""
    if any(child.scope is not None for child in _field_modules(model)):
        raise ValueError(
            f"This {type(model).__name__} holds submodules that are already bound, perhaps to another module. Convert "
            "the outermost model before it is bound, or the submodules themselves."
        )
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init}
    if model.scope is not None:  # Made in a compact method, where it has taken its name already.
        fields["parent"] = model.scope.rewound()
    return _converted_class(getattr(model.__class__, "_stock_class", model.__class__), plan, ())(**fields)


def _modules_in(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _modules_in(item)


def _field_modules(module: Any) -> Iterator[Any]:
    names = (field.name for field in dataclasses.fields(module) if field.name != "parent")
    return _modules_in([vars(module).get(name) for name in names])


def _set_flag(module: Any, name: str, value: Any) -> None:
    """Flags a scope, and the scopes of the children that Flax bound along with it. Later children inherit the flag."""
    module.scope.flags = FrozenDict({**module.scope.flags, name: value})
    for child in _field_modules(module):
        has_own_plan = name == MARK and hasattr(type(child), "_stock_class")
        if child.scope is not None and child.path[:-1] == module.path and not has_own_plan:
            _set_flag(child, name, value)


def _parameters(variables: Any) -> dict[Path, Any]:
    """The parameters by path, with no partitioning annotations."""
    flat = traverse_util.flatten_dict(variables.get("params", {}))
    return {path: next(iter(jax.tree.leaves(value)), None) for path, value in flat.items()}


def _mark(module: Any, plan: Plan, prefix: Path) -> None:
    if module.scope is None:
        return
    mark = Mark(plan, prefix, module.path, {})
    present = module.scope.flags.get(MARK)
    if present is not None and (present.plan, present.relative(module.path)) == (plan, prefix):
        return  # A lifted transformation made a copy of the module, or this is a part of a converted model.
    if plan.rules and not module.is_initializing():
        mark.shapes.update({path: np.shape(value) for path, value in _parameters(module.variables).items()})
        if mark.shapes and not prefix:
            plan.check(path[:-1] for path in mark.shapes)
    _set_flag(module, MARK, mark)
    _new_marks.get([]).append(mark)


def _handed_out(value: Any) -> Any:
    """Converts the bound submodules in an attribute, for a caller who calls them and not the model."""
    if not interceptor.is_active():
        for child in _modules_in(value):
            mark = None if child.scope is None else child.scope.flags.get(MARK)
            if mark is not None and not hasattr(type(child), "_stock_class"):
                cls = _converted_class(child.__class__, mark.plan, mark.relative(child.path))
                object.__setattr__(child, "__class__", cls)
    return value


def _intercepted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # This keeps Flax's labels, so that it does not wrap the method a second time.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with interceptor.active():
            return method(*args, **kwargs)

    return wrapper


# Equal arguments give one class, so that equal conversions compare and hash equal. The bound is for the classes
# that lifted transformations make anew at every call.
@functools.lru_cache(maxsize=1024)
def _converted_class(cls: Any, plan: Plan, prefix: Path) -> Any:
    def post_init(self: Any) -> None:
        cls.__post_init__(self)
        _mark(self, plan, prefix)

    def init_with_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        marks: list[Mark] = []
        token = _new_marks.set(marks)
        try:
            output, variables = cls.init_with_output(self, *args, **kwargs)
        finally:
            _new_marks.reset(token)
        if "params" in variables and not prefix:
            parameters = _parameters(variables)
            plan.check(path[:-1] for path in parameters)
            next(mark for mark in marks if not mark.root).check_effect(parameters)
        return output, variables

    def call_method(self: Any, method: Any, args: Any, kwargs: Any) -> Any:
        """Flax sends every call through here, even `nn.apply(Stock.encode, model)`, which bypasses our methods."""
        with interceptor.active():
            output = cls._call_wrapped_method(self, method, args, kwargs)
        is_applied_root = self.scope is not None and not prefix and not self.is_initializing()
        if is_applied_root and (parameters := _parameters(self.variables)):
            self.scope.flags[MARK].check_effect(parameters)
        return output

    def reduce(self: Any, protocol: int) -> Any:  # By its name, pickle would find the stock class.
        return _blank, (cls, plan, prefix), vars(self)

    def get_attribute(self: Any, name: str) -> Any:
        value = cls.__getattribute__(self, name)
        return value if name.startswith("__") or name == "parent" else _handed_out(value)

    fields = {field.name for field in dataclasses.fields(cls)}
    methods = {
        name: _intercepted(method)
        for name in dir(cls)
        if inspect.isfunction(method := inspect.getattr_static(cls, name))
        and name not in fields
        and method is not getattr(nn.Module, name, None)
        and (name == "__call__" or not name.startswith("__"))
    }
    namespace = methods | {
        # These two are for `method=Stock.encode` and `method=lambda ...`, which bypass the wrapped methods.
        "apply": nn.nowrap(_intercepted(cls.apply)),
        "init_with_output": nn.nowrap(_intercepted(init_with_output)),
        "_call_wrapped_method": nn.nowrap(call_method),
        "__post_init__": post_init,
        "__reduce_ex__": reduce,
        "__getattribute__": nn.nowrap(get_attribute),
        "__getattr__": nn.nowrap(lambda self, name: _handed_out(cls.__getattr__(self, name))),
        "__eq__": cls.__eq__,
        "__hash__": cls.__hash__,
        "__doc__": cls.__doc__,
        "__module__": cls.__module__,
        "_stock_class": cls,
    }
    return type(cls)(cls.__name__, (cls,), namespace)


def _blank(cls: Any, plan: Plan, prefix: Path) -> Any:
    return object.__new__(_converted_class(cls, plan, prefix))


def survey(model: Any, args: Any, kwargs: Any) -> Iterator[Row]:
    """See `pallas_te.layers.conversion_table`."""
    kwargs = dict(kwargs)
    method = kwargs.pop("method", None) or "__call__"
    leaves, structure = jax.tree.flatten((args, kwargs))
    # Anything else, such as `train=True`, has to stay a Python value.
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        _set_flag(module, SEEN, [uuid.uuid4().hex])  # Unique, so that `nn.jit` cannot reuse an earlier table's trace.
        if isinstance(method, str):
            return getattr(module, method)(*args, **kwargs)
        return getattr(method, "__func__", method)(module, *args, **kwargs)

    def init(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return model.init(jax.random.key(0), *args, method=call, **kwargs)

    visits: interceptor.Visits = {}
    token = interceptor.visits.set(visits)
    try:
        with interceptor.active():
            parameters = _parameters(jax.eval_shape(init, arrays))
    finally:
        interceptor.visits.reset(token)
    owned: dict[Path, dict[str, Any]] = {}
    for path, value in parameters.items():
        owned.setdefault(path[:-1], {})[path[-1]] = value
    for path, (layer, verdict) in visits.items():
        yield from _conversion_table.rows_of(path, layer, owned.get(path, {}), verdict)
