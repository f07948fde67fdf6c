"""What the NNX and Linen mixtures of experts have in common: their parameters, and how their parts connect."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.layers import _shared, _transformer
from pallas_te.layers._shared import Parameter, Parameters, Values
from pallas_te.numerics.formats import check_count
from pallas_te.numerics.formulas import Activation
from pallas_te.ops import arguments, dense, norms
from pallas_te.ops.chain import ends
from pallas_te.ops.context import resolve_recipe
from pallas_te.ops.moe import mesh
from pallas_te.ops.moe.routing import MoEConfig, Routing
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import AxesLike, as_axes, manual_axes


def check_config(config: MoEConfig) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"moe must be an MoEConfig, such as MoEConfig(num_experts=8, top_k=2), got {config!r}.")


def parameters(layer: Any, hidden: int, annotate: _transformer.Annotate) -> Parameters:
    """Every expert is initialized as a dense MLP of its size would be."""
    config, init, width = layer.moe, layer.kernel_init, layer.intermediate_dim
    check_config(config)
    check_count("intermediate_dim", width, 1)
    parts, stack, shared_width = (
        Activation(layer.activation).parts,
        (config.num_experts,),
        config.shared_experts * width,
    )
    experts, fsdp = as_axes(layer.expert_axes), as_axes(layer.fsdp_axes)
    by_expert = _transformer.spec_entry(experts)
    # An axis that splits the experts has split their weights already.
    by_hidden = _transformer.spec_entry(tuple(axis for axis in fsdp if axis not in experts))

    def stacked(shape: tuple[int, ...], split: tuple[Any, ...]) -> Parameter:
        def init_each(key: jax.Array, flat: tuple[int, ...], dtype: Any) -> jax.Array:
            return jax.vmap(lambda key: _plain(init(key, flat[1:], dtype)))(jax.random.split(key, flat[0]))

        return Parameter(
            stack + shape, annotate(init_each, (by_expert, *split)) if experts or fsdp else init_each, 1, 1
        )

    found: Parameters = {} if layer.norm is None else _shared.fused_norm_parameters(layer, hidden)
    found["router"] = Parameter((hidden, config.num_experts), layer.router_init, 1)
    found["expert_wi_kernel"] = stacked((hidden, parts, width), (by_hidden, None, None))
    found["expert_wo_kernel"] = stacked((width, hidden), (None, by_hidden))
    if config.shared_experts:
        inits = _transformer.kernel_inits(init, layer.fsdp_axes, None, annotate)
        found["shared_wi_kernel"] = Parameter((hidden, parts, shared_width), inits["wi"], 1)
        found["shared_wo_kernel"] = Parameter((shared_width, hidden), inits["wo"], 1)
    return found


def _plain(kernel: Any) -> Any:
    """One list of axis names cannot suit kernels of different ranks."""
    if not isinstance(kernel, jax.Array | np.ndarray):
        raise TypeError(
            f"The experts' kernel_init must return an array, got a {type(kernel).__name__}. In place of "
            "with_partitioning, give the layer expert_axes and fsdp_axes."
        )
    return kernel


def apply(
    layer: Any,
    x: Any,
    values: Values,
    selection_bias: jax.Array | None,
    *,
    padding_mask: Any,
    residual: Any,
    fsdp_axes: AxesLike,
    amax_axes: AxesLike,
    expert_axes: AxesLike,
) -> tuple[jax.Array, Routing]:
    """`fsdp_axes` are the call's, which are manual."""
    x, recipe = arguments.array("x", x), resolve_recipe(layer.recipe)
    if not x.ndim:
        raise ValueError("x must have a feature dimension, got a scalar.")
    dtype, is_real = _shared.compute_dtype(layer, x, values), _real_tokens(x, padding_mask)
    if layer.norm is not None:
        norm = arguments.make_norm(layer.norm, layer.epsilon, layer.zero_centered)
        x = norms.normalize(norm, x, values["scale"], values.get("ln_bias"), dtype=dtype, feature_axes=None)
    router = arguments.array("router", values["router"])
    wi, wo = (_shared.as_weight(name, values[name]) for name in ("expert_wi_kernel", "expert_wo_kernel"))
    axes = _parallelism(layer, x, router, expert_axes, fsdp_axes, amax_axes)
    weights = mesh.Parameters(router, selection_bias, wi, wo)
    y, routing = mesh.routed_experts(x, is_real, weights, layer.moe, Activation(layer.activation), recipe, dtype, axes)
    if layer.moe.shared_experts:
        kernels = values["shared_wi_kernel"], values["shared_wo_kernel"]
        options: dict[str, Any] = {"dtype": dtype, "recipe": recipe, "fsdp_axes": fsdp_axes, "amax_axes": amax_axes}
        y += dense.norm_mlp(x, *kernels, activation=layer.activation, norm=None, **options)
    return y if residual is None else ends.add(arguments.array("residual", residual, y.shape), y), routing


def _real_tokens(x: jax.Array, padding_mask: Any) -> jax.Array:
    if padding_mask is None:
        return jnp.ones(x.shape[:-1], bool)
    mask = jnp.asarray(padding_mask)
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"padding_mask must have x's shape without the features, {x.shape[:-1]}, got {mask.shape}.")
    if not (mask.dtype == bool or jnp.issubdtype(mask.dtype, jnp.integer)):
        raise TypeError(f"padding_mask must be boolean, true at real tokens, got dtype {mask.dtype}.")
    return mask.astype(bool)


def _parallelism(
    layer: Any, x: jax.Array, router: jax.Array, expert_axes: AxesLike, fsdp_axes: AxesLike, amax_axes: AxesLike
) -> mesh.Parallelism:
    """Along an axis that the router varies over, as over pipeline stages, devices run different layers."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    annotated = tuple(axis for axis in as_axes(layer.fsdp_axes) if axis not in manual)
    experts, fsdp = as_axes(expert_axes), manual_axes("fsdp_axes", fsdp_axes) + annotated
    if amax_axes is None:
        shared = tuple(axis for axis in manual if axis in experts + fsdp or axis not in mesh_axes.varying(router))
    else:
        shared = manual_axes("amax_axes", amax_axes)
    return mesh.Parallelism(experts, fsdp, tuple(axis for axis in shared if axis in mesh_axes.may_differ(x)))
