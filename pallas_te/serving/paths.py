"""Lets Orbax work in a folder of any name."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def plain(folder: Path) -> Iterator[Path]:
    """An absolute path to an existing `folder` that Orbax takes literally.

    Orbax reads `[`, `*` and `?` as a pattern and a backslash as a separator, and then writes, with no error, a
    checkpoint that cannot be read. So for any unusual name Orbax gets a temporary link.
    """
    folder = folder.resolve()
    if re.fullmatch(r"[\w/.=,+ -]+", str(folder)) and ".__lock" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "folder")
        link.symlink_to(folder, target_is_directory=True)
        yield link
