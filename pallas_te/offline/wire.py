"""Lists the collectives of a compiled program, and counts the bytes that each device sends."""

import math
import re
from typing import Any, NamedTuple

from pallas_te.offline import traffic
from pallas_te.offline.traffic import Buffer


class Collective(NamedTuple):
    """One array's part in a collective among `devices` devices. XLA may combine several in one call."""

    kind: str
    operand: Buffer
    devices: int

    @property
    def bytes_sent(self) -> float:
        """By each device, on a ring."""
        others = self.devices - 1
        copies = {"all-gather": others, "all-reduce": 2 * others / self.devices, "collective-permute": 1}
        return self.operand.bytes * copies.get(self.kind, others / self.devices)

    @property
    def is_amax(self) -> bool:
        """Amaxes travel as the bits of their magnitudes."""
        return self.kind == "all-reduce" and self.operand.dtype == "u32"


def _group_size(attributes: str) -> int:
    """XLA writes replica groups as a mesh with axis names, as a reshaped range, or in full."""
    if found := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2]))
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(found[1])
    if found := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return len(found[1].split(","))
    raise ValueError(f"Cannot read the replica groups in {attributes[:200]!r}.")


def collectives(compiled: Any) -> list[Collective]:
    """Every collective in the program. One inside a loop is listed once."""
    found = []
    for instructions in traffic.computations(compiled).values():
        for instruction in instructions:
            kind = instruction.opcode.removesuffix("-start")
            if kind in ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"):
                devices = 2 if kind == "collective-permute" else _group_size(instruction.attributes)
                found += [Collective(kind, operand, devices) for operand in instruction.inputs]
            elif kind == "ragged-all-to-all":  # One side has room to spare. With an even load, the other is all sent.
                moved = min(instruction.inputs[:2], key=lambda buffer: buffer.bytes)
                found.append(Collective(kind, moved, _group_size(instruction.attributes)))
    return found
