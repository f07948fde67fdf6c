"""`Placement`: a product's dimensions, and which mesh axes split, gather and sum them. Pure bookkeeping."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Dims
from pallas_te.numerics.frozen import Layout
from pallas_te.numerics.recipe import Matmul, Quantizer, Recipe
from pallas_te.numerics.tiling import Shape, rotate
from pallas_te.ops.product.gemms import Gemms
from pallas_te.ops.product.operand import Gemm, Operand, OperandLayout
from pallas_te.ops.stages.base import PlanRequest
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import planning
from pallas_te.sharding.axes import Axes, AxesLike, Spec, on_dimension
from pallas_te.sharding.planning import Collectives, GemmDims, ShardingPlan

_WIDE = Matmul(None, None)


class Layouts(NamedTuple):
    """Those of a product's three tensors."""

    x: OperandLayout
    w: OperandLayout
    dy: OperandLayout


@dataclasses.dataclass(frozen=True)
class Placement:
    """All that is static about where a product's arrays lie.

    Attributes:
      dims: Its dimensions.
      collectives: What it does across manual mesh axes.
      split: The manual axes that split each dimension while it multiplies, as `GemmDims.spread` takes them.
    """

    dims: GemmDims
    collectives: Collectives
    split: Spec

    @classmethod
    def of(
        cls,
        dims: GemmDims,
        *,
        contracting_axes: AxesLike = None,
        sequence_axes: AxesLike = None,
        fsdp_axes: AxesLike = None,
        output_axes: AxesLike = None,
        fsdp_dim: int = 0,
    ) -> "Placement":
        """Checks a product's axis arguments, which describe the caller's own `shard_map`."""
        outputs = mesh_axes.manual_axes("output_axes", output_axes)
        summed = mesh_axes.manual_axes("contracting_axes", contracting_axes)
        sequence = mesh_axes.manual_axes("sequence_axes", sequence_axes)
        fsdp = mesh_axes.manual_axes("fsdp_axes", fsdp_axes)
        if sequence and not dims.m:
            raise ValueError("sequence_axes needs x to have a sequence dimension before its features.")
        if set(fsdp) & set(summed + sequence):
            raise ValueError(f"fsdp_axes {fsdp} must not share an axis with contracting_axes or sequence_axes.")
        scattered = tuple(axis for axis in sequence if axis in summed)
        gathered = tuple(axis for axis in sequence if axis not in summed)
        if scattered and gathered:
            raise ValueError(f"sequence_axes {sequence} must all be among contracting_axes {summed}, or none of them.")
        if set(outputs) & set(summed + fsdp):
            raise ValueError(
                f"Mesh axes {outputs} split the outputs, so they cannot be contracting_axes or fsdp_axes too."
            )
        lhs_rank, rhs_rank, result_rank = map(len, dims.names())
        sequence_dim = dims.batch + dims.m - 1
        collectives = Collectives(
            gather_lhs=on_dimension(lhs_rank, sequence_dim, gathered),
            gather_rhs=on_dimension(rhs_rank, fsdp_dim, fsdp),
            scatter=on_dimension(result_rank, sequence_dim, scattered),
            sum=tuple(axis for axis in summed if axis not in scattered),
        )
        split = ((),) * (dims.batch + dims.m) + on_dimension(dims.k, 0, summed) + on_dimension(dims.n, -1, outputs)
        return cls(dims, collectives, split)

    @property
    def has_axes(self) -> bool:
        return any(self.split) or not self.collectives.are_none

    @property
    def layouts(self) -> Layouts:
        dims, moves = self.dims, self.collectives
        batch, m, k, n = dims.batch, dims.m, dims.k, dims.n
        (x_names, w_names, y_names), (x_split, w_split, y_split) = dims.names(), dims.spread(self.split)
        x_dims = Dims(batch, k, m) if dims.lhs_mn_major else Dims(batch, m, k)
        w_dims = Dims(batch, n, k) if dims.rhs_k_major else Dims(batch, k, n)
        return Layouts(
            x=OperandLayout("x", x_names, x_dims, moves.gather_lhs, x_split),
            w=OperandLayout("w", w_names, w_dims, moves.gather_rhs, w_split),
            dy=OperandLayout("dy", y_names, Dims(batch, m, n), moves.scatter, y_split),
        )

    def gemms(
        self,
        recipe: Recipe,
        dtype: np.dtype,
        compute_dtype: np.dtype,
        weight_gradient_dtype: np.dtype,
        wire_dtype: np.dtype,
        reads_mn_major: bool,
        weight_is_served: bool,
    ) -> Gemms:
        """The three GEMMs under `recipe`. The numbers of the noise streams fix every stochastic result."""
        x, w, dy = self.layouts
        k_in_rows_of_x, k_in_rows_of_w = self.dims.lhs_mn_major, not self.dims.rhs_k_major

        def gemm(how: Matmul | None, lhs: Operand, rhs: Operand, dtype: np.dtype, wire_dtype: np.dtype) -> Gemm:
            how = how or _WIDE
            has_global_scales = all(quantizer and quantizer.scheme.is_global for quantizer in (how.lhs, how.rhs))

            def quantized(operand: Operand, quantizer: Quantizer | None) -> Operand:
                return operand._replace(
                    quantizer=quantizer,
                    noise_stream=operand.noise_stream if quantizer and quantizer.is_stochastic else 0,
                    may_be_mn_major=reads_mn_major and has_global_scales,
                    recast=recipe.recast,
                    rotated=how.hadamard,
                )

            return Gemm(how, quantized(lhs, how.lhs), quantized(rhs, how.rhs), dtype, wire_dtype, compute_dtype)

        return Gemms(
            fprop=gemm(
                recipe.forward,
                Operand(x, contracts_rows=k_in_rows_of_x, noise_stream=0),
                Operand(w, contracts_rows=k_in_rows_of_w, noise_stream=1, is_served=weight_is_served),
                dtype,
                dtype,
            ),
            dgrad=gemm(
                recipe.dlhs,
                Operand(dy, contracts_rows=False, noise_stream=2),
                Operand(w, contracts_rows=not k_in_rows_of_w, noise_stream=3),
                compute_dtype,
                compute_dtype,
            ),
            wgrad=gemm(
                recipe.drhs,
                Operand(dy, contracts_rows=True, noise_stream=4),
                Operand(x, contracts_rows=not k_in_rows_of_x, noise_stream=5),
                weight_gradient_dtype,
                wire_dtype,
            ),
        )

    def result_shape(self, x: Shape, weight: Shape, x_name: str, weight_name: str) -> Shape:
        """This device's part of the result, for shards of these shapes. Raises if they do not fit."""
        moves, (x_names, weight_names, result_names) = self.collectives, self.dims.names()
        sizes = dict(zip(x_names, _gathered_shape(x, moves.gather_lhs), strict=True))
        whole_weight = _gathered_shape(weight, moves.gather_rhs)
        for name, size in zip(weight_names, whole_weight, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ValueError(
                    f"{x_name} of shape {x} and {weight_name} of shape {whole_weight} do not fit: "
                    f"a dimension that they share has size {sizes[name]} in one and {size} in the other."
                )
        whole = tuple(sizes[name] for name in result_names)
        mesh_axes.check_divides("the result", whole, moves.scatter, jax.sharding.get_abstract_mesh())
        return tuple(size // lax.axis_size(axes) for size, axes in zip(whole, moves.scatter, strict=True))

    @property
    def frozen_layout(self) -> Layout:
        """How a frozen weight's codes must lie."""
        dims = self.dims
        k_start = dims.batch + dims.n if dims.rhs_k_major else dims.batch
        return Layout.of(dims.batch + dims.k + dims.n, range(dims.batch), range(k_start, k_start + dims.k))

    def with_k_major_weight(self) -> "Placement":
        """For a weight that has its contracted dimensions last, as frozen codes do."""
        if self.dims.rhs_k_major:
            return self
        gather = rotate(self.collectives.gather_rhs, self.dims.batch, self.dims.k)
        collectives = dataclasses.replace(self.collectives, gather_rhs=gather)
        return Placement(self.dims._replace(rhs_k_major=True), collectives, self.split)

    def with_parts_axis(self) -> "Placement":
        """With one more output dimension. Only `Sequential` needs that, and it takes no axis arguments."""
        assert not self.has_axes
        return Placement.of(self.dims._replace(n=self.dims.n + 1))

    def with_tokens_folded(self) -> "Placement":
        """With one token dimension in place of several, for a product with no batch dimension."""
        m = self.dims.m

        def folded(spec: Spec) -> Spec:
            return mesh_axes.flatten(spec[:m]), *spec[m:]

        moves = self.collectives
        moves = dataclasses.replace(moves, gather_lhs=folded(moves.gather_lhs), scatter=folded(moves.scatter))
        return Placement(self.dims._replace(m=1), moves, folded(self.split))

    def with_manual_axes(self, axes: Axes, x_axes: Axes, weight_axes: Axes) -> "Placement":
        """Places each of `axes` that the arguments have not, outermost first, by which operands vary over it.

        A shard does not show which dimension an axis splits, and row scales, block scales and noise need to know to
        match one device's. A wrong guess groups elements differently, but is still a true product.
        """
        dims, moves, in_use = self.dims, self.collectives, x_axes + weight_axes
        split = [tuple(axis for axis in held if axis in in_use) for held in self.split]
        placed = mesh_axes.flatten(split)
        for axis in axes:
            if axis in placed or axis not in in_use:
                continue
            if axis not in x_axes or axis in mesh_axes.flatten(moves.gather_lhs):
                # In the GEMM only the weight varies over it, so it splits N, unless the weight is gathered over it.
                if dims.n and axis not in mesh_axes.flatten(moves.gather_rhs):
                    split[len(split) - dims.n] += (axis,)
            elif dims.batch and axis in weight_axes:  # Both operands vary over it: the batch.
                split[0] += (axis,)
            elif dims.m:  # The tokens.
                split[dims.batch] += (axis,)
        return dataclasses.replace(self, split=tuple(split))

    def over_explicit_axes(self, request: PlanRequest, weight: Spec) -> tuple["Placement", ShardingPlan]:
        """Adds the collectives that the operands' Explicit shardings call for, as if their axes were manual."""
        if not request.is_last:  # A gated activation needs both its parts on one device.
            parts_dim = self.dims.batch if self.dims.rhs_k_major else self.dims.batch + self.dims.k
            weight = (*weight[:parts_dim], (), *weight[parts_dim + 1 :])
        wanted = request.wanted if request.is_last else None
        keep_lhs = not request.can_reshard_input
        plan = planning.plan(self.dims, request.input, weight, wanted, may_sum=request.is_last, keep_lhs=keep_lhs)
        _check_disjoint(self.collectives, plan)
        return Placement(self.dims, self.collectives | plan.collectives, mesh_axes.nested(self.split, plan.split)), plan


def _gathered_shape(shape: Shape, spec: Spec) -> Shape:
    return tuple(size * lax.axis_size(axes) for size, axes in zip(shape, spec, strict=True))


def _check_disjoint(manual: Collectives, plan: ShardingPlan) -> None:
    """Gathering the outer split of a dimension while the inner one stays would interleave its shards."""
    for moved, held in ((manual.gather_lhs, plan.lhs), (manual.gather_rhs, plan.rhs), (manual.scatter, plan.result)):
        for outer, inner in zip(moved, held, strict=True):
            if outer and inner:
                raise ValueError(
                    f"A dimension that is gathered or scattered over manual axes {outer} is also split over "
                    f"Explicit axes {inner}. Make those manual too, or put them on another dimension."
                )
