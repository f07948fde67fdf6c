"""The device that a program is traced for, and whose kernels it can run."""

import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from pallas_te.kernels.target import H100_SMS, Chip

type Capability = tuple[int, ...]

CAPABILITIES: dict[Chip, Capability] = {"hopper": (9, 0), "blackwell": (10, 0)}
# A mesh made for ahead-of-time compilation has only the GPU's name.
_BY_NAME = {
    r"G?H\d+": (9, 0),
    r"G?B[12]00\b": (10, 0),
    r"G?B300\b": (10, 3),
    r"L4|Ada\b": (8, 9),
    r"GB10\b|Blackwell": (12, 0),
}


def chip_of(capability: Capability) -> Chip | None:
    """Consumer Blackwell, capability 12, has neither `wgmma` nor `tcgen05`."""
    return next((chip for chip, known in CAPABILITIES.items() if capability[:1] == known[:1]), None)


def multiplies_int8(capability: Capability) -> bool:
    """`tcgen05.mma` lost its integer kind after the B200."""
    return capability in CAPABILITIES.values()


class Device(NamedTuple):
    """A device, as far as kernels care. `capability` is empty unless it is a known NVIDIA GPU."""

    kind: str
    is_gpu: bool
    capability: Capability
    sms: int

    @property
    def chip(self) -> Chip | None:
        return chip_of(self.capability)


def _capability(kind: str, devices: list[Any]) -> Capability:
    for device in devices:
        text = str(getattr(device, "compute_capability", ""))
        if device.device_kind == kind and re.fullmatch(r"\d+\.\d+", text):
            return tuple(map(int, text.split(".")))
    return next((known for name, known in _BY_NAME.items() if re.match(rf"NVIDIA\b.*\b(?:{name})", kind)), ())


def device(mesh: AbstractMesh | None = None) -> Device:
    """The mesh's device or, without one, the default device."""
    default = jax.config.jax_default_device
    default = jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
    abstract = None if mesh is None else mesh.abstract_device
    if abstract is None:
        kind, platform, sms = default.device_kind, default.platform, getattr(default, "core_count", None)
    else:
        kind, platform, sms = abstract.device_kind, abstract.platform, abstract.num_cores
    if platform not in ("gpu", "cuda", "rocm"):
        return Device(kind, False, (), H100_SMS)
    return Device(kind, True, _capability(kind, [default, *jax.local_devices()]), sms or H100_SMS)
