"""Compares `dense` and its gradients with the oracle, under any recipe."""

import functools

import jax
import numpy as np

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients


def check_dense(recipe, m, k, n, dtype=np.float32):
    dy, x, w = (oracle.uneven(seed, *shape, dtype=dtype) for seed, shape in enumerate([(m, n), (m, k), (k, n)]))
    bias = oracle.normal(3, n, dtype=dtype)
    y, gradients = jax.jit(with_gradients(functools.partial(te.dense, recipe=recipe)))(dy, x, w, bias)
    exact, pullback = oracle.dense(recipe, x, w)
    expected = exact + oracle.f64(bias), *pullback(dy), oracle.f64(dy).sum(0)
    for actual, wanted in zip((y, *gradients), expected, strict=True):
        assert oracle.error(actual, wanted) < oracle.rounding(dtype)
