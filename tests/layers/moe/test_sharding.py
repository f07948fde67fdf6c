"""Expert parallelism, with data parallelism and FSDP, on every kind of mesh: results are those of one device."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.nnx import MoEConfig
from pallas_te.sharding import exchange
from tests.support import experts, oracle
from tests.support.experts import assert_close
from tests.support.helpers import RECIPES

CONFIG = MoEConfig(8, 2)
AXES = "data", "fsdp", "expert"
BY_BATCH = P(AXES)
WAYS = ["explicit", "auto", "manual", "manual unchecked", "manual over auto", "manual over explicit"]
# Blocks over tokens are each device's own under data parallelism, so wgrad rounds differently. Each rounding is about
# 4% from the unquantized product, and two independent ones are that times the square root of 2 apart.
OTHER_BLOCKS = {"block": 0.06, "mxfp8": 0.06, "nvfp4": 0.2}  # In four bits each is 14% from it.
TIPPED = 2e-3  # As on one device.


def mesh_for(way, sizes=(2, 2, 2)):
    kind = AxisType.Auto if "auto" in way else AxisType.Explicit
    return jax.make_mesh(sizes, AXES, (kind,) * 3, devices=jax.devices("cpu")[: np.prod(sizes)])


def specs_for(fsdp="fsdp"):
    return {"router": P(), "expert_wi_kernel": P("expert", fsdp), "expert_wo_kernel": P("expert", None, fsdp)}


def on_one_device(config, recipe, parameters, x, dy):
    return jax.jit(functools.partial(experts.step, experts.layer_for(config, parameters, recipe)))(parameters, x, dy)


def on_mesh(way, config, recipe, parameters, x, dy, sizes=(2, 2, 2), tokens=BY_BATCH):
    layer = experts.layer_for(config, parameters, recipe, expert_axes="expert", fsdp_axes="fsdp")
    apply = functools.partial(layer.apply, return_routing=True)
    if way.startswith("manual over"):
        options = {"in_specs": (P(), P("data")), "out_specs": (P("data"), P()), "axis_names": {"data"}}
        apply = jax.shard_map(apply, **options)
    elif way.startswith("manual"):
        options = {"in_specs": ({"params": specs_for()}, tokens), "out_specs": (tokens, P())}
        apply = jax.shard_map(functools.partial(apply, fsdp_axes="fsdp"), **options, check_vma=way == "manual")

    def step(parameters, x, dy):
        y, pullback, routing = jax.vjp(lambda p, x: apply({"params": p}, x), parameters, x, has_aux=True)
        return y, *pullback(dy)[::-1], routing

    with jax.set_mesh(mesh_for(way, sizes)):
        return jax.device_get(jax.jit(step)(*jax.device_put((parameters, x, dy), (specs_for(), tokens, tokens))))


@pytest.mark.exhaustive(unless="explicit-block|^auto-current|^manual-current|unchecked-none")
@pytest.mark.parametrize(
    ("way", "name"), [(way, name) for way, name in itertools.product(WAYS, [*RECIPES, "none"])], ids=str
)
def test_experts_data_and_fsdp_together_give_one_devices_results(way, name):
    recipe, problem = RECIPES.get(name), experts.problem(CONFIG, (8, 12), 256, 40)
    (*got, gradients, routing), (*want, wanted, expected) = (
        run(CONFIG, recipe, *problem) for run in (functools.partial(on_mesh, way), on_one_device)
    )
    assert_close((got, gradients["router"]), (want, wanted["router"]), TIPPED)
    assert_close(gradients, wanted, OTHER_BLOCKS.get(name, TIPPED))
    assert_close(routing, expected, 1e-6)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.exhaustive
def test_expert_parallelism_alone_changes_no_code(name, monkeypatch):
    monkeypatch.setattr(exchange, "_MIN_SLICE_BYTES", 1024)  # So that slices are cut, as large ones are.
    problem = experts.problem(CONFIG, (8, 70), 136, 40)
    got = on_mesh("explicit", CONFIG, RECIPES[name], *problem, sizes=(1, 1, 4))
    assert_close(got, on_one_device(CONFIG, RECIPES[name], *problem), 1e-6)


@pytest.mark.exhaustive(unless="explicit")
@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
def test_tokens_that_the_mesh_cannot_split_are_routed_once(way):
    problem = experts.problem(CONFIG, (1, 3), 24, 16)
    got = on_mesh(way, CONFIG, RECIPES["current"], *problem, tokens=P())
    assert_close(got, on_one_device(CONFIG, RECIPES["current"], *problem), 1e-5)


def test_without_types_amax_axes_say_which_devices_have_the_same_tokens():
    parameters, x, dy = experts.problem(CONFIG, (8,), 24, 16)
    layer = experts.layer_for(CONFIG, parameters, RECIPES["current"], expert_axes="expert")
    options = {"in_specs": ({"params": specs_for(None)}, P("data")), "out_specs": (P("data"), P()), "check_vma": False}
    apply = jax.shard_map(functools.partial(layer.apply, return_routing=True, amax_axes="data"), **options)
    with jax.set_mesh(mesh_for("auto", (2, 1, 2))):
        got = jax.jit(apply)({"params": parameters}, x)
    y, *_, routing = on_one_device(CONFIG, RECIPES["current"], parameters, x, dy)
    assert_close(got, (y, routing), 1e-5)


def test_an_annotated_initializer_is_refused():
    init = nnx.with_partitioning(nnx.initializers.normal(), ("fsdp", None))
    with pytest.raises(TypeError, match="give the layer expert_axes and fsdp_axes"):
        layers.nnx.MoE(16, 8, CONFIG, kernel_init=init, rngs=nnx.Rngs(0))


def test_every_token_can_go_to_one_device_and_a_smaller_capacity_gives_nan():
    parameters, x, dy = experts.problem(CONFIG, (8, 40), 24, 16)
    skewed = parameters | {"router": parameters["router"].at[0, :2].set(9.0)}, x.at[..., 0].set(5.0), dy
    run = functools.partial(on_mesh, "explicit", sizes=(1, 1, 4))
    y, *_, routing = run(CONFIG, None, *skewed)
    assert routing.counts.tolist() == [320, 320, 0, 0, 0, 0, 0, 0]
    assert_close(y, on_one_device(CONFIG, None, *skewed)[0], 1e-5)

    bounded = dataclasses.replace(CONFIG, capacity_factor=1.5)
    assert_close(run(bounded, None, parameters, x, dy), on_one_device(CONFIG, None, parameters, x, dy), 1e-5)
    *results, routing = run(bounded, None, *skewed)
    assert all(np.isnan(leaf).any() for leaf in jax.tree.leaves(results)) and np.isnan(results[0]).all()
    assert routing.counts[0] == 320


@pytest.mark.exhaustive
def test_pipeline_stages_keep_their_own_counts_and_scales():
    stages = [experts.problem(CONFIG, (12,), 24, 16) for _ in range(2)]
    stages[1] = stages[1][0] | {"router": -stages[1][0]["router"]}, 50 * stages[1][1], stages[1][2]
    layer = experts.layer_for(CONFIG, stages[0][0], RECIPES["current"])

    def stage(*shards):
        results = experts.step(layer, *jax.tree.map(lambda x: x[0], shards))
        return jax.tree.map(lambda x: x[None], results)

    def stacked(trees):
        return jax.tree.map(lambda *each: jnp.stack(each), *trees)

    with jax.set_mesh(mesh_for("manual", (2, 1, 1))):
        got = jax.jit(jax.shard_map(stage, out_specs=P("data")))(*jax.device_put(stacked(stages), P("data")))
    assert_close(got, stacked([on_one_device(CONFIG, RECIPES["current"], *each) for each in stages]), 1e-5)


def test_an_nnx_layer_is_born_sharded_and_its_gradients_are_too():
    config = dataclasses.replace(CONFIG, shared_experts=1)
    with jax.set_mesh(mesh_for("explicit")):
        layer = layers.nnx.MoE(16, 8, config, expert_axes="expert", fsdp_axes=("fsdp", "expert"), rngs=nnx.Rngs(0))
        x = jax.device_put(oracle.normal(0, 4, 6, 16), P(("data", "fsdp"), "expert"))
        gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
        assert jax.typeof(nnx.jit(lambda layer: layer(x))(layer)).sharding.spec == jax.typeof(x).sharding.spec
    for owner in (layer, gradients):
        assert owner.expert_wi_kernel[...].sharding.shard_shape((8, 16, 2, 8)) == (4, 8, 2, 8)
        assert owner.shared_wo_kernel[...].sharding.shard_shape((8, 16)) == (8, 4)


def test_axes_that_do_not_fit_are_named():
    parameters, x, _ = experts.problem(MoEConfig(6, 2), (8,), 24, 16)

    def apply(expert_axes):
        layer = experts.layer_for(MoEConfig(6, 2), parameters, None, expert_axes=expert_axes)
        return jax.eval_shape(layer.apply, {"params": parameters}, x)

    with pytest.warns(UserWarning, match="no mesh is in force"):
        apply("expert")
    with jax.set_mesh(mesh_for("explicit", (1, 1, 4))):
        with pytest.raises(ValueError, match="mesh axis 'experts', but the mesh has"):
            apply("experts")
        with pytest.raises(ValueError, match=r"has size 6, which mesh axes .* cannot split"):
            apply("expert")


def test_the_twin_of_ragged_all_to_all_gives_the_result_in_jaxs_documentation():
    x = np.array([[1, 2, 2], [3, 4, 0]])
    slices = exchange.Slices(*np.array([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]]))

    def send(x, slices):
        return exchange.ragged_all_to_all(x[0], jnp.zeros(4, int), jax.tree.map(jnp.ravel, slices), ("expert",))[None]

    with jax.set_mesh(mesh_for("manual", (1, 1, 2))):
        received = jax.shard_map(send, out_specs=P("expert"))(*jax.device_put((x, slices), P("expert")))
    assert received.tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@pytest.mark.exhaustive(unless="explicit-current")
@pytest.mark.parametrize("name", ["current", "rowwise", "block", "none"])
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_ragged_dot_splits_its_rows_through_the_groups(way, name):
    x, w, dy = (
        oracle.uneven(0, 100, 256, dtype="f4"),
        oracle.uneven(1, 4, 256, 24, dtype="f4"),
        oracle.normal(2, 100, 24, dtype="f4"),
    )
    sizes, rows = np.array([30, 0, 3, 60]), P(("data", "fsdp"))

    def step(x, w, dy, sizes):
        y, pullback = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, recipe=RECIPES.get(name)), x, w)
        return y, *pullback(dy)

    with jax.set_mesh(mesh_for(way)):
        got = jax.jit(step)(*jax.device_put((x, w, dy, sizes), (rows, P("expert", "fsdp"), rows, P("expert"))))
    *expected, dw = experts.ragged_dot(RECIPES.get(name, experts.WIDE), x, w, sizes, dy)
    assert_close(got[:2], expected, 1e-5)
    assert_close(got[2], dw, OTHER_BLOCKS if name == "block" else 1e-5)


@pytest.mark.parametrize("shares_groups", [True, False])
def test_inside_shard_map_ragged_dot_shares_a_scale_only_between_the_same_groups(shares_groups):
    x, w = oracle.uneven(0, 20, 16, dtype="f4").at[:10].multiply(1e3), oracle.uneven(1, 2, 16, 8, dtype="f4")
    split = P() if shares_groups else P("expert")
    product = jax.shard_map(
        lambda x, w: te.ragged_dot(x, w, [10]), in_specs=(P("expert"), split), out_specs=P("expert")
    )
    w, sizes = (w[:1], [20]) if shares_groups else (w, [10, 10])
    with jax.set_mesh(mesh_for("auto", (1, 1, 2))):
        y = jax.jit(product)(x, w)
    assert_close(y[10:], experts.ragged_dot(te.CurrentScaling(), x, w, sizes, y)[0][10:], 1e-5)
