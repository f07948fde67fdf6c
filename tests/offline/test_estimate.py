"""The estimate of a program's time, against arithmetic from the data sheets."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_te.harness import inputs, workloads
from pallas_te.harness.catalogue import MATMULS
from pallas_te.harness.models import BF16, OURS
from pallas_te.kernels.target import CARDS, CARDS_BY_BANDWIDTH, Target
from pallas_te.offline import compile_for_gpu, gpu_mesh, inspection, sass
from pallas_te.offline.estimate import LAUNCH_SECONDS, estimate
from tests.support.helpers import shaped

pytestmark = pytest.mark.offline
H100, H200 = CARDS_BY_BANDWIDTH["hopper"]
near = functools.partial(pytest.approx, rel=0.005)


@pytest.mark.parametrize(("card", "bytes_per_second"), [(H100, 3.35e12), (H200, 4.8e12)])
def test_a_pass_over_memory_runs_at_nine_tenths_of_the_bandwidth(card, bytes_per_second):
    time = estimate(compile_for_gpu(jnp.sin, shaped(2**28)), [], card)
    assert time.total == time.other == near(2**30 / (0.9 * bytes_per_second) + LAUNCH_SECONDS)


@pytest.mark.parametrize("triton", [True, False], ids=["fused by XLA", "cuBLAS"])
def test_xlas_matmul_runs_at_seven_tenths_of_the_bf16_rate(triton):
    shapes = shaped(2, 4096, 8192), shaped(2, 4096, 6144)
    options = {"compiler_options": {"xla_gpu_enable_triton_gemm": triton}}
    compiled = compile_for_gpu(functools.partial(jnp.einsum, "bkm,bkn->bmn"), *shapes, **options)
    assert ("__cublas" in compiled.as_text()) != triton
    assert estimate(compiled, [], H100).matmuls == near(4 * 4096 * 8192 * 6144 / (0.7 * 989e12) + LAUNCH_SECONDS)


@pytest.mark.parametrize(("chip", "flops"), [("hopper", 1979e12), ("blackwell", 4500e12)])
def test_our_matmul_runs_at_the_fp8_rate_less_what_its_main_loop_loses(chip, flops):
    card, (tensor_scaled, *_) = CARDS[chip], MATMULS[chip]
    target = Target("pallas", card.sms, chip=chip)
    function, arguments, _ = workloads.matmul_programs(target, 8192, 6144, 4096, tensor_scaled[-1])[OURS]
    compiled, (kernel,) = inspection.compile_and_inspect(function, *inputs.abstract(arguments), chip=chip)
    seconds = 2 * 8192 * 6144 * 4096 / (0.7 * flops * kernel.busy(card))
    assert estimate(compiled, [kernel], card).matmuls == near(seconds + LAUNCH_SECONDS)


@pytest.mark.filterwarnings("ignore::pallas_te.offline.stand_in.StandInWarning")
def test_a_layer_has_three_products_for_each_weight_and_seven_over_half_the_scores():
    function, arguments, _ = workloads.layer(Target("pallas"), workloads.Sizes(), "layer", [BF16]).programs[BF16]
    time = estimate(compile_for_gpu(function, *inputs.abstract(arguments)), [], H100)
    weights = 4096 * (6144 + 4096 + 3 * 14336)
    assert time.matmuls == near(3 * 2 * 8192 * weights / (0.7 * 989e12))
    assert time.attention == near(7 * 8192**2 * 4096 / (0.5 * 989e12))


def test_a_collective_is_refused_rather_than_taken_for_a_copy():
    mesh = gpu_mesh(d=8)
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("d")))
    with pytest.raises(ValueError, match="depends on the network"):
        estimate(compile_for_gpu(jnp.sum, x, mesh=mesh), [], H100)


def test_stalls_are_summed_from_each_wait_for_mmas_to_the_next_mma():
    lines = [("FADD", 2), ("QGMMA", 9), ("UMOV", 7), ("WARPGROUP.DEPBAR.LE", 1), ("FADD", 4), ("QGMMA", 9)]
    lines += [("WARPGROUP.DEPBAR.LE", 1), ("BRA", 5)]
    loop = [sass.Instruction(opcode, stall, None) for opcode, stall in lines]
    assert sass.stalls_between_mmas(loop) == [1 + 4, 1 + 5 + 2]
