"""`QuantizedTensor`: codes that carry their own scale."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_te._modes import default_modes
from pallas_te.numerics.formats import FORMATS, Format
from pallas_te.numerics.scheme import TENSOR, Granularity, ScaleScheme
from pallas_te.numerics.tiling import Tiling


def register_by_scheme[T: type](cls: T) -> T:
    """`register_dataclass`, with `tensor_scale_inv` as a child only under a two-level `scheme`.

    Even a child that is `None` is part of the tree that Orbax stores, so checkpoints without it would not load.
    """
    fields = dataclasses.fields(cls)
    static = tuple(field.name for field in fields if field.metadata.get("static"))
    arrays = tuple(field.name for field in fields if field.name not in static)
    one_level = tuple(name for name in arrays if name != "tensor_scale_inv")

    def flatten(x: Any) -> tuple[list[tuple[Any, Any]], Any]:
        names = arrays if x.scheme.is_two_level else one_level
        children = [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in names]
        return children, tuple(getattr(x, name) for name in static)

    def unflatten(settings: Any, children: Any) -> Any:
        names = arrays if len(children) == len(arrays) else one_level
        return cls(**dict(zip(names + static, (*children, *settings), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


@register_by_scheme
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTensor:
    """A tensor `x` held as codes and inverse scales, with `x ~ data * scale_inv`. A pytree.

    Get one from `quantize` or a norm, and pass it to `dense` in place of an array.

    Attributes:
      data: The codes, in x's shape.
      scale_inv: Float32, or E8M0 for MX blocks and E4M3 for NVFP4's: a scalar, or an entry for each row or block,
        in x's order. An entry is NaN if what it covers held an infinity or a NaN.
      tensor_scale_inv: For NVFP4's blocks, a float32 scalar that multiplies all of `scale_inv`, and that is NaN in
        its place. Otherwise `None`.
      dtype: The dtype of x.
      code_format: Internal. The format, if the dtype of `data` does not say it.
      tiling: Internal. What the row or block scales cover.
      power_of_two: Internal. Whether the scales were rounded to one.
      four_over_six: Internal. As in the `Quantizer`.
      transposed: Internal. If present, codes with x's first dimension last, for a sum over that dimension.
      transposed_scale_inv: Internal. Their row or block scales, laid out for the kernels.
      carrier: Internal. The tensor's gradient sink. Codes and scale carry no gradient, since JAX would give
        FP8 codes an FP8 cotangent, which flushes small gradients to zero. The gradient goes straight
        through to this wide array of x's shape instead. It is never read, so inside `jit` it costs
        nothing, and a tensor made outside any JAX transformation has none.
    """

    data: jax.Array
    scale_inv: jax.Array
    tensor_scale_inv: jax.Array | None = None
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    code_format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    tiling: Tiling | None = dataclasses.field(default=None, metadata={"static": True})
    power_of_two: bool = dataclasses.field(default=False, metadata={"static": True})
    four_over_six: bool = dataclasses.field(default=False, metadata={"static": True})
    transposed: jax.Array | None = None
    transposed_scale_inv: jax.Array | None = None
    carrier: jax.Array | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a pickle from the first release, the tiling holds a granularity instead of its scheme."""
        if (tiling := state["tiling"]) is not None and not isinstance(tiling.scheme, ScaleScheme):
            state = state | {"tiling": tiling._replace(scheme=ScaleScheme.of(tiling.scheme))}
        vars(self).update(state)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of x."""
        return self.data.shape

    @property
    def ndim(self) -> int:
        """The rank of x."""
        return self.data.ndim

    @property
    def format(self) -> Format:
        """The format of the codes."""
        return self.code_format or FORMATS[self.data.dtype]

    @property
    def granularity(self) -> Granularity:
        """What shares a scale, as in `Quantizer`."""
        return self.scheme.granularity

    @property
    def scheme(self) -> ScaleScheme:
        """Internal. What follows from `granularity`."""
        return TENSOR if self.tiling is None else self.tiling.scheme

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """Its leading dimensions, if it holds several tensors with scales of their own, as a result of `vmap` does."""
        if self.tiling is None:
            return self.scale_inv.shape
        return self.shape[: max(self.ndim - self.tiling.rows - self.tiling.columns, 0)]

    def retiled(self) -> "QuantizedTensor":
        """Brings `tiling` up to date after `vmap` or `scan` has taken leading dimensions from the arrays."""
        tiling = self.tiling
        if tiling is None or self.ndim >= tiling.rows + tiling.columns:
            return self
        tiling = tiling._replace(rows=self.ndim - tiling.columns)
        if tiling.contracts_rows or tiling.rows < 0 or self.scale_inv.shape != tiling.natural_shape(self.shape):
            raise ValueError(
                f"This QuantizedTensor, now of shape {self.shape}, was mapped over a dimension that its scales "
                f"({self.granularity}) run across. Quantize inside the function that is mapped."
            )
        return dataclasses.replace(self, tiling=tiling)

    def checked(self, name: str) -> "QuantizedTensor":
        """Internal. Raises unless the arrays of argument `name` are still those of one tensor."""
        x = self.retiled()
        format = x.code_format or FORMATS.get(x.data.dtype)
        if format is None or x.data.dtype != format.dtype or x.scale_inv.dtype != x.scheme.scale_dtype:
            raise TypeError(
                f"{name} must have {format or 'FP8'} codes and a {x.scheme.scale_dtype} scale, "
                f"got {x.data.dtype} and {x.scale_inv.dtype}. Convert dtypes before quantizing, not after."
            )
        check_tensor_scale(name, x.scheme, x.tensor_scale_inv, x.stack_shape)
        if x.stack_shape:
            raise ValueError(
                f"{name} is a stack of QuantizedTensors with scales of shape {x.scale_inv.shape}. Map over it."
            )
        if x.tiling is not None and x.scale_inv.shape != (expected := x.tiling.natural_shape(x.shape)):
            raise ValueError(
                f"{name} has codes of shape {x.shape}, which need scales of shape {expected}, got {x.scale_inv.shape}. "
                "Slice or shard the scales along with the codes."
            )
        return x

    @default_modes()
    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """Returns the codes times their inverse scales in `dtype` (default: x's), with a straight-through gradient."""
        multiply = functools.partial(_multiply, self.retiled().tiling)
        if self.tiling is not None and (sharding := jax.typeof(self.data).sharding).mesh.explicit_axes:
            # Explicit axes refuse the reshapes from blocks to elements.
            multiply = jax.sharding.auto_axes(multiply, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        arrays = lax.stop_gradient((self.data, self.scale_inv, self.tensor_scale_inv))
        value = multiply(*arrays).astype(self.dtype if dtype is None else dtype)
        return value if self.carrier is None else straight_through(value, self.carrier)


def check_tensor_scale(name: str, scheme: ScaleScheme, scale_inv: Any, stack: tuple[int, ...]) -> None:
    """Raises unless argument `name`, a stack of this shape, has a `tensor_scale_inv` just where its scheme has one."""
    found = None if scale_inv is None else f"{scale_inv.dtype} of shape {scale_inv.shape}"
    wanted = f"float32 of shape {stack}" if scheme.is_two_level else None
    if found != wanted:
        raise TypeError(f"With scales {scheme.description}, {name}'s tensor_scale_inv must be {wanted}, got {found}.")


def _multiply(tiling: Tiling | None, data: jax.Array, scale_inv: jax.Array, tensor_scale_inv: Any) -> jax.Array:
    def against_data(scalars: jax.Array) -> jax.Array:
        """Tensors stacked by `vmap` or `scan` have one scale for each leading index."""
        return scalars.reshape(scalars.shape + (1,) * (data.ndim - scalars.ndim))

    if tiling is None:
        return data.astype(jnp.float32) * against_data(scale_inv)
    scale_inv = tiling.spread(tiling.from_natural(scale_inv, data.shape), data.shape)
    if tiling.scheme.is_two_level:
        scale_inv *= against_data(tensor_scale_inv)
    return data.astype(jnp.float32) * scale_inv


@jax.custom_jvp
def straight_through(value: jax.Array, carrier: jax.Array) -> jax.Array:
    """Has the value of `value` and the derivative of `carrier`."""
    carrier_dtype = carrier.dtype
    # Inside a `scan`, jax 0.11 drops the rule below at the first `grad`, so a second one needs this one.
    passed = jax.custom_vjp(lambda value, _: value)
    passed.defvjp(lambda value, _: (value, None), lambda _, cotangent: (None, cotangent.astype(carrier_dtype)))
    return passed(value, carrier)


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)
