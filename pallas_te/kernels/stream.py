"""The skeleton of the memory-bound kernels: persistent blocks fed by a ring of TMA loads.

A *tile* is the work that a thread block loads, computes and stores at a time. The ring has `stages` *slots* of shared
memory, so the loads of later tiles are in flight while one tile is computed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.launch import BLOCK_AXIS, LoopCost
from pallas_te.kernels.target import SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK, WARPGROUP

# Little's law: an H100 moves 3.35 TB/s through 132 SMs at a latency of about 0.8 us under
# load, so each SM needs about 20 KiB in flight. The rings aim for three times that.
BYTES_IN_FLIGHT_NEEDED = 20 * 1024
_BYTES_IN_FLIGHT_WANTED = 3 * BYTES_IN_FLIGHT_NEEDED
_MAX_STAGES = 8
# Mosaic's own shared memory: reduction scratch, barriers and the alignment of each buffer.
_SMEM_OVERHEAD = 4096


@dataclasses.dataclass(frozen=True)
class Ring:
    """How a kernel fills an SM: `blocks_per_sm` blocks, each with `stages` buffers of `stage_bytes`."""

    blocks_per_sm: int
    stages: int
    stage_bytes: int

    def loop_cost(self, bytes_written: int) -> LoopCost:
        """Loads in flight are fewest when every block is working on one of its stages."""
        in_flight = self.blocks_per_sm * (self.stages - 1) * self.stage_bytes
        return LoopCost(in_flight, self.stage_bytes + bytes_written)


def plan_ring(stage_bytes: int, other_bytes: int, max_blocks_per_sm: int) -> Ring | None:
    """The most blocks that fit an SM with at least two stages each, or `None` if not even one does.

    Args:
      stage_bytes: The size of a slot.
      other_bytes: The rest of a block's shared memory.
      max_blocks_per_sm: The limit that the kernel's registers set.
    """
    for blocks in range(max_blocks_per_sm, 0, -1):
        room = SMEM_PER_SM // blocks - SMEM_RESERVED_PER_BLOCK - _SMEM_OVERHEAD - other_bytes
        wanted = 1 + pl.cdiv(_BYTES_IN_FLIGHT_WANTED, blocks * stage_bytes)
        stages = min(room // stage_bytes, wanted, _MAX_STAGES)
        if stages >= 2:
            return Ring(blocks, stages, stage_bytes)
    return None


def share(total: int | jax.Array, workers: int) -> jax.Array:
    """How many of `total` work items this block takes, when they are dealt round-robin to `workers` blocks."""
    return lax.div(total + workers - 1 - lax.axis_index(BLOCK_AXIS), workers)


def stream[Carry](
    tiles: int | jax.Array,
    blocks: int,
    stages: int,
    *,
    fetch: Callable[[jax.Array, Any], None],
    compute: Callable[[jax.Array, jax.Array, Carry], Carry],
    flush: Callable[[jax.Array], None],
    carry: Callable[[], Carry],
    consecutive: int = 1,
    skip: jax.Array | None = None,
) -> Carry:
    """Runs this block's share of `tiles`.

    Args:
      tiles: How many the whole grid has.
      blocks: The size of the grid.
      stages: The length of the ring.
      fetch: `fetch(tile, slot)` starts the loads of a tile.
      compute: `compute(tile, slot, carry)` waits for those loads and returns the next carry. Before
        it writes an output buffer it calls `wait_for_flush`.
      flush: `flush(tile)` starts the stores of the output buffers.
      carry: Makes the first carry. It runs while the first loads are in flight.
      consecutive: How many neighbouring tiles a block takes at a time. It divides `tiles`.
      skip: If this scalar is true, the block takes no tiles, and the result is the first carry.
    """
    block = lax.axis_index(BLOCK_AXIS)
    count = share(tiles // consecutive if isinstance(tiles, int) else lax.div(tiles, consecutive), blocks) * consecutive
    if skip is not None:
        count = jnp.where(skip, 0, count)

    def tile_at(index: jax.Array) -> jax.Array:
        return (block + lax.div(index, consecutive) * blocks) * consecutive + lax.rem(index, consecutive)

    @pl.loop(0, jnp.minimum(count, stages))
    def _(slot: jax.Array) -> None:
        fetch(tile_at(slot), slot)

    def iteration(index: jax.Array, carried: Carry) -> Carry:
        tile, slot = tile_at(index), lax.rem(index, stages)
        carried = compute(tile, slot, carried)
        # Orders our writes before TMA reads them, and our reads before TMA overwrites the slot.
        plgpu.commit_smem()
        pl.when(index + stages < count)(lambda: fetch(tile_at(index + stages), slot))
        flush(tile)
        return carried

    result = lax.fori_loop(0, count, iteration, carry())
    plgpu.wait_smem_to_gmem(0)
    return result


def stream_quadrants[Quadrant](
    macrotiles: int | jax.Array,
    quadrants: int,
    blocks: int,
    stages: int,
    *,
    fetch: Callable[[jax.Array, jax.Array, jax.Array], None],
    read: Callable[[jax.Array, int, jax.Array], Quadrant],
    compute: Callable[[jax.Array, list[Quadrant]], None],
    flush: Callable[[jax.Array], None],
) -> None:
    """`stream` for macrotiles, which are too large for a slot: their quadrants load one by one and meet in registers.

    Args:
      macrotiles: How many the whole grid has.
      quadrants: How many make a macrotile.
      blocks: The size of the grid.
      stages: The length of the ring.
      fetch: `fetch(macrotile, quadrant, slot)` starts the loads of a quadrant.
      read: `read(macrotile, quadrant, slot)` waits for those loads and returns the quadrant.
      compute: `compute(macrotile, quadrants)` runs after each read, on the macrotile's quadrants so far. Before it
        first writes an output buffer it calls `wait_for_flush`.
      flush: `flush(macrotile)` starts the stores of the output buffers.
    """
    block, count = lax.axis_index(BLOCK_AXIS), share(macrotiles, blocks)

    def start(index: jax.Array) -> None:
        fetch(block + lax.div(index, quadrants) * blocks, lax.rem(index, quadrants), lax.rem(index, stages))

    pl.loop(0, jnp.minimum(count * quadrants, stages))(start)

    @pl.loop(0, count)
    def _(iteration: jax.Array) -> None:
        macrotile = block + iteration * blocks
        held = []
        for quadrant in range(quadrants):
            index = iteration * quadrants + quadrant
            held.append(read(macrotile, quadrant, lax.rem(index, stages)))
            plgpu.commit_smem()  # Orders our reads before TMA overwrites the slot.
            pl.when(index + stages < count * quadrants)(functools.partial(start, index + stages))
            compute(macrotile, held)
        plgpu.commit_smem()  # Orders our writes before TMA reads them.
        flush(macrotile)

    plgpu.wait_smem_to_gmem(0)


def wait_for_flush(pending: int = 0) -> None:
    """Waits until all stores but the last `pending` have read their output buffers."""
    plgpu.wait_smem_to_gmem(pending, wait_read_only=True)


def amax_slots(blocks: int) -> int:
    """The length of the array of partial amaxes that `blocks` blocks write, one each.

    The cast kernel reduces that array by itself, which saves a launch. The length is padded so that
    one of `read_amax`'s layouts divides it.
    """
    return memory.round_up(blocks, 8 if blocks <= WARPGROUP // 2 else WARPGROUP)


def write_amax(ref: Any, workers: int, amax: jax.Array, worker: jax.Array | None = None) -> None:
    """Stores a worker's amax in its own entry, and in its share of the padding. By default the workers are blocks.

    The amax may also be a short vector, if `ref` has a second dimension for that.
    """
    worker = lax.axis_index(BLOCK_AXIS) if worker is None else worker

    @pl.loop(0, lax.div(ref.shape[0] + workers - 1 - worker, workers))
    def _(index: jax.Array) -> None:
        if amax.ndim:
            memory.store(ref.at[worker + index * workers], amax)
        else:
            ref[worker + index * workers] = amax


def read_amax(ref: Any) -> jax.Array:
    """The maximum of a scalar in an array of length 1, or of what `write_amax` wrote."""
    (length,) = ref.shape
    if length == 1:
        return ref[0]
    layout = plgpu.Layout.WGMMA.reduce(0) if length % WARPGROUP else plgpu.Layout.WG_STRIDED((length,), vec_size=1)
    return memory.load(ref, layout).max(axis=0)
