"""What a Llama-3-8B layer and its MLP block move through memory, counted from programs for an H100 and a B200."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest

import pallas_te as te
from pallas_te.cli import counted
from pallas_te.harness import inputs, models, workloads
from pallas_te.kernels.target import Target
from pallas_te.layers import linen
from pallas_te.offline import compiler, traffic
from tests.support.helpers import shaped, with_gradients

pytestmark = pytest.mark.offline

TOKENS, HIDDEN, INTERMEDIATE = 8192, 4096, 14336
X = shaped(TOKENS, HIDDEN)
BLOCK = linen.LayerNormMLP(INTERMEDIATE, "swiglu", "rms", use_bias=False, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)


@pytest.fixture(scope="module")
def variables():
    return jax.eval_shape(BLOCK.init, jax.random.key(0), X)


@pytest.fixture(scope="module")
def training(variables):
    return compiler.compile_for_gpu(with_gradients(BLOCK.apply), X, variables, X)


@pytest.mark.parametrize(
    ("chip", "implementation", "most"),
    [("hopper", models.OURS, 9400), ("blackwell", models.OURS, 8700), ("hopper", f"{models.OURS}, block", 7400)],
)
@pytest.mark.exhaustive
def test_a_layer_moves_at_most_its_target_with_2500_mib_of_temporaries(chip, implementation, most):
    layer = workloads.layer(Target("auto"), workloads.Sizes(), "", [implementation])
    counts = counted.count_program(layer.programs[implementation], chip)
    assert 4288 < counts["mib_moved"] <= most  # The lower bound is an MLP's.
    assert counts["temporary_mib"] <= 2500


@pytest.mark.exhaustive
def test_the_benchmarks_training_step_fits_the_memory_that_jax_takes_of_an_h100():
    step = workloads.training_step(Target("pallas"), workloads.Sizes(), [models.OURS, models.BF16, models.FLAX_FP8])
    for program in step.programs.values():
        assert counted.count_program(program, "hopper")["peak_mib"] < 0.75 * 79 * 1024


def test_forward_and_backward_move_at_most_6150_mib_in_30_launches(training):
    assert 6096 <= traffic.mib_moved(training) <= 6150  # The lower bound is the count by hand.
    assert len(traffic.launches(training)) <= 30


def test_a_sequential_of_the_same_parts_launches_the_same_kernels_on_the_same_bytes(training):
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    wi, wo = (linen.Dense(features, use_bias=False, **types) for features in (2 * INTERMEDIATE, HIDDEN))
    block = linen.Sequential([linen.RMSNorm(**types), wi, linen.Activation("swiglu"), wo])
    variables = jax.eval_shape(block.init, jax.random.key(0), X)
    programs = compiler.compile_for_gpu(with_gradients(block.apply), X, variables, X), training
    ours, fused = (sorted((launch.kernel or "", launch.bytes) for launch in traffic.launches(p)) for p in programs)
    assert ours == fused


def test_only_matmuls_and_the_norms_gradient_write_a_wide_tensor(training):
    def is_large(buffer):
        return math.prod(buffer.shape) >= TOKENS * HIDDEN

    launches = traffic.launches(training)
    wide = [launch.kernel for launch in launches if any(is_large(b) and "f8" not in b.dtype for b in launch.outputs)]
    assert sorted(name.split("_")[1] for name in wide) == ["matmul"] * 6 + ["rms"]
    assert all(launch.kernel for launch in launches if any(map(is_large, launch.inputs + launch.outputs)))


def test_inference_casts_each_operand_once_in_one_orientation(variables):
    launches = traffic.launches(compiler.compile_for_gpu(BLOCK.apply, variables, X))
    codes = [buffer.bytes for launch in launches for buffer in launch.outputs if "f8" in buffer.dtype]
    assert sorted(codes) == [TOKENS * HIDDEN, INTERMEDIATE * HIDDEN, TOKENS * INTERMEDIATE, 2 * INTERMEDIATE * HIDDEN]


def test_with_weights_already_cast_it_moves_at_most_5200_mib(variables):
    def step(dy, variables, cast, x):
        return with_gradients(lambda v, x: BLOCK.apply(te.with_cast_weights(v, cast), x))(dy, variables, x)

    compiled = compiler.compile_for_gpu(step, X, variables, jax.eval_shape(te.cast_weights, variables), X)
    assert traffic.mib_moved(compiled) == pytest.approx(5105, abs=10)  # The figure in docs/reference/performance.md.


@pytest.mark.exhaustive
def test_with_recast_8_blocks_hold_no_more_than_bf16_and_repeat_no_matmul():
    program = workloads.stack(Target("pallas"), workloads.Sizes(), models.RECAST)
    compiled = compiler.compile_for_gpu(program.function, *inputs.abstract(program.inputs))
    assert compiled.memory_analysis().temp_size_in_bytes <= 5104 * traffic.MIB
    assert sum("matmul" in (launch.kernel or "") for launch in traffic.launches(compiled)) == 8 * 6


def test_with_cublaslt_chosen_the_casts_stay_fused_and_nothing_else_moves(variables):
    with te.backend("pallas", matmul="cublaslt"):
        compiled = compiler.compile_for_gpu(with_gradients(BLOCK.apply), X, variables, X)
    large = [launch for launch in traffic.launches(compiled) if launch.bytes > 16 * traffic.MIB]
    assert [launch.kind for launch in large if not launch.kernel] == ["__cublas$lt$matmul$f8"] * 6
    assert traffic.mib_moved(compiled) <= 6800


@pytest.mark.parametrize(
    ("recipe", "by_hand", "most"),
    # Block scaling misses its target of 4,450 by the pass that looks for extreme scales before each GEMM.
    [(te.BlockScaling(), 4288, 4465), (te.DelayedScaling(), 4288, 4450), (te.RowwiseScaling(), 6768, 6950)],
    ids=["block", "delayed", "rowwise"],
)
@pytest.mark.exhaustive(unless="block")
def test_block_and_delayed_scaling_take_one_pass_a_cast_and_rowwise_two(recipe, by_hand, most):
    block = BLOCK.clone(recipe=recipe)
    compiled = compiler.compile_for_gpu(
        with_gradients(block.apply), X, jax.eval_shape(block.init, jax.random.key(0), X), X
    )
    assert by_hand <= traffic.mib_moved(compiled) <= most
    assert " conditional(" not in compiled.as_text()  # Outside a CUDA graph, the host waits for each one's predicate.
    assert all(launch.kernel for launch in traffic.launches(compiled) if launch.bytes > 16 * traffic.MIB)


@pytest.mark.exhaustive
def test_on_a_b200_nvfp4_moves_less_than_current_scaling():
    def compiled(recipe):
        block = BLOCK.clone(recipe=recipe)

        def step(dy, variables, x, key):
            return with_gradients(functools.partial(block.apply, rngs={"rounding": key}))(dy, variables, x)

        variables, key = jax.eval_shape(block.init, jax.random.key(0), X), jax.eval_shape(jax.random.key, 0)
        return compiler.compile_for_gpu(step, X, variables, X, key, chip="blackwell")

    four_bits = compiled(te.NVFP4())
    assert traffic.mib_moved(four_bits) == pytest.approx(5186, abs=10)  # The figure in docs/reference/performance.md.
    assert traffic.mib_moved(four_bits) < traffic.mib_moved(compiled(te.CurrentScaling()))
    assert all(launch.kernel for launch in traffic.launches(four_bits) if launch.bytes > 16 * traffic.MIB)


@pytest.mark.exhaustive
def test_int8_takes_four_products_in_int8_and_leaves_the_weights_gradients_wide():
    block = BLOCK.clone(recipe=te.Int8())
    compiled = compiler.compile_for_gpu(
        with_gradients(block.apply), X, jax.eval_shape(block.init, jax.random.key(0), X), X
    )
    assert traffic.mib_moved(compiled) == pytest.approx(8817, abs=10)  # The figure in docs/reference/performance.md.
    large = [launch for launch in traffic.launches(compiled) if launch.bytes > 16 * traffic.MIB]
    assert sum("matmul_int8" in (launch.kernel or "") for launch in large) == 4
    assert [[buffer.dtype for buffer in launch.inputs] for launch in large if not launch.kernel] == [["bf16"] * 2] * 2


def compiled_for_b200(recipe):
    block = BLOCK.clone(recipe=recipe)
    variables = jax.eval_shape(block.init, jax.random.key(0), X)
    return compiler.compile_for_gpu(with_gradients(block.apply), X, variables, X, chip="blackwell")


def test_with_current_scaling_the_mlp_casts_each_tensor_to_one_orientation_and_moves_at_most_5600_mib():
    compiled = compiled_for_b200(te.CurrentScaling())
    launches = traffic.launches(compiled)
    codes = [buffer.bytes for launch in launches for buffer in launch.outputs if "f8" in buffer.dtype]
    assert sum(codes) == 2 * TOKENS * HIDDEN + 3 * INTERMEDIATE * (HIDDEN + TOKENS)
    assert traffic.mib_moved(compiled) <= 5600
    assert all(launch.kernel for launch in launches if launch.bytes > 16 * traffic.MIB)


@pytest.mark.exhaustive
def test_with_mxfp8_no_scale_passes_through_xla_and_the_mlp_moves_at_most_4500_mib():
    compiled = compiled_for_b200(te.MXFP8())
    assert 4288 <= traffic.mib_moved(compiled) <= 4500  # The lower bound is the count by hand, without scales.
    xla = [buffer for launch in traffic.launches(compiled) if not launch.kernel for buffer in launch.outputs]
    assert all(math.prod(buffer.shape) <= TOKENS for buffer in xla)


@pytest.mark.exhaustive
def test_with_delayed_scaling_the_mlp_moves_at_most_3850_mib_on_a_b200():
    assert 3700 <= traffic.mib_moved(compiled_for_b200(te.DelayedScaling())) <= 3850
