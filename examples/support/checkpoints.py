"""Saving and resuming a job's runs with Orbax.

A checkpoint folder holds `MANIFEST`, with the format's version and the job's settings, and for each run
a folder of its last two saved steps, such as `FP8/200`. A step is an Orbax checkpoint of the
`TrainState` and of the losses so far. Arrays are stored whole, so any mesh can read them.

Format 1 differs only in how a block's attention is stored. Its steps are converted as they are read, and never
rewritten, so a folder that was started in format 1 can hold steps of both kinds.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from examples.support.common import UsageError
from examples.support.training import TrainState
from pallas_te.serving import paths

MANIFEST = "pallas_te_job.json"
FORMAT = 2
_READABLE = (1, FORMAT)
_STEPS_KEPT = 2  # If the last one is damaged, there is another to go back to.
_STEP_FILES = "default/_METADATA", "default/manifest.ocdbt"  # Without these, Orbax fails obscurely.
# The settings that a manifest may leave out.
_DEFAULTS: dict[str, int | float | str] = {"recipe": "current", "experts": 0}

type Settings = Mapping[str, int | float | str]


@dataclasses.dataclass(frozen=True)
class Store:
    """A folder that belongs to one job. Get one from `Store.open`."""

    folder: Path

    @classmethod
    def open(cls, folder: Path, settings: Settings) -> "Store":
        """Claims a new or empty folder, or checks that `folder` was claimed with the same `settings`.

        Raises:
          UsageError: If it is anything else, in which case nothing in it has been touched.
        """
        _orbax()
        try:
            if (folder / MANIFEST).exists():
                _check_manifest(folder, settings)
            elif folder.exists() and any(folder.iterdir()):
                raise UsageError(f"--checkpoint-dir {folder} has other files and no {MANIFEST}; name a new folder")
            else:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / MANIFEST).write_text(_as_text({"format": FORMAT, "settings": settings}))
        except OSError as error:
            raise UsageError(f"cannot use --checkpoint-dir {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write to --checkpoint-dir {folder}")
        return cls(folder.resolve())  # Orbax takes only absolute paths.

    def save(self, run: str, state: TrainState, losses: Sequence[float]) -> None:
        """Saves a run after `len(losses)` steps. Orbax renames a step into place only once it is complete."""
        _upgrade_manifest(self.folder)
        with self._manager(run) as manager:
            tree = {"state": state, "losses": np.asarray(losses, np.float64)}
            manager.save(len(losses), args=_orbax().args.StandardSave(tree))

    def restore(self, run: str, like: TrainState) -> tuple[TrainState, list[float]] | None:
        """A run's last saved state, with the shardings of `like`, and its losses. `None` if it has saved nothing."""
        with self._manager(run) as manager:
            if (step := manager.latest_step()) is None:
                return None
            path = self.folder / run / str(step)
            try:
                if missing := [name for name in _STEP_FILES if not (path / name).exists()]:
                    raise FileNotFoundError(f"{missing[0]} is missing")
                is_old = _has_format_1(manager.item_metadata(step))
                wanted = {"state": _as_format_1(like) if is_old else like, "losses": np.zeros(step)}
                tree = manager.restore(step, args=_orbax().args.StandardRestore(wanted))
            except Exception as error:  # Orbax reports some failed reads as a bare `Exception`.
                raise UsageError(f"cannot restore {path}; remove it to go back to an earlier step: {error}") from error
        return _from_format_1(tree["state"], like) if is_old else tree["state"], tree["losses"].tolist()

    @contextlib.contextmanager
    def _manager(self, run: str) -> Iterator[Any]:
        options = _orbax().CheckpointManagerOptions(max_to_keep=_STEPS_KEPT, enable_async_checkpointing=False)
        handler = _orbax().StandardCheckpointHandler()  # Without one, it cannot describe a step before reading it.
        with (
            paths.plain(self.folder) as folder,
            _orbax().CheckpointManager(folder / run, options=options, item_handlers=handler) as manager,
        ):
            yield manager


def _orbax() -> Any:
    try:
        return importlib.import_module("orbax.checkpoint")
    except ImportError as error:
        raise UsageError("--checkpoint-dir needs Orbax: pip install orbax-checkpoint") from error


def _as_text(manifest: Mapping[str, Any]) -> str:
    return json.dumps(manifest, indent=2) + "\n"


def _upgrade_manifest(folder: Path) -> None:
    """Comes before a new step is saved, so that a program that reads only format 1 refuses the folder."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        draft = folder / f"{MANIFEST}.new"
        with draft.open("w") as file:
            file.write(_as_text(manifest | {"format": FORMAT}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / MANIFEST)  # At once, so that an interruption leaves one manifest or the other.


def _check_manifest(folder: Path, settings: Settings) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format"]) not in _READABLE:
            raise UsageError(f"--checkpoint-dir {folder} has format {version}, and this program reads 1 to {FORMAT}")
        saved = _DEFAULTS | dict(manifest["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: it must be JSON with a format and settings") from error
    settings = _DEFAULTS | dict(settings)
    changes = [
        f"{name} was {saved.get(name)} and is now {settings.get(name)}"
        for name in {**saved, **settings}
        if saved.get(name) != settings.get(name)
    ]
    if changes:
        raise UsageError(
            f"--checkpoint-dir {folder} holds a different job: {'; '.join(changes)}. "
            "Resume with the same options, or name a new folder"
        )


# In format 1, `qkv` and `out` sit beside `mlp`, and the QKV kernel is (width, 3, heads, head_dim). Format 2 has them
# under `self_attention`, and the kernel is (width, heads, 3, head_dim). Amax histories do not depend on that order.


def _has_format_1(metadata: Any) -> bool:
    return any("qkv" in block for block in metadata["state"]["params"].get("blocks", {}).values())


def _map_blocks(convert: Callable[[dict[str, Any]], dict[str, Any]], state: TrainState) -> TrainState:
    """Converts each block of the parameters, and of every tree like them in the optimizer's state."""

    def is_block(node: Any) -> bool:
        return isinstance(node, dict) and "mlp" in node

    return jax.tree.map(lambda node: convert(node) if is_block(node) else node, state, is_leaf=is_block)


def _rename_pending(pattern: str, replacement: str, state: TrainState) -> TrainState:
    """`te.with_scaling_state` files an unfinished step's amaxes by the path of their scaling state."""
    if not hasattr(state.optimizer, "pending"):
        return state
    pending = {re.sub(pattern, replacement, path): amaxes for path, amaxes in state.optimizer.pending.items()}
    return state._replace(optimizer=state.optimizer._replace(pending=pending))


def _with_kernel(change: Callable[[Any], Any], attention: dict[str, Any]) -> dict[str, Any]:
    qkv = attention["qkv"]
    return {"qkv": qkv | {"kernel": jax.tree.map(change, qkv["kernel"])}, "out": attention["out"]}


def _as_format_1(like: TrainState) -> TrainState:
    def swapped(kernel: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape, split = kernel.shape, [*kernel.sharding.spec, None, None, None]
        sharding = kernel.sharding.update(spec=jax.P(split[0], split[2], split[1]))
        return jax.ShapeDtypeStruct((shape[0], shape[2], shape[1], shape[3]), kernel.dtype, sharding=sharding)

    like = _rename_pending("/self_attention/", "/", like)
    return _map_blocks(lambda block: _with_kernel(swapped, block["self_attention"]) | {"mlp": block["mlp"]}, like)


def _from_format_1(state: TrainState, like: TrainState) -> TrainState:
    def convert(block: dict[str, Any]) -> dict[str, Any]:
        return {"self_attention": _with_kernel(lambda kernel: kernel.swapaxes(1, 2), block), "mlp": block["mlp"]}

    state = _rename_pending("/(qkv|out)/", r"/self_attention/\1/", state)
    return jax.device_put(_map_blocks(convert, state), jax.tree.map(lambda x: x.sharding, like))
