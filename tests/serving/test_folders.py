"""Folders of frozen weights: they round-trip, version 1 stays readable, and bad ones are refused by name."""

import functools
import json
import pathlib
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.layers import nnx as layers
from tests.support.freezing import INT8, assert_same_bytes, filled, normal

RECORD = "pallas_te_frozen.json"
# Version 1, which must load for ever. Never change these values: add another version beside them.
LEAVES = """[
 {"path": ["layers", 0, "kernel"], "shape": [3, 2], "dtype": "float32",
  "frozen": {"format": {"kind": "int", "bits": 4, "signed": true, "half_shift": false, "bound_at": "edge"},
             "granularity": "row", "order": [1, 0], "batch": 0, "contracted": 1},
  "checksums": {"codes": 3057, "scale_inv": 4286578688}},
 {"path": ["stack"], "shape": [2, 2, 1], "dtype": "bfloat16",
  "frozen": {"format": {"kind": "e4m3"}, "granularity": [128, 128], "order": [1, 0], "batch": 0, "contracted": 1},
  "checksums": {"codes": 2090, "scale_inv": 8388608}},
 {"path": ["bias"], "shape": [2], "dtype": "bfloat16", "checksums": {"value": 65408}}
]"""
ARRAYS = {
    "0_codes": np.array([[1, 2, -7], [-7, 2, 4]], np.int8),
    "0_scale_inv": np.array([[1], [2]], np.float32),
    "1_codes": np.array([[[1, 2]], [[-2, 448]]], jnp.float8_e4m3fn),
    "1_scale_inv": np.array([[[0.5]], [[4]]], np.float32),
    "2_value": np.array([1, 2], jnp.bfloat16),
}


def write_arrays(folder, arrays):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "arrays", arrays, force=True)


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    write_arrays(folder, ARRAYS)
    (folder / RECORD).write_text(f'{{"version": 1, "leaves": {LEAVES}}}')
    return folder


@pytest.fixture
def folder(version_1, tmp_path):
    return shutil.copytree(version_1, tmp_path / "model")


def test_version_1_loads_and_serves(version_1):
    served = te.load_frozen(version_1)
    four = te.Quantizer(te.Int(4, bound_at="edge"), "row")
    x, recipe = jnp.array([[1, -2, 7.5], [0.5, 3.75, -1.25]]), te.Recipe(te.Matmul(four, four), None, None)
    assert te.dense(x, served["layers"][0]["kernel"], served["bias"], recipe=recipe).tolist() == [[-51, 36], [15.5, 1]]
    assert jax.jit(te.FrozenWeight.dequantize)(served["stack"]).tolist() == [[[0.5], [1]], [[-8], [1792]]]


def test_version_1_is_what_is_written(version_1, tmp_path):
    te.save_frozen(tmp_path, te.load_frozen(version_1))
    expected = sorted(json.loads(LEAVES), key=lambda entry: entry["path"][0])
    assert json.loads((tmp_path / RECORD).read_text()) == {"version": 1, "leaves": expected}


def test_an_nnx_model_comes_back_from_its_shapes_with_its_keys(tmp_path):
    def make():
        model = layers.Dense(8, 4, recipe=te.Int8(stochastic=True), rngs=nnx.Rngs(0))
        model.empty, model.flags = nnx.Variable(jnp.zeros((0, 2))), nnx.Variable(jnp.array([True, False]))
        return model

    served = te.freeze(lambda model, x: model(x), jax.jit(make)(), normal(2, 8))
    te.save_frozen(tmp_path / "new" / "folder", served)
    loaded = te.load_frozen(tmp_path / "new" / "folder", nnx.eval_shape(make))
    assert jax.tree.structure(loaded) == jax.tree.structure(served)
    assert all(
        jax.tree.leaves(jax.tree.map(np.array_equal, *(nnx.state(m, nnx.Not(nnx.RngKey)) for m in (loaded, served))))
    )
    assert loaded.rounding.key[...] == served.rounding.key[...]


@pytest.mark.exhaustive(unless="block-Explicit")
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    "recipe", [INT8, te.BlockScaling(), te.DelayedScaling(), te.MXFP8()], ids=["int8", "block", "delayed", "mxfp8"]
)
def test_a_model_loads_onto_another_mesh(recipe, kind, tmp_path):
    model = linen.Dense(512, recipe=recipe, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model")))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x := np.asarray(normal(4, 8)))
    served = te.freeze(model.apply, filled(shapes), x)
    expected = jax.jit(model.apply)(served, x)
    two, four = (jax.make_mesh((count,), ("model",), (kind,)) for count in (2, 4))
    specs = te.frozen_specs(served, nn.get_sharding(shapes, two))
    te.save_frozen(tmp_path, split := jax.device_put(served, specs))
    with jax.set_mesh(four):
        loaded = te.load_frozen(tmp_path, shapes)
        assert loaded["params"]["kernel"].codes.sharding == NamedSharding(four, jax.P("model", None))
        assert_same_bytes(jax.jit(model.apply)(loaded, x), expected)
    again = te.load_frozen(tmp_path, split)
    assert again["params"]["kernel"].codes.sharding == NamedSharding(two, jax.P("model", None))
    assert_same_bytes(again, served)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "format",
    [te.E5M2, te.Int(12), te.Int(8, signed=False), te.Int(2, half_shift=True), te.MiniFloat(-3, 3, 2)],
    ids=repr,
)
def test_every_kind_of_format_round_trips(format, tmp_path):
    recipe = te.Recipe(te.Matmul(None, te.Quantizer(format)), None, None)
    served = te.freeze(lambda w, x: te.dense(x, w, recipe=recipe), normal(8, 4), normal(2, 8))
    te.save_frozen(tmp_path, served)
    loaded = te.load_frozen(tmp_path)
    assert loaded.format == format
    assert_same_bytes(loaded, served)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this pallas_te reads version 1"),
        ('"version": 1', '"version": "1"', "is damaged"),
        ("65408}}\n]}", "654", "is damaged"),
        ("e4m3", "e3m4", "is damaged.*e3m4"),
        ("[1, 0]", "[1, 1]", "is damaged.*no order"),
        ("[3, 2]", "[4, 2]", "arrays in .* are damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(old, new, message, folder):
    (folder / RECORD).write_text((folder / RECORD).read_text().replace(old, new))
    with pytest.raises(ValueError, match=message) as raised:
        te.load_frozen(folder)
    assert str(folder) in str(raised.value)


def test_damaged_or_missing_files_are_refused(folder):
    write_arrays(folder, ARRAYS | {"0_codes": ARRAYS["0_codes"][::-1]})
    with pytest.raises(ValueError, match="'layers/0/kernel' does not match its checksum"):
        te.load_frozen(folder)
    shutil.rmtree(folder / "arrays")
    with pytest.raises(ValueError, match="are damaged or cannot be read"):
        te.load_frozen(folder)
    (folder / RECORD).unlink()
    with pytest.raises(FileNotFoundError, match="did not write it, or did not finish"):
        te.load_frozen(folder)


def test_another_model_is_refused(version_1):
    like = {"layers": [{"kernel": np.ones((3, 2))}], "stack": np.ones((2, 2, 1))}
    with pytest.raises(ValueError, match="only one of it and like has 'bias'"):
        te.load_frozen(version_1, like)
    with pytest.raises(ValueError, match=r"'bias' with shape \(2,\), but like has shape \(3,\)"):
        te.load_frozen(version_1, like | {"bias": np.ones(3)})


def test_saving_never_touches_what_is_there(folder):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before, save = contents(), functools.partial(te.save_frozen, parameters=te.load_frozen(folder))
    for place in (folder, folder / RECORD):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            save(place)
    with pytest.raises(ValueError, match="has no frozen weight"):
        te.save_frozen(folder / "floats", {"kernel": np.ones(2)})
    with pytest.raises(ValueError, match="folder must be a path"):
        save(None)
    assert contents() == before


@pytest.mark.parametrize("name", ["run[lr=1e-4]/model", "what?*", "back\\slash", "naïve {a,b} #1 100%", "~/model"])
def test_a_path_means_what_was_typed(name, version_1, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    te.save_frozen(name, served := te.load_frozen(version_1))
    assert (tmp_path / name.replace("~", "home") / RECORD).is_file()
    assert_same_bytes(te.load_frozen(name), served)


def test_64_bit_leaves_come_back_whole(version_1, tmp_path):
    wide = {"tokens": np.int64(5_000_000_000), "count": 2**40, "rates": np.array([0.1, 1e300])}
    te.save_frozen(tmp_path / "model", served := te.load_frozen(version_1) | wide)
    for loaded in (te.load_frozen(tmp_path / "model"), te.load_frozen(tmp_path / "model", served)):
        assert_same_bytes({name: loaded[name] for name in wide}, jax.tree.map(np.asarray, wide))


def test_a_complex_leaf_is_saved_and_a_string_is_refused_by_name(version_1, tmp_path):
    served = te.load_frozen(version_1) | {"phases": jnp.array([1 + 2j])}
    with pytest.raises(TypeError, match=r"label.* is neither an array nor a number"):
        te.save_frozen(tmp_path, served | {"label": "name"})
    te.save_frozen(tmp_path, served)
    assert_same_bytes(te.load_frozen(tmp_path), served)


@pytest.mark.parametrize("name", ["arrays/_METADATA", "arrays/manifest.ocdbt", "arrays/"])
def test_a_missing_file_is_named(name, folder):
    (shutil.rmtree if name.endswith("/") else pathlib.Path.unlink)(folder / name)
    with pytest.raises(ValueError, match=f"{name} is missing"):
        te.load_frozen(folder)


def test_a_save_that_fails_leaves_nothing(version_1, tmp_path, monkeypatch):
    def fill_the_disk(self, path, arrays):
        (path / "d").mkdir(parents=True)
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointer, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        te.save_frozen(tmp_path / "new" / "model", te.load_frozen(version_1))
    assert not list(tmp_path.iterdir())


KILLED = """
import os, signal, sys
import pallas_te as te

def die_before_the_arrays_are_in_place(event, arguments):
    if event == "os.rename" and "orbax-checkpoint-tmp" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)

served = te.load_frozen(sys.argv[1])
sys.addaudithook(die_before_the_arrays_are_in_place)
te.save_frozen(sys.argv[2], served)
"""


def test_a_killed_save_is_never_loaded_and_can_be_repeated(version_1, tmp_path):
    folder = tmp_path / "model"
    assert subprocess.run([sys.executable, "-c", KILLED, version_1, folder]).returncode == -signal.SIGKILL
    assert list(folder.glob("arrays*/*"))
    with pytest.raises(FileNotFoundError, match=RECORD):
        te.load_frozen(folder)
    te.save_frozen(folder, served := te.load_frozen(version_1))
    assert_same_bytes(te.load_frozen(folder), served)
    assert {path.name for path in folder.iterdir()} == {"arrays", RECORD}


def test_a_missing_orbax_is_named(version_1, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="pip install orbax-checkpoint"):
        te.load_frozen(version_1)
