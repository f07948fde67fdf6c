"""`residual=` gives what an addition after the op gives, with the same gradients."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import linen
from tests.support import oracle
from tests.support.helpers import each_backend, with_gradients

X, OTHER, DY = (oracle.normal(seed, 4, 8, 32) for seed in range(3))
W, WI, WO = oracle.normal(3, 32, 32), oracle.normal(4, 32, 2, 16), oracle.normal(5, 16, 32)
ATTENTION = linen.AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=100.0)


def mlp(x, wi, wo, **options):
    return te.norm_mlp(x, wi, wo, activation="swiglu", norm="rms", **options)


def strictly(function):
    """Otherwise XLA skips roundings to bf16 wherever it happens to fuse."""
    return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})


def assert_same_steps(ours, plain, *arguments, dy=DY):
    found, expected = (strictly(with_gradients(function))(dy, *arguments) for function in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, expected)


@each_backend
@pytest.mark.parametrize("is_input", [True, False], ids=["x", "another array"])
def test_an_mlps_residual_is_added_once_in_each_pass(backend, is_input):
    with te.backend(backend):
        assert_same_steps(
            lambda x, other, *w: mlp(x, *w, residual=x if is_input else other),
            lambda x, other, *w: (x if is_input else other) + mlp(x, *w),
            *(X, OTHER, WI, WO),
        )


@pytest.mark.parametrize("options", [{}, {"recipe": None}, {"lhs_bound": 2.0}], ids=str)
def test_so_is_a_dense_layers(options):
    dense = functools.partial(te.dense, **options)
    assert_same_steps(lambda x, r, w: dense(x, w, residual=r), lambda x, r, w: r + dense(x, w), X, OTHER, W)


def test_a_float32_stream_stays_float32():
    wide, branch = X.astype(np.float32) / 3, functools.partial(mlp, wi=WI, wo=WO, dtype=jnp.bfloat16)
    assert_same_steps(lambda x: branch(x, residual=x), lambda x: x + branch(x), wide, dy=DY.astype(np.float32))


def test_only_the_residual_may_be_differentiated():
    np.testing.assert_array_equal(jax.vjp(lambda r: te.dense(X, W, residual=r), OTHER)[1](DY)[0], DY)


@pytest.mark.parametrize("transform", ["vmap of weights", "checkpoint"])
def test_it_holds_under_transformations(transform):
    def transformed(function):
        if transform == "checkpoint":
            return jax.checkpoint(function, policy=te.dots_saveable)
        return lambda x, wi, wo: jax.vmap(function, (None, 0, None))(x, wi[None], wo)[0]

    ours, plain = (lambda x, *w: mlp(x, *w, residual=x)), (lambda x, *w: x + mlp(x, *w))
    assert_same_steps(transformed(ours), transformed(plain), X, WI, WO)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "axes", [{}, {"contracting_axes": "t"}, {"contracting_axes": "t", "sequence_axes": "t"}], ids=str
)
def test_it_holds_inside_shard_map(axes, check_vma):
    mesh = jax.make_mesh((2, 2), ("d", "t"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    split = axes.get("contracting_axes")
    x_spec = jax.P("d", axes.get("sequence_axes"))
    specs = {"in_specs": (x_spec, jax.P(None, None, split), jax.P(split)), "out_specs": x_spec}
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma, **specs)
    ours, plain = (lambda x, *w: mlp(x, *w, residual=x, **axes)), (lambda x, *w: x + mlp(x, *w, **axes))
    assert_same_steps(mapped(ours), mapped(plain), X, WI, WO)


@pytest.mark.parametrize("residual_spec", [jax.P("d"), jax.P(), jax.P(None, "t")], ids=str)
def test_over_explicit_axes_the_sum_is_split_as_the_product_is(residual_spec):
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "t"))):
        x, dy, residual = jax.device_put((X, DY, OTHER), (jax.P("d"), jax.P("d"), residual_spec))
        ours, plain = (lambda r: te.dense(x, W, residual=r)), (lambda r: jax.reshard(r, jax.P("d")) + te.dense(x, W))
        assert_same_steps(ours, plain, residual, dy=dy)
        assert jax.typeof(ours(residual)) == jax.typeof(x)


@pytest.mark.parametrize(("residual", "error"), [(X[0], ValueError), (np.ones(X.shape, int), TypeError)])
def test_a_residual_of_another_shape_or_kind_is_refused(residual, error):
    with pytest.raises(error, match="residual"):
        te.dense(X, W, residual=residual)


@pytest.mark.exhaustive
def test_a_transformer_layer_gives_the_same_when_its_sublayers_are_watched_and_shows_their_own_results():
    layer = linen.TransformerLayer(ATTENTION, 16, "swiglu", "rms", dtype=jnp.bfloat16)
    variables = layer.init(jax.random.key(0), X)
    watched = functools.partial(layer.apply, capture_intermediates=True, mutable="intermediates")
    assert_same_steps(layer.apply, lambda *arguments: watched(*arguments)[0], variables, X)

    y, state = strictly(watched)(variables, X)
    attended, branch = (state["intermediates"][name]["__call__"][0] for name in ("self_attention", "mlp"))
    np.testing.assert_array_equal(y, X + attended + branch)

    def silence(call, args, kwargs, context):
        result = call(*args, **kwargs)
        return 0 * result if context.module.name in ("mlp", "out") and context.method_name == "__call__" else result

    with nn.intercept_methods(silence):
        np.testing.assert_array_equal(layer.apply(variables, X), X)


def test_a_replaced_sublayer_need_not_take_a_residual():
    class Zero(nnx.Module):
        def __call__(self, x, out_sharding=None, amax_axes=None):
            return jnp.zeros(X.shape, X.dtype)

    layer = layers.nnx.TransformerLayer(32, ATTENTION, 16, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.mlp, layer.self_attention.out = Zero(), Zero()
    np.testing.assert_array_equal(layer(X), X)


def test_nnx_capture_shows_the_sublayers_own_results():
    layer = layers.nnx.TransformerLayer(32, ATTENTION, 16, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    y, seen = nnx.capture(layer, nnx.Intermediate, method_outputs=nnx.Intermediate)(X)
    (attended,), (branch,) = (seen[name]["__call__"].get_value() for name in ("self_attention", "mlp"))
    np.testing.assert_array_equal(y, X + attended + branch)
    assert "qkv" in seen["self_attention"]


@pytest.mark.parametrize("keyword", ["residual", "lhs_bound"])
def test_sequential_refuses_what_its_fused_layers_would_never_see(keyword):
    with pytest.raises(TypeError, match=f"cannot give {keyword}"):
        layers.nnx.Sequential(layers.nnx.Dense(32, 32, rngs=nnx.Rngs(0)))(X, **{keyword: X})
    with pytest.raises(TypeError, match=f"cannot give {keyword}"):
        linen.Sequential([linen.Dense(32)]).init(jax.random.key(0), X, **{keyword: X})
