"""What the two `Sequential`s have in common: the stages that each layer stands for, and the runs that they form.

A *run* is a stretch of neighbouring layers that fuse. A layer that fuses has a method `_stages(x)`, which gives its
stages for an input of x's shape and dtype.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pallas_te.layers import _shared
from pallas_te.layers._shared import Sizes, Values
from pallas_te.numerics.formulas import Activation
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.arguments import NormName
from pallas_te.ops.chain import fusion
from pallas_te.ops.context import resolve_recipe
from pallas_te.ops.product.build import dense_stage
from pallas_te.ops.stages.base import Stage, shaped_like
from pallas_te.ops.stages.cast import CastStage, GradientCastStage
from pallas_te.ops.stages.elementwise import ActivationStage, BiasStage, NormStage
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding.axes import AxesLike
from pallas_te.sharding.tensors import OutSharding


def norm_stages(layer: Any, name: NormName, x: Any, values: Values) -> list[Stage]:
    norm = arguments.make_norm(name, layer.epsilon, layer.zero_centered)
    return [NormStage.of(x, norm, values.get("scale"), values.get("bias"), _shared.compute_dtype(layer, x, values))]


def dense_stages(layer: Any, x: Any, values: Values, axis: Sizes = -1) -> list[Stage]:
    weight, dtype = Weight.of("kernel", values["kernel"]), _shared.compute_dtype(layer, x, values)
    recipe, contracted = resolve_recipe(layer.recipe), len(_shared.as_tuple(axis))
    product = dense_stage(x, weight, values.get("bias"), recipe, dtype, contracted=contracted)
    if layer.quantizer is None:
        return [product]
    return [product, CastStage.of(product.result(x), _shared.output_quantizer(layer.quantizer))]


def bias_stages(x: Any, values: Values) -> list[Stage]:
    return [BiasStage(x.dtype, arguments.array("bias", values["bias"]))]


def activation_stages(layer: Any, x: Any) -> list[Stage]:
    return [ActivationStage(x.dtype, Activation(layer.activation), layer.stacked)]


def check_quantize(layer: Any) -> None:
    """Checks a `Quantize`'s options."""
    for name in ("forward", "backward"):
        if not isinstance(getattr(layer, name), bool):
            raise ValueError(f"Quantize's {name} must be True or False, got {getattr(layer, name)!r}.")
    resolve_recipe(layer.recipe)


def quantize_stages(layer: Any, x: Any, draw: Callable[[], Any]) -> list[Stage]:
    """The value is cast as a product's input would be, and the gradient as a product's dy would be."""
    check_quantize(layer)
    if (recipe := resolve_recipe(layer.recipe)) is None:
        return []

    def cast(quantizer: Quantizer) -> CastStage:
        return CastStage.of(x, quantizer, draw() if quantizer.is_stochastic else None)

    stages: list[Stage] = []
    if layer.forward and recipe.forward and recipe.forward.lhs:
        stages.append(cast(recipe.forward.lhs))
    gradient_quantizers = [how.lhs for how in (recipe.dlhs, recipe.drhs) if how and how.lhs]
    if layer.backward and gradient_quantizers:
        stages.append(GradientCastStage(x.dtype, cast(gradient_quantizers[0])))
    return stages


def apply_run(layers: Sequence[Any], x: Any, out_sharding: OutSharding = None, amax_axes: AxesLike = None) -> Any:
    """Applies layers that all fuse."""
    x = arguments.tensor("x", x)
    stages, result = list[Stage](), shaped_like(x)
    for layer in layers:
        for stage in layer._stages(result):
            stages.append(stage)
            result = stage.result(result)
    return fusion.run(stages, x, out_sharding=out_sharding, amax_axes=amax_axes)


@dataclasses.dataclass(frozen=True)
class Fuser:
    """Finds the runs among one Flax API's layers.

    Attributes:
      kinds: The layers that fuse.
      take_codes: The layers that a run may hand a `QuantizedTensor`. Any other layer gets an array, so that
        a model which works with no recipe also works with a recipe.
    """

    kinds: tuple[type, ...]
    take_codes: tuple[type, ...]

    def fuses(self, layer: Any) -> bool:
        # A subclass or a lifted module with a `__call__` of its own may compute something else.
        if not any(isinstance(layer, kind) and type(layer).__call__ is kind.__call__ for kind in self.kinds):
            return False
        axes = sorted(_shared.as_tuple(getattr(layer, "axis", -1)))
        return not _shared.as_tuple(getattr(layer, "batch_dims", ())) and axes == list(range(-len(axes), 0))

    def functions(
        self, layers: Sequence[Any], keywords: Collection[str], out_sharding: OutSharding, amax_axes: AxesLike
    ) -> list[Callable[..., Any]]:
        """The layers, with one function in place of each run."""
        for index, layer in enumerate(layers):
            if not callable(layer):
                raise TypeError(f"Sequential's layer {index} must be a module or a function, got {layer!r}.")
        if axes := sorted({"feature_axes", *_shared.ManualAxes.__annotations__}.intersection(keywords)):
            raise TypeError(f"Sequential cannot tell which layer {axes[0]} is for. Call that layer by itself.")
        if (own := sorted({"residual", "lhs_bound"}.intersection(keywords))) and layers and self.fuses(layers[0]):
            raise TypeError(f"Sequential cannot give {own[0]} to a layer that it fuses. Call that layer by itself.")
        if out_sharding is not None and not (layers and self.fuses(layers[-1])):
            raise ValueError("out_sharding needs Sequential to end in a layer that fuses. Reshard the result instead.")

        def fused(run: list[Any], following: list[Any], x: Any) -> Any:
            y = apply_run(run, x, None if following else out_sharding, amax_axes)
            keeps_codes = not following or isinstance(following[0], self.take_codes)
            return y.dequantize() if isinstance(y, QuantizedTensor) and not keeps_codes else y

        groups = [(fuses, list(run)) for fuses, run in itertools.groupby(layers, self.fuses)]
        functions: list[Callable[..., Any]] = []
        for (fuses, run), (_, following) in itertools.pairwise([*groups, (False, [])]):
            if fuses:
                functions.append(functools.partial(fused, run, following))
            else:
                functions += run
        return functions
