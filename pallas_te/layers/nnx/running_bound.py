"""The NNX layer that keeps a bound from running statistics."""

import jax
from flax import nnx
from jax.typing import ArrayLike

from pallas_te.numerics.formats import check_count, check_flag
from pallas_te.numerics.running import BoundConfig
from pallas_te.ops.emulation import running_bound
from pallas_te.sharding.axes import AxesLike


class RunningBound(nnx.Module):
    """A bound for `fake_quantize`, `quantize` or a product, from running statistics that it keeps as `nnx.BatchStat`.

    Args:
      num_features: For a bound for each channel, the size of x's last dimension. `None` gives one for the tensor.
      config: The formula, and how the statistics are gathered.
      use_running_average: Change nothing, and return the stored bound. `eval()` sets it and `train()` clears it.

    >>> layer = RunningBound(config=BoundConfig("maxima"))
    >>> [float(layer(jax.numpy.array(batch))) for batch in ([1.0, -7.0], [0.0, -4.0])]
    [7.0, 5.5]
    """

    def __init__(
        self,
        num_features: int | None = None,
        config: BoundConfig = BoundConfig(),  # noqa: B008
        *,
        use_running_average: bool = False,
    ) -> None:
        if num_features is not None:
            check_count("num_features", num_features, 0)
        self.num_features, self.config, self.use_running_average = num_features, config, use_running_average
        for name, value in running_bound.initial_state(config, () if num_features is None else (num_features,)).items():
            setattr(self, name, nnx.BatchStat(value))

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
        """Updates the statistics, then the bound, and returns the bound: float32, with no gradient.

        Args:
          x: A bfloat16, float16 or float32 array. Its infinities and NaNs do not count.
          mask: Which elements count: booleans of x's rank that broadcast to it.
          update_stats: Whether to add x to the statistics. It may be traced.
          update_bound: Whether to recompute the bound. It may be traced.
          use_running_average: In place of the layer's. If true, both switches are off.
          axis_names: Inside `shard_map`, the axes to pool over. The default is those that split x and not the state.
        """
        fixed = self.use_running_average if use_running_average is None else use_running_average
        check_flag("use_running_average", fixed)
        old = {name: getattr(self, name)[...] for name in running_bound.NAMES}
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
                getattr(self, name)[...] = value
        return jax.lax.stop_gradient(new["bound"])

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          use_running_average: If true, calls change nothing and return the stored bound.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
