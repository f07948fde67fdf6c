import pytest

from pallas_te.cli import report, terminal
from pallas_te.cli.main import main
from pallas_te.kernels import stream
from pallas_te.kernels.target import DRAM_BYTES_PER_CLOCK, H100_SMS
from pallas_te.offline import sass

pytestmark = pytest.mark.offline


def row(pattern):
    (subject,) = terminal.select(list(report.subjects()), [pattern])
    return report.inspect(subject)


@pytest.mark.parametrize(("mode", "mmas", "additions"), [("fast", 4, 0), ("precise", 8, 128)])
def test_the_matmuls_main_loop_is_one_slice_of_k(mode, mmas, additions):
    found = row(f"matmul {mode} 128x256 cluster 2")
    assert (sass.mix(found.loop)["mma"], sass.mix(found.loop)["float"]) == (mmas, additions)
    assert (found.pace.clocks, found.kernel.blocks_per_sm, found.problems) == (1024, 1, [])


@pytest.mark.parametrize("pattern", ["cast both", "layer_norm amax", "rms_norm backward", "swiglu backward cast"])
def test_memory_bound_kernels_keep_to_their_budgets(pattern):
    found = row(pattern)
    assert found.problems == []
    if "cast" in pattern:  # 64 elements a thread, two to a conversion, in two orientations, and no clip.
        assert sum(opcode.startswith("F2FP.SATFINITE") for opcode in found.loop) == 64
        assert not any(opcode.startswith("FMNMX") for opcode in found.loop)


def test_a_kernel_that_falls_short_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(stream, "BYTES_IN_FLIGHT_NEEDED", 2**20)
    assert main(["report", "--only", "array row amax"]) == 1
    output = capsys.readouterr().out
    assert "has too few bytes in flight" in output
    assert "blocks per SM" in output
    # The block kernel's loop is a whole step, so its budget is that of reading 128 x 128 bf16 values.
    assert f" {round(128 * 128 * 2 * H100_SMS / DRAM_BYTES_PER_CLOCK)} " in output
    assert "over its instruction budget" not in output
