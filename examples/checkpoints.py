"""Saving and resuming a job's runs with Orbax.

A checkpoint folder holds `MANIFEST`, with the format's version and the job's settings, and for each run
a folder of its last two saved steps, such as `FP8/200`. A step is an Orbax checkpoint of the
`TrainState` and of the losses so far. Arrays are stored whole, so any mesh can read them.
"""

import dataclasses
import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from examples.common import UsageError
from examples.training import TrainState

MANIFEST = "pallas_te_job.json"
FORMAT = 1
_STEPS_KEPT = 2  # If the last one is damaged, there is another to go back to.
_DEFAULTS = {"recipe": "current"}  # The settings that a manifest may leave out.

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
                (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "settings": settings}, indent=2) + "\n")
        except OSError as error:
            raise UsageError(f"cannot use --checkpoint-dir {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write to --checkpoint-dir {folder}")
        return cls(folder.resolve())  # Orbax takes only absolute paths.

    def save(self, run: str, state: TrainState, losses: Sequence[float]) -> None:
        """Saves a run after `len(losses)` steps. Orbax renames a step into place only once it is complete."""
        with self._manager(run) as manager:
            tree = {"state": state, "losses": np.asarray(losses, np.float64)}
            manager.save(len(losses), args=_orbax().args.StandardSave(tree))

    def restore(self, run: str, like: TrainState) -> tuple[TrainState, list[float]] | None:
        """A run's last saved state, with the shardings of `like`, and its losses. `None` if it has saved nothing."""
        with self._manager(run) as manager:
            if (step := manager.latest_step()) is None:
                return None
            wanted = _orbax().args.StandardRestore({"state": like, "losses": np.zeros(step)})
            try:
                tree = manager.restore(step, args=wanted)
            except Exception as error:  # Orbax reports some failed reads as a bare `Exception`.
                path = self.folder / run / str(step)
                raise UsageError(f"cannot restore {path}; remove it to go back to an earlier step: {error}") from error
        return tree["state"], tree["losses"].tolist()

    def _manager(self, run: str) -> Any:
        options = _orbax().CheckpointManagerOptions(max_to_keep=_STEPS_KEPT, enable_async_checkpointing=False)
        return _orbax().CheckpointManager(self.folder / run, options=options)


def _orbax() -> Any:
    try:
        return importlib.import_module("orbax.checkpoint")
    except ImportError as error:
        raise UsageError("--checkpoint-dir needs Orbax: pip install orbax-checkpoint") from error


def _check_manifest(folder: Path, settings: Settings) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format"]) != FORMAT:
            raise UsageError(f"--checkpoint-dir {folder} has format {version}, and this program reads format {FORMAT}")
        saved = _DEFAULTS | dict(manifest["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: it must be JSON with a format and settings") from error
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
