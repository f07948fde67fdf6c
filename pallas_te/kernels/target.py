"""What a kernel is built for."""

import dataclasses
from typing import Literal

H100_SMS = 132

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
      fp8_dot: Whether XLA can hand an FP8 product to cuBLASLt here.
    """

    backend: Literal["pallas", "interpret", "xla"]
    sms: int = H100_SMS
    fp8_dot: bool = False


# Two SMs are the fewest that hold a cluster, and few blocks make each go round its loop.
INTERPRETER = Target("interpret", sms=2)
