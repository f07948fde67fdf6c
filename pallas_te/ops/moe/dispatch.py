"""Moves tokens to their experts as codes, and the experts' results back.

An *assignment* is one of a token's `top_k` choices. The gather kernel reads a token for each assignment, and writes its
codes in their place. On the way back, one fusion of XLA's makes each token's weighted sum. Only the codes for the first
GEMM travel. wgrad's, whose blocks run over tokens, are made from those where they arrive. One device does the same, so
expert parallelism changes no code.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels import cast
from pallas_te.kernels.cast import gather
from pallas_te.kernels.cast.gather import Picks
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.expression import MATRIX, Expression
from pallas_te.kernels.groups import BAND, Groups, alignment_for, take_rows
from pallas_te.kernels.target import Chip
from pallas_te.numerics import microscaling, scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.formats import FORMATS
from pallas_te.numerics.formulas import Dequantize
from pallas_te.ops.grouped.rows import GroupedContext, LazyRows, expected_amaxes, noise_of
from pallas_te.ops.moe.routing import MoEConfig
from pallas_te.ops.product.operand import Operand
from pallas_te.sharding import collectives
from pallas_te.sharding.amax import each_across
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.exchange import Exchange


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Where this device's assignments go. Its *outbox* is the padded layout, or else the rows to exchange. A pytree.

    Attributes:
      experts: `(tokens, top_k)`, as in `Choices`.
      assignments: For each row of the outbox, its index in the flattened `experts`.
      is_real: Whether the row has one.
      places: `(tokens, top_k)`: each assignment's row of the outbox.
      groups: The rows that this device's experts get.
      exchange: With expert parallelism.
      num_experts: On all devices together.
    """

    experts: jax.Array
    assignments: jax.Array
    is_real: jax.Array
    places: jax.Array
    groups: Groups
    exchange: Exchange | None
    num_experts: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(
        cls, config: MoEConfig, experts: jax.Array, expert_axes: Axes, chip: Chip, has_four_bits: bool
    ) -> "Dispatch":
        """Sorts the assignments by expert, and within an expert by token."""
        flat, (tokens, top_k), devices = experts.ravel(), experts.shape, lax.axis_size(expert_axes)
        rows, own_experts = jnp.arange(flat.size, dtype=jnp.int32), config.num_experts // devices
        sorted_experts, order = lax.sort((flat, rows), num_keys=1)
        places = jnp.zeros_like(order).at[order].set(rows, unique_indices=True)
        counts = (flat[:, None] == jnp.arange(config.num_experts, dtype=jnp.int32)[None]).sum(0, dtype=jnp.int32)
        alignment, exchange = alignment_for(chip, flat.size, own_experts, has_four_bits), None
        if devices > 1:
            capacity = devices * tokens * min(top_k, own_experts)
            if config.capacity_factor is not None:
                capacity = min(capacity, math.ceil(config.capacity_factor * flat.size))
            exchange, groups = Exchange.plan(counts, expert_axes, capacity, alignment)
            is_real = sorted_experts < config.num_experts
        else:
            groups = Groups.of(counts, flat.size, alignment)
            sources, is_real = groups.sources()
            order, places = take_rows(order, sources, is_real), groups.places(flat.size)[0][places]
        return cls(experts, order, is_real, places.reshape(experts.shape), groups, exchange, config.num_experts)

    @property
    def expert_axes(self) -> Axes:
        return self.exchange.axes if self.exchange else ()

    @property
    def tokens(self) -> jax.Array:
        """For each row of the outbox, its token or -1."""
        return jnp.where(self.is_real, self.assignments // self.experts.shape[1], -1)

    def of_tokens(self, x: jax.Array) -> jax.Array:
        """For each row of the outbox, its token's entry of `x`."""
        return take_rows(x, self.tokens, self.is_real)

    def of_assignments(self, x: jax.Array) -> jax.Array:
        """For each row of the outbox, its entry of `x`, which is `(tokens, top_k)`."""
        return take_rows(x.ravel(), self.assignments, self.is_real)

    def of_own_experts(self, x: jax.Array) -> jax.Array:
        """This device's part of a vector that has an entry for every expert."""
        count = self.groups.count
        return lax.dynamic_slice_in_dim(x, lax.axis_index(self.expert_axes) * count, count) if self.exchange else x

    def deliver(self, outbox: jax.Array, padding: Any = 0) -> jax.Array:
        """From the outbox to the padded layout, where the outbox has `padding` already if it is that."""
        return self.exchange.send(outbox, self.groups, padding) if self.exchange else outbox

    def collect(self, padded: jax.Array) -> jax.Array:
        """The inverse of `deliver`."""
        return self.exchange.send_back(padded, len(self.assignments)) if self.exchange else padded

    def combine(self, outbox: jax.Array, gates: jax.Array | None = None) -> jax.Array:
        """Each token's float32 sum of its rows, in the order of its choices and with no atomics."""
        terms = [self._rows_of_choice(outbox, choice) for choice in range(self.experts.shape[1])]
        if gates is not None:
            terms = [term * gates[:, choice, None] for choice, term in enumerate(terms)]
        return functools.reduce(operator.add, terms) + self.groups.fill

    def gate_gradients(self, outbox: jax.Array, dy: jax.Array) -> jax.Array:
        """The gradient of `combine`'s gates."""
        is_real = self.experts < self.num_experts
        rows = take_rows(outbox, self.places, is_real).astype(jnp.float32)
        return jnp.where(is_real, (rows * dy[:, None].astype(jnp.float32)).sum(-1), 0) + self.groups.fill

    def _rows_of_choice(self, outbox: jax.Array, choice: int) -> jax.Array:
        is_real = self.experts[:, choice] < self.num_experts
        return take_rows(outbox, self.places[:, choice], is_real).astype(jnp.float32)


def _travels_wide(operand: Operand) -> bool:
    """A square's amax needs all its tokens first. Four bits are too few for wgrad's codes to be made of them."""
    scheme = operand.tiling.scheme
    return operand.quantizer is None or scheme.is_2d or scheme.is_two_level


@dataclasses.dataclass(frozen=True)
class DispatchedRows:
    """`Rows` that are tokens `x`, once for each assignment and times any `gates`."""

    ctx: GroupedContext
    dispatch: Dispatch
    x: jax.Array
    gates: jax.Array | None = None

    def evaluate(self) -> jax.Array:
        return self.dispatch.deliver(self._outbox())

    def rounds_twice(self, first: Operand, later: Operand) -> bool:
        shares_codes = first.tiling.scheme.is_global and later.quantizer == first.quantizer
        return not (_travels_wide(first) or shares_codes)

    def cast(self, operands: Sequence[Operand], amaxes: jax.Array | None, seeds: jax.Array | None) -> list[Codes]:
        first, *others = operands
        if _travels_wide(first):
            wide = self.dispatch.deliver(self._outbox().astype(self.ctx.dtype))
            return LazyRows(self.ctx, Expression.of(wide, MATRIX)).cast(operands, amaxes, seeds)
        if first.tiling.scheme.is_global:
            codes = self._per_expert(first, amaxes, seeds)
        else:
            codes = self._per_token(first, seeds)
        return self.ctx.typed([codes, *(self._cast_again(first, codes, other, amaxes, seeds) for other in others)])

    def _outbox(self) -> jax.Array:
        rows = self.dispatch.of_tokens(self.x).astype(jnp.float32)
        return rows if self.gates is None else rows * self.dispatch.of_assignments(self.gates)[:, None]

    def _send_codes(self, operand: Operand, scales: jax.Array, seeds: jax.Array | None) -> jax.Array:
        """`scales` are `(rows of the outbox, blocks)`."""
        dispatch = self.dispatch
        if self.gates is not None:
            scales *= dispatch.of_assignments(self.gates)[:, None]
        count = jnp.int32(len(dispatch.tokens)) if dispatch.exchange else dispatch.groups.used_rows
        noise = noise_of(operand, seeds, dispatch.assignments, self.x.shape[1:])
        codes = gather.cast(self.ctx.target, self.x, Picks(dispatch.tokens, scales, count), operand.cast_spec, noise)
        return dispatch.deliver(self.ctx.typed(codes))

    def _per_expert(self, operand: Operand, amaxes: jax.Array | None, seeds: jax.Array | None) -> Codes:
        """Every device has all the experts' scales, so none travels."""
        dispatch, quantizer = self.dispatch, operand.quantizer
        assert quantizer is not None
        by_assignment = scaling.amax_of(self.x, axis=1)[:, None] * (1.0 if self.gates is None else self.gates)
        is_chosen = dispatch.experts[..., None] == jnp.arange(dispatch.num_experts, dtype=jnp.int32)[None, None]
        found = scaling.amax_of(jnp.where(is_chosen, by_assignment[..., None], 0), axis=(0, 1))
        amax = found = each_across(found, self.ctx.amax_axes + dispatch.expert_axes)
        if quantizer.history:
            expected = collectives.gather(expected_amaxes(amaxes, quantizer), (dispatch.expert_axes,))
            amax = jnp.where(expected > 0, expected, found)
        scale = operand.cast_spec.scale(amax)
        by_row = take_rows(scale, dispatch.of_assignments(dispatch.experts), dispatch.is_real)
        scale_inv, found = map(dispatch.of_own_experts, (scaling.invert(scale, found), found))
        data = self._send_codes(operand, by_row[:, None], seeds)
        return Codes(data, scale_inv, operand.tiling, amax=found if quantizer.history else None)

    def _per_token(self, operand: Operand, seeds: jax.Array | None) -> Codes:
        """A token's row or block scales travel with its codes."""
        (tokens, hidden), tiling = self.x.shape, operand.tiling
        length = tiling.scheme.block_length or hidden
        blocks = jnp.pad(self.x, ((0, 0), (0, -hidden % length))).reshape(tokens, -1, length)
        amax = self.dispatch.of_tokens(scaling.amax_of(blocks, axis=2))
        if self.gates is not None:
            amax *= self.dispatch.of_assignments(self.gates)[:, None]
        scale = operand.cast_spec.scale(amax)
        scale_inv = scaling.invert(scale, amax)
        if tiling.scheme.needs_power_of_two:
            scale_inv = microscaling.encode(scale_inv)
        data = self._send_codes(operand, scale, seeds)
        return Codes(data, tiling.from_natural(self.dispatch.deliver(scale_inv, 1), data.shape), tiling)

    def _cast_again(
        self, first: Operand, codes: Codes, operand: Operand, amaxes: jax.Array | None, seeds: jax.Array | None
    ) -> Codes:
        """Makes wgrad's operand of the codes that arrived. With one scale an expert, it is those same codes."""
        groups, scheme = self.ctx.groups, codes.scheme
        if not self.rounds_twice(first, operand):
            codes = codes.contracting(operand.contracts_rows)
            return self._transposed(codes) if operand.cast_spec.transposed else codes
        value = Expression({"codes": codes.data}, {}, {}, Dequantize(), MATRIX)
        if scheme.has_blocks:
            # bf16 holds any power of two.
            natural = codes.tiling.to_natural(codes.scale_inv, codes.data.shape)
            scale_inv = natural.T.astype(jnp.bfloat16 if scheme.needs_power_of_two else jnp.float32)
            value = dataclasses.replace(value, per_block={"scale_inv": scale_inv}, block_length=scheme.block_length)
        else:
            scale_inv = jnp.repeat(codes.scale_inv[groups.band_groups], BAND) if scheme.is_global else codes.scale_inv
            value = dataclasses.replace(value, per_row={"scale_inv": scale_inv})
        (again,) = LazyRows(self.ctx, value).cast([operand], amaxes, seeds)
        return again

    def _transposed(self, codes: Codes) -> Codes:
        if codes.data.dtype not in FORMATS:  # An emulated format, which only the twins run.
            return dataclasses.replace(codes, data=codes.data.T, transposed=True)
        spec = CastSpec(FORMATS[codes.data.dtype], transposed=True)
        (transpose,) = cast.cast(self.ctx.target, Expression.of(codes.data, MATRIX, self.ctx.groups), (spec,)).codes
        return dataclasses.replace(codes, data=transpose.data, transposed=True)
