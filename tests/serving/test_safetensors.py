"""Reading and writing FP8 checkpoints in Hugging Face's layout. `tests/interop` checks against other programs."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from jax import P

import pallas_te as te
from tests.support import oracle
from tests.support.freezing import assert_same_bytes, normal

E4M3 = jnp.float8_e4m3fn
NAME = "model.layers.0.mlp.down_proj.weight"
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


def compressed(strategy, **weights):
    group = {"targets": ["Linear"], "weights": FLOAT8 | {"strategy": strategy} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


# For a weight stored as (200, 300): its config, the name and shape of its scales, and the elements that share one.
SCHEMES = {
    "block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        "_scale_inv",
        (2, 3),
        (128, 128),
    ),
    "tensor": (compressed("tensor"), "_scale", (1,), (200, 300)),
    "channel": (compressed("channel"), "_scale", (200, 1), (1, 300)),
    "compressed block": (compressed("block", block_structure=[128, 128]), "_scale", (2, 3), (128, 128)),
}
RECIPES = {"block": te.BlockScaling(), "tensor": te.CurrentScaling(), "channel": te.RowwiseScaling()}


def checkpoint(folder, scheme="block", config=None, scale_dtype=np.float32, **changes):
    """Written by the library alone. A change of `None` drops the tensor whose name ends so."""
    own_config, suffix, shape, _ = SCHEMES[scheme]
    rng = np.random.default_rng(0)
    tensors = {"": (100 * rng.normal(size=(200, 300))).clip(-448, 448).astype(E4M3)}
    tensors[suffix] = rng.uniform(0.001, 0.01, shape).astype(scale_dtype)
    tensors = {NAME + end: x for end, x in (tensors | changes).items() if x is not None}
    tensors["model.norm.weight"] = rng.normal(size=7).astype(jnp.bfloat16)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": own_config | (config or {})}))
    return tensors


def raw(folder):
    """Each tensor's dtype, shape and bytes, as the library reads them."""
    found = {}
    for file in folder.glob("*.safetensors"):
        found |= {
            name: (x["dtype"], x["shape"], bytes(x["data"])) for name, x in safetensors.deserialize(file.read_bytes())
        }
    return found


def frozen(recipe, *shape, factor=1):
    return te.freeze(lambda w, x: te.dense(x, w, recipe=recipe), factor * normal(*shape), jnp.ones(shape[0]))


@pytest.mark.parametrize("scale_dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_is_its_stored_codes_times_its_stored_scales(tmp_path, scheme, scale_dtype):
    stored, (_, suffix, _, block) = checkpoint(tmp_path, scheme, scale_dtype=scale_dtype), SCHEMES[scheme]
    tensors = te.read_safetensors(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")  # Nothing depends on the file any more.
    assert set(tensors) == {NAME, "model.norm.weight"}
    assert_same_bytes((tensors[NAME].codes, tensors["model.norm.weight"]), (stored[NAME], stored["model.norm.weight"]))
    scales = np.kron(np.atleast_2d(stored[NAME + suffix].astype(np.float32)), np.ones(block, np.float32))[:200, :300]
    np.testing.assert_array_equal(tensors[NAME].dequantize(), (stored[NAME].astype(np.float32) * scales).T)


@pytest.mark.parametrize("scheme", RECIPES)
def test_a_product_takes_what_was_read(tmp_path, scheme):
    checkpoint(tmp_path, scheme)
    weight, x = te.read_safetensors(tmp_path)[NAME], oracle.normal(0, 4, 300)
    assert (
        oracle.error(te.dense(x, weight, recipe=RECIPES[scheme]), oracle.f64(x) @ oracle.f64(weight.dequantize()))
        < 0.04
    )


@pytest.mark.filterwarnings("ignore:.*partial blocks")
@pytest.mark.parametrize("shard_bytes", [10**9, 1])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_writing_what_was_read_gives_the_same_tensors(tmp_path, scheme, shard_bytes):
    checkpoint(tmp_path / "old", scheme)
    tensors, method = te.read_safetensors(tmp_path / "old"), SCHEMES[scheme][0]["quant_method"]
    te.write_safetensors(tmp_path / "new", tensors, {"hidden_size": 7}, quant_method=method, shard_bytes=shard_bytes)
    assert raw(tmp_path / "new") == raw(tmp_path / "old")
    assert len(list((tmp_path / "new").iterdir())) == (2 if shard_bytes > 1 else 4)
    assert_same_bytes(te.read_safetensors(tmp_path / "new"), tensors)
    assert json.loads((tmp_path / "new/config.json").read_text())["hidden_size"] == 7


def test_reading_places_each_tensor_on_a_mesh(tmp_path):
    weight = frozen(te.BlockScaling(), 256, 512)
    te.write_safetensors(tmp_path, {NAME: weight, "bias": np.arange(8.0, dtype=np.float32)}, {})
    with jax.set_mesh(jax.make_mesh((2, 4), ("fsdp", "tensor"))):
        tensors = te.read_safetensors(
            tmp_path, lambda name, shape: P("fsdp", "tensor") if len(shape) == 2 else P("tensor")
        )
    shards = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(tensors)]
    assert shards == [(2,), (128, 128), (1, 1, 1)]
    assert_same_bytes(tensors[NAME], dataclasses.replace(weight, dtype=tensors[NAME].dtype))


def test_parts_that_a_server_fuses_share_the_largest_scale(tmp_path):
    factors = {"attn.q_proj": 1, "attn.k_proj": 3, "attn.v_proj": 2, "attn.o_proj": 5, "other.k_proj": 7}
    weights = {f"{name}.weight": frozen(te.CurrentScaling(), 16, 8, factor=factor) for name, factor in factors.items()}
    inputs = {f"{name}.input_scale": np.float32([factor]) for name, factor in factors.items()}
    te.write_safetensors(tmp_path, weights | inputs, {})
    tensors, unit = te.read_safetensors(tmp_path), weights["attn.q_proj.weight"].scale_inv
    np.testing.assert_allclose([tensors[name].scale_inv / unit for name in weights], [3, 3, 3, 5, 7], rtol=1e-6)
    assert [tensors[name].item() for name in inputs] == [3, 3, 3, 5, 7]
    assert all(oracle.error(tensors[name].dequantize(), weight.dequantize()) < 0.04 for name, weight in weights.items())
    (group,) = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] is False


def test_the_config_lists_wide_modules_and_powers_of_two(tmp_path):
    tensors = {NAME: frozen(te.BlockScaling(power_of_two=True), 128, 128), "router.weight": np.ones((4, 2), "f4").T}
    te.write_safetensors(tmp_path, tensors, {"quantization_config": {"bits": 4, "kv_cache_scheme": FLOAT8}})
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["modules_to_not_convert"] == config["ignored_layers"] == ["router", "lm_head"]
    assert config["scale_fmt"] == "ue8m0" and "bits" not in config and config["kv_cache_scheme"] == FLOAT8


def test_partial_blocks_are_written_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="down_proj.weight of shape .* ends in partial blocks"):
        te.write_safetensors(tmp_path, {NAME: frozen(te.BlockScaling(), 130, 1)}, {})
    assert raw(tmp_path)[NAME + "_scale_inv"][1] == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"quant_method": "awq"}}, 'down_proj.weight, .*quant_method is "awq"'),
        ({"config": {"weight_block_size": [64, 64]}}, r"down_proj.weight, .*weight_block_size is \[64, 64\]"),
        ({"scheme": "tensor", "config": compressed("group")}, 'down_proj.weight, .*strategy is "group"'),
        ({"scheme": "tensor", "config": compressed("tensor", symmetric=False)}, "symmetric is false"),
        ({"scheme": "tensor", "config": {"transform_config": {"u": 1}}}, "transform_config"),
        ({"_scale_inv": None}, "down_proj.weight_scale_inv, are missing"),
        ({"_scale_inv": np.ones((3, 2), "f4")}, r"weight_scale_inv has shape \(3, 2\), .* needs \(2, 3\)"),
        ({"scheme": "channel", "_scale": np.ones((1,), "f4")}, r"weight_scale has shape \(1,\), .* needs \(200, 1\)"),
        ({"_scale_inv": np.ones((2, 3), "u1")}, "weight_scale_inv must hold floats"),
        ({"_scale_inv": np.full((2, 3), np.nan, "f4")}, "weight_scale_inv has a scale that is negative or not finite"),
        ({"scheme": "tensor", "_zero_point": np.ones(1, "f4")}, "weight_zero_point would change the values"),
        ({"": np.ones((200, 300), "f2")}, "weight_scale_inv belongs to a quantized weight"),
        ({"": np.ones((200, 300), jnp.float8_e5m2)}, "down_proj.weight must be a matrix of E4M3 codes"),
        ({"": np.ones((200, 30), "i4"), "config": {"quant_method": "gptq"}}, 'down_proj.weight, .*"gptq"'),
    ],
)
def test_what_would_be_misread_is_an_error_that_names_the_tensor(tmp_path, options, message):
    checkpoint(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        te.read_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("kept", "message"),
    [(-1, "before the end of .*down_proj.weight"), (20, "within its header"), (0, "within its header")],
)
def test_a_truncated_file_is_named_with_the_tensor_that_it_cuts(tmp_path, kept, message):
    checkpoint(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"model.safetensors is cut short.*{message}"):
        te.read_safetensors(tmp_path)


def test_a_missing_shard_is_named_with_a_tensor_that_it_held(tmp_path):
    te.write_safetensors(tmp_path, {"a": np.ones(2, "f4"), "b": np.ones(2, "f4")}, {}, shard_bytes=1)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="b is in model-00002-of-00002"):
        te.read_safetensors(tmp_path)


def test_a_config_with_a_byte_order_mark_is_read(tmp_path):
    checkpoint(tmp_path)
    (config := tmp_path / "config.json").write_text(config.read_text(), encoding="utf-8-sig")
    assert te.read_safetensors(tmp_path)[NAME].shape == (300, 200)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {NAME: frozen(te.Int8(), 8, 8)}, ValueError, "down_proj.weight must be a matrix .* E4M3"),
        (lambda: {NAME: frozen(te.MXFP8(), 8, 8)}, ValueError, "down_proj.weight has scales in 1 x 32 blocks"),
        (lambda: {"w": frozen(RECIPES["tensor"], 8, 8)}, ValueError, "must end in '.weight'"),
        (lambda: {NAME: frozen(RECIPES["tensor"], 8, 8, factor=np.inf)}, ValueError, "not finite"),
        (
            lambda: {f"{n}.weight": frozen(RECIPES[n], 8, 8) for n in ("tensor", "channel")},
            ValueError,
            "one kind of scales",
        ),
        (lambda: {"a": np.ones(4, "f4"), "b": np.ones(4, E4M3)}, TypeError, "b must be a wide array or a FrozenWeight"),
    ],
)
def test_a_write_that_fails_leaves_nothing(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        te.write_safetensors(tmp_path / "model", make(), {}, shard_bytes=1)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_left_alone(tmp_path):
    checkpoint(tmp_path)
    with pytest.raises(FileExistsError, match="not an empty folder"):
        te.write_safetensors(tmp_path, {"a": np.ones(4, "f4")}, {})


@pytest.mark.parametrize(
    ("scheme", "head_dim", "granularity"),
    [("block", 128, None), ("block", 48, (1, 128)), ("channel", 48, None), ("tensor", 48, "row")],
)
def test_joining_q_k_and_v_changes_no_value(scheme, head_dim, granularity):
    parts = [frozen(RECIPES[scheme], 200, heads * head_dim, factor=n + 1) for n, heads in enumerate((4, 2, 2))]
    joined = te.join_frozen(parts, [200], (2, 4, head_dim), groups=2, granularity=granularity)
    expected = np.concatenate([np.reshape(part.dequantize(), (200, 2, -1, head_dim)) for part in parts], axis=2)
    np.testing.assert_array_equal(joined.dequantize(), expected)
    if granularity:
        with pytest.raises(ValueError, match="these parts have no scales"):
            te.join_frozen(parts, [200], (2, 4, head_dim), groups=2)


def test_joining_can_give_a_kernel_several_inputs():
    weight = frozen(te.BlockScaling(), 256, 130)
    np.testing.assert_array_equal(
        te.join_frozen([weight], (4, 64), [130]).dequantize(), weight.dequantize().reshape(4, 64, 130)
    )
    with pytest.raises(ValueError, match="do not make a kernel"):
        te.join_frozen([weight], (4, 32), [130])
