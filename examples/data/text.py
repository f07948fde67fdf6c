"""Text as batches for next-byte prediction."""

import dataclasses
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from examples.support.common import UsageError
from examples.support.training import Batch

_HELD_OUT_PARTS = 10
_MOST_HELD_OUT_BYTES = 2**18  # Keeps evaluation short however large the file is.


def read(path: Path | None) -> bytes:
    """The file's bytes or, for `None`, the language reference that ships with Python."""
    if path is None:
        # Topics quote one another at length, which would put training text in the held-out split.
        paragraphs = (paragraph for topic in pydoc_data.topics.topics.values() for paragraph in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read --text {path}: {error.strerror}") from error


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text whose end is held out, served in batches of shape (batch_size, length)."""

    train: np.ndarray
    held_out: np.ndarray
    batch_size: int
    length: int

    @classmethod
    def split(cls, text: bytes, batch_size: int, length: int) -> "Corpus":
        """Holds out the last tenth, up to 256 KiB. Raises `UsageError` if that is less than one sequence."""
        if len(text) < (needed := _HELD_OUT_PARTS * (length + 1)):
            raise UsageError(f"--text has {len(text)} bytes, and sequences of {length} need at least {needed}")
        data = np.frombuffer(text, np.uint8)
        held_out = min(len(data) // _HELD_OUT_PARTS, _MOST_HELD_OUT_BYTES)
        return cls(data[:-held_out], data[-held_out:], batch_size, length)

    def training_batch(self, seed: int, step: int) -> Batch:
        """Random sequences. They depend on nothing but `seed` and `step`, so a run has no data state to save."""
        starts = np.random.default_rng([seed, step]).integers(len(self.train) - self.length, size=(self.batch_size, 1))
        return _batch(self.train, starts + np.arange(self.length))

    def held_out_batches(self) -> Iterator[Batch]:
        """Batches in which every held-out byte but the first is a target exactly once."""
        positions = np.arange(self.batch_size * self.length).reshape(self.batch_size, self.length)
        for start in range(0, len(self.held_out) - 1, positions.size):
            yield _batch(self.held_out, start + positions)


def _batch(data: np.ndarray, positions: np.ndarray) -> Batch:
    # Past the end, the text wraps around with weight 0: padding with real text leaves the FP8 scales typical.
    inputs, targets = (data.take(positions + shift, mode="wrap").astype(np.int32) for shift in (0, 1))
    return Batch(inputs, targets, (positions + 1 < len(data)).astype(np.float32))
