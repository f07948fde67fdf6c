"""What takes the place of cuDNN's attention in a program that is compiled without a GPU.

XLA builds cuDNN's graphs while it compiles, which needs a driver. So JAX lowers its call as it would on a GPU, with
the same operands, results and layouts, and only the call's target differs. cuDNN's workspace is not counted.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from pallas_te._jax_private import cudnn_attention

TARGET = "cudnn_attention_stand_in"
NOTE = (
    "cuDNN cannot be compiled without a GPU, so a stand-in takes the place of each attention call: one launch with "
    "the same operands and results. Its workspace is not counted."
)
_VERSION = 92300
# Part of every cache key, so that nothing traced or lowered for the stand-in can serve a program that runs.
_is_active = jax.make_user_context(False)


class StandInWarning(UserWarning):
    """Says that a compiled program has the stand-in."""


@functools.cache
def register() -> None:
    """XLA looks up each call's target while it compiles. Nothing that is compiled offline can run."""
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.CDLL(None).abort), platform="CUDA", api_version=0)


@contextlib.contextmanager
def for_cudnn() -> Iterator[None]:
    """Makes JAX find cuDNN on a Hopper or later GPU, and lower its attention to `TARGET`."""

    def target(*_: Any, **__: Any) -> str:
        warnings.warn(NOTE, StandInWarning, stacklevel=1)
        return TARGET

    patches = mock.patch.multiple(
        cudnn_attention,
        check_cudnn_version=lambda: _VERSION,
        check_compute_capability=lambda _: True,
        is_cuda_compute_capability_equal=lambda _: False,
        get_custom_call_name=target,
    )
    with patches, _is_active(True):
        yield
