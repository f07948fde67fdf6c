"""Counts the bytes that a compiled GPU program reads and writes.

A launch counts each distinct operand and each result once. That shows extra passes and copies.
It is not a timing, and it does not see a kernel that reads an operand twice.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

MIB = 2**20
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<operands>[^)]*)\)(?P<rest>.*)"
)
_MOVES_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "partition-id", "opt-barrier"}
_MOVES_NOTHING |= {"AllocateBuffer"}


class Buffer(NamedTuple):
    """An array in an HLO type."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    """One line of HLO. `attributes` is the text after its operands."""

    name: str
    opcode: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    attributes: str

    @property
    def kernel(self) -> str | None:
        """The name of the Pallas kernel that it launches. XLA forgets it when it partitions over Auto axes."""
        # XLA wraps a kernel in a custom fusion to give it a slice of an operand in place.
        is_kernel = self.kind.startswith("mosaic_gpu") or "kind=kCustom" in self.attributes
        found = re.search(r'op_name="[^"]*\b(te_\w+)', self.attributes) if is_kernel else None
        return found[1] if found else None

    @property
    def kind(self) -> str:
        """A custom call's target, or else the opcode."""
        target = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return target[1] if target else self.opcode

    @property
    def is_skipped(self) -> bool:
        """Whether it looks for an amax that is known past delayed scaling's first step, and reads only that."""
        return "amax_unless_known" in (self.kernel or "")

    @property
    def bytes(self) -> int:
        # A cuBLAS call's last result is its workspace.
        outputs = self.outputs[:-1] if self.kind.startswith("__cublas") and len(self.outputs) > 1 else self.outputs
        inputs = self.inputs
        if self.is_skipped:
            inputs = [min(inputs, key=lambda buffer: buffer.bytes)]
        return sum(buffer.bytes for buffer in inputs + outputs)


def computations(compiled: Any) -> dict[str, list[Instruction]]:
    """Every computation of a compiled program by name. The entry one is `"ENTRY"`."""
    found: dict[str, list[Instruction]] = {}
    results: dict[str, list[Buffer]] = {}
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY)? ?%(\S+) \(.*\{$", line):
            current = found.setdefault(header[1] or header[2], [])
        elif found and (match := _INSTRUCTION.match(line)):
            arrays = re.findall(r"\b([a-z]\w*)\[([\d,]*)\]", match["type"])
            outputs = [Buffer(dtype, tuple(int(size) for size in dims.split(",") if size)) for dtype, dims in arrays]
            results[match["name"]] = outputs
            operands = re.findall(r"%([^\s,]+)", match["operands"])
            if not match["opcode"].startswith(("all-", "reduce-scatter")):  # A collective sends a repeated one twice.
                operands = list(dict.fromkeys(operands))
            inputs = [buffer for operand in operands for buffer in results[operand]]
            current.append(Instruction(match["name"], match["opcode"], inputs, outputs, match["rest"]))
    return found


def launches(compiled: Any) -> list[Instruction]:
    """What the program launches, in order. A conditional counts as its cheapest branch.

    A loop's body counts once for each trip. Raises `ValueError` if XLA does not know how many there are.
    """
    found = computations(compiled)

    def walk(computation: str) -> Iterator[Instruction]:
        for instruction in found[computation]:
            if instruction.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                body = re.search(r"body=%([^\s,]+)", instruction.attributes)
                if trips is None or body is None:
                    raise ValueError(f"Cannot count the launches inside {instruction.opcode} {instruction.name}.")
                yield from list(walk(body[1])) * int(trips[1])
            elif instruction.opcode == "conditional":
                called = re.findall(r"%([^\s,}]+)", instruction.attributes.partition("metadata=")[0])
                branches = [list(walk(name)) for name in called if name in found]
                yield from min(branches, key=lambda branch: sum(launch.bytes for launch in branch))
            elif instruction.kind not in _MOVES_NOTHING and not instruction.opcode.endswith("-done"):
                yield instruction

    return list(walk("ENTRY"))


def mib_moved(compiled: Any) -> float:
    """The total over all launches."""
    return sum(launch.bytes for launch in launches(compiled)) / MIB


def peak_mib(compiled: Any) -> float:
    """The device memory that a call needs: its arguments, its temporaries, and the results that replace no argument."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes + results) / MIB
