"""`make gpu`: its report is there whatever happens, and it installs nothing that is present."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import first_gpu, has_packages
from scripts.first_gpu import Stage
from tests.support.processes import is_running, wait_for

ROOT = Path(__file__).parents[2]


def python(code):
    return sys.executable, "-c", code


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the given stages on a pretended GPU, and returns the exit status and the report."""
    monkeypatch.setattr(first_gpu, "_PROBE", "print('device NVIDIA H100, jax 0.11.2')")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*stages, minutes=5):
        monkeypatch.setattr(first_gpu, "stages", lambda *_: stages)
        status = first_gpu.main(["--minutes", str(minutes), "--report", str(tmp_path / "report.md")])
        return status, (tmp_path / "report.md").read_text()

    return run


def test_a_hung_stage_and_its_children_are_stopped_and_the_later_stages_still_run(run, tmp_path):
    child = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(999)"
    hangs = python(f"import subprocess; print('start cast'); subprocess.run({python(child)!r})")
    status, report = run(
        Stage("check", hangs, 0.01),
        Stage("bench", python("import os; print('layer: 9 ms'); os.abort()"), 0.9),
        Stage("train", python("print('loss 2.5')"), 1.0),
    )
    assert status == 1
    assert all(line in report for line in ("device NVIDIA H100, jax 0.11.2", "start cast", "layer: 9 ms", "loss 2.5"))
    assert "| check | stopped at its time limit |" in report
    assert "| bench | failed: crashed with SIGABRT |" in report
    assert "| train | passed |" in report
    wait_for(lambda: not is_running((tmp_path / "pid").read_text()))


def test_only_the_needed_stages_must_reach_their_ends_and_an_earlier_report_is_kept(run, tmp_path):
    (tmp_path / "report.md").write_text("yesterday's")
    status, _ = run(
        Stage("check", python("pass"), 1.0), Stage("more", python("import time; time.sleep(999)"), 0.005, False)
    )
    assert status == 0
    assert [path.read_text() for path in tmp_path.glob("report-*.md")] == ["yesterday's"]
    assert run(Stage("more", python("exit(1)"), 1.0, False))[0] == 1


@pytest.mark.parametrize(("last", "verdict"), [("2.0", "passed"), ("nan", "failed: the loss of FP8 did not fall")])
def test_training_passes_only_if_both_losses_fall(tmp_path, last, verdict):
    (curves := tmp_path / "losses.csv").write_text(f"step,FP8,bf16\n1,5.5,5.5\n2,{last},2.0\n")
    assert first_gpu.losses_fall(curves) == verdict


@pytest.mark.skipif("__import__('jax').default_backend() != 'cpu'", reason="needs a machine without a GPU")
def test_from_a_bare_checkout_it_installs_nothing_and_without_a_gpu_says_so(tmp_path):
    variables = f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}", f"ARGS=--report {tmp_path / 'report.md'}"
    done = subprocess.run(["make", "gpu", *variables], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert os.listdir(tmp_path) == ["report.md"]
    report = (tmp_path / "report.md").read_text()
    assert all(words in report for words in ("jax 0.", "JAX finds no Hopper or Blackwell GPU", "Nothing ran"))


@pytest.mark.skipif("__import__('jax').default_backend() != 'cpu'", reason="needs a machine without a GPU")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
@pytest.mark.exhaustive(unless="terminated")
def test_a_run_that_is_cut_short_leaves_what_it_had(tmp_path, number):
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "scripts.first_gpu", "--rehearse", "--report", report]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: report.exists() and "start matmul" in report.read_text())
        process.send_signal(number)
    assert "This is a rehearsal" in report.read_text()
    assert ("| check | interrupted |" in report.read_text()) == (number == signal.SIGTERM)


@pytest.mark.parametrize(
    ("requirement", "is_met"),
    [("jax>=0.11.2,<99", True), ("rich", True), ("jax<0.11.2", False), ("flax>=0.100.0", False), ("absent", False)],
)
def test_a_package_counts_as_present_only_in_a_supported_version(requirement, is_met):
    assert has_packages._is_met(requirement) == is_met
