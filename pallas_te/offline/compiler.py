"""Ahead-of-time compilation for H100s and B200s that need not exist."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from pallas_te.kernels.target import Chip
from pallas_te.offline import isolation, stand_in
from pallas_te.offline.topology import GPUS_PER_HOST, gpu_mesh


def compile_for_gpu(
    function: Callable[..., Any], *args: Any, mesh: Mesh | None = None, chip: Chip = "hopper", **jit_options: Any
) -> Any:
    """Takes `function` through XLA, Mosaic GPU and ptxas. The result can be read but not run.

    Args:
      function: What to compile.
      *args: Pytrees of arrays or `ShapeDtypeStruct`s. Those with a sharding on `mesh` keep it;
        the rest are replicated.
      mesh: From `gpu_mesh`. The default is one GPU.
      chip: That one GPU's.
      **jit_options: For `jax.jit`.
    """
    return finish(lower_for_gpu(function, *args, mesh=mesh, chip=chip, **jit_options))


def lower_for_gpu(
    function: Callable[..., Any], *args: Any, mesh: Mesh | None = None, chip: Chip = "hopper", **jit_options: Any
) -> Any:
    """The first half of `compile_for_gpu`, which runs in Python."""
    mesh = gpu_mesh(AxisType.Auto, chip) if mesh is None else mesh

    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None)
        if not (isinstance(sharding, NamedSharding) and sharding.mesh == mesh):
            sharding = NamedSharding(mesh, jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with (
        jax.default_device(mesh.devices.flat[0]),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        stand_in.for_cudnn(),
    ):
        traced = jax.jit(function, **jit_options).trace(*jax.tree.map(abstract, args))
        return traced.lower(lowering_platforms=("cuda",))


def finish(lowered: Any) -> Any:
    """The second half. Every pass is the default one."""
    try:
        return _compile(lowered, {})
    except RuntimeError as error:
        if "No supported config found" not in str(error):
            raise
    warnings.warn(
        "XLA fused a matmul in a way that Triton cannot compile. On a GPU it would hand that one to cuBLAS, which it "
        "cannot do without one, so this whole program is compiled with xla_gpu_enable_triton_gemm=false.",
        stacklevel=3,
    )
    return _compile(lowered, {"xla_gpu_enable_triton_gemm": False})


@isolation.one_chip_a_process
def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    with stand_in.for_cudnn():  # Over Auto mesh axes, the compiler has attention traced again for its shards.
        # Timing XLA's own matmuls needs a GPU, so each keeps its first choice.
        # Nor can XLA see which GPUs share NVLink, which decides how it runs a ragged all-to-all.
        offline = {
            "xla_gpu_autotune_level": 0,
            "xla_gpu_unsupported_override_fast_interconnect_slice_size": GPUS_PER_HOST,
        }
        return lowered.compile(offline | options)
