"""What the NNX and Linen layers have in common: which parameters each has, and which op it calls.

Both kinds of module keep their options under the same attribute names, and pass themselves as `layer`.
In the layers, as in Flax, a *kernel* is a weight matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from pallas_te.numerics.delayed import history
from pallas_te.numerics.formulas import Activation
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops import arguments, dense, norms
from pallas_te.ops.arguments import NormName
from pallas_te.ops.attention.rotary import Rotary
from pallas_te.ops.chain import ends, fusion
from pallas_te.ops.context import resolve_dtype, resolve_recipe
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.stages.cast import CastStage
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding.axes import AxesLike, manual_axes
from pallas_te.sharding.tensors import OutSharding

type Initializer = Callable[..., Any]
type Sizes = int | Sequence[int]
type Values = dict[str, Any]

KERNEL_INIT: Initializer = jax.nn.initializers.lecun_normal()
ZEROS: Initializer = jax.nn.initializers.zeros
ROUNDING = "rounding"  # The stream of keys for stochastic rounding.


class ManualAxes(TypedDict, total=False):
    """How the caller's `shard_map` splits a layer's operands. See `pallas_te.dense`."""

    contracting_axes: AxesLike
    sequence_axes: AxesLike
    fsdp_axes: AxesLike
    output_axes: AxesLike
    amax_axes: AxesLike


class Parameter(NamedTuple):
    """A parameter's shape and initializer. After `stack` dimensions of experts, `inputs` dimensions are its fan-in."""

    shape: tuple[int, ...]
    init: Initializer
    inputs: int = 0
    stack: int = 0

    def initialize(self, key: jax.Array, dtype: Any) -> Any:
        """Initializes the parameter as a matrix or a vector, as Flax does, and keeps any partitioning annotation."""
        stack, shape = self.shape[: self.stack], self.shape[self.stack :]
        fan_in, fan_out = math.prod(shape[: self.inputs]), math.prod(shape[self.inputs :])
        value = self.init(key, (*stack, fan_in, fan_out) if self.inputs else (fan_out,), dtype)
        if isinstance(value, nnx.VariableMetadata):
            return dataclasses.replace(value, raw_value=value.raw_value.reshape(self.shape))
        return jax.tree.map(lambda array: array.reshape(self.shape), value)


type Parameters = dict[str, Parameter | None]


def is_per_expert(name: str) -> bool:
    """Whether a kernel, and its state, have a leading dimension of experts."""
    return name.startswith("expert_")


def as_weight(name: str, kernel: Any) -> Weight:
    return Weight.of(name, kernel, stack=int(is_per_expert(name)))


def scaling_states(layer: Any, names: Iterable[str]) -> dict[str, Callable[[], jax.Array]]:
    """If the layer's recipe is delayed: for each kernel among `names`, the name and initializer of its state."""
    kernels = [name for name in names if name.endswith("kernel")]
    recipe = resolve_recipe(layer.recipe) if kernels else None
    if recipe is None or not recipe.history:
        return {}
    states: dict[str, Callable[[], jax.Array]] = {}
    for name in kernels:
        stack = (layer.moe.num_experts,) if is_per_expert(name) else ()
        states[name.replace("kernel", history.NAME)] = functools.partial(history.initial, recipe.history, stack)
    return states


def with_states(values: Values, states: dict[str, jax.Array | None]) -> Values:
    """Pairs each kernel with its state."""
    kernels = {name.replace(history.NAME, "kernel"): state for name, state in states.items()}
    return values | {
        name: dataclasses.replace(as_weight(name, values[name]), state=state, keeps_state=True)
        for name, state in kernels.items()
    }


def rounds_stochastically(layer: Any) -> bool:
    """Whether the layer's recipe rounds stochastically, and so needs a key."""
    recipe = resolve_recipe(getattr(layer, "recipe", None))
    return recipe is not None and recipe.is_stochastic


def with_keys(layer: Any, values: Values, draw: Callable[[], Any]) -> Values:
    """If the layer's recipe rounds stochastically, gives each kernel a key from `draw`."""
    keyed = {}
    for name, kernel in values.items():
        if name.endswith("kernel") and rounds_stochastically(layer):
            keyed[name] = dataclasses.replace(as_weight(name, kernel), key=draw())
    return values | keyed


def as_tuple(sizes: Sizes) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def compute_dtype(layer: Any, x: Any, values: Values) -> np.dtype:
    dtype = resolve_dtype(layer.dtype)
    if dtype is not None:
        return dtype
    return jnp.result_type(x.dtype, *(value.dtype for value in values.values() if value is not None))


def norm_parameters(
    layer: Any, features: int, scale: bool, bias: Initializer | None, bias_name: str = "bias"
) -> Parameters:
    """By default the scale starts as the identity: ones, or zeros if it is zero-centred."""
    scale_init = layer.scale_init or (ZEROS if layer.zero_centered else jax.nn.initializers.ones)
    return {
        "scale": Parameter((features,), scale_init) if scale else None,
        bias_name: None if bias is None else Parameter((features,), bias),
    }


def apply_norm(layer: Any, name: NormName, x: jax.Array, values: Values, feature_axes: AxesLike) -> jax.Array:
    x = arguments.array("x", x)
    norm, dtype = arguments.make_norm(name, layer.epsilon, layer.zero_centered), compute_dtype(layer, x, values)
    return norms.normalize(norm, x, values.get("scale"), values.get("bias"), dtype=dtype, feature_axes=feature_axes)


def dense_parameters(layer: Any, inputs: Sizes, outputs: Sizes, batch: tuple[int, ...] = ()) -> Parameters:
    inputs, outputs = batch + as_tuple(inputs), as_tuple(outputs)
    return {
        "kernel": Parameter(inputs + outputs, layer.kernel_init, len(inputs)),
        "bias": Parameter(batch + outputs, layer.bias_init) if layer.use_bias else None,
    }


def contracted_dims(axis: Sizes, batch_dims: Sizes, ndim: int) -> tuple[int, ...]:
    """`axis` as sorted, non-negative dimensions, which is the order of the kernel's dimensions."""
    axes, batch = as_tuple(axis), as_tuple(batch_dims)
    if sorted(batch) != list(range(len(batch))):
        raise ValueError(f"The batch dimensions must be x's leading ones, (0, 1, ...), got {batch}.")
    dims = sorted({dim + ndim if dim < 0 else dim for dim in axes})
    if len(dims) != len(axes) or not all(len(batch) <= dim < ndim for dim in dims):
        raise ValueError(f"axis must name distinct dimensions of x (rank {ndim}) that are not batch ones, got {axis}.")
    return tuple(dims)


def output_quantizer(quantizer: Any) -> Quantizer:
    """Checks a dense layer's `quantizer`."""
    if arguments.own_quantizer(quantizer).is_stochastic:
        raise ValueError("A layer's quantizer cannot round stochastically. Follow the layer with a Quantize instead.")
    return quantizer


def apply_dense(
    layer: Any,
    x: Any,
    values: Values,
    out_sharding: OutSharding,
    axis: Sizes = -1,
    batch_dims: Sizes = (),
    quantizer: Quantizer | None = None,
    lhs_bound: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    **axes: Unpack[ManualAxes],
) -> Any:
    x = arguments.tensor("x", x)
    dims, batch = contracted_dims(axis, batch_dims, x.ndim), len(as_tuple(batch_dims))
    order = (*(dim for dim in range(x.ndim) if dim not in dims), *dims)
    bounds = Bounds.of(x, None, lhs_bound, None).transposed(order)
    if order != tuple(range(x.ndim)):
        x = arguments.array("x, to contract dimensions other than its last,", x).transpose(order)
    dtype, bias = compute_dtype(layer, x, values), values.get("bias")

    def cast(y: Any) -> CastStage:
        return CastStage.of(y, output_quantizer(quantizer), axes=manual_axes("output_axes", axes.get("output_axes")))

    options: dict[str, Any] = {"dtype": dtype, "batch": batch, "contracted": len(dims), "out_sharding": out_sharding}
    product: Callable[..., Any] = functools.partial(
        dense.dense_general, x, values["kernel"], recipe=layer.recipe, bounds=bounds, **options
    )
    if not batch or bias is None:
        return product(bias=bias, residual=residual, cast=None if quantizer is None else cast, **axes)
    # The matmul's epilogue has one bias for all batches.
    y = product(bias=None, **axes) + jnp.expand_dims(bias.astype(dtype), range(batch, x.ndim - len(dims)))
    if residual is not None:
        y = ends.add(arguments.array("residual", residual, y.shape), y)
    return y if quantizer is None else fusion.run([cast(y)], y, amax_axes=axes.get("amax_axes"))


def fused_norm_parameters(layer: Any, features: int) -> Parameters:
    arguments.make_norm(layer.norm, layer.epsilon, layer.zero_centered)
    return norm_parameters(layer, features, True, layer.ln_bias_init if layer.norm == "layer" else None, "ln_bias")


def _fused_options(layer: Any, x: jax.Array, values: Values) -> dict[str, Any]:
    return {
        "scale": values["scale"],
        "norm_bias": values.get("ln_bias"),
        "norm": layer.norm,
        "epsilon": layer.epsilon,
        "zero_centered": layer.zero_centered,
        "dtype": compute_dtype(layer, arguments.array("x", x), values),
        "recipe": layer.recipe,
    }


def apply_norm_dense(
    layer: Any, x: jax.Array, values: Values, out_sharding: OutSharding, **axes: Unpack[ManualAxes]
) -> jax.Array:
    options = _fused_options(layer, x, values)
    return dense.norm_dense(x, values["kernel"], values.get("bias"), out_sharding=out_sharding, **options, **axes)


def project_heads(
    layer: Any, x: jax.Array, values: Values, rotary: Rotary | None, amax_axes: AxesLike
) -> tuple[Any, jax.Array]:
    """`apply_norm_dense` for attention. See `fusion.project_heads`."""
    stages = dense.norm_dense_stages(x, values["kernel"], values.get("bias"), **_fused_options(layer, x, values))
    return fusion.project_heads(stages, x, rotary, amax_axes)


def mlp_parameters(layer: Any, hidden: int) -> Parameters:
    wide = Activation(layer.activation).parts, layer.intermediate_dim
    return {
        "wi_kernel": Parameter((hidden, *wide), layer.wi_kernel_init, 1),
        "wi_bias": Parameter(wide, layer.wi_bias_init) if layer.use_bias else None,
        "wo_kernel": Parameter((layer.intermediate_dim, hidden), layer.wo_kernel_init, 1),
        "wo_bias": Parameter((hidden,), layer.wo_bias_init) if layer.use_bias else None,
    }


def apply_mlp(
    layer: Any,
    x: jax.Array,
    values: Values,
    out_sharding: OutSharding,
    residual: ArrayLike | None,
    **axes: Unpack[ManualAxes],
) -> jax.Array:
    if axes.pop("output_axes", None) is not None:
        raise ValueError("An MLP takes no output_axes: its contracting_axes split the intermediate dimension.")
    weights = values["wi_kernel"], values["wo_kernel"], values.get("wi_bias"), values.get("wo_bias")
    options: dict[str, Any] = {**_fused_options(layer, x, values), "residual": residual, **axes}
    return dense.norm_mlp(x, *weights, activation=layer.activation, out_sharding=out_sharding, **options)
