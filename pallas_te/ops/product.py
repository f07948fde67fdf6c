"""The dense stage: `y = x @ kernel + bias` and its two gradients, each as its recipe says."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.matmul import add_bias
from pallas_te.numerics.recipe import Matmul, Recipe
from pallas_te.numerics.tensor import rotate
from pallas_te.ops.operands import Copy, Operand, Pass, Recast, Side, Source, Use
from pallas_te.ops.stages import Parameters, Stage
from pallas_te.sharding import collectives, steps
from pallas_te.sharding.layout import Collectives, Groups

UNQUANTIZED = Recipe(None, None, None)
_WIDE = Matmul(None, None)


class _Uses(NamedTuple):
    """Each tensor takes part in two of the three products."""

    x: tuple[Use, Use]  # In y and in the kernel's gradient.
    kernel: tuple[Use, Use]  # In y and in x's gradient.
    dy: tuple[Use, Use]  # In x's gradient and in the kernel's.


@dataclasses.dataclass(frozen=True)
class DenseStage(Stage):
    """Parameters: `kernel`, and `bias` if `has_bias`.

    Attributes:
      compute_dtype: That of unquantized products and of x's gradient.
      kernel_gradient_dtype: That of the kernel's gradient, and the bias's.
      collectives: All but `sum`, which the chain applies outside its custom gradient.
    """

    compute_dtype: np.dtype
    kernel_gradient_dtype: np.dtype
    recipe: Recipe
    groups: Groups
    collectives: Collectives
    has_bias: bool

    @property
    def _operands(self) -> tuple[Operand, Operand, Operand]:
        batch, m, k, n, x_flipped, kernel_flipped = self.groups
        return (
            Operand(Dims(batch, k, m) if x_flipped else Dims(batch, m, k), self.collectives.gather_lhs),
            Operand(Dims(batch, n, k) if kernel_flipped else Dims(batch, k, n), self.collectives.gather_rhs),
            Operand(Dims(batch, m, n), self.collectives.scatter),
        )

    @property
    def _matmuls(self) -> tuple[Matmul, Matmul, Matmul]:
        return self.recipe.forward or _WIDE, self.recipe.dlhs or _WIDE, self.recipe.drhs or _WIDE

    @property
    def uses(self) -> _Uses:
        forward, dlhs, drhs = self._matmuls
        x_flipped, kernel_flipped = self.groups.lhs_flipped, self.groups.rhs_flipped
        return _Uses(
            x=(Use(forward.lhs, x_flipped), Use(drhs.rhs, not x_flipped)),
            kernel=(Use(forward.rhs, not kernel_flipped), Use(dlhs.rhs, kernel_flipped)),
            dy=(Use(dlhs.lhs, False), Use(drhs.lhs, True)),
        )

    @property
    def casts_input(self) -> bool:
        return self.uses.x[0].quantizer is not None

    def start(self, run: Pass, parameters: Parameters) -> Parameters:
        # Every kernel's amax is ready at once, so all can share the first input's `pmax`.
        kernel = Source.of(parameters["kernel"]).grouped(self._operands[1].dims)
        is_cast = any(use.quantizer for use in self.uses.kernel[: 1 + run.saves])
        return parameters | {"kernel": run.measured(kernel) if is_cast else kernel}

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds_cast: bool) -> tuple[Source, Any]:
        sides: list[Side] = []
        saved: list[Copy | Recast] = []
        kernel = parameters["kernel"]
        for operand, source, uses in zip(self._operands, (x, kernel), self.uses, strict=False):
            # A plain input is not kept for anything else, so its codes are the least that can be saved.
            value = source.value
            is_kept = isinstance(value, Expression) and (source is kernel or value.array is None)
            recasts = run.saves and self.recipe.recast and is_kept and uses[1].quantizer is not None
            if recasts:
                source = run.measured(source)
                assert isinstance(value, Expression) and source.amax is not None
                saved.append(Recast(value, source.amax()))
            (now, *later), _ = operand.copies(run, source, uses[: 1 + (run.saves and not recasts)], self.compute_dtype)
            sides.append(operand.side(operand.gathered(now), uses[0]))
            saved += later
        y = self._multiply(run, sides, self._matmuls[0], self.dtype, parameters.get("bias"))
        return Source.of(collectives.scatter(y, self.collectives.scatter)), saved

    def backward(self, run: Pass, saved: list[Copy | Recast], dy: Source) -> tuple[Source, Parameters]:
        (x, kernel, y), uses, (_, dlhs, drhs) = self._operands, self.uses, self._matmuls
        bias_dtype = self.kernel_gradient_dtype if self.has_bias else None
        (for_dx, for_dw), dbias = y.copies(run, dy, uses.dy, self.compute_dtype, column_sums=bias_dtype)
        saved_x, saved_kernel = (
            self._restore(run, operand, kept, use, for_dx.data)
            for operand, kept, (_, use) in zip((x, kernel), saved, uses, strict=False)
        )
        whole = y.gathered(for_dx)
        dy_sides = y.side(whole, uses.dy[0]), y.side(whole if for_dw is for_dx else y.gathered(for_dw), uses.dy[1])

        dx = self._gradient(run, x, [dy_sides[0], saved_kernel], self.groups.lhs_flipped, dlhs, self.compute_dtype)
        dw = self._gradient(
            run, kernel, [saved_x, dy_sides[1]], self.groups.rhs_flipped, drhs, self.kernel_gradient_dtype
        )
        return Source.of(dx), {"kernel": dw} | ({"bias": dbias} if self.has_bias else {})

    def _gradient(
        self, run: Pass, operand: Operand, sides: list[Side], flipped: bool, how: Matmul, dtype: np.dtype
    ) -> jax.Array:
        """An operand's gradient, laid out and split as the operand is. The order of the sides sets the layout."""
        batch, rows, columns = operand.dims
        if not operand.gathers_transposed:
            return collectives.scatter(self._multiply(run, sides[:: -1 if flipped else 1], how, dtype), operand.gather)
        # Scatter along the major dimensions too, so that only the shard has to be transposed.
        whole = self._multiply(run, sides[:: 1 if flipped else -1], how, dtype)
        shard = collectives.scatter(whole, rotate(operand.gather, batch, rows))
        return shard.transpose(rotate(tuple(range(shard.ndim)), batch, columns))

    def _restore(self, run: Pass, operand: Operand, saved: Copy | Recast, use: Use, dy: jax.Array) -> Side:
        """Recasts and gathers once `dy` exists. XLA would otherwise do it early, and hold the result till now."""
        if isinstance(saved, Recast):
            amax, _ = lax.optimization_barrier((saved.amax, dy))
            (saved,), _ = operand.copies(run, Source(saved.value, lambda: amax), [use], self.compute_dtype)
        elif any(operand.gather):
            saved, _ = lax.optimization_barrier((saved, dy))
        assert isinstance(saved, Copy)
        return operand.side(operand.gathered(saved), use)

    def _multiply(
        self, run: Pass, sides: list[Side], how: Matmul, dtype: np.dtype, bias: jax.Array | None = None
    ) -> jax.Array:
        lhs, rhs = sides
        if how.lhs is not None and how.rhs is not None:
            return steps.matmul(
                run.target,
                lhs.codes(run.target),
                rhs.codes(run.target),
                bias,
                batch=self.groups.batch,
                contracted=len(lhs.contracted),
                dtype=dtype,
                accumulation=how.accumulation,
            )
        batch = tuple(range(self.groups.batch))
        operands = lhs.wide(self.compute_dtype), rhs.wide(self.compute_dtype)
        y = lax.dot_general(*operands, ((lhs.contracted, rhs.contracted), (batch, batch)), preferred_element_type=dtype)
        return add_bias(y, bias, dtype)
