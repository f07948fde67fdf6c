"""Reading and writing a Llama-family or Granite MoE checkpoint in Hugging Face's format.

A folder holds `config.json`, `tokenizer.json`, and `model.safetensors` or an index and its shards.
"""

import dataclasses
import importlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from examples.models import pretrained_config
from examples.models.pretrained_config import Config
from examples.support.common import UsageError

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
ROUTER = "block_sparse_moe.router.layer"
EXPERTS_IN, EXPERTS_OUT = "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"
_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Not read here, but other programs need them beside a saved model.
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja")

type Weights = Mapping[str, np.ndarray]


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

    def tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens with which the model expects every sequence to start, if any, and the tokens of `text`."""
        tokenizers = _library("tokenizers")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / _TOKENIZER))
        except Exception as error:  # The library raises a bare `Exception`.
            raise UsageError(f"cannot read {self.folder / _TOKENIZER}: {error}") from error
        # The file may ask for padding or truncation, which would silently change the text.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        marked, plain = (list(tokenizer.encode("a", add_special_tokens=add).ids) for add in (True, False))
        start = np.array(marked[: marked.index(plain[0])] if plain else [], np.int32)
        tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
        if (largest := max(start.max(initial=0), tokens.max(initial=0))) >= self.config.vocabulary:
            raise UsageError(f"{_TOKENIZER} gives token {largest}, but vocab_size is {self.config.vocabulary}")
        return start, tokens

    def read(self) -> Weights:
        """Exactly the tensors of `shapes(config)`, in their stored dtypes."""
        weights: dict[str, np.ndarray] = {}
        for file in self._weight_files():
            weights |= _read_tensors(file)
        # Older checkpoints store the rotary frequencies, which follow from the configuration.
        weights = {name: value for name, value in weights.items() if not name.endswith("rotary_emb.inv_freq")}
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
            if weights[name].shape != shape:
                raise UsageError(f"{name} has shape {weights[name].shape}, but {_CONFIG} implies {shape}")
        return weights

    def save(self, weights: Weights, folder: Path) -> None:
        """Writes this model with other weights, in float32: bfloat16 would round small updates away."""
        tensors = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
        _library("safetensors.numpy").save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
        for name in (_TOKENIZER, *_COMPANIONS):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
        settings = _read_json(self.folder / _CONFIG)
        settings |= {name: "float32" for name in ("dtype", "torch_dtype") if name in settings}
        (folder / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n")  # Last: without it, nothing loads.

    def _weight_files(self) -> list[Path]:
        if (self.folder / _WEIGHTS).exists():
            return [self.folder / _WEIGHTS]
        if not (self.folder / _INDEX).exists():
            raise UsageError(f"{self.folder} has neither {_WEIGHTS} nor {_INDEX}; only safetensors can be read")
        files = _read_json(self.folder / _INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(n, str) and Path(n).name == n for n in files.values()):
            raise UsageError(f"{self.folder / _INDEX} must have a weight_map from tensors to files in its folder")
        return [self.folder / name for name in sorted(set(files.values()))]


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
    return f"model.layers.{index}.{part}.weight"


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


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    safetensors = _library("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32"):
                    raise UsageError(f"{name} is stored as {dtype}, and only BF16, F16 and F32 can be read")
            return {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"this example needs {name.partition('.')[0]}: pip install '.[examples]'") from error
