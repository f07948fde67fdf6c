"""GPUs for the commands to find. Nothing can run on them."""

from pallas_te.kernels import devices
from pallas_te.kernels.devices import Device
from pallas_te.ops import context

GPUS = {
    kind: Device(kind, True, capability, sms)
    for kind, capability, sms in (("H100", (9, 0), 132), ("B200", (10, 0), 148), ("B300", (10, 3), 148))
}


def pretend(monkeypatch, kind):
    for module in (context, devices):
        monkeypatch.setattr(module, "device", lambda *_: GPUS[kind])
