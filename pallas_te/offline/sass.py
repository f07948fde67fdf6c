"""Finds a kernel's main loop in its SASS, and sorts the instructions by what they do."""

import collections
import re
from typing import NamedTuple

# By the start of the opcode. Whatever is left is integer, predicate and control work.
KINDS = {
    "mma": ("QGMMA", "HGMMA", "IGMMA"),
    "float": ("FADD", "FMUL", "FFMA", "FMNMX", "FSEL", "FSETP", "HADD2", "HMUL2", "HFMA2", "HMNMX2"),
    "special": ("MUFU",),
    "convert": ("F2F", "I2F", "F2I", "PRMT"),
    "shared": ("LDS", "STS", "SHFL"),
    "global": ("LDG", "STG", "UTMA", "UBLKCP"),
    "sync": ("BAR", "SYNCS", "WARPGROUP", "FENCE", "MEMBAR", "DEPBAR"),
    "other": ("",),
}
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?:.*`\((?P<target>\S+)\))?")


class _Instruction(NamedTuple):
    opcode: str
    target: str | None


def main_loop(sass: str) -> list[str]:
    """The opcodes of the smallest loop that waits for operands and then uses them, each listed once."""
    instructions: list[_Instruction] = []
    labels: dict[str | None, int] = {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif match := _LINE.search(line):
            instructions.append(_Instruction(match["opcode"], match["target"]))
    opcodes = [instruction.opcode for instruction in instructions]
    # The retries of a barrier wait lie after the last exit, and jump back into the loop's middle.
    end = max((index for index, opcode in enumerate(opcodes) if opcode == "EXIT"), default=0)
    loops = [
        opcodes[labels[target] : index + 1]
        for index, (opcode, target) in enumerate(instructions[:end])
        if opcode.startswith("BRA") and labels.get(target, end) <= index
    ]
    needed = ("SYNCS.PHASECHK",), (*KINDS["mma"], "LDS")
    loops = [loop for loop in loops if all(any(op.startswith(starts) for op in loop) for starts in needed)]
    if not loops:
        raise ValueError("The SASS has no loop that waits on a barrier and then reads shared memory.")
    return min(loops, key=len)


def mix(opcodes: list[str]) -> collections.Counter[str]:
    """How many instructions of each of `KINDS` there are."""
    return collections.Counter(
        next(kind for kind, starts in KINDS.items() if opcode.startswith(starts)) for opcode in opcodes
    )
