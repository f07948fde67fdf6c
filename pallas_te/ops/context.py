"""`backend` and `autocast`: settings that reach every op below, and that `jit` retraces for."""

import contextlib
import enum
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from pallas_te.kernels.devices import CAPABILITIES, Capability, chip_of, device
from pallas_te.kernels.matmul import tuning
from pallas_te.kernels.target import INTERPRETERS, Chip, Target
from pallas_te.numerics.formats import check_wide
from pallas_te.numerics.presets import CurrentScaling
from pallas_te.numerics.recipe import Recipe
from pallas_te.sharding.axes import device_count

type BackendName = Literal["auto", "pallas", "interpret", "xla"]
type MatmulName = Literal["auto", "pallas", "cublaslt"]
BACKENDS: Final = ("auto", "pallas", "interpret", "xla")
LEFT_WIDE: Final = "pallas_te_decided"
_CHIPS = "Hopper and data-centre Blackwell GPUs"


class Inherit(enum.Enum):
    """The type of `INHERIT`."""

    INHERIT = "INHERIT"

    def __repr__(self) -> str:
        return "INHERIT"


INHERIT: Final = Inherit.INHERIT
type RecipeLike = Recipe | Inherit | None
type DTypeArgument = DTypeLike | Inherit | None


class _Backend(NamedTuple):
    name: BackendName = "auto"
    margins: tuple[int, ...] = (0, 0)
    matmul: MatmulName = "auto"
    tuning_file: Path | None = None
    chip: Chip | None = None


_backend = jax.make_user_context(_Backend())
_recipe = jax.make_user_context(CurrentScaling())
# By name, since NumPy says that `dtype("float64") == None`.
_dtype_name = jax.make_user_context(None)


def backend(
    name: BackendName,
    sm_margin: int | tuple[int, int] = 0,
    *,
    matmul: MatmulName = "auto",
    tuning_file: str | os.PathLike[str] | None = None,
    chip: Chip | None = None,
) -> contextlib.AbstractContextManager[Any]:
    """Chooses what runs the ops that are traced inside this context, and their gradients.

    Args:
      name: `"pallas"` for the compiled kernels, `"interpret"` for the same kernels on the CPU,
        `"xla"` for their `jnp` twins, or `"auto"`: `"pallas"` where it can run, else `"xla"`.
      sm_margin: How many SMs' worth of blocks the kernels leave free for communication that
        overlaps them. One number, or one each for the forward and backward pass.
      matmul: Where the kernels are compiled, what multiplies: `"pallas"`, `"cublaslt"` behind
        the same fused casts, or `"auto"`: the tuning file's winner for each shape that it lists,
        and otherwise `"pallas"`.
      tuning_file: Written by `pallas-te tune`. The default is that command's. It is read once a process.
      chip: For `"interpret"`: whose kernels to run, `"hopper"` or `"blackwell"`. The default is the GPU's or,
        without one, Hopper's for each op that they cover.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}.")
    margins = tuple(sm_margin) if isinstance(sm_margin, tuple | list) else (sm_margin, sm_margin)
    if len(margins) != 2 or not all(isinstance(margin, int | np.integer) and margin >= 0 for margin in margins):
        raise ValueError(f"sm_margin must be a non-negative integer or a (forward, backward) pair, got {sm_margin!r}.")
    if matmul not in ("auto", "pallas", "cublaslt"):
        raise ValueError(f"matmul must be 'auto', 'pallas' or 'cublaslt', got {matmul!r}.")
    if (name, matmul) in (("interpret", "cublaslt"), ("xla", "pallas")):
        raise ValueError(f"backend {name!r} cannot run matmul={matmul!r}. Use backend 'pallas', or matmul='auto'.")
    if chip not in (None, *CAPABILITIES):
        raise ValueError(f"chip must be 'hopper', 'blackwell' or None, got {chip!r}.")
    if chip and name != "interpret":
        raise ValueError(f"chip is for backend 'interpret'. Backend {name!r} goes by the device that runs the program.")
    path = None if tuning_file is None else Path(tuning_file).expanduser().absolute()
    return _backend(_Backend(name, tuple(map(int, margins)), matmul, path, chip))


def autocast(recipe: RecipeLike = INHERIT, dtype: DTypeArgument = INHERIT) -> contextlib.AbstractContextManager[Any]:
    """Sets the recipe of ops and layers, and the compute dtype of layers, that do not name their own.

    Args:
      recipe: A `Recipe`, `None` for no quantization, or `INHERIT` to keep the enclosing one.
      dtype: A float dtype, `None` for Flax's promotion, or `INHERIT` to keep the enclosing one.
    """
    settings: list[tuple[Any, Any]] = []
    if recipe is not INHERIT:
        settings.append((_recipe, resolve_recipe(recipe)))
    if dtype is not INHERIT:
        settings.append((_dtype_name, None if dtype is None else check_wide("dtype", dtype).name))

    @contextlib.contextmanager
    def enter() -> Any:
        with contextlib.ExitStack() as stack:
            for context, value in settings:
                stack.enter_context(context(value))
            yield

    return enter()


def left_wide() -> contextlib.AbstractContextManager[Any]:
    """For plain JAX products that a recipe of `None` has asked for, so that `convert_function` leaves them alone."""
    return jax.named_scope(LEFT_WIDE)


def resolve_recipe(recipe: RecipeLike) -> Recipe | None:
    """The recipe that a `recipe` argument stands for here."""
    if recipe is INHERIT:
        return _recipe.value
    if recipe is not None and not isinstance(recipe, Recipe):
        raise ValueError(f"recipe must be a Recipe such as CurrentScaling(), None or INHERIT, got {recipe!r}.")
    return recipe


def resolve_dtype(dtype: DTypeArgument) -> np.dtype | None:
    """The dtype that a layer's `dtype` stands for here."""
    dtype = _dtype_name.value if dtype is INHERIT else dtype
    return None if dtype is None else check_wide("dtype", dtype)


@functools.cache
def _warn_of_twins(reason: str) -> None:
    warnings.warn(f"{reason} Choose that with pallas_te.backend('xla') to silence this warning.", stacklevel=2)


@functools.cache
def _tuned(path: Path | None, kind: str) -> frozenset[tuple[Any, Any]]:
    if path is None and not tuning.default_path().exists():
        return frozenset()
    return frozenset(tuning.load(path or tuning.default_path(), kind).items())


def targets(
    mesh: AbstractMesh, uncovered: Callable[[Capability], str | None] = lambda _: None
) -> tuple[Target, Target]:
    """What the forward and the backward pass of an op traced here will run on.

    `uncovered` names any part of the op that has no kernel for a GPU of some compute capability.
    """
    name, margins, matmul, tuning_file, named_chip = _backend.value
    gpu = device(mesh)
    twins = (Target("xla", cublaslt=gpu.capability >= (8, 9)),) * 2
    if name == "xla" or (name == "auto" and not gpu.is_gpu):
        return twins
    if name != "interpret" and gpu.is_gpu and gpu.chip is None:
        if name == "pallas":
            raise ValueError(
                f"backend 'pallas' has kernels for {_CHIPS} only, not for this {gpu.kind}. Use backend 'xla'."
            )
        _warn_of_twins(f"pallas_te's kernels are for {_CHIPS}, so on this {gpu.kind} it runs their XLA twins.")
        return twins
    if named_chip or gpu.chip is None:  # No GPU decides, so take the first chip that can run the op.
        choices = [CAPABILITIES[named_chip]] if named_chip else list(CAPABILITIES.values())
        capability = next((choice for choice in choices if not uncovered(choice)), choices[-1])
    else:
        capability = gpu.capability
    if what := uncovered(capability):
        if name != "auto":
            raise ValueError(f"backend {name!r} has no kernel for {what}. Use backend 'auto' or 'xla'.")
        _warn_of_twins(f"pallas_te has no kernel for {what}, so the ops with it run their XLA twins.")
        return twins
    chip = chip_of(capability)
    assert chip is not None
    if name == "interpret":
        if device_count(mesh, mesh.auto_axes) > 1:
            raise ValueError(
                f"backend 'interpret' cannot run over Auto mesh axes {mesh.auto_axes}. "
                "Use Explicit axes or shard_map, or backend 'xla'."
            )
        return INTERPRETERS[chip], INTERPRETERS[chip]
    if max(margins) >= gpu.sms:
        raise ValueError(f"sm_margin must be less than the {gpu.sms} SMs of this GPU, got {max(margins)}.")
    tuned = _tuned(tuning_file, gpu.kind) if gpu.is_gpu and matmul != "cublaslt" else frozenset()
    if matmul == "pallas":
        tuned = frozenset((case, choice) for case, choice in tuned if choice != tuning.CUBLASLT)
    forward, backward = (Target("pallas", gpu.sms - margin, matmul == "cublaslt", tuned, chip) for margin in margins)
    return forward, backward
