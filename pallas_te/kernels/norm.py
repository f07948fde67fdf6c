"""LayerNorm and RMSNorm kernels that hold whole rows in shared memory, and so read them once.

Rows too wide for that, or split across devices, take several passes of `kernels.cast.sweep`
instead: see `sharding.norms`.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.launch import BLOCK_AXIS, Refs, Shapes, launch
from pallas_te.kernels.memory import resize
from pallas_te.kernels.rows import Buffer, RowKernel, Rows
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formulas import Moment, Norm, NormGradient, NormParameterTerms, NormProjections

type Arrays = dict[str, jax.Array]
# What a forward pass gives besides the statistics: the output in some dtype, its amax, or nothing.
type Output = np.dtype | Literal["amax", "statistics"]

_OWN = "x", "dy"  # The backward kernel's inputs that the norm's own formulas take.


class Normalized(NamedTuple):
    """A norm's forward pass.

    Attributes:
      statistics: Float32 `rstd` and, for LayerNorm, `mean`: one value a row.
      wide: The output, if a dtype was given for it.
      amax: If asked for, a vector whose maximum is the amax of the float32 output.
    """

    statistics: Arrays
    wide: Any = None
    amax: Any = None


def _widen(arrays: Arrays) -> Arrays:
    return {name: x.astype(jnp.float32) for name, x in arrays.items()}


def scale_only(parameters: Arrays) -> Arrays:
    """The bias plays no part in the input's gradient."""
    return {name: x for name, x in parameters.items() if name == "scale"}


def forward_twin(norm: Norm, x: jax.Array, parameters: Arrays, output: Output) -> Normalized:
    """`forward` in plain `jnp`."""
    x, width = x.astype(jnp.float32), max(x.shape[-1], 1)
    stats = {"mean": x.sum(-1, keepdims=True) / width} if norm.centred else {}
    stats["rstd"] = lax.rsqrt(Moment(2)(x, **stats).sum(-1, keepdims=True) / width + norm.epsilon)
    y = norm(x, **stats, **_widen(parameters))
    stats = {name: value[..., 0] for name, value in stats.items()}
    if isinstance(output, np.dtype):
        return Normalized(stats, y.astype(output))
    return Normalized(stats, amax=scaling.amax_of(y)[None] if output == "amax" else None)


def backward_twin(
    norm: Norm, x: jax.Array, dy: jax.Array, parameters: Arrays, statistics: Arrays
) -> tuple[jax.Array, Arrays]:
    """`backward` in plain `jnp`."""
    values = _widen({"x": x, "dy": dy}) | {name: value[..., None] for name, value in statistics.items()}
    scale = _widen(scale_only(parameters))
    means = [term.sum(-1, keepdims=True) / max(x.shape[-1], 1) for term in NormProjections(norm)(**values, **scale)]
    dx = NormGradient(norm)(**values, **scale, **dict(zip(("along", "offset"), means, strict=False)))
    terms = dict(zip(("scale", "bias"), NormParameterTerms()(**values), strict=True))
    return dx.astype(x.dtype), {name: terms[name].sum(tuple(range(x.ndim - 1))) for name in parameters}


@functools.partial(jax.jit, static_argnums=(0, 1, 4), inline=True)
def forward(target: Target, norm: Norm, x: jax.Array, parameters: Arrays, output: Output) -> Normalized:
    """Normalizes the last dimension of `x`. Needs `forward_fits`.

    Args:
      target: What runs.
      norm: Which norm.
      x: `(..., features)`.
      parameters: `scale`, `bias`, both or neither, each `(features,)`.
      output: See `Output`.
    """
    if target.backend == "xla" or not x.size:
        return forward_twin(norm, x, parameters, output)
    kernel = ForwardKernel.plan(target, norm, x, parameters, output)
    out = launch(kernel, target, **kernel.rows.pad({"x": x}, {}, parameters if kernel.vectors else {}))
    stats = {name: kernel.rows.unpad(out[name], x.shape[:-1]) for name in kernel.statistics}
    return Normalized(stats, kernel.rows.unpad(out["y"], x.shape) if kernel.result else None, out.get("amax"))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def backward(
    target: Target,
    norm: Norm,
    x: jax.Array,
    dy: jax.Array,
    parameters: Arrays,
    statistics: Arrays,
    skipped: jax.Array | None = None,
) -> tuple[jax.Array, Arrays]:
    """Returns the gradients of `x`, in its dtype, and of `parameters`, in float32. Needs `backward_fits`.

    `skipped` is the gradient that x has along a residual connection. It is added to the norm's, once that is rounded.
    """
    if target.backend == "xla" or not x.size:
        dx, gradients = backward_twin(norm, x, dy, parameters, statistics)
        return dx if skipped is None else dx + skipped, gradients
    matrices = _backward_inputs(x, dy, skipped)
    kernel = BackwardKernel.plan(target, norm, matrices, parameters)
    out = launch(kernel, target, **kernel.rows.pad(matrices, statistics, scale_only(parameters)))
    gradients = {name: resize(out[f"d{name}"].sum(0), x.shape[-1:]) for name in parameters}
    return kernel.rows.unpad(out["dx"], x.shape), gradients


def _backward_inputs(x: jax.Array, dy: jax.Array, skipped: jax.Array | None) -> Arrays:
    return {"x": x, "dy": dy} | ({} if skipped is None else {"skipped": skipped})


def forward_fits(target: Target, norm: Norm, x: jax.Array, parameters: Arrays, output: Output) -> bool:
    """Whether rows of this width fit the forward kernel."""
    return target.backend == "xla" or not x.size or ForwardKernel.plan(target, norm, x, parameters, output).fits


def backward_fits(
    target: Target, norm: Norm, x: jax.Array, dy: jax.Array, parameters: Arrays, skipped: jax.Array | None = None
) -> bool:
    """Whether rows of this width fit the backward kernel."""
    if target.backend == "xla" or not x.size:
        return True
    return BackwardKernel.plan(target, norm, _backward_inputs(x, dy, skipped), parameters).fits


def _buffers(**arrays: jax.Array) -> tuple[Buffer, ...]:
    return tuple(Buffer(name, x.dtype) for name, x in arrays.items())


@dataclasses.dataclass(frozen=True)
class ForwardKernel(RowKernel):
    """Writes each row's statistics, and perhaps the output or its amax."""

    norm: Norm
    finds_amax: bool

    @classmethod
    def plan(cls, target: Target, norm: Norm, x: jax.Array, parameters: Arrays, output: Output) -> "ForwardKernel":
        result = Buffer("y", output) if isinstance(output, np.dtype) else None
        finds_amax = result is None and output == "amax"
        vectors = _buffers(**parameters) if result or finds_amax else ()
        return cls(Rows.of(x.shape), _buffers(x=x), vectors, result, target.sms, norm, finds_amax)

    @property
    def name(self) -> str:
        if self.result:
            return self.norm.name
        return f"{self.norm.name}_amax" if self.finds_amax else f"{self.norm.name}_statistics"

    @property
    def statistics(self) -> tuple[str, ...]:
        return ("mean", "rstd") if self.norm.centred else ("rstd",)

    @property
    def held_registers(self) -> int:
        return 0

    def outputs(self) -> Shapes:
        outputs = {name: jax.ShapeDtypeStruct((self.rows.padded_count,), jnp.float32) for name in self.statistics}
        if self.finds_amax:
            outputs["amax"] = jax.ShapeDtypeStruct((stream.amax_slots(self.grid.clusters),), jnp.float32)
        return outputs | self.result_shape()

    def body(self, refs: Refs) -> None:
        rows = self.rows

        def compute(tile: jax.Array, slot: jax.Array, amax: Any) -> Any:
            plgpu.barrier_wait(refs.loaded.at[slot])
            stats: Arrays = {}
            # Reading and widening the row again for each pass would use up most of the loop's budget.
            read = functools.partial(self.read, refs, slot, names=["x"])
            read = functools.cache(read) if rows.fits_registers else read  # type: ignore[assignment]

            def moment(order: int) -> jax.Array:
                spread = rows.spread(stats)
                return rows.means(lambda chunk: (Moment(order)(**read(chunk), **spread),))[0]

            if self.norm.centred:
                stats["mean"] = moment(1)
            stats["rstd"] = lax.rsqrt(moment(2) + self.norm.epsilon)
            for name, value in stats.items():
                memory.store(getattr(refs, name).at[rows.window(tile)], value)
            if self.result:
                stream.wait_for_flush()
            elif not self.finds_amax:
                return amax  # The statistics are all that was asked for.
            for chunk in rows.chunks:
                y = self.norm(**read(chunk), **rows.spread(stats), **self.read_vectors(refs, chunk))
                if self.result:
                    self.write(refs, chunk, y)
                else:
                    amax = jnp.maximum(amax, jnp.abs(rows.real_rows(tile, rows.real_columns(chunk, y))))
            return amax

        amax = self.run(refs, compute, lambda: rows.zeros() if self.finds_amax else None)
        if amax is not None:
            stream.write_amax(refs.amax, self.grid.clusters, self.block_max(refs, amax))


@dataclasses.dataclass(frozen=True)
class BackwardKernel(RowKernel):
    """Writes the input's gradient, and sums the parameters' gradients in registers."""

    norm: Norm
    parameters: tuple[str, ...]

    @classmethod
    def plan(cls, target: Target, norm: Norm, matrices: Arrays, parameters: Arrays) -> "BackwardKernel":
        x, inputs, vectors = matrices["x"], _buffers(**matrices), _buffers(**scale_only(parameters))
        return cls(Rows.of(x.shape), inputs, vectors, Buffer("dx", x.dtype), target.sms, norm, tuple(parameters))

    @property
    def name(self) -> str:
        return f"{self.norm.name}_backward{'_add' if self._adds else ''}"

    @property
    def _adds(self) -> bool:
        return any(name == "skipped" for name, _ in self.inputs)

    @property
    def held_registers(self) -> int:
        return self.rows.elements_per_thread * len(self.parameters)

    def outputs(self) -> Shapes:
        partial = jax.ShapeDtypeStruct((self.grid.clusters, self.rows.tiled_width), jnp.float32)
        return self.result_shape() | {f"d{name}": partial for name in self.parameters}

    def body(self, refs: Refs) -> None:
        rows = self.rows

        def compute(tile: jax.Array, slot: jax.Array, sums: dict[str, list[jax.Array]]) -> Any:
            # Padded rows have zero dy and zero rstd, so they add nothing to the sums.
            names = ("mean", "rstd") if self.norm.centred else ("rstd",)
            stats = rows.spread({name: rows.load_per_row(getattr(refs, name), tile) for name in names})
            plgpu.barrier_wait(refs.loaded.at[slot])
            means = rows.means(
                lambda chunk: NormProjections(self.norm)(
                    **self.read(refs, slot, chunk, _OWN), **stats, **self.read_vectors(refs, chunk)
                )
            )
            projections = rows.spread(dict(zip(("along", "offset"), means, strict=False)))
            stream.wait_for_flush()
            sums = {name: list(chunks) for name, chunks in sums.items()}
            for chunk in rows.chunks:
                values = self.read(refs, slot, chunk, _OWN) | stats
                for name, term in zip(("scale", "bias"), NormParameterTerms()(**values), strict=True):
                    if name in sums:
                        # Left alone, the compiler puts these additions off and holds the whole row.
                        sums[name][chunk] = lax.optimization_barrier(sums[name][chunk] + term)
                dx = NormGradient(self.norm)(**values, **projections, **self.read_vectors(refs, chunk))
                if self._adds:
                    dx = (
                        dx.astype(refs.dx.dtype).astype(jnp.float32)
                        + self.read(refs, slot, chunk, ["skipped"])["skipped"]
                    )
                self.write(refs, chunk, dx)
            return sums

        sums = self.run(refs, compute, lambda: {name: [rows.zeros() for _ in rows.chunks] for name in self.parameters})
        for name, chunks in sums.items():
            for chunk, total in enumerate(chunks):
                destination = getattr(refs, f"d{name}").at[lax.axis_index(BLOCK_AXIS), rows.columns(chunk)]
                memory.store(destination, self.column_sums(refs, total))
