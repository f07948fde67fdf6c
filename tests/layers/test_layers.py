import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te import layers
from tests.support import oracle

KEY, X = jax.random.key(0), oracle.normal(0, 2, 6, 4, 16)
NOISE = jax.nn.initializers.normal(0.5)
BIAS, NORM = {"bias_init": NOISE}, {"scale_init": NOISE, "epsilon": 1e-2}
FP8_ERROR = oracle.rounding(oracle.E4M3)

# Ours, Flax's, and the arguments that both take.
LINEN = [
    (layers.linen.LayerNorm, nn.LayerNorm, NORM | BIAS),
    (layers.linen.LayerNorm, nn.LayerNorm, {"use_bias": False, "use_scale": False}),
    (layers.linen.RMSNorm, nn.RMSNorm, NORM),
    (layers.linen.Dense, nn.Dense, {"features": 8} | BIAS),
    (layers.linen.DenseGeneral, nn.DenseGeneral, {"features": (3, 5), "axis": (-2, -1)} | BIAS),
    (layers.linen.DenseGeneral, nn.DenseGeneral, {"features": 5, "axis": (3, 1), "use_bias": False}),
    (layers.linen.DenseGeneral, nn.DenseGeneral, {"features": 5, "batch_dims": (0,)} | BIAS),
]
NNX = [
    (layers.nnx.LayerNorm, nnx.LayerNorm, (16,), NORM | BIAS),
    (layers.nnx.RMSNorm, nnx.RMSNorm, (16,), NORM),
    (layers.nnx.Dense, nnx.Linear, (16, 8), BIAS),
    (layers.nnx.Dense, nnx.Linear, (16, 8), {"use_bias": False}),
    (layers.nnx.DenseGeneral, nnx.LinearGeneral, ((4, 16), (3, 5)), {"axis": (-2, -1)} | BIAS),
    (layers.nnx.DenseGeneral, nnx.LinearGeneral, (16, 5), {"batch_axis": {0: 2}} | BIAS),
]


def assert_stands_in_for(apply, expected):
    with te.autocast(None):
        unquantized = apply()
    assert unquantized.dtype == apply().dtype == expected.dtype
    assert oracle.error(unquantized, expected) < oracle.rounding(expected.dtype)
    assert oracle.error(apply(), expected) < FP8_ERROR


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize(("ours", "theirs", "options"), LINEN)
def test_linen_layers_share_flax_parameters_dtypes_and_values(ours, theirs, options, dtype):
    layer, stock = ours(**options, dtype=dtype), theirs(**options, dtype=dtype)
    variables = stock.init(KEY, X)
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, layer.init(KEY, X), variables))
    assert_stands_in_for(lambda: layer.apply(variables, X), stock.apply(variables, X))


@pytest.mark.parametrize(("ours", "theirs", "sizes", "options"), NNX)
def test_nnx_layers_share_flax_parameters_dtypes_and_values(ours, theirs, sizes, options):
    layer, stock = ours(*sizes, **options, rngs=nnx.Rngs(1)), theirs(*sizes, **options, rngs=nnx.Rngs(0))
    assert jax.tree.map(jnp.shape, nnx.state(layer)) == jax.tree.map(jnp.shape, nnx.state(stock))
    nnx.update(layer, nnx.state(stock))
    assert_stands_in_for(lambda: nnx.jit(lambda layer: layer(X))(layer), stock(X))


FUSED = [
    ("LayerNormDenseGeneral", (3, 5), {}, {"scale": (16,), "ln_bias": (16,), "kernel": (16, 3, 5), "bias": (3, 5)}),
    ("LayerNormDenseGeneral", 5, {"norm": "rms", "use_bias": False}, {"scale": (16,), "kernel": (16, 5)}),
    (
        "LayerNormMLP",
        24,
        {"zero_centered": True},
        {
            "scale": (16,),
            "ln_bias": (16,),
            "wi_kernel": (16, 1, 24),
            "wi_bias": (1, 24),
            "wo_kernel": (24, 16),
            "wo_bias": (16,),
        },
    ),
    (
        "LayerNormMLP",
        24,
        {"norm": "rms", "activation": "swiglu", "use_bias": False},
        {"scale": (16,), "wi_kernel": (16, 2, 24), "wo_kernel": (24, 16)},
    ),
]


@pytest.mark.parametrize(("name", "size", "options", "shapes"), FUSED)
def test_fused_layers_have_transformer_engines_parameters_and_use_them_all(name, size, options, shapes):
    linen, module = (
        getattr(layers.linen, name)(size, **options),
        getattr(layers.nnx, name)(16, size, **options, rngs=nnx.Rngs(0)),
    )
    assert jax.tree.map(jnp.shape, linen.init(KEY, X)["params"]) == shapes
    assert jax.tree.map(jnp.shape, nnx.to_pure_dict(nnx.state(module))) == shapes

    p = {
        key: oracle.normal(seed, *shape, dtype=np.float32, deviation=0.5)
        for seed, (key, shape) in enumerate(shapes.items())
    }
    nnx.update(module, p)
    centred, zero_centered = options.get("norm") != "rms", options.get("zero_centered", False)
    exact, _ = oracle.norm(X, p["scale"], p.get("ln_bias"), centred=centred, zero_centered=zero_centered)
    if name == "LayerNormMLP":
        z = np.tensordot(exact, p["wi_kernel"], 1) + p.get("wi_bias", 0)
        exact = oracle.activation(options.get("activation", "gelu"), z)[0] @ p["wo_kernel"] + p.get("wo_bias", 0)
    else:
        exact = np.tensordot(exact, p["kernel"], 1) + p.get("bias", 0)
    with te.autocast(None):
        assert oracle.error(module(X), exact) < 1e-5
    assert oracle.same_bytes(module(X), linen.apply({"params": p}, X))
    assert 1e-3 < oracle.error(module(X), exact) < 2 * FP8_ERROR


def test_a_zero_centred_scale_starts_as_the_identity():
    plain, centred = (layers.nnx.RMSNorm(16, zero_centered=flag, rngs=nnx.Rngs(0)) for flag in (False, True))
    assert not centred.scale[...].any()
    assert oracle.same_bytes(plain(X), centred(X))


def test_autocast_sets_the_dtype_unless_the_layer_has_one():
    def dtypes():
        options = [{}, {"dtype": None}, {"dtype": jnp.float16}]
        return [layers.nnx.Dense(16, 4, **option, rngs=nnx.Rngs(0))(X).dtype for option in options]

    assert dtypes() == [jnp.float32, jnp.float32, jnp.float16]
    with te.autocast(dtype=jnp.bfloat16):
        assert dtypes() == [jnp.bfloat16, jnp.float32, jnp.float16]


def test_weights_are_quantized_straight_from_their_stored_dtype():
    layer = layers.nnx.Dense(16, 512, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    y, kernel = layer(jnp.eye(16, dtype=jnp.bfloat16)), layer.kernel[...]
    assert oracle.error(y, oracle.fake_quantize(kernel, oracle.E4M3)) < oracle.rounding(oracle.BF16)
    assert oracle.error(y, oracle.fake_quantize(kernel.astype(jnp.bfloat16), oracle.E4M3)) > oracle.rounding(
        oracle.BF16
    )


def test_flax_layers_take_our_products():
    x, dot_general = X.astype(jnp.float32), te.make_dot_general(te.CurrentScaling())
    linear = nnx.Linear(16, 8, use_bias=False, dot_general=dot_general, rngs=nnx.Rngs(0))
    kernel = linear.kernel[...]
    einsum = nnx.Einsum("...k,kn->...n", (16, 8), einsum_op=te.einsum, rngs=nnx.Rngs(0))
    einsum.kernel[...] = kernel
    dense = nn.Dense(8, use_bias=False, dot_general=dot_general).apply({"params": {"kernel": kernel}}, x)
    for y in (linear(x), einsum(x), dense):
        assert oracle.error(y, oracle.product("abck,kn->abcn", x, kernel)[0]) < 2e-6


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("activation must be", lambda: layers.nnx.LayerNormMLP(4, 4, activation="tanh", rngs=nnx.Rngs(0))),
        ("norm must be", lambda: layers.linen.LayerNormMLP(4, norm="rmsnorm").init(KEY, X)),
        ("axis must name", lambda: layers.linen.DenseGeneral(4, axis=7).init(KEY, X)),
        ("leading ones", lambda: layers.linen.DenseGeneral(4, batch_dims=(1,)).init(KEY, X)),
        ("a size for each of axis", lambda: layers.nnx.DenseGeneral((4, 16), 4, rngs=nnx.Rngs(0))),
        ("do not fit", lambda: layers.nnx.Dense(15, 4, rngs=nnx.Rngs(0))(X)),
    ],
)
def test_bad_options_name_their_cause(message, build):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("is_logical", [False, True])
def test_an_annotated_linen_layer_is_initialized_split_over_explicit_axes(is_logical):
    annotate, name = (nn.with_logical_partitioning, "mlp") if is_logical else (nn.with_partitioning, "tensor")
    layer = layers.linen.Dense(8, kernel_init=annotate(nn.initializers.normal(), (None, name)))
    x = np.ones((2, 4), np.float32)
    expected = nn.unbox(layer.init(jax.random.key(0), x))["params"]["kernel"]
    mesh = jax.make_mesh((2,), ("tensor",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), nn.logical_axis_rules([("mlp", "tensor")]):
        kernel = jax.jit(layer.init)(jax.random.key(0), x)["params"]["kernel"].value
    assert kernel.sharding.spec == jax.P(None, "tensor")
    np.testing.assert_allclose(kernel, expected, rtol=1e-6)
