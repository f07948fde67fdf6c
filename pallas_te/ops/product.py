"""The dense stage: `y = x @ kernel + bias` and its two gradients, each as its recipe says."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_te.kernels.devices import Capability, multiplies_int8
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.matmul import add_bias
from pallas_te.kernels.target import Target
from pallas_te.numerics import fake, reports, scaling
from pallas_te.numerics.fake import Rounded
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.recipe import Matmul, Quantizer, Recipe
from pallas_te.numerics.tensor import rotate
from pallas_te.ops import casts, checkpoint, observe, reuse
from pallas_te.ops.operands import Operand, Side
from pallas_te.ops.sources import Copy, Pass, Source, Use, needs_amax
from pallas_te.ops.stages import Parameters, Stage
from pallas_te.sharding import auto, collectives, steps
from pallas_te.sharding.axes import Spec
from pallas_te.sharding.planning import Collectives, Groups

UNQUANTIZED = Recipe(None, None, None)
_WIDE = Matmul(None, None)
BOUNDS = "lhs_bound", "rhs_bound"


class _Uses(NamedTuple):
    """Each tensor takes part in two of the three products."""

    x: tuple[Use, Use]  # In y and in the kernel's gradient.
    kernel: tuple[Use, Use]  # In y and in x's gradient.
    dy: tuple[Use, Use]  # In x's gradient and in the kernel's.


class _Recast(NamedTuple):
    """What the backward pass needs to make a `Copy` by itself."""

    value: Expression
    amax: jax.Array | None


class _Saved(NamedTuple):
    """What the backward pass needs. Each list has an entry for x and one for the kernel.

    Attributes:
      copies: What it multiplies by.
      amaxes: What a delayed cast found.
      clipped: Where the gradient is to be zero.
      measures: For a numerics report.
      state: The parameters `history`, `seeds` and `site`, if there are any.
    """

    copies: list[Copy | _Recast | Rounded]
    amaxes: list[jax.Array | None]
    clipped: list[jax.Array | None]
    measures: list[list[observe.Measures]]
    state: Parameters


def _with_state(source: Source, state: Parameters, tensor: int) -> Source:
    return source._replace(history=state["history"][tensor] if "history" in state else None, seeds=state.get("seeds"))


def _largest(*amaxes: jax.Array | None) -> jax.Array:
    return scaling.amax_of(jnp.array([amax for amax in amaxes if amax is not None], jnp.float32))


@dataclasses.dataclass(frozen=True)
class DenseStage(Stage):
    """Parameters: `kernel`, `bias` if `has_bias`, under delayed scaling `history` and `inbox`, for
    stochastic rounding `seeds`, and any of `BOUNDS`, which replace the forward product's amaxes.

    Attributes:
      compute_dtype: That of unquantized products and of x's gradient.
      kernel_gradient_dtype: That of the kernel's gradient, and the bias's.
      collectives: All but `sum`, which the chain applies outside its custom gradient.
      split: The manual axes that split each dimension while it multiplies, as `Groups.spread` takes them.
      listener: Is told what the casts did. With one, there is also the parameter `site`.
      reads_either_way: Whether the matmul takes codes with tensor scales in whichever orientation they have.
    """

    compute_dtype: np.dtype
    kernel_gradient_dtype: np.dtype
    recipe: Recipe
    groups: Groups
    collectives: Collectives
    has_bias: bool
    split: Spec
    listener: observe.Listener | None = None
    reads_either_way: bool = False

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        """The roles of x, the kernel and y's gradient."""
        (batch, m, k, n, x_flipped, kernel_flipped), moves = self.groups, self.collectives
        x, kernel, y = self.groups.spread(self.split)
        return (
            Operand(Dims(batch, k, m) if x_flipped else Dims(batch, m, k), moves.gather_lhs, x),
            Operand(Dims(batch, n, k) if kernel_flipped else Dims(batch, k, n), moves.gather_rhs, kernel),
            Operand(Dims(batch, m, n), moves.scatter, y),
        )

    @property
    def checkpoint_name(self) -> str:
        """What a policy of `jax.checkpoint` knows the result by."""
        return checkpoint.BATCHED_PRODUCT if self.groups.batch else checkpoint.PRODUCT

    @property
    def _matmuls(self) -> tuple[Matmul, Matmul, Matmul]:
        return self.recipe.forward or _WIDE, self.recipe.dlhs or _WIDE, self.recipe.drhs or _WIDE

    @property
    def uses(self) -> _Uses:
        forward, dlhs, drhs = self._matmuls
        x_flipped, kernel_flipped = self.groups.lhs_flipped, self.groups.rhs_flipped

        def use(how: Matmul, quantizer: Quantizer | None, over_rows: bool, stream: int) -> Use:
            either_way = self.reads_either_way and all(q and q.granularity == "tensor" for q in (how.lhs, how.rhs))
            return Use(quantizer, over_rows, stream if quantizer and quantizer.is_stochastic else 0, either_way)

        return _Uses(
            x=(use(forward, forward.lhs, x_flipped, 0), use(drhs, drhs.rhs, not x_flipped, 5)),
            kernel=(use(forward, forward.rhs, not kernel_flipped, 1), use(dlhs, dlhs.rhs, kernel_flipped, 3)),
            dy=(use(dlhs, dlhs.lhs, False, 2), use(drhs, drhs.lhs, True, 4)),
        )

    @property
    def _reuses(self) -> tuple[bool, bool]:
        """Whether the backward pass takes x's forward codes, and the kernel's."""
        return self._matmuls[2].reuse_codes, self._matmuls[1].reuse_codes

    def without_kernel(self, capability: Capability) -> str | None:
        for quantizer in self.recipe.quantizers:
            if cast := casts.without_kernel(quantizer, capability):
                return cast
        for lhs, rhs in (
            (how.lhs.format, how.rhs.format) for how in self._matmuls if how.lhs and how.rhs and not how.fake
        ):
            if (lhs.dtype == INT8) != (rhs.dtype == INT8):
                return f"a product of {lhs} and {rhs}"
            if lhs.dtype == INT8 and not multiplies_int8(capability):
                return f"an int8 product at compute capability {'.'.join(map(str, capability))}"
        return None

    def for_target(self, target: Target) -> Stage:
        return dataclasses.replace(self, reads_either_way=target.reads_either_way)

    @property
    def input_quantizer(self) -> Quantizer | None:
        return self.uses.x[0].quantizer

    def start(self, run: Pass, parameters: Parameters) -> Parameters:
        # Every kernel's amax is ready at once, so all can share the first input's `pmax`.
        kernel = Source.of(parameters["kernel"]).grouped(self.operands[1].dims)
        is_measured = any(needs_amax(use.quantizer) for use in self.uses.kernel[: 1 + run.saves])
        return parameters | {"kernel": run.measured(kernel) if is_measured else kernel}

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        saved = _Saved(
            [], [], [], [], {name: parameters[name] for name in ("history", "seeds", "site") if name in parameters}
        )
        sides = [
            self._prepare(run, index, _with_state(source, saved.state, index), parameters.get(BOUNDS[index]), saved)
            for index, source in enumerate((x, parameters["kernel"]))
        ]
        y = self._multiply(run, sides, self._matmuls[0], self.dtype, parameters.get("bias"))
        return Source.of(checkpoint_name(collectives.scatter(y, self.collectives.scatter), self.checkpoint_name)), saved

    def _prepare(self, run: Pass, index: int, source: Source, bound: jax.Array | None, saved: _Saved) -> Side:
        """Casts x or the kernel for the forward product, and adds to `saved` what the backward pass needs of it."""
        operand, (use, later), value = self.operands[index], self.uses[index], source.value
        # A plain input is not kept for anything else, so its codes are the least that can be saved.
        is_kept = isinstance(value, Expression) and (index == 1 or value.array is None)
        saves = run.saves and not self._reuses[index]
        recasts = saves and self.recipe.recast and is_kept and later.quantizer is not None
        if recasts:
            source = run.measured(source) if needs_amax(later.quantizer) else source
            assert isinstance(value, Expression)
            amax = source.amax() if source.amax is not None and needs_amax(later.quantizer) else None
            saved.copies.append(_Recast(value, amax))
        wanted = [use] * (bound is None) + [later] * (saves and not recasts)
        copies, rounded = operand.copies(run, source, wanted, self.compute_dtype)[0], None
        if bound is None:
            now = copies.pop(0)
        elif self._matmuls[0].multiplies_codes:
            now = operand.bounded(run, source, use, bound)
        else:
            rounded = operand.emulated(source, use, bound)
            now = Copy(rounded.value().astype(self.compute_dtype))
        saved.copies.extend(copies)
        saved.amaxes.append(now.amax)

        clipped = None
        if run.saves and self._reuses[index]:
            saved.copies.append(rounded or operand.rounded(now, use))
        if run.saves and use.quantizer and use.quantizer.clip_gradient and isinstance(value, Expression):
            clipped = fake.is_clipped(
                value.evaluate(), use.quantizer.format, (rounded or operand.rounded(now, use)).scale_inv
            )
            clipped = clipped if bound is None else clipped & (bound >= 0)
        saved.clipped.append(clipped)
        if run.saves and self.listener is not None:
            saved.measures.append(
                observe.measure(run, operand, source, (use, later)[: 1 + saves], self.compute_dtype, bound)
            )
        return operand.side(operand.gathered(now, use), use)

    def backward(self, run: Pass, saved: _Saved, dy: Source) -> tuple[Source, Parameters]:
        (x, kernel, y), uses, (_, dlhs, drhs) = self.operands, self.uses, self._matmuls
        bias_dtype = self.kernel_gradient_dtype if self.has_bias else None
        dy = _with_state(dy, saved.state, 2)
        if self.listener is not None:
            measures = [*saved.measures, observe.measure(run, y, dy, uses.dy, self.compute_dtype)]
            observe.tell(self.listener, saved.state["site"], self.recipe, measures)
        # x meets dy in the kernel's gradient, and the kernel meets it in x's.
        dy_uses = {index: uses.dy[1 - index] for index in (1, 0) if not self._reuses[index]}
        copies, dbias = y.copies(run, dy, list(dy_uses.values()), self.compute_dtype, column_sums=bias_dtype)
        kept = {index: self._restore(run, saved, index, copies[0].data) for index in sorted(dy_uses)}
        gathered: dict[int, Copy] = {}
        pairs = {index: self._with_codes(run, saved, index, dy) for index in range(2) if self._reuses[index]}
        for (index, use), copy in zip(dy_uses.items(), copies, strict=True):
            if id(copy) not in gathered:
                gathered[id(copy)] = y.gathered(copy, use)
            pairs[index] = kept[index], y.side(gathered[id(copy)], use)

        dx = self._gradient(run, x, list(pairs[1][::-1]), self.groups.lhs_flipped, dlhs, self.compute_dtype)
        dw = self._gradient(run, kernel, list(pairs[0]), self.groups.rhs_flipped, drhs, self.kernel_gradient_dtype)
        dx, dw = (g if mask is None else jnp.where(mask, 0, g) for g, mask in zip((dx, dw), saved.clipped, strict=True))
        gradients = {"kernel": dw} | ({"bias": dbias} if self.has_bias else {})
        if "history" in saved.state:
            first = *saved.amaxes, pairs[1][1].copy.amax
            second = pairs[0][0].copy.amax, pairs[1][0].copy.amax, pairs[0][1].copy.amax
            gradients["inbox"] = reports.encode(jnp.stack(list(map(_largest, first, second))))
        return Source.of(dx), gradients

    def _with_codes(self, run: Pass, saved: _Saved, index: int, dy: Source) -> tuple[Side, Side]:
        kept, names = saved.copies[index], self.groups.names()
        assert isinstance(kept, Rounded)
        role = self.operands[index], self.uses[index][1], names[index]
        dy_role = self.operands[2], self.uses.dy[1 - index], names[2]
        return reuse.sides(run, kept, role, dy, dy_role, self.compute_dtype)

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

    def _restore(self, run: Pass, saved: _Saved, index: int, dy: jax.Array) -> Side:
        """Recasts and gathers once `dy` exists. XLA would otherwise do it early, and hold the result till now."""
        operand, use, kept = self.operands[index], self.uses[index][1], saved.copies[index]

        def late[T](tree: T) -> T:
            return lax.optimization_barrier((tree, dy))[0]

        if isinstance(kept, _Recast):
            source = _with_state(Source(kept.value), saved.state, index)
            if kept.amax is not None:
                amax = late(kept.amax)
                source = source._replace(amax=lambda: amax)
            elif use.quantizer is not None and use.quantizer.history:
                source = source._replace(history=late(source.history))
            else:
                source = source._replace(value=late(kept.value))
            (kept,), _ = operand.copies(run, source, [use], self.compute_dtype)
        elif any(operand.gather) or (use.either_way and auto.is_active()):  # XLA would keep the forward gather.
            kept = late(kept)
        assert isinstance(kept, Copy)
        return operand.side(operand.gathered(kept, use), use)

    def _multiply(
        self, run: Pass, sides: list[Side], how: Matmul, dtype: np.dtype, bias: jax.Array | None = None
    ) -> jax.Array:
        lhs, rhs = sides
        if how.multiplies_codes:
            as_stored = self.reads_either_way and lhs.copy.granularity == rhs.copy.granularity == "tensor"
            return steps.matmul(
                run.target,
                lhs.codes(run.target, as_stored),
                rhs.codes(run.target, as_stored),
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
