"""The ops run passes in the epilogues of their GEMMs, and that changes no result."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_te as te
from pallas_te.kernels import launch
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.target import Target
from pallas_te.layers import linen
from pallas_te.offline import compiler, gpu_mesh, traffic
from pallas_te.sharding import fused as sharded
from tests.support import oracle
from tests.support.helpers import shaped, with_gradients

RECIPES = {"current": te.CurrentScaling(), "delayed": te.DelayedScaling(), "block": te.BlockScaling(), "mx": te.MXFP8()}
RECIPES["nvfp4"] = te.NVFP4(stochastic=False)
ON_CHIPS = [("hopper", "current"), ("hopper", "delayed"), ("hopper", "block")]
ON_CHIPS += [("blackwell", "current"), ("blackwell", "delayed"), ("blackwell", "mx"), ("blackwell", "nvfp4")]
X, DY = oracle.normal(0, 2, 256, 256), oracle.normal(1, 2, 256, 256)


def mlp(recipe, activation="swiglu", use_bias=False, width=256):
    return linen.LayerNormMLP(width, activation, "rms", use_bias=use_bias, dtype=jnp.bfloat16, recipe=recipe)


def connected(layer):
    return lambda variables, x: layer.apply(variables, x, residual=x)


def initial(layer, x=X):
    with te.backend("xla"):
        return layer.init(jax.random.key(0), x)


@contextlib.contextmanager
def interpreted(chip, *, fusing):
    """Yields the names of the kernels that are traced."""
    names, call = set(), launch._call

    def recording(kernel, *rest):
        names.add(kernel.name)
        return call(kernel, *rest)

    launch._interpreted.cache_clear()
    with (
        te.backend("interpret", chip=chip),
        jax.make_user_context()(object()),
        mock.patch.object(launch, "_call", recording),
        mock.patch.dict(fused.CONFIGS, {} if fusing else {chip: ()}),
    ):
        yield names


def with_and_without_fusion(chip, function, *arguments):
    """The results, and what the fused epilogues were."""
    results = []
    for fusing in (False, True):
        with interpreted(chip, fusing=fusing) as names:
            results.append(jax.block_until_ready(jax.jit(lambda *a: function(*a))(*arguments)))
        epilogues = {name.partition("128x256_")[2] for name in names} - {""}
        assert fusing or not epilogues
    return results, epilogues


def assert_same_bytes(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(("chip", "recipe"), ON_CHIPS)
@pytest.mark.exhaustive(unless="hopper-block")
def test_fusing_an_mlp_changes_no_byte_of_its_result_or_gradients(chip, recipe):
    layer = mlp(RECIPES[recipe])
    results, epilogues = with_and_without_fusion(chip, with_gradients(connected(layer)), DY, initial(layer), X)
    assert_same_bytes(*results)
    kinds = {name.removesuffix("_transpose") for name in epilogues}
    amax_passes = {"current": ["amax"], "delayed": ["amax_unless_known", "amax_cast"], "nvfp4": ["rotated_amax"]}
    passes = amax_passes.get(recipe, [f"{recipe}_cast"])
    assert kinds == {"add", *(f"{formula}_{each}" for formula in ("swiglu", "swiglu_backward") for each in passes)}


@pytest.mark.exhaustive
def test_nor_does_it_with_biases_or_a_history():
    layer, optimizer = mlp(te.DelayedScaling(), "gelu", use_bias=True), te.with_scaling_state(optax.set_to_zero())
    variables, step = initial(layer), with_gradients(connected(layer))
    with te.backend("xla"):
        _, (gradients, _) = jax.jit(step)(DY, variables, X)
    updates, _ = optimizer.update(gradients, optimizer.init(variables), variables)
    variables = jax.tree.map(jnp.add, variables, updates)
    assert all(np.asarray(amaxes).any() for amaxes in te.amax_histories(variables).values())
    (separate, together), epilogues = with_and_without_fusion("hopper", step, 2 * DY, variables, X)
    assert "gelu_backward_amax_cast_transpose_column_sums" in epilogues
    # A bias's gradient is a float32 sum, whose order is the kernel's.
    sums = [results[1][0]["params"].pop("wi_bias") for results in (separate, together)]
    assert oracle.error(*sums) < 1e-6
    assert_same_bytes(separate, together)


@pytest.mark.parametrize(
    ("chip", "recipe", "epilogue"),
    [("hopper", "current", "amax"), ("hopper", "block", "block_cast"), ("blackwell", "mx", "mx_cast")],
)
@pytest.mark.parametrize("built_from", ["Sequential", "Dense"])
@pytest.mark.exhaustive(unless="Sequential-hopper-block")
def test_quantize_after_dense_runs_in_its_epilogue(chip, recipe, epilogue, built_from):
    recipe, options = RECIPES[recipe], {"dtype": jnp.bfloat16}
    if built_from == "Dense":
        layer = linen.Dense(256, recipe=recipe, quantizer=recipe.forward.lhs, **options)
    else:
        layer = linen.Sequential([linen.Dense(256, recipe=recipe, **options), linen.Quantize(recipe=recipe)])
    step = with_gradients(lambda variables, x: layer.apply(variables, x).dequantize())
    results, epilogues = with_and_without_fusion(chip, step, DY, initial(layer), X)
    assert_same_bytes(*results)
    assert epilogues == {epilogue}


def on_mesh(layer, kind, layout):
    """A step's result and gradients, over four devices."""
    variables, step = initial(layer), jax.jit(with_gradients(connected(layer)))
    mesh = jax.make_mesh((2, 2), ("d", "t"), axis_types=(kind,) * 2)
    x_spec, wi, wo = layout

    def placed(path, array):
        spec = {"wi_kernel": wi, "wo_kernel": wo}.get(path[-1].key, jax.P())
        return jax.device_put(array, jax.NamedSharding(mesh, spec))

    dy, x = jax.device_put((DY, X), jax.NamedSharding(mesh, x_spec))
    with jax.set_mesh(mesh):
        return step(dy, jax.tree.map_with_path(placed, variables), x)


LAYOUTS = {
    "fsdp": (jax.P("d"), jax.P("d"), jax.P(None, "d")),
    "tensor and sequence": (jax.P("d", "t"), jax.P(None, None, "t"), jax.P("t")),
    "split hidden": (jax.P("d", None, "t"), jax.P("t"), jax.P(None, "t")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
@pytest.mark.exhaustive(unless="delayed-tensor")
def test_over_auto_axes_the_one_call_for_a_gemm_and_its_pass_gives_what_two_calls_give(monkeypatch, recipe, layout):
    """The interpreter cannot run there, so the twins take the route that an H100's kernels would."""
    layer, taken, may_fuse = mlp(RECIPES[recipe], use_bias=True, width=512), [], sharded.may_fuse
    expected = on_mesh(layer, jax.sharding.AxisType.Auto, LAYOUTS[layout])

    def as_on_a_gpu(target, *rest):
        taken.append(may_fuse(Target("pallas"), *rest))
        return taken[-1]

    monkeypatch.setattr(sharded, "may_fuse", as_on_a_gpu)
    with jax.make_user_context()(object()):
        found = on_mesh(layer, jax.sharding.AxisType.Auto, LAYOUTS[layout])
    assert sum(taken) >= 3
    assert_same_bytes(found, expected)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
@pytest.mark.exhaustive
def test_over_explicit_axes_each_shard_fuses_and_changes_no_byte(recipe):
    results = []
    for fusing in (False, True):
        with interpreted("hopper", fusing=fusing) as names:
            results.append(on_mesh(mlp(RECIPES[recipe], width=512), jax.sharding.AxisType.Explicit, LAYOUTS["fsdp"]))
            jax.block_until_ready(results)
    assert any("128x256_swiglu_backward" in name for name in names)
    assert_same_bytes(*results)


def compiled_launches(recipe, wrap=lambda function: function, mesh=None, specs=None):
    layer, x = mlp(recipe, width=4096), shaped(8, 2048, 2048)
    with te.backend("xla"):
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    if mesh is not None:
        x_spec, wi, wo = specs

        def placed(array, spec):
            return array.update(sharding=jax.NamedSharding(mesh, spec))

        by_name = {"wi_kernel": wi, "wo_kernel": wo}
        variables = jax.tree.map_with_path(lambda path, v: placed(v, by_name.get(path[-1].key, jax.P())), variables)
        x = placed(x, x_spec)
    return traffic.launches(
        compiler.compile_for_gpu(with_gradients(wrap(connected(layer))), x, variables, x, mesh=mesh)
    )


@pytest.mark.offline
@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
@pytest.mark.parametrize("recast", [False, True])
@pytest.mark.exhaustive
def test_a_policy_that_saves_matmuls_runs_no_fused_one_twice(recipe, recast):
    checkpointed = functools.partial(jax.checkpoint, policy=te.dots_saveable)
    launches = compiled_launches(dataclasses.replace(RECIPES[recipe], recast=recast), checkpointed)
    matmuls = [each.kernel for each in launches if "matmul" in (each.kernel or "") and not each.is_skipped]
    assert len(matmuls) == 6
    assert sum("swiglu" in name for name in matmuls) == 2


@pytest.mark.offline
@pytest.mark.parametrize("layout", ["fsdp", "tensor and sequence"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
@pytest.mark.exhaustive
def test_on_a_mesh_of_h100s_fusion_saves_bytes_and_changes_no_collective(kind, layout):
    def count():
        mesh = gpu_mesh(d=2, t=2).update(axis_types=(kind,) * 2)
        with jax.make_user_context()(object()):
            launches = compiled_launches(te.BlockScaling(), mesh=mesh, specs=LAYOUTS[layout])
        wire = [each for each in launches if each.opcode.startswith(("all-", "reduce-scatter", "collective-"))]
        return sum(each.bytes for each in launches), sum(buffer.bytes for each in wire for buffer in each.inputs)

    moved, sent = count()
    with mock.patch.object(sharded, "may_fuse", lambda *_: False):
        moved_apart, sent_apart = count()
    assert sent == sent_apart
    assert moved < 0.95 * moved_apart


@pytest.mark.offline
@pytest.mark.exhaustive
def test_with_only_the_second_weight_trained_recasting_repeats_no_matmul():
    def step(wo, x, wi):
        return te.norm_mlp(x, wi, wo, activation="swiglu", recipe=te.BlockScaling(recast=True))

    def gradient(dy, wo, *rest):
        return with_gradients(lambda wo: step(wo, *rest))(dy, wo)

    x = shaped(8192, 2048)
    compiled = compiler.compile_for_gpu(gradient, x, shaped(4096, 2048), x, shaped(2048, 2, 4096))
    assert sum("matmul" in (each.kernel or "") for each in traffic.launches(compiled)) == 3
