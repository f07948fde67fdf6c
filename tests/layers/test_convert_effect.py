"""A conversion does what it was asked to, or says that it did not."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te.layers import convert
from tests.support.converting import KEY, built, function_of, quantized, variables_of

pytestmark = pytest.mark.filterwarnings("error")
TOKENS, FP8 = jnp.arange(4), te.CurrentScaling()


class Head(nnx.Linear):
    pass


class Nnx(nnx.Module):
    def __init__(self, precision, rngs):
        self.embed = nnx.Embed(4, 8, rngs=rngs)
        self.head = Head(8, 4, precision=precision, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.embed(tokens))


class Linen(nn.Module):
    precision: str | None

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(4, precision=self.precision, name="head")(nn.Embed(4, 8, name="embed")(tokens))


def model_of(api, precision=None):
    return built(lambda rngs: Nnx(precision, rngs)) if api == "nnx" else Linen(precision)


def use(api, precision=None, **options):
    """Converts, and goes as far as each API needs to know the layers."""
    model = convert(stock := model_of(api, precision), **options)
    if api == "linen init":
        jax.eval_shape(model.init, KEY, TOKENS)
    elif api == "linen apply":
        jax.eval_shape(model.apply, variables_of(stock, TOKENS), TOKENS)


each_use = pytest.mark.parametrize("api", ["nnx", "linen init", "linen apply"])


@each_use
def test_a_rule_that_cannot_be_honoured_is_an_error(api):
    with pytest.raises(ValueError, match=r"'embed' gives a recipe to nothing.*embed \(an embedding"):
        use(api, rules={"embed": FP8})
    with pytest.raises(ValueError, match=r"head \(precision=highest\)"):
        use(api, "highest", rules={"head": FP8})
    with pytest.raises(ValueError, match=r"'\*' gives a recipe to nothing"):
        use(api, rules={"head": FP8, "*": FP8})
    use(api, recipe=None, rules={"*": FP8})
    use(api, rules={"embed": None})


@each_use
def test_a_conversion_that_quantizes_nothing_warns_unless_that_was_asked_for(api):
    with pytest.warns(UserWarning, match=r"quantizes no product.*head \(precision=highest\)"):
        use(api, "highest")
    with pytest.warns(UserWarning, match=r"quantizes no product.*head \(rule 'head'\)"):
        use(api, rules={"head": None})
    use(api, recipe=None)


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("precision", ["fastest", "bfloat16"])
def test_the_default_precision_is_converted_under_any_name(api, precision):
    model = convert(model_of(api, precision))
    assert quantized(function_of(model), variables_of(model, TOKENS), TOKENS) == 1


def test_the_stock_classs_method_runs_quantized_on_a_converted_model():
    model = convert(Linen(None))
    variables = variables_of(model, TOKENS)
    assert quantized(nn.apply(Linen.__call__, model), variables, TOKENS) == 1
    assert quantized(lambda variables: Linen.__call__(model.bind(variables), TOKENS), variables) == 1


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_converted_model_can_be_pickled(api):
    model = convert(model_of(api), rules={"head": te.MXFP8()})
    copy, variables = pickle.loads(pickle.dumps(model)), variables_of(model, TOKENS)
    assert type(copy) is type(model)
    assert quantized(function_of(copy), variables, TOKENS) == 1
    np.testing.assert_array_equal(function_of(copy)(variables, TOKENS), function_of(model)(variables, TOKENS))
