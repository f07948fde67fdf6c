"""`tune`, with the interpreter for a GPU and made-up times for its clock."""

import jax
import pytest

import pallas_te as te
from pallas_te.cli import machine, timed, tune
from pallas_te.cli.main import main
from pallas_te.kernels import matmul, tuning
from pallas_te.kernels.matmul_config import MatmulConfig
from pallas_te.kernels.target import INTERPRETER
from pallas_te.kernels.tuning import CUBLASLT
from tests.helpers import shaped, with_gradients

SMALL, WIDE = MatmulConfig(64, 128), MatmulConfig(128, 128)


@pytest.fixture
def tuner(monkeypatch, tmp_path, capsys):
    """Tunes one product over two configurations and cuBLASLt, which take the given times in that order."""
    monkeypatch.setattr(machine, "hopper", lambda: INTERPRETER)
    monkeypatch.setattr(tune.matmul_config, "candidates", lambda *_: [SMALL, WIDE])
    monkeypatch.setattr(tune.matmul_config, "pick", lambda *_: SMALL)
    first = next(tune.products((8, 16, 16), "bfloat16", False))
    monkeypatch.setattr(tune, "products", lambda *_: [first])

    def run(*times):
        clock = iter(times)
        monkeypatch.setattr(timed, "time_program", lambda *_: next(clock))
        status = main(["tune", "8,16,16", "--file", str(tmp_path / "tuning.json")])
        return status, tuning.read(tmp_path / "tuning.json")["cpu"][first], capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("times", "winner", "ratios"), [((3, 2, 5), WIDE, "1.50x 2.50x"), ((3, 2, 1), CUBLASLT, "3.00x 1.00x")]
)
def test_the_fastest_is_stored(tuner, times, winner, ratios):
    status, stored, output = tuner(*times)
    assert (status, stored) == (0, winner)
    assert ratios in " ".join(output.split())


def test_a_wrong_result_never_wins(tuner, monkeypatch):
    honest = matmul.matmul
    monkeypatch.setattr(matmul, "matmul", lambda *args: honest(*args) * (1.05 if args[-1] == SMALL else 1))
    status, stored, output = tuner(2, 3)
    assert (status, stored) == (1, WIDE)
    assert "64x128 cluster 1 split 1: y differs from the reference" in output


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "float32"), ("float16", "float32"), ("float16", "float16")])
def test_the_tuned_cases_are_those_that_a_layer_looks_up(monkeypatch, dtype, stored):
    asked, choose = [], matmul.choose
    monkeypatch.setattr(matmul, "choose", lambda target, case: asked.append(case) or choose(target, case))
    arrays = shaped(3, 8, 56, dtype=dtype), shaped(3, 8, 40, dtype=dtype), shaped(40, 56, dtype=stored), shaped(56)
    with te.backend("pallas"), jax.make_user_context()(object()):
        jax.eval_shape(with_gradients(te.dense), *arrays)
    assert len(set(asked)) == 3
    assert set(asked) <= set(tune.products((24, 40, 56), dtype, True))


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    assert main(["tune", "--file", str(tmp_path / "tuning.json")]) == 2
    assert "needs a Hopper GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused_before_anything_is_timed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "hopper", lambda: INTERPRETER)
    assert main(["tune", "--file", str(tmp_path)]) == 2
    with pytest.raises(SystemExit):
        main(["tune", "8192,4096"])
    errors = capsys.readouterr().err
    assert "cannot write" in errors
    assert "must be TOKENS,INPUTS,OUTPUTS" in errors
