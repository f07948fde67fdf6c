import dataclasses
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_te
from pallas_te.cli import cases, check, inputs, machine, models, transformer, workloads
from pallas_te.cli.main import main
from pallas_te.kernels import matmul, norm
from pallas_te.kernels.cast import mx, per_block, per_tensor
from pallas_te.kernels.matmul.config import Problem, candidates
from pallas_te.kernels.rows import Rows
from pallas_te.kernels.target import H100_SMS, Target
from pallas_te.numerics.formulas import ACTIVATIONS, Activation, ActivationGradient, Norm
from pallas_te.offline import stand_in
from pallas_te.ops.attention import cudnn
from tests.cli.gpus import pretend
from tests.support.cudnn_model import pretend_cudnn

GPU = Target("pallas")


@pytest.fixture(autouse=True)
def _interpret_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("pallas_te.cli.machine.gpu", lambda: None)


def sabotage(monkeypatch, damage):
    """Stands in for the tile kernel with its twin, whose transposed codes go through `damage`."""

    def sweep(target, *args, **kwargs):
        results = per_tensor.sweep_twin(*args, **kwargs)
        return results if target.backend == "xla" else results._replace(transposed=damage(results.transposed))

    monkeypatch.setattr(per_tensor, "sweep", sweep)


def flip(codes, mask):
    bits = codes.view(jnp.uint8)
    return bits.at[-1, -1].set(bits[-1, -1] ^ mask).view(codes.dtype)


def test_passes_in_the_interpreter_and_says_so(capsys):
    assert main(["check", "--only", "softmax", "--only", "amax"]) == 2
    assert "matches nothing" in capsys.readouterr().err
    assert main(["check", "--jobs=0", "--only", "rms_norm forward bfloat16", "--only", "matmul square*split 2"]) == 0
    out = capsys.readouterr().out
    assert "PASSED: 2 of 2 cases, in the interpreter, not on a GPU." in out
    assert f"jax {jax.__version__}" in out


def test_runs_as_a_module_with_no_platform_chosen():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-m", "pallas_te", "check", "--only", "no such kernel"]
    done = subprocess.run(command, env=environment, cwd=Path(pallas_te.__file__).parents[1], capture_output=True)
    assert done.returncode == 2
    assert b"matches nothing" in done.stderr
    assert b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("case", "damage", "message"),
    [
        ("explicit scale", lambda codes: flip(codes, 1), "transposed differs"),
        ("rms_norm cast", lambda codes: codes.at[0, 0].set(jnp.nan), "transposed differs"),
        ("rms_norm cast", lambda codes: codes[1:], "gave"),
    ],
    ids=["one code off", "NaN", "wrong shape"],
)
def test_fails_on_a_wrong_result(monkeypatch, capsys, case, damage, message):
    sabotage(monkeypatch, damage)
    assert main(["check", "--jobs=0", "--only", case]) == 1
    out = capsys.readouterr().out
    assert message in out
    assert "FAILED: 1 of 1" in out


def test_fails_on_an_error_that_moves_even_within_the_tolerance(monkeypatch, capsys):
    calls = itertools.count()
    parity = jax.ShapeDtypeStruct((), jnp.uint8)
    sabotage(
        monkeypatch, lambda codes: flip(codes, jax.pure_callback(lambda _: np.uint8(next(calls) % 2), parity, codes))
    )
    assert main(["check", "--jobs=0", "--only", "rms_norm cast", "--repeats", "1"]) == 1
    assert "a race" in capsys.readouterr().out


def test_an_exception_fails_one_row_and_the_rest_still_run(monkeypatch, capsys):
    def damage(codes):
        if codes is not None:
            raise RuntimeError("no [/layout] found")

    sabotage(monkeypatch, damage)
    assert main(["check", "--jobs=0", "--only", "cast plain", "--only", "cast transposed"]) == 1
    out = capsys.readouterr().out
    assert "RuntimeError: no [/layout] found" in out
    assert "FAILED: 1 of 2" in out


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("precise", lambda lhs, rhs, *scales: (lhs[..., 1:], rhs[..., 1:], *scales)),
        ("row", lambda lhs, rhs, first, second: (lhs, rhs, first, second[::-1])),
        ("int8 row", lambda lhs, rhs, *scales: (lhs & -2, rhs, *scales)),
        ("block", lambda lhs, rhs, first, second: (lhs, rhs, first[:, ::-1], second)),
    ],
    ids=["short of one product", "another batch's scales", "int8 short of one bit", "another slice's scales"],
)
def test_a_matmul_is_not_judged_by_its_twin(monkeypatch, capsys, mode, fault):
    def faulty(target, *args):
        return matmul.matmul_twin(*fault(*args[:4]), *args[4:7], *args[8:])

    monkeypatch.setattr(matmul, "matmul", faulty)
    assert main(["check", "--jobs=0", "--only", f"matmul {mode}*split 2"]) == 1
    assert "y differs from the reference" in capsys.readouterr().out


def test_the_block_kernel_fails_on_scales_that_are_slightly_off(monkeypatch, capsys):
    def cast(target, *args):
        results = per_block.cast_twin(*args)
        return results._replace(scales_inv=(results.scales_inv[0] * (1 if target.backend == "xla" else 1.0001),))

    monkeypatch.setattr(per_block, "cast", cast)
    assert main(["check", "--jobs=0", "--only", "block cast one way"]) == 1
    assert "scale_inv 0 differs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("int8 half-up cast", "nearest"),
        ("int8 half-up block cast", "nearest"),
        ("int8 stochastic cast", "other noise"),
        ("E4M3 stochastic cast", "nearest"),
        ("swiglu backward E5M2 stochastic cast", "other noise"),
        ("E5M2 stochastic block cast", "other noise"),
        ("swiglu backward int8 stochastic row cast", "other noise"),
    ],
)
@pytest.mark.exhaustive(unless="half-up cast")
def test_a_cast_fails_on_another_rounding_or_the_other_orientations_noise(monkeypatch, capsys, case, fault):
    def swapped(noise):
        return dict(zip(noise, reversed(noise.values()), strict=True))

    def sweep(target, value, request, noise, **scalars):
        if target.backend != "xla":
            request = dataclasses.replace(request, rounding=fault) if fault == "nearest" else request
            noise = swapped(noise)
        return per_tensor.sweep_twin(value, request, noise=noise, **scalars)

    def cast(target, value, casts, amaxes, sums, noise):
        if target.backend != "xla":
            casts = tuple(how._replace(rounding=fault) for how in casts) if fault == "nearest" else casts
            noise = swapped(noise)
        return per_block.cast_twin(value, casts, amaxes, sums, noise)

    monkeypatch.setattr(per_tensor, "sweep", sweep)
    monkeypatch.setattr(per_block, "cast", cast)
    assert main(["check", "--jobs=0", "--only", case]) == 1
    assert "differs from the reference" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_int8_and_stochastic_cases_pass_in_the_interpreter(capsys):
    status = main(["check", "--only", "int8", "--only", "stochastic", "--only", " wide "])
    assert status == 0, capsys.readouterr().out


def test_the_gpu_cases_trace_and_reach_every_kind_of_kernel(monkeypatch):
    launched = []

    def launch(kernel, target, **operands):
        launched.append(kernel)
        return {name: lax.full(x.shape, 0, x.dtype) for name, x in kernel.outputs().items()}

    def kernels_of(programs):
        launched.clear()
        # No trace from before may be reused, nor these afterwards.
        with jax.make_user_context()(object()), stand_in.for_cudnn():
            for function, specs in programs:
                jax.eval_shape(function, *inputs.abstract(specs))
        return list(launched)

    # Tracing each body would take a minute, and the kernels' own tests compile them.
    for module in (per_tensor, per_block, norm, matmul):
        monkeypatch.setattr(module, "launch", launch)
    every, sizes = cases.all_cases(GPU), workloads.Sizes(256, (workloads.Model("tiny", 256, 256, 256),))
    kernels = kernels_of((functools.partial(case.call, GPU), case.inputs) for case in every)
    training = kernels_of(
        step[:2] for name, step in workloads.block(GPU, sizes).programs.items() if models.OURS in name
    )

    assert {"swiglu_block_cast", "row_amax", "rms_norm_statistics"} <= {kernel.name for kernel in training}
    assert {kernel.name for kernel in training} <= {kernel.name for kernel in kernels}
    assert len({case.name for case in every}) == len(every)
    products = [kernel for kernel in kernels if isinstance(kernel, matmul.MatmulKernel)]
    modes = [*itertools.product(("tensor", "row"), ("fast", "precise")), ("block", "precise"), ("square", "precise")]
    assert {(kernel.config, (kernel.scaling, kernel.accumulation)) for kernel in products} >= set(
        itertools.product(candidates(Problem(1, 8192, 8192, 8192), H100_SMS), modes)
    )
    integer = {(kernel.scaling, kernel.accumulation) for kernel in products if kernel.dtypes[0] == np.int8}
    assert integer == set(modes)
    streams = [kernel for kernel in kernels if kernel not in products]
    long_runs = [kernel for kernel in streams if kernel.steps >= 3 * kernel.ring.stages * kernel.grid.clusters]
    assert {kernel.name for kernel in long_runs} == {kernel.name for kernel in streams}
    assert {"norm_moment2_row_sums", "norm_parameters_column_sums"} <= {kernel.name for kernel in long_runs}
    fused = {(kernel.formula.name, kernel.name) for kernel in long_runs if isinstance(kernel, per_block.BlockKernel)}
    formulas = [*map(Activation, ACTIVATIONS), *(ActivationGradient(Activation(name)) for name in ACTIVATIONS)]
    for formula in (*formulas, Norm(centred=False), Norm(centred=True)):
        passes = {
            name.removeprefix(prefix).removesuffix("_column_sums") for prefix, name in fused if prefix == formula.name
        }
        assert passes == {"_block_cast", "_row_amax", "_row_cast"}, formula
    for kind in (norm.ForwardKernel, norm.BackwardKernel):
        layouts = {(kernel.norm.centred, kernel.rows.per_step) for kernel in long_runs if isinstance(kernel, kind)}
        assert layouts == set(itertools.product((False, True), {Rows(1, 2**n).per_step for n in range(14)}))


@pytest.mark.parametrize(("gpu", "chip"), [("H100", "hopper"), ("B200", "blackwell")])
@pytest.mark.exhaustive(unless="H100")
def test_the_default_cases_reach_each_family_and_presets_matmuls_and_first_all_that_a_default_layer_runs(
    monkeypatch, gpu, chip
):
    launched, target = [], machine.card(chip)

    def launch(kernel, target, **operands):
        launched.append(kernel)
        return {name: lax.full(x.shape, 0, x.dtype) for name, x in kernel.outputs().items()}

    def kinds_in(function, specs):
        launched.clear()
        with jax.make_user_context()(object()), stand_in.for_cudnn():
            jax.eval_shape(function, *inputs.abstract(specs))
        return {
            (type(kernel), kernel.scaling, kernel.dtypes, getattr(kernel, "k_first", None) or kernel.accumulation)
            if isinstance(kernel, matmul.MatmulKernel)
            else (type(kernel), kernel.name.removesuffix("_column_sums"))
            for kernel in launched
        }

    for module in (per_tensor, per_block, mx, norm, matmul):
        monkeypatch.setattr(module, "launch", launch)
    pretend(monkeypatch, gpu)
    essential, every = cases.essential_cases(target), cases.all_cases(target)
    assert 45 <= len(essential) <= 65
    assert [case.name for case in every[: len(essential)]] == [case.name for case in essential]
    by_case = [kinds_in(functools.partial(case.call, target), case.inputs) for case in essential]
    checked = set().union(*by_case)
    sizes = workloads.Sizes(256, (transformer.Model("tiny", 256, 256, 512),))
    ours = [name for name in models.implementations(chip, True) if name.startswith(models.OURS)]
    with stand_in.for_cudnn():
        programs = workloads.layer(target, sizes, "", ours).programs
    layers = {name: kinds_in(program.function, program.inputs) for name, program in programs.items()}
    assert layers[models.OURS] <= set().union(*by_case[:15])
    for kinds in layers.values():
        assert {family for family, *_ in kinds} <= {family for family, *_ in checked}
        assert {kind for kind in kinds if issubclass(kind[0], matmul.MatmulKernel)} <= checked


@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive
def test_the_default_check_runs_to_its_end_in_the_interpreter(chip, capsys):
    assert main(["check", "--chip", chip, "--jobs", "1"]) == 0, capsys.readouterr().out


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


@pytest.mark.gpu
def test_every_kernel_passes_on_hardware(capsys):
    status = main(["check", "--repeats", "2"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert "interpreter" not in out
