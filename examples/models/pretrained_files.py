"""Reading and writing a Llama-family, Qwen or Granite MoE checkpoint in Hugging Face's format.

A folder holds `config.json`, `tokenizer.json`, and `model.safetensors` or an index and its shards.
"""

import dataclasses
import functools
import importlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_te as te
from examples.models import pretrained_config
from examples.models.pretrained_config import Config
from examples.support.common import UsageError

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
ROUTER = "block_sparse_moe.router.layer"
EXPERTS_IN, EXPERTS_OUT = "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"
PROJECTIONS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
_CONFIG, _TOKENIZER, _INDEX = "config.json", "tokenizer.json", "model.safetensors.index.json"
# Not read here, but other programs need them beside a saved model.
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja")
# The rotary frequencies follow from the configuration, and here activations and the cache find their own scales.
_UNUSED = "rotary_emb.inv_freq", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"

# A wide projection is an array (outputs, inputs), and a quantized one a `te.FrozenWeight` (inputs, outputs).
type Weights = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder whose `config.json` describes a model that this example implements. Get one from `open`."""

    folder: Path
    config: Config

    @classmethod
    def open(cls, model: str) -> "Checkpoint":
        """A folder, or else a name on the Hugging Face hub, whose files go to the hub client's cache."""
        if (folder := Path(model).expanduser()).is_dir():
            return cls(folder, pretrained_config.parse(_read_json(folder / _CONFIG)))
        # The configuration comes first, so that a model is refused before its weights are downloaded.
        config = pretrained_config.parse(_read_json(_download(model, _CONFIG) / _CONFIG))
        return cls(_download(model, _CONFIG, _TOKENIZER, _INDEX, "model*.safetensors", *_COMPANIONS), config)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizers = _library("tokenizers")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / _TOKENIZER))
        except Exception as error:  # The library raises a bare `Exception`.
            raise UsageError(f"cannot read {self.folder / _TOKENIZER}: {error}") from error
        # The file may ask for padding or truncation, which would silently change the text.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def detokenize(self, tokens: np.ndarray) -> str:
        """The text, up to any token that ends a sequence."""
        ends = np.isin(tokens, _read_json(self.folder / _CONFIG).get("eos_token_id", []))
        return self._tokenizer.decode(tokens[: ends.argmax() if ends.any() else None].tolist())

    def tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens with which the model expects every sequence to start, if any, and the tokens of `text`."""
        tokenizer = self._tokenizer
        marked, plain = (list(tokenizer.encode("a", add_special_tokens=add).ids) for add in (True, False))
        start = np.array(marked[: marked.index(plain[0])] if plain else [], np.int32)
        tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
        if (largest := max(start.max(initial=0), tokens.max(initial=0))) >= self.config.vocabulary:
            raise UsageError(f"{_TOKENIZER} gives token {largest}, but vocab_size is {self.config.vocabulary}")
        return start, tokens

    def read(self) -> Weights:
        """Exactly the tensors of `shapes(config)`, as they are stored, in the host's memory."""
        _library("safetensors")
        try:
            stored = te.read_safetensors(self.folder, lambda *_: jax.devices("cpu")[0])
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the model: {error}") from error
        weights = {name: jax.device_get(x) for name, x in stored.items() if not name.endswith(_UNUSED)}
        if self.config.tied and HEAD in weights:
            head = weights.pop(HEAD)
            if not np.array_equal(head, weights.setdefault(EMBEDDING, head)):
                raise UsageError(f"tie_word_embeddings is true, but {HEAD} differs from {EMBEDDING}; set it to false")
        wanted = shapes(self.config)
        for problem, names in (("lacks", wanted.keys() - weights), ("has no use for", weights.keys() - wanted)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UsageError(f"the model in {self.folder} {problem} the tensor {min(names)}{more}")
        for name, shape in wanted.items():
            weight = weights[name]
            if (found := weight.shape[::-1] if isinstance(weight, te.FrozenWeight) else weight.shape) != shape:
                raise UsageError(f"{name} has shape {found}, but {_CONFIG} implies {shape}")
            if weight.dtype.name not in ("bfloat16", "float16", "float32"):
                raise UsageError(f"{name} is stored as {weight.dtype}, and only FP8 and wider floats can be read")
        return weights

    def save(self, weights: Weights, folder: Path, quant_method: str | None = None) -> None:
        """Writes this model with other weights."""
        settings, dtype = _read_json(self.folder / _CONFIG), weights[NORM].dtype.name
        settings |= {name: dtype for name in ("dtype", "torch_dtype") if name in settings}
        te.write_safetensors(folder, weights, settings, quant_method=quant_method)
        for name in (_TOKENIZER, *_COMPANIONS):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The name and the shape of each tensor. A projection is stored as (outputs, inputs)."""
    width, queries, keys = config.width, config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
    }
    if config.qk_norm:
        layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = (config.head_dim,)
    if config.qkv_bias:
        layer |= {f"self_attn.{x}_proj.bias": (size,) for x, size in zip("qkv", (queries, keys, keys), strict=True)}
    if config.experts:
        layer[ROUTER] = config.experts, width
        layer[EXPERTS_IN] = config.experts, 2 * config.mlp_width, width
        layer[EXPERTS_OUT] = config.experts, width, config.mlp_width
    else:
        layer["mlp.gate_proj"] = layer["mlp.up_proj"] = config.mlp_width, width
        layer["mlp.down_proj"] = width, config.mlp_width
    tables = dict.fromkeys((EMBEDDING,) if config.tied else (EMBEDDING, HEAD), (config.vocabulary, width))
    layers = {layer_tensor(index, part): shape for index in range(config.layers) for part, shape in layer.items()}
    return tables | layers | {NORM: (width,)}


def layer_tensor(index: int, part: str) -> str:
    """The name of a layer's tensor."""
    return f"model.layers.{index}.{part}{'' if part.endswith('.bias') else '.weight'}"


def claim(folder: Path) -> None:
    """Makes a folder for `Checkpoint.save`. Call it before training, so that a bad path does not cost a run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"--save {folder} is not empty; name a new folder")
    except OSError as error:
        raise UsageError(f"cannot use --save {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write to --save {folder}")


class DownloadError(UsageError):
    """The hub has no such model, refuses it, or cannot be reached."""


def _download(name: str, *patterns: str) -> Path:
    hub = _library("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Which errors a broken connection raises depends on the client's HTTP library.
        raise DownloadError(f"--model {name} is not a folder, and cannot be downloaded: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return content


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"this example needs {name.partition('.')[0]}: pip install '.[examples]'") from error
