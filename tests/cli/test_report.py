import json

import pytest

from pallas_te.cli import report, terminal
from pallas_te.cli.main import main
from pallas_te.harness import recorded
from pallas_te.kernels import stream
from pallas_te.kernels.target import CARDS
from pallas_te.offline import sass

pytestmark = pytest.mark.offline


def inspected(pattern, chip="hopper"):
    """The dense kernel, which must pass the command's checks."""
    (subject,) = terminal.select([each for each in report.subjects(chip) if "grouped" not in each.name], [pattern])
    found = report.inspect(subject)
    assert report.problems(subject.name, found) == []
    return found


@pytest.fixture
def no_records(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "FILE", tmp_path / "recorded.json")
    recorded.FILE.write_text('{"hopper": {"another kernel": 90}, "blackwell": {}}')


@pytest.mark.parametrize(
    ("mode", "mmas", "additions"),
    [("fast", 4, 0), ("precise", 8, 128), ("square precise", 8, 128 + 4)],  # One FMA an element, and four factors.
)
def test_the_matmuls_main_loop_is_one_slice_of_k(mode, mmas, additions):
    found = inspected(f"matmul {mode} 128x256 cluster 2")
    assert (sass.mix(found.loop)["mma"], sass.mix(found.loop)["float"]) == (mmas, additions)
    assert (found.loop_cost.clocks(CARDS["hopper"]), found.kernel.blocks_per_sm) == (1024, 1)
    assert found.stall_clocks >= len(found.loop)
    assert (found.busy(CARDS["hopper"]) == 1) == (mode == "fast")


@pytest.mark.parametrize(
    ("mode", "mmas", "floats"), [("mx precise", 4, 0), ("block precise", 0, 128), ("int8 row", 4, 0)]
)
@pytest.mark.exhaustive(unless="block")
def test_blackwells_main_loop_issues_one_slice_of_k_or_promotes_it(mode, mmas, floats):
    found = inspected(f"matmul {mode} 128x256 cluster 2", "blackwell")
    assert (sass.mix(found.loop)["mma"], sass.mix(found.loop)["float"]) == (mmas, floats)
    assert not any(each.opcode.startswith(("UTMALDG", "UTMASTG")) for each in found.loop)
    assert found.loop_cost.clocks(CARDS["blackwell"]) == 512


@pytest.mark.exhaustive
def test_a_b200_has_budgets_of_its_own(capsys):
    assert main(["report", "--chip", "blackwell", "--only", "array block cast"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "compiled for a B200" in output and "needs about 40 KiB" in output and "H100" not in output
    assert f" {round(128 * 128 * 4 * 148 / 4140)} " in output


@pytest.mark.parametrize("pattern", ["cast both", "layer_norm amax", "rms_norm backward 3", "swiglu backward cast"])
def test_memory_bound_kernels_keep_to_their_budgets(pattern):
    found = inspected(pattern)
    assert found.busy(CARDS["hopper"]) == 1
    if "cast" in pattern:  # 64 elements a thread, two to a conversion, in two orientations, and no clip.
        assert sum(each.opcode.startswith("F2FP.SATFINITE") for each in found.loop) == 64
        assert not any(each.opcode.startswith("FMNMX") for each in found.loop)


@pytest.mark.exhaustive
def test_the_int8_presets_kernels_keep_to_their_budgets(capsys):
    status = main(["report", "--chip", "hopper", "--only", "matmul int8*128x256 cluster 2", "--only", "int8*row cast"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert "Left out without --all" in output


@pytest.mark.parametrize("chip", CARDS)
@pytest.mark.parametrize("formula", ["swiglu", "swiglu backward"])
@pytest.mark.parametrize("job", ["amax", "delayed cast", "block cast"])
@pytest.mark.exhaustive(unless="delayed cast-swiglu-hopper")
def test_a_fused_epilogue_holds_up_the_tensor_cores_for_less_than_the_pass_that_it_replaces(chip, formula, job):
    found, card = inspected(f"epilogue {formula} {job} after", chip), CARDS[chip]
    assert found.exposed_clocks(card) < found.pass_clocks(card)
    # The count covers each element's exponential: in a plain and a transposed block cast, at least twice.
    cost = found.loop_cost.epilogue
    exponentials = sum(each.opcode == "MUFU.EX2" for each in sass.fused_epilogue(found.kernel.sass, cost.trips))
    evaluations = {"hopper": 2.5, "blackwell": 2}[chip] if job == "block cast" else 1
    assert exponentials * 128 * cost.warpgroups == evaluations * 128 * (256 if "backward" in formula else 128)


@pytest.mark.parametrize("chip", CARDS)
def test_the_kernels_with_a_recorded_load_exist(chip):
    assert set(json.loads(recorded.FILE.read_text())[chip]) <= {subject.name for subject in report.subjects(chip)}


@pytest.mark.exhaustive
def test_the_extra_kernels_keep_to_their_recorded_loads():
    extras = [subject for subject in report.subjects() if subject.extra]
    assert [problem for each in extras for problem in report.problems(each.name, report.inspect(each))] == []


@pytest.mark.exhaustive
def test_a_kernel_fails_while_it_is_worse_than_its_record(no_records, capsys):
    command = ["report", "--chip", "hopper", "--only", "matmul square precise 128x256 cluster 2"]
    assert main(command) == 1
    assert "on the H200, up from at most 75%" in " ".join(capsys.readouterr().out.split())
    assert main([*command, "--record"]) == 0
    loads = json.loads(recorded.FILE.read_text())["hopper"]
    assert loads.pop("another kernel") == 90 and list(loads) == ["matmul square precise 128x256 cluster 2 split 1"]


@pytest.mark.exhaustive
def test_a_layers_time_is_labelled_as_an_estimate_beside_bf16s(capsys):
    assert main(["report", "--chip", "hopper", "--layer", "block"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "estimated ms, not timed" in output and "Resources" not in output
    assert all(f"{card} {name}" in output for card in ("H100", "H200") for name in ("XLA bf16", "pallas_te, block"))


@pytest.mark.exhaustive
def test_by_estimate_the_mlp_block_is_faster_in_four_bits_than_in_eight(capsys):
    assert main(["report", "--chip", "blackwell", "--mlp", "--layer", "nvfp4", "--layer", "mxfp8"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.split()[:1] == ["B200"]]
    assert {attention for *_, attention, _, _, _ in rows} == {"0.00"}
    totals = {name: float(total) for *_, name, _, _, _, total, _ in rows}
    assert totals["nvfp4"] < totals["mxfp8"] < totals["bf16"]


def test_a_layer_that_the_chip_cannot_run_is_refused(capsys):
    assert main(["report", "--chip", "hopper", "--layer", "mxfp8"]) == 2
    assert "no kernels for --layer mxfp8" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_extra_kernels_are_taken_on_request_and_held_to_the_same_checks(monkeypatch, capsys):
    only = ["report", "--chip", "hopper", "--only", "array int8 half-up cast"]
    assert main(only) == 2
    assert "Add --all" in capsys.readouterr().err
    monkeypatch.setattr(stream, "BYTES_IN_FLIGHT_NEEDED", 2**20)
    assert main([*only, "--all"]) == 1
    assert "has too few bytes in flight" in capsys.readouterr().out


def test_a_kernel_that_falls_short_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(stream, "BYTES_IN_FLIGHT_NEEDED", 2**20)
    assert main(["report", "--chip", "hopper", "--only", "array row amax"]) == 1
    output = capsys.readouterr().out
    assert "has too few bytes in flight" in output
    assert "blocks per SM" in output
    # The block kernel's loop is a whole step, so its budget is that of reading 128 x 128 bf16 values.
    assert f" {round(128 * 128 * 2 * 132 / 1830)} " in output
    assert "has a load of" not in output
