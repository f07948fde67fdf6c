"""The NNX norms and dense layers, and the layers that fuse them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from flax.errors import TraceContextError
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _lora, _sequential, _shared
from pallas_te.layers._shared import KERNEL_INIT, ROUNDING, ZEROS, Initializer, ManualAxes, Sizes
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.stages.base import Stage
from pallas_te.ops.stages.noise import NoKeyYet
from pallas_te.ops.weights.weight import Adapter
from pallas_te.sharding.axes import AxesLike
from pallas_te.sharding.tensors import OutSharding

type Metadata = Mapping[str, Any]
_NONE: Mapping[Any, Any] = MappingProxyType({})
_ROUNDING_SALT = 0x726E64
LORA = "_lora"  # After a kernel's name, the name of its adapter.


class ScalingState(nnx.Variable):
    """The amax history of a layer that was built under delayed scaling. See `pallas_te.with_scaling_state`."""


# The filter for `nnx.DiffState`, `nnx.split` and `nnx.Optimizer`: the history moves by way of its gradient.
TRAINED = nnx.Any(nnx.Param, ScalingState)


def rounding_key(layer: Any) -> Any:
    """A key from the layer's stream. A call that is not differentiated may run without one."""
    if not hasattr(layer, ROUNDING):
        return NoKeyYet()
    try:
        return getattr(layer, ROUNDING)()
    except TraceContextError:  # A transformation closes over the layer, so its stream cannot move.
        return NoKeyYet()


def with_state(layer: Any, values: _shared.Values) -> _shared.Values:
    """Pairs each kernel with its scaling state and its key, if it has any."""
    values = _shared.with_states(values, {name: getattr(layer, name).get_value() for name in layer._states})
    return _shared.with_keys(layer, values, lambda: rounding_key(layer))


def adapter_of(layer: Any, name: str) -> Adapter | None:
    """The factors that `add_lora` has given the parameter `name`."""
    lora = getattr(layer, name + LORA, None)
    return None if lora is None else Adapter(lora.lora_a[...], lora.lora_b[...])


class Layer(nnx.Module):
    """Owns parameters, and what its recipe needs: scaling state, and a stream of keys named `rounding`."""

    def _declare(self, parameters: _shared.Parameters, dtype: DTypeLike, rngs: nnx.Rngs, **metadata: Metadata) -> None:
        self.param_dtype, self._names = dtype, tuple(parameters)
        self._ranks = tuple(None if parameter is None else len(parameter.shape) for parameter in parameters.values())
        for name, parameter in parameters.items():
            if parameter is None:
                setattr(self, name, nnx.data(None))
            else:
                key = rngs.params()
                setattr(self, name, nnx.Param(parameter.initialize(key, dtype), **metadata.get(name, {})))
        states = _shared.scaling_states(self, parameters)
        self._states = tuple(states)
        for name, initial in states.items():
            setattr(self, name, ScalingState(initial()))
        if _shared.rounds_stochastically(self):
            # Drawing from the default stream would make the parameters of later layers depend on the recipe.
            key = rngs[ROUNDING]() if ROUNDING in rngs else jax.random.fold_in(key, _ROUNDING_SALT)
            setattr(self, ROUNDING, nnx.RngStream(key, tag=ROUNDING))

    def _values(self) -> _shared.Values:
        values = {name: variable.get_value() for name in self._names if (variable := getattr(self, name)) is not None}
        for name in values:
            if (adapter := adapter_of(self, name)) is not None:
                values[name] = _lora.attached(name, values[name], adapter)
        return with_state(self, values)


class LayerNorm(Layer):
    """`pallas_te.layer_norm`, with the parameters of Flax's `LayerNorm`: `scale` and `bias`."""

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = ZEROS,
        scale_init: Initializer | None = None,
        bias_metadata: Metadata = _NONE,
        scale_metadata: Metadata = _NONE,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon, self.zero_centered, self.dtype, self.scale_init = epsilon, zero_centered, dtype, scale_init
        parameters = _shared.norm_parameters(self, num_features, use_scale, bias_init if use_bias else None)
        self._declare(parameters, param_dtype, rngs, scale=scale_metadata, bias=bias_metadata)

    def __call__(self, x: jax.Array, *, feature_axes: AxesLike = None) -> jax.Array:
        return _shared.apply_norm(self, "layer", x, self._values(), feature_axes)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.norm_stages(self, "layer", x, self._values())


class RMSNorm(Layer):
    """`pallas_te.rms_norm`, with the parameter of Flax's `RMSNorm`: `scale`."""

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer | None = None,
        scale_metadata: Metadata = _NONE,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon, self.zero_centered, self.dtype, self.scale_init = epsilon, zero_centered, dtype, scale_init
        parameters = {"scale": _shared.norm_parameters(self, num_features, use_scale, None)["scale"]}
        self._declare(parameters, param_dtype, rngs, scale=scale_metadata)

    def __call__(self, x: jax.Array, *, feature_axes: AxesLike = None) -> jax.Array:
        return _shared.apply_norm(self, "rms", x, self._values(), feature_axes)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.norm_stages(self, "rms", x, self._values())


class DenseGeneral(Layer):
    """Contracts the dimensions `axis` into `out_features`, with the parameters of Flax's `LinearGeneral`.

    It takes an array or a `QuantizedTensor`. With a `quantizer` it returns a `QuantizedTensor`. A call's `lhs_bound`
    replaces x's amax, as in `pallas_te.dot_general`.
    """

    quantizer: Quantizer | None = None

    def __init__(
        self,
        in_features: Sizes,
        out_features: Sizes,
        *,
        axis: Sizes = -1,
        batch_axis: Mapping[int, int] = _NONE,
        use_bias: bool = True,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = ZEROS,
        kernel_metadata: Metadata = _NONE,
        bias_metadata: Metadata = _NONE,
        recipe: RecipeLike = INHERIT,
        quantizer: Quantizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.quantizer = quantizer and _shared.output_quantizer(quantizer)
        self.axis, self.batch_dims = _shared.as_tuple(axis), tuple(sorted(batch_axis))
        if len(self.axis) != len(_shared.as_tuple(in_features)):
            raise ValueError(f"in_features must have a size for each of axis {axis}, got {in_features}.")
        self.use_bias, self.dtype, self.recipe = use_bias, dtype, recipe
        self.kernel_init, self.bias_init = kernel_init, bias_init
        parameters = _shared.dense_parameters(
            self, in_features, out_features, tuple(batch_axis[dim] for dim in self.batch_dims)
        )
        self._declare(parameters, param_dtype, rngs, kernel=kernel_metadata, bias=bias_metadata)

    def __call__(
        self,
        x: Any,
        out_sharding: OutSharding = None,
        *,
        lhs_bound: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        **axes: Unpack[ManualAxes],
    ) -> Any:
        return _shared.apply_dense(
            self,
            x,
            self._values(),
            out_sharding,
            self.axis,
            self.batch_dims,
            self.quantizer,
            lhs_bound,
            residual,
            **axes,
        )

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.dense_stages(self, x, self._values(), self.axis)


class Dense(DenseGeneral):
    """`pallas_te.dense`, with the parameters of Flax's `Linear`. It takes `DenseGeneral`'s options but for the axes.

    >>> Dense(16, 4, rngs=nnx.Rngs(0))(jnp.ones((2, 16))).shape
    (2, 4)
    """

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, out_features, axis=-1, batch_axis=_NONE, rngs=rngs, **options)


class LayerNormDenseGeneral(Layer):
    """`pallas_te.norm_dense`. Parameters: `scale`, `ln_bias` (if `norm="layer"`), `kernel` and `bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: Sizes,
        *,
        norm: NormName = "layer",
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        use_bias: bool = True,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer | None = None,
        ln_bias_init: Initializer = ZEROS,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = ZEROS,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm, self.epsilon, self.zero_centered = norm, epsilon, zero_centered
        self.use_bias, self.dtype, self.recipe = use_bias, dtype, recipe
        self.scale_init, self.ln_bias_init = scale_init, ln_bias_init
        self.kernel_init, self.bias_init = kernel_init, bias_init
        parameters = _shared.fused_norm_parameters(self, in_features)
        parameters |= _shared.dense_parameters(self, in_features, out_features)
        self._declare(parameters, param_dtype, rngs)

    def __call__(self, x: jax.Array, out_sharding: OutSharding = None, **axes: Unpack[ManualAxes]) -> jax.Array:
        return _shared.apply_norm_dense(self, x, self._values(), out_sharding, **axes)

    def _project_heads(self, x: jax.Array, rotary: Any, amax_axes: AxesLike) -> tuple[Any, jax.Array]:
        return _shared.project_heads(self, x, self._values(), rotary, amax_axes)


class LayerNormMLP(Layer):
    """`pallas_te.norm_mlp`.

    Parameters: `scale`, `ln_bias` (if `norm="layer"`), `wi_kernel` (hidden, parts, intermediate),
    `wi_bias` (parts, intermediate), `wo_kernel` (intermediate, hidden) and `wo_bias`.
    """

    def __init__(
        self,
        in_features: int,
        intermediate_dim: int,
        *,
        activation: str = "gelu",
        norm: NormName = "layer",
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        use_bias: bool = True,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer | None = None,
        ln_bias_init: Initializer = ZEROS,
        wi_kernel_init: Initializer = KERNEL_INIT,
        wi_bias_init: Initializer = ZEROS,
        wo_kernel_init: Initializer = KERNEL_INIT,
        wo_bias_init: Initializer = ZEROS,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.intermediate_dim, self.activation = intermediate_dim, activation
        self.norm, self.epsilon, self.zero_centered = norm, epsilon, zero_centered
        self.use_bias, self.dtype, self.recipe = use_bias, dtype, recipe
        self.scale_init, self.ln_bias_init = scale_init, ln_bias_init
        self.wi_kernel_init, self.wi_bias_init = wi_kernel_init, wi_bias_init
        self.wo_kernel_init, self.wo_bias_init = wo_kernel_init, wo_bias_init
        parameters = _shared.fused_norm_parameters(self, in_features) | _shared.mlp_parameters(self, in_features)
        self._declare(parameters, param_dtype, rngs)

    def __call__(
        self,
        x: jax.Array,
        out_sharding: OutSharding = None,
        *,
        residual: ArrayLike | None = None,
        **axes: Unpack[ManualAxes],
    ) -> jax.Array:
        return _shared.apply_mlp(self, x, self._values(), out_sharding, residual, **axes)
