"""`dense`, and its fusions with a norm and with an activation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_te.numerics.formats import check_wide
from pallas_te.numerics.formulas import Activation
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.arguments import NormName
from pallas_te.ops.chain import fusion
from pallas_te.ops.context import INHERIT, RecipeLike, resolve_recipe
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.product.build import dense_stage
from pallas_te.ops.product.stage import ArgumentNames
from pallas_te.ops.stages import noise
from pallas_te.ops.stages.base import Stage
from pallas_te.ops.stages.elementwise import ActivationStage, NormStage
from pallas_te.ops.weights.weight import CastWeight, Weight
from pallas_te.sharding.axes import AxesLike, manual_axes
from pallas_te.sharding.tensors import OutSharding

type TensorLike = ArrayLike | QuantizedTensor | CastWeight | FrozenWeight | Weight


def dense(
    x: TensorLike,
    kernel: TensorLike,
    bias: ArrayLike | None = None,
    *,
    out_sharding: OutSharding = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    lhs_bound: ArrayLike | None = None,
    rhs_bound: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    contracting_axes: AxesLike = None,
    sequence_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    output_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """`x @ kernel + bias`, with the product and its two gradients quantized as `recipe` says.

    Args:
      x: `(..., inputs)`: bfloat16, float16 or float32, or a `QuantizedTensor`.
      kernel: `(inputs, *outputs)`, in x's dtype or float32, or a `QuantizedTensor`.
      bias: `outputs`, or `None`.
      out_sharding: Over Explicit mesh axes, the result's sharding.
      recipe: A `Recipe`, `None` for no quantization, or `INHERIT` for `autocast`'s.
      key: For recipes that round stochastically. Rounding to nearest ignores it.
      lhs_bound: In place of x's amax. See `dot_general`.
      rhs_bound: In place of the kernel's.
      residual: Is added to the rounded result, whose shape it has, in the matmul's own kernel where that is possible.
        The sum has the residual's dtype, and the product's sharding.
      contracting_axes: Inside `shard_map`, the axes that split `inputs`. Partial products are
        summed over them, and the bias is added once.
      sequence_axes: Inside `shard_map`, axes that split the dimension before the features. If they
        are contracting axes, the result is reduce-scattered over them. If not, x is cast and gathered.
      fsdp_axes: Inside `shard_map`, axes that split the kernel's first dimension. It is cast and gathered.
      output_axes: Inside `shard_map`, axes that split the kernel's last dimension. With row or block
        scales, naming them gives the scales of one device.
      amax_axes: Inside `shard_map`, the axes that the operands are split over. The default is all.

    Returns:
      `(..., *outputs)`, in x's dtype or else the residual's.

    >>> import jax.numpy as jnp
    >>> dense(jnp.ones((2, 4), jnp.bfloat16), jnp.ones((4, 3)), jnp.arange(3.0))[0].tolist()
    [4.0, 5.0, 6.0]
    """
    x, weight = arguments.tensor("x", x), Weight.of("kernel", kernel)
    weight.check_dtype("kernel", x.dtype)
    return dense_general(
        x,
        weight,
        bias,
        dtype=x.dtype,
        out_sharding=out_sharding,
        recipe=recipe,
        key=key,
        bounds=Bounds.of(x, weight, lhs_bound, rhs_bound),
        residual=residual,
        contracting_axes=contracting_axes,
        sequence_axes=sequence_axes,
        fsdp_axes=fsdp_axes,
        output_axes=output_axes,
        amax_axes=amax_axes,
    )


def dense_general(
    x: TensorLike,
    kernel: TensorLike,
    bias: ArrayLike | None,
    *,
    dtype: np.dtype,
    batch: int = 0,
    contracted: int = 1,
    out_sharding: OutSharding = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    bounds: Bounds | None = None,
    residual: ArrayLike | None = None,
    cast: Callable[[Any], Stage] | None = None,
    amax_axes: AxesLike = None,
    **axes: AxesLike,
) -> Any:
    """`dense` over x's last `contracted` dimensions, with `batch` leading ones shared with the kernel.

    The compute dtype is `dtype`, whatever the operands' own. `cast` makes a last stage from the result's shape.
    """
    x, weight, recipe = arguments.tensor("x", x), Weight.of("kernel", kernel), resolve_recipe(recipe)
    options: dict[str, Any] = {"batch": batch, "contracted": contracted, "key": key, "bounds": bounds, **axes}
    stage = dense_stage(x, weight, bias, recipe, dtype, **options)
    placing: dict[str, Any] = {"out_sharding": out_sharding, "amax_axes": amax_axes}
    if cast is None:
        return fusion.run_and_add([stage], x, residual, **placing)
    if residual is None and out_sharding is None:
        return fusion.run([stage, cast(stage.result(x))], x, amax_axes=amax_axes)
    y = fusion.run_and_add([stage], x, residual, **placing)
    return fusion.run([cast(y)], y, amax_axes=amax_axes)


def norm_dense(
    x: ArrayLike,
    kernel: TensorLike,
    bias: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    norm: NormName = "layer",
    epsilon: float = 1e-6,
    zero_centered: bool = False,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    contracting_axes: AxesLike = None,
    sequence_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    output_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """A norm, then `dense`. The norm's output goes from float32 to FP8 and is never stored wide.

    Args:
      x: `(..., inputs)`.
      kernel: `(inputs, *outputs)`.
      bias: `outputs`, or `None`.
      scale: The norm's scale, `(inputs,)`, or `None`.
      norm_bias: The norm's bias, `(inputs,)`, or `None`.
      norm: `"layer"` or `"rms"`.
      epsilon: As in `layer_norm`.
      zero_centered: As in `layer_norm`.
      dtype: The compute dtype, which is the result's. The default is x's.
      out_sharding: As in `dense`.
      recipe: As in `dense`.
      key: As in `dense`.
      contracting_axes: As in `dense`. The norm's statistics are summed over them too.
      sequence_axes: As in `dense`.
      fsdp_axes: As in `dense`.
      output_axes: As in `dense`.
      amax_axes: As in `dense`.

    Returns:
      `(..., *outputs)`.
    """
    x = arguments.array("x", x)
    options: dict[str, Any] = {"scale": scale, "norm_bias": norm_bias, "norm": norm, "epsilon": epsilon}
    options |= {"zero_centered": zero_centered, "dtype": dtype, "recipe": recipe, "key": key}
    axes: dict[str, Any] = {"sequence_axes": sequence_axes, "fsdp_axes": fsdp_axes, "output_axes": output_axes}
    stages = norm_dense_stages(x, kernel, bias, **options, contracting_axes=contracting_axes, **axes)
    return fusion.run(stages, x, out_sharding=out_sharding, amax_axes=amax_axes)


def norm_dense_stages(
    x: jax.Array,
    kernel: TensorLike,
    bias: ArrayLike | None,
    *,
    scale: ArrayLike | None,
    norm_bias: ArrayLike | None,
    norm: NormName,
    epsilon: float,
    zero_centered: bool,
    dtype: DTypeLike | None,
    recipe: RecipeLike,
    key: jax.Array | None = None,
    contracting_axes: AxesLike = None,
    **axes: Any,
) -> list[Stage]:
    """The chain that `norm_dense` runs."""
    weight = Weight.of("kernel", kernel)
    dtype = _compute_dtype(dtype, x, kernel=weight)
    formula = arguments.make_norm(norm, epsilon, zero_centered)
    features = manual_axes("contracting_axes", contracting_axes)
    normalize = NormStage.of(x, formula, scale, norm_bias, dtype, features, "norm_bias")
    product = dense_stage(x, weight, bias, resolve_recipe(recipe), dtype, key=key, contracting_axes=features, **axes)
    return [normalize, product]


def norm_mlp(
    x: ArrayLike,
    wi_kernel: TensorLike,
    wo_kernel: TensorLike,
    wi_bias: ArrayLike | None = None,
    wo_bias: ArrayLike | None = None,
    *,
    activation: str = "gelu",
    scale: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    norm: NormName | None = "layer",
    epsilon: float = 1e-6,
    zero_centered: bool = False,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    residual: ArrayLike | None = None,
    contracting_axes: AxesLike = None,
    sequence_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """A norm, `dense`, an activation and `dense`. Neither the norm's nor the activation's output is stored wide.

    Args:
      x: `(..., hidden)`.
      wi_kernel: `(hidden, parts, intermediate)`. `parts` is 2 for a gated activation, whose
        part 0 is activated, and otherwise 1.
      wo_kernel: `(intermediate, outputs)`.
      wi_bias: `(parts, intermediate)`, or `None`.
      wo_bias: `(outputs,)`, or `None`.
      activation: `"gelu"` (the tanh form), `"silu"`, `"relu"` or `"squared_relu"`, or gated:
        `"geglu"`, `"swiglu"`, `"reglu"` or `"squared_reglu"`.
      scale: As in `norm_dense`.
      norm_bias: As in `norm_dense`.
      norm: `"layer"`, `"rms"`, or `None` for no norm.
      epsilon: As in `layer_norm`.
      zero_centered: As in `layer_norm`.
      dtype: The compute dtype, which is the result's. The default is x's.
      out_sharding: Over Explicit mesh axes, the result's sharding. The default is x's.
      recipe: As in `dense`.
      key: As in `dense`.
      residual: As in `dense`. If it is `x` itself, the norm's backward kernel also adds up x's two gradients.
      contracting_axes: Inside `shard_map`, the axes that split `intermediate`.
      sequence_axes: Inside `shard_map`, those of `contracting_axes` that also split the dimension
        before the features, of x and of the result.
      fsdp_axes: Inside `shard_map`, axes that split `hidden` in `wi_kernel` and `outputs` in `wo_kernel`.
      amax_axes: As in `dense`.

    Returns:
      `(..., outputs)`, in the compute dtype or else the residual's.
    """
    x = arguments.array("x", x)
    wi, wo = Weight.of("wi_kernel", wi_kernel), Weight.of("wo_kernel", wo_kernel)
    dtype = _compute_dtype(dtype, x, wi_kernel=wi, wo_kernel=wo)
    recipe, formula = resolve_recipe(recipe), Activation(activation)
    if wi.ndim != 3 or wi.shape[1] != formula.parts:
        raise ValueError(
            f"With {activation!r}, wi_kernel must have shape (hidden, {formula.parts}, intermediate), got {wi.shape}."
        )
    if wo.ndim != 2:
        raise ValueError(f"wo_kernel must have shape (intermediate, outputs), got {wo.shape}.")
    if not set(manual_axes("sequence_axes", sequence_axes)) <= set(manual_axes("contracting_axes", contracting_axes)):
        raise ValueError(f"sequence_axes {sequence_axes!r} must be among contracting_axes {contracting_axes!r}.")

    stages: list[Stage] = []
    if norm is not None:
        norm_formula = arguments.make_norm(norm, epsilon, zero_centered)
        stages.append(NormStage.of(x, norm_formula, scale, norm_bias, dtype, bias_name="norm_bias"))
    elif scale is not None or norm_bias is not None:
        raise ValueError("scale and norm_bias belong to the norm, so with norm=None they must be None.")

    up_key, down_key = noise.split(key, 2) if key is not None and recipe and recipe.is_stochastic else (None, None)
    product = functools.partial(
        dense_stage, recipe=recipe, dtype=dtype, sequence_axes=sequence_axes, fsdp_axes=fsdp_axes
    )
    up = product(
        x, wi, wi_bias, key=up_key, names=ArgumentNames("x", "wi_kernel", "wi_bias"), output_axes=contracting_axes
    )
    activate = ActivationStage(dtype, formula)
    hidden, names = activate.result(up.result(x)), ArgumentNames("the activation", "wo_kernel", "wo_bias")
    down = product(hidden, wo, wo_bias, key=down_key, names=names, contracting_axes=contracting_axes, fsdp_dim=1)
    return fusion.run_and_add(
        [*stages, up, activate, down], x, residual, out_sharding=out_sharding, amax_axes=amax_axes
    )


def _compute_dtype(dtype: DTypeLike | None, x: jax.Array, **weights: Weight) -> np.dtype:
    if dtype is not None:
        return check_wide("dtype", dtype)
    for name, weight in weights.items():
        weight.check_dtype(name, x.dtype)
    return x.dtype
