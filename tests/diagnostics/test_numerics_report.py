import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te import layers
from tests.support import layouts, nvfp4, oracle
from tests.support.helpers import RECIPES

KEY = jax.random.key(0)
# So wide a range that E4M3 flushes some of it.
X, W, DY = (
    oracle.uneven(seed, *shape, dtype=jnp.float32) ** 3 for seed, shape in enumerate([(8, 256), (256, 16), (8, 16)])
)
IN_FP8 = [name for name in RECIPES if name != "nvfp4"]


def figures(row):
    return row.amax, row.flushed, row.saturated, row.error


def expected(x, *casts):
    """The worse figures of casts of `x`, each given as a function."""
    x = oracle.f64(x)
    each = [(np.mean(cast(x) == 0), oracle.error(cast(x), x)) for cast in casts]
    flushed, error = np.max(each, axis=0)
    return pytest.approx((np.abs(x).max(), flushed, 0, error), rel=1e-4)


def over(axis, quantizer):
    return lambda x: np.swapaxes(oracle.rounded(np.swapaxes(x, axis, 1), quantizer), axis, 1)


def dense_loss(parameters, x, dy, **options):
    return jnp.sum(te.dense(x, parameters["w"], **options) * dy)


@pytest.mark.parametrize("recipe", [RECIPES[name] for name in IN_FP8], ids=IN_FP8)
def test_the_figures_of_a_product_match_the_oracle(recipe):
    rows = te.numerics_report(functools.partial(dense_loss, recipe=recipe), {"w": W}, X, DY).rows
    assert [(row.layer, row.tensor) for row in rows] == [("w", "activation"), ("w", "weight"), ("w", "gradient")]
    assert [row.format for row in rows] == ["E4M3", "E4M3", repr(recipe.dlhs.lhs.format)]
    assert rows[0].flushed > 0
    assert figures(rows[0]) == expected(X, over(1, recipe.forward.lhs), over(0, recipe.drhs.rhs))
    assert figures(rows[1]) == expected(W, over(0, recipe.forward.rhs), over(1, recipe.dlhs.rhs))
    assert figures(rows[2]) == expected(DY, over(1, recipe.dlhs.lhs), over(0, recipe.drhs.lhs))


@pytest.mark.exhaustive
def test_in_nvfp4_it_counts_what_a_rounded_scale_clips_and_compares_rotated_codes_with_the_rotated_tensor():
    def worse(*casts):
        each = []
        for x, square in casts:
            made = nvfp4.cast(x, square=square)
            each.append([np.mean(made.values == 0), np.mean(np.abs(made.scaled) > 6), oracle.error(made.values, x)])
        return pytest.approx(np.max(each, axis=0), abs=2e-3)

    x, w, dy = (oracle.uneven(seed, 64, 64, dtype=jnp.float32) for seed in range(3))
    rows = te.numerics_report(functools.partial(dense_loss, recipe=RECIPES["nvfp4"]), {"w": w}, x, dy).rows
    assert [row.format for row in rows] == ["E2M1"] * 3
    assert figures(rows[0])[1:] == worse((x, False), (nvfp4.rotate(x.T), False))
    assert figures(rows[1])[1:] == worse((w, True))
    assert figures(rows[2])[1:] == worse((dy, False), (nvfp4.rotate(dy.T), False))
    assert [row.amax for row in rows] == [np.abs(tensor).max() for tensor in (x, w, dy)]


def test_under_delayed_scaling_it_counts_what_outgrew_the_history():
    layer, x = layers.linen.Dense(4, recipe=te.DelayedScaling(history=2)), oracle.normal(0, 8, 32, dtype=jnp.float32)
    variables, optimizer = layer.init(KEY, x), te.with_scaling_state(optax.sgd(0.0))

    def loss(variables, x):
        return layer.apply(variables, x).sum()

    @jax.jit
    def step(variables):
        updates, _ = optimizer.update(jax.grad(loss)(variables, x), optimizer.init(variables), variables)
        return jax.tree.map(jnp.add, variables, updates)

    row = te.numerics_report(loss, step(variables), 3 * x).rows[0]
    assert row.layer == "params/kernel"
    assert row.saturated == np.mean(3 * np.abs(x) > np.abs(x).max()) > 0.1


def test_a_fused_layer_reports_the_float32_values_that_it_never_writes():
    mlp = layers.nnx.LayerNormMLP(256, 8, activation="swiglu", norm="rms", use_bias=False, rngs=nnx.Rngs(0))
    model = nnx.Sequential(nnx.Dropout(0.0, rngs=nnx.Rngs(0)), mlp)
    rows = te.numerics_report(lambda model, x: model(x).sum(), model, X).rows
    normed = oracle.norm(X, centred=False)[0]
    z = oracle.dense(te.CurrentScaling(), normed, mlp.wi_kernel[...].reshape(256, 16))[0].reshape(8, 2, 8)
    cast = over(1, te.Quantizer(te.E4M3))
    assert [row.layer for row in rows[::3]] == ["layers/1/wi_kernel", "layers/1/wo_kernel"]
    assert figures(rows[0]) == expected(normed, cast)
    assert figures(rows[3]) == expected(oracle.activation("swiglu", z)[0], cast)


@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_get_a_row_each_under_checkpoint_and_microbatches(reverse):
    stack = jnp.stack([(1 + index) * jnp.eye(8) for index in range(3)])

    def loss(parameters, microbatches):
        layer = jax.checkpoint(lambda x, w: (te.dense(x, w.astype(x.dtype)), None))
        return jax.lax.map(lambda x: jax.lax.scan(layer, x, parameters["w"], reverse=reverse)[0], microbatches).sum()

    rows = te.numerics_report(loss, {"w": stack}, jnp.ones((2, 4, 8), jnp.bfloat16)).rows
    assert [(row.layer, row.amax) for row in rows if row.tensor == "weight"] == [("w[0]", 1), ("w[1]", 2), ("w[2]", 3)]
    assert [row.amax for row in rows if row.tensor == "activation"] == ([6, 3, 1] if reverse else [1, 1, 2])


def test_products_are_named_through_jit_vmap_and_flax_and_without_a_weight():
    stock = nn.Dense(8, use_bias=False, dot_general=te.make_dot_general())
    shared = jax.jit(te.dense)

    def loss(parameters, x):
        x = shared(shared(shared(x, parameters["a"]), parameters["b"]), parameters["a"])
        x = jax.vmap(lambda x: stock.apply({"params": parameters["stock"]}, x))(x)
        with jax.named_scope("scores"):
            x = te.einsum("ik,jk->ij", x, x)
        return te.einsum("ij,kj->ik", parameters["left"], x).sum()

    one = jnp.eye(8)
    rows = te.numerics_report(
        loss, {"a": 2 * one, "b": 3 * one, "stock": {"kernel": 4 * one}, "left": 5 * one}, one
    ).rows
    weights = [(row.layer, row.amax) for row in rows if row.tensor == "weight"]
    assert weights == [("a", 2), ("b", 3), ("a #2", 2), ("stock/kernel", 4), ("left", 5)]
    assert [row.tensor for row in rows if row.layer == "scores"] == ["activation", "activation", "gradient"]


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.parametrize("layout", ["column, sequence, fsdp", "row, sequence, fsdp"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.exhaustive(unless="current-column.*explicit")
def test_a_mesh_reports_what_one_device_does(recipe, layout, way):
    layout, x, dy = layouts.DENSE[layout], X.reshape(4, 2, 256), DY.reshape(4, 2, 16)
    sharded = layouts.called(way, te.dense, layout)
    with te.autocast(RECIPES[recipe]):
        alone = te.numerics_report(dense_loss, {"w": W}, x, dy).rows
        with jax.set_mesh(layouts.cpu_mesh(way)):
            x, w, bias = map(jax.device_put, (x, W, jnp.zeros(16)), layout.operands)
            rows = te.numerics_report(
                lambda p, x, dy: jnp.sum(sharded(x, p["w"], bias) * dy), {"w": w}, x, jax.device_put(dy, layout.result)
            ).rows
    assert [row.layer for row in rows] == ["w"] * 3
    np.testing.assert_allclose(list(map(figures, rows)), list(map(figures, alone)), rtol=1e-4)


def test_the_table_and_the_plot_show_every_layer_and_what_is_not_finite(tmp_path):
    report = te.numerics_report(dense_loss, {"w": W}, X.at[0, 0].set(jnp.inf), 0 * DY)
    assert report.rows[0].amax == math.inf
    assert math.isnan(report.rows[0].error)
    assert str(report).splitlines()[-1].split() == ["gradient", "E5M2", "0", "0", "0", "0"]
    assert f"{report.rows[1].error:.2%}" in str(report)
    pytest.importorskip("matplotlib")
    figure = report.plot(tmp_path / "report.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["w (not finite)"]
    assert list(figure.axes[3].lines[1].get_xdata()) == [100 * report.rows[1].error]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_what_it_cannot_report_on_is_refused():
    with pytest.raises(ValueError, match="reaches no quantized product"):
        te.numerics_report(functools.partial(dense_loss, recipe=None), {"w": W}, X, DY)
    with pytest.raises(TypeError, match="one floating-point scalar"):
        te.numerics_report(lambda p, x: te.dense(x, p), W, X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: te.numerics_report(dense_loss, {"w": W}, x, DY))(X)
