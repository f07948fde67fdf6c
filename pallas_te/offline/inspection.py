"""What a compiled kernel's resources and main loop allow: an estimate of how busy it can keep a card."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax

from pallas_te.kernels import launch, stream
from pallas_te.kernels.launch import LoopCost
from pallas_te.kernels.target import CARDS, Card, Chip
from pallas_te.offline import machine_code, sass
from pallas_te.offline.machine_code import CompiledKernel

# Assumed: the clocks, beyond the MMAs' own, from a wait for a turn at the tensor cores to a readable accumulator.
MMA_LATENCY = 128
_retrace = jax.make_user_context()


class NoDisassemblerError(RuntimeError):
    """`nvdisasm` is not installed."""


def bytes_in_flight_needed(chip: Chip) -> int:
    """At the same latency, an H100's figure grows with an SM's share of the bandwidth."""
    share, h100_share = (card.dram_bytes_per_clock / card.sms for card in (CARDS[chip], CARDS["hopper"]))
    return round(stream.BYTES_IN_FLIGHT_NEEDED * share / h100_share)


class Inspection(NamedTuple):
    """One kernel as it was compiled for `chip`, with what its plan says of an iteration of the main `loop`."""

    kernel: CompiledKernel
    loop_cost: LoopCost
    loop: list[sass.Instruction]
    chip: Chip

    @property
    def issue_slots(self) -> int:
        """What an iteration takes of each of the SM's four schedulers, which have one warp of every warpgroup."""
        return len(self.loop) * self.loop_cost.warpgroups

    @property
    def stall_clocks(self) -> int:
        """The least that an iteration takes one warp, by the delays that ptxas wrote into the instructions."""
        return sum(instruction.stall for instruction in self.loop)

    def load(self, card: Card) -> float:
        """The clocks that an iteration's instructions take, over those of its MMAs or traffic at `card`'s peak rate.

        Waits for memory and for other warps count as nothing.
        """
        budget = self.loop_cost.clocks(card)
        if self.loop_cost.awaits_mmas:
            own_mmas = budget / self.loop_cost.warpgroups
            warp_clocks = own_mmas + sum(MMA_LATENCY + stalls for stalls in sass.stalls_between_mmas(self.loop))
        else:  # The blocks of an SM fill each other's stalls.
            resident_blocks = min(self.kernel.blocks_per_sm, math.ceil(self.kernel.blocks / card.sms))
            warp_clocks = self.stall_clocks / resident_blocks
        return max(self.issue_slots, warp_clocks) / budget

    @property
    def epilogue_clocks(self) -> int:
        """What a fused epilogue's instructions take for one tile: their issue slots, or one warp's stalls."""
        cost = self.loop_cost.epilogue
        assert cost is not None
        ran = sass.fused_epilogue(self.kernel.sass, cost.trips)
        return max(len(ran) * cost.warpgroups, sum(instruction.stall for instruction in ran))

    def exposed_clocks(self, card: Card, k_steps: int | None = None) -> float:
        """How long the tensor cores wait for a fused epilogue in each tile, by default at the compiled length of K."""
        if (cost := self.loop_cost.epilogue) is None:
            return 0
        hidden = (k_steps or cost.k_steps) * self.loop_cost.clocks(card) if cost.overlaps else 0
        return max(self.epilogue_clocks - hidden, 0)

    def pass_clocks(self, card: Card) -> float:
        """An SM's time for one tile's worth of the pass that a fused epilogue replaces, at `card`'s peak bandwidth."""
        assert self.loop_cost.epilogue is not None
        return self.loop_cost.epilogue.pass_bytes * card.sms / card.dram_bytes_per_clock

    def busy(self, card: Card) -> float:
        """The share of `card`'s peak rate that the load allows."""
        return 1 / max(self.load(card), 1)

    @property
    def faults(self) -> list[str]:
        """What no kernel may do."""
        checks = {
            "spills": self.kernel.spill_bytes > 0,
            "serializes wgmma": self.kernel.serializes_wgmma,
            "needs a second wave": self.kernel.blocks > CARDS[self.chip].sms * self.kernel.blocks_per_sm,
            "has too few bytes in flight": self.loop_cost.bytes_in_flight < bytes_in_flight_needed(self.chip),
        }
        return [fault for fault, is_found in checks.items() if is_found]


def compile_and_inspect(function: Callable[..., Any], *args: Any, chip: Chip) -> tuple[Any, list[Inspection]]:
    """The compiled program, and its distinct kernels. Those that share a name get the tightest of their budgets."""
    planned: list[launch.Kernel] = []
    call = launch._call

    def recording(kernel: launch.Kernel, *rest: Any) -> Any:
        planned.append(kernel)
        return call(kernel, *rest)

    with mock.patch.object(launch, "_call", recording), _retrace(object()):
        compiled, kernels = machine_code.compile_with_kernels(function, *args, chip=chip)
    inspections = []
    for kernel in kernels:
        if not kernel.sass:
            raise NoDisassemblerError("reading SASS needs nvdisasm. Install it with: pip install nvidia-cuda-nvdisasm")
        costs = [each.loop_cost for each in planned if kernel.name == f"te_{each.name}"]
        tightest = min(costs, key=lambda cost: cost.clocks(CARDS[chip]))
        inspections.append(Inspection(kernel, tightest, sass.main_loop(kernel.sass), chip))
    return compiled, inspections
