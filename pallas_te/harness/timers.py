"""Two ways to time the device's work rather than Python's."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from pallas_te.harness.errors import summarize

_WARM_UP, _ITERATIONS = 3, 11
_BATCHES, _BATCH_SECONDS, _MAX_CALLS = 5, 0.05, 500


class Timer(NamedTuple):
    """`seconds` takes a compiled function and its arguments, and times one call. `method` says how."""

    method: str
    seconds: Callable[[Any, Sequence[Any]], float]


def _queue(function: Any, arguments: Sequence[Any], calls: int) -> float:
    """Seconds a call, when the host runs ahead of the device and waits only for the last."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        function(*arguments)
    jax.block_until_ready(function(*arguments))
    return (time.perf_counter() - start) / calls


def _back_to_back(function: Any, arguments: Sequence[Any]) -> float:
    _queue(function, arguments, _WARM_UP)
    calls = min(max(round(_BATCH_SECONDS / _queue(function, arguments, _WARM_UP)), _ITERATIONS), _MAX_CALLS)
    return statistics.median(_queue(function, arguments, calls) for _ in range(_BATCHES))


def _cupti(function: Any, arguments: Sequence[Any]) -> float:
    _queue(function, arguments, _WARM_UP)
    # Many more measurements follow, so CUPTI stays attached to the process.
    _, milliseconds = profiler.Cupti(finalize=False).measure(function, iterations=_ITERATIONS)(*arguments)
    if not milliseconds:
        raise RuntimeError("CUPTI saw no kernel.")
    return statistics.median(milliseconds) / 1e3


CUPTI = Timer(f"CUPTI: the sum of the kernels' own times, median of {_ITERATIONS} calls after a warm-up", _cupti)
BACK_TO_BACK = Timer(
    f"host clock over back-to-back calls with one wait, median of {_BATCHES} batches after a warm-up", _back_to_back
)


def best_available() -> Timer:
    """CUPTI, unless its library is missing, another profiler holds it, or the driver forbids it."""
    try:
        CUPTI.seconds(jax.jit(jnp.negative), [jnp.ones(1024)])
    except Exception as error:
        return BACK_TO_BACK._replace(method=f"{BACK_TO_BACK.method} (no CUPTI: {summarize(error)})")
    return CUPTI
