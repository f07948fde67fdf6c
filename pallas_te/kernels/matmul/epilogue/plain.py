"""The end of a matmul's tile, on either chip: tensor or row scales, the bias, and the stores."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.launch import Refs, Shapes
from pallas_te.kernels.matmul.config import STORE_BUFFERS, STORE_ROW_BYTES, Problem
from pallas_te.kernels.matmul.schedule import Job
from pallas_te.kernels.memory import TMA_ROWS, round_up
from pallas_te.numerics import scaling
from pallas_te.numerics.scheme import TENSOR, ScaleScheme

# Gives what a job's tile is multiplied by, one factor after another.
type Factors = Callable[[Job], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Stores a tile in *strips* of `rows` by `width`, which a consumer warpgroup holds in `layout`."""

    dtype: np.dtype
    scheme: ScaleScheme
    has_bias: bool
    rows: int
    layout: Any

    @property
    def width(self) -> int:
        return STORE_ROW_BYTES // self.dtype.itemsize

    def outputs(self, problem: Problem, split_k: int) -> Shapes:
        batch, m, n, _ = problem
        # TMA clips the stores past the last column, but only if there are two stores' worth of columns:
        # with fewer, Mosaic drops the column index, and every strip of the tile would land on the first.
        columns = max(round_up(n, self.width), 2 * self.width)
        return {"out": jax.ShapeDtypeStruct((batch * split_k, round_up(m, TMA_ROWS), columns), self.dtype)}

    def scratch(self, consumers: int) -> dict[str, Any]:
        return {"out_smem": memory.swizzled((consumers * STORE_BUFFERS, self.rows, self.width), self.dtype)}

    def tensor_factors(self, refs: Refs) -> Factors:
        """Loads tensor scales now, unless each group has its own."""
        if self.scheme.is_two_level:
            lhs, rhs = refs.lhs_tensor_scale_inv, refs.rhs_tensor_scale_inv
        elif self.scheme.is_global:
            lhs, rhs = refs.lhs_scale_inv, refs.rhs_scale_inv
        else:
            return lambda _: ()
        if lhs.shape != (1,):
            assert lhs.shape == rhs.shape
            return lambda job: scaling.safe_factors(lhs[job.batch], rhs[job.batch])
        factors = scaling.safe_factors(lhs[0], rhs[0])
        return lambda _: factors

    def rounded(self, refs: Refs, product: jax.Array, factors: Sequence[jax.Array], column: Any) -> jax.Array:
        """What `store` would write for a strip that starts at `column`. The scales must not be rows'."""
        for factor in factors:
            product *= factor
        if self.has_bias:
            bias = memory.load(refs.bias.at[pl.ds(column, self.width)], self.layout.reduce(0))
            product += memory.spread(bias, product.shape, 1)
        return product.astype(self.dtype)

    def store(
        self,
        refs: Refs,
        consumer: jax.Array | int,
        job: Job,
        factors: Sequence[jax.Array],
        offsets: Sequence[Any],
        product: Callable[[int], jax.Array],
    ) -> None:
        """Stores `product(i)` at `offsets[i]` columns from the corner of `job`, for each `i` in order."""
        rows, shape = pl.ds(job.row, self.rows), (self.rows, self.width)
        columns = [pl.ds(job.column + offset, self.width) for offset in offsets]
        vectors = {}
        if self.scheme.is_per_row:
            vectors["scale"] = refs.rhs_scale_inv.at[job.batch_in(refs.rhs_scale_inv)]
        if self.has_bias:
            vectors["bias"] = refs.bias

        def load(strip: int) -> dict[str, jax.Array]:
            return {name: memory.load(ref.at[columns[strip]], self.layout.reduce(0)) for name, ref in vectors.items()}

        if self.scheme.is_per_row:
            scales = refs.lhs_scale_inv.at[job.batch_in(refs.lhs_scale_inv), rows]
            per_row = memory.load(scales, self.layout.reduce(1))
            before, after = (memory.spread(factor, shape, 0) for factor in scaling.split_factor(per_row))
        ahead = load(0)
        # Every tile has an even number of strips, so the buffers alternate across tiles too.
        for strip in range(len(offsets)):
            # Loading scales and bias one strip ahead hides their latency.
            # A whole tile's would not fit in registers beside the accumulator.
            loaded = ahead
            if strip + 1 < len(offsets):
                ahead = load(strip + 1)
            value = product(strip)
            for factor in factors:
                value *= factor
            if self.scheme.is_per_row:
                value = value * before * memory.spread(loaded["scale"], shape, 1) * after
            if self.has_bias:
                value += memory.spread(loaded["bias"], shape, 1)
            buffer = refs.out_smem.at[consumer * STORE_BUFFERS + strip % STORE_BUFFERS]
            plgpu.wait_smem_to_gmem(STORE_BUFFERS - 1, wait_read_only=True)
            buffer[...] = value.astype(buffer.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, refs.out.at[job.plane, rows, columns[strip]])

    def store_panels(
        self, refs: Refs, consumer: jax.Array | int, job: Job, factors: Sequence[jax.Array], panels: list[jax.Array]
    ) -> None:
        """`store` for equal panels that lie side by side in registers."""
        offsets = range(0, len(panels) * panels[0].shape[1], self.width)
        self.store(refs, consumer, job, factors, offsets, lambda strip: self.strip_of(panels, offsets[strip]))

    def fill(self, refs: Refs, consumer: jax.Array | int, job: Job, columns: int) -> None:
        """Stores the operand `fill` in that many columns from the corner of `job`."""
        strip = memory.zeros((self.rows, self.width), self.layout) + refs.fill[0]
        unscaled = dataclasses.replace(self, scheme=TENSOR)
        unscaled.store(refs, consumer, job, (), range(0, columns, self.width), lambda _: strip)

    def strip_of(self, panels: list[jax.Array], offset: int) -> jax.Array:
        """The strip that starts `offset` columns into equal panels."""
        index, offset = divmod(offset, panels[0].shape[1])
        return panels[index][:, offset : offset + self.width]
