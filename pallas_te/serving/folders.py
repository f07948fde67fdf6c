"""Saving and loading frozen parameters: their arrays with Orbax, and beside them the record of what they are."""

import contextlib
import dataclasses
import json
import os
import pathlib
import shutil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding

from pallas_te.numerics import frozen
from pallas_te.serving import paths, placement, record
from pallas_te.serving.placement import is_box, is_frozen
from pallas_te.sharding.axes import as_spec, flatten, partition

_ARRAYS = "arrays"
# The record's name until the arrays are whole. It marks a folder's contents as an unfinished save of ours.
_DRAFT = f"{record.FILE}.partial"
_ORBAX_FILES = "_METADATA", "manifest.ocdbt"

type Folder = str | os.PathLike[str]
type Path = tuple[str | int, ...]


def save_frozen(folder: Folder, parameters: Any) -> None:
    """Writes the result of `freeze` to a new or empty folder. In a job of several processes, all must call it.

    If it returns, the folder can be loaded. If it raises, the folder is as it was. What a killed save has left is
    never loaded, and the next save replaces it.

    Args:
      folder: A folder that holds anything is refused, so a model that is being served is never touched.
      parameters: Everything in it is saved, frozen or not.
    """
    orbax, folder = _orbax(), _checked(folder)
    leaves = _by_path("parameters", parameters)
    if not any(map(is_frozen, leaves.values())):
        raise ValueError("parameters has no frozen weight. Pass the result of pallas_te.freeze.")
    if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - set(_unfinished(folder))):
        raise FileExistsError(f"{folder} exists and is not an empty folder. Save to a new one.")
    entries, arrays = [], dict[str, Any]()
    for index, (path, leaf) in enumerate(leaves.items()):
        try:
            entry, held = record.describe(leaf)
        except TypeError as error:
            raise TypeError(f"{_name(path)} is neither an array nor a number, and cannot be saved: {error}") from None
        sums = dict(zip(held, record.checksums(list(held.values())), strict=True))
        entries.append({"path": path} | entry | {"checksums": sums})
        arrays |= {f"{index}_{role}": array for role, array in held.items() if array.size}
    text = json.dumps({"version": record.VERSION, "leaves": entries}, indent=1)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    is_writer = jax.process_index() == 0
    _wait_for_all()
    try:
        if is_writer:
            _remove(_unfinished(folder))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _DRAFT).write_text(text)
        _wait_for_all()
        with paths.plain(folder) as plain, orbax.StandardCheckpointer() as checkpointer:
            checkpointer.save(plain / _ARRAYS, arrays)
            checkpointer.wait_until_finished()
            _check_arrays(checkpointer, plain / _ARRAYS, arrays)
        if is_writer:  # The record comes last and at once, so a folder with a record is whole.
            (folder / _DRAFT).rename(folder / record.FILE)
    except BaseException:
        if is_writer:
            with contextlib.suppress(OSError):
                _remove(_unfinished(folder))
                for new_folder in created:
                    new_folder.rmdir()
        raise
    _wait_for_all()


def _unfinished(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files that an unfinished save has left. The draft record, which marks them, comes last."""
    if not (folder / _DRAFT).exists():
        return []
    return [*folder.glob(_ARRAYS), *folder.glob(f"{_ARRAYS}.orbax-checkpoint-tmp*"), folder / _DRAFT]


def _remove(entries: list[pathlib.Path]) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _check_arrays(checkpointer: Any, path: pathlib.Path, expected: dict[str, Any]) -> None:
    """Raises `ValueError` unless Orbax finds arrays of these shapes and dtypes."""
    missing = [name for name in _ORBAX_FILES if not (path / name).is_file()]
    if missing:
        raise ValueError(f"{_ARRAYS}/{missing[0] if path.is_dir() else ''} is missing.")
    if (found := checkpointer.metadata(path).item_metadata) is None:
        raise ValueError(f"in {_ARRAYS}, _METADATA, manifest.ocdbt or a file in d is missing or damaged.")
    for name, x in expected.items():
        if (found[name].shape, found[name].dtype) != (x.shape, x.dtype):
            raise ValueError(f"{name} is not {x.dtype} of shape {x.shape}, as the record says.")


def load_frozen(folder: Folder, like: Any = None) -> Any:
    """Reads what `save_frozen` wrote, onto any devices.

    Args:
      folder: Where it was written.
      like: The model's parameters, frozen or not, for their tree and their shardings. Shapes from `jax.eval_shape`
        will do. A leaf with no sharding goes to every device of the mesh in force, or else to the default device.

    Returns:
      A tree like `like` or, without one, nested dictionaries. Outside JAX's 64-bit mode, 64-bit leaves are NumPy's.
    """
    orbax, folder = _orbax(), _checked(folder)
    entries, templates = _record(folder)
    given: dict[Path, Any] = dict.fromkeys(entries) if like is None else _by_path("like", like)
    if differing := sorted(map(_name, given.keys() ^ entries.keys())):
        raise ValueError(f"{folder} holds another model: only one of it and like has {', '.join(differing[:5])}.")
    annotated = _annotations(like)
    wanted: dict[Path, dict[str, Any]] = {}
    for path, entry in entries.items():
        shape = tuple(entry["shape"])
        if like is not None and "prng" not in entry and (other := jnp.shape(given[path])) != shape:
            raise ValueError(f"{folder} holds {_name(path)} with shape {shape}, but like has shape {other}.")
        wanted[path] = _targets(templates[path], _sharding(given[path], annotated.get(path)))
    names = {(path, role): f"{index}_{role}" for index, path in enumerate(entries) for role in wanted[path]}
    stored = {name: wanted[path][role] for (path, role), name in names.items() if wanted[path][role].size}
    try:
        with paths.plain(folder) as plain, orbax.StandardCheckpointer() as checkpointer:
            _check_arrays(checkpointer, plain / _ARRAYS, stored)
            arrays = checkpointer.restore(plain / _ARRAYS, stored)
    except Exception as error:  # Orbax and TensorStore raise many types, down to `Exception` itself.
        raise ValueError(f"The arrays in {folder} are damaged or cannot be read: {error}") from error

    leaves: dict[Path, Any] = {}
    for path, entry in entries.items():
        held = {role: arrays[names[path, role]] if x.size else _empty(x) for role, x in wanted[path].items()}
        if dict(zip(held, record.checksums(list(held.values())), strict=True)) != entry["checksums"]:
            raise ValueError(f"{folder} is damaged: {_name(path)} does not match its checksum.")
        if is_frozen(weight := templates[path]):
            leaves[path] = frozen.with_scales(dataclasses.replace(weight, **held), held["scale_inv"])
        elif "prng" in entry:
            leaves[path] = jax.random.wrap_key_data(held["value"], impl=entry["prng"])
        else:
            leaves[path] = held["value"]
    if like is None:
        return _nested(leaves)
    return placement.unboxed(jax.tree.unflatten(jax.tree.structure(like, is_frozen), [leaves[path] for path in given]))


def _empty(target: Any) -> Any:
    return target if isinstance(target, np.ndarray) else jnp.zeros(target.shape, target.dtype, device=target.sharding)


def _orbax() -> Any:
    try:
        import orbax.checkpoint  # Optional, and slow to import.
    except ImportError as error:
        raise ImportError("Saving and loading frozen weights needs Orbax: pip install orbax-checkpoint") from error
    return orbax.checkpoint


def _checked(folder: Folder) -> pathlib.Path:
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise ValueError(f"folder must be a path on a local or mounted file system, got {folder!r:.80}.")
    return pathlib.Path(folder).expanduser().resolve()


def _wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("pallas_te.save_frozen")


def _name(path: Path) -> str:
    return repr("/".join(map(str, path)))


def _path(keys: jax.tree_util.KeyPath) -> Path:
    """As `ops.weights.names_of`, but indices stay integers."""
    kept = (key for key in keys if key != jax.tree_util.GetAttrKey("value"))
    raw = (getattr(key, "key", getattr(key, "idx", getattr(key, "name", key))) for key in kept)
    return tuple(key if isinstance(key, int) else str(key) for key in raw)


def _by_path(name: str, tree: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_frozen):
        if (path := _path(keys)) in leaves:
            raise ValueError(f"{name} has two leaves at {_name(path)}. Put them in a dictionary, under distinct keys.")
        leaves[path] = leaf
    return leaves


def _nested(leaves: dict[Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    tree: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return tree


def _record(folder: pathlib.Path) -> tuple[dict[Path, record.Entry], dict[Path, Any]]:
    """Each leaf's entry, and its template."""
    file = folder / record.FILE
    if not file.is_file():
        raise FileNotFoundError(f"{folder} has no {record.FILE}: save_frozen did not write it, or did not finish.")
    try:
        whole = json.loads(file.read_text())
        if (version := whole["version"]) <= record.VERSION:
            entries = {tuple(entry["path"]): entry for entry in whole["leaves"]}
            has_sums = all("checksums" in entry for entry in entries.values())
            if version != record.VERSION or len(entries) != len(whole["leaves"]) or not has_sums:
                raise ValueError("an unknown version, a path that comes twice, or a leaf with no checksums")
            return entries, {path: record.template(entry) for path, entry in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}") from error
    raise ValueError(f"{folder} has version {version}, and this pallas_te reads version {record.VERSION}. Upgrade it.")


def _annotations(like: Any) -> dict[Path, jax.P]:
    """The specs of Linen's `Partitioned` boxes."""
    boxes = jax.tree.leaves_with_path(like, is_box)
    return {_path(keys): box.get_partition_spec() for keys, box in boxes if is_box(box) and hasattr(box, "names")}


def _sharding(leaf: Any, annotation: jax.P | None) -> jax.sharding.Sharding:
    """The sharding of a leaf of `like`, or of the float weight that it stands for."""
    sharding, mesh = getattr(leaf.codes if is_frozen(leaf) else leaf, "sharding", None), jax.sharding.get_mesh()
    spec = sharding.spec if isinstance(sharding, NamedSharding) else jax.P()
    if is_frozen(leaf):
        spec = partition(leaf.layout.original(as_spec(spec, leaf.ndim)))
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, AbstractMesh):
        return sharding.update(spec=spec)
    if mesh.empty:
        return jnp.zeros(()).sharding if sharding is None or isinstance(sharding, NamedSharding) else sharding
    # Logical names mean nothing to the mesh.
    if annotation and set(flatten(as_spec(annotation, len(annotation)))) <= set(mesh.axis_names):
        spec = annotation
    return NamedSharding(mesh, spec)


def _targets(template: Any, sharding: jax.sharding.Sharding) -> dict[str, Any]:
    """What Orbax is to restore for one leaf, by role."""
    if not is_frozen(template):
        if record.is_too_wide(template.dtype):
            return {"value": np.zeros(template.shape, template.dtype)}
        return {"value": template.update(sharding=sharding)}
    places = placement.placed(template, sharding)
    scales = places.scale_inv
    if isinstance(scales, NamedSharding):
        kept = frozen.scale_dims(template, (True,) * template.scale_inv.ndim, False)
        split = zip(as_spec(scales.spec, len(kept)), kept, strict=True)
        scales = scales.update(spec=partition(tuple(axes for axes, is_kept in split if is_kept)))
    shardings = {"codes": places.codes, "scale_inv": scales}
    if template.scheme.is_two_level:
        shardings["tensor_scale_inv"] = places.tensor_scale_inv
    return {role: getattr(template, role).update(sharding=where) for role, where in shardings.items()}
