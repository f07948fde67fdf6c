"""The Linen mixture of experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _moe
from pallas_te.layers._shared import KERNEL_INIT, ZEROS, Initializer
from pallas_te.layers.linen.basic import declare, features_of
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.moe.routing import MoEConfig
from pallas_te.sharding.axes import AxesLike, as_axes

COLLECTION = "routing"


class MoE(nn.Module):
    """A dropless mixture of experts, with the fields, arguments and parameters of the NNX layer.

    A `selection_bias` has no gradient, and so is kept in the `"routing"` collection.

    >>> layer = MoE(32, MoEConfig(num_experts=4, top_k=2))
    >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((5, 16)))
    >>> jax.tree.map(jnp.shape, variables["params"])
    {'expert_wi_kernel': (4, 16, 2, 32), 'expert_wo_kernel': (4, 32, 16), 'router': (16, 4)}
    """

    intermediate_dim: int
    moe: MoEConfig
    activation: str = "swiglu"
    norm: NormName | None = None
    epsilon: float = 1e-6
    zero_centered: bool = False
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer | None = None
    ln_bias_init: Initializer = ZEROS
    kernel_init: Initializer = KERNEL_INIT
    router_init: Initializer = KERNEL_INIT
    expert_axes: AxesLike = None
    fsdp_axes: AxesLike = None
    recipe: RecipeLike = INHERIT

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        *,
        padding_mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        return_routing: bool = False,
        fsdp_axes: AxesLike = None,
        amax_axes: AxesLike = None,
    ) -> Any:
        mesh, experts = jax.sharding.get_abstract_mesh(), as_axes(self.expert_axes)
        if self.is_initializing() and mesh.empty:  # Shapes and annotations need no mesh.
            experts = ()
        manual_experts = tuple(axis for axis in experts if axis in mesh.manual_axes)
        values = declare(self, _moe.parameters(self, features_of(x), nn.with_partitioning), fsdp_axes, manual_experts)
        bias = None
        if self.moe.selection_bias:
            bias = self.variable(COLLECTION, "selection_bias", jnp.zeros, self.moe.num_experts, jnp.float32).value
        axes = {"expert_axes": experts, "fsdp_axes": fsdp_axes, "amax_axes": amax_axes}
        y, routing = _moe.apply(self, x, values, bias, padding_mask=padding_mask, residual=residual, **axes)
        return (y, routing) if return_routing else y
