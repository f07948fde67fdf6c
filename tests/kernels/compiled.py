"""What every kernel has to satisfy once compiled for an H100."""

import re

from pallas_te.kernels.target import H100_SMS, Target
from pallas_te.offline import machine_code

H100 = Target("pallas")


def compile_soundly(function, *args):
    kernels = machine_code.compile_kernels(function, *args, sass=False)
    assert kernels
    for kernel in kernels:
        assert kernel.spill_bytes == 0, kernel.name
        assert not kernel.serializes_wgmma, kernel.name
        assert re.search(r"cp\.async\.bulk\S*\.shared::\w+\.global", kernel.ptx), f"{kernel.name} does not load by TMA"
        assert kernel.blocks <= H100_SMS * kernel.blocks_per_sm, f"{kernel.name}'s persistent grid needs a second wave"
    return kernels
