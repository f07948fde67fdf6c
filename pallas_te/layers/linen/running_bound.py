"""The Linen layer that keeps a bound from running statistics."""

import jax
from flax import linen as nn
from jax.typing import ArrayLike

from pallas_te.layers.linen.basic import features_of
from pallas_te.numerics.formats import check_flag
from pallas_te.numerics.running import BoundConfig
from pallas_te.ops import arguments
from pallas_te.ops.emulation import running_bound
from pallas_te.sharding.axes import AxesLike


class RunningBound(nn.Module):
    """A bound for `fake_quantize`, `quantize` or a product, from running statistics that it keeps in `batch_stats`.

    As with `nn.BatchNorm`, `init` updates nothing, and a call that updates needs that collection to be mutable.

    Attributes:
      config: The formula, and how the statistics are gathered.
      per_channel: Keep a bound for each index of x's last dimension, rather than one for the tensor.
      use_running_average: Change nothing, and return the stored bound.
    """

    config: BoundConfig = BoundConfig()
    per_channel: bool = False
    use_running_average: bool = False

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        update_stats: ArrayLike = True,
        update_bound: ArrayLike = True,
        use_running_average: bool | None = None,
        axis_names: AxesLike = None,
    ) -> jax.Array:
        """Updates the statistics, then the bound, and returns the bound. The NNX layer lists the arguments."""
        fixed = self.use_running_average if use_running_average is None else use_running_average
        check_flag("use_running_average", fixed)
        check_flag("per_channel", self.per_channel)
        fixed = fixed or self.is_initializing()
        shape = (features_of(arguments.array("x", x)),) if self.per_channel else ()
        initial = running_bound.initial_state(self.config, shape)
        variables = {name: self.variable("batch_stats", name, initial.get, name) for name in initial}
        old = {name: jax.numpy.asarray(variable.value) for name, variable in variables.items()}
        if old["bound"].shape != shape:
            raise ValueError(
                f"With per_channel={self.per_channel} and this x the state must have shape {shape}, "
                f"got {old['bound'].shape}."
            )
        new = running_bound.step(
            self.config,
            old,
            x,
            mask=mask,
            update_stats=False if fixed else update_stats,
            update_bound=False if fixed else update_bound,
            axis_names=axis_names,
        )
        if new is not old:
            for name, value in new.items():
                variables[name].value = value
        return jax.lax.stop_gradient(new["bound"])
