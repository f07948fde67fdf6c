"""Which kernels get an adapter, and of what rank. NNX and Linen share this."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.conversion.rules import Path, Plan
from pallas_te.layers import _shared
from pallas_te.numerics.formats import check_count
from pallas_te.ops.weights.weight import Adapter

ALREADY = "This model has adapters already. Merge them with merge_lora before you add others."


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The arguments of `add_lora`. They choose as a conversion's do, with a rank in a recipe's place."""

    plan: Any

    @classmethod
    def of(cls, rank: int | None, rules: Mapping[str, int | None] | None) -> "Ranks":
        rules = {} if rules is None else rules
        if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
            raise TypeError(f"rules must map path patterns to ranks, as {{'*/out': None}} does, got {rules!r}.")
        ranks: dict[str, Any] = {f"rules[{pattern!r}]": value for pattern, value in rules.items()} | {"rank": rank}
        for name, value in ranks.items():
            if value is not None:
                check_count(name, value, 1)
        return cls(Plan(ranks["rank"], tuple(zip(rules, ranks.values(), strict=False))))

    def __getitem__(self, path: Path) -> int | None:
        return self.plan.choose(path).recipe

    def check(self, kernels: Iterable[Path]) -> None:
        """Raises unless every rule decides for one of the kernels that could have an adapter, and one gets any."""
        kernels = list(kernels)
        if not kernels:
            raise ValueError(
                "The model has no kernel that can take an adapter. Those are the dense kernels of pallas_te's own "
                "layers, without batch dimensions. For Flax's layers use nnx.LoRA or nnx.LoRALinear."
            )
        self.plan.check(kernels, "kernel that can take an adapter")
        if not any(self[path] for path in kernels):
            raise ValueError("rank and rules give no kernel an adapter.")


def can_adapt(layer: Any, name: str) -> bool:
    """Whether a layer's parameter is one matrix to its product. Routed experts and batched kernels are many."""
    is_batched = bool(_shared.as_tuple(getattr(layer, "batch_dims", ())))
    return name.endswith("kernel") and not _shared.is_per_expert(name) and not is_batched


def initial(key: jax.Array, stack: tuple[int, ...], fan_in: int, rank: int, fan_out: int) -> Adapter:
    """As `nnx.LoRA` starts: He's uniform distribution, and zeros, so that the model is unchanged."""
    limit = (6 / max(fan_in, 1)) ** 0.5
    a = jax.random.uniform(key, (*stack, fan_in, rank), jnp.float32, -limit, limit)
    return Adapter(a, jnp.zeros((*stack, rank, fan_out), jnp.float32))


def attached(name: str, kernel: Any, adapter: Adapter) -> Any:
    """The kernel as the ops take it with its adapter."""
    return dataclasses.replace(_shared.as_weight(name, kernel), adapter=adapter)
