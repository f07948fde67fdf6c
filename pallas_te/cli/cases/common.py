"""What a case is, and the shapes, names and values that the cases share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.cli.inputs import Random
from pallas_te.cli.tolerances import (
    Tolerance,
)
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm

type Outputs = dict[str, jax.Array]
type Shape = tuple[int, ...]

BF16, _, F32 = WIDE_DTYPES
SMALL, LARGE = (70, 100), (16390, 4100)
LARGE_ELEMENTS = LARGE[0] * LARGE[1]
NORMS = Norm(centred=False), Norm(centred=True, zero_centered=True)
_MATRIX = Dims(0, 1, 1)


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
    return {name: scaling.amax_of(x) if name == "amax" else x for name, x in arrays.items() if x is not None}


def variants(on_gpu: bool, turn: int, small: Shape, large: Shape) -> list[tuple[np.dtype, Shape]]:
    """The dtypes and shapes that one kernel is tried on."""
    dtype = WIDE_DTYPES[turn % len(WIDE_DTYPES)]
    return [*((each, small) for each in WIDE_DTYPES), (dtype, large)] if on_gpu else [(dtype, small)]


def mx_exponents(words: jax.Array) -> jax.Array:
    """From MX words `(batch, k / 128, rows)` to each block's biased exponent, `(batch, rows, k / 32)`.

    It goes by the layout's definition, and shares no code with `numerics.microscaling`, which the kernels use.
    """
    batch, steps, rows = words.shape
    row, block = np.arange(rows), np.arange(4 * steps)
    place = row if rows % 128 else row // 128 * 128 + row % 32 * 4 + row % 128 // 32
    shifts = (8 * (block % 4)).astype(np.uint32)
    return ((words[:, block // 4, place[:, None]] >> shifts) & 255).astype(jnp.int32).reshape(batch, rows, -1)


def mx_scales(words: jax.Array, k: int) -> jax.Array:
    """The float32 inverse scale of each of `(batch, rows, k)` codes."""
    return jnp.repeat(lax.bitcast_convert_type(mx_exponents(words) << 23, F32), 32, axis=-1)[..., :k]


def norm_inputs(norm: Norm, dtype: np.dtype, shape: Shape) -> tuple[Random, dict[str, Random], dict[str, Random]]:
    """The input, the parameters, and statistics like the input's."""
    parameters = {"scale": Random(shape[1:], dtype, 0.0 if norm.zero_centered else 1.0, 0.2)}
    statistics = {"rstd": Random(shape[:1], F32, 1.0, 0.1)}
    if norm.centred:
        parameters["bias"], statistics["mean"] = Random(shape[1:], dtype), Random(shape[:1], F32, 0.5, 0.1)
    return Random(shape, dtype, mean=0.5), parameters, statistics


def _expression(formula: Any, matrices: Any, per_row: Any = (), per_column: Any = ()) -> Expression:
    return Expression(matrices, dict(per_row), dict(per_column), formula, _MATRIX)


def plain(x: Any) -> Expression:
    """An array, whose last two dimensions are its rows and columns."""
    return Expression.of(x, Dims(len(x.shape) - 2, 1, 1))


def normed(norm: Norm, dtype: np.dtype, shape: Shape) -> Expression:
    """A norm's output, from statistics that are known."""
    x, parameters, statistics = norm_inputs(norm, dtype, shape)
    return _expression(norm, {"x": x}, statistics, parameters)


def activated(activation: Activation, dtype: np.dtype, shape: Shape) -> tuple[Expression, Expression]:
    """An activation's output of this shape, and its input's gradient."""
    z = {"z": Random((shape[0], activation.parts, shape[1]), dtype)}
    return _expression(activation, z), _expression(ActivationGradient(activation), z | {"dy": Random(shape, dtype)})
