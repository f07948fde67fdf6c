"""The `config.json` of a Llama-family, Qwen or Granite MoE checkpoint.

A setting that is known to change the model, and that this one would not follow, is refused. An unknown one gets a
warning.
"""

import dataclasses
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from examples.support.common import UsageError

# What `transformers` assumes for a setting that the file leaves out, for each `model_type`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "granitemoe": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
# Settings of which one value is implemented. Null counts as that value.
_FIXED = {
    "attention_bias": False,
    "attention_dropout": 0,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "attention_qkv_bias": False,
    "qkv_bias": False,
    "bias": False,
    "qk_norm": False,
    "use_qk_norm": False,
    "use_sliding_window": False,
    "use_mrope": False,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
    "pruned_heads": {},
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "no_rope_layers": None,
    "num_local_experts": None,
    "num_experts": None,
    "quantization": None,
    "compression_config": None,
}
# Settings that have no bearing on the logits.
_INERT = frozenset(
    # Where the file came from, and how its weights were made and stored.
    {"name_or_path", "is_llama_config", "transformers_version", "transformers.js_config", "unsloth_version"}
    | {"unsloth_fixed", "finetuning_task", "tokenizer_class", "task_specific_params", "gradient_checkpointing"}
    | {"dtype", "torch_dtype", "use_bfloat16", "initializer_range", "pretraining_tp", "attn_implementation"}
    | {"router_aux_loss_coef", "output_router_logits", "quantization_config"}
    # What a call returns, and other heads.
    | {"use_cache", "return_dict", "output_attentions", "output_hidden_states", "torchscript", "tf_legacy_loss"}
    | {"id2label", "label2id", "num_labels", "problem_type", "chunk_size_feed_forward", "is_decoder"}
    | {"tie_encoder_decoder", "max_sequence_length"}
    # Generation.
    | {"max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "prefix"}
    | {"temperature", "top_k", "top_p", "typical_p", "diversity_penalty", "repetition_penalty", "length_penalty"}
    | {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences", "bad_words_ids"}
    | {"output_scores", "return_dict_in_generate", "remove_invalid_values", "suppress_tokens", "begin_suppress_tokens"}
)


def _is_inert(name: str) -> bool:
    return name in _INERT or name.startswith("_") or name.endswith("_token_id")


@dataclasses.dataclass(frozen=True)
class Multipliers:
    """Granite's, in terms of a Llama: on the embeddings, the queries, each branch's result and the logits."""

    embedding: float = 1
    query: float = 1
    residual: float = 1
    logits: float = 1


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model. `frequencies` are the rotary embedding's radians per position, for half a head.

    With `experts`, each is `mlp_width` wide, and a token goes to `top_k` of them. Qwen2 has a `qkv_bias`,
    and Qwen3 a `qk_norm`.
    """

    vocabulary: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    epsilon: float
    tied: bool
    longest: int
    frequencies: tuple[float, ...]
    experts: int = 0
    top_k: int = 0
    multipliers: Multipliers = Multipliers()
    qkv_bias: bool = False
    qk_norm: bool = False


def parse(settings: Mapping[str, Any]) -> Config:
    """Raises `UsageError` for a setting that is missing, invalid, or not implemented."""
    # Each setting is removed as it is used, so that what remains is what would have been ignored.
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise _unsupported("model_type", kind, " or ".join(map(json.dumps, _DEFAULTS)))
    rest = _DEFAULTS[kind] | {name: value for name, value in settings.items() if not _is_inert(name)}
    del rest["model_type"]
    architectures, expected = rest.pop("architectures", None), [f"{kind.title()}ForCausalLM"]
    if architectures is not None and json.dumps(architectures).lower() != json.dumps(expected).lower():
        raise _unsupported("architectures", architectures, json.dumps(expected))
    if set(layer_types := rest.pop("layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _unsupported("layer_types", layer_types, "full or sliding attention")

    width, heads = _count(rest, "hidden_size"), _count(rest, "num_attention_heads")
    kv_heads, head_dim = _count(rest, "num_key_value_heads", heads), _count(rest, "head_dim", width // heads)
    if heads % kv_heads:
        raise _unsupported("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {heads}")
    if head_dim % 2:
        raise _unsupported("head_dim", head_dim, "even")
    if not isinstance(tied := rest.pop("tie_word_embeddings", False), bool):
        raise _unsupported("tie_word_embeddings", tied, "true or false")
    granite = _granite(rest, head_dim) if kind == "granitemoe" else {}
    for name, only in _FIXED.items():
        if (value := rest.pop(name, None)) not in (None, only):
            raise _unsupported(name, value, json.dumps(only))
    if kind.startswith("qwen"):  # These count only under `use_sliding_window`, which has been refused.
        rest["sliding_window"] = rest["max_window_layers"] = None
    longest = _count(rest, "max_position_embeddings")
    longest = min(longest, _count(rest, "sliding_window", longest))  # It hides nothing in a sequence that fits inside.
    config = Config(
        vocabulary=_count(rest, "vocab_size"),
        layers=_count(rest, "num_hidden_layers"),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=_count(rest, "intermediate_size"),
        epsilon=_number(rest, "rms_norm_eps", 1e-6),
        tied=tied,
        longest=longest,
        frequencies=_frequencies(rest, head_dim),
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        **granite,
    )
    if unknown := [name for name, value in rest.items() if value is not None]:
        warnings.warn(
            f"config.json sets {', '.join(unknown)}, which this example does not know and ignores. If that changes "
            "the model, its logits here are wrong.",
            stacklevel=2,
        )
    return config


def _granite(rest: dict[str, Any], head_dim: int) -> dict[str, Any]:
    experts, top_k = _count(rest, "num_local_experts", 8), _count(rest, "num_experts_per_tok", 2)
    if top_k > experts:
        raise _unsupported("num_experts_per_tok", top_k, f"at most num_local_experts, {experts}")
    multipliers = Multipliers(
        embedding=_number(rest, "embedding_multiplier", 1),
        query=_number(rest, "attention_multiplier", 1) * math.sqrt(head_dim),  # It replaces 1 / sqrt(head_dim).
        residual=_number(rest, "residual_multiplier", 1),
        logits=1 / _number(rest, "logits_scaling", 1),
    )
    return {"experts": experts, "top_k": top_k, "multipliers": multipliers}


def _frequencies(rest: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    # Version 5 of `transformers` writes `rope_parameters`, and earlier ones `rope_scaling` and `rope_theta`.
    old, new = rest.pop("rope_scaling", None), rest.pop("rope_parameters", None)
    if not isinstance(given := old or new or {}, dict):
        raise _unsupported("rope_scaling" if old else "rope_parameters", given, "an object or null")
    rope = dict(given)
    theta = _number(rope, "rope_theta", _number(rest, "rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= _number(rope, "factor")
    elif kind == "llama3":
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        if high <= low:
            raise _unsupported("high_freq_factor", high, f"above low_freq_factor, {low}")
        # Pairs that turned often within the original context keep their speed, and the slow ones are stretched.
        turns = frequencies * _count(rope, "original_max_position_embeddings") / (2 * math.pi)
        frequencies *= np.interp(turns, (low, high), (1 / _number(rope, "factor"), 1))
    elif kind != "default":
        raise _unsupported("rope_type", kind, '"default", "linear" or "llama3"')
    if names := [name for name, value in rope.items() if value is not None]:  # All of these change the rotation.
        raise UsageError(f"config.json sets {', '.join(names)} for its rotary embedding, which this example lacks")
    return tuple(frequencies.tolist())


def _number(rest: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if (value := rest.pop(name, None)) is None else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _unsupported(name, value, "a positive number")
    return value


def _count(rest: dict[str, Any], name: str, default: int | None = None) -> int:
    if not isinstance(value := _number(rest, name, default), int):
        raise _unsupported(name, value, "an integer")
    return value


def _unsupported(name: str, value: Any, wanted: str) -> UsageError:
    found = "missing" if value is None else json.dumps(value)
    return UsageError(f"config.json: {name} is {found}, and for this example it must be {wanted}")
