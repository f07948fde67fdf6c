"""Writes the files in this folder, and defines the models that they belong to.

It ran on a CPU, with the code of release 0.1.0:

    git archive 3cddaac | tar x -C RELEASE
    JAX_PLATFORMS=cpu PYTHONPATH=RELEASE python tests/support/released/make.py NEW_FOLDER
"""

import csv
import dataclasses
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import traverse_util

import pallas_te as te
from examples import train_lm
from pallas_te.layers import linen

FOLDER = Path(__file__).parent
PUBLIC_MODULES = ["", ".layers", ".layers.nnx", ".layers.linen", ".sharding", ".emulated"]
FROZEN_RECIPES = {"int8": te.Int8(), "tensor": te.CurrentScaling(), "block": te.BlockScaling(), "mxfp8": te.MXFP8()}
DELAYED_LAYER = linen.Dense(8, recipe=te.DelayedScaling(history=4, margin=1))
DELAYED_OPTIMIZER = te.with_scaling_state(optax.sgd(0.01))
BOOK = b"All work and no play makes Jack a dull boy. " * 50


def serve(parameters, x):
    """One dense layer for each kind of frozen weight."""
    return {
        name: te.dense(x, parameters[name]["kernel"], parameters[name]["bias"], recipe=recipe)
        for name, recipe in FROZEN_RECIPES.items()
    }


@jax.jit
def delayed_step(variables, x):
    """The variables one step later, the layer's output, and the gradient of x."""

    def loss(variables, x):
        y = DELAYED_LAYER.apply(variables, x)
        return (y * y).mean(), y

    (gradients, dx), y = jax.grad(loss, argnums=(0, 1), has_aux=True)(variables, x)
    updates, _ = DELAYED_OPTIMIZER.update(gradients, DELAYED_OPTIMIZER.init(variables), variables)
    return optax.apply_updates(variables, updates), y, dx


def train_language_model(checkpoints, scratch):
    """Runs `examples.train_lm` to step 4 and returns its losses. The model is narrowed, to keep its files small."""
    tiny = train_lm.SIZES["tiny"]
    narrow = dataclasses.replace(tiny, model=dataclasses.replace(tiny.model, width=8, mlp_width=8))
    book, curves = scratch / "book.txt", scratch / "curves.csv"
    book.write_bytes(BOOK)
    options = ["--size=tiny", "--steps=4", "--save-every=2", "--recipe=delayed", "--only=FP8", "--backend=xla"]
    with mock.patch.dict(train_lm.SIZES, tiny=narrow):
        train_lm.main([*options, f"--text={book}", f"--plot={curves}", f"--checkpoint-dir={checkpoints}"])
    return [float(row["FP8"]) for row in csv.DictReader(curves.read_text().splitlines())]


def saved_norms(step_folder):
    """The L2 norm of each array of a saved step, by its path."""
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(step_folder / "default")
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): float(np.linalg.norm(np.asarray(leaf, np.float64)))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def parameters_of(value):
    """The names of a function's or a constructor's parameters, by how they are passed."""
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        parameters = list(inspect.signature(value.__init__).parameters.values())[1:]  # NNX's metaclass hides them.
    elif callable(value):
        parameters = list(inspect.signature(value).parameters.values())
    else:
        return {}
    kinds = {"positional": [], "keyword": [], "variadic": [], "required": []}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            kinds["variadic"].append("*" if parameter.kind == parameter.VAR_POSITIONAL else "**")
            continue
        kinds["keyword" if parameter.kind == parameter.KEYWORD_ONLY else "positional"].append(parameter.name)
        if parameter.default is parameter.empty:
            kinds["required"].append(parameter.name)
    return {kind: names for kind, names in kinds.items() if names}


def public_signatures():
    """The parameters of every public name, and of the `__call__` of every layer."""
    signatures = {}
    for suffix in PUBLIC_MODULES:
        module = importlib.import_module(f"pallas_te{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            signatures[f"{module.__name__}.{name}"] = parameters_of(value)
            if inspect.isclass(value) and inspect.isfunction(value.__call__):
                signatures[f"{module.__name__}.{name}.__call__"] = parameters_of(value.__call__)
    return signatures


def write_signatures(folder):
    lines = [f" {json.dumps(name)}: {json.dumps(kinds)}" for name, kinds in public_signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_frozen(folder):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    # 160 inputs make two blocks of 128, the second one partial. Rows of different sizes give blocks different scales.
    sizes = np.linspace(0.1, 4, 160, dtype=np.float32)[:, None]
    parameters = {name: {"kernel": sizes * normal(160, 8), "bias": normal(8)} for name in FROZEN_RECIPES}
    x = normal(4, 160)
    served = te.freeze(serve, jax.device_put(parameters), x)
    te.save_frozen(folder / "frozen", served)
    kernels = {f"{name}_kernel": served[name]["kernel"].dequantize() for name in FROZEN_RECIPES}
    np.savez_compressed(folder / "frozen_expected.npz", x=x, **kernels, **jax.jit(serve)(served, x))


def write_tuning(folder):
    tuning = importlib.import_module("pallas_te.kernels.tuning")  # Where the release had it.
    case = tuning.Case(1, 256, 512, 1024, "float8_e4m3fn", "float8_e4m3fn", "bfloat16", "fast", False)
    hopper = {
        case: tuning.MatmulConfig(128, 256, 2),
        case._replace(bias=True, scaling="row"): tuning.CUBLASLT,
        case._replace(lhs="float8_e5m2", accumulation="precise", scaling="block"): tuning.MatmulConfig(64, 128, 1, 2),
    }
    blackwell = {
        case._replace(scaling="mx"): tuning.MatmulConfig(128, 256, 2),
        case._replace(rhs_k_first=True): tuning.MatmulConfig(128, 128),
    }
    tuning.store(folder / "tuning.json", "NVIDIA H100 80GB HBM3", hopper)
    tuning.store(folder / "tuning.json", "NVIDIA B200", blackwell)


def write_scaling_state(folder):
    x = np.random.default_rng(0).standard_normal((16, 8), np.float32)
    variables = DELAYED_LAYER.init(jax.random.key(0), x)
    for size in (3, 1):
        variables, _, _ = delayed_step(variables, size * x)
    np.savez_compressed(folder / "delayed.npz", **traverse_util.flatten_dict(variables, sep="/"))
    x = 10 * x  # Larger than the history expects, so the scale decides where it saturates.
    later, y, dx = delayed_step(variables, x)
    (amaxes,), (later_amaxes,) = te.amax_histories(variables).values(), te.amax_histories(later).values()
    np.savez_compressed(folder / "delayed_expected.npz", x=x, y=y, dx=dx, amaxes=amaxes, later_amaxes=later_amaxes)


def write_checkpoint(folder):
    with tempfile.TemporaryDirectory() as scratch:
        losses = train_language_model(folder / "checkpoint", Path(scratch))
    expected = {"losses": losses, "norms_after_step_4": saved_norms(folder / "checkpoint/FP8/4")}
    shutil.rmtree(folder / "checkpoint/FP8/4")  # As if the job had stopped after step 2.
    (folder / "checkpoint_expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    destination.mkdir()
    write_checkpoint(destination)  # First, since the example sets up JAX's devices.
    for write in (write_signatures, write_frozen, write_tuning, write_scaling_state):
        write(destination)
    for marker in destination.rglob("commit_success.txt"):  # Orbax notes the absolute path in these.
        marker.write_text(marker.read_text().replace(str(destination), "."))
