"""The files of a checkpoint: one `model.safetensors`, or shards and their index."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, Any] = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "BF16": jnp.bfloat16,
    "BOOL": np.bool_,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Stored(NamedTuple):
    """Where one tensor is."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        """Its values, which are read as they are used. The library's NumPy reader has no FP8."""
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        size = math.prod(self.shape) * self.dtype.itemsize
        return np.asarray(np.memmap(self.file, np.uint8, "r", self.offset, size)).view(self.dtype).reshape(self.shape)


def library() -> Any:
    """`safetensors`, which is optional."""
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError("Reading and writing safetensors needs that library: pip install safetensors.") from error
    return safetensors


def read_json(path: Path) -> dict[str, Any]:
    """A file that has to hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def contents(folder: Path) -> dict[str, Stored]:
    """Every tensor of the checkpoint, by name. Nothing but the files' headers is read."""
    if (folder / SINGLE).exists():
        return _contents_of(folder / SINGLE)
    if not (folder / INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}; only safetensors can be read.")
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
        raise ValueError(f"{folder / INDEX} must have a weight_map from tensors to files in its folder.")
    shards: dict[str, dict[str, Stored]] = {}
    for name, file in places.items():
        if not (folder / file).exists():
            raise FileNotFoundError(f"{name} is in {file}, which {folder} lacks.")
        if file not in shards:
            shards[file] = _contents_of(folder / file)
        if name not in shards[file]:
            raise ValueError(f"{INDEX} puts {name} in {file}, which does not have it.")
    for file, stored in shards.items():
        if unlisted := [name for name in stored if places.get(name) != file]:
            raise ValueError(f"{file} has {unlisted[0]}, which {INDEX} does not put there.")
    return {name: shards[file][name] for name, file in places.items()}


def _contents_of(file: Path) -> dict[str, Stored]:
    safetensors, (start, header) = library(), _header(file)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if start + entry["data_offsets"][1] > file.stat().st_size:
            raise ValueError(f"{file} is cut short: it ends before the end of {name}.")
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is stored as {entry['dtype']}, which cannot be read.")
    try:
        safetensors.safe_open(file, "numpy")  # Checks that the shapes, dtypes and offsets agree.
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    return {
        name: Stored(file, start + entry["data_offsets"][0], np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"]))
        for name, entry in header.items()
    }


def _header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry. The library's errors do not say which tensor is lost."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(length) if length <= file.stat().st_size else b""
    try:
        header = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        for entry in header.values():
            _, _, (_, _) = entry["dtype"], entry["shape"], map(int, entry["data_offsets"])
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ValueError(f"{file} is cut short within its header, or is no safetensors file.") from None
    return 8 + length, header


def write(folder: Path, groups: Iterable[Mapping[str, np.ndarray]], shard_bytes: int) -> None:
    """Writes tensors a shard at a time. Those of one group, a weight and its scales, stay in one file."""
    places: dict[str, int] = {}
    total = count = 0
    for count, shard in enumerate(_shards(groups, shard_bytes), 1):
        library().numpy.save_file(shard, folder / str(count), metadata={"format": "pt"})
        places |= dict.fromkeys(shard, count)
        total += sum(x.nbytes for x in shard.values())
    names = {n: SINGLE if count == 1 else f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
    for number, name in names.items():
        (folder / str(number)).rename(folder / name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": {name: names[n] for name, n in places.items()}}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _shards(groups: Iterable[Mapping[str, np.ndarray]], shard_bytes: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for group in groups:
        added = sum(x.nbytes for x in group.values())
        if shard and size + added > shard_bytes:
            yield shard
            shard, size = {}, 0
        shard |= {name: np.asarray(x, order="C") for name, x in group.items()}  # The library writes raw memory.
        size += added
    yield shard
