"""How a conversion's rules meet the layers of this package."""

from typing import Any

from pallas_te.conversion.rules import LayerRecipe, Plan
from pallas_te.ops.context import INHERIT, RecipeLike


def unconverted(own: RecipeLike) -> LayerRecipe:
    """The recipe of a layer of this package that no conversion has reached."""
    return Plan(INHERIT, ()).choose((), own)


def takes_a_recipe(layer: Any) -> bool:
    """Whether `layer` has a `recipe`, and its class is or derives from a layer of this package."""
    return "recipe" in vars(layer) and any(cls.__module__.startswith(f"{__package__}.") for cls in type(layer).__mro__)
