"""NVFP4 weights in checkpoints, in folders and under adapters. `tests/interop` checks against other programs."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from jax import P

import pallas_te as te
from pallas_te.layers import add_lora, linen, merge_lora
from pallas_te.ops.weights import merging
from pallas_te.ops.weights.weight import Adapter
from tests.support import nvfp4, oracle
from tests.support.converting import KEY, filled, variables_of
from tests.support.freezing import assert_same_bytes, frozen_names, normal

MODULE, STRIPS = "model.layers.0.mlp.down_proj", te.NVFP4(square_weights=False)
NAME = f"{MODULE}.weight"
FLOAT4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": FLOAT4}},
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
PACKED = np.random.default_rng(0).integers(0, 256, (40, 48), np.uint8)
SCALES = np.random.default_rng(1).uniform(1, 448, (40, 6)).astype(nvfp4.E4M3)
STORED = {
    "compressed": {"weight_packed": PACKED, "weight_scale": SCALES, "weight_global_scale": np.float32([1024])},
    "modelopt": {"weight": PACKED, "weight_scale": SCALES, "weight_scale_2": np.array(1 / 1024, np.float32)},
}


def values():
    """Of `STORED`, as (inputs, outputs). The even code is the low nibble, and bit 3 is the sign."""
    nibbles = np.stack([PACKED % 16, PACKED // 16], -1).reshape(40, 96)
    return (np.where(nibbles >= 8, -1, 1) * nvfp4.GRID[nibbles % 8] * oracle.f64(SCALES).repeat(16, 1) / 1024).T


def checkpoint(folder, kind, config=None, **changes):
    """Written by the library alone. A change of `None` drops a tensor."""
    tensors = {f"{MODULE}.{name}": x for name, x in (STORED[kind] | changes).items() if x is not None}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"compressed": COMPRESSED, "modelopt": MODELOPT}[kind] | (config or {})
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def raw(folder):
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {name: (x["dtype"], x["shape"], bytes(x["data"])) for name, x in tensors}


def frozen(w, recipe=STRIPS):
    return te.freeze(lambda w, x: te.dense(x, w, recipe=recipe), w, jnp.ones(len(w)))


@pytest.mark.parametrize("kind", STORED)
def test_a_weight_is_its_stored_codes_times_both_scales_and_is_written_back_as_compressed_tensors(tmp_path, kind):
    tensors = te.read_safetensors(checkpoint(tmp_path / "old", kind), dtype=jnp.float32)
    assert list(tensors) == [NAME]
    np.testing.assert_array_equal(tensors[NAME].dequantize(), values())
    te.write_safetensors(tmp_path / "new", tensors, {})
    assert raw(tmp_path / "new") == raw(checkpoint(tmp_path / "expected", "compressed"))


def test_modelopt_may_keep_its_settings_in_a_file_of_its_own_and_its_input_scale_is_inverted(tmp_path):
    folder = checkpoint(tmp_path / "old", "modelopt", input_scale=np.array(0.25, np.float32))
    (folder / "config.json").write_text("{}")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    te.write_safetensors(tmp_path / "new", te.read_safetensors(folder), {})
    expected = checkpoint(tmp_path / "expected", "compressed", input_global_scale=np.float32([4]))
    assert raw(tmp_path / "new") == raw(expected)
    config = json.loads((tmp_path / "new/config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"


@pytest.mark.parametrize("backend", ["xla", "interpret"])
@pytest.mark.exhaustive(unless="xla")
def test_a_product_takes_what_was_read(tmp_path, backend):
    weight = te.read_safetensors(checkpoint(tmp_path, "modelopt"), dtype=jnp.float32)[NAME]
    x = oracle.uneven(0, 5, 96, dtype=np.float32)
    with te.backend(backend, chip="blackwell" if backend == "interpret" else None):
        y = te.dense(x, weight, recipe=STRIPS)
    assert oracle.error(y, nvfp4.cast(x).values @ values()) < 1e-6
    with pytest.raises(ValueError, match="square_weights=False"):
        te.dense(x, weight, recipe=te.NVFP4())


@pytest.mark.exhaustive
def test_reading_places_codes_and_scales_on_a_mesh(tmp_path):
    weight, x = frozen(normal(512, 512)), normal(8, 512)
    te.write_safetensors(tmp_path, {NAME: weight}, {})
    with jax.set_mesh(jax.make_mesh((2, 4), ("fsdp", "tensor"))):
        placed = te.read_safetensors(tmp_path, lambda *_: P("fsdp", "tensor"), dtype=jnp.float32)[NAME]
        y = jax.jit(lambda x, w: te.dense(x, w, recipe=STRIPS))(x, placed)
    assert placed.codes.addressable_shards[0].data.shape == (128, 256)
    assert oracle.error(y, te.dense(x, weight, recipe=STRIPS)) < 1e-6


@pytest.mark.exhaustive
def test_squares_are_written_as_rows_and_fused_parts_share_a_tensor_scale(tmp_path):
    factors = {"mlp.gate_proj": 1, "mlp.up_proj": 3, "mlp.down_proj": 5}
    weights = {f"{name}.weight": frozen(factor * normal(48, 40), te.NVFP4()) for name, factor in factors.items()}
    te.write_safetensors(tmp_path, weights, {})
    read = te.read_safetensors(tmp_path, dtype=jnp.float32)
    gate, up, down = (read[name] for name in weights)
    assert gate.tensor_scale_inv == up.tensor_scale_inv < down.tensor_scale_inv
    errors = [oracle.error(read[name].dequantize(), weight.dequantize()) for name, weight in weights.items()]
    assert max(errors[1:]) < 1e-6 < errors[0] < 2**-4  # Its block scales were rounded again.
    joined = te.join_frozen([gate, up], (48,), (2, 40))
    np.testing.assert_array_equal(joined.dequantize(), np.stack([gate.dequantize(), up.dequantize()], 1))
    with pytest.raises(ValueError, match="tensor"):
        te.join_frozen([gate, down], (48,), (2, 40))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("compressed", {"weight_global_scale": None}, "weight_global_scale is missing"),
        ("compressed", {"weight_packed": None}, "weight_packed, are missing"),
        ("modelopt", {"weight_scale": None}, "weight_scale is missing"),
        ("compressed", {"weight_scale": SCALES[:, :3].copy()}, r"must be E4M3 of shape \(40, 6\)"),
        ("compressed", {"weight_scale": -SCALES}, "negative or not finite"),
        ("modelopt", {"weight_scale_2": np.array(0, np.float32)}, "must be positive and finite"),
        ("compressed", {"weight_packed": PACKED.view(np.int32)}, "must be a uint8 matrix"),
        ("compressed", {"weight_zero_point": np.ones(1, np.int8)}, "would change the values"),
        ("modelopt", {"pre_quant_scale": np.ones(96, np.float32)}, "pre_quant_scale"),
        ("modelopt", {"config": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ("compressed", {"config": {"format": "mxfp4-pack-quantized"}}, "mxfp4"),
    ],
)
def test_a_checkpoint_that_would_give_other_values_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(ValueError, match=message):
        te.read_safetensors(checkpoint(tmp_path, kind, **changes))


@pytest.mark.parametrize(("w", "message"), [(normal(24, 8), "whole blocks"), (normal(16, 8) * np.inf, "not finite")])
@pytest.mark.exhaustive
def test_a_weight_that_the_format_cannot_hold_is_not_written(tmp_path, w, message):
    with pytest.raises(ValueError, match=message):
        te.write_safetensors(tmp_path / "model", {NAME: frozen(w)}, {})
    assert not list(tmp_path.iterdir())


def test_a_folder_holds_both_levels_of_scales(tmp_path):
    weight = te.read_safetensors(checkpoint(tmp_path, "compressed"), dtype=jnp.float32)[NAME]
    te.save_frozen(tmp_path / "frozen", {"w": weight})
    loaded = te.load_frozen(tmp_path / "frozen")["w"]
    assert_same_bytes(loaded, weight)
    np.testing.assert_array_equal(loaded.dequantize(), values())


@pytest.mark.exhaustive
def test_a_weight_with_one_level_of_scales_keeps_the_tree_that_orbax_has_stored(tmp_path):
    weight = frozen(normal(16, 8), te.CurrentScaling())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", {"w": {"codes": weight.codes, "scale_inv": weight.scale_inv}})
        checkpointer.wait_until_finished()
        assert_same_bytes(checkpointer.restore(tmp_path / "old", {"w": weight}), {"w": weight})


def test_a_weight_without_its_tensor_scale_is_refused(tmp_path):
    weight = te.read_safetensors(checkpoint(tmp_path, "compressed"))[NAME]
    with pytest.raises(TypeError, match="tensor_scale_inv must be float32"):
        te.dense(jnp.ones(96), dataclasses.replace(weight, tensor_scale_inv=None), recipe=STRIPS)


@pytest.mark.parametrize("recipe", [te.NVFP4(), STRIPS], ids=["squares", "strips"])
@pytest.mark.exhaustive
def test_adapters_over_a_frozen_base_get_its_gradients_and_merge_into_it(recipe):
    layer, x = linen.Sequential([linen.Dense(32, recipe=recipe), linen.Dense(16, recipe=recipe)]), normal(24, 48)
    wide = add_lora(layer, variables_of(layer, x), x, rank=4, key=KEY)
    wide |= {"lora": jax.tree.map(lambda factor: factor / 4, filled(wide["lora"]))}
    served = wide | te.freeze(layer.apply, {"params": wide["params"]}, x)
    assert len(frozen_names(served)) == 2

    @jax.jit
    def gradients(variables):
        def loss(lora):
            return jnp.sum(layer.apply(variables | {"lora": lora}, x, rngs={"rounding": KEY}) ** 2)

        return jax.grad(loss)(variables["lora"])

    # Squares transpose exactly. Strips are cast again, from their own values instead of the master weight's.
    errors = jax.tree.map(oracle.error, gradients(served), gradients(wide))
    assert max(jax.tree.leaves(errors)) < (0.2 if recipe == STRIPS else 1e-6)
    merged = merge_lora(served)
    assert oracle.error(layer.apply(merged, x), layer.apply(served, x)) < 0.25


def merged_into(weight, update, key=KEY):
    return merging.merged(weight, Adapter(jnp.eye(len(update)), update), key)


@pytest.mark.parametrize("kind", ["squares", "four over six", "read"])
@pytest.mark.exhaustive(unless="read")
def test_merging_no_update_changes_no_value(tmp_path, kind):
    if kind == "read":
        weight = te.read_safetensors(checkpoint(tmp_path, "modelopt"))[NAME]
    else:
        recipe = te.NVFP4() if kind == "squares" else te.NVFP4(square_weights=False, four_over_six=True)
        weight = frozen(oracle.uneven(0, 96, 40, dtype=np.float32), recipe)
    np.testing.assert_array_equal(merged_into(weight, jnp.zeros((96, 40))).dequantize(), weight.dequantize())


@pytest.mark.parametrize("recipe", [te.NVFP4(), STRIPS], ids=["squares", "strips"])
@pytest.mark.parametrize(("base", "size"), [(1, 0.02), (1, 30), (0, 1e-6)], ids=["small", "large", "onto zeros"])
@pytest.mark.exhaustive
def test_a_merge_keeps_the_update_on_average_even_at_the_top_of_a_block(recipe, base, size):
    weight, keys = frozen(base * normal(40, 24), recipe), jax.random.split(KEY, 2048)
    before = weight.dequantize()
    update = size * jnp.where(before < 0, -1, 1) * jnp.linspace(0.5, 1, 24)  # Outwards, where a block would saturate.
    changes = jax.vmap(lambda key: merged_into(weight, update, key).dequantize() - before)(keys)
    standard_error = changes.std(0) / np.sqrt(len(keys))
    assert (np.abs(changes.mean(0) - update) <= 5 * standard_error + 1e-3 * size).all()
    assert oracle.error(before + changes[0], before + update) < 0.2


@pytest.mark.exhaustive
def test_a_merge_of_what_is_not_finite_is_nan():
    weight = frozen(normal(32, 16))
    for bad in (np.inf, np.nan):
        assert np.isnan(merged_into(weight, jnp.zeros((32, 16)).at[3, 4].set(bad)).dequantize()).all()


@pytest.mark.exhaustive
def test_a_merge_does_not_depend_on_the_mesh():
    w, update = normal(64, 32), normal(64, 32)[::-1] / 9
    expected = merged_into(frozen(w), update)
    with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "tensor"))):
        weight = frozen(jax.device_put(w, P("fsdp", "tensor")))
        found = merged_into(weight, jax.device_put(update, P()))
    assert found.codes.sharding == weight.codes.sharding
    assert_same_bytes(found, expected)


@pytest.mark.filterwarnings("error:.*cast again")
@pytest.mark.parametrize("squares", [True, False], ids=["squares", "strips"])
@pytest.mark.parametrize("spec", [P("t", None), P(None, "t"), P("f", "t")], ids=["rows", "columns", "fsdp"])
@pytest.mark.parametrize("inputs", [96, 384])
@pytest.mark.exhaustive
def test_shards_of_whole_blocks_of_16_keep_their_codes(squares, spec, inputs):
    recipe = te.NVFP4(square_weights=squares, four_over_six=True)
    w, x = normal(inputs, 128), normal(8, inputs)
    whole = frozen(w, recipe)
    expected = te.dense(x, whole, recipe=recipe)
    with jax.set_mesh(jax.make_mesh((2, 2), ("f", "t"))):
        weight = frozen(jax.device_put(w, spec), recipe)
        assert_same_bytes(weight, whole)
        x = jax.device_put(x, P("f", "t" if spec[0] == "t" else None))
        y = jax.jit(lambda x, weight: te.dense(x, weight, recipe=recipe, out_sharding=P("f")))(x, weight)
    assert oracle.error(y, expected) < 1e-6
