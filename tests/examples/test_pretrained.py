"""Pretrained models: they give the logits of `transformers`, lose little in FP8, fine-tune, and load or say why not."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pallas_te as te
from examples import finetune
from examples.data import text
from examples.models import pretrained, pretrained_config, pretrained_files
from examples.models.pretrained_files import EMBEDDING, HEAD, Checkpoint
from examples.support import common
from tests.support.pretrained import BOOK, LLAMA3, TINY, TINY_TOKENS, VARIANTS, WORDS, logits, refusal, write


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture(scope="module")
def real():
    try:
        return Checkpoint.open(finetune.MODEL)
    except pretrained_files.DownloadError as error:
        pytest.skip(str(error))


# The expected logits in this file are those of `transformers` 5.27.1, in float32 on a CPU.
@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("llama3", [-2.41437, -1.53362, 1.07886, -1.1439, -1.06229, -0.37008]),
        ("tied", [-1.893, 0.8018, -1.55528, 0.84641, 1.76467, 1.6091]),
        ("mistral", [-2.57319, -1.38557, 1.82223, 1.22091, 0.2136, -2.97378]),
        ("granite", [-0.38054, -0.06627, 1.19411, -2.17962, 0.85186, -1.67291]),
        ("qwen2", [-3.42052, -0.34996, 2.71428, 0.90323, -1.54069, -0.34373]),
        ("qwen3", [0.33898, -0.73551, -0.56359, 2.08444, -0.16752, -2.11269]),
    ],
    ids=list(VARIANTS),
)
@pytest.mark.usefixtures("quick_compiles")
def test_a_random_checkpoint_gives_the_logits_of_transformers(folder, variant, expected):
    write(folder, VARIANTS[variant])
    np.testing.assert_allclose(logits(Checkpoint.open(str(folder)), TINY_TOKENS)[0, -1, :6], expected, atol=1e-4)


def test_the_real_model_gives_the_logits_of_transformers(real):
    start, tokens = real.tokenize("A function that calls itself is said to be recursive.")
    assert [*start, *tokens] == [49, 1517, 338, 6100, 2581, 314, 1137, 288, 325, 35881, 30]
    (found,) = logits(real, tokens[None])
    assert found.argmax(-1).tolist() == [28, 338, 2933, 2179, 24149, 1217, 288, 325, 253, 30, 198]
    column = [13.169, 14.2719, 11.1492, 3.0663, 15.2497, 11.7734, 5.8998, 4.9451, 5.9073, 9.1792, 1.4708]
    np.testing.assert_allclose(found[:, 1000], column, atol=1e-3)


@pytest.mark.exhaustive
def test_the_real_mixture_of_experts_gives_the_logits_of_transformers():
    try:
        granite = Checkpoint.open("ibm-granite/granite-3.1-1b-a400m-instruct")
    except pretrained_files.DownloadError as error:
        pytest.skip(str(error))
    _, tokens = granite.tokenize("A function that calls itself is said to be recursive.")
    (found,) = logits(granite, tokens[None])
    assert found.argmax(-1).tolist() == [444, 688, 8727, 322, 30384, 3823, 372, 526, 18581, 32, 203]
    column = [-3.7198, 9.7009, 8.4537, 9.3994, 8.6659, 8.2319, 9.6536, 8.1227, 10.5073, 8.5096, 9.6786]
    np.testing.assert_allclose(found[:, 1000], column, atol=1e-3)


@pytest.fixture(scope="module")
def real_loss(real):
    """The loss that the command prints by default, for a recipe."""
    tokens = finetune.Tokens.split(real, text.read(None), batch_size=2, length=256, scored=2048)
    assert sum(batch.weights.sum() for batch in tokens.held_out_batches()) == 2048
    params, mesh = pretrained.from_weights(real.config, real.read()), common.make_mesh("xla", 1)
    return functools.cache(lambda recipe: finetune.held_out_loss(real.config, params, recipe, tokens, mesh))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("recipe", "most"), [("current", 0.02), ("rowwise", 0.02), ("block", 0.01)])
def test_fp8_raises_the_real_models_loss_only_a_little(real_loss, recipe, most):
    assert real_loss(None) < 3.5  # Guessing would give 10.8, under every recipe.
    assert real_loss(None) != real_loss(common.RECIPES[recipe]) <= (1 + most) * real_loss(None)


@pytest.mark.exhaustive
def test_nvfp4_raises_the_real_models_loss_less_with_finer_scales(real_loss):
    preset, finer = real_loss(te.NVFP4()), real_loss(te.NVFP4(square_weights=False, four_over_six=True))
    assert real_loss(None) < finer <= 1.14 * real_loss(None) < preset <= 1.22 * real_loss(None)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_model_has_the_tensors_that_were_loaded(folder, tmp_path, variant):
    written = write(folder, VARIANTS[variant] | {"torch_dtype": "bfloat16"}, jnp.bfloat16)
    checkpoint, saved = Checkpoint.open(str(folder)), tmp_path / "saved"
    params = pretrained.from_weights(checkpoint.config, checkpoint.read())
    pretrained_files.claim(saved)
    checkpoint.save(pretrained.to_weights(checkpoint.config, params), saved)
    np.testing.assert_equal(load_file(saved / "model.safetensors"), jax.tree.map(np.float32, written))
    assert Checkpoint.open(str(saved)).config == checkpoint.config
    assert json.loads((saved / "config.json").read_text())["torch_dtype"] == "float32"


def test_shards_and_redundant_tensors_load_as_one_plain_file_does(folder):
    written = write(folder, VARIANTS["tied"])
    stored = written | {HEAD: written[EMBEDDING], "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f4")}
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    np.testing.assert_equal(Checkpoint.open(str(folder)).read(), written)


@pytest.mark.parametrize("saved_as", [b"\xef\xbb\xbfa\nb\n", b"a\r\nb\r\n", b"a\rb\r"], ids=["BOM", "CRLF", "CR"])
def test_a_text_is_read_as_its_editor_showed_it(folder, monkeypatch, saved_as):
    write(folder)
    seen, tokenize = [], Checkpoint.tokenize
    monkeypatch.setattr(Checkpoint, "tokenize", lambda self, text: seen.append(text) or tokenize(self, BOOK))
    finetune.Tokens.split(Checkpoint.open(str(folder)), saved_as, batch_size=2, length=8, scored=20)
    assert seen == ["a\nb\n"]


def test_sequences_open_with_the_models_start_token_and_score_each_held_out_token_once(folder):
    write(folder)
    tokens = finetune.Tokens.split(Checkpoint.open(str(folder)), BOOK.encode(), batch_size=2, length=8, scored=20)
    inputs, targets, weights = map(np.concatenate, zip(*tokens.held_out_batches(), strict=True))
    assert inputs.shape == (4, 8)
    assert (inputs[:, 0] == WORDS.index("<s>")).all()
    assert [WORDS[token] for token in targets[weights > 0]] == BOOK.split()[-20:]
    assert [WORDS[token] for token in inputs[weights > 0]] == BOOK.split()[-21:-1]
    assert len(tokens.corpus.train) == len(BOOK.split()) - 21


@pytest.mark.parametrize(
    ("recipes", "options"),
    [
        (["current"], "--only FP8"),
        (["delayed"], "--recipe delayed --only FP8"),
        (list(common.RECIPES), "--recipe block --devices 2"),
        (["current"], "--only bf16"),
    ],
    ids=["current", "delayed", "every_recipe_on_two_devices", "bf16"],
)
@pytest.mark.exhaustive(unless="current")
@pytest.mark.usefixtures("quick_compiles")
def test_the_command_scores_recipes_fine_tunes_and_saves(folder, tmp_path, capsys, monkeypatch, recipes, options):
    monkeypatch.setattr(common, "RECIPES", {name: common.RECIPES[name] for name in recipes})  # Each takes a compile.
    write(folder, VARIANTS["llama3"])
    (tmp_path / "book.txt").write_text(BOOK)
    paths = f"--model {folder} --text {tmp_path}/book.txt --plot {tmp_path}/loss.csv --save {tmp_path}/tuned"
    finetune.main(f"{paths} --length 16 --steps 30 --learning-rate 0.01 {options}".split())
    output = capsys.readouterr().out
    before = {name: float(loss) for name, loss in re.findall(r"^  (\w+) +([\d.]+)", output, re.MULTILINE)}
    assert list(before) == ["bf16", *recipes]
    for name in recipes:
        assert before["bf16"] != before[name] == pytest.approx(before["bf16"], rel=2**-4)  # E4M3's rounding.
    assert float(re.search(r"Held-out loss: \w+ ([\d.]+)", output)[1]) < before["bf16"] / 10
    tuned = Checkpoint.open(str(tmp_path / "tuned"))
    start, tokens = tuned.tokenize("no play makes jack a dull")
    predicted = logits(tuned, np.concatenate([start, tokens])[None])[0, 1:].argmax(-1)
    assert " ".join(WORDS[token] for token in predicted) == "play makes jack a dull boy"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma".* "llama" or "mistral"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is .*LlamaForCausalLM"),
        ({"attention_bias": True}, "attention_bias is true.* must be false"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu".* "silu"'),
        ({"quantization_config": {"bits": 4}}, "quant_method is missing"),
        ({"model_type": "qwen3", "num_key_value_heads": 4, "use_sliding_window": True}, "use_sliding_window is true"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, 'rope_type is "yarn"'),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor is missing"),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3, "high_freq_factor": 1.0}}, "above low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers is 2.5.* an integer"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads, 4"),
        ({"head_dim": 7}, "head_dim is 7.* even"),
        ({"vocab_size": 8}, "gives token 10, but vocab_size is 8"),
        ({"model_type": "mistral", "num_key_value_heads": 4, "sliding_window": 4}, "--length must be from 2 to 4"),
        ({"sliding_window": 4}, "--length must be from 2 to 4"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model.layers.2.input_layernorm.weight and 8 more"),
        ({"num_hidden_layers": 1}, r"has no use for the tensor model.layers.1.input_layernorm"),
        ({"intermediate_size": 40}, r"gate_proj.weight has shape \(48, 32\), but config.json implies \(40, 32\)"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused(folder, capsys, settings, message):
    write(folder)
    (folder / "config.json").write_text(json.dumps(TINY | settings))
    assert re.search(message, refusal(capsys, folder))


@pytest.mark.filterwarnings("error")
def test_settings_that_leave_the_logits_alone_are_taken_and_unknown_ones_warn():
    inert = {"return_dict": True, "max_length": 20, "unsloth_version": "2024.9", "architectures": ["LLaMAForCausalLM"]}
    expected = pretrained_config.parse(TINY)
    assert pretrained_config.parse(TINY | inert) == expected
    with pytest.warns(UserWarning, match="sets tuned_with, which this example does not know"):
        assert pretrained_config.parse(TINY | {"tuned_with": "a tool"}) == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json: No such file"),
        ("config.json", "[]", "must hold a JSON object"),
        ("tokenizer.json", "{", "cannot read .*tokenizer.json"),
        ("model.safetensors", None, "only safetensors can be read"),
        ("model.safetensors", "cut short", "cannot read .*model.safetensors"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, capsys, file, content, message):
    write(folder)
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    assert re.search(message, refusal(capsys, folder))


def test_integer_weights_are_refused(folder, capsys):
    write(folder, dtype=np.int8)
    assert "is stored as int8" in refusal(capsys, folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model {folder}/absent", "absent is not a folder"),  # No name on the hub looks like this.
        ("--length 65", "--length must be from 2 to 64"),
        ("--length 64", "has 400 tokens, and --length 64 needs at least 650"),
        ("--text {folder}/model.safetensors", "--text must be UTF-8"),
        ("--batch-size 3 --devices 2", "must divide --batch-size"),
        ("--learning-rate nan", "must be a positive number"),
        ("--save {folder}/new", "--save needs --steps"),
        ("--format fp8-block", "--format needs --save"),
        ("--lora 2 --steps 1 --recipe delayed", "a --recipe with no history"),
        ("--prompt jack --new-tokens 63", "--prompt has 2 tokens"),
        ("--mesh tensor=8", "must divide the model's num_key_value_heads"),
        ("--save {folder} --steps 1 --plot {folder}/loss.csv", "is not empty"),
    ],
)
def test_bad_options_are_refused(folder, capsys, options, message):
    write(folder)
    assert message in refusal(capsys, folder, *options.format(folder=folder).split())
