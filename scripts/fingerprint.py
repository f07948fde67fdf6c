"""Prints what a refactoring must not change, one line a program. Run it on two commits, and diff the outputs.

`cpu` hashes each program's results and gradients. `gpu` compiles for H100s and B200s without one, and prints a hash
of the kernels (their PTX, in training on one device), the bytes moved,
the launches and the collectives.
"""

import argparse
import collections
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import AxisType, NamedSharding

import pallas_te as te
from pallas_te import offline
from pallas_te.layers import linen
from pallas_te.offline import machine_code, traffic, wire

_ROWS = te.Quantizer(te.Int(8), "row")
_REUSING = te.Matmul(_ROWS, _ROWS, reuse_codes=True)
_NOISY = te.Quantizer(te.E5M2, rounding="stochastic")
_CLIPPED = te.Quantizer(te.Int(4), clip_gradient=True, power_of_two=True)
PRESETS = {
    "current": te.CurrentScaling(),
    "delayed": te.DelayedScaling(history=4),
    "rowwise": te.RowwiseScaling(),
    "block": te.BlockScaling(),
    "mxfp8": te.MXFP8(),
    "nvfp4": te.NVFP4(),
    "int8": te.Int8(stochastic=True),
    "recast": te.CurrentScaling(recast=True),
}
RECIPES = PRESETS | {
    "none": None,
    "stochastic": te.Recipe(te.CurrentScaling().forward, te.Matmul(_NOISY, _NOISY), te.Matmul(_NOISY, _NOISY)),
    "reused codes": te.Recipe(te.Matmul(_ROWS, _ROWS), _REUSING, _REUSING),
    "clipped": te.Recipe(te.Matmul(_CLIPPED, _CLIPPED, fake=True), None, None),
}
_MESH = {"data": 2, "model": 2}
# FSDP over "data", with tensor and sequence parallelism over "model".
_STREAM = P("data", "model")
_SPECS = {"wi_kernel": P("data", None, "model"), "wo_kernel": P("model", "data"), "wi_bias": P(None, "model")}


class Program(NamedTuple):
    """A function, its arguments, and the kind of mesh that they are split over, if any."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    axis_type: AxisType | None = None


def _random(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), jnp.bfloat16)


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(*arguments: Any) -> Any:
        y, pullback = jax.vjp(function, *arguments)
        return y, pullback(y * y)

    return step


def _mlp(recipe: te.Recipe | None, x: jax.Array) -> tuple[Callable[..., Any], Any]:
    model = linen.LayerNormMLP(2 * x.shape[-1], "swiglu", "rms", recipe=recipe, dtype=x.dtype)
    with te.backend("xla"):
        variables = jax.jit(model.init)(jax.random.key(0), x)
    return lambda variables, x: model.apply(variables, x, rngs={"rounding": jax.random.key(1)}), variables


def _two_steps(apply: Callable[..., Any], variables: Any, x: jax.Array) -> Any:
    optimizer = te.with_scaling_state(optax.sgd(1e-3))
    _, (gradients, _) = _with_gradients(apply)(variables, x)
    updates, _ = optimizer.update(gradients, optimizer.init(variables), variables)
    return _with_gradients(apply)(optax.apply_updates(variables, updates), x)


def _cast_ahead(recipe: te.Recipe, apply: Callable[..., Any], variables: Any, x: jax.Array) -> Any:
    codes = te.cast_weights(jax.lax.stop_gradient(variables), recipe=recipe)
    return apply(te.with_cast_weights(variables, codes), x)


def _frozen(apply: Callable[..., Any], variables: Any, x: jax.Array) -> Any:
    return apply(te.freeze(apply, variables, x), x)


def _manual(recipe: te.Recipe | None, variables: Any, x: jax.Array) -> jax.Array:
    axes: dict[str, Any] = {"tensor_axes": "model", "fsdp_axes": "data", "sequence_parallel": True}
    options: dict[str, Any] = {"norm": "rms", "activation": "swiglu", "recipe": recipe, "key": jax.random.key(1)}
    return te.parallel_mlp(x, **variables["params"], **axes, **options)


def mlp_programs(recipes: Iterable[str], size: int) -> Iterator[Program]:
    """An MLP block under each recipe: trained, served, and split in each way."""
    x = _random(2, size, size)
    for name in recipes:
        recipe = RECIPES[name]
        apply, variables = _mlp(recipe, x)
        arguments, step = (variables, x), _with_gradients(apply)
        yield Program(f"{name} mlp", step, arguments)
        yield Program(f"{name} mlp, inference", apply, arguments)
        yield Program(f"{name} mlp, explicit", step, arguments, AxisType.Explicit)
        yield Program(f"{name} mlp, auto", step, arguments, AxisType.Auto)
        if name == "delayed":
            yield Program(f"{name} mlp, second step", functools.partial(_two_steps, apply), arguments)
        else:
            manual = _with_gradients(functools.partial(_manual, recipe))
            yield Program(f"{name} mlp, manual", manual, arguments, AxisType.Auto)
        if recipe and name in ("current", "block", "mxfp8"):
            ahead = _with_gradients(functools.partial(_cast_ahead, recipe, apply))
            yield Program(f"{name} mlp, cast ahead", ahead, arguments)
            yield Program(f"{name} mlp, frozen", functools.partial(_frozen, apply), arguments)


def op_programs() -> Iterator[Program]:
    """The ops that an MLP block does not reach."""
    x, kernel, key = _random(3, 40, 100), _random(3, 72, 100), jax.random.key(2)
    for name, recipe in RECIPES.items():
        if name != "delayed":
            einsum = functools.partial(te.einsum, "bmk,bnk->bnm", recipe=recipe, key=key)
            yield Program(f"{name} einsum", _with_gradients(einsum), (x, kernel))
    for name in ("current", "rowwise", "block", "mxfp8"):
        quantizer = PRESETS[name].quantizers[0]
        yield Program(f"{name} quantize", functools.partial(te.quantize, format=quantizer), (x,))
        yield Program(f"{name} norm", functools.partial(te.layer_norm, quantizer=quantizer), (x, x[0, 0]))
    for name, bound in (("scalar", 2.0), ("row", 1 + abs(x[..., :1])), ("channel", 1 + abs(x[0, 0]))):
        dense = functools.partial(te.dense, recipe=te.Int8(), lhs_bound=bound)
        yield Program(f"{name} bound", _with_gradients(dense), (x, kernel[0].T))


def _shardings(program: Program, mesh: Any) -> Any:
    variables, _ = program.arguments
    specs = jax.tree.map_with_path(lambda path, _: _SPECS.get(path[-1].key, P()), variables), _STREAM
    return jax.tree.map(functools.partial(NamedSharding, mesh), specs)


def _hash(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:12]


def on_cpu(program: Program) -> str:
    """A hash of each of its results."""
    if program.axis_type is None:
        results = jax.jit(program.function)(*program.arguments)
    else:
        mesh = jax.make_mesh(tuple(_MESH.values()), tuple(_MESH), (program.axis_type,) * len(_MESH))
        with jax.set_mesh(mesh):
            results = jax.jit(program.function)(*jax.device_put(program.arguments, _shardings(program, mesh)))
    return " ".join(_hash([np.asarray(result).tobytes()])[:6] for result in jax.tree.leaves(results))


def _instructions(kernel: machine_code.CompiledKernel) -> str:
    """Its PTX, without source locations, and without the number that Mosaic gives each kernel of a process."""
    ptx = re.sub(r"(?m)^\s*(\.loc|\.file|\$L__tmp|//).*\n", "", kernel.ptx.partition(".section")[0])
    return re.sub(rf"{kernel.name}_\d+", kernel.name, ptx)


def for_gpu(program: Program, chip: Any) -> str:
    """What its compiled form launches, moves and sends."""
    arguments, mesh = program.arguments, None
    if program.axis_type is not None:
        mesh = offline.gpu_mesh(program.axis_type, chip, **_MESH)
        arguments = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            arguments,
            _shardings(program, mesh),
        )
    if program.name.endswith("mlp"):  # Dumping a kernel takes seconds, and the other programs have much the same.
        compiled, kernels = machine_code.compile_with_kernels(program.function, *arguments, sass=False, chip=chip)
        code = list(map(_instructions, kernels))
    else:
        compiled = offline.compile_for_gpu(program.function, *arguments, chip=chip, mesh=mesh)
        code = [launch.kernel for launch in traffic.launches(compiled) if launch.kernel]
    launches, sent = traffic.launches(compiled), collections.Counter[str]()
    for collective in wire.collectives(compiled):
        sent[f"{collective.kind} {collective.operand.dtype}"] += collective.operand.bytes
    moved = sum(launch.bytes for launch in launches)
    digest = _hash(text.encode() for text in sorted(code))
    return f"kernels {digest}, {moved} bytes in {len(launches)} launches, sends {dict(sorted(sent.items()))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["cpu", "gpu"])
    parser.add_argument("--only", default="", metavar="REGEX", help="take the programs whose name has a match")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)

    lines: list[tuple[str, Callable[[], str]]] = []
    if options.where == "cpu":
        # At 96, shards cut through blocks of 128.
        programs = [*mlp_programs(RECIPES, 96), *op_programs()]
        lines += [(program.name, functools.partial(on_cpu, program)) for program in programs]
    else:
        only_blackwell = {"mxfp8", "nvfp4"}
        by_chip = {"hopper": PRESETS.keys() - only_blackwell, "blackwell": {"current", "block", *only_blackwell}}
        for chip, recipes in by_chip.items():
            for program in mlp_programs(sorted(recipes), 512):
                if chip == "hopper" or program.axis_type != AxisType.Auto:  # That would need a process of its own.
                    lines.append((f"{chip} {program.name}", functools.partial(for_gpu, program, chip)))
    for name, describe in lines:
        if re.search(options.only, name):
            print(f"{name}: {describe()}", flush=True)


if __name__ == "__main__":
    main()
