"""Variables for the tests of attention layers, and the tolerance of those layers in float32."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import oracle

KEY = jax.random.key(0)
FLOAT32_CHAIN = 5 * oracle.rounding(np.float32)  # Up to eight products, three norms and two softmaxes.


def random_variables(module, *inputs):
    """Biases and scales too, so that none can be left out unnoticed."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(module.init, KEY, *inputs)
    return jax.tree.map(lambda x: (0.4 * rng.standard_normal(x.shape)).astype(x.dtype), shapes)


def sines(key, shape, dtype):
    """An initializer that is quick to compile, and differs with the key."""
    phase = (jax.random.key_data(key)[0] % 100).astype(dtype)
    return 0.3 * jnp.sin(phase + np.square(np.arange(np.prod(shape), dtype=dtype)).reshape(shape) % 97)
