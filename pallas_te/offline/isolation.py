"""Compiles for a second kind of GPU in a process of its own.

Mosaic GPU gives ptxas the architecture of the first kernel that a process compiles, for every later one too.
So a process compiles for its own GPU, or without one for an H100, and has a child for each other kind.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.interpreters import mlir

from pallas_te._jax_private import xla_client, xla_compiler
from pallas_te.kernels import devices
from pallas_te.offline.topology import gpu_mesh

_lock = threading.RLock()
_claimed: list[str] = []


class Compiled(NamedTuple):
    """What can be read of a program that a child compiled."""

    text: str
    memory: types.SimpleNamespace

    def as_text(self) -> str:
        return self.text

    def memory_analysis(self) -> types.SimpleNamespace:
        return self.memory


class _Elsewhere(BaseException):
    """Leaves JAX's compilation with a request for a child. No handler of errors on the way may catch it."""


def one_chip_a_process(finish: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that compiles a lowered program return a child's `Compiled` where it has to."""

    @functools.wraps(finish)
    def routed(*arguments: Any) -> Any:
        with _lock:
            here = xla_compiler.backend_compile_and_load

            def route(backend: Any, module: Any, gpus: Any, options: Any, *rest: Any) -> Any:
                capability = getattr(gpus[0], "compute_capability", "")
                chip = devices.chip_of((int(capability.split(".")[0]),)) if capability else None
                if chip in (None, _own_chip()):
                    # Over Auto mesh axes kernels are lowered now, and Mosaic asks the default device for its chip.
                    with jax.default_device(gpus[0]):
                        return here(backend, module, gpus, options, *rest)
                text = module.operation.get_asm(enable_debug_info=True)
                if "CustomSPMDPartitioning" in text:
                    raise RuntimeError(
                        f"Over Auto mesh axes the compiler calls back into this process, which compiles for "
                        f"{_own_chip()}. Use Explicit axes, or start another process with `claim({chip!r})`."
                    )
                raise _Elsewhere(chip, len(gpus), text, options.SerializeAsString())

            try:
                with mock.patch.object(xla_compiler, "backend_compile_and_load", route):
                    return finish(*arguments)
            except _Elsewhere as request:
                return _ask(*request.args)

    return routed


def claim(chip: str) -> None:
    """Makes a process that has compiled no kernel yet compile for `chip` by itself."""
    _claimed.append(chip)


def _own_chip() -> str:
    if _claimed:
        return _claimed[0]
    with jax.default_device(jax.local_devices()[0]):
        return devices.device().chip or "hopper"


@functools.cache
def _child(chip: str) -> Any:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    atexit.register(child.communicate)
    return child


def _mosaic_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("MOSAIC_GPU_")}


def _ask(chip: str, *program: Any) -> Compiled:
    child = _child(chip)
    try:
        pickle.dump((_mosaic_settings(), chip, *program), child.stdin)
        child.stdin.flush()
        reply = pickle.load(child.stdout)
    except BaseException as error:  # After an interruption too, its next reply would be to this request.
        child.kill()
        atexit.unregister(child.communicate)
        _child.cache_clear()
        if isinstance(error, EOFError | BrokenPipeError):
            raise RuntimeError(f"The process that compiles for {chip} ended with status {child.wait()}.") from None
        raise
    if isinstance(reply, str):
        raise RuntimeError(f"Compiling for {chip} failed: {reply}")
    return reply


def serve() -> None:
    """A child's loop: compiles each request on standard input, until that closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints must stay out of the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        settings, chip, count, text, options = pickle.load(sys.stdin.buffer)
        for name in _mosaic_settings():
            del os.environ[name]
        os.environ.update(settings)
        reply: Compiled | str
        try:
            gpus = tuple(gpu_mesh(jax.sharding.AxisType.Auto, chip, device=count).devices)
            reply = _compile(gpus, text, xla_client.CompileOptions.ParseFromString(options))
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


def _compile(gpus: tuple[Any, ...], text: str, options: Any) -> Compiled:
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        executable = gpus[0].client.compile(module, xla_client.DeviceList(gpus), options)
    stats = executable.get_compiled_memory_stats()
    sizes = {name: getattr(stats, name) for name in dir(stats) if name.endswith("_in_bytes")}
    return Compiled(executable.hlo_modules()[0].to_string(), types.SimpleNamespace(**sizes))
