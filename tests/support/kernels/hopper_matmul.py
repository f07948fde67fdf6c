"""The configurations of Hopper's matmul, and the shapes of its scales."""

import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.matmul import config as matmul_config
from pallas_te.kernels.matmul.config import Problem
from tests.support.oracle import E4M3, E5M2

# `split_k` changes only indices and loop counts, so the larger splits are tested on one tile.
CONFIGS = [config for config in matmul_config.candidates(Problem(1, 256, 256, 1024), 132) if config.split_k <= 2]
_OPTIONS = [
    ((E4M3, E4M3), jnp.bfloat16, True),
    ((E5M2, E4M3), jnp.float32, False),
    ((E4M3, E5M2), jnp.float16, True),
    ((E5M2, E4M3), jnp.bfloat16, False),
    ((E5M2, E5M2), jnp.float32, True),
]


def options_for(config, accumulation):
    """Formats, output dtype and bias, spread over the configurations."""
    formats, dtype, has_bias = _OPTIONS[(CONFIGS.index(config) // 2 + 2 * (accumulation == "precise")) % len(_OPTIONS)]
    return formats, np.dtype(dtype), has_bias


# Every tile and cluster in every mode. A split of K changes only indices, so it is tried on two tiles in each.
TILES = [config for config in CONFIGS if config.split_k == 1]


def scale_shapes(problem, scheme):
    batch, m, n, k = problem
    if scheme.is_global:
        return [(), ()]
    return [(batch, size) if scheme.is_per_row else (batch, -(-k // 128), size) for size in (m, n)]
