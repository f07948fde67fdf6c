"""Ready-made `shard_map`s for tensor parallelism, with data, FSDP and sequence parallelism as options.

They take whole arrays, work on Auto and Explicit meshes alike, and fix the collectives by hand.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from pallas_te.ops.context import INHERIT, RecipeLike
from pallas_te.ops.dense import TensorLike, dense, norm_mlp
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting
from pallas_te.sharding.axes import Axes, AxesLike, Spec, partition


def column_parallel_dense(
    x: TensorLike,
    kernel: TensorLike,
    bias: ArrayLike | None = None,
    *,
    tensor_axes: AxesLike,
    data_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    sequence_parallel: bool = False,
    mesh: Mesh | AbstractMesh | None = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
) -> jax.Array:
    """`dense` with the kernel's last dimension split, and so the result's.

    Args:
      x: `(batch, ..., inputs)`.
      kernel: `(inputs, *outputs)`.
      bias: `outputs`, or `None`.
      tensor_axes: The mesh axes of tensor parallelism.
      data_axes: Those that split x's first dimension.
      fsdp_axes: Those that split x's first dimension and also `inputs` in the kernel, which is
        gathered as FP8.
      sequence_parallel: Whether `tensor_axes` split x's dimension before the features. If so x is
        gathered as FP8.
      mesh: The default is the one in force, or else the operands'.
      recipe: As in `dense`.
      key: As in `dense`.

    Returns:
      `(batch, ..., *outputs)`.
    """
    x, kernel = _matrices(x=x, kernel=kernel)
    parallelism = _Parallelism.of(mesh, (x, kernel), tensor_axes, data_axes, fsdp_axes, sequence_parallel)
    outputs = ((),) * (kernel.ndim - 2) + (parallelism.tensor,)
    return parallelism.map(
        functools.partial(
            dense,
            recipe=recipe,
            key=key,
            sequence_axes=parallelism.sequence,
            fsdp_axes=parallelism.fsdp,
            output_axes=parallelism.tensor,
        ),
        parallelism.tokens(x, sequence=False) + outputs,
        x=(x, (*parallelism.tokens(x), ())),
        kernel=(kernel, (parallelism.fsdp, *outputs)),
        bias=(bias, outputs),
    )


def row_parallel_dense(
    x: TensorLike,
    kernel: TensorLike,
    bias: ArrayLike | None = None,
    *,
    tensor_axes: AxesLike,
    data_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    sequence_parallel: bool = False,
    mesh: Mesh | AbstractMesh | None = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
) -> jax.Array:
    """`dense` with `inputs` split in x and in the kernel. See `column_parallel_dense` for the arguments.

    Partial products are all-reduced or, with `sequence_parallel`, reduce-scattered along the sequence.
    `fsdp_axes` split the kernel's `inputs` further, within `tensor_axes`.
    """
    x, kernel = _matrices(x=x, kernel=kernel)
    parallelism = _Parallelism.of(mesh, (x, kernel), tensor_axes, data_axes, fsdp_axes, sequence_parallel)
    outputs = ((),) * (kernel.ndim - 1)
    return parallelism.map(
        functools.partial(dense, recipe=recipe, key=key, **parallelism.summing),
        parallelism.tokens(x) + outputs,
        x=(x, (*parallelism.tokens(x, sequence=False), parallelism.tensor)),
        kernel=(kernel, (parallelism.tensor + parallelism.fsdp, *outputs)),
        bias=(bias, outputs),
    )


def parallel_mlp(
    x: ArrayLike,
    wi_kernel: TensorLike,
    wo_kernel: TensorLike,
    wi_bias: ArrayLike | None = None,
    wo_bias: ArrayLike | None = None,
    *,
    tensor_axes: AxesLike,
    data_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    sequence_parallel: bool = False,
    mesh: Mesh | AbstractMesh | None = None,
    scale: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    **options: Any,
) -> jax.Array:
    """`norm_mlp`, whose other `options` it takes, with `intermediate` split over `tensor_axes`.

    `fsdp_axes` split the other dimension of both kernels. The result is split as x is.
    See `column_parallel_dense` for the axes.
    """
    whole, wi, wo = _matrices(x=x, wi_kernel=wi_kernel, wo_kernel=wo_kernel)
    parallelism = _Parallelism.of(mesh, (whole, wi, wo), tensor_axes, data_axes, fsdp_axes, sequence_parallel)
    stream = (*parallelism.tokens(whole), ())
    return parallelism.map(
        functools.partial(norm_mlp, **parallelism.summing, **options),
        stream,
        x=(whole, stream),
        wi_kernel=(wi, (parallelism.fsdp, (), parallelism.tensor)),
        wo_kernel=(wo, (parallelism.tensor, parallelism.fsdp)),
        wi_bias=(wi_bias, ((), parallelism.tensor)),
        wo_bias=(wo_bias, ((),)),
        scale=(scale, ((),)),
        norm_bias=(norm_bias, ((),)),
    )


def _call(op: Callable[..., jax.Array], operands: dict[str, Weight], key: Any) -> jax.Array:
    given = {name: operand if operand.keeps_state else operand.as_given for name, operand in operands.items()}
    return op(**given, key=key)


def _matrices(**operands: Any) -> list[Any]:
    tensors = [Weight.of(name, value) for name, value in operands.items()]
    for name, tensor in zip(operands, tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have at least two dimensions, got shape {tensor.shape}.")
    return tensors


@dataclasses.dataclass(frozen=True)
class _Parallelism:
    mesh: Any
    tensor: Axes
    batch: Axes
    fsdp: Axes
    sequence: Axes

    @classmethod
    def of(
        cls, mesh: Any, operands: Any, tensor: AxesLike, data: AxesLike, fsdp: AxesLike, sequence: bool
    ) -> "_Parallelism":
        mesh = mesh_axes.mesh_of(operands) if mesh is None else mesh
        tensor, data, fsdp = map(mesh_axes.as_axes, (tensor, data, fsdp))
        available = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
        for name, axes in (("tensor_axes", tensor), ("data_axes", data), ("fsdp_axes", fsdp)):
            for axis in axes:
                if axis not in available:
                    raise ValueError(f"{name} names mesh axis {axis!r}, but the mesh's axes are {available}.")
        batch = mesh_axes.flatten((data, fsdp))
        if set(tensor) & set(batch):
            raise ValueError(f"tensor_axes {tensor} must not share an axis with data_axes or fsdp_axes {batch}.")
        return cls(mesh, tensor, batch, fsdp, tensor if sequence else ())

    @property
    def summing(self) -> dict[str, Any]:
        """The axis arguments of an op whose last product is row-parallel."""
        return {"contracting_axes": self.tensor, "sequence_axes": self.sequence, "fsdp_axes": self.fsdp}

    def tokens(self, x: Any, *, sequence: bool = True) -> Spec:
        """How the dimensions before x's features are split."""
        spec = [self.batch] + [()] * (x.ndim - 2)
        spec[-1] += self.sequence if sequence else ()
        return tuple(spec)

    def map(self, local: functools.partial[jax.Array], result: Spec, **operands: tuple[Any, Spec]) -> jax.Array:
        manual, values, specs = self.batch + self.tensor, {}, {}
        for name, (value, spec) in operands.items():
            if value is None:
                continue
            value = Weight.of(name, value)  # It knows how to split every form of operand.
            if value.ndim != len(spec):
                raise ValueError(f"{name} must have {len(spec)} dimension(s), got shape {value.shape}.")
            mesh_axes.check_divides(name, value.shape, spec, self.mesh)
            value = value.splittable(spec, self.mesh)
            values[name], specs[name] = self._resharded(value, spec), value.partitions(spec)
        if not manual:
            return _call(local, values, local.keywords.get("key"))
        if "amax_axes" not in local.keywords:  # In this order, they also say how the tokens are split.
            local = functools.partial(local, amax_axes=jax.sharding.get_abstract_mesh().manual_axes + manual)
        key = local.keywords.get("key")
        on_shards = functools.partial(_call, local)
        mapped = nesting.shard_map(on_shards, (specs, jax.P()), partition(result), manual, self.mesh)
        return jax.jit(mapped)(values, key)

    def _resharded(self, value: Weight, spec: Spec) -> Weight:
        """`shard_map` moves data over Auto axes by itself, but insists on a match over Explicit ones."""
        explicit = set(self.mesh.explicit_axes)
        if not explicit:
            return value
        merged = tuple(
            tuple(axis for axis in axes if axis in explicit)
            + tuple(a for a in held if a not in self.batch + self.tensor)
            for axes, held in zip(spec, value.sharding, strict=True)
        )
        return jax.reshard(value, jax.tree.map(lambda p: jax.NamedSharding(self.mesh, p), value.partitions(merged)))
