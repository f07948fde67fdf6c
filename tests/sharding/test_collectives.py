"""The collectives of each layout, read from programs compiled for 8 H100s and for 512."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import pallas_te as te
from pallas_te.offline import compiler, traffic, wire
from tests.support.collectives import (
    BATCH,
    GATHER,
    HIDDEN,
    INTERMEDIATE,
    MLP_COLLECTIVES,
    SCATTER,
    SEQUENCE,
    STREAM,
    SUM,
    WIDE_X,
    W,
    X,
    compile_step,
    matrices_sent,
    mlp_shapes,
)
from tests.support.helpers import with_gradients
from tests.support.layouts import DENSE, MLP, SIZES, Layout, cpu_mesh, mlp

pytestmark = pytest.mark.offline


def bf16_step(layout, shapes, sizes=SIZES):
    """The same layer in plain bf16 JAX, with the collectives that one would write by hand."""
    fsdp, sequence, summed = (layout.axes.get(f"{name}_axes") or () for name in ("fsdp", "sequence", "contracting"))

    def gather(x, axes, dim):
        return jax.lax.all_gather(x, axes, axis=dim, tiled=True) if axes else x

    def reduce(y):
        if summed and sequence:
            return jax.lax.psum_scatter(y, summed, scatter_dimension=1, tiled=True)
        return jax.lax.psum(y, summed)

    def dense(x, w, bias, **_):
        return reduce((x if summed else gather(x, sequence, 1)) @ gather(w, fsdp, 0)) + bias

    def block(x, wi, wo, wi_bias, wo_bias, scale, **_):
        x = (x * jax.lax.rsqrt(jnp.square(x.astype("f4")).mean(-1, keepdims=True))).astype(x.dtype) * scale
        z = jnp.einsum("bsh,hai->bsai", gather(x, sequence, 1), gather(wi, fsdp, 0)) + wi_bias
        return reduce((jax.nn.silu(z[:, :, 0]) * z[:, :, 1]) @ gather(wo, fsdp, 1)) + wo_bias

    return compile_step("manual", dense if len(shapes) == 4 else block, layout, shapes, sizes)


def bytes_sent(compiled):
    return sum(c.bytes_sent for c in wire.collectives(compiled) if not c.is_amax)


def matmul_sizes(compiled):
    launches = [launch for launch in traffic.launches(compiled) if launch.kind.startswith("mosaic_gpu")]
    operands = [[buffer.shape for buffer in launch.inputs if "f8" in buffer.dtype] for launch in launches]
    return sorted(lhs[1] * lhs[2] * rhs[1] for lhs, rhs in (pair for pair in operands if len(pair) == 2))


DENSE_COLLECTIVES = {
    "column": {SUM: 2 * X},
    "row": {SUM: 2 * WIDE_X},
    "column, sequence, fsdp": {GATHER: 2 * X / 8 + 2 * W / 4, SCATTER: 2 * (X / 4 + W / 2), SUM: 2 * W / 4},
    "row, sequence, fsdp": {GATHER: WIDE_X / 8 + 2 * W / 4, SCATTER: 2 * (WIDE_X / 4 + W / 2), SUM: 2 * W / 4},
}
each_way = pytest.mark.parametrize("way", ["explicit", "auto", "manual"])


def expected(table, way, name, gradient_shard):
    """An Auto mesh shows only after the cast, so a scattered output's gradient is gathered in both orientations."""
    twice = way == "auto" and "sequence" in name
    return table[name] | ({GATHER: table[name][GATHER] + gradient_shard} if twice else {})


@functools.cache
def compiled_mlp(way, name):
    return compile_step(way, mlp, MLP[name], mlp_shapes())


@functools.cache
def bf16_mlp_bytes(name):
    return bytes_sent(bf16_step(MLP[name], mlp_shapes()))


@pytest.mark.parametrize(("way", "name"), [*itertools.product(["explicit", "auto"], MLP), ("manual", "fsdp, sequence")])
@pytest.mark.exhaustive(unless="(explicit|auto)-fsdp, sequence")
def test_the_mlp_gathers_in_fp8_and_sends_no_more_than_bf16(way, name):
    compiled = compiled_mlp(way, name)
    assert matrices_sent(compiled) == expected(MLP_COLLECTIVES, way, name, X / 8)
    assert bytes_sent(compiled) <= bf16_mlp_bytes(name)
    # Each device does an eighth of each of the six products.
    share = BATCH * SEQUENCE * HIDDEN * INTERMEDIATE // 8
    assert matmul_sizes(compiled) == [share] * 3 + [2 * share] * 3


@pytest.mark.parametrize(
    ("way", "name"), [*zip(["manual", "explicit"] * 2, DENSE_COLLECTIVES, strict=True), ("auto", "row, sequence, fsdp")]
)
@pytest.mark.exhaustive(unless="explicit-row, ")
def test_dense_gathers_in_fp8_and_sends_no_more_than_bf16(way, name):
    shapes = (BATCH, SEQUENCE, INTERMEDIATE), STREAM, (HIDDEN, INTERMEDIATE), (INTERMEDIATE,)
    compiled = compile_step(way, te.dense, DENSE[name], shapes)
    assert matrices_sent(compiled) == expected(DENSE_COLLECTIVES, way, name, WIDE_X / 8)
    assert bytes_sent(compiled) <= bytes_sent(bf16_step(DENSE[name], shapes))
    devices = 2 if name in ("column", "row") else 8
    assert matmul_sizes(compiled) == [BATCH * SEQUENCE * HIDDEN * INTERMEDIATE // devices] * 3


@each_way
@pytest.mark.exhaustive(unless="manual")
def test_fsdp_weights_travel_at_one_byte_an_element(way):
    layout = Layout((P(("d", "f", "t")), P(("d", "f", "t"))), P(("d", "f", "t")), {"fsdp_axes": ("d", "f", "t")})
    compiled = compile_step(way, te.dense, layout, [(8192, 16384), (8192, 4096), (4096, 16384)], weights=jnp.float32)
    gathers = [c for c in wire.collectives(compiled) if c.kind == "all-gather"]
    assert [c.operand.bytes * c.devices for c in gathers] == [4096 * 16384] * 2  # One for each pass.
    assert matrices_sent(compiled)[SCATTER] == 2 * 4096 * 16384 / 1024  # bf16, though the weights are float32.


def test_xla_transposes_nothing_larger_than_a_shard_around_the_collectives():
    launches = traffic.launches(compiled_mlp("explicit", "fsdp, sequence"))
    transposed = [launch.outputs[0].bytes for launch in launches if "transpose" in launch.name and not launch.kernel]
    assert max(transposed, default=0) <= 2 * HIDDEN * INTERMEDIATE / 8
    assert any(launch.kernel == "te_transpose" for launch in launches)


def test_amaxes_that_are_ready_together_share_a_pmax():
    layout = MLP["fsdp, sequence"]
    with jax.set_mesh(cpu_mesh("explicit")):
        specs = zip(mlp_shapes(), (layout.result, *layout.operands), strict=True)
        step = jax.make_jaxpr(with_gradients(mlp))(
            *(jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=p) for s, p in specs)
        )
    # The input with both kernels; then the activation, the output's gradient and the activation's.
    assert re.findall(r"u32\[(\d+)\]\S* = pmax", str(step)) == ["3", "1", "1", "1"]
    # Under an Auto mesh each kernel has its own, and XLA combines them.
    lines = traffic.computations(compiled_mlp("auto", "fsdp, sequence")).values()
    assert (
        0
        < sum(
            "all-reduce" in i.opcode and "done" not in i.opcode and i.inputs[0].dtype == "u32"
            for i in itertools.chain(*lines)
        )
        <= 4
    )


def test_under_fsdp_only_the_shard_is_saved():
    layout, shapes = MLP["fsdp"], mlp_shapes((8, 4, HIDDEN))[1:]
    mesh = compiler.gpu_mesh(AxisType.Explicit, **SIZES)
    arguments = [
        jax.ShapeDtypeStruct(*pair, sharding=jax.NamedSharding(mesh, spec))
        for *pair, spec in zip(shapes, [jnp.bfloat16] * 6, layout.operands, strict=True)
    ]
    compiled = compiler.compile_for_gpu(lambda *operands: jax.vjp(mlp, *operands), *arguments, mesh=mesh)
    assert compiled.memory_analysis().output_size_in_bytes < 1.1 * 3 * HIDDEN * INTERMEDIATE / 8


@pytest.mark.exhaustive
def test_a_llama_3_70b_block_compiles_for_512_gpus():
    sizes, shapes, layout = {"d": 1, "f": 64, "t": 8}, mlp_shapes((64, 8192, 8192), 28672), MLP["fsdp, sequence"]
    compiled = compile_step("explicit", mlp, layout, shapes, sizes)
    assert matmul_sizes(compiled) == [8192 * 8192 * 3584] * 3 + [8192 * 8192 * 7168] * 3
    sent = [round(bytes_sent(c) / traffic.MIB) for c in (compiled, bf16_step(layout, shapes, sizes))]
    assert sent == [723, 779]  # The figures in docs/guide/sharding.md.


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_block_scaling_gathers_in_fp8_and_multiplies_only_shards(way):
    op, name = functools.partial(mlp, recipe=te.BlockScaling()), "fsdp, sequence"
    compiled = compile_step(way, op, MLP[name], mlp_shapes())
    sent = matrices_sent(compiled)
    scales = sent.pop(("all-gather", 4))
    assert sent == expected(MLP_COLLECTIVES, "auto", name, X / 8)  # The two casts of dy differ, so both are gathered.
    assert scales <= sent[GATHER] * 4 / 128 + 32
    assert not any(collective.is_amax for collective in wire.collectives(compiled))
    assert matmul_sizes(compiled) == matmul_sizes(compiled_mlp(way, name))
