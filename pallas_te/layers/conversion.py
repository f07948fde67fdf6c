"""`convert` and `conversion_table`, for models of either Flax API."""

from collections.abc import Mapping
from typing import Any, overload

from flax import linen as nn
from flax import nnx

from pallas_te.conversion.function import ConvertedFunction, table_of
from pallas_te.conversion.rules import Plan
from pallas_te.conversion.table import ProductTable
from pallas_te.layers._conversion_table import ConversionTable
from pallas_te.layers.linen import conversion as linen_conversion
from pallas_te.layers.nnx import conversion as nnx_conversion
from pallas_te.ops.context import INHERIT, RecipeLike


def convert[Model](
    model: Model, recipe: RecipeLike = INHERIT, *, rules: Mapping[str, RecipeLike] | None = None
) -> Model:
    """A copy of a Flax model whose dense and einsum layers run quantized. Its parameter tree is the same.

    Args:
      model: An NNX or a Linen module. It is left as it is.
      recipe: A `Recipe`, `None` for no quantization, or `INHERIT` for `autocast`'s at each call.
      rules: Other recipes for parts of the model, by a shell-style pattern of the path: `"head"`,
        `"blocks/0"`, `"*/attention/out"`. A pattern covers everything below what it matches, and
        the first match decides. A rule that decides nothing, or whose recipe no layer can take, is
        an error: at once in NNX, and in Linen from `init` or `apply`.

    Returns:
      An instance of the model's class. `conversion_table` shows what was converted. If a recipe was
      given and no product is quantized, there is a warning.

    >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 2, rngs=nnx.Rngs(1)))
    >>> rows = conversion_table(convert(model, rules={"layers/1": None})).rows
    >>> [(row.path, row.recipe is not None) for row in rows]
    [('layers/0', True), ('layers/1', False)]
    """
    return _api_of(model).convert(model, Plan.of(recipe, rules))


@overload
def conversion_table(model: ConvertedFunction, /, *args: Any, **kwargs: Any) -> ProductTable: ...
@overload
def conversion_table(model: nnx.Module | nn.Module, /, *args: Any, **kwargs: Any) -> ConversionTable: ...
def conversion_table(model: Any, /, *args: Any, **kwargs: Any) -> ConversionTable | ProductTable:
    """Which layers or products run quantized under the present `autocast`, which do not, and why.

    Args:
      model: A result of `convert`, a model that holds one, or a result of `pallas_te.convert_function`.
      *args: For a function, the arguments of a call. For Linen, whose layers exist only during a call, the arguments
        of `init` after the key. Arrays may be `jax.ShapeDtypeStruct`s, and nothing is computed. NNX needs none.
      **kwargs: Likewise, in Linen with `method` among them.

    Returns:
      A table to print. A model's `rows` have `path`, `layer`, `weights`, `recipe` and `reason`. A function's have
      `path`, `operands`, `work`, `recipe` and `reason`, and its `share` is that of the work which is quantized.
    """
    if isinstance(model, ConvertedFunction):
        return table_of(model, args, kwargs)
    return ConversionTable(tuple(_api_of(model).survey(model, args, kwargs)))


def _api_of(model: Any) -> Any:
    if isinstance(model, nnx.Module):
        return nnx_conversion
    if isinstance(model, nn.Module):
        return linen_conversion
    got = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
    raise TypeError(
        f"model must be an instance of nnx.Module or of linen.Module, got {got}. "
        "For any other model or function, use pallas_te.convert_function."
    )
