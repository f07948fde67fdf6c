"""Which chip's kernels each command takes, and what `check` holds Blackwell's to."""

import functools

import jax.numpy as jnp
import pytest

from pallas_te.cli import bench, check, counted, machine, timed
from pallas_te.cli.main import main
from pallas_te.harness import models, timers, transformer, workloads
from pallas_te.harness.transformer import Model
from pallas_te.kernels import matmul
from pallas_te.numerics import microscaling
from pallas_te.offline import topology
from tests.cli.faulty_cast import damage_the_last_codes
from tests.support.gpus import pretend

SIZES = workloads.Sizes(256, (Model("tiny", 256, 256, 512),))


@pytest.fixture(autouse=True)
def _no_gpu_unless_pretended(monkeypatch):
    found = machine.gpu
    monkeypatch.setattr(machine, "gpu", lambda: None if machine.describe()["device"].startswith("NVIDIA") else found())


@pytest.mark.parametrize(
    ("gpu", "asked", "backend", "chip", "int8"),
    [
        (None, None, "interpret", "hopper", True),
        (None, "blackwell", "interpret", "blackwell", True),
        ("H100", None, "pallas", "hopper", True),
        ("H100", "blackwell", "interpret", "blackwell", True),
        ("B200", None, "pallas", "blackwell", True),
        ("B200", "hopper", "interpret", "hopper", True),
        ("B300", "blackwell", "pallas", "blackwell", False),
    ],
)
def test_check_runs_on_a_gpu_only_what_it_can(monkeypatch, capsys, gpu, asked, backend, chip, int8):
    ran = []
    if gpu:
        pretend(monkeypatch, gpu)
    monkeypatch.setattr(check, "run_case", lambda case, target, *_: ran.append((case.name, target)) or check.Outcome(0))
    assert main(["check", "--jobs=0", "--only", "matmul*split 2", *(["--chip", asked] if asked else [])]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert {(target.backend, target.chip) for _, target in ran} == {(backend, chip)}
    assert any(" mx " in name for name, _ in ran) == (chip == "blackwell")
    assert any("int8" in name for name, _ in ran) == int8 == ("do not multiply int8" not in out)
    assert ("in the interpreter, not on a GPU" in out) == (backend == "interpret")
    assert (f"cannot run {chip.title()}'s kernels" in out) == (bool(gpu) and backend == "interpret")
    assert ("14 bits" in out) == (chip == "hopper")


@pytest.mark.parametrize(
    ("gpu", "asked", "how", "recipes"),
    [
        ("H100", "blackwell", "counted", {"mxfp8", "int8"}),
        ("H100", "hopper", "timed", {"int8"}),
        ("B200", "hopper", "counted", {"int8"}),
        ("B300", "blackwell", "timed", {"mxfp8"}),
    ],
)
def test_bench_times_only_what_the_gpu_can_run_and_counts_the_other_chip(monkeypatch, capsys, gpu, asked, how, recipes):
    taken = {}

    def measure(how, chosen, *rest):
        taken[how] = {f"{workload.name}: {name}" for workload in chosen for name in workload.programs}
        assert how == "timed" or rest[-1] == asked
        return []

    pretend(monkeypatch, gpu)
    monkeypatch.setattr(bench, "SIZES", SIZES)
    monkeypatch.setattr(workloads, "_step", lambda *_: None)
    monkeypatch.setattr(transformer, "step_inputs", lambda *_: None)
    monkeypatch.setattr(topology, "is_available", lambda: True)
    monkeypatch.setattr(timers, "best_available", lambda: timers.BACK_TO_BACK)
    monkeypatch.setattr(timed, "measure", functools.partial(measure, "timed"))
    monkeypatch.setattr(counted, "measure", functools.partial(measure, "counted"))
    assert main(["bench", "--chip", asked]) == 0
    assert list(taken) == [how]
    for recipe, kernel in (("mxfp8", "matmul mx"), ("int8", "matmul int8")):
        assert any(name.endswith(f"{models.OURS}, {recipe}") for name in taken[how]) == (recipe in recipes)
        assert any(name.startswith(kernel) for name in taken[how]) == (recipe in recipes)
    if how == "counted":
        assert f"compiled for {'a B200' if asked == 'blackwell' else 'an H100'}" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["none", "plain order", "bytes reversed"])
def test_the_mx_reference_does_not_follow_the_library_into_another_layout(monkeypatch, capsys, fault):
    unpack = microscaling.unpack
    if fault == "plain order":
        monkeypatch.setattr(microscaling, "interleaved", lambda words, *_, **__: words)
    if fault == "bytes reversed":
        monkeypatch.setattr(microscaling, "unpack", lambda *args: unpack(*args)[..., ::-1])
    monkeypatch.setattr(matmul, "matmul", lambda _, *args: matmul.matmul_twin(*args[:7], *args[8:]))
    assert main(["check", "--jobs=0", "--chip", "blackwell", "--only", "matmul mx*1x256x140x256"]) == (fault != "none")
    assert ("y differs from the reference" in capsys.readouterr().out) == (fault != "none")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("rms_norm one-way mx cast", "one block's scale"),
        ("rms_norm one-way mx cast", "every scale and code"),
        ("mx cast along rows", "one block's scale"),
    ],
)
@pytest.mark.exhaustive(unless="cast-one")
def test_an_mx_cast_fails_on_wrong_scales(monkeypatch, capsys, case, fault):
    def damage(codes):
        if fault == "one block's scale":
            return {"scale_inv": codes.scale_inv.at[..., 0, 0].add(1)}
        halved = (codes.data.astype(jnp.float32) / 2).astype(codes.data.dtype)
        return {"data": halved, "scale_inv": codes.scale_inv + 0x01010101}  # The same values, with a bit less range.

    damage_the_last_codes(monkeypatch, damage)
    assert main(["check", "--jobs=0", "--chip", "blackwell", "--only", case]) == 1
    assert "differs from the reference" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_blackwells_own_cases_pass_in_the_interpreter(capsys):
    own = "matmul", "mx cast", "gradient one-way", "backward one-way"
    assert main(["check", "--chip", "blackwell", *(f"--only={name}" for name in own)]) == 0, capsys.readouterr().out
