"""A derivative other than a first-order gradient is right or an error, and never zero."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import P, lax

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import _attention
from tests.support import oracle
from tests.support.cudnn_model import pretend_cudnn
from tests.support.layouts import cpu_mesh

X, W = (oracle.normal(seed, 16, 16, dtype=np.float32) for seed in range(2))
HEADS = layers.linen.AttentionConfig(2, causal=True)


def module(layer):
    return lambda x, w: layer.apply(layer.init(jax.random.key(0), x[None]), (x @ w)[None])[0]


def attention(x, w):
    heads = (x @ w).reshape(1, 16, 2, 8).astype(jnp.bfloat16)
    return _attention.attend(HEADS, heads, heads, heads, _attention.Extras(), None).astype(x.dtype)


def scanned(x, w):
    return lax.scan(jax.checkpoint(lambda x, _: (te.dense(x, w), None)), x, length=2)[0]


OPS = {
    "dense": te.dense,
    "block": functools.partial(te.dense, recipe=te.BlockScaling()),
    "int8": functools.partial(te.dense, recipe=te.Int8()),
    "einsum": functools.partial(te.einsum, "mk,kn->mn"),
    "bounded": functools.partial(te.dense, lhs_bound=3.0),
    "norm": lambda x, w: te.layer_norm(x, w[0]),
    "norm and cast": lambda x, w: te.rms_norm(x, w[0], quantizer=te.Quantizer(te.E4M3)).dequantize(),
    "quantize": lambda x, w: te.quantize(x * w, te.E4M3).dequantize(),
    "mlp": lambda x, w: te.norm_mlp(x, w[:, None], w),
    "vmap": jax.vmap(te.dense, (0, None)),
    "scan of checkpoint": scanned,
    "attention": attention,
    "layer": module(layers.linen.TransformerLayer(HEADS, 16)),
    "converted": module(layers.convert(nn.Dense(16))),
}


def penalty(op):
    return lambda w: (jax.grad(lambda x: jnp.sin(op(x, w)).sum())(X) ** 2).sum()


def loss(op):
    return lambda w: jnp.sin(op(X, w)).sum()


SECOND = {
    "gradient penalty": lambda op: jax.grad(penalty(op)),
    "maml": lambda op: jax.grad(lambda w: loss(op)(w - 0.1 * jax.grad(loss(op))(w))),
    "hessian": lambda op: jax.hessian(loss(op)),
    "hessian times a vector": lambda op: lambda w: jax.jvp(jax.grad(loss(op)), (w,), (w,))[1],
    "value beside a gradient": lambda op: jax.grad(lambda w: jax.value_and_grad(loss(op))(w)[0]),
    "cotangent": lambda op: jax.grad(lambda w: jax.vjp(op, X, W)[1](w.reshape(op(X, W).shape))[0].sum()),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("how", SECOND)
@pytest.mark.exhaustive(unless="penalty|-dense")
def test_a_second_derivative_is_an_error_that_says_so(how, name):
    with pytest.raises(NotImplementedError, match="second-order"):
        jax.jit(SECOND[how](OPS[name])).lower(W)


@pytest.mark.parametrize("how", SECOND)
def test_also_outside_jit(how):
    with pytest.raises(NotImplementedError, match="second-order"):
        SECOND[how](te.dense)(W)


def test_also_where_the_inner_gradient_does_not_depend_on_its_own_argument():
    with pytest.raises(NotImplementedError, match="second-order"):
        jax.grad(lambda w: (jax.grad(lambda x: te.dense(x, w).sum())(X) ** 2).sum())(W)


def test_also_on_cudnn():
    with pretend_cudnn(), pytest.raises(NotImplementedError, match="second-order"):
        jax.jit(jax.grad(penalty(attention))).lower(W)


@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_also_on_a_mesh(way):
    with jax.set_mesh(cpu_mesh(way)), pytest.raises(NotImplementedError, match="second-order"):
        jax.jit(jax.grad(penalty(te.dense))).lower(jax.device_put(W, P(None, "t")))


@pytest.mark.parametrize("name", ["dense", "layer", "scan of checkpoint"])
@pytest.mark.parametrize("constant", [lax.stop_gradient, jnp.sign], ids=["stopped", "sign"])
@pytest.mark.exhaustive(unless="dense|sign-scan")
def test_an_inner_gradient_that_is_used_as_a_constant_is_no_error(constant, name):
    inner = jax.grad(loss(OPS[name]))
    nested = jax.jit(jax.grad(lambda w: loss(OPS[name])(w - 0.125 * constant(inner(w)))))(W)
    assert oracle.error(nested, jax.jit(inner)(W - 0.125 * constant(jax.jit(inner)(W)))) < 1e-5


FINE = te.MiniFloat(-40, 40, 23)  # It rounds nothing.
RIGHT = {
    "no recipe": (functools.partial(te.einsum, "mk,kn->mn", recipe=None), jnp.dot),
    "fake_quantize": (lambda x, w: te.fake_quantize(x @ w, FINE), jnp.dot),
    "emulated sum": (lambda x, w: te.emulated.sum(x * w, FINE, axis=0), lambda x, w: (x * w).sum(0)),
    "emulated softmax": (lambda x, w: te.emulated.softmax(x * w, FINE), lambda x, w: jax.nn.softmax(x * w)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_plain_jax_has_the_right_second_and_forward_derivatives(name):
    ours, plain = RIGHT[name]
    assert oracle.error(jax.grad(penalty(ours))(W), jax.grad(penalty(plain))(W)) < 1e-4
    assert oracle.error(jax.jvp(ours, (X, W), (W, X))[1], jax.jvp(plain, (X, W), (W, X))[1]) < 1e-4


def test_a_converted_model_has_flaxs_second_derivative_with_no_recipe():
    with te.autocast(None):
        ours = jax.grad(penalty(OPS["converted"]))(W)
    assert oracle.error(ours, jax.grad(penalty(module(nn.Dense(16))))(W)) < 1e-5


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("mode", [lambda f: lambda w: jax.jvp(f, (w,), (w,))[1], jax.jacfwd], ids=["jvp", "jacfwd"])
@pytest.mark.exhaustive(unless="dense|jvp-(quantize|attention)")
def test_forward_mode_is_an_error_that_says_so(mode, name):
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(mode(loss(OPS[name]))).lower(W)


@pytest.mark.parametrize(
    "op", [te.dense, lambda x, w: x @ te.fake_quantize(w, te.E4M3)], ids=["dense", "fake_quantize"]
)
def test_a_gradient_passes_through_a_scan_that_was_differentiated_for_something_else(op):
    """The inner `grad` never touches the op, so the outer one is still first-order for it."""

    def loss(factor, w):
        return lax.scan(lambda total, x: (total + factor * op(x, w).sum(), None), 0.0, jnp.stack([X, 2 * X]))[0]

    expected = jax.grad(loss, 1)(1.0, W)
    assert np.any(expected)
    np.testing.assert_allclose(jax.grad(lambda w: jax.grad(loss)(1.0, w))(W), expected, rtol=1e-6)


def test_a_second_derivative_through_a_scan_is_refused():
    def loss(x, w):
        return lax.scan(lambda x, _: (te.dense(x, w), None), x, length=2)[0].sum()

    with pytest.raises(NotImplementedError, match="no second-order derivatives"):
        jax.grad(lambda w: jnp.square(jax.grad(loss)(X, w)).sum())(W)
