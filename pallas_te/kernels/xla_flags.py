"""The few XLA flags that change which path is right."""

import os
import re


def given(name: str) -> bool | None:
    """The value that `XLA_FLAGS` gives a boolean flag, if any. Options of a single compilation cannot be seen."""
    values = re.findall(rf"--{name}(?:=(\S*))?(?!\S)", os.environ.get("XLA_FLAGS", ""))
    return values[-1].lower() not in ("false", "0") if values else None
