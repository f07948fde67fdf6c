"""What `convert_function` does with each product, by its rules, and where each product's scaling state is."""

import collections
import dataclasses
import warnings
from collections.abc import Iterable, Sequence

from pallas_te._reverse_mode import is_selective
from pallas_te.conversion.evaluate import Site, Step
from pallas_te.conversion.gemm import Gemm
from pallas_te.conversion.products import Operand, Product
from pallas_te.conversion.rules import LayerRecipe, Path, Plan, listed
from pallas_te.numerics.recipe import Matmul, Recipe
from pallas_te.ops.context import resolve_recipe


@dataclasses.dataclass(frozen=True)
class Decision:
    """One product's fate.

    Attributes:
      product: The product.
      weight: Its operand that is taken as the weight, if it has one.
      choice: What the rules say of that weight.
      recipe: What the product runs with, or `None` if it stays as it is.
      reason: Why, or `""` for a product that has the function's recipe.
    """

    product: Product
    weight: Operand | None
    choice: LayerRecipe
    recipe: Recipe | None
    reason: str

    @property
    def site(self) -> Site:
        """For a product that has a recipe."""
        assert self.weight is not None and self.recipe is not None
        levels, depths = enumerate(self.product.scope), self.weight.source.depths
        way = tuple(Step(level.position, level.branch, depth in depths) for depth, level in levels)
        return Site(way, Gemm.of(self.product.equation, self.weight.position, self.recipe))

    @property
    def state_stack(self) -> tuple[int, ...]:
        """How many histories it has: one for each weight that a `scan` slices, and for each group."""
        assert self.weight is not None
        scans = (self.product.scope[depth].equation for depth in sorted(self.weight.source.depths))
        return tuple(scan.params["length"] for scan in scans) + self.site.gemm.histories


def decide(plan: Plan, product: Product) -> Decision:
    """Where both operands are weights, a rule for either decides."""
    if not product.weights:
        return Decision(product, None, LayerRecipe(None), None, product.obstacle or "")
    weight, choices = product.weights[0], [plan.choose(weight.source.path) for weight in product.weights]
    choice = next((choice for choice in choices if choice.source), choices[0])
    if product.obstacle:
        return Decision(product, weight, choice, None, product.obstacle)
    recipe, reason = resolve_recipe(choice.recipe), choice.source
    if recipe is None:
        reason = reason or "the recipe is None"
    elif any(level.name == "custom_jvp_call" for level in product.scope):
        recipe, reason = _forward_only(recipe), "only forward: a custom_jvp's own rule gives the gradient"
    return Decision(product, weight, choice, recipe, reason)


def _forward_only(recipe: Recipe) -> Recipe | None:
    """With no gradient to report its amaxes in, it cannot keep a history either."""
    if recipe.forward is None:
        return None
    lhs, rhs = (quantizer and quantizer.without_history() for quantizer in (recipe.forward.lhs, recipe.forward.rhs))
    forward: Matmul = dataclasses.replace(recipe.forward, lhs=lhs, rhs=rhs)
    return Recipe(forward, None, None)


def check_effect(plan: Plan, decisions: Sequence[Decision], read: Iterable[Path]) -> None:
    """Raises if a rule's recipe reaches no product, and warns of weights that stay wide although they have one.

    `read` has the parameters that this call uses at all. Another call may use the others.
    """
    verdicts: dict[Path, LayerRecipe | str] = dict.fromkeys(sorted(read), "no product has it as its weight")
    out_of_reach = {}
    for decision in sorted(decisions, key=lambda decision: decision.product.obstacle is None):
        product = decision.product
        for weight in product.weights:
            verdicts[weight.source.path] = product.obstacle or decision.choice
            if product.is_out_of_reach and resolve_recipe(plan.choose(weight.source.path).recipe):
                out_of_reach[weight.source.path] = decision.reason
    plan.check_rules_reach(verdicts)
    if any(decision.product.obstacle is None and decision.choice.recipe is not None for decision in decisions):
        if out_of_reach:
            warnings.warn(
                f"convert_function cannot reach some products, which stay unquantized: {listed(out_of_reach)}. "
                "Call pallas_te's ops there, or accept it with a rule such as {'its/path': None}.",
                stacklevel=4,
            )
        return
    in_products = {weight.source.path: verdicts[weight.source.path] for d in decisions for weight in d.product.weights}
    plan.warn_of_no_effect(
        in_products,
        "no product has a weight as an operand",
        "Weights are the arrays of the first argument, and pallas_te.layers.conversion_table lists the products.",
    )


def has_own_ops(decisions: Sequence[Decision]) -> bool:
    """Whether the function multiplies a weight with one of pallas_te's ops."""
    return any(is_selective(decision.product.equation) for decision in decisions)


def state_names(decisions: Sequence[Decision]) -> list[str | None]:
    """The name of each decision's scaling state, if it needs one. `docs/reference/stored-formats.md` fixes these.

    Products that take the same part of a parameter share a state, as two uses of one layer do.
    """
    names: list[str | None] = []
    stacks: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)
    for decision in decisions:
        if not (decision.weight and decision.recipe and decision.recipe.history):
            names.append(None)
            continue
        source, shape = decision.weight.source, (*decision.state_stack, decision.recipe.history)
        name = ("/".join(source.path) or "weight") + source.part
        if shape not in stacks[name]:
            stacks[name].append(shape)
        number = stacks[name].index(shape) + 1
        names.append(name if number == 1 else f"{name} #{number}")
    return names
