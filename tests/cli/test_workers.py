"""A hang, a crash or a sticky error costs one case, and is named."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pallas_te.cli import check, machine, workers
from pallas_te.cli.main import main
from tests.cli import faults
from tests.support.processes import is_running, wait_for

ROOT = Path(__file__).parents[2]


def test_each_fault_costs_one_job_and_the_jobs_after_it_get_a_sound_process():
    names, started = ["first", "sticky", "after sticky", "segfault", "exit", "last"], []
    ended = list(workers.run_apart(faults.run, names, started.append, processes=1, timeout=120))
    assert started == [name for name, *_ in ended] == names
    assert [outcome.problem for _, outcome, _ in ended] == [
        None,
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        None,
        "crashed: its process got SIGSEGV",
        "crashed: its process exited with status 7",
        None,
    ]


@pytest.mark.exhaustive
def test_check_names_a_hang_a_crash_and_a_sticky_error_and_runs_the_rest_meanwhile(monkeypatch, capsys):
    monkeypatch.setattr(machine, "gpu", lambda: None)
    monkeypatch.setattr(check, "run_named", faults.run_named)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    chosen = [f"--only={name}" for name in (*faults.FAULTS, "cast both, explicit scale")]
    assert main(["check", "--jobs", "2", "--timeout", "45", *chosen]) == 1
    out = capsys.readouterr().out
    assert len(re.findall("^start ", out, re.MULTILINE)) == 4
    assert re.search(r"^FAIL  cast plain .*: hung: no result after 45 s", out, re.MULTILINE)
    assert re.search(r"^FAIL  cast transposed .*: crashed: its process got SIGSEGV", out, re.MULTILINE)
    assert re.search(r"^FAIL  delayed cast one way .*: CUDA_ERROR_ILLEGAL_ADDRESS", out, re.MULTILINE)
    assert re.search(r"^ok    cast both, explicit scale", out, re.MULTILINE)
    assert "FAILED: 3 of 4 cases" in out
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_does_not_outlive_a_killed_command(tmp_path):
    note = tmp_path / "pid"
    script = (
        "from pallas_te.cli import workers; from tests.cli import faults;"
        f"list(workers.run_apart(faults.run, [{f'note pid in {note}'!r}], print, 1, 600))"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as command:
        wait_for(lambda: note.exists() and note.read_text())
        assert is_running(note.read_text())
        command.kill()
    wait_for(lambda: not is_running(note.read_text()))
