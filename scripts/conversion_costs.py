"""What `convert_function` costs: the time that it adds to tracing, and its traffic beside the other ways in."""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import pallas_te as te
from pallas_te import layers, offline
from pallas_te.harness import models
from pallas_te.kernels.target import Chip
from pallas_te.offline import traffic

TOKENS, HIDDEN, INTERMEDIATE, HEADS, LAYERS = 8192, 4096, 14336, 32, 32
X = jax.ShapeDtypeStruct((1, TOKENS, HIDDEN), jnp.bfloat16)
KEY = jax.random.key(0)


class FlaxModel(nn.Module):
    """Llama-3-8B's 32 layers from Flax's own modules, unrolled."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(HEADS, jnp.bfloat16, use_bias=False)(nn.RMSNorm(dtype=x.dtype)(x))
            x += models.Block(models.BF16, INTERMEDIATE, jnp.float32)(x)
        return x


def plain_model(parameters: Any, x: jax.Array) -> jax.Array:
    """The same in plain `jnp`, which traces fastest, so that conversion adds the largest share."""

    def norm(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6)

    for layer in jax.tree.map(lambda w: w.astype(jnp.bfloat16), parameters):
        normalized = norm(x)
        q, k, v = ((normalized @ layer[name]).reshape(1, TOKENS, HEADS, -1) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
        normalized = norm(x)
        x += (jax.nn.silu(normalized @ layer["gate"]) * (normalized @ layer["up"])) @ layer["down"]
    return x


def plain_parameters() -> Any:
    shapes = dict.fromkeys(("q", "k", "v", "out"), (HIDDEN, HIDDEN))
    shapes |= {"gate": (HIDDEN, INTERMEDIATE), "up": (HIDDEN, INTERMEDIATE), "down": (INTERMEDIATE, HIDDEN)}
    return [{name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}] * LAYERS


def forward(model: Callable[..., Any], parameters: Any, x: jax.Array) -> jax.Array:
    return model(parameters, x).sum()


def gradient(model: Callable[..., Any], parameters: Any, x: jax.Array) -> Any:
    return jax.grad(forward, 1)(model, parameters, x)


def training_step(model: Callable[..., Any], parameters: Any, x: jax.Array) -> Any:
    optimizer = optax.adamw(1e-3)
    updates, state = optimizer.update(gradient(model, parameters, x), optimizer.init(parameters), parameters)
    return optax.apply_updates(parameters, updates), state


def seconds_to_trace(program: Callable[..., Any], model: Callable[..., Any], parameters: Any) -> float:
    """The median CPU time of five traces, each with JAX's caches empty."""
    times = []
    for _ in range(5):
        jax.clear_caches()
        gc.collect()
        start = time.process_time()
        jax.jit(functools.partial(program, model)).trace(parameters, X)
        times.append(time.process_time() - start)
    return statistics.median(times)


def print_tracing_times(chip: Chip) -> None:
    """For a GPU, so the kernels' bodies are traced too."""
    flax_model, mesh = FlaxModel(), offline.gpu_mesh(jax.sharding.AxisType.Auto, chip).abstract_mesh
    cases: dict[str, tuple[Callable[..., Any], Any]] = {
        "Flax": (flax_model.apply, jax.eval_shape(flax_model.init, KEY, X)),
        "plain jnp": (plain_model, plain_parameters()),
    }
    for name, (model, parameters) in cases.items():
        for program in (training_step, gradient, forward):
            with jax.sharding.use_abstract_mesh(mesh):
                before = seconds_to_trace(program, model, parameters)
                after = seconds_to_trace(program, te.convert_function(model), parameters)
            print(f"{name}, {program.__name__}: {before:.2f} s, converted {after:.2f} s, ratio {after / before:.1f}")


def print_traffic(chip: Chip) -> None:
    """A Llama-3-8B MLP block, forward and backward."""
    stock = models.Block(models.BF16, INTERMEDIATE)
    variables = jax.eval_shape(stock.init, KEY, X)
    ways: dict[str, tuple[Callable[..., Any], Any]] = {"bf16": (stock.apply, variables)}
    for name, recipe in (("current", te.CurrentScaling()), ("block", te.BlockScaling())):
        ours = models.Block(models.OURS if name == "current" else f"{models.OURS}, {name}", INTERMEDIATE)
        ways[f"layers, {name}"] = ours.apply, jax.eval_shape(ours.init, KEY, X)
        ways[f"convert, {name}"] = layers.convert(stock, recipe).apply, variables
        ways[f"convert_function, {name}"] = te.convert_function(stock.apply, recipe), variables
    for name, (apply, variables) in ways.items():
        compiled = offline.compile_for_gpu(functools.partial(_step, apply), variables, X, X, chip=chip)
        print(
            f"{name}: {traffic.mib_moved(compiled):,.0f} MiB in {len(traffic.launches(compiled))} launches", flush=True
        )


def _step(apply: Callable[..., Any], variables: Any, x: jax.Array, dy: jax.Array) -> Any:
    y, pullback = jax.vjp(apply, variables, x)
    return y, pullback(dy)


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("tracing", "traffic"))
    parser.add_argument("--chip", choices=("hopper", "blackwell"), default="hopper")
    options = parser.parse_args()
    (print_tracing_times if options.what == "tracing" else print_traffic)(options.chip)


if __name__ == "__main__":
    main()
