"""What the subcommands share in reading options and showing results."""

import argparse
import fnmatch
from collections.abc import Iterator, Sequence
from typing import Protocol

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table


class CommandError(Exception):
    """Something the user can put right. It is shown without a traceback."""


class Named(Protocol):
    @property
    def name(self) -> str: ...


def positive(text: str) -> int:
    """An `argparse` type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def count(text: str) -> int:
    """The same, for what may be 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 0 or a positive integer, got {text!r}")
    return int(text)


def select[T: Named](items: Sequence[T], patterns: Sequence[str] | None) -> list[T]:
    """The items whose name contains any of the shell-style patterns, or all if there are none."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        names = fnmatch.filter((item.name for item in items), f"*{pattern}*")
        if not names:
            known = ", ".join(dict.fromkeys(item.name.split()[0] for item in items))
            raise CommandError(f"--only {pattern!r} matches nothing. Names start with: {known}.")
        chosen.update(names)
    return [item for item in items if item.name in chosen]


def with_progress[T: Named](items: Sequence[T], console: Console) -> Iterator[T]:
    """Yields the items under a progress bar that names the current one."""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(items))
        for item in items:
            progress.update(task, description=item.name, refresh=True)
            yield item
            progress.advance(task)


def table(title: str | None, labels: Sequence[str], figures: Sequence[str]) -> Table:
    """A table with columns of text and then of numbers. Cells wrap rather than lose characters."""
    columns = [Column(header, overflow="fold") for header in labels]
    columns += [Column(header, justify="right", overflow="fold") for header in figures]
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
