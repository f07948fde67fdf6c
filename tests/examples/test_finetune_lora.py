"""Fine-tuning with adapters: from a bf16 or an FP8 checkpoint to an FP8 one, and a sample of its text."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from examples import finetune
from examples.models import pretrained, pretrained_fp8
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import Checkpoint
from examples.support import adapters, common, generation, layout, training
from pallas_te import layers
from pallas_te.offline import compiler, traffic
from tests.support.pretrained import BOOK, TINY_TOKENS, VARIANTS, logits, write

pytestmark = pytest.mark.usefixtures("quick_compiles")


def stored_in(folder, format, settings):
    weights = write(folder / "wide", settings)
    checkpoint = Checkpoint.open(str(folder / "wide"))
    if format is None:
        return checkpoint
    tensors = pretrained_fp8.quantized(checkpoint.config, weights, format)
    checkpoint.save(tensors, folder / "fp8", pretrained_fp8.quant_method(checkpoint.config, format))
    return Checkpoint.open(str(folder / "fp8"))


@pytest.mark.parametrize(
    ("variant", "source", "options"),
    [
        ("qwen3", "fp8-block", "--format fp8-block --only FP8"),
        ("qwen2", None, "--format fp8-channel --mesh fsdp=2,tensor=2"),
        ("qwen3", "fp8-tensor", "--format fp8-tensor --only FP8 --mesh fsdp=2,tensor=2"),
        ("tied", "fp8-channel", "--only FP8 --devices 2"),
        ("qwen3", "nvfp4", "--recipe nvfp4 --format nvfp4 --only FP4"),
        ("granite", None, "--only FP8 --recipe block"),
    ],
)
@pytest.mark.exhaustive(unless="qwen3-fp8-block")
def test_one_command_trains_adapters_prints_a_sample_and_saves(tmp_path, capsys, variant, source, options):
    folder = stored_in(tmp_path, source, VARIANTS[variant]).folder
    (tmp_path / "book.txt").write_text(BOOK)
    paths = f"--model {folder} --text {tmp_path}/book.txt --plot {tmp_path}/loss.csv --save {tmp_path}/tuned"
    arguments = f"{paths} --length 16 --steps 60 --learning-rate 0.02 --lora 4 --new-tokens 6 {options}".split()
    finetune.main([*arguments, "--prompt", "all work and no"])
    output = capsys.readouterr().out
    before, after = (
        float(re.search(pattern, output)[1]) for pattern in (r"as loaded ([\d.]+)", r"loss: FP[48] ([\d.]+)")
    )
    assert after < before / 4
    assert "Sample: play makes jack a dull boy" in output

    is_fp8, tuned = "--format" in options, Checkpoint.open(str(tmp_path / "tuned"))
    assert ("quantization_config" in json.loads((tuned.folder / "config.json").read_text())) == is_fp8
    assert not is_fp8 or float(re.search(r"As saved.* ([\d.]+)", output)[1]) < before / 4
    tokens = np.concatenate(tuned.tokenize("all work and no play makes"))
    assert tuned.detokenize(logits(tuned, tokens[None])[0, 1:].argmax(-1)) == "work and no play makes jack"


@pytest.mark.parametrize(
    ("format", "sizes"),
    [("fp8-block", {"head_dim": 128, "intermediate_size": 128}), ("fp8-block", {}), ("fp8-tensor", {}), ("nvfp4", {})],
)
def test_a_quantized_checkpoints_values_reach_the_fused_kernels_unchanged(tmp_path, format, sizes):
    checkpoint = stored_in(tmp_path, format, VARIANTS["qwen3"] | sizes)
    config, weights = checkpoint.config, checkpoint.read()
    expected = pretrained.flat(pretrained.from_weights(config, weights)["layers"])
    for path, kernel in pretrained_fp8.frozen_kernels(
        config, weights, pretrained_fp8.recipe_for(config, weights)
    ).items():
        np.testing.assert_array_equal(kernel.dequantize(), expected[path])


@pytest.mark.parametrize("variant", ["qwen3", "granite"])
@pytest.mark.exhaustive(unless="qwen3")
def test_generation_with_the_cache_picks_the_full_forward_passs_tokens(tmp_path, variant):
    checkpoint, prompt = stored_in(tmp_path, None, VARIANTS[variant]), TINY_TOKENS[0, :5]
    abstract = nnx.eval_shape(lambda: pretrained.Llama(checkpoint.config, None, nnx.Rngs(0), dtype=jnp.float32))
    model = nnx.merge(nnx.graphdef(abstract), pretrained.from_weights(checkpoint.config, checkpoint.read()))
    with jax.set_mesh(common.make_mesh("xla", 1)):
        tokens = generation.continue_prompt(model, prompt, 8)
    expected = logits(checkpoint, np.concatenate([prompt, tokens])[None])[0, 4:-1].argmax(-1)
    np.testing.assert_array_equal(tokens, expected)


LLAMA_70B = Config(128_256, 80, 8192, 64, 8, 128, 28_672, 1e-5, False, 8192, tuple(5e5 ** -(np.arange(64) / 64)))


def lora_step(recipe, gpus, length):
    """The bytes of the fixed weights, and each H100's peak in GiB, with a sequence for each and adapters of rank 8."""
    mesh, optimizer = compiler.gpu_mesh(AxisType.Explicit, fsdp=gpus), optax.adamw(1e-3)

    def make():
        model = pretrained.Llama(LLAMA_70B, recipe, nnx.Rngs(0), saves_products=False)
        model = jax.tree.map(jnp.bfloat16, model)
        model = layers.add_lora(adapters.frozen(model) if recipe else model, rank=8, key=jax.random.key(0))
        graph, trained, base = nnx.split(model, nnx.LoRAParam, ...)
        batch = [
            jnp.zeros((gpus, length), dtype, out_sharding=layout.spec(layout.BATCH_AXES)) for dtype in (int, int, float)
        ]
        return graph, (base, trained, optimizer.init(trained), training.Batch(*batch))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        graph, arguments = jax.eval_shape(make)
    arguments = jax.tree.map(
        lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.typeof(x).sharding.spec)), arguments
    )
    compiled = compiler.compile_for_gpu(functools.partial(adapters.step, optimizer, graph), *arguments, mesh=mesh)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments[0])), traffic.peak_mib(compiled) / 1024


@pytest.mark.offline
@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpus", "length", "most_gib"), [(1, 2048, 0.95 * 79), (2, 4096, 0.75 * 79)])
def test_a_70b_models_frozen_weights_take_52_percent_of_bf16s_bytes_and_fit(gpus, length, most_gib):
    (weights, peak), (wide_weights, wide_peak) = (lora_step(r, gpus, length) for r in (common.RECIPES["block"], None))
    print(f"GiB of weights {weights / 2**30:.1f} and {wide_weights / 2**30:.1f}, peaks {peak:.1f} and {wide_peak:.1f}")
    assert weights <= 0.52 * wide_weights
    assert peak < most_gib < wide_peak
