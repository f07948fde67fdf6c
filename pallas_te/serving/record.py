"""The JSON record of a frozen model. `docs/reference/stored-formats.md` defines version 1, which has to stay readable.

Every name is spelled out here, so that no change to a class can change the format.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics import frozen
from pallas_te.numerics.formats import E2M1, E4M3, E5M2, Format, Int, MiniFloat, check_count, check_wide
from pallas_te.numerics.frozen import FrozenWeight, Layout
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.weights.weight import is_frozen

FILE = "pallas_te_frozen.json"
VERSION = 1

_FLOATS = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}
_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "int": (Int, ("bits", "signed", "half_shift", "bound_at")),
    "minifloat": (MiniFloat, ("exp_min", "exp_max", "sig_bits", "scaled")),
}

type Entry = dict[str, Any]


def _written(format: Format) -> Entry:
    for kind, (cls, fields) in _KINDS.items():
        if isinstance(format, cls):
            return {"kind": kind} | {field: np.asarray(getattr(format, field)).item() for field in fields}
    return {"kind": next(kind for kind, known in _FLOATS.items() if known == format)}


def _read(format: Entry) -> Format:
    if format["kind"] in _FLOATS:
        return _FLOATS[format["kind"]]
    cls, fields = _KINDS[format["kind"]]
    return cls(**{field: format[field] for field in fields})


def is_too_wide(dtype: np.dtype) -> bool:
    """Whether JAX, in its present mode, would narrow an array of this dtype."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def _without_loss(leaf: Any) -> Any:
    """A JAX array or, if that would change a value, a NumPy one."""
    if isinstance(leaf, jax.Array) or not is_too_wide((host := np.asarray(leaf)).dtype):
        return jnp.asarray(leaf)
    with np.errstate(over="ignore"):
        narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
    return jnp.asarray(narrow) if np.array_equal(narrow, host, equal_nan=True) else host


def describe(leaf: Any) -> tuple[Entry, dict[str, Any]]:
    """A leaf's entry, but for its path and checksums, and its arrays by role."""
    if is_frozen(leaf):
        how: Entry = {"format": _written(leaf.format), "granularity": leaf.granularity, "order": leaf.layout.order}
        how |= {"batch": leaf.layout.batch, "contracted": leaf.layout.contracted}
        arrays = {"codes": leaf.codes, "scale_inv": frozen.as_tensor(leaf).scale_inv}
        if leaf.scheme.is_two_level:
            arrays["tensor_scale_inv"] = leaf.tensor_scale_inv
        return {"shape": leaf.shape, "dtype": leaf.dtype.name, "frozen": how}, arrays
    leaf, entry = _without_loss(leaf), {}
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf, entry = jax.random.key_data(leaf), {"prng": str(jax.random.key_impl(leaf))}
    return {"shape": leaf.shape, "dtype": leaf.dtype.name} | entry, {"value": leaf}


def template(entry: Entry) -> Any:
    """The `FrozenWeight` or array that an entry describes, made of `ShapeDtypeStruct`s in their stored shapes."""
    shape, dtype = tuple(entry["shape"]), jnp.dtype(entry["dtype"])
    for size in shape:
        check_count("A dimension", size, 0)
    if (how := entry.get("frozen")) is None:
        return jax.ShapeDtypeStruct(shape, dtype)
    quantizer = Quantizer(_read(how["format"]), how["granularity"])
    layout = Layout(tuple(how["order"]), how["batch"], how["contracted"])
    if sorted(layout.order) != list(range(len(layout.order))) or len(layout.order) > len(shape):
        raise ValueError(f"{how['order']} is no order of the last dimensions of {shape}.")
    check_count("batch", layout.batch, 0, len(layout.order))
    check_count("contracted", layout.contracted, 0, len(layout.order) - layout.batch)
    codes: Any = jax.ShapeDtypeStruct(layout.stored(shape), quantizer.format.dtype)
    how = {"format": quantizer.format, "granularity": quantizer.granularity, "dtype": check_wide("dtype", dtype)}
    weight = FrozenWeight(codes=codes, scale_inv=codes, layout=layout, **how)
    scales = codes.update(shape=frozen.natural_shape(weight), dtype=weight.scheme.scale_dtype)
    tensor_scale = codes.update(shape=weight.stack_shape, dtype=jnp.float32) if weight.scheme.is_two_level else None
    return dataclasses.replace(weight, scale_inv=scales, tensor_scale_inv=tensor_scale)


def checksums(arrays: Sequence[Any]) -> list[int]:
    """Orbax does not check the bytes that it reads. These sums run on the arrays' devices, under any sharding."""
    return [int(total) for total in jax.device_get([_checksum(_in_words(x)) for x in arrays])]


def _in_words(x: Any) -> Any:
    return np.ravel(x).view(np.uint32) if isinstance(x, np.ndarray) and is_too_wide(x.dtype) else x


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    bits = (
        x if x.dtype == jnp.bool_ else lax.bitcast_convert_type(x, f"uint{min(jax.dtypes.itemsize_bits(x.dtype), 32)}")
    )
    odd = jnp.uint32(1)  # Each element is weighted by twice its flat index, plus 1.
    for dim in range(bits.ndim):
        stride = np.uint32(2 * math.prod(bits.shape[dim + 1 :]) % 2**32)
        odd += lax.broadcasted_iota(jnp.uint32, bits.shape, dim) * stride
    return jnp.sum(bits.astype(jnp.uint32) * odd, dtype=jnp.uint32)
