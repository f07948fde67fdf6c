import json
import re

import jax
import numpy as np
import pytest

from pallas_te.cli import bench, machine
from pallas_te.cli.main import main
from pallas_te.harness import timers, workloads
from pallas_te.harness.models import BF16, FLAX_FP8, OURS, XLA_FP8
from pallas_te.harness.transformer import Model
from pallas_te.kernels.target import Target
from pallas_te.offline import topology

TINY = workloads.Sizes(16, (Model("tiny", 32, 64, 48, head_dim=8, vocabulary=50),), depth=2, layers=1)


@pytest.fixture
def run_bench(tmp_path, capsys, monkeypatch, quick_compiles):
    def run(sizes, *options):
        monkeypatch.setattr(bench, "SIZES", sizes)
        status = main(["bench", "--json", str(tmp_path / "bench.json"), *options])
        report = json.loads((tmp_path / "bench.json").read_text())
        rows = {(row["workload"], row["implementation"]): row for row in report["rows"]}
        return status, capsys.readouterr().out, report, rows

    return run


def pretend_gpu(monkeypatch, seconds):
    monkeypatch.setattr(machine, "gpu", lambda: Target("xla"))
    monkeypatch.setattr(timers, "best_available", lambda: timers.Timer("a fake clock", seconds))
    monkeypatch.setattr(timers, "BACK_TO_BACK", timers.Timer("a fake clock", seconds))


def test_each_kind_of_workload_runs_and_its_rates_and_ratios_follow_the_timer(monkeypatch, run_bench):
    given = []

    def seconds(function, arguments):
        for x in jax.tree.leaves(function(*arguments)):
            assert np.isfinite(values := np.asarray(x, np.float32)).all() and values.any()
        given.append((len(given) + 1) * 1e-9)
        return given[-1]

    pretend_gpu(monkeypatch, seconds)
    kinds = "precise tiny up", "int8 row tiny up", "transpose 64", "array block cast", "mlp"
    status, out, report, rows = run_bench(TINY, *(f"--only={kind}" for kind in kinds))
    assert status == 0, out
    assert [row["seconds"] for row in rows.values()] == given
    assert report["timed"] and report["machine"]["jax"] == jax.__version__
    assert f"timed on {jax.devices()[0].device_kind}" in out and "a fake clock" in out

    for (workload, name), work in {
        ("matmul precise tiny up 16x128x32", XLA_FP8): 2 * 16 * 128 * 32,
        ("matmul square precise tiny up 16x128x32", BF16): 2 * 16 * 128 * 32,
        ("matmul int8 row tiny up 16x128x32", workloads.XLA_INT8): 2 * 16 * 128 * 32,
        ("mlp block 16x32x64", FLAX_FP8): 3 * 2 * 16 * (32 * 128 + 64 * 32),
        ("array block cast 64x32", workloads.TWIN): (2 + 1 + 1) * 64 * 32 + 4 * (64 + 32),
        ("transpose 64x32", workloads.TWIN): 2 * 64 * 32,
    }.items():
        peer = rows[workload, name]
        assert peer["rate"] == pytest.approx(work / peer["seconds"] / 1e12)
        assert peer["ratio"] == pytest.approx(peer["seconds"] / rows[workload, OURS]["seconds"])
        assert f"({peer['ratio']:.2f}x)" in out
    ours, copy = rows["transpose 64x32", OURS], rows["transpose 64x32", workloads.COPY]
    assert copy["ratio"] == pytest.approx(copy["seconds"] / ours["seconds"] / 2)  # bf16 is twice the bytes.
    assert ("matmul square precise tiny up 16x128x32", XLA_FP8) not in rows
    for recipe in ("delayed", "rowwise", "block", "int8"):
        block, bf16 = (rows["mlp block 16x32x64", name] for name in (f"{OURS}, {recipe}", BF16))
        assert re.search(rf"{OURS}, {recipe} .* {bf16['seconds'] / block['seconds']:.2f}x *\n", out)


@pytest.mark.exhaustive
def test_the_layer_and_the_step_come_first_in_tokens_a_second_and_the_step_trains(monkeypatch, run_bench):
    losses = []

    def seconds(function, arguments):
        results = [function(*arguments) for _ in range(3)]
        losses.append([float(loss) for loss in results if np.ndim(jax.tree.leaves(loss)[0]) == 0])
        return 2e-3

    pretend_gpu(monkeypatch, seconds)
    status, out, report, rows = run_bench(TINY, "--only", "training step", "--only", "transformer layer")
    assert status == 0, out
    names = "transformer layer tiny 16", "training step tiny 1 layers 16"
    assert list(rows) == [(name, each) for name in names for each in (OURS, BF16, FLAX_FP8)]
    assert [job.name for job in workloads.all_workloads(Target("xla"), TINY)[:2]] == list(names)
    assert all(row["tokens_per_second"] == 16 / 2e-3 and row["peak_mib"] > 0 for row in rows.values())
    assert report["complete"] and "8,000 tokens/s" in out
    assert all(len(set(run)) == 3 and abs(run[0] - np.log(50)) < 1 for run in losses[3:])  # Each call takes a step.


def test_a_run_that_is_cut_short_has_printed_and_written_the_rows_before(monkeypatch, run_bench):
    times = [1e-3]

    def seconds(*_):
        if not times:
            raise KeyboardInterrupt
        return times.pop()

    pretend_gpu(monkeypatch, seconds)
    status, out, report, rows = run_bench(TINY, "--only", "transpose 64")
    assert (status, report["complete"], list(rows)) == (130, False, [("transpose 64x32", OURS)])
    assert "transpose 64x32, pallas_te: 1.000 ms" in out


def test_a_workload_that_fails_is_reported_and_the_rest_are_timed(monkeypatch, run_bench):
    runs = iter([1, 1, 0, 1, 1])
    pretend_gpu(monkeypatch, lambda *_: 1e-3 / next(runs))
    status, out, _, rows = run_bench(TINY, "--only", "transpose 64")
    assert status == 1
    assert ["error" in row for row in rows.values()] == [False, False, True, False, False]
    assert "FAILED: transpose 64x32, device copy: ZeroDivisionError" in out


def test_a_missing_compiler_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(topology, "is_available", lambda: False)
    assert main(["bench", "--counts"]) == 2
    assert "pip install '.[offline]'" in capsys.readouterr().err


def test_an_unwritable_report_is_refused_before_any_work(monkeypatch, capsys, tmp_path):
    pretend_gpu(monkeypatch, lambda *_: pytest.fail("It timed something."))
    assert main(["bench", "--json", str(tmp_path / "missing" / "bench.json")]) == 2
    assert "--json" in capsys.readouterr().err


@pytest.mark.offline
def test_counts_are_labelled_as_counts(monkeypatch, run_bench):
    monkeypatch.setattr("pallas_te.harness.models.IMPLEMENTATIONS", (BF16,))  # The others only take longer.
    sizes = workloads.Sizes(1024, (Model("small", 512, 1024, 1024),), depth=2)
    status, out, report, rows = run_bench(sizes, "--counts", "--only", "transpose 4096", "--only", "mlp")
    assert status == 0, out
    assert not report["timed"] and "counted, not timed" in out and "/s" not in out
    transpose, block = rows["transpose 4096x512", OURS], rows["mlp block 1024x512x1024", BF16]
    assert (transpose["mib_moved"], transpose["launches"]) == (4, 1)
    assert block["mib_moved"] > block["stack_temporary_mib"] > block["temporary_mib"] > 0
