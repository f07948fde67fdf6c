"""The Equinox example, which trains through `convert_function`."""

import re

import pytest

from examples import train_equinox


def ratio_and_output(arguments, tmp_path, capsys):
    train_equinox.main([*arguments, "--plot", str(tmp_path / "curves.csv")])
    printed = capsys.readouterr().out
    return float(re.search(r"ratio (\S+)", printed)[1]), printed


@pytest.mark.exhaustive
def test_it_runs_with_delayed_scaling_on_two_devices(tmp_path, capsys, quick_compiles):
    (tmp_path / "text").write_text("A short text, over and over. " * 100)
    arguments = ["--steps", "2", "--recipe", "delayed", "--devices", "2", "--text", str(tmp_path / "text")]
    ratio, printed = ratio_and_output(arguments, tmp_path, capsys)
    assert "85.7% of the matmul work is quantized" in printed
    assert ratio == pytest.approx(1, abs=0.01)


@pytest.mark.exhaustive
def test_it_ends_within_one_percent_of_bf16(tmp_path, capsys):
    ratio, printed = ratio_and_output([], tmp_path, capsys)
    assert ratio < 1.01
    assert float(re.search(r"FP8 (\S+),", printed)[1]) < 2  # It has learned: a byte starts at 5.5 nats.


def test_a_batch_that_the_devices_cannot_share_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        train_equinox.main(["--devices", "3"])
    assert "the batch size" in capsys.readouterr().err
