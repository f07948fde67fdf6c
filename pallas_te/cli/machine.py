"""The device and the software that a result belongs to."""

import argparse
import glob
import platform

import flax
import jax
import jaxlib
from rich.console import Console

import pallas_te
from pallas_te.kernels import devices
from pallas_te.kernels.target import CARDS, Chip, Target

# JAX uses CUDA only if one of these exists: on bare metal, in a container and under WSL.
_GPU_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg")  # Not nvidiactl, which can exist with no GPU.
WITHOUT_INT8 = "This GPU's tensor cores do not multiply int8, so those matmuls are left out."


def skip_cuda_without_gpu() -> None:
    """Keeps the CUDA plugin from printing a traceback. It must run before any back end starts."""
    if not jax.config.jax_platforms and not any(map(glob.glob, _GPU_DEVICE_FILES)):
        jax.config.update("jax_platforms", "cpu")


def gpu() -> Target | None:
    """The target for the default device, if the kernels can run on it."""
    device = devices.device()
    return Target("pallas", device.sms, chip=device.chip) if device.chip else None


def multiplies_int8(target: Target) -> bool:
    """Whether the GPU that `target` is for does. The cards that are interpreted or compiled for do."""
    device = devices.device()
    return device.chip != target.chip or target.backend == "interpret" or devices.multiplies_int8(device.capability)


def add_chip_argument(parser: argparse.ArgumentParser, verb: str) -> None:
    """`--chip`, for `choose`."""
    parser.add_argument(
        "--chip", choices=CARDS, help=f"whose kernels to {verb} (default: the GPU's or, without one, hopper)"
    )


def choose(asked: Chip | None, console: Console) -> tuple[Chip, Target | None]:
    """The chip that was `asked` for or else the GPU's, and the GPU if it can run that chip's kernels."""
    found = gpu()
    if found is None:
        return asked or "hopper", None
    if asked in (None, found.chip):
        return found.chip, found
    console.print(f"This GPU is a {found.chip.title()}, so it cannot run {asked.title()}'s kernels, and is not used.")
    return asked, None


def card(chip: Chip) -> Target:
    """The target for compiling without a GPU."""
    return Target("pallas", CARDS[chip].sms, chip=chip)


def a_card(chip: Chip) -> str:
    """That target's name, with its article."""
    return f"{'an' if chip == 'hopper' else 'a'} {CARDS[chip].name}"


def describe() -> dict[str, str]:
    """The default device, its runtime (on a GPU, CUDA's version) and the packages' versions."""
    return {
        "device": devices.device().kind,
        "runtime": " ".join(jax.local_devices()[0].client.platform_version.split()),
        "pallas_te": pallas_te.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "flax": flax.__version__,
        "python": platform.python_version(),
    }


def one_line() -> str:
    """`describe`, to print."""
    return ", ".join(f"{name} {value}" for name, value in describe().items())
