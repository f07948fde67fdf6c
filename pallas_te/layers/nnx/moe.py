"""The NNX mixture of experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _moe
from pallas_te.layers._shared import KERNEL_INIT, ZEROS, Initializer
from pallas_te.layers.nnx.basic import Layer
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.moe.routing import MoEConfig
from pallas_te.sharding.axes import AxesLike


class SelectionBias(nnx.Variable):
    """A float32 bias for each expert, which steers the choice of experts. It has no gradient: move it by the counts."""


class MoE(Layer):
    """A dropless mixture of experts: each token goes through the `top_k` MLPs that a float32 router scores highest.

    `recipe` quantizes the experts, and each has its own scales. With `parts` as in `pallas_te.norm_mlp`, it has:

      `router` (hidden, experts), and if the config asks for one a `SelectionBias`, `selection_bias` (experts,).
      `expert_wi_kernel` (experts, hidden, parts, intermediate) and `expert_wo_kernel` (experts, intermediate, hidden).
      With shared experts, `shared_wi_kernel` and `shared_wo_kernel`: one MLP that is as wide as all of them.
      With a norm, `scale`, and `ln_bias` if it is `"layer"`.

    Args:
      in_features: The hidden size, of the input and of the result.
      intermediate_dim: One expert's width.
      moe: The experts, and how tokens choose among them.
      activation: As in `pallas_te.norm_mlp`.
      norm: What normalizes the input first: `"layer"`, `"rms"` or `None`.
      epsilon: The norm's.
      zero_centered: The norm's.
      dtype: The compute dtype.
      param_dtype: The stored dtype.
      scale_init: The norm's.
      ln_bias_init: The norm's.
      kernel_init: The initializer of each expert's kernels, with no sharding annotation.
      router_init: The router's.
      expert_axes: The mesh axes that split the experts, of any kind. Tokens travel along them as codes.
      fsdp_axes: Explicit or Auto mesh axes that split each kernel's hidden dimension.
      recipe: As in `pallas_te.dense`.
      rngs: For the parameters.

    >>> layer = MoE(16, 32, MoEConfig(num_experts=4, top_k=2), rngs=nnx.Rngs(0))
    >>> y, routing = layer(jnp.ones((3, 5, 16)), return_routing=True)
    >>> y.shape, int(routing.counts.sum())
    ((3, 5, 16), 30)
    """

    def __init__(
        self,
        in_features: int,
        intermediate_dim: int,
        moe: MoEConfig,
        *,
        activation: str = "swiglu",
        norm: NormName | None = None,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer | None = None,
        ln_bias_init: Initializer = ZEROS,
        kernel_init: Initializer = KERNEL_INIT,
        router_init: Initializer = KERNEL_INIT,
        expert_axes: AxesLike = None,
        fsdp_axes: AxesLike = None,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.intermediate_dim, self.moe, self.activation = intermediate_dim, moe, activation
        self.norm, self.epsilon, self.zero_centered = norm, epsilon, zero_centered
        self.scale_init, self.ln_bias_init = scale_init, ln_bias_init
        self.kernel_init, self.router_init = kernel_init, router_init
        self.dtype, self.recipe, self.expert_axes, self.fsdp_axes = dtype, recipe, expert_axes, fsdp_axes
        self._declare(_moe.parameters(self, in_features, nnx.with_partitioning), param_dtype, rngs)
        bias = SelectionBias(jnp.zeros(moe.num_experts, jnp.float32))
        self.selection_bias: SelectionBias | None = bias if moe.selection_bias else nnx.data(None)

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
        """Mixes the experts' results for each token.

        Args:
          x: `(*tokens, hidden)`.
          padding_mask: `tokens`: true at real tokens. Padding goes to no routed expert, and is not counted.
          residual: Is added to the result, and gives it its dtype.
          return_routing: Whether to return a `Routing` too, with the load-balancing loss and each expert's count.
          fsdp_axes: Inside `shard_map`, axes that split each kernel's hidden dimension.
          amax_axes: Inside `shard_map`, the axes that split this call's tokens. Scales and the `Routing` cover them
            all. The default is every axis that the router does not vary over.

        Returns:
          An array of x's shape and sharding, or that and the `Routing`.
        """
        bias = None if self.selection_bias is None else self.selection_bias[...]
        axes = {"expert_axes": self.expert_axes, "fsdp_axes": fsdp_axes, "amax_axes": amax_axes}
        y, routing = _moe.apply(self, x, self._values(), bias, padding_mask=padding_mask, residual=residual, **axes)
        return (y, routing) if return_routing else y
