"""`einsum`, as a `dot_general` for each pair of operands."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from opt_einsum import parser

from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments, dot
from pallas_te.ops.context import INHERIT, RecipeLike, left_wide, resolve_recipe
from pallas_te.ops.stages import noise
from pallas_te.ops.weights.weight import Weight, is_frozen
from pallas_te.sharding import collectives, tensors
from pallas_te.sharding.axes import AxesLike, manual_axes
from pallas_te.sharding.tensors import OutSharding, Tensor


def einsum(
    subscripts: str | ArrayLike,
    lhs: ArrayLike | QuantizedTensor | Sequence[Any] | None = None,
    rhs: ArrayLike | QuantizedTensor | FrozenWeight | Sequence[Any] | None = None,
    *more: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    reduction_order: Any = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    contracting_axes: AxesLike = None,
    output_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """`jnp.einsum` through `dot_general`, whose other arguments it takes but for the bounds.

    More than two operands are taken in pairs, in the order that `optimize` gives, and each pair with a dimension to
    contract is quantized. A single operand has no product, and is not.

    >>> einsum("btd,dhk->bthk", jnp.ones((2, 5, 8)), jnp.ones((8, 3, 4))).shape
    (2, 5, 3, 4)
    """
    given = [subscripts, lhs, *([] if rhs is None and not more else [rhs]), *more]
    text, operands = (subscripts, given[1:]) if isinstance(subscripts, str) else parser.convert_interleaved_input(given)
    if out is not None:
        raise NotImplementedError("out must be None, as in jnp.einsum: JAX's arrays cannot be written to.")
    recipe = resolve_recipe(recipe)
    if recipe is None or len(operands) == 1 or (dtype := dot.quantizable_dtype(*operands)) is None:
        options: dict[str, Any] = {"precision": precision, "preferred_element_type": preferred_element_type}
        options |= {} if reduction_order is None else {"reduction_order": reduction_order}
        with left_wide():
            y = jnp.einsum(text, *map(dot.wide, operands), optimize=optimize, out_sharding=out_sharding, **options)
        return collectives.total(y, manual_axes("contracting_axes", contracting_axes))
    dot.check_quantizable(precision, reduction_order)
    out_dtype = dot.result_dtype(preferred_element_type, dtype)
    if dtype == jnp.float16 != out_dtype and _outgrows_its_operands(text, operands):
        dtype, operands = jnp.dtype(jnp.float32), [dot.wide(x) for x in operands]
    options = {"recipe": recipe, "key": key, "dtype": dtype, "out_dtype": out_dtype, "amax_axes": amax_axes}
    if len(operands) == 2:
        x, weight = dot.operands_in(dtype, *operands)
        axes = {"contracting_axes": contracting_axes, "output_axes": output_axes}
        return quantized_einsum(text, x, weight, out_sharding=out_sharding, **axes, **options)
    if contracting_axes or output_axes:
        raise ValueError("contracting_axes and output_axes describe one product. Give einsum two operands.")

    def in_pairs(*arrays: jax.Array) -> jax.Array:
        return _in_pairs(text, arrays, optimize, **options)

    arrays = [jnp.asarray(dot.wide(operand)).astype(dtype) for operand in operands]
    if out_sharding is not None:  # It says nothing of the products on the way, so as in jnp those are left to XLA.
        return jax.sharding.auto_axes(in_pairs, out_sharding=out_sharding)(*arrays)
    return in_pairs(*arrays)


def _outgrows_its_operands(subscripts: str, operands: Sequence[Any]) -> bool:
    """Whether an integer, a sum or a product on the way to the result has to be held, which float16 might not do."""
    if any(map(is_frozen, operands)):
        return False
    if len(operands) > 2 or any(jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.integer) for x in operands):
        return True
    left, right, output = map(set, parse_subscripts(subscripts, *map(np.shape, operands)))
    return bool((left ^ right) - output)


def _in_pairs(
    subscripts: str, arrays: Sequence[jax.Array], optimize: Any, key: Any, out_dtype: Any, **options: Any
) -> jax.Array:
    shapes = [x.shape for x in arrays]
    *inputs, output = parse_subscripts(subscripts, *shapes)
    path, _ = opt_einsum.contract_path(f"{','.join(inputs)}->{output}", *shapes, shapes=True, optimize=optimize)
    keys = itertools.repeat(None) if key is None else iter(noise.split(key, len(arrays) - 1))
    pending = list(zip(inputs, arrays, strict=True))
    for step in path:
        (left, y), *others = [pending[index] for index in step]
        pending = [operand for index, operand in enumerate(pending) if index not in step]
        while others:
            right, x = others.pop(0)
            later = "".join(letters for letters, _ in pending + others)
            is_last = not pending and not others
            kept = output if is_last else "".join(c for c in dict.fromkeys(left + right) if c in later + output)
            pair, result = f"{left},{right}->{kept}", out_dtype if is_last else options["dtype"]
            if set(left) & set(right) <= set(kept):
                y = jnp.einsum(pair, y, x, precision="highest", preferred_element_type=result)
            else:
                y = quantized_einsum(pair, y, Weight(x), key=next(keys), out_dtype=result, out_sharding=None, **options)
            left = kept
        pending.append((left, y))
    [(_, y)] = pending
    return y


def quantized_einsum(
    subscripts: str, x: Tensor, weight: Weight, *, out_sharding: OutSharding, **options: Any
) -> jax.Array:
    """The einsum of two checked operands. `options` are those of `dot.quantized_dot`."""
    left, right, output = parse_subscripts(subscripts, x.shape, weight.shape)
    x, left = _simplified(x, left, dict(zip(right, weight.shape, strict=True)), output)
    weight, right = _simplified(weight, right, dict(zip(left, x.shape, strict=True)), output)
    x, left = _simplified(x, left, dict(zip(right, weight.shape, strict=True)), output)
    batch = [letter for letter in left if letter in right and letter in output]
    contracted = [letter for letter in left if letter in right and letter not in output]
    product = batch + [letter for letter in left + right if letter not in batch + contracted]
    if (spec := tensors.out_spec(out_sharding, len(output), (x, weight))) is not None:
        out_sharding = jax.P(*(spec[output.index(letter)] or None for letter in product))
    numbers: Any = [
        [[side.index(letter) for letter in group] for side in (left, right)] for group in (contracted, batch)
    ]
    y = dot.quantized_dot(x, weight, numbers, out_sharding=out_sharding, **options)
    return y.transpose([product.index(letter) for letter in output])


def parse_subscripts(subscripts: str, *shapes: Sequence[int]) -> tuple[str, ...]:
    """The letters of each operand and of the result, with any ellipsis spelled out."""
    complaint = f"subscripts {subscripts!r} do not describe {len(shapes)} operands of shapes {shapes}"
    try:
        inputs, output, _ = parser.parse_einsum_input((subscripts, *shapes), shapes=True)
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(f"{complaint}: {error}") from None
    operands = inputs.split(",")
    if list(map(len, operands)) != list(map(len, shapes)) or len(set(output)) != len(output):
        raise ValueError(f"{complaint}.")
    return *operands, output


def _simplified(x: Any, letters: str, other: dict[str, int], output: str) -> tuple[Any, str]:
    """Does what involves one operand alone: diagonals, sums, and dimensions of 1 that broadcast."""
    broadcast = [dim for dim, letter in enumerate(letters) if x.shape[dim] == 1 and other.get(letter, 1) != 1]
    left = "".join(letter for dim, letter in enumerate(letters) if dim not in broadcast)
    kept = "".join(letter for letter in dict.fromkeys(left) if letter in other or letter in output)
    if kept == letters:
        return x, kept
    name = f"The operand {letters!r}"
    array = x.array(name) if isinstance(x, Weight) else arguments.array(name, x)
    array = jnp.einsum(f"{left}->{kept}", array.squeeze(broadcast))
    return x.with_master(array) if isinstance(x, Weight) else array, kept
