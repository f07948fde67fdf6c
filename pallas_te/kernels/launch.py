"""The one place that launches a kernel, compiled or interpreted."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_te._modes import default_modes
from pallas_te.kernels.target import Card, Target

# The names that a body passes to `lax.axis_index`. They must not collide with a mesh axis.
BLOCK_AXIS, CLUSTER_AXIS, WARPGROUP_AXIS = "_te_block", "_te_cluster", "_te_warpgroup"

_MAX_EXAMPLES = 65535

type Refs = types.SimpleNamespace
type Shapes = Mapping[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Grid:
    """A persistent grid: `clusters` clusters of `cluster` blocks of `warpgroups` warpgroups."""

    clusters: int
    cluster: int = 1
    warpgroups: int = 1
    reduction_bytes: int = 2048

    @property
    def blocks(self) -> int:
        return self.clusters * self.cluster


class EpilogueCost(NamedTuple):
    """What `pallas-te report` needs to weigh a fused epilogue against the pass that it replaces.

    Attributes:
      trips: Those of its nested loops, from the outermost.
      warpgroups: How many run it.
      k_steps: The iterations of the main loop in a tile.
      overlaps: Whether it runs beside the next tile's MMAs.
      pass_bytes: What that pass would read and write for one tile.
    """

    trips: tuple[int, ...]
    warpgroups: int
    k_steps: int
    overlaps: bool
    pass_bytes: int


class LoopCost(NamedTuple):
    """What sets a kernel's speed, for `pallas-te report`.

    Attributes:
      bytes_in_flight: The loads that an SM has outstanding, at the worst moment.
      bytes_moved: What one iteration of a memory-bound kernel's main loop reads and writes.
      macs: The multiply-adds in one iteration of a matmul's main loop, or as many of FP8 as take the same time.
      warpgroups: How many warpgroups run that iteration.
      awaits_mmas: Whether each of them waits for its own MMAs before it goes on.
      epilogue: That of a matmul's fused epilogue.
    """

    bytes_in_flight: int
    bytes_moved: float = 0
    macs: int = 0
    warpgroups: int = 1
    awaits_mmas: bool = False
    epilogue: EpilogueCost | None = None

    def clocks(self, card: Card) -> float:
        """How long an iteration takes an SM, at peak bandwidth or tensor-core rate."""
        return max(self.bytes_moved * card.sms / card.dram_bytes_per_clock, self.macs / card.macs_per_sm_clock)


class Kernel(Hashable, Protocol):
    """A hashable description of one kernel at one shape."""

    @property
    def name(self) -> str:
        """What a profile shows, after `te_`."""

    @property
    def grid(self) -> Grid: ...

    @property
    def loop_cost(self) -> LoopCost: ...

    def outputs(self) -> Shapes:
        """The arrays it writes to global memory."""

    def scratch(self) -> Mapping[str, Any]:
        """Its shared memory and barriers."""

    def body(self, refs: Refs) -> None:
        """The program. `refs` has every operand, output and scratch buffer by name."""


def launch(kernel: Kernel, target: Target, **operands: jax.Array) -> dict[str, jax.Array]:
    """Runs `kernel` on `operands` and returns its outputs by name."""
    if target.backend == "interpret":
        from pallas_te.kernels.interpret import runner  # Here, so that only interpreting depends on JAX's private code.

        return runner.call(kernel.name, _interpreted(kernel, runner.PARAMS), dict(kernel.outputs()), operands)
    compiled = _within_grid_limit(functools.partial(_call, kernel, None))
    return compiled({name: _needs_cuda_p.bind(x) for name, x in operands.items()})


def _within_grid_limit(function: Callable[..., Any], examples: int = 1) -> Callable[..., Any]:
    """Pallas turns `vmap` into a grid dimension, without regard to CUDA's limit. Past that, launch several times."""
    limited = custom_vmap(function)

    @limited.def_vmap
    def _(size: int, in_batched: Any, operands: dict[str, jax.Array]) -> Any:
        (batched,) = in_batched
        if examples * size <= _MAX_EXAMPLES:
            in_axes = ({name: 0 if is_batched else None for name, is_batched in batched.items()},)
            results = _within_grid_limit(jax.vmap(function, in_axes), examples * size)(operands)
        else:
            mapped = {name: x for name, x in operands.items() if batched[name]}
            results = lax.map(lambda one: limited(operands | one), mapped, batch_size=_MAX_EXAMPLES // examples)
        return results, dict.fromkeys(results, True)

    return limited


@functools.lru_cache(maxsize=512)
def _interpreted(kernel: Kernel, parameters: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(_call, kernel, parameters))


@default_modes()
def _call(kernel: Kernel, interpret: Any, operands: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    outputs, scratch, grid = kernel.outputs(), kernel.scratch(), kernel.grid
    names = [*operands, *outputs, *scratch]

    def body(*refs: Any) -> None:
        with jax.enable_x64(False):  # Indices are int32, whatever Python's integers become in the caller's program.
            kernel.body(types.SimpleNamespace(**dict(zip(names, refs, strict=True))))

    # `vmap` rebuilds the kernel from its mesh options, so the name has to be one of them.
    options: dict[str, Any] = {"kernel_name": f"te_{kernel.name}"}
    if grid.cluster > 1:
        options |= {"cluster": (grid.cluster,), "cluster_names": (CLUSTER_AXIS,)}
    if grid.warpgroups > 1:
        options |= {"num_threads": grid.warpgroups, "thread_name": WARPGROUP_AXIS}
    function = plgpu.kernel(
        body,
        out_type=tuple(outputs.values()),
        scratch_types=tuple(scratch.values()),
        grid=(grid.clusters,),
        grid_names=(BLOCK_AXIS,),
        # Of the approximations this allows we use exp and rsqrt, which like division are good to 2 ulp, and sine
        # and cosine, which within one turn are good to about 2^-21.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=grid.reduction_bytes),
        interpret=interpret,
        **options,
    )
    with jax.check_tracer_leaks(False):  # Pallas itself fails that check, for any kernel with scratch memory.
        results = function(*operands.values())
    return dict(zip(outputs, results, strict=True))


def _refuse(*_: Any) -> Any:
    raise ValueError(
        "backend 'pallas' compiles kernels for a Hopper or Blackwell GPU, and this program is not running on one. "
        "Use backend 'interpret' to run the same kernels on the CPU, or 'xla' for their jnp twins."
    )


# An identity that lowers only for CUDA. Tracing for a GPU on a machine without one is fine
# (`eval_shape`, ahead-of-time compilation), so the refusal has to wait until lowering.
# It also drops the `shard_map` axes from an operand's type, as jax 0.12 does by itself: 0.11 refuses them in a warp.
_needs_cuda_p = Primitive("te_needs_cuda")
_needs_cuda_p.def_impl(lambda x: jax.jit(_needs_cuda_p.bind)(x))
_needs_cuda_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
batching.defvectorized(_needs_cuda_p)
mlir.register_lowering(_needs_cuda_p, _refuse)
mlir.register_lowering(_needs_cuda_p, lambda _, x: [x], platform="cuda")
