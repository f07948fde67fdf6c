"""The cases that are made from the catalogue reach every kernel that training runs."""

import functools
import itertools

import jax
import numpy as np
import pytest

from pallas_te.cli import check, machine, report
from pallas_te.harness import cases, catalogue, models, transformer, workloads
from pallas_te.harness.transformer import Model
from pallas_te.harness.variants import CastVariant, both_ways
from pallas_te.kernels import matmul, norm
from pallas_te.kernels.cast import per_block, per_tensor
from pallas_te.kernels.matmul.config import Problem, candidates
from pallas_te.kernels.rows import Rows
from pallas_te.kernels.target import H100_SMS, Target
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Norm
from pallas_te.numerics.scheme import BLOCK, MX, NV_BLOCK, NV_SQUARE, ROW, SCHEMES, SQUARE, TENSOR
from pallas_te.offline import stand_in
from pallas_te.ops.attention import cudnn
from tests.support.cudnn_model import pretend_cudnn
from tests.support.gpus import pretend
from tests.support.kernels.launches import kernels_of

GPU, B200 = Target("pallas"), machine.card("blackwell")
SIZES = workloads.Sizes(256, (Model("tiny", 256, 256, 512),))


@pytest.mark.exhaustive
def test_the_gpu_cases_trace_and_reach_every_kind_of_kernel(monkeypatch):
    # Tracing each body would take a minute, and the kernels' own tests compile them.
    every, sizes = cases.all_cases(GPU), workloads.Sizes(256, (Model("tiny", 256, 256, 256),))
    kernels = kernels_of(monkeypatch, ((functools.partial(case.call, GPU), case.inputs) for case in every))
    steps = workloads.block(GPU, sizes, models.implementations("hopper", True)).programs
    training = kernels_of(monkeypatch, (step for name, step in steps.items() if models.OURS in name))

    assert {"swiglu_block_cast", "row_amax", "rms_norm_statistics"} <= {kernel.name for kernel in training}
    assert {kernel.name for kernel in training} <= {kernel.name for kernel in kernels}
    assert len({case.name for case in every}) == len(every)
    products = [kernel for kernel in kernels if isinstance(kernel, matmul.MatmulKernel)]
    modes = [*itertools.product((TENSOR, ROW), ("fast", "precise")), (BLOCK, "precise"), (SQUARE, "precise")]
    assert {(kernel.config, (kernel.scheme, kernel.accumulation)) for kernel in products} >= set(
        itertools.product(candidates(Problem(1, 8192, 8192, 8192), H100_SMS), modes)
    )
    integer = {(kernel.scheme, kernel.accumulation) for kernel in products if kernel.dtypes[0] == np.int8}
    assert integer == set(modes)
    streams = [kernel for kernel in kernels if kernel not in products]
    long_runs = [kernel for kernel in streams if kernel.tile_count >= 3 * kernel.ring.stages * kernel.grid.clusters]
    assert {kernel.name for kernel in long_runs} == {kernel.name for kernel in streams}
    assert {"norm_moment2_row_sums", "norm_parameters_column_sums"} <= {kernel.name for kernel in long_runs}
    dense = [kernel for kernel in long_runs if not kernel.name.startswith("grouped_")]
    fused = {(kernel.formula.name, kernel.name) for kernel in dense if isinstance(kernel, per_block.BlockKernel)}
    formulas = [*map(Activation, ACTIVATIONS), *(ActivationGradient(Activation(name)) for name in ACTIVATIONS)]
    for formula in (*formulas, Norm(centred=False), Norm(centred=True)):
        passes = {
            name.removeprefix(prefix).removesuffix("_column_sums") for prefix, name in fused if prefix == formula.name
        }
        assert passes == {"_block_cast", "_row_amax", "_row_cast"}, formula
    for kind in (norm.ForwardKernel, norm.BackwardKernel):
        layouts = {(kernel.norm.centred, kernel.rows.per_tile) for kernel in long_runs if isinstance(kernel, kind)}
        assert layouts == set(itertools.product((False, True), {Rows(1, 2**n).per_tile for n in range(14)}))


@pytest.mark.parametrize(("gpu", "chip"), [("H100", "hopper"), ("B200", "blackwell")])
@pytest.mark.exhaustive(unless="H100")
def test_the_default_cases_reach_each_family_and_presets_matmuls_and_first_all_that_a_default_layer_runs(
    monkeypatch, gpu, chip
):
    target = machine.card(chip)

    def kinds_in(function, specs):
        return {
            (type(kernel), kernel.scheme, kernel.dtypes, kernel.mn_major, getattr(kernel, "accumulation", None))
            if isinstance(kernel, matmul.MatmulKernel)
            else (type(kernel), kernel.name.removesuffix("_column_sums"))
            for kernel in kernels_of(monkeypatch, [(function, specs)])
        }

    pretend(monkeypatch, gpu)
    essential, every = cases.essential_cases(target), cases.all_cases(target)
    assert 45 <= len(essential) <= 105
    assert [case.name for case in every[: len(essential)]] == [case.name for case in essential]
    by_case = [kinds_in(functools.partial(case.call, target), case.inputs) for case in essential]
    checked = set().union(*by_case)
    sizes = workloads.Sizes(256, (transformer.Model("tiny", 256, 256, 512),))
    ours = [name for name in models.implementations(chip, True) if name.startswith(models.OURS)]
    with stand_in.for_cudnn():
        programs = workloads.layer(target, sizes, "", ours).programs
    layers = {name: kinds_in(program.function, program.inputs) for name, program in programs.items()}
    assert layers[models.OURS] <= set().union(*by_case[:22])
    for kinds in layers.values():
        assert {family for family, *_ in kinds} <= {family for family, *_ in checked}
        assert {kind for kind in kinds if issubclass(kind[0], matmul.MatmulKernel)} <= checked


@pytest.mark.parametrize(("gpu", "chip"), [("H100", "hopper"), ("B200", "blackwell")])
@pytest.mark.exhaustive
def test_the_cases_reach_every_epilogue_and_fused_gradient_of_a_llama_layer(monkeypatch, gpu, chip):
    def names(programs):
        kernels = kernels_of(monkeypatch, programs)
        return {each.name for each in kernels if getattr(each, "fused", None) or "_backward" in each.name}

    pretend(monkeypatch, gpu)
    target = machine.card(chip)
    ours = [name for name in models.implementations(chip, False) if name.startswith(models.OURS)]
    with stand_in.for_cudnn():
        programs = workloads.layer(target, workloads.Sizes(), "", ours).programs
    trained = names(programs.values())
    assert {"rms_norm_backward_add", "rotary_backward_amax"} <= trained
    assert sum("128x256_" in name for name in trained) >= 10
    assert trained <= names((functools.partial(case.call, target), case.inputs) for case in cases.all_cases(target))


@pytest.mark.parametrize("fault", [None, "no window", "no padding"])
def test_the_attention_cases_pass_on_a_model_of_cudnn_and_fail_if_it_ignores_a_mask(monkeypatch, fault):
    attend = jax.nn.dot_product_attention
    ignored = {"no window": "local_window_size", "no padding": "key_value_seq_lengths"}.get(fault)
    monkeypatch.setattr(cudnn, "QUERIES_PER_BLOCK", 64)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, **k: attend(*a, **k | ({ignored: None} if fault else {}))
    )
    chosen = [case for case in cases.attention.cases() if not fault or "window" in case.name]
    with pretend_cudnn(), jax.make_user_context()(object()):
        problems = [check.run_case(case, GPU, np.random.default_rng(0), 1).problem for case in chosen]
    assert [bool(problem) for problem in problems] == ([True] if fault else [False] * 5), problems


@pytest.mark.exhaustive
def test_the_cases_and_the_workloads_reach_what_training_runs_on_a_b200(monkeypatch):
    def kind(kernel):
        if isinstance(kernel, matmul.MatmulKernel):
            return kernel.scheme, kernel.mn_major, kernel.dtypes[0] == np.int8
        if isinstance(kernel, per_tensor.TileKernel):
            return kernel.name, any(spec.transposed for spec in kernel.specs)
        return kernel.name, None

    pretend(monkeypatch, "B200")
    every, block = cases.all_cases(B200), workloads.block(B200, SIZES, models.implementations("blackwell", True))
    jobs = [*workloads.matmuls(B200, SIZES), *workloads.memory_bound(B200, SIZES)]
    assert len({case.name for case in every}) == len(every)
    assert len({job.name for job in jobs}) == len(jobs)
    checked = kernels_of(monkeypatch, ((functools.partial(case.call, B200), case.inputs) for case in every))
    benched = set(map(kind, kernels_of(monkeypatch, (job.programs[models.OURS] for job in jobs))))
    steps = [step for name, step in block.programs.items() if models.OURS in name]
    training = set(map(kind, kernels_of(monkeypatch, steps)))
    assert {("swiglu_backward_mx_cast", None), (TENSOR, (True, True), False), ("cast", False)} <= training
    assert training <= set(map(kind, checked))
    wide = {(name, False) for name in ("rms_norm", "swiglu", "swiglu_backward")}  # For int8's wide product.
    assert {found for found in training - benched - wide if "amax" not in found[0] or "cast" in found[0]} == set()

    turned = [(TENSOR, flags) for flags in itertools.product((False, True), repeat=2)]
    modes = {
        (*mode, int8)
        for mode in (*turned, *((each, (False, False)) for each in SCHEMES.values()))
        for int8 in (False, True)
    }
    modes -= {(scheme, (False, False), True) for scheme in (MX, NV_BLOCK, NV_SQUARE)} | {
        (NV_SQUARE, (False, False), False)
    }
    products = [kernel for kernel in checked if isinstance(kernel, matmul.MatmulKernel) and kernel.problem.m > 8000]
    configs = candidates(Problem(1, 8192, 8192, 8192), B200.sms, "blackwell")
    assert {(kernel.config, kind(kernel)) for kernel in products} == set(itertools.product(configs, modes))


def test_a_new_line_of_the_catalogue_is_checked_benchmarked_and_reported(monkeypatch):
    line = CastVariant("a new cast", Activation("gelu"), both_ways(SQUARE))
    monkeypatch.setattr(catalogue, "CASTS", (*catalogue.CASTS, line))
    for found in (cases.all_cases(GPU), workloads.memory_bound(GPU, SIZES), report.subjects()):
        assert any(each.name.startswith("a new cast ") for each in found)
