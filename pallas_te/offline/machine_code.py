"""The PTX, the SASS and ptxas's report of each kernel in a program."""

import dataclasses
import hashlib
import importlib.util
import os
import re
import shutil
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from jax.experimental.mosaic.gpu import core as mosaic_core

from pallas_te.kernels.target import REGISTERS_PER_SM, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK
from pallas_te.offline import compiler, traffic


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """One kernel as compiled. `sass` is empty if `nvdisasm` is not installed."""

    name: str
    ptx: str
    ptxas: str
    sass: str
    blocks: int
    smem_bytes: int

    @property
    def registers(self) -> int:
        """For each thread, at launch."""
        return _number(r"Used (\d+) registers", self.ptxas)

    @property
    def spill_bytes(self) -> int:
        return _number(r"(\d+) bytes spill stores", self.ptxas) + _number(r"(\d+) bytes stack frame", self.ptxas)

    @property
    def serializes_wgmma(self) -> bool:
        """Whether ptxas gave up on keeping `wgmma` asynchronous."""
        return "serialized" in self.ptxas

    @property
    def threads(self) -> int:
        return _number(r"\.(?:maxntid|reqntid) (\d+)", self.ptx)

    @property
    def blocks_per_sm(self) -> int:
        """How many fit, by registers (allocated in eights) and by shared memory."""
        by_registers = REGISTERS_PER_SM // (self.threads * -(-self.registers // 8) * 8)
        return min(by_registers, SMEM_PER_SM // (self.smem_bytes + SMEM_RESERVED_PER_BLOCK))


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"The compiler's output has nothing like {pattern!r}.")
    return int(match[1])


def _cuda_root(folder: Path, sass: bool) -> dict[str, str]:
    """Mosaic wants ptxas, nvdisasm and libdevice under one root, and pip spreads them over several."""
    nvidia = importlib.util.find_spec("nvidia")
    homes = [Path(location) for location in (nvidia.submodule_search_locations or [])] if nvidia else []
    wanted = ("bin/ptxas", "bin/nvdisasm", "nvvm")
    found = {name: next((path for home in homes for path in sorted(home.glob(f"*/{name}"))), None) for name in wanted}
    if None in found.values():
        return {}
    if not sass:  # A dump always runs the disassembler, which takes longer than ptxas.
        found["bin/nvdisasm"] = Path(shutil.which("true") or "true")
    (folder / "bin").mkdir()
    for name, path in found.items():
        (folder / name).symlink_to(str(path))
    return {"MOSAIC_GPU_CUDA_ROOT": str(folder)}


def compile_kernels(
    function: Callable[..., Any], *args: Any, sass: bool = True, **options: Any
) -> list[CompiledKernel]:
    """Compiles `function` as `compile_for_gpu` does, and returns its distinct Pallas kernels, with or without SASS."""
    return compile_with_kernels(function, *args, sass=sass, **options)[1]


def compile_with_kernels(
    function: Callable[..., Any], *args: Any, sass: bool = True, **options: Any
) -> tuple[Any, list[CompiledKernel]]:
    """The compiled program, and `compile_kernels`' result."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Mosaic dumps a kernel only the first time that the process sees its hash.
        salted = types.SimpleNamespace(sha256=lambda module: hashlib.sha256(bytes(folder) + module))
        with mock.patch.object(mosaic_core, "hashlib", salted):
            # A new function object, so that `jit` has no executable for it already.
            lowered = compiler.lower_for_gpu(lambda *args: function(*args), *args, **options)
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=name, **_cuda_root(folder, sass)):
            compiled = compiler.finish(lowered)
        kernels = [_read(path) for path in sorted(folder.glob("*.ptx"))]
    launched = {line.kernel for lines in traffic.computations(compiled).values() for line in lines if line.kernel}
    if missing := launched - {kernel.name for kernel in kernels}:
        raise RuntimeError(f"Mosaic dumped no code for {sorted(missing)}. Is JAX's compilation cache on?")
    return compiled, kernels


def _read(ptx: Path) -> CompiledKernel:
    sass, passes = ptx.with_suffix(".sass_ctrl"), ptx.with_suffix(".mlir-passes.log").read_text()
    return CompiledKernel(
        name=re.sub(r"_\d+$", "", ptx.stem),
        ptx=ptx.read_text(),
        ptxas=ptx.with_suffix(".ptxas").read_text(),
        sass=sass.read_text() if sass.exists() else "",
        blocks=_number(r"gpu.launch .* blocks\([^)]*\) in \(\S+ = %c(\d+)", passes),
        smem_bytes=_number(r"dynamic_shared_memory_size %c(\d+)", passes),
    )
