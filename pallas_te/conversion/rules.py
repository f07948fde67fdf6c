"""Which recipe a conversion gives the layer or the weight at each path."""

import dataclasses
import difflib
import fnmatch
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from pallas_te.numerics.formats import check_count
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops.context import INHERIT, RecipeLike, resolve_recipe

type Path = tuple[str, ...]


class LayerRecipe(NamedTuple):
    """A layer's recipe, and where the recipe came from, if it is not the model's."""

    recipe: RecipeLike
    source: str = ""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of a conversion: the model's recipe, and pairs of a path pattern and another recipe."""

    recipe: RecipeLike
    rules: tuple[tuple[str, RecipeLike], ...]

    @classmethod
    def of(cls, recipe: RecipeLike, rules: Mapping[str, RecipeLike] | None) -> Self:
        """Checks the arguments."""
        resolve_recipe(recipe)
        rules = {} if rules is None else rules
        if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
            raise TypeError(f"rules must map path patterns to recipes, as {{'head': None}} does, got {rules!r}.")
        for pattern, value in rules.items():
            try:
                resolve_recipe(value)
            except ValueError as error:
                raise ValueError(f"In rules[{pattern!r}]: {error}") from None
        return cls(recipe, tuple(rules.items()))

    def choose(self, path: Path, own: RecipeLike = INHERIT) -> LayerRecipe:
        """The first rule that matches, or else the layer's `own` recipe, or else the model's."""
        for pattern, recipe in self.rules:
            if _matches(pattern, path):
                return LayerRecipe(recipe, f"rule {pattern!r}")
        if own in (INHERIT, self.recipe):
            return LayerRecipe(self.recipe)
        return LayerRecipe(own, "its own recipe")

    def check(self, paths: Iterable[Path], kind: str = "module with parameters") -> None:
        """Raises unless every rule is the first to match one of `paths`, each of which names a `kind`."""
        paths = set(paths)
        for pattern, _, claimed in self._claims(paths):
            if claimed:
                continue
            if any(_matches(pattern, path) for path in paths):
                raise ValueError(
                    f"The rule {pattern!r} has no effect: earlier rules take all that it matches. Put it before them."
                )
            names = sorted("/".join(path) for path in paths)
            nearest = difflib.get_close_matches(pattern, names, n=6, cutoff=0)
            raise ValueError(
                f"The rule {pattern!r} matches no {kind}. The nearest paths are {nearest}. "
                "A pattern starts at the model's root: '*/name' finds a name further down."
            )

    def _claims(self, paths: Iterable[Path]) -> Iterator[tuple[str, RecipeLike, set[Path]]]:
        """Each rule, with the paths that it is the first to match."""
        unclaimed = set(paths)
        for pattern, recipe in self.rules:
            claimed = {path for path in unclaimed if _matches(pattern, path)}
            unclaimed -= claimed
            yield pattern, recipe, claimed

    def check_effect(self, verdicts: Mapping[Path, LayerRecipe | str]) -> None:
        """Raises if a rule's recipe reaches no layer that can take it, and warns if no layer gets a recipe.

        `verdicts` has, for each module with parameters, its recipe or why it can have none.
        """
        self.check_rules_reach(verdicts)
        if all(isinstance(verdict, str) or verdict.recipe is None for verdict in verdicts.values()):
            advice = "For products in your own code, use pallas_te.convert_function or call pallas_te.einsum."
            self.warn_of_no_effect(verdicts, "the model has no parameters", advice)

    def check_rules_reach(self, verdicts: Mapping[Path, LayerRecipe | str]) -> None:
        """Raises if nothing that a rule matches can take the rule's recipe."""
        obstacles = {path: verdict for path, verdict in verdicts.items() if isinstance(verdict, str)}
        for pattern, recipe, claimed in self._claims(verdicts):
            if recipe is not None and claimed and claimed <= obstacles.keys():
                raise ValueError(
                    f"The rule {pattern!r} gives a recipe to nothing that can be quantized: "
                    f"{listed({path: obstacles[path] for path in sorted(claimed)})}. Remove the rule."
                )

    def warn_of_no_effect(self, verdicts: Mapping[Path, LayerRecipe | str], if_none: str, advice: str) -> None:
        """For a conversion that quantizes nothing: warns, unless it was given no recipe."""
        if any(recipe is not None for recipe in (self.recipe, *dict(self.rules).values())):
            reasons = listed({path: _reason(verdict) for path, verdict in verdicts.items()})
            warnings.warn(f"This conversion quantizes no product: {reasons or if_none}. {advice}", stacklevel=5)


def keep_wide(
    pattern: str, layers: int, *, first: int | None = None, last: int | None = None, recipe: Recipe | None = None
) -> dict[str, Recipe | None]:
    """Rules for a conversion that keep a model's first and last layers out of its recipe, as NVFP4 needs.

    Args:
      pattern: A layer's path, with `{}` for its number. The layers of a `scan` have one path, and so cannot differ.
      layers: How many there are, numbered from 0.
      first: How many to keep at the start.
      last: How many to keep at the end.
      recipe: What they get instead. `None` leaves them unquantized.

    Returns:
      A dictionary for `rules=`, to which `|` can add more.

    >>> keep_wide("blocks/{}", 32, first=1, last=2)
    {'blocks/0': None, 'blocks/30': None, 'blocks/31': None}
    """
    if not isinstance(pattern, str) or pattern.count("{}") != 1:
        raise ValueError(f"pattern must have one {{}} for the layer's number, as 'blocks/{{}}' does, got {pattern!r}.")
    if first is None and last is None:
        raise ValueError("Say how many layers to keep wide, with first=, last= or both.")
    first, last = (0 if count is None else count for count in (first, last))
    check_count("layers", layers, 1)
    check_count("first", first, 0, layers)
    check_count("last", last, 0, layers - first)
    numbers = *range(first), *range(layers - last, layers)
    return {pattern.replace("{}", str(number)): recipe for number in numbers}


def _reason(verdict: LayerRecipe | str) -> str:
    """Why a module is not quantized."""
    if isinstance(verdict, str):
        return verdict
    return verdict.source or "no recipe"


def listed(reasons: Mapping[Path, str], most: int = 4) -> str:
    """The first few paths, each with its reason."""
    named = [f"{'/'.join(path) or 'the model'} ({reason})" for path, reason in reasons.items()]
    text = ", ".join(named[:most])
    if len(named) > most:
        text += f" and {len(named) - most} more"
    return text


def _matches(pattern: str, path: Path) -> bool:
    name = "/".join(path)
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")
