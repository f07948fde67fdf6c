"""Bounds that the caller gives in place of an amax: their checks, and the products that take them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics import fake
from pallas_te.numerics.modes import default_modes
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import CastWeight
from pallas_te.ops.product import BOUNDS, DenseStage
from pallas_te.ops.stages import Parameters
from pallas_te.sharding import axes as mesh_axes

type Run = Callable[[DenseStage, Parameters, Any], jax.Array]


def checked(name: str, bound: Any, shape: tuple[int, ...]) -> jax.Array:
    """A float32 bound with the rank of its operand, whose shape is `shape`, or a scalar. It has no gradient."""
    if not any(jnp.issubdtype(dtype := jnp.asarray(bound).dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be real, got dtype {dtype}.")
    given = np.shape(bound)
    if len(given) > len(shape) or any(
        size not in (1, whole) for size, whole in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must be a scalar or broadcast to its operand's shape, {shape}, got shape {given}.")
    bound = lax.stop_gradient(jnp.asarray(bound, jnp.float32))
    return bound.reshape(()) if bound.size == 1 else lax.expand_dims(bound, range(len(shape) - len(given)))


def check_takes(name: str, quantizer: Quantizer) -> None:
    """Raises `ValueError` unless a bound can stand in for this quantizer's amax."""
    if quantizer.has_blocks or quantizer.history:
        raise ValueError(f"{name} replaces the amax of a tensor or a row, so it contradicts {quantizer}.")


def is_known_positive(bound: Any) -> bool:
    """Whether a bound, as the caller gave it, is seen while tracing not to turn quantization off."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bound)) and not np.any(
        np.asarray(bound) < 0
    )


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Those of a product's operands, from `checked`, and whether any may be negative."""

    lhs: jax.Array | None = None
    rhs: jax.Array | None = None
    may_be_off: bool = False

    @classmethod
    def of(cls, lhs: Any, rhs: Any, lhs_bound: Any, rhs_bound: Any) -> "Bounds":
        given = zip(BOUNDS, (lhs_bound, rhs_bound), (lhs, rhs), strict=True)
        arrays = [None if bound is None else checked(name, bound, x.shape) for name, bound, x in given]
        return cls(arrays[0], arrays[1], not all(b is None or is_known_positive(b) for b in (lhs_bound, rhs_bound)))

    def transposed(self, lhs_order: tuple[int, ...] | None, rhs_order: tuple[int, ...] | None = None) -> "Bounds":
        lhs, rhs = (
            bound.transpose(order) if bound is not None and bound.ndim and order else bound
            for bound, order in ((self.lhs, lhs_order), (self.rhs, rhs_order))
        )
        return Bounds(lhs, rhs, self.may_be_off)

    @default_modes()
    def product(self, run: Run, stage: DenseStage, parameters: Parameters, x: Any) -> jax.Array:
        """`run(stage, parameters, x)` with these bounds. One whose operand is not quantized has nothing to do."""
        given = {}
        for name, bound, uses, operand in zip(
            BOUNDS, (self.lhs, self.rhs), stage.uses, (x, parameters["kernel"]), strict=False
        ):
            if bound is not None and uses[0].quantizer is not None:
                check_takes(name, uses[0].quantizer)
                if not isinstance(operand, jax.Array | CastWeight):
                    raise ValueError(f"{name} was given, but its operand is quantized already.")
                given[name] = bound
        if "rhs_bound" in given:
            parameters = parameters | {"kernel": _master(parameters["kernel"])}
        parameters, forward = parameters | given, stage.recipe.forward
        if not given or forward is None or not forward.multiplies_codes:
            return run(stage, parameters, x)
        on = functools.partial(_integer_product, run, stage)
        if not self.may_be_off:
            return on(parameters, x)
        # Codes cannot hold a value that is not quantized, so a negative bound takes the fake product.
        recipe = dataclasses.replace(stage.recipe, forward=dataclasses.replace(forward, fake=True))
        off = functools.partial(run, dataclasses.replace(stage, recipe=recipe))
        is_off = jnp.any(jnp.array([jnp.any(bound < 0) for bound in given.values()])).astype(jnp.int32)
        if axes := mesh_axes.may_differ(is_off):  # Every device has to take the same branch's collectives.
            is_off = lax.pmax(is_off, axes)
        return lax.cond(is_off > 0, off, on, parameters, x)


def _master(kernel: Any) -> Any:
    return kernel.master if isinstance(kernel, CastWeight) else kernel


def _integer_product(run: Run, stage: DenseStage, parameters: Parameters, x: Any) -> jax.Array:
    """A scale that changes along the sum cannot be applied after it, so x's is folded into the kernel."""
    groups, sizes = stage.groups, {}
    for name, names in zip(BOUNDS, groups.names(), strict=False):
        shape = parameters[name].shape if name in parameters else ()
        sizes[name] = {dim: size for dim, size in zip(names, shape, strict=False) if size != 1}
    lhs, rhs = ({dim[0] for dim in sizes[name]} for name in BOUNDS)
    if "k" in rhs or {"k", "m"} <= lhs:
        name, also = ("rhs_bound", "") if "k" in rhs else ("lhs_bound", " and along the rows")
        raise ValueError(
            f"{name} has shape {parameters[name].shape}, so it changes along the contraction{also}, which a product "
            "of codes cannot follow. Give it size 1 there, or use Matmul(..., fake=True)."
        )
    if "k" not in lhs:
        return run(stage, parameters, x)

    kernel, quantizer, (lhs_names, rhs_names, _) = _master(parameters["kernel"]), stage.input_quantizer, groups.names()
    assert quantizer is not None
    if "rhs_bound" in parameters or not isinstance(kernel, jax.Array) or any(stage.collectives.gather_rhs):
        raise ValueError(
            "An lhs_bound that changes along the contraction is folded into rhs, which is quantized after that. So rhs "
            "must be an array, with no rhs_bound and no fsdp_axes. Otherwise use Matmul(..., fake=True)."
        )
    scale = fake.scale_for(parameters["lhs_bound"], quantizer)
    if jax.typeof(scale).sharding.mesh.explicit_axes:
        scale = jax.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    assert [dim for dim in lhs_names if dim in sizes["lhs_bound"]] == [
        dim for dim in rhs_names if dim in sizes["lhs_bound"]
    ]
    folded = kernel / scale.reshape([sizes["lhs_bound"].get(dim, 1) for dim in rhs_names])
    if stage.kernel_gradient_dtype == jnp.float16:  # The folded kernel's gradient is larger by the scale.
        stage = dataclasses.replace(stage, kernel_gradient_dtype=np.dtype(jnp.float32))
    return run(stage, parameters | {"kernel": folded, "lhs_bound": jnp.float32(quantizer.format.top)}, x * scale)
