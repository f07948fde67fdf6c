"""JAX's GPU interpreter, taught things that the hardware does and it does not.

* `wgmma` reads shared memory asynchronously, until a wait retires it.
* A multicast copy lands in every block of the cluster, so it waits until every block has issued
  it, and each block must know that the others have finished with the buffer.
* A pair of Blackwell blocks can split a copy, and report copies and arrivals to the first block alone.
* `tcgen05` takes block scales and works across such a pair: see the module `tcgen05`.
* A conversion to FP8 or FP4 saturates.
* A renaming of registers is the move that it stands for.
* A maximum keeps NaN, which XLA's reductions on the CPU may drop.

The changes hold only while one of our kernels runs.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback

from pallas_te.kernels.interpret import tcgen05
from pallas_te.kernels.interpret.private import gpu_callbacks, gpu_primitives, jaxpr_interpret, shared_memory
from pallas_te.kernels.registers import Renaming
from pallas_te.numerics.formats import FORMATS, Float

_wgmmas_in_flight: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
_multicasts_issued: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
_multicast_lock = threading.Lock()
_issuing = threading.local()

_plain_wgmma = gpu_callbacks.wgmma
_plain_deref = gpu_callbacks.wgmma_accumulator_deref
_plain_copy = gpu_callbacks.copy_gmem_to_smem
_plain_execute = shared_memory.GPUSharedMemory.execute_async_task


@gpu_callbacks.fail_on_exception
def _wgmma(*, token: Any, thread: Any, **operands: Any) -> Any:
    memory = gpu_callbacks._get_shared_memory()
    clock = tcgen05.fork(memory.incr_clock(thread))
    for name in "ab":
        key = gpu_callbacks.HostAllocationKey.from_array(operands[f"{name}_allocation_key_as_array"])
        access = tcgen05.access(key, operands[f"{name}_transforms"])
        gpu_callbacks.get_races().check_read(thread, clock.async_smem_clock, key, access, operands["source_info"])
    _wgmmas_in_flight[thread].append(clock)
    return _plain_wgmma(token=token, thread=thread, **operands)


def _wgmma_wait(*, token: Any, thread: Any, pending: Any) -> Any:
    memory, in_flight = gpu_callbacks._get_shared_memory(), _wgmmas_in_flight[thread]
    with memory.lock:
        while len(in_flight) > int(pending):
            memory.clocks[thread].update(in_flight.popleft())
    return token


def _accumulator_deref(*, token: Any, thread: Any, wait_n: Any, **rest: Any) -> Any:
    if wait_n is not None:
        _wgmma_wait(token=token, thread=thread, pending=wait_n)
    return _plain_deref(token=token, thread=thread, wait_n=wait_n, **rest)


def _multicast(leader_tracked: Any, /, **arguments: Any) -> Any:
    _issuing.multicast, _issuing.leader_tracked = True, leader_tracked
    try:
        return _plain_copy(**arguments)
    finally:
        _issuing.multicast = False


def _half(access: Any, axis: int, block: int) -> Any:
    """A block's part of a partitioned copy's source."""
    ranges = list(access.range)
    index = [i for i, part in enumerate(ranges) if isinstance(part, slice)][axis]
    start, size = ranges[index].start, access.shape[axis] // 2
    ranges[index] = slice(start + block * size, start + (block + 1) * size, 1)
    return dataclasses.replace(access, range=tuple(ranges))


def _execute(memory: Any, task: Any) -> None:
    if not getattr(_issuing, "multicast", False):
        return _plain_execute(memory, task)
    axis = getattr(_issuing.leader_tracked, "axis", None)
    with _multicast_lock:
        _multicasts_issued[task.thread.block_id].append(task)
        queues = [_multicasts_issued[block] for block in range(memory.num_blocks_per_cluster)]
        if not all(queues):
            return None
        copies, races = [queue.popleft() for queue in queues], gpu_callbacks.get_races()
        for issuer in copies:
            if axis is not None:
                issuer.src_access = _half(issuer.src_access, axis, issuer.thread.block_id)
                continue
            for peer in copies:
                clock, key = tcgen05.fork(issuer.clock).async_smem_clock, peer.dst_allocation_key
                races.check_write(issuer.thread, clock, key, peer.dst_access, issuer.source_info)
                races.writes[key].pop()  # The peer's own copy, below, records the write.
        leader, barrier = copies[0], copies[0].barrier
        for copy in copies:
            if _issuing.leader_tracked is not None:
                copy.barrier = types.SimpleNamespace(arrive=lambda *_: None)
            _plain_execute(memory, copy)
        if _issuing.leader_tracked is not None:
            leader.clock.update(copies[1].clock)
            barrier.arrive(leader.thread, leader.clock)
    return None


@gpu_callbacks.fail_on_exception
def _arrive_at_leader(token: Any, _: Any, thread: Any, key: Any, source_info: Any) -> Any:
    memory: Any = gpu_callbacks._get_shared_memory()
    barrier, clock = memory.get_barrier_and_increment_clock(gpu_callbacks.HostAllocationKey.from_array(key), thread)
    barrier.barriers[0].arrive(thread, clock)
    return token


def _is_leader_tracked(variable: Any) -> bool:
    return getattr(getattr(variable.aval, "dtype", None), "leader_tracked", False)


def _as_plain_barrier(variable: Any) -> Any:
    """A stand-in to allocate by: the base class refuses leader-tracked barriers, which differ only in arrivals."""
    if not _is_leader_tracked(variable):
        return variable
    inner = variable.aval.inner_aval
    inner = inner.update(dtype=dataclasses.replace(inner.dtype, leader_tracked=False))
    return types.SimpleNamespace(aval=variable.aval.update(inner_aval=inner))


# The base class has no method to override for these primitives, so each is replaced by a primitive that has one.
_STAND_INS = {
    gpu_primitives.wgmma_wait_p: gpu_primitives.commit_smem_p,
    gpu_primitives.async_copy_scales_to_tmem_p: gpu_primitives.async_copy_smem_to_tmem_p,
    gpu_primitives.inline_mgpu_p: lax.optimization_barrier_p,
}


class _Interpreter(jaxpr_interpret.JaxprInterpreter):
    def interpret(self, jaxpr: Any, token: Any, *args: Any) -> Any:
        jaxpr = getattr(jaxpr, "stands_for", jaxpr)
        eqns = [
            eqn.replace(primitive=_STAND_INS[eqn.primitive]) if eqn.primitive in _STAND_INS else eqn
            for eqn in jaxpr.eqns
        ]
        return super().interpret(jaxpr.replace(eqns=eqns), token, *args)

    def _interpret_run_scoped_p(self, eqn: Any, token: Any, get_invals: Any) -> Any:
        jaxpr = eqn.params["jaxpr"]
        scope = types.SimpleNamespace(invars=list(map(_as_plain_barrier, jaxpr.invars)), stands_for=jaxpr)
        eqn = types.SimpleNamespace(
            primitive=eqn.primitive, params=eqn.params | {"jaxpr": scope}, source_info=eqn.source_info
        )
        return super()._interpret_run_scoped_p(eqn, token, get_invals)

    def _interpret_barrier_arrive_p(self, eqn: Any, token: Any, get_invals: Any) -> Any:
        arrive = _arrive_at_leader if _is_leader_tracked(eqn.invars[0]) else gpu_callbacks._barrier_arrive
        with mock.patch.object(gpu_callbacks, "_barrier_arrive", arrive):
            return super()._interpret_barrier_arrive_p(eqn, token, get_invals)

    def _interpret_async_copy_smem_to_tmem_p(self, eqn: Any, token: Any, *refs: Any, **params: Any) -> Any:
        if eqn.invars[1].aval.dtype not in (jnp.float8_e8m0fnu, jnp.float8_e4m3fn):
            raise NotImplementedError("The hardware model copies only block scales to tensor memory.")
        with mock.patch.object(gpu_callbacks, "async_copy_smem_to_tmem", tcgen05.copy_scales):
            return super()._interpret_async_copy_smem_to_tmem_p(eqn, token, *refs, **params)

    def _interpret_commit_smem_p(self, eqn: Any, token: Any, get_invals: Any) -> Any:
        arguments = [*get_invals(), *eqn.params.values()]  # jax 0.11 has the count as an operand.
        if not arguments:
            return super()._interpret_commit_smem_p(eqn, token, get_invals)
        (pending,) = arguments
        done = io_callback(
            _wgmma_wait, gpu_callbacks.TOKEN_SHAPE_DTYPE, token=token, thread=self.thread, pending=pending
        )
        return done, []

    def _interpret_copy_gmem_to_smem_p(self, eqn: Any, token: Any, get_invals: Any) -> Any:
        copy: Any = _plain_copy
        if eqn.params["collective_axes"]:
            copy = functools.partial(_multicast, eqn.params["leader_tracked"])
        with mock.patch.object(gpu_callbacks, "copy_gmem_to_smem", copy):
            return super()._interpret_copy_gmem_to_smem_p(eqn, token, get_invals)

    def _interpret_arithmetic_primitive(self, eqn: Any, get_invals: Any) -> Any:
        if isinstance(renaming := eqn.params.get("mgpu_fn"), Renaming):
            return renaming.move(get_invals())
        if eqn.primitive is lax.convert_element_type_p and isinstance(FORMATS.get(eqn.params["new_dtype"]), Float):
            return FORMATS[eqn.params["new_dtype"]].encode(*get_invals())
        result = super()._interpret_arithmetic_primitive(eqn, get_invals)
        if eqn.primitive is lax.reduce_max_p and jnp.issubdtype(result.dtype, jnp.floating):
            return jnp.where(jnp.isnan(*get_invals()).any(eqn.params["axes"]), jnp.nan, result)
        return result


@contextlib.contextmanager
def hardware_model() -> Iterator[None]:
    """Puts the changes in force, for tracing and for running one kernel."""
    _wgmmas_in_flight.clear()
    _multicasts_issued.clear()
    with (
        mock.patch.object(jaxpr_interpret, "JaxprInterpreter", _Interpreter),
        mock.patch.object(shared_memory.GPUSharedMemory, "execute_async_task", _execute),
        mock.patch.multiple(gpu_callbacks, wgmma=_wgmma, wgmma_accumulator_deref=_accumulator_deref),
        mock.patch.multiple(gpu_callbacks, tcgen05_mma=tcgen05.mma, tcgen05_commit_arrive=tcgen05.commit),
    ):
        yield
