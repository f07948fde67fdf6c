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


def assert_races(run):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        run()
