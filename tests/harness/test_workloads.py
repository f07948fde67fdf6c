"""What `bench` compares does the same work."""

import jax
import numpy as np
import pytest

from pallas_te.harness import catalogue, inputs, models, transformer, workloads
from pallas_te.harness.models import BF16, OURS, XLA_FP8
from pallas_te.harness.transformer import Model
from pallas_te.harness.variants import MatmulVariant
from pallas_te.kernels.target import Target
from pallas_te.numerics.delayed import history
from pallas_te.offline import compiler, traffic
from tests.support import oracle

TINY = workloads.Sizes(16, (Model("tiny", 32, 64, 48, head_dim=8, vocabulary=50),), depth=2, layers=1)


def test_every_workload_traces_and_has_a_name_of_its_own():
    every = workloads.all_workloads(Target("xla"), TINY)
    assert len({workload.name for workload in every}) == len(every)
    assert all(next(iter(workload.programs.values())).operand_bytes() > 0 for workload in every)


def test_the_peers_layer_computes_what_ours_does():
    (model,) = TINY.models
    ours, peer = (transformer.Layer(name, model) for name in (OURS, BF16))
    variables, x, _ = inputs.draw(models.step_inputs(ours, 1, 16, model.hidden), np.random.default_rng(0))
    attention, mlp = (variables["params"]["TransformerLayer_0"][name] for name in ("self_attention", "mlp"))
    parts = np.split(attention["qkv"]["kernel"], [-2, -1], axis=2)
    params = {
        "RMSNorm_0": {"scale": attention["qkv"]["scale"]},
        "Dense_0": {"kernel": np.concatenate([part.reshape(model.hidden, -1) for part in parts], axis=1)},
        "Dense_1": {"kernel": attention["out"]["kernel"].reshape(-1, model.hidden)},
        "Block_0": {
            "RMSNorm_0": {"scale": mlp["scale"]},
            "Dense_0": {"kernel": mlp["wi_kernel"].reshape(model.hidden, -1)},
            "Dense_1": {"kernel": mlp["wo_kernel"]},
        },
    }
    # Four products in E4M3 are each about 4% off. Another mask, rotation or head order would be off by far more.
    assert oracle.error(jax.jit(ours.apply)(variables, x), jax.jit(peer.apply)({"params": params}, x)) < 0.16


def test_delayed_scaling_is_timed_with_a_history_that_spares_the_amax_passes():
    variables, _, _ = models.step_inputs(models.Block(f"{OURS}, delayed", 64), 16, 32)
    states = jax.tree.leaves(inputs.draw(variables["scaling"], np.random.default_rng(0)))
    assert [bool((jax.jit(history.read)(state)[:, 0] > 0).all()) for state in states] == [True, True]


def test_the_matmuls_that_are_compared_compute_the_same():
    programs = workloads.matmul_programs(Target("xla"), 16, 24, 32, MatmulVariant("fast"))
    ours, theirs = (
        np.asarray(function(*inputs.draw(specs, np.random.default_rng(0))), np.float32)
        for function, specs, _ in (programs[OURS], programs[XLA_FP8])
    )
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(ours)


@pytest.mark.offline
@pytest.mark.parametrize(("accumulation", "algorithm"), [("fast", "F32_FAST_ACCUM"), ("precise", "F32")])
def test_the_fp8_baseline_is_one_cublaslt_call(accumulation, algorithm):
    function, specs, _ = workloads.matmul_programs(Target("pallas"), 4096, 2048, 1024, MatmulVariant(accumulation))[
        XLA_FP8
    ]
    launches = traffic.launches(compiler.compile_for_gpu(function, *inputs.abstract(specs)))
    (call,) = [launch for launch in launches if launch.bytes > 64]  # The rest multiply the two scales.
    assert (call.kind, str(call.outputs[0])) == ("__cublas$lt$matmul$f8", "bf16[4096,2048]")
    assert f'"ALG_DOT_ANY_F8_ANY_F8_{algorithm}"' in call.attributes


@pytest.mark.parametrize("variant", catalogue.MATMULS["blackwell"].tensor, ids=str)
@pytest.mark.exhaustive(unless="fast")
def test_the_matmuls_that_are_compared_read_their_operands_the_same_way_round(variant):
    programs = workloads.matmul_programs(Target("xla"), 16, 24, 32, variant)
    ours, theirs, wide = (
        np.asarray(jax.jit(function)(*inputs.draw(specs, np.random.default_rng(0))), np.float32)
        for function, specs, _ in programs.values()
    )
    assert ours.shape == wide.shape == (16, 24)
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(ours)
