import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import pallas_te as te
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, with_gradients

SIZES = dict(zip("bmnkthd", (2, 9, 10, 20, 5, 3, 12), strict=True))
PRODUCTS = ["bmk,bnk->bmn", "btd,dhk->bthk", "bthk,hkd->btd", "km,nk->mn"]


def operands(subscripts, dtype=oracle.BF16):
    inputs, output = subscripts.split("->")
    shapes = [[SIZES[letter] for letter in term] for term in (output, *inputs.split(","))]
    return [oracle.normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def assert_is_the_fp8_product(subscripts, function, dy, lhs, rhs):
    y, gradients = jax.jit(with_gradients(function))(dy, lhs, rhs)
    exact, pullback = oracle.product(subscripts, lhs, rhs)
    for actual, expected in zip((y, *gradients), (exact, *pullback(dy)), strict=True):
        assert actual.dtype == lhs.dtype
        assert oracle.error(actual, expected) < oracle.rounding(oracle.BF16)


@each_backend
@pytest.mark.parametrize("subscripts", PRODUCTS)
@pytest.mark.exhaustive(unless="xla|^btd")
def test_einsum_and_its_gradients_are_the_fp8_products(backend, subscripts):
    with te.backend(backend):
        assert_is_the_fp8_product(subscripts, functools.partial(te.einsum, subscripts), *operands(subscripts))


@given(st.data())
def test_dot_general_takes_any_dimension_numbers(data):
    counts = [data.draw(st.integers(0, 2)) for _ in range(4)]
    batch, m, k, n = (letters[:count] for letters, count in zip(("bh", "mt", "kd", "nz"), counts, strict=True))
    left, right = ("".join(data.draw(st.permutations(letters))) for letters in (batch + m + k, batch + k + n))
    out = batch + "".join(letter for letter in left + right if letter in m + n)
    numbers = tuple(tuple(tuple(map(side.index, group)) for side in (left, right)) for group in (k, batch))
    sizes = dict(zip("bhmtkdnz", (2, 1, 3, 4, 5, 2, 3, 2), strict=True))
    arrays = [
        oracle.normal(seed, *map(sizes.get, term), dtype=np.float32) for seed, term in enumerate((out, left, right))
    ]
    assert_is_the_fp8_product(f"{left},{right}->{out}", lambda a, b: te.dot_general(a, b, numbers), *arrays)


@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs"),
    [
        ("...k,kn->...n", (2, 3, 16), (16, 4)),
        ("ij,jk", (3, 16), (16, 4)),
        ("...mk,...kn->...nm", (2, 1, 3, 16), (5, 16, 4)),
        ("iij, jkl -> ki", (3, 3, 16), (16, 4, 2)),
        ("i,j->ij", (5,), (6,)),
        ("ij,jk->ik", (3, 1), (16, 4)),
    ],
)
def test_einsum_reads_subscripts_as_numpy_does(subscripts, lhs, rhs):
    lhs, rhs = oracle.normal(0, *lhs, dtype=np.float32, mean=2), oracle.normal(1, *rhs, dtype=np.float32, mean=2)
    assert oracle.error(te.einsum(subscripts, lhs, rhs), jnp.einsum(subscripts, lhs, rhs)) < oracle.rounding(
        oracle.E4M3
    )


def test_no_recipe_is_jax_itself():
    _, lhs, rhs = operands("mk,kn->mn")
    numbers = ((1,), (0,)), ((), ())
    assert oracle.same_bytes(
        te.dot_general(lhs, rhs, numbers, "highest", recipe=None), lax.dot_general(lhs, rhs, numbers)
    )
    assert oracle.same_bytes(te.einsum("mk,kn", lhs, rhs, recipe=None), jnp.einsum("mk,kn", lhs, rhs))


def test_preferred_element_type_widens_the_result_but_not_the_gradients():
    dy, lhs, rhs = operands("mk,kn->mn")
    function = functools.partial(te.einsum, "mk,kn->mn", preferred_element_type=jnp.float32)
    y, gradients = with_gradients(function)(dy.astype(jnp.float32), lhs, rhs)
    assert oracle.error(y, oracle.product("mk,kn->mn", lhs, rhs)[0]) < 2e-6
    assert [gradient.dtype for gradient in gradients] == [jnp.bfloat16] * 2


_E4M3, _E5M2 = te.Quantizer(te.E4M3), te.Quantizer(te.E5M2)


@pytest.mark.parametrize(
    "recipe",
    [
        te.Recipe(te.Matmul(_E4M3, _E4M3), te.Matmul(_E5M2, _E4M3), None),
        te.Recipe(None, te.Matmul(_E4M3, _E5M2), te.Matmul(_E5M2, _E4M3)),
        te.Recipe(te.Matmul(None, _E4M3), te.Matmul(_E5M2, None), te.Matmul(None, _E5M2)),
        te.Recipe(te.Matmul(_E5M2, _E4M3), None, te.Matmul(_E4M3, _E4M3)),
    ],
)
def test_each_operand_of_each_product_follows_its_own_quantizer(recipe):
    dy, x, w = operands("mk,kn->mn", np.float32)
    y, (dx, dw) = with_gradients(functools.partial(te.einsum, "mk,kn->mn", recipe=recipe))(dy, x, w)

    def seen(matmul, side, array):
        quantizer = matmul and getattr(matmul, side)
        return oracle.fake_quantize(array, quantizer.format.dtype) if quantizer else oracle.f64(array)

    assert oracle.error(y, seen(recipe.forward, "lhs", x) @ seen(recipe.forward, "rhs", w)) < 2e-6
    assert oracle.error(dx, seen(recipe.dlhs, "lhs", dy) @ seen(recipe.dlhs, "rhs", w).T) < 2e-6
    assert oracle.error(dw, seen(recipe.drhs, "rhs", x).T @ seen(recipe.drhs, "lhs", dy)) < 2e-6


@pytest.mark.offline
@pytest.mark.parametrize("subscripts", PRODUCTS)
@pytest.mark.exhaustive(unless="^bmk")
def test_common_products_compile_to_kernels_alone(subscripts):
    inputs, output = subscripts.split("->")
    sizes = dict.fromkeys("mnktd", 256) | {"b": 2, "h": 2}
    arrays = [shaped(*map(sizes.get, term)) for term in (output, *inputs.split(","))]
    compiled = compiler.compile_for_gpu(with_gradients(functools.partial(te.einsum, subscripts)), *arrays)
    kernels = [launch.kernel or launch.kind for launch in traffic.launches(compiled)]
    assert sorted(name.split("_")[1] for name in kernels) == ["amax"] * 3 + ["cast"] * 3 + ["matmul"] * 3
