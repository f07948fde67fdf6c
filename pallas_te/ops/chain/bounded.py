"""Runs a product that was given bounds, which can turn quantization off or change along the sum."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te._modes import default_modes
from pallas_te.numerics import fake
from pallas_te.ops.product.bounds import Bounds, check_takes
from pallas_te.ops.product.operand import Operand
from pallas_te.ops.product.stage import DenseStage
from pallas_te.sharding import axes as mesh_axes

type Run = Callable[[DenseStage, Any], jax.Array]


@default_modes()
def run_product(run: Run, stage: DenseStage, x: Any) -> jax.Array:
    """`run(stage, x)`, in the form that the stage's bounds call for."""
    fprop = stage.gemms.fprop
    lhs = _in_effect("lhs_bound", stage.bounds.lhs, fprop.lhs, isinstance(x, jax.Array))
    rhs = _in_effect("rhs_bound", stage.bounds.rhs, fprop.rhs, stage.weight.master is not None)
    may_be_off = stage.bounds.may_be_off
    weight = stage.weight if rhs is None else stage.weight.without_spare_codes()
    stage = dataclasses.replace(stage, weight=weight, bounds=Bounds(lhs, rhs))
    given = [bound for bound in (lhs, rhs) if bound is not None]
    if not given or not fprop.how.multiplies_codes:
        return run(stage, x)
    with_codes = functools.partial(_product_of_codes, run)
    if not may_be_off:
        return with_codes(stage, x)

    def faked(stage: DenseStage, x: Any) -> jax.Array:
        """Codes cannot hold a value that is not quantized, so a negative bound takes the fake product."""
        assert stage.recipe is not None
        recipe = dataclasses.replace(stage.recipe, forward=dataclasses.replace(fprop.how, fake=True))
        return run(dataclasses.replace(stage, recipe=recipe), x)

    is_off = jnp.any(jnp.array([jnp.any(bound < 0) for bound in given])).astype(jnp.int32)
    if axes := mesh_axes.may_differ(is_off):  # Every device has to take the same branch's collectives.
        is_off = lax.pmax(is_off, axes)
    return lax.cond(is_off > 0, faked, with_codes, stage, x)


def _in_effect(name: str, bound: jax.Array | None, operand: Operand, is_wide: bool) -> jax.Array | None:
    """A bound whose operand is not quantized has nothing to do."""
    if bound is None or operand.quantizer is None:
        return None
    check_takes(name, operand.quantizer)
    if not is_wide:
        raise ValueError(f"{name} was given, but its operand is quantized already.")
    return bound


def _product_of_codes(run: Run, stage: DenseStage, x: Any) -> jax.Array:
    """A scale that changes along the sum cannot be applied after it, so x's is folded into the weight."""
    bounds, layouts = stage.bounds, stage.placement.layouts
    lhs_sizes, rhs_sizes = _varying_dims(bounds.lhs, layouts.x.names), _varying_dims(bounds.rhs, layouts.w.names)
    lhs_dims = stage.gemms.fprop.lhs.tiling.groups(layouts.x.names)
    if rhs_sizes.keys() & lhs_dims.contracted:
        _refuse("rhs_bound", bounds.rhs, "the contraction")
    changes_along_sum = bool(lhs_sizes.keys() & lhs_dims.contracted)
    if changes_along_sum and lhs_sizes.keys() & lhs_dims.free:
        _refuse("lhs_bound", bounds.lhs, "the contraction and along the rows")
    if not changes_along_sum:
        return run(stage, x)

    master, quantizer = stage.weight.master, stage.input_quantizer
    assert quantizer is not None and bounds.lhs is not None
    if bounds.rhs is not None or master is None or any(layouts.w.gather):
        raise ValueError(
            "An lhs_bound that changes along the contraction is folded into rhs, which is quantized after that. So rhs "
            "must be an array, with no rhs_bound and no fsdp_axes. Otherwise use Matmul(..., fake=True)."
        )
    scale = fake.scale_for(bounds.lhs, quantizer)
    if jax.typeof(scale).sharding.mesh.explicit_axes:
        scale = jax.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    assert list(lhs_sizes) == [name for name in layouts.w.names if name in lhs_sizes]
    folded = stage.weight.with_master(master / scale.reshape([lhs_sizes.get(name, 1) for name in layouts.w.names]))
    stage = dataclasses.replace(stage, weight=folded, bounds=Bounds(lhs=jnp.float32(quantizer.format.top)))
    if stage.weight_gradient_dtype == jnp.float16:  # The folded weight's gradient is larger by the scale.
        stage = dataclasses.replace(stage, weight_gradient_dtype=np.dtype(jnp.float32))
    return run(stage, x * scale)


def _varying_dims(bound: jax.Array | None, names: tuple[str, ...]) -> dict[str, int]:
    """The sizes of the dimensions along which a bound changes, by name."""
    shape = () if bound is None else bound.shape
    return {name: size for name, size in zip(names, shape, strict=False) if size != 1}


def _refuse(name: str, bound: Any, along: str) -> None:
    raise ValueError(
        f"{name} has shape {bound.shape}, so it changes along {along}, which a product of codes cannot follow. "
        "Give it size 1 there, or use Matmul(..., fake=True)."
    )
