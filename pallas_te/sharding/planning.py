"""From the shardings of a product's operands to the collectives that it needs. Pure bookkeeping."""

import dataclasses
from typing import NamedTuple

from pallas_te.sharding.axes import Axes, Spec, beyond, common_prefix, flatten, nested


class GemmDims(NamedTuple):
    """A product's dimensions: `lhs` is batch, m, k; `rhs` is batch, k, n; the result is batch, m, n.

    The first four fields count dimensions. With `lhs_mn_major`, lhs is batch, k, m instead, and with `rhs_k_major`,
    rhs is batch, n, k.
    """

    batch: int
    m: int
    k: int
    n: int
    lhs_mn_major: bool = False
    rhs_k_major: bool = False

    def names(self) -> tuple[tuple[str, ...], ...]:
        """A name for each dimension of lhs, rhs and the result."""
        b, m, k, n = (tuple(f"{group}{i}" for i in range(count)) for group, count in zip("bmkn", self, strict=False))
        lhs = k + m if self.lhs_mn_major else m + k
        rhs = n + k if self.rhs_k_major else k + n
        return b + lhs, b + rhs, b + m + n

    def spread(self, split: Spec) -> tuple[Spec, ...]:
        """The specs of lhs, rhs and the result, from an entry for each batch, m, k and n dimension, in that order."""
        order = [f"{group}{i}" for group, count in zip("bmkn", self, strict=False) for i in range(count)]
        return tuple(tuple(split[order.index(name)] for name in names) for names in self.names())


@dataclasses.dataclass(frozen=True)
class Collectives:
    """What a product does across manual mesh axes. The backward pass does the transposes.

    Attributes:
      gather_lhs: For each dimension, the axes to all-gather over, after the cast.
      gather_rhs: The same for the right operand.
      scatter: For each dimension of the result, the axes to reduce-scatter partial products over.
      sum: The axes to all-reduce partial products over.
    """

    gather_lhs: Spec
    gather_rhs: Spec
    scatter: Spec
    sum: Axes = ()

    @property
    def are_none(self) -> bool:
        return not any((*self.gather_lhs, *self.gather_rhs, *self.scatter, self.sum))

    @property
    def reduces(self) -> bool:
        """Whether each device holds only a partial product."""
        return bool(self.sum) or any(self.scatter)

    def __or__(self, other: "Collectives") -> "Collectives":
        gathers = nested(self.gather_lhs, other.gather_lhs), nested(self.gather_rhs, other.gather_rhs)
        return Collectives(*gathers, nested(self.scatter, other.scatter), self.sum + other.sum)


class ShardingPlan(NamedTuple):
    """The shardings that a product takes and gives, its collectives, and the split that `GemmDims.spread` takes."""

    lhs: Spec
    rhs: Spec
    result: Spec
    collectives: Collectives
    split: Spec


def plan(
    dims: GemmDims, lhs: Spec, rhs: Spec, wanted: Spec | None, *, may_sum: bool = True, keep_lhs: bool = False
) -> ShardingPlan:
    """Gives each mesh axis to one dimension of the product, and gathers it wherever else it appears.

    Args:
      dims: The product's dimensions.
      lhs: The left operand's sharding.
      rhs: The right operand's sharding.
      wanted: The sharding asked of the result, if any. It is met where that costs nothing extra.
      may_sum: Whether the result may be a sum of partial products.
      keep_lhs: Whether the left operand has to stay as it is.
    """
    lhs_names, rhs_names, result_names = dims.names()
    left, right = dict(zip(lhs_names, lhs, strict=True)), dict(zip(rhs_names, rhs, strict=True))
    asked = dict(zip(result_names, wanted, strict=True)) if wanted is not None else {}
    b, m, k, n = ([name for name in left | right if name[0] == group] for group in "bmkn")
    summable = k if may_sum else []
    # Where x and w want one mesh axis for different dimensions, the axes of x's batch stay with x (FSDP)
    # and the axes of x's sequence go to w (sequence parallelism).
    batch_axes = []
    if len(m) == 1:  # A matrix has both on its rows, where the first axis counts as the batch's.
        batch_axes.append((m[0], left[m[0]][:1]))
    elif m:
        batch_axes.append((m[0], left[m[0]]))
    # Dimensions claim mesh axes in this order of priority.
    claims = [
        *(left.items() if keep_lhs else ()),
        *((name, side[name]) for side in (left, right) for name in b),
        *((name, common_prefix(left[name], right[name])) for name in summable),
        *asked.items(),
        *batch_axes,
        *((name, right[name]) for name in n),
        *((name, left[name]) for name in m),
        *((name, side[name]) for side in (left, right) for name in summable),
    ]
    split: dict[str, Axes] = dict.fromkeys(left | right, ())
    for index, (name, axes) in enumerate(claims):
        is_frozen = keep_lhs and name in left and index >= len(left)
        if not is_frozen and axes[: len(split[name])] == split[name]:
            for axis in axes[len(split[name]) :]:
                if axis in flatten(split.values()):
                    break
                split[name] += (axis,)

    def gathers(operand: dict[str, Axes]) -> Spec:
        elsewhere = flatten(axes for name, axes in split.items() if name not in operand)
        return tuple(beyond(held, split[name], elsewhere) for name, held in operand.items())

    def spec(names: tuple[str, ...], extra: Spec) -> Spec:
        return tuple(split[name] + axes for name, axes in zip(names, extra, strict=True))

    summed = flatten(split[name] for name in k)
    scatter = tuple(beyond(asked.get(name, ()), split[name], summed) for name in result_names)
    all_reduced = tuple(axis for axis in summed if axis not in flatten(scatter))
    collectives = Collectives(gathers(left), gathers(right), scatter, all_reduced)
    return ShardingPlan(
        lhs=spec(lhs_names, collectives.gather_lhs),
        rhs=spec(rhs_names, collectives.gather_rhs),
        result=spec(result_names, scatter),
        collectives=collectives,
        split=tuple(split[name] for name in b + m + k + n),
    )
