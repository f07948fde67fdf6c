"""One call of a `RunningBound` layer, as a pure function of its state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_te._modes import default_modes
from pallas_te.numerics import running
from pallas_te.numerics.running import BoundConfig, Statistics
from pallas_te.ops import arguments
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, AxesLike

type State = dict[str, jax.Array]

NAMES = ("bound", *Statistics._fields)
_EXPONENT_BITS = 0x7F800000


def initial_state(config: BoundConfig, shape: tuple[int, ...]) -> State:
    """The state before any batch. `shape` is `()`, or `(channels,)`."""
    if not isinstance(config, BoundConfig):
        raise ValueError(f"config must be a BoundConfig, got {config!r}.")
    return {"bound": jnp.full(shape, config.initial, jnp.float32), **Statistics.empty(shape)._asdict()}


@default_modes()
def step(
    config: BoundConfig,
    state: State,
    x: ArrayLike,
    *,
    mask: ArrayLike | None,
    update_stats: ArrayLike,
    update_bound: ArrayLike,
    axis_names: AxesLike,
) -> State:
    """The state after `x`. If both switches are `False`, it is `state` itself."""
    x = arguments.array("x", x)
    _check_state(state, x.shape)
    mask = _checked_mask(mask, x.shape)
    update_stats, update_bound = _switch("update_stats", update_stats), _switch("update_bound", update_bound)
    if update_stats is False and update_bound is False:
        return state
    state = lax.stop_gradient(state)
    bound, statistics = state["bound"], Statistics(*(state[name] for name in Statistics._fields))
    if update_stats is not False:
        x = lax.stop_gradient(x).astype(jnp.float32)
        valid = jnp.isfinite(x) & mask & (x != 0 if config.exclude_zeros else True)
        batch = _of_batch(x, valid, tuple(range(x.ndim - bound.ndim)), _pooled_axes(axis_names, valid, bound))
        batch = Statistics(*map(_sharded_like, batch, statistics))
        statistics = running.select(update_stats, running.moved(statistics, batch, config.ema), statistics)
    if update_bound is not False:
        bound = jnp.where(update_bound & (statistics.count > 0), running.bound_from(statistics, config), bound)
        if config.reset:
            statistics = running.select(update_bound, Statistics.empty(()), statistics)
    return {"bound": bound, **statistics._asdict()}


def _of_batch(x: jax.Array, valid: jax.Array, dims: tuple[int, ...], axes: Axes) -> Statistics:
    """The statistics of the valid elements on all devices along `axes`. The count is 1 where there are any."""

    def across(collective: Any, *partials: jax.Array) -> jax.Array:
        return collective(mesh_axes.vary(jnp.stack(partials), axes), axes) if axes else jnp.stack(partials)

    def total(values: ArrayLike) -> jax.Array:
        return jnp.where(valid, values, jnp.float32(0)).sum(dims)

    below, above = across(lax.pmax, *(jnp.where(valid, side, -jnp.inf).max(dims, initial=-jnp.inf) for side in (-x, x)))
    # In units of a power of two near the largest magnitude, no sum or square overflows, and dividing is exact.
    peak = lax.bitcast_convert_type(jnp.clip(jnp.maximum(below, above), 2.0**-126, 2.0**126), jnp.int32)
    unit = lax.bitcast_convert_type(peak & _EXPONENT_BITS, jnp.float32)
    scaled = x / unit
    size, signed, magnitudes = across(lax.psum, total(1.0), total(scaled), total(jnp.abs(scaled)))
    divisor = jnp.maximum(size, 1)
    mean = signed / divisor
    (squares,) = across(lax.psum, total(jnp.square(scaled - mean)))
    moments = (unit * moment for moment in (mean, magnitudes / divisor, jnp.sqrt(squares / divisor)))
    extremes = (jnp.where(size > 0, extreme, 0) for extreme in (-below, above))
    return Statistics((size > 0).astype(jnp.int32), *moments, *extremes)


def _pooled_axes(axis_names: AxesLike, valid: jax.Array, bound: jax.Array) -> Axes:
    """By default, the manual axes along which devices hold different data and the same state."""
    if axis_names is not None:
        return mesh_axes.manual_axes("axis_names", axis_names)
    axes = mesh_axes.may_differ(valid)
    if axes and bound.ndim and not mesh_axes.types_are_tracked():
        raise ValueError(
            f"Under check_vma=False, a bound for each channel cannot tell which of the mesh axes {axes} split "
            "the channels. Name those that split the batch in axis_names."
        )
    return tuple(axis for axis in axes if axis not in mesh_axes.varying(bound))


def _sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """On an Explicit mesh the state would otherwise take on x's sharding, and could not be a loop's carry."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    return jax.reshard(x, sharding.update(spec=jax.typeof(like).sharding.spec))


def _check_state(state: State, shape: tuple[int, ...]) -> None:
    channels = state["bound"].shape
    if channels not in ((), shape[-1:]):
        raise ValueError(
            f"The state has shape {channels}, which must be () or x's last dimension, got x of shape {shape}."
        )
    for name, value in state.items():
        if value.dtype != (dtype := np.dtype(jnp.int32 if name == "count" else jnp.float32)):
            raise TypeError(f"The state's {name} must be {dtype}, got {value.dtype}. Convert only parameters' dtypes.")


def _checked_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | bool:
    if mask is None:
        return True
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got dtype {mask.dtype}.")
    # With fewer dimensions, a mask for tokens could line up with the channels.
    if mask.ndim != len(shape) or any(size not in (1, whole) for size, whole in zip(mask.shape, shape, strict=True)):
        raise ValueError(f"mask must have x's rank and broadcast to its shape, {shape}, got shape {mask.shape}.")
    return mask


def _switch(name: str, value: Any) -> jax.Array | bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, jax.Array | np.ndarray) or value.dtype != bool or value.ndim:
        raise ValueError(f"{name} must be True, False or a boolean scalar array, got {value!r}.")
    return jnp.asarray(value)
