"""`einsum` and `dot_general` take what JAX's own take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import pallas_te as te
from tests.support import oracle
from tests.support.converting import quantized

A, B, C = (
    jnp.asarray(oracle.normal(seed, *shape, dtype=np.float32)) for seed, shape in enumerate([(8, 16), (16, 4), (4, 32)])
)
MATMUL = ((1,), (0,)), ((), ())


def matmul(a, b):
    return te.einsum("ij,jk->ik", a, b)


@pytest.mark.parametrize(
    "call",
    [
        lambda: te.einsum("ij,jk", A, B, precision="fastest"),
        lambda: te.dot_general(A, B, MATMUL, ("bfloat16", lax.Precision.DEFAULT)),
        lambda: te.einsum("ij,jk", A, B, optimize=True, out=None, reduction_order=None),
        lambda: te.einsum("ij,jk", A, B, precision="DEFAULT", preferred_element_type=float),
        lambda: te.einsum(A, [0, 1], B, [1, 2], [0, 2]),
        lambda: te.einsum(subscripts="ij,jk", lhs=A, rhs=B),
    ],
)
def test_other_spellings_give_the_same_product(call):
    np.testing.assert_array_equal(call(), matmul(A, B))


@pytest.mark.parametrize("dtype", [bool, jnp.int32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_operands_are_promoted(dtype):
    lhs = (A > 0).astype(dtype)
    expected = matmul(lhs.astype(jnp.float32), B)
    np.testing.assert_array_equal(matmul(lhs, B), expected, strict=True)
    np.testing.assert_array_equal(te.dot_general(lhs, B, MATMUL), expected, strict=True)


def test_a_boolean_mask_dispatches_tokens_and_their_gradients():
    mask = jnp.eye(8, dtype=bool)[::-1]
    y, pullback = jax.vjp(lambda x: matmul(mask, x), A)
    np.testing.assert_allclose(y, te.quantize(A, te.E4M3).dequantize()[::-1], rtol=1e-6)
    np.testing.assert_allclose(pullback(jnp.ones_like(y))[0], 1, rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_integers_stay_exact_and_what_cannot_be_quantized_warns():
    counts = jnp.arange(1000, 1016).reshape(4, 4)
    np.testing.assert_array_equal(matmul(counts, counts), counts @ counts, strict=True)
    np.testing.assert_array_equal(te.dot_general(counts, counts, MATMUL), counts @ counts, strict=True)
    with pytest.warns(UserWarning, match="complex64 is not quantized"):
        np.testing.assert_allclose(matmul(1j * A, B), 1j * (A @ B), atol=1e-5)


def test_one_operand_is_not_quantized():
    np.testing.assert_array_equal(te.einsum("ij->j", A), jnp.einsum("ij->j", A))
    np.testing.assert_array_equal(te.einsum(A, [0, 1], [1, 0]), A.T)


@pytest.mark.parametrize(
    ("optimize", "expected"),
    [
        ("auto", lambda a: matmul(matmul(a, B), C)),
        (False, lambda a: matmul(matmul(a, B), C)),
        ([(1, 2), (0, 1)], lambda a: matmul(a, matmul(B, C))),
    ],
)
def test_three_operands_are_two_quantized_products_in_the_order_asked_for(optimize, expected):
    def chain(a):
        return te.einsum("ij,jk,kl->il", a, B, C, optimize=optimize)

    assert oracle.error(chain(A), expected(A)) < 1e-6
    assert oracle.error(*(jax.grad(lambda a, f=f: (f(a) ** 2).sum())(A) for f in (chain, expected))) < 1e-6


def test_a_pair_that_contracts_nothing_is_not_quantized():
    def scaled(a):
        return te.einsum("...j,j,jk->k...", a, A[0], B, optimize=False)

    assert quantized(scaled, A) == 1
    assert oracle.error(scaled(A), matmul(A * A[0], B).T) < 1e-6


def test_three_operands_take_a_key_and_an_out_sharding():
    recipe, key = te.Int8(stochastic=True), jax.random.key(0)

    def loss(a, **options):
        return te.einsum("ij,jk,kl", a, B, C, recipe=recipe, key=key, **options).sum()

    expected = jax.grad(loss)(A)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))):
        split = jax.device_put(A, P(None, "x"))
        y = jax.jit(lambda a: te.einsum("ij,jk,kl", a, B, C, out_sharding=P("x", None)))(split)
        gradient = jax.jit(jax.grad(lambda a: loss(a, out_sharding=P("x", None))))(split)
    assert y.sharding.spec == P("x", None)
    assert oracle.error(y, matmul(matmul(A, B), C)) < 1e-6
    assert oracle.error(gradient, expected) < 1e-6


def half(shape, value):
    return jnp.full(shape, value, jnp.float16)


@pytest.mark.parametrize(
    "arguments",
    [
        ("ij,jk->k", half((1000, 2), 100), half((2, 1), 1e-3)),
        ("ij,jk,kl", half((2, 2), 300), half((2, 2), 300), half((2, 2), 1e-3)),
        ("i,i", jnp.array([100_000]), half(1, 1e-3)),
    ],
    ids=["a sum", "a product", "an integer"],
)
def test_float16_does_not_overflow_on_the_way_to_a_float32_result(arguments):
    ours, theirs = (f(*arguments, optimize=False, preferred_element_type=jnp.float32) for f in (te.einsum, jnp.einsum))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, equal_nan=False)
