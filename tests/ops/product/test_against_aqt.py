"""Products and their gradients against `aqtp`'s, on random shapes and dimension numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients

config = pytest.importorskip("aqt.jax.v2.config")


def random_product(rng):
    """Operand shapes and dimension numbers, with up to two dimensions of each kind in any order."""
    batch, contracted, left, right = ([(kind, i) for i in range(rng.integers(kind == "k", 3))] for kind in "bkmn")
    sizes = {name: int(rng.integers(2, 6)) for name in batch + contracted + left + right}
    sides = [
        [names[i] for i in rng.permutation(len(names))]
        for names in (batch + contracted + free for free in (left, right))
    ]
    numbers = tuple(tuple(tuple(map(side.index, group)) for side in sides) for group in (contracted, batch))
    return [[sizes[name] for name in side] for side in sides], numbers


def quantizer(bits):
    return bits and te.Quantizer(te.Int(bits, bound_at="edge", half_shift=bits == 1), "row")


def has_ties(x, contracted, batch, bits, backward_bits):
    """Whether a reused code falls midway between two of the backward product's, where an ulp of the scale decides."""
    x, (top, backward_top) = np.abs(oracle.f64(x)), (2.0 ** (count - 1) - 0.5 for count in (bits, backward_bits))
    codes = np.minimum(np.rint(x * top / x.max(contracted, keepdims=True)), top - 0.5)
    free = tuple(dim for dim in range(x.ndim) if dim not in contracted + batch)
    scaled = codes * backward_top / np.maximum(codes.max(free, keepdims=True), 1)
    return np.any((scaled % 1 == 0.5) & (scaled < backward_top))


SETTINGS = [
    (8, 8, 8, True),
    (4, 4, 4, False),
    (8, 4, None, True),
    (None, 4, 8, True),
    (1, 8, None, False),
    (3, 12, 6, False),
]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.exhaustive(unless="^[0-5]$")
def test_values_and_gradients_match_aqt(seed):
    lhs_bits, rhs_bits, backward_bits, reuse = SETTINGS[seed % len(SETTINGS)]
    shapes, numbers = random_product(np.random.default_rng(seed))
    backward = functools.partial(te.Matmul, quantizer(backward_bits), quantizer(backward_bits))
    dlhs, drhs = (backward(reuse_codes=reuse and bits is not None) for bits in (rhs_bits, lhs_bits))
    ours = te.make_dot_general(te.Recipe(te.Matmul(quantizer(lhs_bits), quantizer(rhs_bits)), dlhs, drhs))
    theirs = config.dot_general_make(lhs_bits, rhs_bits, backward_bits, use_fwd_quant=reuse)

    operands = []
    for shape, contracted, batch, bits in zip(shapes, *numbers, (lhs_bits, rhs_bits), strict=True):
        draws = (oracle.normal([seed, len(operands), draw], *shape, dtype=jnp.float32) for draw in range(500))
        may_tie = reuse and bits and backward_bits
        operands.append(next(x for x in draws if not (may_tie and has_ties(x, contracted, batch, bits, backward_bits))))
    dy = oracle.normal(
        99, *jax.eval_shape(lambda x, w: jax.lax.dot_general(x, w, numbers), *operands).shape, dtype=jnp.float32
    )
    actual, expected = (
        jax.jit(with_gradients(lambda x, w, product=product: product(x, w, numbers)))(dy, *operands)
        for product in (ours, theirs)
    )
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < oracle.rounding(jnp.float32)
