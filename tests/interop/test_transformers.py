"""Quantized checkpoints, checked by a reader and a writer that are not ours. `make test-interop` runs these."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pallas_te as te
from examples import finetune
from examples.models import pretrained_fp8
from examples.models.pretrained_files import Checkpoint
from tests.support.pretrained import BOOK, TINY_TOKENS, VARIANTS, logits, write

pytestmark = pytest.mark.interop

WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
PARTIAL_BLOCKS = {"hidden_size": 192, "intermediate_size": 320, "num_key_value_heads": 2, "head_dim": 48}


@pytest.fixture
def torch_side(request):
    script = Path(__file__).parents[1] / "support/torch_side.py"

    def run(*arguments):
        command = [request.config.getoption("--interop-python"), "-I", script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture
def assert_same_logits(torch_side, tmp_path):
    def check(folder):
        np.save(tmp_path / "tokens.npy", TINY_TOKENS)
        torch_side("logits", folder, tmp_path / "tokens.npy", tmp_path / "logits.npy")
        theirs, ours = np.load(tmp_path / "logits.npy"), logits(Checkpoint.open(str(folder)), TINY_TOKENS)
        # Rounding the weights to FP8 moves these logits by several percent.
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)

    return check


@pytest.mark.parametrize(
    ("format", "variant", "sizes"),
    [
        ("fp8-block", "qwen3", WHOLE_BLOCKS),
        ("fp8-block", "tied", PARTIAL_BLOCKS),
        ("fp8-channel", "qwen2", PARTIAL_BLOCKS),
        ("fp8-tensor", "llama3", PARTIAL_BLOCKS),
        ("nvfp4", "qwen3", PARTIAL_BLOCKS),
    ],
)
@pytest.mark.parametrize("shard_bytes", [10**9, 10**5])
def test_transformers_reads_what_we_write(tmp_path, assert_same_logits, format, variant, sizes, shard_bytes):
    weights = write(tmp_path / "wide", VARIANTS[variant] | sizes)
    checkpoint = Checkpoint.open(str(tmp_path / "wide"))
    tensors, method = (
        pretrained_fp8.quantized(checkpoint.config, weights, format),
        pretrained_fp8.quant_method(checkpoint.config, format),
    )
    settings = json.loads((tmp_path / "wide/config.json").read_text())
    te.write_safetensors(tmp_path / "fp8", tensors, settings, quant_method=method, shard_bytes=shard_bytes)
    assert_same_logits(tmp_path / "fp8")


@pytest.mark.parametrize(
    ("preset", "granularity"),
    [("FP8", "tensor"), ("FP8_DYNAMIC", "row"), ("FP8_BLOCK", (128, 128)), ("NVFP4", (1, 16))],
)
def test_we_read_what_compressed_tensors_writes(tmp_path, torch_side, assert_same_logits, preset, granularity):
    write(tmp_path / "wide", WHOLE_BLOCKS)
    torch_side("compress", tmp_path / "wide", preset, tmp_path / "fp8")
    tensors = te.read_safetensors(tmp_path / "fp8")
    assert [x.granularity for x in tensors.values() if isinstance(x, te.FrozenWeight)] == [granularity] * 14
    assert_same_logits(tmp_path / "fp8")

    # Static input scales come back too.
    settings = json.loads((tmp_path / "fp8/config.json").read_text())
    te.write_safetensors(tmp_path / "again", tensors, settings)
    assert_same_logits(tmp_path / "again")


def test_transformers_runs_what_the_command_saves(tmp_path, assert_same_logits, quick_compiles):
    write(tmp_path / "wide", VARIANTS["qwen3"] | WHOLE_BLOCKS)
    (tmp_path / "book.txt").write_text(BOOK)
    paths = f"--model {tmp_path}/wide --text {tmp_path}/book.txt --plot {tmp_path}/loss.csv --save {tmp_path}/tuned"
    finetune.main(f"{paths} --length 16 --steps 3 --lora 2 --format fp8-block --only FP8".split())
    assert_same_logits(tmp_path / "tuned")
