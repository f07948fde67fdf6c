"""Finds a kernel's main loop in its SASS, and sorts the instructions by what they do."""

import collections
import itertools
import math
import re
from typing import NamedTuple

# By the start of the opcode. Whatever is left is integer, predicate and control work.
KINDS = {
    "mma": ("QGMMA", "HGMMA", "IGMMA", "UTCQMMA", "UTCHMMA", "UTCIMMA", "UTCOMMA"),
    "float": ("FADD", "FMUL", "FFMA", "FMNMX", "FSEL", "FSETP", "HADD2", "HMUL2", "HFMA2", "HMNMX2"),
    "special": ("MUFU",),
    "convert": ("F2F", "I2F", "F2I", "PRMT"),
    "shared": ("LDS", "STS", "SHFL", "LDTM", "UTCCP"),  # And tensor memory.
    "global": ("LDG", "STG", "UTMA", "UBLKCP"),
    "sync": ("BAR", "SYNCS", "WARPGROUP", "FENCE", "MEMBAR", "DEPBAR", "UTCBAR"),
    "other": ("",),
}
# Mosaic's listing puts each instruction's control codes before its address. The last is the stall count.
_LINE = re.compile(
    r":(?P<stall>\d+)\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?:.*`\((?P<target>\S+)\))?"
)


class Instruction(NamedTuple):
    """`stall` is the clocks before its warp may issue the next instruction, and `target` a branch's label."""

    opcode: str
    stall: int
    target: str | None


def _parse(sass: str) -> tuple[list[Instruction], list[range]]:
    """The instructions, and the places of each loop's."""
    instructions: list[Instruction] = []
    labels: dict[str | None, int] = {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif match := _LINE.search(line):
            instructions.append(Instruction(match["opcode"], int(match["stall"]), match["target"]))
    # The retries of a barrier wait lie after the last exit, and jump back into the loop's middle.
    end = max((index for index, each in enumerate(instructions) if each.opcode == "EXIT"), default=0)
    loops = [
        range(labels[branch.target], index + 1)
        for index, branch in enumerate(instructions[:end])
        if branch.opcode.startswith("BRA") and labels.get(branch.target, end) <= index
    ]
    return instructions, loops


def main_loop(sass: str) -> list[Instruction]:
    """The smallest loop that waits for operands and then uses them, with each instruction listed once.

    A `tcgen05` matmul has a loop for each kind of warp. If its consumers read the accumulator at every slice of K,
    theirs is the longest and is the main one. Otherwise it is the loop that issues the MMAs.
    """
    instructions, places = _parse(sass)
    loops = [instructions[loop.start : loop.stop] for loop in places]
    waiting = [loop for loop in loops if _has(loop, "SYNCS.PHASECHK")]
    # A loop that also stores what it read from tensor memory is an epilogue's.
    promoting = [loop for loop in waiting if _has(loop, "LDTM") and not _has(loop, "UTMASTG", "STS")]
    use = KINDS["mma"] if _has(instructions, *KINDS["mma"]) else ("LDS",)
    if not (found := promoting or [loop for loop in waiting if _has(loop, *use)]):
        raise ValueError("The SASS has no loop that waits on a barrier and then reads shared memory.")
    return min(found, key=len)


def fused_epilogue(sass: str, trips: tuple[int, ...]) -> list[Instruction]:
    """What a matmul's consumer runs for one tile besides its main loop, with each instruction as often as it runs.

    `trips` are those of the epilogue's nested loops, of which the compiler may have unrolled the innermost. Of two
    copies of the consumer, this takes the shorter.
    """
    instructions, loops = _parse(sass)

    def has(loop: range, *starts: str) -> bool:
        return _has(instructions[loop.start : loop.stop], *starts)

    def inside(outer: range) -> list[range]:
        return [loop for loop in loops if loop != outer and loop.start in outer and loop.stop - 1 in outer]

    reading = [loop for loop in loops if has(loop, "LDSM")]
    tiles = min((loop for loop in reading if not any(loop in inside(other) for other in reading)), key=len)
    main = [loop for loop in inside(tiles) if has(loop, *KINDS["mma"])]
    nested = [loop for loop in inside(tiles) if loop in reading]
    ran = []
    for place in tiles:
        if not any(place in loop for loop in main):
            ran += [instructions[place]] * math.prod(trips[: sum(place in loop for loop in nested)])
    return ran


def _has(instructions: list[Instruction], *starts: str) -> bool:
    return any(each.opcode.startswith(starts) for each in instructions)


def mix(instructions: list[Instruction]) -> collections.Counter[str]:
    """How many instructions of each of `KINDS` there are."""
    return collections.Counter(
        next(kind for kind, starts in KINDS.items() if each.opcode.startswith(starts)) for each in instructions
    )


def stalls_between_mmas(loop: list[Instruction]) -> list[int]:
    """After each wait for `wgmma`, the stalls until the warp issues the next, which may be in the next iteration."""
    gaps = []
    for index, instruction in enumerate(loop):
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            following = loop[index:] + loop[:index]
            gap = itertools.takewhile(lambda each: not each.opcode.startswith(KINDS["mma"]), following)
            gaps.append(sum(each.stall for each in gap))
    return gaps
