import pytest

from pallas_te.cli import report, terminal
from pallas_te.cli.main import main
from pallas_te.kernels import stream
from pallas_te.offline import sass

pytestmark = pytest.mark.offline


def inspected(pattern, chip="hopper"):
    (subject,) = terminal.select(list(report.subjects(chip)), [pattern])
    return report.inspect(subject)


@pytest.mark.parametrize(("mode", "mmas", "additions"), [("fast", 4, 0), ("precise", 8, 128)])
def test_the_matmuls_main_loop_is_one_slice_of_k(mode, mmas, additions):
    found = inspected(f"matmul {mode} 128x256 cluster 2")
    assert (sass.mix(found.loop)["mma"], sass.mix(found.loop)["float"]) == (mmas, additions)
    assert (found.loop_cost.clocks("hopper"), found.kernel.blocks_per_sm, found.problems) == (1024, 1, [])


@pytest.mark.parametrize(
    ("mode", "mmas", "floats"), [("mx precise", 4, 0), ("block precise", 0, 128), ("int8 row", 4, 0)]
)
@pytest.mark.exhaustive(unless="block")
def test_blackwells_main_loop_issues_one_slice_of_k_or_promotes_it(mode, mmas, floats):
    found = inspected(f"matmul {mode} 128x256 cluster 2", "blackwell")
    assert (sass.mix(found.loop)["mma"], sass.mix(found.loop)["float"]) == (mmas, floats)
    assert not any(opcode.startswith(("UTMALDG", "UTMASTG")) for opcode in found.loop)
    assert (found.budget, found.problems) == (512, [])


@pytest.mark.exhaustive
def test_a_b200_has_budgets_of_its_own(capsys):
    assert main(["report", "--chip", "blackwell", "--only", "array block cast"]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "compiled for a B200" in output and "needs about 40 KiB" in output and "H100" not in output
    assert f" {round(128 * 128 * 4 * 148 / 4140)} " in output
    assert "is over its instruction budget" in output


@pytest.mark.parametrize("pattern", ["cast both", "layer_norm amax", "rms_norm backward", "swiglu backward cast"])
def test_memory_bound_kernels_keep_to_their_budgets(pattern):
    found = inspected(pattern)
    assert found.problems == []
    if "cast" in pattern:  # 64 elements a thread, two to a conversion, in two orientations, and no clip.
        assert sum(opcode.startswith("F2FP.SATFINITE") for opcode in found.loop) == 64
        assert not any(opcode.startswith("FMNMX") for opcode in found.loop)


@pytest.mark.exhaustive
def test_the_int8_presets_kernels_keep_to_their_budgets(capsys):
    status = main(["report", "--chip", "hopper", "--only", "matmul int8*128x256 cluster 2", "--only", "int8*row cast"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert "Left out without --all" in output


@pytest.mark.exhaustive
def test_the_extra_kernels_may_be_over_their_budgets_but_have_no_other_problem():
    problems = {(s.name, problem) for s in report.subjects() if s.extra for problem in report.inspect(s).problems}
    assert {found for found in problems if found[1] != "is over its instruction budget"} == set()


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
    assert "over its instruction budget" not in output
