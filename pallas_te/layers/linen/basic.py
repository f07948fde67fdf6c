"""The Linen norms and dense layers, and the layers that fuse them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import errors
from flax import linen as nn
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _sequential, _shared
from pallas_te.layers._shared import KERNEL_INIT, ROUNDING, ZEROS, Initializer, ManualAxes, Sizes
from pallas_te.layers.linen import lora
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.stages.base import Stage
from pallas_te.ops.stages.noise import NoKeyYet
from pallas_te.ops.weights.weight import is_frozen
from pallas_te.sharding.axes import AxesLike, as_axes, manual_axes, partition
from pallas_te.sharding.tensors import OutSharding

COLLECTION = "scaling"


def declare(
    layer: Any, parameters: _shared.Parameters, fsdp_axes: AxesLike = None, expert_axes: AxesLike = None
) -> _shared.Values:
    """Creates or fetches the parameters. Under these manual axes, this device has a shard of each kernel."""
    shards, expert_shards = lax.axis_size(manual_axes("fsdp_axes", fsdp_axes)), lax.axis_size(as_axes(expert_axes))
    if shards > 1 and layer.is_initializing():
        raise ValueError("With fsdp_axes a kernel would be initialized for its shard's fan-in. Call init without them.")
    if expert_shards > 1 and layer.is_initializing():
        raise ValueError("Inside shard_map, every device would initialize the same experts. Call init outside it.")
    values = {}
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        if name.endswith("kernel"):
            shape = list(parameter.shape)
            dim = -1 if name.endswith("wo_kernel") else parameter.stack  # FSDP splits the hidden dimension.
            if shape[dim] % shards:
                raise ValueError(
                    f"fsdp_axes {fsdp_axes!r} span {shards} devices, which cannot split {name}'s {shape[dim]}."
                )
            shape[dim] //= shards
            shape[0] //= expert_shards if parameter.stack else 1
            parameter = parameter._replace(shape=tuple(shape))
        values[name] = param(layer, name, parameter.shape, parameter.initialize, layer.param_dtype)
    values, states = lora.with_adapters(layer, parameters, values), _shared.scaling_states(layer, parameters)
    values = _shared.with_states(
        values, {name: scaling_state(layer, name, initial) for name, initial in states.items()}
    )
    return _shared.with_keys(layer, values, functools.partial(rounding_key, layer))


def param(layer: Any, name: str, shape: tuple[int, ...], init: Initializer, *args: Any) -> Any:
    """`layer.param`. Flax would check a frozen weight by the shape of its codes, which are transposed."""
    stored = layer.get_variable("params", name)
    if stored is None:
        return layer.param(name, lambda *args: _placed(init(*args)), *args)
    if not is_frozen(stored):
        return layer.param(name, init, *args)
    if stored.shape != tuple(shape):
        raise errors.ScopeParamShapeError(name, layer.scope.path_text, stored.shape, shape)
    return layer.param(name, lambda key: stored)


def _placed(value: Any) -> Any:
    """Splits a new parameter as it is annotated. Over Explicit axes, Flax only asserts that it is split so."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    if not (explicit and isinstance(value, nn.Partitioned)):
        return value
    names: Any = value.names
    if isinstance(value, nn.LogicallyPartitioned):
        names = nn.logical_to_mesh_axes(names, value.rules)
    spec = tuple(tuple(axis for axis in as_axes(axes) if axis in explicit) for axes in names)
    return value.replace_boxed(jax.reshard(value.value, partition(spec)))


def rounding_key(layer: Any) -> Any:
    """A key from the layer's stream. `init` needs no key, and a call that is not differentiated may need none."""
    if layer.has_rng(ROUNDING):
        return layer.make_rng(ROUNDING)
    return jax.random.key(0) if layer.is_initializing() else NoKeyYet()


def scaling_state(layer: Any, name: str, initial: Callable[[], jax.Array]) -> jax.Array | None:
    """Fetches delayed scaling's state, or creates it if the collection is mutable. A checkpoint may have none."""
    if layer.has_variable(COLLECTION, name) or layer.is_mutable_collection(COLLECTION):
        return layer.variable(COLLECTION, name, initial).value
    if layer.is_initializing():
        raise ValueError(
            f"Delayed scaling keeps its history in the {COLLECTION!r} collection, which init cannot write here. "
            f"Add it to mutable=, or under nn.scan or nn.vmap use variable_axes={{'params': 0, {COLLECTION!r}: 0}}."
        )
    return None


def features_of(x: jax.Array) -> int:
    if not x.ndim:
        raise ValueError("x must have a feature dimension, got a scalar.")
    return x.shape[-1]


class LayerNorm(nn.Module):
    """`pallas_te.layer_norm`, with the parameters of Flax's `LayerNorm`: `scale` and `bias`."""

    epsilon: float = 1e-6
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = ZEROS
    scale_init: Initializer | None = None
    zero_centered: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, *, feature_axes: AxesLike = None) -> jax.Array:
        return _shared.apply_norm(self, "layer", x, self._values(x), feature_axes)

    @nn.compact
    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.norm_stages(self, "layer", x, self._values(x))

    @nn.nowrap
    def _values(self, x: Any) -> _shared.Values:
        bias_init = self.bias_init if self.use_bias else None
        return declare(self, _shared.norm_parameters(self, features_of(x), self.use_scale, bias_init))


class RMSNorm(nn.Module):
    """`pallas_te.rms_norm`, with the parameter of Flax's `RMSNorm`: `scale`."""

    epsilon: float = 1e-6
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    use_scale: bool = True
    scale_init: Initializer | None = None
    zero_centered: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, *, feature_axes: AxesLike = None) -> jax.Array:
        return _shared.apply_norm(self, "rms", x, self._values(x), feature_axes)

    @nn.compact
    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.norm_stages(self, "rms", x, self._values(x))

    @nn.nowrap
    def _values(self, x: Any) -> _shared.Values:
        return declare(self, _shared.norm_parameters(self, features_of(x), self.use_scale, None))


class Dense(nn.Module):
    """`pallas_te.dense`, with the parameters of Flax's `Dense`: `kernel` and `bias`.

    It takes an array or a `QuantizedTensor`. With a `quantizer` it returns a `QuantizedTensor`. A call's `lhs_bound`
    replaces x's amax, as in `pallas_te.dot_general`.
    """

    features: int
    use_bias: bool = True
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = KERNEL_INIT
    bias_init: Initializer = ZEROS
    recipe: RecipeLike = INHERIT
    quantizer: Quantizer | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: Any,
        *,
        out_sharding: OutSharding = None,
        lhs_bound: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        **axes: Unpack[ManualAxes],
    ) -> Any:
        values = self._values(x, axes.get("fsdp_axes"))
        return _shared.apply_dense(
            self, x, values, out_sharding, quantizer=self.quantizer, lhs_bound=lhs_bound, residual=residual, **axes
        )

    @nn.compact
    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.dense_stages(self, x, self._values(x))

    @nn.nowrap
    def _values(self, x: Any, fsdp_axes: AxesLike = None) -> _shared.Values:
        return declare(self, _shared.dense_parameters(self, features_of(x), self.features), fsdp_axes)


class DenseGeneral(nn.Module):
    """`Dense` from the dimensions `axis` to `features`, with the parameters of Flax's `DenseGeneral`."""

    features: Sizes
    axis: Sizes = -1
    batch_dims: Sizes = ()
    use_bias: bool = True
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = KERNEL_INIT
    bias_init: Initializer = ZEROS
    recipe: RecipeLike = INHERIT
    quantizer: Quantizer | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: Any,
        *,
        out_sharding: OutSharding = None,
        lhs_bound: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        **axes: Unpack[ManualAxes],
    ) -> Any:
        values = self._values(x, axes.get("fsdp_axes"))
        return _shared.apply_dense(
            self, x, values, out_sharding, self.axis, self.batch_dims, self.quantizer, lhs_bound, residual, **axes
        )

    @nn.compact
    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.dense_stages(self, x, self._values(x), self.axis)

    @nn.nowrap
    def _values(self, x: Any, fsdp_axes: AxesLike = None) -> _shared.Values:
        inputs = [x.shape[dim] for dim in _shared.contracted_dims(self.axis, self.batch_dims, x.ndim)]
        batch = x.shape[: len(_shared.as_tuple(self.batch_dims))]
        return declare(self, _shared.dense_parameters(self, inputs, self.features, batch), fsdp_axes)


class LayerNormDenseGeneral(nn.Module):
    """`pallas_te.norm_dense`. Parameters: `scale`, `ln_bias` (if `norm="layer"`), `kernel` and `bias`."""

    features: Sizes
    norm: NormName = "layer"
    epsilon: float = 1e-6
    zero_centered: bool = False
    use_bias: bool = True
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer | None = None
    ln_bias_init: Initializer = ZEROS
    kernel_init: Initializer = KERNEL_INIT
    bias_init: Initializer = ZEROS
    recipe: RecipeLike = INHERIT

    @nn.compact
    def __call__(self, x: jax.Array, *, out_sharding: OutSharding = None, **axes: Unpack[ManualAxes]) -> jax.Array:
        return _shared.apply_norm_dense(self, x, self._values(x, axes.get("fsdp_axes")), out_sharding, **axes)

    @nn.compact
    def _project_heads(self, x: jax.Array, rotary: Any, amax_axes: AxesLike) -> tuple[Any, jax.Array]:
        return _shared.project_heads(self, x, self._values(x), rotary, amax_axes)

    @nn.nowrap
    def _values(self, x: Any, fsdp_axes: AxesLike = None) -> _shared.Values:
        hidden = features_of(x)
        parameters = _shared.fused_norm_parameters(self, hidden) | _shared.dense_parameters(self, hidden, self.features)
        return declare(self, parameters, fsdp_axes)


class LayerNormMLP(nn.Module):
    """`pallas_te.norm_mlp`.

    Parameters: `scale`, `ln_bias` (if `norm="layer"`), `wi_kernel` (hidden, parts, intermediate),
    `wi_bias` (parts, intermediate), `wo_kernel` (intermediate, hidden) and `wo_bias`.

    >>> layer = LayerNormMLP(intermediate_dim=32, norm="rms", activation="swiglu", use_bias=False)
    >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((4, 16)))
    >>> jax.tree.map(jnp.shape, variables["params"])
    {'scale': (16,), 'wi_kernel': (16, 2, 32), 'wo_kernel': (32, 16)}
    """

    intermediate_dim: int
    activation: str = "gelu"
    norm: NormName = "layer"
    epsilon: float = 1e-6
    zero_centered: bool = False
    use_bias: bool = True
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer | None = None
    ln_bias_init: Initializer = ZEROS
    wi_kernel_init: Initializer = KERNEL_INIT
    wi_bias_init: Initializer = ZEROS
    wo_kernel_init: Initializer = KERNEL_INIT
    wo_bias_init: Initializer = ZEROS
    recipe: RecipeLike = INHERIT

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        *,
        out_sharding: OutSharding = None,
        residual: ArrayLike | None = None,
        **axes: Unpack[ManualAxes],
    ) -> jax.Array:
        parameters = _shared.fused_norm_parameters(self, features_of(x)) | _shared.mlp_parameters(self, features_of(x))
        return _shared.apply_mlp(
            self, x, declare(self, parameters, axes.get("fsdp_axes")), out_sharding, residual, **axes
        )
