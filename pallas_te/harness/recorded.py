"""Each kernel's load as it was recorded in `recorded.json`, which `pallas-te report` holds it to.

A load is in percent, on the card of its chip that has the most bandwidth.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from pallas_te.kernels.target import Chip

FILE = Path(__file__).with_suffix(".json")
# Up to this load a kernel's instructions do not set its pace, so it needs no record.
LIGHT_LOAD = 75
# Releases of JAX and ptxas schedule the same kernel a little differently.
ALLOWANCE = 1.05


def load(chip: Chip, kernel: str) -> int:
    """The recorded load, or `LIGHT_LOAD` if there is none."""
    return json.loads(FILE.read_text())[chip].get(kernel, LIGHT_LOAD)


def record(chip: Chip, found: Mapping[str, int]) -> None:
    """Replaces the loads of these kernels, and keeps the rest."""
    loads = json.loads(FILE.read_text())
    loads[chip] = {kernel: percent for kernel, percent in (loads[chip] | found).items() if percent > LIGHT_LOAD}
    FILE.write_text(json.dumps(loads, indent=2, sort_keys=True) + "\n")
