"""The file that `--json` names. It is whole after every row, so a run that is cut short keeps what it has."""

import argparse
import json
from pathlib import Path
from typing import Any

from pallas_te.cli import machine
from pallas_te.cli.terminal import CommandError

type Row = dict[str, Any]


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the figures, device and versions here, row by row"
    )


class Log:
    """The rows so far, and their file if there is one. `complete` in it says whether the run reached its end."""

    def __init__(self, path: Path | None, **header: Any) -> None:
        path = path and path.expanduser()
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise CommandError(f"--json must name a file in a folder that exists, got {path}.")
        self.rows: list[Row] = []
        self._path, self._header = path, header | {"machine": machine.describe()}

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._write(complete=False)

    def finish(self) -> None:
        self._write(complete=True)

    def _write(self, complete: bool) -> None:
        if self._path is None:
            return
        text = json.dumps(self._header | {"complete": complete, "rows": self.rows}, indent=2) + "\n"
        try:
            if self._path.exists() and not self._path.is_file():  # A pipe or a device cannot be replaced.
                if complete:
                    self._path.write_text(text)
                return
            path = self._path.resolve()
            partial = path.with_name(f"{path.name}.partial")
            partial.write_text(text)
            partial.replace(path)
        except OSError as error:
            raise CommandError(f"cannot write {self._path}: {error.strerror}.") from error
