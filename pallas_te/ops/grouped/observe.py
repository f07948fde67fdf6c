"""What a grouped product tells a numerics report: each cast's measures, over all groups and without the padding."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_te.numerics import fake, nvfp4
from pallas_te.numerics.codes import Codes
from pallas_te.ops.grouped.rows import GroupedContext, Rows, dequantize
from pallas_te.ops.grouped.weights import GroupWeights
from pallas_te.ops.product import observe
from pallas_te.ops.product.observe import Measures
from pallas_te.ops.product.operand import Operand
from pallas_te.sharding import collectives


def of_rows(ctx: GroupedContext, x: Rows, operands: Sequence[Operand], made: Sequence[Codes]) -> list[Measures]:
    """Compares the codes that were `made` for `operands` with the tensor's float32 value."""
    _, is_real = ctx.groups.sources()
    in_real_run = jnp.repeat(is_real[:: nvfp4.WIDTH], nvfp4.WIDTH)  # A rotation spreads a run's rows over all of it.

    def values(operand: Operand, codes: Codes) -> jax.Array:
        return jnp.where((in_real_run if operand.rotated else is_real)[:, None], dequantize(codes, ctx.groups), 0)

    # A second cast can clip only what it reads, which are the first one's values.
    value, (first, *others) = jnp.where(is_real[:, None], x.evaluate(), 0), operands
    read = [value, *(values(first, made[0]) if x.rounds_twice(first, other) else value for other in others)]
    return _measures(value, read, operands, made, values)


def of_weights(weights: GroupWeights, operands: Sequence[Operand], made: Sequence[Codes]) -> list[Measures]:
    """The same for the weights, which are gathered first."""

    def values(operand: Operand, shards: Codes) -> jax.Array:
        return jax.vmap(lambda shard: operand.gather(shard).untransposed().dequantize())(shards)

    whole = collectives.gather(weights.matrices.astype(jnp.float32), ((), *operands[0].layout.gather))
    return _measures(whole, [whole] * len(operands), operands, made, values)


def _measures(
    x: jax.Array,
    read: Sequence[jax.Array],
    operands: Sequence[Operand],
    made: Sequence[Codes],
    values: Callable[[Operand, Codes], jax.Array],
) -> list[Measures]:
    found = []
    for source, operand, codes in zip(read, operands, made, strict=True):
        if operand.quantizer is not None:
            wanted, source = (nvfp4.rotate(each, 0, 1) if operand.rotated else each for each in (x, source))
            scale_inv = values(operand, dataclasses.replace(codes, data=jnp.ones_like(codes.data)))
            clipped = fake.is_clipped(source, operand.quantizer.format, scale_inv)
            found.append(observe.compare(wanted, values(operand, codes), clipped))
    return found
