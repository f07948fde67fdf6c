"""Tiny checkpoints in Hugging Face's format, and what the pretrained example makes of them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from examples import finetune
from examples.models import pretrained, pretrained_files
from examples.models.pretrained_files import Checkpoint

WORDS = ["<s>", "all", "work", "and", "no", "play", "makes", "jack", "a", "dull", "boy"]
BOOK = "all work and no play makes jack a dull boy " * 40
TINY = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
# With heads of 16, these put some frequencies in each of Llama 3's three bands.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama3": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 0.01,
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
    },
    "tied": {"tie_word_embeddings": True},
    "mistral": {
        "model_type": "mistral",
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0},
    },
    "granite": {
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "attention_multiplier": 8**-0.5 / 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
    },
    "qwen2": {"model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 4, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16, "max_window_layers": 2},
}
TINY_TOKENS = np.arange(24)[None] * 7 % 16


def write(folder, settings=None, dtype=np.float32):
    """A checkpoint of random weights, from NumPy's one generator whose stream never changes."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY | (settings or {})))
    random = np.random.RandomState(0)
    weights = {
        name: (random.normal(1, 0.3, shape) if len(shape) == 1 else random.normal(0, 0.25, shape)).astype(dtype)
        for name, shape in sorted(pretrained_files.shapes(Checkpoint.open(str(folder)).config).items())
    }
    save_file(weights, folder / "model.safetensors")
    sequence = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": sequence,
            "pair": [*sequence, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<s>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return weights


def logits(checkpoint, tokens):
    """In float32, with no recipe."""
    model = nnx.eval_shape(lambda: pretrained.Llama(checkpoint.config, None, nnx.Rngs(0), dtype=jnp.float32))
    params = pretrained.from_weights(checkpoint.config, checkpoint.read())
    return np.asarray(jax.jit(lambda params: nnx.merge(nnx.graphdef(model), params)(tokens))(params))


def refusal(capsys, folder, *options):
    """The message with which the command stops."""
    (book := folder.parent / "book.txt").write_text(BOOK)
    with pytest.raises(SystemExit, match="2"):
        finetune.main(["--model", str(folder), "--text", str(book), "--length", "8", "--steps", "0", *options])
    return capsys.readouterr().err.splitlines()[-1]
