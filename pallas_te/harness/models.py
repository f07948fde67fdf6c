"""A Llama-style MLP block in pallas_te and in its peers, and a training step of each."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_te.harness.inputs import History, Random
from pallas_te.harness.recipes import RECIPES, lacks
from pallas_te.kernels.matmul import cublaslt
from pallas_te.kernels.target import Chip
from pallas_te.layers import linen
from pallas_te.numerics import scaling
from pallas_te.numerics.delayed import history
from pallas_te.numerics.formats import E4M3, E5M2, Format
from pallas_te.numerics.presets import CurrentScaling

OURS, BF16, XLA_FP8, FLAX_FP8 = "pallas_te", "XLA bf16", "XLA FP8", "Flax fp8_ops"
RECAST = "pallas_te, recast"
OUR_RECIPES = {OURS: RECIPES["current"], RECAST: CurrentScaling(recast=True)} | {
    f"{OURS}, {name}": recipe for name, recipe in RECIPES.items() if name != "current"
}

type Scaled = tuple[jax.Array, jax.Array]


def _cublaslt_dot(lhs: Scaled, rhs: Scaled, axes: tuple[int, int], precise: bool) -> jax.Array:
    """Multiplies two `(codes, scale_inv)` over these axes, in one FP8 call with a bf16 result."""
    a, b = (jnp.moveaxis(codes, axis, 1)[None] for (codes, _), axis in zip((lhs, rhs), axes, strict=True))
    return cublaslt.matmul(a, b, lhs[1], rhs[1], None, np.dtype(jnp.bfloat16), "precise" if precise else "fast")[0]


def _quantize(x: jax.Array, format: Format) -> Scaled:
    scale = scaling.scale_from_amax(jnp.abs(x).max().astype(jnp.float32), format)
    return format.encode(x.astype(jnp.float32) * scale), 1 / scale


def _xla_fp8_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[Scaled, Scaled]]:
    operands = _quantize(x, E4M3), _quantize(kernel, E4M3)
    return _cublaslt_dot(*operands, (1, 0), precise=False), operands


def _xla_fp8_backward(operands: tuple[Scaled, Scaled], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel), gradient = operands, _quantize(dy, E5M2)
    return _cublaslt_dot(gradient, kernel, (1, 1), precise=True), _cublaslt_dot(x, gradient, (0, 0), precise=True)


@jax.custom_vjp
def _xla_fp8_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The default recipe as one would write it without kernels."""
    return _xla_fp8_forward(x, kernel)[0]


_xla_fp8_matmul.defvjp(_xla_fp8_forward, _xla_fp8_backward)

PEER_OPTIONS: dict[str, dict[str, Any]] = {
    BF16: {},
    XLA_FP8: {"dot_general": lambda x, kernel, *_, **__: _xla_fp8_matmul(x, kernel)},
    FLAX_FP8: {"dot_general_cls": nn.Fp8DirectDotGeneralOp},
}
IMPLEMENTATIONS = (*OUR_RECIPES, *PEER_OPTIONS)


def implementations(chip: Chip, int8: bool) -> list[str]:
    """Those that a GPU's tensor cores can run."""
    return [name for name in IMPLEMENTATIONS if name in PEER_OPTIONS or not lacks(OUR_RECIPES[name], chip, int8)]


class Block(nn.Module):
    """RMSNorm and a SwiGLU MLP in bf16, by one of `IMPLEMENTATIONS`."""

    implementation: str
    intermediate: int
    param_dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        types: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": self.param_dtype}
        if recipe := OUR_RECIPES.get(self.implementation):
            return linen.LayerNormMLP(self.intermediate, "swiglu", "rms", use_bias=False, recipe=recipe, **types)(x)
        dense = functools.partial(nn.Dense, use_bias=False, **types, **PEER_OPTIONS[self.implementation])
        gate, up = jnp.split(dense(features=2 * self.intermediate)(nn.RMSNorm(**types)(x)), 2, axis=-1)
        return dense(features=x.shape[-1])(nn.silu(gate) * up)


class Stack(nn.Module):
    """Residual `Block`s. Its temporaries are mostly what they save for the backward pass."""

    implementation: str
    intermediate: int
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x += Block(self.implementation, self.intermediate)(x)
        return x


def apply(model: nn.Module, variables: Any, x: jax.Array) -> Any:
    """With a key, for a recipe that rounds stochastically."""
    return model.apply(variables, x, rngs={"rounding": jax.random.key(0)})


def training_step(model: nn.Module, tied: bool) -> Callable[..., Any]:
    """A function from variables, input and cotangent to the output and every gradient.

    A `tied` cotangent depends on the output, as a loss's does. Otherwise the compiler may start
    the backward pass early, and need less memory than training would.
    """

    def step(variables: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, pullback = jax.vjp(functools.partial(apply, model), variables, x)
        return y, pullback(dy * y if tied else dy)

    return step


def random_variables(model: nn.Module, x: Random) -> Any:
    """A model's variables for the input x, at sizes that keep every activation near 1."""

    def like(path: Any, leaf: jax.ShapeDtypeStruct) -> Random:
        if path[-1].key.endswith(history.NAME):
            return History(leaf.shape, leaf.dtype, 8.0, 0.05)
        if path[-1].key == "embedding":
            return Random(leaf.shape, leaf.dtype)
        if leaf.ndim > 1:
            fan_in = leaf.shape[1 if path[-1].key.startswith("expert_") else 0]
            return Random(leaf.shape, leaf.dtype, deviation=fan_in**-0.5)
        # The rest are scales, and the amax histories from which Flax derives its own.
        return Random(leaf.shape, leaf.dtype, 8.0 if "amax" in path[-1].key else 1.0, 0.05)

    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros(x.shape, x.dtype)))
    return jax.tree.map_with_path(like, variables)


def step_inputs(model: nn.Module, *shape: int) -> tuple[Any, Random, Random]:
    """The arguments of `training_step`, for an input of this shape."""
    x = Random(shape, jnp.bfloat16)
    return random_variables(model, x), x, x
