"""Removes synchronization from a real kernel, for the race detector to find."""

import contextlib
import inspect
from unittest import mock

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import launch


@contextlib.contextmanager
def retraced(**replacements):
    """Kernels traced inside see these in place of Pallas's own functions."""
    launch._interpreted.cache_clear()
    with mock.patch.multiple(plgpu, **replacements), jax.make_user_context()(object()):
        yield
    launch._interpreted.cache_clear()


def dropped(name, caller=None):
    """Makes `plgpu.<name>` do nothing where the function `caller` is on the stack."""
    original = getattr(plgpu, name)

    def replacement(*args, **kwargs):
        if caller is not None and caller not in (frame.function for frame in inspect.stack(0)):
            original(*args, **kwargs)

    return retraced(**{name: replacement})


def _waiting_for_one_store_too_few():
    wait = plgpu.wait_smem_to_gmem
    return retraced(wait_smem_to_gmem=lambda pending, **options: wait(pending + bool(options), **options))


# Of a kernel that stores through two sets of buffers.
STORE_FAULTS = {
    "no fence": lambda: dropped("commit_smem"),
    "no store wait": lambda: dropped("wait_smem_to_gmem"),
    "a short store wait": _waiting_for_one_store_too_few,
}


def assert_races(run):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        run()
