"""The cases of the norm kernels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.harness.variants import both_ways
from pallas_te.kernels.cast import cast
from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.scheme import TENSOR
from pallas_te.sharding import norms
from tests.support.helpers import shaped

LAYER, RMS = Norm(centred=True), Norm(centred=False)


class NormExample(NamedTuple):
    norm: Norm
    rows: int
    width: int
    dtype: type
    parameters: tuple[str, ...] = ("scale", "bias")

    def __str__(self):
        return f"{self.norm.name}-{self.rows}x{self.width}-{np.dtype(self.dtype).name}"


CASES = [
    NormExample(LAYER, 3, 8, jnp.float32),
    NormExample(Norm(True, 1e-3, zero_centered=True), 37, 100, jnp.bfloat16),
    NormExample(RMS, 600, 128, jnp.float16, ()),  # Each block goes round its ring.
    NormExample(LAYER, 9, 576, jnp.float16, ("bias",)),
    NormExample(Norm(False, zero_centered=True), 1, 1001, jnp.bfloat16, ("scale",)),
    NormExample(LAYER, 5, 2880, jnp.float32),
    NormExample(RMS, 40, 8192, jnp.bfloat16, ("scale",)),
    NormExample(LAYER, 2, 65536, jnp.bfloat16),
]
LARGE = [
    NormExample(LAYER, 8190, 256, jnp.bfloat16),
    NormExample(LAYER, 8192, 1024, jnp.bfloat16),
    NormExample(RMS, 8192, 2048, jnp.float32, ("scale",)),
    NormExample(RMS, 8192, 4096, jnp.bfloat16, ("scale",)),
    NormExample(LAYER, 8192, 4096, jnp.float16),
    NormExample(RMS, 8192, 5120, jnp.bfloat16, ("scale",)),
    NormExample(LAYER, 8192, 8192, jnp.bfloat16),
    NormExample(RMS, 8192, 12288, jnp.bfloat16, ("scale",)),
    NormExample(RMS, 8192, 16384, jnp.bfloat16, ("scale",)),
]


def every_kernel(target, norm, x, dy, parameters):
    wide = norms.forward(target, norm, x, parameters, x.dtype, ())
    lazy = norms.forward(target, norm, x, parameters, "amax", ())
    value = norms.output(norm, x, parameters, lazy.statistics)
    codes = cast(target, value, both_ways(TENSOR), amaxes=(lazy.amax, lazy.amax)).codes
    return wide.wide, codes, *norms.backward(target, norm, x, dy, parameters, wide.statistics, ())


each_statistics_case = pytest.mark.parametrize(
    "case",
    [
        NormExample(LAYER, 37, 100, jnp.bfloat16),
        NormExample(RMS, 9, 576, jnp.float32),
        NormExample(LAYER, 40, 8192, jnp.float16),
    ],
    ids=str,
)


def abstract(case):
    x = shaped(case.rows, case.width, dtype=case.dtype)
    return x, x, {name: shaped(case.width, dtype=jnp.float32) for name in case.parameters}
