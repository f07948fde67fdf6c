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
from pallas_te.cli.main import main
from pallas_te.kernels import matmul
from tests.cli.faulty_cast import damage_the_last_codes, replace_the_kernel


@pytest.fixture(autouse=True)
def _interpret_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("pallas_te.cli.machine.gpu", lambda: None)


def sabotage(monkeypatch, damage):
    """The last codes of every cast, which are the transposed ones if there are any, go through `damage`."""
    damage_the_last_codes(monkeypatch, lambda codes: {"data": damage(codes.data)})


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
        ("explicit scale", lambda codes: flip(codes, 1), "codes 1 differs"),
        ("rms_norm cast", lambda codes: codes.at[0, 0].set(jnp.nan), "codes 1 differs"),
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
        if codes.transposed:
            raise RuntimeError("no [/layout] found")
        return {}

    damage_the_last_codes(monkeypatch, damage)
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
    damage_the_last_codes(monkeypatch, lambda codes: {"scale_inv": codes.scale_inv * 1.0001})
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
    def faulty(twin, specs, noise, **options):
        if fault == "nearest":
            specs = tuple(spec._replace(rounding=fault) for spec in specs)
        return twin(specs, noise=noise[::-1], **options)

    replace_the_kernel(monkeypatch, faulty)
    assert main(["check", "--jobs=0", "--only", case]) == 1
    assert "differs from the reference" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_int8_and_stochastic_cases_pass_in_the_interpreter(capsys):
    status = main(["check", "--only", "int8", "--only", "stochastic", "--only", " wide "])
    assert status == 0, capsys.readouterr().out


@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive
def test_the_default_check_runs_to_its_end_in_the_interpreter(chip, capsys):
    assert main(["check", "--chip", chip, "--jobs", "1"]) == 0, capsys.readouterr().out


@pytest.mark.gpu
def test_every_kernel_passes_on_hardware(capsys):
    status = main(["check", "--repeats", "2"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert "interpreter" not in out
