"""Blackwell's tensor core, for JAX's GPU interpreter, which has neither block scales nor pairs of blocks.

A thread's `tcgen05` copies and MMAs run in order here, on a clock of their own. PTX promises that of an MMA, and
CUTLASS assumes it of a copy. Other work is ordered after them only through a barrier that they were committed to.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from pallas_te.kernels.interpret.private import gpu_callbacks

_Key = gpu_callbacks.HostAllocationKey


def fork(clock: Any) -> Any:
    """The clock of an asynchronous operation that starts at `clock`."""
    clock = clock.copy()
    clock.inc(gpu_callbacks._get_shared_memory().get_next_tma_thread_id())
    return clock


def access(key: Any, transforms: Any) -> Any:
    """The part of a buffer that a ref names."""
    logical = getattr(gpu_callbacks, "_remove_noop_transforms", tuple)  # jax 0.11
    return gpu_callbacks._get_shared_memory().access(key, jax.tree.map(int, logical(transforms or ())))


def _blocks(thread: Any, collective_axis: str | None) -> list[int]:
    """Whose memory an instruction works on. Of a pair, only the first block issues it."""
    if collective_axis is None:
        return [thread.block_id]
    return [0, 1] if thread.block_id == 0 else []


class _Instruction:
    """The next instruction in a thread's pipeline. A ref is named by the prefix of the callback's arguments for it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.thread = arguments, arguments["thread"]
        self.memory: Any = gpu_callbacks._get_shared_memory()
        self.races = gpu_callbacks.get_races()
        self.blocks = _blocks(self.thread, arguments["collective_axis"])
        pipeline: Any = self.memory.get_tcgen05_async_clock(self.thread)
        pipeline.update(self.memory.incr_clock(self.thread))
        self.clock = fork(pipeline)
        pipeline.update(self.clock)

    def _place(self, name: str, block: int) -> tuple[Any, Any]:
        key = dataclasses.replace(_Key.from_array(self.arguments[f"{name}_allocation_key_as_array"]), block_id=block)
        return key, access(key, self.arguments[f"{name}_transforms"])

    def peek(self, name: str, block: int) -> np.ndarray:
        return self.memory.get_buffer_content(*self._place(name, block), None)[0]

    def read(self, name: str, block: int, *, shared: bool) -> np.ndarray:
        clock = self.clock.async_smem_clock if shared else self.clock.generic_clock
        self.races.check_read(self.thread, clock, *self._place(name, block), self.arguments["source_info"])
        return self.peek(name, block)

    def write(self, name: str, block: int, value: np.ndarray) -> None:
        place = self._place(name, block)
        self.races.check_write(self.thread, self.clock.generic_clock, *place, self.arguments["source_info"])
        self.memory.store_buffer_content(*place, value, self.thread, increment_clock=False)


@gpu_callbacks.fail_on_exception
def copy_scales(*, token: Any, **arguments: Any) -> Any:
    """`tcgen05.cp.32x128b`: each 512 bytes go to 32 lanes by four columns of 32 bits.

    The MMA finds row `r` of 128 in lane `r % 32` and column `r // 32` (Mosaic's `scales_layout`), and the
    scale of its `j`th block in byte `j` (the PTX manual, on `scale_vec::1X` and `::4X`). Each further four blocks
    have a tile of their own.
    """
    copy = _Instruction(arguments)
    for block in copy.blocks:
        tiles = copy.read("smem", block, shared=True)
        tiles = tiles.reshape(*tiles.shape[:2], 32, 4, 4)
        row = np.arange(128 * len(tiles))
        copy.write("tmem", block, tiles[row // 128, :, row % 32, row % 128 // 32].reshape(len(row), -1))
    return token


@gpu_callbacks.fail_on_exception
def mma(*, token: Any, **arguments: Any) -> Any:
    """`tcgen05.mma`. Each block of a pair has its own rows and scales, and the columns of both."""
    op = _Instruction(arguments)
    halves = [op.read("b", block, shared=True) for block in op.blocks]
    for block in op.blocks:
        total = op.peek("acc", block)
        # Float64 is exact for any int8 sum, and keeps scales from overflowing before they meet.
        a, b = op.read("a", block, shared=True).astype(np.float64), np.hstack(halves).astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if arguments["a_scale_allocation_key_as_array"] is not None:
                a_scales, b_scales = (op.read(name, block, shared=False) for name in ("a_scale", "b_scale"))
                length = a.shape[1] // a_scales.shape[1]
                a *= a_scales.astype(np.float64).repeat(length, axis=1)
                b *= b_scales.astype(np.float64).repeat(length, axis=1).T
            product = (a @ b).astype(total.dtype)
            op.write("acc", block, total + product if arguments["accumulate"] else product)
    if (barrier := arguments["barrier_allocation_key_as_array"]) is not None:
        commit(token=token, barrier_key_as_array=barrier, **arguments)
    return token


@gpu_callbacks.fail_on_exception
def commit(*, token: Any, thread: Any, barrier_key_as_array: Any, collective_axis: str | None, **_: Any) -> Any:
    """`tcgen05.commit`: arrives, in each block, once the thread's pipeline has run dry."""
    memory, key = gpu_callbacks._get_shared_memory(), _Key.from_array(barrier_key_as_array)
    clock: Any = memory.incr_clock(thread)
    clock.update(memory.get_tcgen05_async_clock(thread))
    for block in _blocks(thread, collective_axis):
        barrier = memory.get_barrier(dataclasses.replace(key, block_id=block))
        if not barrier.orders_tensor_core:
            raise ValueError("tcgen05 can commit only to a barrier that orders the tensor core.")
        barrier.arrive(thread, clock)
    return token
