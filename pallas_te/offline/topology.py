"""H100s and B200s that need not exist, as devices that JAX can compile for."""

import functools
import importlib.util
import math
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from pallas_te.kernels.target import CARDS, REGISTERS_PER_SM, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK, Chip
from pallas_te.offline import stand_in

GPUS_PER_HOST = 8
# For the SXM cards: name, compute capability, GiB of memory, bytes of L2, and GB/s.
_MODELS = {
    "hopper": ("NVIDIA H100 80GB HBM3", 9, 79, 52_428_800, 3_352),
    "blackwell": ("NVIDIA B200", 10, 178, 132_644_864, 7_672),
}
# The fields of XLA's `GpuDeviceInfoProto` that they share.
_DEVICE = {
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": REGISTERS_PER_SM,
    "registers_per_block_limit": REGISTERS_PER_SM,
    "shared_memory_per_core": SMEM_PER_SM,
    "shared_memory_per_block_optin": SMEM_PER_SM - SMEM_RESERVED_PER_BLOCK,
    "shared_memory_per_block": 48 * 1024,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "max_blocks_per_multiprocessor": 32,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.9.0"',
    "compile_time_toolkit_version": '"12.9.0"',
    "dnn_version": '"9.23.0"',
}


def is_available() -> bool:
    """Whether JAX's CUDA plugin, which holds the GPU compiler, is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@functools.cache
def _devices(chip: Chip, count: int) -> list[Any]:
    if not is_available():
        raise RuntimeError(
            "Compiling for a GPU needs JAX's CUDA plugin. Install pallas_te's 'offline' extra: "
            "pip install '.[offline]' in its checkout."
        )
    jax.devices()  # JAX loads its plugins with the first back end.
    stand_in.register()
    name, major, memory, l2, bandwidth = _MODELS[chip]
    device = _DEVICE | {
        "name": f'"{name}"',
        "cuda_compute_capability": f"{{ major: {major} feature_extension: ACCELERATED_FEATURES }}",
        "core_count": CARDS[chip].sms,
        "device_memory_size": memory * 2**30,
        "l2_cache_size": l2,
        "memory_bandwidth": bandwidth * 10**9,
    }
    fields = " ".join(f"{field}: {value}" for field, value in device.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{name}"'
    shape = f"1x{math.ceil(count / GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape).devices[:count]


def gpu_mesh(axis_type: AxisType = AxisType.Auto, chip: Chip = "hopper", /, **sizes: int) -> Mesh:
    """A mesh of compile-only GPUs, such as `gpu_mesh(data=2, model=4)`. With no axes it has one."""
    if chip not in _MODELS:
        raise ValueError(f"chip must be 'hopper' or 'blackwell', got {chip!r}.")
    for axis, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(
                f"Each keyword of gpu_mesh is an axis and its size, got {axis}={size!r}. The axis type and the chip "
                "come first, without names: gpu_mesh(AxisType.Explicit, 'blackwell', data=8)."
            )
    sizes = sizes or {"device": 1}
    devices = np.reshape(_devices(chip, math.prod(sizes.values())), tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))
