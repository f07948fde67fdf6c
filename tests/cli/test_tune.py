"""`tune`, with the twins for a GPU and made-up times for its clock."""

import functools
import json

import jax
import pytest

import pallas_te as te
from pallas_te.cli import machine, timed, tune
from pallas_te.cli.main import main
from pallas_te.harness.recipes import RECIPES
from pallas_te.kernels import matmul
from pallas_te.kernels.matmul import grouped, tuning
from pallas_te.kernels.matmul.config import MatmulConfig, pick
from pallas_te.kernels.matmul.tuning import CUBLASLT
from pallas_te.kernels.target import INTERPRETER, Target
from pallas_te.layers import linen
from tests.support.gpus import GPUS, pretend
from tests.support.helpers import shaped, with_gradients
from tests.support.kernels.launches import record_launches

SMALL, WIDE = MatmulConfig(64, 128), MatmulConfig(128, 128)
RNGS = {"rounding": jax.random.key(0)}


@pytest.fixture
def tuner(monkeypatch, tmp_path, capsys):
    """Tunes one product over two configurations and cuBLASLt, which take the given times in that order."""
    monkeypatch.setattr(machine, "gpu", lambda: Target("xla"))
    monkeypatch.setattr(tuning, "candidates", lambda *_: [SMALL, WIDE])
    monkeypatch.setattr(tuning, "pick", lambda *_: SMALL)
    products = tune.products
    monkeypatch.setattr(tune, "products", lambda *args: [next(products(*args))])

    def run(*times, options=()):
        clock = iter(times)
        monkeypatch.setattr(timed, "time_program", lambda *_: timed.Timing(next(clock), 0))
        status = main(["tune", "8,16,16", "--file", str(tmp_path / "tuning.json"), *options])
        (stored,) = tuning.read(tmp_path / "tuning.json")["cpu"].values()
        return status, stored, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("times", "winner", "ratios"), [((3, 2, 5), WIDE, "1.50x 2.50x"), ((3, 2, 1), CUBLASLT, "3.00x 1.00x")]
)
def test_the_fastest_is_stored(tuner, times, winner, ratios):
    status, stored, output = tuner(*times)
    assert (status, stored) == (0, winner)
    assert ratios in " ".join(output.split())


def test_each_trial_is_printed_and_written_before_the_next_starts_and_the_largest_product_is_first(
    monkeypatch, tmp_path, capsys
):
    pretend(monkeypatch, "H100")
    tried, path = [], tmp_path / "trials.json"

    def try_choice(target, timer, case, choice):
        if len(tried) == 2:
            raise KeyboardInterrupt
        tried.append(case.problem)
        return tune.Trial(choice, 1e-3)

    monkeypatch.setattr(tune, "try_choice", try_choice)
    assert main(["tune", "256,256,256", "512,512,512", "--file", str(tmp_path / "f"), "--json", str(path)]) == 130
    report = json.loads(path.read_text())
    assert tried == [(1, 512, 512, 512)] * 2
    assert ([row["seconds"] for row in report["rows"]], report["complete"]) == ([1e-3] * 2, False)
    assert capsys.readouterr().out.count("1.000 ms") == 2


def test_cublaslt_is_not_tried_on_block_scales(tuner):
    status, stored, output = tuner(3, 2, 1, options=["--recipe", "block"])
    assert (status, stored) == (0, WIDE)
    assert "8x16x16 square precise bfloat16 128x128 cluster 1 split 1 0 1.50x -" in " ".join(output.split())


@pytest.mark.parametrize(("times", "winner"), [((3, 2, 5), WIDE), ((3, 2, 1), CUBLASLT)], ids=["kernel", "cublaslt"])
@pytest.mark.exhaustive
def test_int8_winners_come_back_from_a_file_of_format_1(tuner, tmp_path, times, winner):
    status, _, output = tuner(*times, options=["--recipe", "int8"])
    case = tuning.GemmKey(1, 8, 16, 16, "int8", "int8", "bfloat16", "precise", False, "row")
    assert (status, tuning.load(tmp_path / "tuning.json", "cpu")) == (0, {case: winner})
    assert json.loads((tmp_path / "tuning.json").read_text())["version"] == 1
    assert "8x16x16 int8 row bfloat16" in " ".join(output.split())


def test_a_wrong_result_never_wins(tuner, monkeypatch):
    honest = matmul.matmul
    monkeypatch.setattr(matmul, "matmul", lambda *args: honest(*args) * (1.05 if args[-3] == SMALL else 1))
    status, stored, output = tuner(2, 3)
    assert (status, stored) == (1, WIDE)
    assert "64x128 cluster 1 split 1: y differs from the reference" in output


@pytest.mark.parametrize(
    ("gpu", "recipe", "dtype", "stored"),
    [
        *((gpu, "current", "float16", "float32") for gpu in ("H100", "B200")),
        *((gpu, "delayed", "bfloat16", "float32") for gpu in ("H100", "B200")),
        *((gpu, "rowwise", "float16", "float16") for gpu in ("H100", "B200")),
        *((gpu, "block", "bfloat16", "float32") for gpu in ("H100", "B200")),
        *((gpu, "int8", "bfloat16", "float32") for gpu in ("H100", "B200")),
        *(("B200", recipe, "bfloat16", "float32") for recipe in ("mxfp8", "nvfp4")),
    ],
)
@pytest.mark.exhaustive(unless="H100|current|mxfp8")
def test_a_layer_finds_what_was_tuned_for_its_recipe(monkeypatch, tmp_path, gpu, recipe, dtype, stored):
    path, winner = tmp_path / "tuning.json", MatmulConfig(128, 256)
    pretend(monkeypatch, gpu)
    monkeypatch.setattr(tune, "try_choice", lambda *args: tune.Trial(args[-1], 1 if args[-1] == winner else 2))
    assert main(["tune", "24,40,56", "--recipe", recipe, "--dtype", dtype, "--bias", "--file", str(path)]) == 0

    ran = record_launches(monkeypatch)
    layer, x = linen.Dense(56, dtype=dtype, param_dtype=stored, recipe=RECIPES[recipe]), shaped(3, 8, 40, dtype=dtype)
    with te.backend("xla"):
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with te.backend("pallas", tuning_file=path), jax.make_user_context()(object()):
        jax.eval_shape(
            with_gradients(functools.partial(layer.apply, rngs=RNGS)), shaped(3, 8, 56, dtype=dtype), variables, x
        )
    products = {kernel for kernel in ran if isinstance(kernel, matmul.MatmulKernel)}
    assert [kernel.config for kernel in products] == [winner] * (2 if recipe == "int8" else 3)  # Its third is wide.
    assert winner not in {pick(kernel.problem, kernel.sms, GPUS[gpu].chip) for kernel in products}
    # Nothing else was tuned, but for the wgrad of a kernel that is stored in the other dtype.
    assert len(tuning.load(path, gpu)) == len(products) + (recipe != "int8")


@pytest.mark.parametrize(
    ("gpu", "recipe", "activation", "bias"),
    [
        ("H100", "current", "swiglu", False),
        ("H100", "delayed", "gelu", True),
        ("H100", "block", "swiglu", False),
        ("B200", "delayed", "swiglu", False),
        ("B200", "mxfp8", "relu", False),
        ("B200", "nvfp4", "swiglu", False),
    ],
)
@pytest.mark.parametrize("is_faster", [True, False], ids=["fused", "apart"])
@pytest.mark.exhaustive(unless="current")
def test_an_mlp_fuses_what_was_timed_as_faster_fused(monkeypatch, tmp_path, gpu, recipe, activation, bias, is_faster):
    path, winner = tmp_path / "tuning.json", MatmulConfig(128, 128) if is_faster else MatmulConfig(128, 256, 2)
    pretend(monkeypatch, gpu)
    monkeypatch.setattr(tune, "try_choice", lambda *args: tune.Trial(args[-1], 1 if args[-1] == winner else 2))
    monkeypatch.setattr(tune, "try_fusion", lambda *args: tune.Trial(args[-1], 1 if args[-1] == is_faster else 2))
    options = ["--recipe", recipe, "--activation", activation, *["--bias"] * bias, "--file", str(path)]
    assert main(["tune", "--mlp", "512,256,768", *options]) == 0

    ran, x = record_launches(monkeypatch), shaped(2, 256, 256)
    layer = linen.LayerNormMLP(768, activation, use_bias=bias, dtype="bfloat16", recipe=RECIPES[recipe])
    with te.backend("xla"):
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with te.backend("pallas", tuning_file=path), jax.make_user_context()(object()):
        jax.eval_shape(with_gradients(lambda v, x: layer.apply(v, x, residual=x, rngs=RNGS)), x, variables, x)
    epilogues = [kernel.fused for kernel in ran if isinstance(kernel, matmul.MatmulKernel) and kernel.fused]
    # Inference is traced too. It does not write the activation's input, or in NVFP4 rotate it, and is not tuned.
    mark = "rotated_amax" if recipe == "nvfp4" else "keeps_product"
    trained = [each for each in epilogues if each.leaf != "z" or getattr(each.request, mark)]
    formulas = {each.value.formula.name for each in trained}
    assert formulas == ({activation, f"{activation}_backward", "add"} if is_faster else set())


def test_an_epilogue_is_checked_and_timed_both_ways(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "gpu", lambda: INTERPRETER)
    monkeypatch.setattr(tune, "products", lambda *_: [])
    monkeypatch.setattr(tune, "of_an_mlp", lambda *args, lines=tune.of_an_mlp: lines(*args)[:1])
    clock = iter([2, 3])
    monkeypatch.setattr(timed, "time_program", lambda *_: timed.Timing(next(clock), 0))
    assert main(["tune", "--mlp", "128,128,128", "--file", str(tmp_path / "tuning.json")]) == 0
    ((key, is_fused),) = tuning.load(tmp_path / "tuning.json", "cpu").items()
    assert (key.epilogue, key.gemm.problem, is_fused) == ("swiglu_amax", (1, 128, 256, 128), True)
    assert "fused 0 1.50x" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("gpu", "recipe", "cause"),
    [("H100", "mxfp8", "MX scales"), ("H100", "nvfp4", "four-bit products"), ("B300", "int8", "int8 products")],
)
def test_a_recipe_that_the_gpu_emulates_is_refused(monkeypatch, tmp_path, capsys, gpu, recipe, cause):
    pretend(monkeypatch, gpu)
    assert main(["tune", "--recipe", recipe, "--file", str(tmp_path / "tuning.json")]) == 2
    assert f"needs tensor cores with {cause}, which this {gpu} lacks" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    assert main(["tune", "--file", str(tmp_path / "tuning.json")]) == 2
    assert "needs a Hopper GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused_before_anything_is_timed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "gpu", lambda: INTERPRETER)
    assert main(["tune", "--file", str(tmp_path)]) == 2
    with pytest.raises(SystemExit):
        main(["tune", "8192,4096"])
    errors = capsys.readouterr().err
    assert "cannot write" in errors
    assert "must be TOKENS,INPUTS,OUTPUTS" in errors


@pytest.mark.parametrize(("gpu", "recipe"), [("H100", "block"), ("B200", "current"), ("B200", "nvfp4")])
def test_a_ragged_dot_finds_what_was_tuned_for_it(monkeypatch, tmp_path, gpu, recipe):
    path, winner = tmp_path / "tuning.json", WIDE
    pretend(monkeypatch, gpu)
    monkeypatch.setattr(tune, "try_choice", lambda *args: tune.Trial(args[-1], 1 if args[-1] == winner else 2))
    assert main(["tune", "--grouped", "32768,8,4096,2048", "--recipe", recipe, "--file", str(path)]) == 0

    def configs(**options):
        ran = record_launches(monkeypatch)
        step = with_gradients(
            lambda x, w: te.ragged_dot(x, w, [4096] * 8, recipe=RECIPES[recipe], key=RNGS["rounding"])
        )
        with te.backend("pallas", **options), jax.make_user_context()(object()):
            jax.eval_shape(step, shaped(32768, 2048), shaped(32768, 4096), shaped(8, 4096, 2048))
        return {(kernel.ragged, kernel.config) for kernel in ran if isinstance(kernel, matmul.MatmulKernel)}

    assert configs(tuning_file=path) == {("m", winner), ("k", winner)}
    assert winner not in dict(configs()).values()


def test_each_grouped_configuration_is_checked_before_it_is_timed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "gpu", lambda: Target("xla"))
    monkeypatch.setattr(timed, "time_program", lambda *_: timed.Timing(1, 0))
    monkeypatch.setattr(grouped, "twin", lambda product, twin=grouped.twin: 1.05 * twin(product))
    with jax.make_user_context()(object()):
        assert main(["tune", "--grouped", "20,2,16,16", "--dtype", "float32", "--file", str(tmp_path / "f")]) == 1
    assert "ragged k in 2 groups, 128x128 cluster 1 split 1: y differs" in capsys.readouterr().out
