"""Fine-tunes a Llama-family, Qwen or Granite MoE model from Hugging Face, in bf16 or FP8, whole or with adapters."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import jax
import numpy as np
from jax.sharding import Mesh

import pallas_te as te
from examples.data import text
from examples.data.tokens import Tokens
from examples.models import pretrained, pretrained_files, pretrained_fp8
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import Checkpoint
from examples.support import adapters, common, generation, layout, tuning
from examples.support.common import user_path
from examples.support.tuning import Job, Tuned, held_out_loss

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, common.integer_from(1)
    add("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub (default: %(default)s)")
    add(
        "--text",
        type=user_path,
        help="the file to learn (default: the language reference that ships with Python)",
    )
    add("--steps", type=common.integer_from(0), default=20, help="0 only prints the losses (default: %(default)s)")
    add("--learning-rate", type=_rate, help="at its peak (default: 1e-4, or 1e-3 with --lora)")
    add("--lora", type=count, metavar="RANK", help="train only adapters of this rank, over frozen weights")
    add("--batch-size", type=count, default=2, help="sequences on all devices together (default: %(default)s)")
    add("--length", type=count, default=256, help="tokens in a sequence (default: %(default)s)")
    add("--held-out", type=count, default=2048, metavar="TOKENS", help="scored at the text's end (default: 2048)")
    add(
        "--save",
        type=user_path,
        metavar="FOLDER",
        help="write the quantized run's model, or that of --only, for --model",
    )
    add("--format", choices=("float32", *pretrained_fp8.FORMATS), help="of what --save writes (default: float32)")
    add("--prompt", help="print how the model of the quantized run, or of --only, continues this text")
    add("--new-tokens", type=count, default=48, help="the most that follow --prompt (default: %(default)s)")
    add(
        "--mesh", type=layout.parse, help="such as fsdp=4,tensor=2, to split the model; --devices N is short for data=N"
    )
    common.add_options(parser, plot="finetune.png")
    return parser


def _compare_recipes(config: Config, params: Any, tokens: Tokens, mesh: Mesh) -> None:
    print("Held-out loss as loaded, in nats per token:", flush=True)
    baseline = held_out_loss(config, params, None, tokens, mesh)
    print(f"  {'bf16':<8} {baseline:.4f}", flush=True)
    for name, recipe in common.RECIPES.items():
        loss = held_out_loss(config, params, recipe, tokens, mesh)
        note = "  (no history yet, so it scales as current does)" if recipe.history else ""
        print(f"  {name:<8} {loss:.4f}  {loss / baseline - 1:+.2%}{note}", flush=True)


def _save(job: Job, tuned: Tuned) -> None:
    """Float32 keeps every update, whereas bf16 would round small ones away."""
    options, config, weights = job.options, job.checkpoint.config, tuned.weights()
    if options.format not in pretrained_fp8.FORMATS:
        job.checkpoint.save(weights, options.save)
        return
    with jax.set_mesh(None):
        weights = pretrained_fp8.quantized(config, weights, options.format)
    if method := pretrained_fp8.quant_method(config, options.format):
        print(f"This model's sizes are not all multiples of 128, so its blocks are saved as {method} names them")
    job.checkpoint.save(weights, options.save, method)
    saved = tuning.load(job, Checkpoint.open(str(options.save)).read(), pretrained_fp8.FORMATS[options.format])
    print(f"As saved, its held-out loss is {adapters.held_out_loss(saved, job.tokens.held_out_batches()):.4f}")


def _prompt(options: argparse.Namespace, checkpoint: Checkpoint) -> np.ndarray | None:
    if options.prompt is None:
        return None
    tokens, most = np.concatenate(checkpoint.tokenize(options.prompt)), checkpoint.config.longest - options.new_tokens
    if not 0 < len(tokens) <= most:
        raise common.UsageError(
            f"--prompt has {len(tokens)} tokens, and beside --new-tokens it must have from 1 to {most}"
        )
    return tokens


def _print_sample(job: Job, model: pretrained.Llama, prompt: np.ndarray) -> None:
    tokens = generation.continue_prompt(model, prompt, job.options.new_tokens)
    print(f"Prompt: {job.options.prompt}\nSample: {job.checkpoint.detokenize(tokens)}", flush=True)


def _fine_tune(job: Job, prompt: np.ndarray | None) -> None:
    options, curves, held_out = job.options, {}, []
    for name, recipe in common.runs(options).items():
        tuned = (tuning.train_adapters if options.lora else tuning.train_whole)(name, job, recipe)
        curves[name] = tuned.losses
        held_out.append(f"{name} {tuned.held_out:.4f}")
        if options.save and name == (options.only or common.quantized_run(options)):
            _save(job, tuned)
            print(f"Saved the {name} run's model to {options.save}")
        if prompt is not None and name == (options.only or common.quantized_run(options)):
            _print_sample(job, tuned.model, prompt)
        del tuned  # The next run needs the room.
    summary = f"Held-out loss: {', '.join(held_out)} nats per token"
    print(summary)
    common.save_curves(options.plot, curves, summary)
    print(f"Saved the loss curves to {options.plot}")


def _check_options(options: argparse.Namespace) -> None:
    conflicts = {
        "--save needs --steps of 1 or more": options.save and not options.steps,
        "--lora needs --steps of 1 or more": options.lora and not options.steps,
        "--format needs --save": options.format and not options.save,
        "--lora freezes the weights, so it takes a --recipe with no history": options.lora
        and options.recipe == "delayed",
        "give --mesh or --devices, not both: --devices N is short for --mesh data=N": options.mesh
        and options.devices != 1,
    }
    for message, holds in conflicts.items():
        if holds:
            raise common.UsageError(message)


def _check_model(options: argparse.Namespace, config: Config, mesh: Mesh) -> None:
    if config.experts and options.format in pretrained_fp8.FORMATS:
        raise common.UsageError("Granite stores all its experts as one tensor, which --format cannot quantize")
    if layout.EXPERT_AXIS in mesh.shape and not config.experts:
        raise common.UsageError(f"the mesh's {layout.EXPERT_AXIS} axis needs a model with experts")
    for axis, what, size in (
        (layout.FSDP_AXIS, "hidden_size", config.width),
        (layout.TENSOR_AXIS, "num_key_value_heads", config.kv_heads),
        (layout.TENSOR_AXIS, "intermediate_size", config.mlp_width),
        (layout.TENSOR_AXIS, "vocab_size", config.vocabulary),
        (layout.EXPERT_AXIS, "num_local_experts", config.experts),
    ):
        layout.check_divides(mesh.shape, (axis,), f"the model's {what}", size)


def _run(options: argparse.Namespace) -> None:
    _check_options(options)
    mesh = common.make_mesh(options.backend, options.mesh or options.devices)
    layout.check_divides(mesh.shape, layout.BATCH_AXES, "--batch-size", options.batch_size)
    content = text.read(options.text)
    if options.steps:
        options.plot = common.curves_path(options.plot)
    if options.save:
        pretrained_files.claim(options.save)
    checkpoint = Checkpoint.open(options.model)
    config, prompt = checkpoint.config, _prompt(options, checkpoint)
    _check_model(options, config, mesh)
    tokens = Tokens.split(checkpoint, content, options.batch_size, options.length, options.held_out)
    job = Job(options, checkpoint, checkpoint.read(), tokens, mesh)

    has_codes, count = pretrained_fp8.is_quantized(job.weights), sum(math.prod(x.shape) for x in job.weights.values())
    print(f"Back end: {common.describe_backend(options.backend, mesh)}")
    print(f"Model: {config.layers} x {config.width} wide, {count:,} parameters{', stored quantized' * has_codes}")
    print(f"Text: {len(tokens.corpus.train):,} tokens to train on, {len(tokens.corpus.held_out) - 1:,} to score")
    with te.backend(options.backend), jax.set_mesh(mesh):
        if not options.lora:
            _compare_recipes(config, pretrained.from_weights(config, job.weights), tokens, mesh)
        if options.steps:
            runs = common.describe_runs(options)
            if has_codes and options.lora:
                runs = runs.replace(f"{options.recipe} scaling", "the stored codes")
            print(f"Runs: {runs}")
            print(f"Each run: {options.steps} steps of {options.batch_size} x {options.length} tokens", flush=True)
            _fine_tune(job, prompt)
        elif prompt is not None:
            recipe = None if options.only == "bf16" else common.RECIPES[options.recipe]
            if recipe and recipe.history:  # A frozen weight has no use for one.
                recipe = te.CurrentScaling()
            _print_sample(job, tuning.load(job, job.weights, recipe), prompt)


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except common.UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
