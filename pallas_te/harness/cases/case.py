"""What a case is, and how it is named."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pallas_te.harness.tolerances import Tolerance
from pallas_te.numerics import scaling
from pallas_te.numerics.tiling import Shape

type Outputs = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a kernel.

    Attributes:
      name: What it is, with its dtype and shape.
      inputs: Pytrees of `Random`.
      call: Takes a target and the inputs, and returns arrays by name.
      tolerances: By output. The rest are `Close()`.
      reference: Takes the inputs. The default is `call` on the twins.
      is_deterministic: Whether two runs on the same inputs must give the same bytes.
    """

    name: str
    inputs: tuple[Any, ...]
    call: Callable[..., Outputs]
    tolerances: Mapping[str, Tolerance] = dataclasses.field(default_factory=dict)
    reference: Callable[..., Outputs] | None = None
    is_deterministic: bool = True

    @property
    def kind(self) -> str:
        """The name without its dtype and shape."""
        return self.name.rsplit(" ", 2)[0]


def case_name(kind: str, dtype: Any, shape: Shape) -> str:
    """Names are unique, and `--only` matches them."""
    return f"{kind} {np.dtype(dtype).name} {'x'.join(map(str, shape))}"


def outputs(**arrays: jax.Array | None) -> Outputs:
    """Drops what was not asked for. How an amax is split into partials is the kernel's business."""
    return {name: scaling.amax_of(x) if name.endswith("amax") else x for name, x in arrays.items() if x is not None}
