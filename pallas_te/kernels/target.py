"""What a kernel is built for."""

import dataclasses
from typing import Any, Literal, NamedTuple

type Chip = Literal["hopper", "blackwell"]


class Card(NamedTuple):
    """The GPU that stands for a chip in estimates, and when compiling without one."""

    name: str
    sms: int
    dram_bytes_per_clock: int
    macs_per_sm_clock: int
    hertz: float


# The data sheets' bandwidth and dense FP8 rate, at the clock that the FP8 rate assumes:
# 3.35 TB/s and 1,979 TFLOP/s at 1.83 GHz, and 7.7 TB/s and 4,500 TFLOP/s at 1.86 GHz.
CARDS: dict[Chip, Card] = {
    "hopper": Card("H100", 132, 1830, 4096, 1.83e9),
    "blackwell": Card("B200", 148, 4140, 8192, 1.86e9),
}
_H200 = CARDS["hopper"]._replace(name="H200", dram_bytes_per_clock=2620)  # An H100 with 4.8 TB/s.
CARDS_BY_BANDWIDTH: dict[Chip, tuple[Card, ...]] = {
    "hopper": (CARDS["hopper"], _H200),
    "blackwell": (CARDS["blackwell"],),
}
H100_SMS = CARDS["hopper"].sms

# On both chips an SM has 228 KiB of shared memory, and the driver keeps 1 KiB for each resident block.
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
      cublaslt: Whether matmuls go to cuBLASLt, through XLA, instead of our kernels.
      tuned: The items of a `tuning.Table`: what was fastest for each matmul and epilogue.
      chip: Whose tensor cores multiply: `wgmma` or `tcgen05`. The other kernels are the same on both.
    """

    backend: Literal["pallas", "interpret", "xla"]
    sms: int = H100_SMS
    cublaslt: bool = False
    tuned: frozenset[tuple[Any, Any]] = frozenset()
    chip: Chip = "hopper"

    @property
    def reads_mn_major(self) -> bool:
        """Whether the matmul also takes codes whose contracted dimension comes first."""
        return self.chip == "blackwell" and self.backend != "xla" and not self.cublaslt


# Two SMs are the fewest that hold a cluster, and few blocks make each go round its loop.
INTERPRETERS: dict[Chip, Target] = {chip: Target("interpret", sms=2, chip=chip) for chip in CARDS}
INTERPRETER = INTERPRETERS["hopper"]
