"""Compiles a sharded step for GPUs, and counts what its collectives send."""

import collections
import math

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from pallas_te.offline import compiler, wire
from tests.support.helpers import with_gradients
from tests.support.layouts import MLP, SIZES, called, mlp

BATCH, SEQUENCE, HIDDEN, INTERMEDIATE = 8, 512, 1024, 3072
STREAM = BATCH, SEQUENCE, HIDDEN


def compile_step(way, op, layout, shapes, sizes=SIZES, weights=jnp.bfloat16, chip="hopper"):
    mesh = compiler.gpu_mesh(AxisType.Auto if "auto" in way else AxisType.Explicit, chip, **sizes)
    shardings = [jax.NamedSharding(mesh, spec) for spec in (layout.result, *layout.operands)]
    dtypes = [jnp.bfloat16] * 2 + [weights] * (len(shapes) - 2)
    arguments = [jax.ShapeDtypeStruct(*pair, sharding=s) for *pair, s in zip(shapes, dtypes, shardings, strict=True)]
    outputs = shardings[0], tuple(shardings[1:])
    step = with_gradients(called(way, op, layout))
    return compiler.compile_for_gpu(step, *arguments, mesh=mesh, out_shardings=outputs)


def mlp_shapes(stream=STREAM, intermediate=INTERMEDIATE):
    hidden = stream[-1]
    return stream, stream, (hidden, 2, intermediate), (intermediate, hidden), (2, intermediate), (hidden,), (hidden,)


def matrices_sent(compiled):
    """The KiB that go into each kind of collective, by element size. Vectors and scalars are rounded away."""
    totals = collections.Counter()
    for collective in wire.collectives(compiled):
        element = collective.operand.bytes // math.prod(collective.operand.shape)
        totals[collective.kind, element] += collective.operand.bytes
    return {kind: round(total / 2**16) * 64 for kind, total in totals.items() if total > 2**15}


GATHER, SCATTER, SUM = ("all-gather", 1), ("reduce-scatter", 2), ("all-reduce", 2)
# Whole tensors, in Ki elements: the stream, a wider one, one kernel and the MLP's two.
X, WIDE_X, W = (size // 1024 for size in (math.prod(STREAM), BATCH * SEQUENCE * INTERMEDIATE, HIDDEN * INTERMEDIATE))
WS = 3 * W
MLP_COLLECTIVES = {
    "data": {SUM: 2 * WS},
    "fsdp": {GATHER: 2 * WS / 8, SCATTER: 2 * WS},
    "tensor": {SUM: 2 * (2 * X / 4 + WS / 2)},
    "sequence": {GATHER: 3 * X / 8, SCATTER: 2 * 2 * X / 4, SUM: 2 * WS / 2},
    "fsdp, sequence": {GATHER: 3 * X / 8 + 2 * WS / 8, SCATTER: 2 * (2 * X / 4 + WS / 2)},
}


def matrices_sent_on_blackwell(way, recipe, layout):
    """Needs a process that has claimed the compiler for Blackwell."""

    def op(*operands, **options):
        return mlp(*operands, recipe=recipe, key=jax.random.key(0), **options)

    return matrices_sent(compile_step(way, op, MLP[layout], mlp_shapes(), chip="blackwell"))
