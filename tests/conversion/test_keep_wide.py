"""`keep_wide`, with NVFP4, in both kinds of conversion."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te import layers
from tests.support import oracle
from tests.support.converting import KEY, built, normal, verdicts

X, WEIGHTS = normal(0, 24, 32), [normal(seed, 32, 32) / 6 for seed in range(4)]
NVFP4, MXFP8 = te.NVFP4(), te.MXFP8()


def plain(parameters, x):
    for w in parameters["layers"]:
        x = jnp.tanh(x @ w)
    return x


@pytest.mark.parametrize("kind", ["function", "linen", "nnx"])
def test_the_first_and_last_layers_get_the_wider_recipe(kind):
    rules = te.keep_wide("layers_{}" if kind == "linen" else "layers/{}", 4, first=1, last=2, recipe=MXFP8)
    if kind == "function":
        found = verdicts(te.convert_function(plain, NVFP4, rules=rules), {"layers": WEIGHTS}, X)
    elif kind == "linen":
        model = layers.convert(nn.Sequential([nn.Dense(32) for _ in range(4)]), NVFP4, rules=rules)
        found = verdicts(model, X)
    else:
        model = built(lambda rngs: nnx.Sequential(*(nnx.Linear(32, 32, rngs=rngs) for _ in range(4))))
        found = verdicts(layers.convert(model, NVFP4, rules=rules), X)
    assert list(found.values()) == [MXFP8, NVFP4, MXFP8, MXFP8]


@pytest.mark.exhaustive
def test_a_converted_function_trains_with_the_preset_and_leaves_those_layers_alone():
    converted = te.convert_function(plain, NVFP4, rules=te.keep_wide("layers/{}", 2, last=1))
    parameters = {"layers": WEIGHTS[:2]}
    expected = jnp.tanh(jnp.tanh(te.dense(X, WEIGHTS[0], recipe=NVFP4)) @ WEIGHTS[1])
    assert oracle.error(converted(parameters, X), expected) < 1e-6

    @jax.jit
    def gradients(key):
        return jax.grad(lambda parameters: converted(parameters, X, rounding_key=key).sum())(parameters)["layers"]

    (first, last), (other_first, other_last) = map(gradients, jax.random.split(KEY))
    assert oracle.same_bytes(last, other_last)
    assert 0.01 < oracle.error(first, other_first) < 0.3


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("layers", {}, "must have one {}"),
        ("layers/{}", {}, "with first=, last= or both"),
        ("layers/{}", {"first": 3, "last": 2}, "last must be an integer from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(pattern, options, message):
    with pytest.raises(ValueError, match=message):
        te.keep_wide(pattern, 4, **options)


def test_a_count_beyond_the_models_is_an_error():
    converted = te.convert_function(plain, NVFP4, rules=te.keep_wide("layers/{}", 5, last=1))
    with pytest.raises(ValueError, match="layers/4"):
        jax.eval_shape(converted, {"layers": WEIGHTS}, X)
