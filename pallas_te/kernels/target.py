"""What a kernel is built for."""

import dataclasses
from typing import Any, Literal

H100_SMS = 132
# The data sheet's 3.35 TB/s and 1,979 dense FP8 TFLOP/s, at the 1.83 GHz that the latter assumes.
DRAM_BYTES_PER_CLOCK = 1830
MACS_PER_SM_CLOCK = 4096

# Hopper's shared memory: an SM has 228 KiB, and the driver keeps 1 KiB for each resident block.
SMEM_PER_SM = 228 * 1024
SMEM_RESERVED_PER_BLOCK = 1024
REGISTERS_PER_SM = 65536
WARPGROUP = 128


@dataclasses.dataclass(frozen=True)
class Target:
    """Which implementation runs, and on how much of the chip.

    Attributes:
      backend: `"pallas"` compiles the kernels, `"interpret"` runs the same bodies on the CPU,
        and `"xla"` takes their twins.
      sms: How many SMs a persistent grid is sized for.
      cublaslt: Whether matmuls go to cuBLASLt, through XLA, instead.
      tuned: Pairs of a `tuning.Case` and the `tuning.Choice` that was fastest for it.
    """

    backend: Literal["pallas", "interpret", "xla"]
    sms: int = H100_SMS
    cublaslt: bool = False
    tuned: frozenset[tuple[Any, Any]] = frozenset()


# Two SMs are the fewest that hold a cluster, and few blocks make each go round its loop.
INTERPRETER = Target("interpret", sms=2)
