"""Row and block scales give one device's answer in every layout, whether or not shards fall on block boundaries."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import RECIPES, with_gradients
from tests.support.layouts import DENSE, MLP, WAYS, Layout, called, cpu_mesh, mlp
from tests.support.sharded_steps import sharded_step

ROW, BLOCK, MXFP8, NVFP4 = (RECIPES[name] for name in ("rowwise", "block", "mxfp8", "nvfp4"))
# Batch, sequence, inputs and outputs. The ragged shards hold from a fraction of a block to several and a bit.
ALIGNED, RAGGED = (8, 256, 512, 256), (8, 44, 328, 144)
KINDS = {"rowwise": (ROW, RAGGED), "aligned blocks": (BLOCK, ALIGNED), "ragged blocks": (BLOCK, RAGGED)}
# In the last, a shard has 128 tokens but only 64 of each sequence, so a gather cuts through interleaved scales.
KINDS |= {"mxfp8 whole": (MXFP8, ALIGNED), "mxfp8 cut": (MXFP8, RAGGED), "mxfp8 halves": (MXFP8, (8, 128, 512, 256))}
KINDS |= {"nvfp4 whole": (NVFP4, ALIGNED), "nvfp4 cut": (NVFP4, RAGGED), "nvfp4 halves": (NVFP4, (8, 64, 192, 96))}
# In float32, only the order of a sum can differ. Any other scale would be off by 1e-2.
TOLERANCE = 1e-5


@functools.cache
def dense_case(recipe, sizes):
    b, s, k, n = sizes
    dy, x, w = (oracle.uneven(i, *shape, dtype=np.float32) for i, shape in enumerate([(b, s, n), (b, s, k), (k, n)]))
    bias, (y, pullback) = oracle.normal(3, n, dtype=np.float32), oracle.dense(recipe, x.reshape(-1, k), w)
    dx, dw = pullback(dy.reshape(-1, n))
    return (dy, x, w, bias), (
        y.reshape(dy.shape) + oracle.f64(bias),
        dx.reshape(x.shape),
        dw,
        oracle.f64(dy).sum((0, 1)),
    )


def check_dense(way, layout, recipe, sizes, op=te.dense):
    arguments, expected = dense_case(recipe, sizes)
    y, gradients = sharded_step(way, functools.partial(op, recipe=recipe), layout, *arguments)
    assert max(map(oracle.error, (y, *gradients), expected)) < TOLERANCE


def spread_over(layouts):
    """Every layout in the three basic ways. The mixed ways take the last, which has every collective."""
    return [(way, name) for way in WAYS for name in (layouts if " " not in way else list(layouts)[-1:])]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("way", "name"), spread_over({name: DENSE[name] for name in DENSE if name not in ("row", "column")})
)
@pytest.mark.exhaustive(
    unless="^(explicit-col|auto-row|manual-row)[^-]*-[^m]|over auto.*ragged|^explicit-col.*(cut|halves)"
)
def test_a_product_and_its_gradients_are_one_devices(way, name, kind):
    check_dense(way, DENSE[name], *KINDS[kind])


@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_a_sequence_that_stays_split_is_one_devices_too(way):
    check_dense(way, Layout((P("d", ("f", "t")), P(), P()), P("d", ("f", "t")), {}), BLOCK, RAGGED)


def test_types_alone_tell_which_axis_splits_the_outputs():
    check_dense("manual", DENSE["column"]._replace(axes={}), BLOCK, RAGGED)


def test_one_operand_alone_may_have_ragged_blocks():
    strip, square = BLOCK.forward.lhs, BLOCK.forward.rhs
    recipe = te.Recipe(te.Matmul(None, square), te.Matmul(strip, None), te.Matmul(None, strip), recast=True)
    check_dense("explicit", DENSE["row, sequence, fsdp"], recipe, RAGGED)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", [BLOCK, MXFP8, NVFP4], ids=["block", "mxfp8", "nvfp4"])
def test_the_kernels_themselves_share_ragged_blocks(recipe):
    with te.backend("interpret"):
        check_dense("manual", DENSE["column"], recipe, (2, 20, 136, 144))


@pytest.mark.parametrize("op", [te.column_parallel_dense, te.row_parallel_dense])
@pytest.mark.parametrize("recipe", [ROW, BLOCK, MXFP8, NVFP4], ids=["rowwise", "block", "mxfp8", "nvfp4"])
@pytest.mark.exhaustive(unless="block")
def test_the_wrappers_give_one_devices_answer(op, recipe):
    arguments, expected = dense_case(recipe, RAGGED)
    # The data axis comes after the FSDP one in the mesh, so the order of the tokens is not the mesh's.
    axes = {"tensor_axes": "t", "data_axes": "f", "fsdp_axes": "d", "sequence_parallel": True}
    with jax.set_mesh(cpu_mesh("auto")):
        y, gradients = jax.jit(with_gradients(functools.partial(op, recipe=recipe, **axes)))(*arguments)
    assert max(map(oracle.error, (y, *gradients), expected)) < TOLERANCE


@functools.cache
def mlp_case(recipe, sizes):
    b, s, h, i = sizes
    shapes = (b, s, h), (b, s, h), (h, 2, i), (i, h), (2, i), (h,), (h,)
    arguments = [oracle.normal(seed, *shape, dtype=np.float32, deviation=0.1) for seed, shape in enumerate(shapes)]
    return arguments, jax.jit(with_gradients(functools.partial(mlp, recipe=recipe)))(*arguments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["explicit", "auto", "manual", "manual unchecked"])
@pytest.mark.exhaustive(unless="manual-[^m]|auto-aligned")
def test_a_whole_layer_is_one_devices(way, kind):
    recipe, sizes = KINDS[kind]
    arguments, expected = mlp_case(recipe, (4, *sizes[1:]))
    actual = sharded_step(way, functools.partial(mlp, recipe=recipe), MLP["fsdp, sequence"], *arguments)
    # Another order of summation tips a few ties in the next cast. Other scales would be off by 3e-2.
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < 5e-3


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive(unless="explicit")
def test_aligned_blocks_exchange_no_amax(way):
    def maxima(kind):
        (recipe, (_, *sizes)), layout = KINDS[kind], MLP["fsdp, sequence"]
        with jax.set_mesh(cpu_mesh(way)):
            placed = jax.device_put(mlp_case(recipe, (4, *sizes))[0], [layout.result, *layout.operands])
            step = jax.jit(with_gradients(called(way, functools.partial(mlp, recipe=recipe), layout)))
            lines = step.lower(*placed).compile().as_text().splitlines()
        return [line for line in lines if " all-reduce(" in line and "u32[" in line]

    assert not maxima("aligned blocks")
    assert maxima("rowwise")


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("granularity", ["row", (1, 128), (128, 128), (1, 32)], ids=str)
def test_quantize_gives_one_devices_scales_and_bytes(way, granularity):
    x, quantizer = oracle.uneven(0, 512, 384), te.Quantizer(te.E4M3, granularity)
    expected = te.quantize(x, quantizer)
    with jax.set_mesh(cpu_mesh(way)):
        q = te.quantize(jax.device_put(x, P(("d", "f"), "t")), quantizer)
        actual = q.data, q.scale_inv, q.dequantize()
    assert all(map(oracle.same_bytes, actual, (expected.data, expected.scale_inv, expected.dequantize())))


def test_inside_shard_map_quantize_shares_a_rows_scale_and_refuses_to_cut_a_block():
    x = oracle.uneven(0, 8, 384)

    def scales(quantizer):
        local = lambda x: te.quantize(x, quantizer, contracting_axes="t").scale_inv  # noqa: E731
        with jax.set_mesh(cpu_mesh("auto")):
            return jax.jit(jax.shard_map(local, in_specs=P(None, "t"), out_specs=P()))(x)

    assert oracle.same_bytes(scales(ROW.forward.lhs), te.quantize(x, ROW.forward.lhs).scale_inv)
    with pytest.raises(ValueError, match="multiples of 128"):
        scales(BLOCK.forward.lhs)


@pytest.mark.filterwarnings("error:.*cast again")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["explicit", "manual"])
@pytest.mark.exhaustive(unless="aligned|manual-rowwise")
def test_weights_cast_ahead_change_nothing(way, kind):
    recipe, sizes = KINDS[kind]

    def op(x, w, bias, **options):
        cast = te.cast_weights({"kernel": w}, recipe=options["recipe"])
        return te.dense(x, te.with_cast_weights({"kernel": w}, cast)["kernel"], bias, **options)

    check = functools.partial(check_dense, way, DENSE["column, sequence, fsdp"], recipe, sizes, op)
    # Ragged blocks cannot be split, and a shard's own cast cannot know the rest of its rows.
    if (sizes == RAGGED and recipe != ROW) or (way, kind) == ("manual", "rowwise"):
        with pytest.warns(UserWarning, match="cast again"):
            check()
    else:
        check()


def test_a_quantized_operand_whose_blocks_a_wrapper_would_cut_is_cast_again():
    x, w = oracle.uneven(0, 8, 384), oracle.uneven(1, 384, 16)
    q = te.quantize(x, BLOCK.forward.lhs)
    with jax.set_mesh(cpu_mesh("auto")), pytest.warns(UserWarning, match="cut through its blocks"):
        y = te.row_parallel_dense(q, w, tensor_axes="t", recipe=BLOCK)
    assert y.dtype == x.dtype
    assert oracle.error(y, oracle.dense(BLOCK, x, w)[0]) < 2 * oracle.rounding(oracle.BF16)
