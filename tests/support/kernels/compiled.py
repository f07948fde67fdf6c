"""What every kernel has to satisfy once compiled for its GPU."""

import re

from pallas_te.kernels.target import CARDS, Target
from pallas_te.offline import machine_code

H100, B200 = (Target("pallas", card.sms, chip=chip) for chip, card in CARDS.items())


def compile_soundly(function, *args, chip="hopper", mesh=None):
    kernels = machine_code.compile_kernels(function, *args, sass=False, chip=chip, mesh=mesh)
    assert kernels
    for kernel in kernels:
        assert kernel.spill_bytes == 0, kernel.name
        assert not kernel.serializes_wgmma, kernel.name
        assert re.search(r"cp\.async\.bulk\S*\.shared::\w+\.global", kernel.ptx), f"{kernel.name} does not load by TMA"
        assert kernel.blocks <= CARDS[chip].sms * kernel.blocks_per_sm, (
            f"{kernel.name}'s persistent grid needs a second wave"
        )
        if limits := dict(re.findall(r"setmaxnreg\.(inc|dec)\S*\s+(\d+)", kernel.ptx)):
            assert int(limits["dec"]) + 2 * int(limits["inc"]) <= 3 * kernel.registers, f"{kernel.name} would hang"
    return kernels
