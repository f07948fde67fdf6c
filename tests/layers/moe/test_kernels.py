"""A mixture of experts on the kernels: in the interpreter, on a GPU, and compiled for a cluster."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding

import pallas_te as te
from pallas_te.harness import recipes
from pallas_te.layers import linen
from pallas_te.layers.nnx import MoEConfig
from pallas_te.offline import compiler, gpu_mesh, traffic, wire
from tests.support import experts
from tests.support.experts import assert_close
from tests.support.helpers import shaped

CONFIG = MoEConfig(3, 2)
RECIPES = recipes.RECIPES | {"nvfp4": te.NVFP4(stochastic=False)}
ON_EACH_CHIP = [
    pytest.param(chip, name, id=f"{chip}-{name}")
    for chip in ("hopper", "blackwell")
    for name in (*RECIPES, "none")
    if chip == "blackwell" or name not in ("mxfp8", "nvfp4")
]
# A tipped rounding to bf16 moves a value by 2^-8, which tips one in sixteen of the roundings to FP8 after it.
TIPPED = 0.01


def step_and_oracle(name, tokens, hidden, width):
    parameters, x, dy = experts.problem(CONFIG, (tokens,), hidden, width, dtype=jnp.bfloat16)
    layer = experts.layer_for(CONFIG, parameters, RECIPES.get(name), dtype=jnp.bfloat16)
    state = {key: value for key, value in jax.eval_shape(layer.init, jax.random.key(0), x).items() if key != "params"}
    state = jax.tree.map(lambda x: jnp.zeros(x.shape), state)

    def step(parameters, x, dy):
        y, pullback = jax.vjp(layer.apply, {"params": parameters, **state}, x)
        gradients, dx = pullback(dy)
        return y, dx, gradients["params"]

    # With an empty history, delayed scaling is current scaling.
    expected = experts.moe(
        RECIPES.get(name.replace("delayed", "current")), CONFIG, parameters, x, dy, dtype=jnp.bfloat16
    )
    return jax.jit(step)(parameters, x, dy), expected


@pytest.mark.exhaustive(unless="hopper-current")
@pytest.mark.parametrize(("chip", "name"), ON_EACH_CHIP)
def test_the_interpreted_kernels_match_the_oracle(chip, name):
    with te.backend("interpret", chip=chip):
        assert_close(*step_and_oracle(name, 384 if chip == "blackwell" else 150, 128, 256), TIPPED)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "wgrad", [None, te.CurrentScaling().drhs, te.RowwiseScaling().drhs], ids=["wide", "tensor", "row"]
)
def test_a_wgrad_with_other_scales_reads_the_last_short_block(wgrad):
    recipe = dataclasses.replace(RECIPES["block"], drhs=wgrad)
    parameters, x, dy = experts.problem(CONFIG, (40,), 192, 64)
    with te.backend("interpret"):
        results = experts.step(experts.layer_for(CONFIG, parameters, recipe), parameters, x, dy)
    assert_close(results[:3], experts.moe(recipe, CONFIG, parameters, x, dy), 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["current", "delayed", "rowwise", "block", "none"])
def test_the_gpu_matches_the_oracle(name):
    assert_close(*step_and_oracle(name, 4000, 512, 768), 0.05)  # Hopper's short accumulator tips far more.


@pytest.mark.offline
@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive
def test_a_block_scaled_ragged_dot_moves_at_most_1300_mib(chip):
    def step(x, w, sizes, dy):
        y, pullback = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, recipe=te.BlockScaling()), x, w)
        return y, pullback(dy)

    arguments = shaped(8192, 4096), shaped(8, 4096, 2048), shaped(8, dtype=jnp.int32), shaped(8192, 2048)
    compiled = compiler.compile_for_gpu(step, *arguments, chip=chip)
    assert traffic.mib_moved(compiled) <= 1300
    assert not re.search(r"\b(while|conditional|outfeed|send)\(", compiled.as_text())  # Each would involve the host.


def deepseek_on_64_h100s(recipe, expert):
    """One layer's forward and backward pass, with 4,096 tokens on each GPU. FSDP takes what `expert` leaves."""
    routing = {"scores": "sigmoid", "selection_bias": True, "num_groups": 8, "top_groups": 4, "gate_scale": 2.5}
    config = MoEConfig(256, 8, **routing, capacity_factor=2)
    layer = linen.MoE(2048, config, dtype=jnp.bfloat16, expert_axes="expert", fsdp_axes="fsdp", recipe=recipe)
    mesh = gpu_mesh(AxisType.Explicit, fsdp=64 // expert, expert=expert)
    x = jax.ShapeDtypeStruct((64, 4096, 7168), jnp.bfloat16, sharding=NamedSharding(mesh, jax.P(("fsdp", "expert"))))
    boxed = jax.eval_shape(layer.init, jax.random.key(0), shaped(1, 7168))
    variables = jax.tree.map(
        lambda spec, leaf: leaf.update(sharding=NamedSharding(mesh, spec)),
        nn.get_partition_spec(boxed),
        nn.unbox(boxed),
    )

    def step(variables, x, dy):
        y, pullback = jax.vjp(layer.apply, variables, x)
        return y, pullback(dy * y)

    return compiler.compile_for_gpu(step, variables, x, x, mesh=mesh)


@pytest.mark.offline
@pytest.mark.parametrize("name", ["block", "current"])
@pytest.mark.exhaustive
def test_tokens_and_weights_cross_the_wire_as_codes(name):
    found = wire.collectives(deepseek_on_64_h100s(RECIPES[name], expert=8))
    large = sorted((each.kind, each.operand.dtype) for each in found if each.bytes_sent > 32 * traffic.MIB)
    there, back = ("ragged-all-to-all", "u8"), ("ragged-all-to-all", "bf16")
    assert large == [("all-gather", "u8")] * 4 + [back] * 2 + [there] * 2 + [("reduce-scatter", "bf16")] * 2


@pytest.mark.offline
@pytest.mark.exhaustive
@pytest.mark.parametrize("expert", [8, 64])
def test_block_scaling_sends_under_four_fifths_of_bf16s_bytes(expert):
    fp8, bf16 = (wire.collectives(deepseek_on_64_h100s(recipe, expert)) for recipe in (RECIPES["block"], None))
    assert sum(each.bytes_sent for each in fp8) < 0.8 * sum(each.bytes_sent for each in bf16)


@pytest.mark.offline
@pytest.mark.exhaustive
def test_the_permutation_is_one_pass_with_the_cast_and_so_is_the_sum_and_the_activation_is_in_an_epilogue():
    layer, x = linen.MoE(512, MoEConfig(16, 4), dtype=jnp.bfloat16, recipe=te.BlockScaling()), shaped(4096, 1024)
    compiled = compiler.compile_for_gpu(layer.apply, jax.eval_shape(layer.init, jax.random.key(0), x), x)

    def dispatched(buffers):
        return [
            buffer.dtype for buffer in buffers if math.prod(buffer.shape) >= 4 * 4096 * 512 and 16 not in buffer.shape
        ]

    passes = [(each.kernel, dispatched(each.inputs), dispatched(each.outputs)) for each in traffic.launches(compiled)]
    assert [each for each in passes if any(each[1:])] == [
        ("te_gather_block_cast", [], ["f8e4m3fn"]),
        ("te_matmul_ragged_m_square_precise_128x256_swiglu_block_cast", ["f8e4m3fn"], ["f8e4m3fn"]),
        ("te_matmul_ragged_m_square_precise_128x256", ["f8e4m3fn"], ["bf16"]),
        (None, ["bf16"], []),
    ]
