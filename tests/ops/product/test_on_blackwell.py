"""The ops give the same answers through Blackwell's kernels, which read codes with one scale in either orientation."""

import functools

import jax
import numpy as np
import pytest

import pallas_te as te
from pallas_te.kernels.target import Target
from tests.support import oracle, sharded_steps
from tests.support.helpers import RECIPES, with_gradients
from tests.support.layouts import DENSE, MLP, WAYS, mlp
from tests.support.products import check_dense

each_backend = pytest.mark.parametrize(
    "backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))]
)
TENSOR, ROW = te.Quantizer(te.E4M3), te.Quantizer(te.E4M3, "row")
MIXED = te.Recipe(te.Matmul(TENSOR, TENSOR), te.Matmul(ROW, TENSOR), te.Matmul(TENSOR, ROW), recast=True)


def on_blackwell(backend):
    return te.backend(backend, chip="blackwell" if backend == "interpret" else None)


@pytest.fixture
def twins_read_either_way(monkeypatch):
    """The twins are quick enough to try every layout, and run over Auto axes."""
    monkeypatch.setattr(Target, "reads_mn_major", True)
    with jax.make_user_context()(object()):
        yield


@each_backend
@pytest.mark.parametrize("recipe", [*RECIPES.values(), MIXED], ids=[*RECIPES, "mixed"])
@pytest.mark.exhaustive(unless="current|mxfp8")
def test_a_product_and_its_gradients_match_the_oracle(backend, recipe):
    with on_blackwell(backend):
        check_dense(recipe, 150, 256, 131, oracle.BF16)


@each_backend
@pytest.mark.parametrize(
    "recipe",
    [te.CurrentScaling(), te.MXFP8(), te.Int8(weight_gradient=True)],
    ids=["current", "mxfp8", "int8"],
)
@pytest.mark.exhaustive
def test_an_mlp_gives_its_twins_output_and_gradients(backend, recipe):
    shapes = (128, 128), (128, 128), (128, 2, 128), (128, 128), (2, 128), (128,), (128,)
    arguments = [oracle.normal(seed, *shape, dtype=np.float32, deviation=0.2) for seed, shape in enumerate(shapes)]
    step = jax.jit(with_gradients(functools.partial(mlp, recipe=recipe)))
    with on_blackwell(backend):
        ours = step(*arguments)
    with te.backend("xla"):
        twins = step(*arguments)
    # float32 tips a few ties, each worth a step of one code. Other scales would be off by 3e-2.
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, ours, twins))) < 3e-3


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("km,nk->mn", [(6, 7), (5, 6)]),
        ("bkm,bkn->bmn", [(2, 6, 7), (2, 6, 5)]),
        ("bthd,hdo->bto", [(3, 5, 4, 6), (4, 6, 7)]),
        ("k,kn->n", [(6,), (6, 5)]),
    ],
)
@pytest.mark.exhaustive(unless="^b")
def test_any_einsum_is_right_with_codes_as_stored(subscripts, shapes, twins_read_either_way):
    lhs, rhs = (oracle.normal(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes))
    exact, pullback = oracle.product(subscripts, lhs, rhs)
    dy = oracle.normal(2, *exact.shape, dtype=np.float32)
    y, gradients = jax.jit(with_gradients(functools.partial(te.einsum, subscripts)))(dy, lhs, rhs)
    assert max(map(oracle.error, (y, *gradients), (exact, *pullback(dy)))) < oracle.rounding(np.float32)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", DENSE)
@pytest.mark.exhaustive(unless="sequence, fsdp-(explicit|auto)")
def test_every_layout_is_right_with_codes_as_stored(way, name, twins_read_either_way):
    sharded_steps.check_dense(way, DENSE[name])


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive
def test_so_is_a_whole_layer(way, twins_read_either_way):
    actual = sharded_steps.sharded_step(way, mlp, MLP["fsdp, sequence"], *sharded_steps.MLP_ARGUMENTS)
    sharded_steps.assert_as_close_as_one_device(actual)


@pytest.mark.exhaustive
def test_the_kernels_themselves_are_right_on_a_mesh():
    with on_blackwell("interpret"):
        sharded_steps.check_dense("manual", DENSE["row, sequence, fsdp"])


def test_weights_cast_ahead_have_one_orientation_and_change_nothing(twins_read_either_way):
    dy, x, w = (oracle.normal(seed, 8, 8) for seed in range(3))
    cast = te.cast_weights({"kernel": w})
    assert [leaf.size for leaf in jax.tree.leaves(cast)] == [w.size, 1]

    def ahead(x, w):
        return te.dense(x, te.with_cast_weights({"kernel": w}, cast)["kernel"])

    results = (jax.tree.leaves(jax.jit(with_gradients(function))(dy, x, w)) for function in (ahead, te.dense))
    assert all(map(oracle.same_bytes, *results))
