"""A text in a pretrained model's tokens, as batches for next-token prediction."""

import dataclasses
import io
from collections.abc import Iterator

import numpy as np

from examples.data import text
from examples.models.pretrained_files import Checkpoint
from examples.support import common, training

_HELD_OUT_PARTS = 10


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A tokenized text. Every sequence gets the tokens `start` in front, which are never targets."""

    corpus: text.Corpus
    start: np.ndarray

    @classmethod
    def split(cls, checkpoint: Checkpoint, content: bytes, batch_size: int, length: int, scored: int) -> "Tokens":
        """Holds out the end of the text, for `scored` targets or a tenth of the text if that is less."""
        try:
            start, tokens = checkpoint.tokenize(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
        except UnicodeDecodeError as error:
            raise common.UsageError(f"--text must be UTF-8, and byte {error.start} is not") from error
        if not len(start) < length <= checkpoint.config.longest:
            raise common.UsageError(
                f"--length must be from {len(start) + 1} to {checkpoint.config.longest} for this model, got {length}"
            )
        if len(tokens) < (needed := _HELD_OUT_PARTS * (length + 1)):
            raise common.UsageError(f"--text has {len(tokens)} tokens, and --length {length} needs at least {needed}")
        held_out = min(len(tokens) // _HELD_OUT_PARTS, scored + 1)
        return cls(text.Corpus(tokens[:-held_out], tokens[-held_out:], batch_size, length - len(start)), start)

    def training_batch(self, seed: int, step: int) -> training.Batch:
        """Random sequences, which depend on nothing but `seed` and `step`."""
        return self._started(self.corpus.training_batch(seed, step))

    def held_out_batches(self) -> Iterator[training.Batch]:
        """Batches in which every held-out token but the first is a target exactly once."""
        return map(self._started, self.corpus.held_out_batches())

    def _started(self, batch: training.Batch) -> training.Batch:
        inputs, targets, weights = (np.pad(part, ((0, 0), (len(self.start), 0))) for part in batch)
        inputs[:, : len(self.start)] = self.start
        return training.Batch(inputs, targets, weights)
