"""Finds which kernels a program launches, without tracing their bodies."""

import jax
from jax import lax

from pallas_te.harness import inputs
from pallas_te.kernels import matmul, norm
from pallas_te.kernels.cast import gather, mx, per_block, per_tensor
from pallas_te.offline import stand_in


def record_launches(monkeypatch):
    """Returns a list. From now on each launch appends its kernel to the list, and gives zeros."""
    launched = []

    def launch(kernel, target, **operands):
        launched.append(kernel)
        return {name: lax.full(x.shape, 0, x.dtype) for name, x in kernel.outputs().items()}

    for module in (per_tensor, per_block, mx, gather, norm, matmul):
        monkeypatch.setattr(module, "launch", launch)
    return launched


def kernels_of(monkeypatch, programs):
    """Those that are launched by `programs`, each a function and its inputs as `Random`."""
    launched = record_launches(monkeypatch)
    # No trace from before may be reused, nor these afterwards.
    with jax.make_user_context()(object()), stand_in.for_cudnn():
        for function, specs, *_ in programs:
            jax.eval_shape(function, *inputs.abstract(specs))
    return launched
