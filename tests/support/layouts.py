"""The layouts that the sharding tests go through, on a mesh with axes `d`, `f` and `t`."""

from typing import NamedTuple

import jax
from jax import P
from jax.sharding import AxisType

import pallas_te as te

SIZES = {"d": 2, "f": 2, "t": 2}
WAYS = ["explicit", "auto", "manual", "manual unchecked", "manual over auto", "manual over explicit"]


def cpu_mesh(way):
    kind = AxisType.Auto if "auto" in way else AxisType.Explicit
    return jax.make_mesh(tuple(SIZES.values()), tuple(SIZES), (kind,) * 3, devices=jax.devices("cpu"))


class Layout(NamedTuple):
    """The shardings of an op's operands and result, and the axis arguments that say so inside `shard_map`."""

    operands: tuple[P, ...]
    result: P
    axes: dict


def dense_layout(kind, *, data=(), fsdp=(), sequence=False):
    """For x (batch, sequence, inputs), kernel and bias. `kind` is "column", "row" or "whole"."""
    batch, tensor = data + fsdp or None, ("t",) * (kind != "whole")
    tokens = "t" if sequence else None
    axes = {"fsdp_axes": fsdp, "sequence_axes": tokens}
    if kind == "row":
        return Layout((P(batch, None, "t"), P(tensor + fsdp), P()), P(batch, tokens), axes | {"contracting_axes": "t"})
    columns = tensor or None
    return Layout(
        (P(batch, tokens), P(fsdp or None, columns), P(columns)),
        P(batch, None, columns),
        axes | {"output_axes": columns},
    )


def mlp_layout(*, data=(), fsdp=(), tensor=None, sequence=False):
    """For x (batch, sequence, hidden), wi_kernel, wo_kernel, wi_bias, wo_bias and scale."""
    stream, shard = P(data + fsdp or None, tensor if sequence else None), fsdp or None
    axes = {"fsdp_axes": fsdp, "contracting_axes": tensor, "sequence_axes": tensor if sequence else None}
    return Layout((stream, P(shard, None, tensor), P(tensor, shard), P(None, tensor), P(), P()), stream, axes)


DENSE = {
    "data": dense_layout("whole", data=("d", "f", "t")),
    "fsdp": dense_layout("whole", data=("d",), fsdp=("f", "t")),
    "column": dense_layout("column"),
    "row": dense_layout("row"),
    "column, sequence, fsdp": dense_layout("column", data=("d",), fsdp=("f",), sequence=True),
    "row, sequence, fsdp": dense_layout("row", data=("d",), fsdp=("f",), sequence=True),
}
MLP = {
    "data": mlp_layout(data=("d", "f", "t")),
    "fsdp": mlp_layout(fsdp=("d", "f", "t")),
    "tensor": mlp_layout(data=("d", "f"), tensor="t"),
    "sequence": mlp_layout(data=("d", "f"), tensor="t", sequence=True),
    "fsdp, sequence": mlp_layout(fsdp=("d", "f"), tensor="t", sequence=True),
}


def mlp(x, wi, wo, wi_bias, wo_bias, scale, **options):
    return te.norm_mlp(x, wi, wo, wi_bias, wo_bias, scale=scale, norm="rms", activation="swiglu", **options)


def only(spec, names):
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return P(*(tuple(axis for axis in entry if axis in names) or None for entry in entries))


def called(way, op, layout):
    """`op` on whole arrays, called in one of `WAYS`. Those that are partly manual take only `d` in hand."""
    if way == "explicit":
        return lambda *operands: op(*operands, out_sharding=layout.result)
    if way == "auto":
        return lambda *operands: jax.lax.with_sharding_constraint(op(*operands), layout.result)
    manual = {"d"} if "over" in way else set(SIZES)
    if "over" in way:
        rest = layout._replace(result=only(layout.result, set(SIZES) - manual))
        fsdp = {"fsdp_axes": "d"} if "d" in layout.axes.get("fsdp_axes", ()) else {}
        local = called(way.split()[-1], lambda *operands, **options: op(*operands, **options, **fsdp), rest)
    else:
        local = lambda *operands: op(*operands, **layout.axes)  # noqa: E731
    return jax.shard_map(
        local,
        in_specs=tuple(only(spec, manual) for spec in layout.operands),
        out_specs=only(layout.result, manual),
        axis_names=manual,
        check_vma="unchecked" not in way,
    )
