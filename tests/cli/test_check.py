import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te
from pallas_te.cli import cases, inputs
from pallas_te.cli.main import main
from pallas_te.kernels import matmul, norm, tiles
from pallas_te.kernels.matmul_config import Problem, candidates
from pallas_te.kernels.rows import Rows
from pallas_te.kernels.target import H100_SMS, Target

GPU = Target("pallas")


@pytest.fixture(autouse=True)
def _interpret_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("pallas_te.cli.machine.hopper", lambda: None)


def sabotage(monkeypatch, damage):
    """Stands in for the tile kernel with its twin, whose transposed codes go through `damage`."""

    def sweep(target, *args, **kwargs):
        results = tiles.sweep_twin(*args, **kwargs)
        return results if target.backend == "xla" else results._replace(transposed=damage(results.transposed))

    monkeypatch.setattr(tiles, "sweep", sweep)


def flip(codes, mask):
    bits = codes.view(jnp.uint8)
    return bits.at[-1, -1].set(bits[-1, -1] ^ mask).view(codes.dtype)


def test_passes_in_the_interpreter_and_says_so(capsys):
    assert main(["check", "--only", "softmax", "--only", "amax"]) == 2
    assert "matches nothing" in capsys.readouterr().err
    assert main(["check", "--only", "rms_norm forward bfloat16", "--only", "split 2"]) == 0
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
    assert main(["check", "--only", case]) == 1
    out = capsys.readouterr().out
    assert message in out
    assert "FAILED: 1 of 1" in out


def test_fails_on_an_error_that_moves_even_within_the_tolerance(monkeypatch, capsys):
    calls = itertools.count()
    parity = jax.ShapeDtypeStruct((), jnp.uint8)
    sabotage(
        monkeypatch, lambda codes: flip(codes, jax.pure_callback(lambda _: np.uint8(next(calls) % 2), parity, codes))
    )
    assert main(["check", "--only", "rms_norm cast", "--repeats", "1"]) == 1
    assert "a race" in capsys.readouterr().out


def test_an_exception_fails_one_row_and_the_rest_still_run(monkeypatch, capsys):
    def damage(codes):
        if codes is not None:
            raise RuntimeError("no [/layout] found")

    sabotage(monkeypatch, damage)
    assert main(["check", "--only", "cast plain", "--only", "cast transposed"]) == 1
    out = capsys.readouterr().out
    assert "RuntimeError: no [/layout] found" in out
    assert "FAILED: 1 of 2" in out


def test_a_matmul_is_not_judged_by_its_twin(monkeypatch):
    def short_of_one_product(target, lhs, rhs, *rest):
        return matmul.matmul_twin(lhs[..., 1:], rhs[..., 1:], *rest[:-1])

    monkeypatch.setattr(matmul, "matmul", short_of_one_product)
    assert main(["check", "--only", "split 2"]) == 1


def test_the_gpu_cases_trace_and_reach_every_kind_of_kernel(monkeypatch):
    kernels = []

    def launch(kernel, target, **operands):
        kernels.append(kernel)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in kernel.outputs().items()}

    # Tracing each body would take a minute, and the kernels' own tests compile them.
    for module in (tiles, norm, matmul):
        monkeypatch.setattr(module, "launch", launch)
    jax.clear_caches()
    every = cases.all_cases(GPU)
    try:
        for case in every:
            jax.eval_shape(lambda *args, case=case: case.call(GPU, *args), *inputs.abstract(case.inputs))
    finally:
        jax.clear_caches()

    assert len({case.name for case in every}) == len(every)
    products = [kernel for kernel in kernels if isinstance(kernel, matmul.MatmulKernel)]
    assert {(kernel.config, kernel.accumulation) for kernel in products} >= set(
        itertools.product(candidates(Problem(1, 8192, 8192, 8192), H100_SMS), ("fast", "precise"))
    )
    streams = [kernel for kernel in kernels if kernel not in products]
    long_runs = [kernel for kernel in streams if kernel.steps >= 3 * kernel.ring.stages * kernel.grid.clusters]
    assert {kernel.name for kernel in long_runs} == {kernel.name for kernel in streams}
    assert {"norm_moment2_row_sums", "norm_parameters_column_sums"} <= {kernel.name for kernel in long_runs}
    for kind in (norm.ForwardKernel, norm.BackwardKernel):
        layouts = {(kernel.norm.centred, kernel.rows.per_step) for kernel in long_runs if isinstance(kernel, kind)}
        assert layouts == set(itertools.product((False, True), {Rows(1, 2**n).per_step for n in range(14)}))


@pytest.mark.gpu
def test_every_kernel_passes_on_hardware(capsys):
    status = main(["check", "--repeats", "2"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert "interpreter" not in out
