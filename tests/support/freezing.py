"""What the tests of freezing share."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_te as te
from pallas_te.ops.weights.precast import names_of

INT8 = te.Int8()


def normal(*shape, seed=0, dtype=np.float32):
    """Its columns differ in size, so that a scale in the wrong place shows."""
    random = np.random.default_rng([seed, *shape])
    return jnp.asarray((random.normal(size=shape) * random.uniform(0.1, 1, shape[-1:])).astype(dtype))


def filled(shapes):
    """Random parameters, without compiling any initializer. Scaling states are empty."""

    def fill(path, x):
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        is_state = names_of(path)[-1].endswith("scaling_state")
        return jnp.zeros(x.shape, x.dtype) if is_state else normal(*x.shape, seed=len(str(path)), dtype=x.dtype)

    return jax.tree.map_with_path(fill, shapes)


def frozen_names(tree):
    leaves = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, te.FrozenWeight))
    return {"/".join(names_of(path)) for path, leaf in leaves if isinstance(leaf, te.FrozenWeight)}


def assert_same_bytes(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(np.asarray(a).ravel().view(np.uint8), np.asarray(b).ravel().view(np.uint8))


def check(apply, parameters, *example, names):
    """Freezes just the leaves `names`, which changes no bit of the result. Returns the frozen parameters."""
    served = te.freeze(apply, parameters, *example)
    assert frozen_names(served) == set(names)
    expected = jax.jit(apply)(parameters, *example)
    assert all(np.isfinite(y).all() and np.any(y) for y in jax.tree.leaves(jax.device_get(expected)))
    assert_same_bytes(jax.jit(apply)(served, *example), expected)
    return served
