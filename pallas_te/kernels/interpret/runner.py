"""Runs a kernel in JAX's GPU interpreter, from inside any JAX program, and fails on a data race.

An interpreted warpgroup that waits on a barrier blocks whichever XLA thread is running it, and
so does each device that waits for its kernel. The default CPU client has about one thread a
core, so they would starve each other. The interpreter therefore gets a client of its own.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels.interpret.hardware_model import hardware_model
from pallas_te.kernels.interpret.private import (
    callback,
    gpu_callbacks,
    runtime_tokens,
    shared_memory,
    thread_map,
    xla_client,
)

# Asynchronous operations are dealt out to this many vector clocks. Two that share a clock can look ordered
# when they are not, so there must be more clocks than a cluster ever has operations in flight.
PARAMS = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=251)
# A client has at least a thread a device. A cluster has 6 warpgroups and 8 separate warps, plus the launch itself.
_THREADS = 24

# The interpreter's state is global, so kernels run one at a time. A thread of its own also keeps the
# caller's mesh and default device away from the interpreter.
_worker = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="pallas_te_interpreter")
_compile_lock = threading.Lock()
_plain_to_int = shared_memory._to_int
_plain_io_callback = callback.io_callback_impl


@functools.cache
def _device() -> Any:
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=_THREADS)
    return client.local_devices()[0]


@functools.lru_cache(maxsize=512)
def _warpgroup_program(jaxpr: Any) -> Any:
    consts, arguments = (
        [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in group] for group in (jaxpr.constvars, jaxpr.invars)
    )
    return jax.jit(functools.partial(thread_map._run, jaxpr)).lower(consts, *arguments).compile()


def _run_warpgroup(jaxpr: Any, consts: Any, *arguments: Any) -> None:
    with jax.default_device(_device()):
        with _compile_lock:
            program = _warpgroup_program(jaxpr)
        program(*jax.tree.map(np.asarray, (list(consts), *arguments)))


def _io_callback(*arguments: Any, callback: Any, **options: Any) -> Any:
    """Gives the interpreter's callbacks NumPy arrays, where JAX would go through the default client."""
    function = callback.callback_func
    while isinstance(function, functools.partial):
        function = function.func
    if not getattr(function, "__module__", "").startswith(("jax._src.pallas", "pallas_te")):
        return _plain_io_callback(*arguments, callback=callback, **options)
    with jax.default_device(_device()):
        return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))


def _to_int(x: Any) -> Any:
    return int(x) if isinstance(x, np.ndarray) else _plain_to_int(x)


@contextlib.contextmanager
def _own_client() -> Iterator[None]:
    with (
        mock.patch.object(thread_map, "_run_jaxpr", _run_warpgroup),
        mock.patch.object(callback, "io_callback_impl", _io_callback),
        mock.patch.object(shared_memory, "_to_int", _to_int),
        jax.default_device(_device()),
    ):
        try:
            yield
        finally:
            gpu_callbacks.reset_gpu_interpret_mode_state()
            runtime_tokens.clear()  # A failed kernel's token would fail every later one.


def _run(name: str, kernel: Callable[..., Any], operands: Any) -> Any:
    with _own_client(), hardware_model():
        try:
            results = jax.tree.map(np.array, kernel(operands))
            jax.effects_barrier()
        finally:
            # jax 0.11 only prints a race, and may then fail on one of its consequences.
            if gpu_callbacks._races is not None and gpu_callbacks._races.races_found:
                raise RuntimeError(f"RACE DETECTED in kernel {name}.")
    return results


def _submit(name: str, kernel: Callable[..., Any], operands: Any) -> Any:
    return _worker.submit(_run, name, kernel, jax.tree.map(np.asarray, operands)).result()


def call(name: str, kernel: Callable[..., Any], out_types: Any, operands: Any) -> Any:
    """Runs a kernel built with `interpret=PARAMS`, and raises if it has a data race.

    The callback hides the interpreter's ordered effects, which `jax.checkpoint` rejects.
    """
    return jax.pure_callback(functools.partial(_submit, name, kernel), out_types, operands, vmap_method="sequential")
