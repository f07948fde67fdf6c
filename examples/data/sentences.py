"""Sentence classification tasks: one from labelled rows, and one that is made from real text."""

import collections
import dataclasses
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from examples.data.labelled import Row
from examples.support.common import UsageError
from examples.support.training import Batch

type Words = tuple[str, ...]

PADDING, START, END, UNKNOWN = range(4)
_HELD_OUT_PARTS = 5
_HELD_OUT_SHUFFLES = 8
_FEWEST_WORDS = 6
_MOST_TOKENS = 8192
_WORD_DROPOUT = 0.15  # Hiding some words in training makes a small corpus harder to learn by heart.


class Vocabulary:
    """Numbers the common words. A rare word goes by its last two letters, which hint at its part of speech."""

    def __init__(self, sentences: Iterable[Words], least_count: int) -> None:
        counts = collections.Counter(word for words in sentences for word in words)
        tokens: collections.Counter[str] = collections.Counter()
        for word, count in counts.items():
            tokens[word if count >= least_count else _ending(word)] += count
        common = [token for token, count in tokens.most_common(_MOST_TOKENS) if count >= least_count]
        self._numbers = {token: number for number, token in enumerate(common, start=UNKNOWN + 1)}
        self.size = UNKNOWN + 1 + len(common)

    def encode(self, sentences: Sequence[Words], length: int) -> np.ndarray:
        """Rows of `length` tokens: `START`, as many words as fit, `END`, and then `PADDING`."""
        tokens = np.full((len(sentences), length), PADDING, np.int32)
        for row, words in zip(tokens, sentences, strict=True):
            numbers = [self._numbers.get(word) or self._numbers.get(_ending(word), UNKNOWN) for word in words]
            row[: len(numbers) + 2] = [START, *numbers[: length - 2], END]
        return tokens


def _ending(word: str) -> str:
    return f"-{word[-2:]}"


@dataclasses.dataclass(frozen=True)
class Task:
    """Tokens (sentences, length) and their classes, to train on and held out.

    If `shuffles` is set, `train` has only real sentences, and each batch adds a fresh shuffle of each.
    """

    classes: tuple[str, ...]
    vocabulary_size: int
    train: Batch
    held_out: Batch
    shuffles: bool = False

    def training_batch(self, seed: int, step: int, size: int) -> Batch:
        """An even number of random sentences. They depend only on the arguments, so all processes draw the same."""
        rng = np.random.default_rng([seed, step])
        rows = rng.integers(len(self.train.inputs), size=size)
        tokens, targets = np.asarray(self.train.inputs[rows]), np.asarray(self.train.targets[rows])
        if self.shuffles:
            tokens[size // 2 :], targets[size // 2 :] = _shuffled(tokens[: size // 2], rng), 0
        is_hidden = (tokens > UNKNOWN) & (rng.random(tokens.shape) < _WORD_DROPOUT)
        return _batch(np.where(is_hidden, UNKNOWN, tokens), targets)

    def held_out_batches(self, size: int) -> Iterator[Batch]:
        """Every held-out sentence once. The last batch is filled up with repeats of weight 0."""
        count = len(self.held_out.inputs)
        for start in range(0, count, size):
            rows = np.arange(start, start + size)
            inputs, targets, weights = (array[rows % count] for array in self.held_out)
            yield Batch(inputs, targets, weights * (rows < count))

    def majority_accuracy(self) -> float:
        """The held-out accuracy of the best constant answer."""
        return float(np.bincount(self.held_out.targets, self.held_out.weights).max() / self.held_out.weights.sum())


def word_order_task(text: str, length: int) -> Task:
    """Telling the sentences of `text` from shuffles of their words. Both classes weigh the same."""
    # Shuffled after they are cut to length, so that both classes have the same words.
    sentences = list(dict.fromkeys(words[: length - 2] for words in _prose(text)))
    train, held_out = ([words for words in sentences if _is_held_out(words) == side] for side in (False, True))
    vocabulary = Vocabulary(train, least_count=8)
    real = vocabulary.encode(held_out, length)
    shuffled = _shuffled(np.tile(real, (_HELD_OUT_SHUFFLES, 1)), np.random.default_rng(0))
    targets = np.repeat([1, 0], [len(real), len(shuffled)])
    return Task(
        ("shuffled", "real"),
        vocabulary.size,
        _batch(vocabulary.encode(train, length), np.ones(len(train))),
        _batch(np.concatenate([real, shuffled]), targets, np.where(targets, _HELD_OUT_SHUFFLES, 1)),
        shuffles=True,
    )


def labelled_task(train: Sequence[Row], held_out: Sequence[Row] | None, length: int) -> Task:
    """Predicting the rows' labels. Without `held_out`, about a fifth of the distinct sentences are held out."""
    classes = tuple(sorted({row.label for row in train}))
    if len(classes) < 2:
        raise UsageError(f"--data needs at least two labels, and has only {classes[0]!r}")
    for row in held_out or ():
        if row.label not in classes:
            raise UsageError(f"--held-out, line {row.line}: the label {row.label!r} must be one of --data's, {classes}")
    if held_out is None:
        train, held_out = ([row for row in train if _is_held_out(_words(row)) == side] for side in (False, True))
        if not (train and held_out):
            raise UsageError("--data has too few sentences to hold a fifth out; add more, or pass --held-out")
    vocabulary = Vocabulary(map(_words, train), least_count=2)

    def encode(rows: Sequence[Row]) -> Batch:
        targets = np.array([classes.index(row.label) for row in rows])
        return _batch(vocabulary.encode([_words(row) for row in rows], length), targets)

    return Task(classes, vocabulary.size, encode(train), encode(held_out))


def _words(row: Row) -> Words:
    return tuple(re.findall(r"\w+|[^\w\s]", row.text.casefold()))


def _prose(text: str) -> Iterator[Words]:
    """The sentences, less capitals and punctuation, whose places would give a shuffle away."""
    for paragraph in re.split(r"\n\s*\n", text):
        if not re.search(r">>>|::=|[-=]{4}", paragraph):  # Code, grammar and tables.
            for sentence in re.split(r"(?<=[.?!])\s+", paragraph.strip()):
                words = tuple(re.findall(r"[a-z]\w*", sentence.lower()))
                if sentence.endswith((".", ":")) and len(words) >= _FEWEST_WORDS:
                    yield words


def _is_held_out(words: Words) -> bool:
    # By the opening words, so that repeats of a sentence stay on one side, even with other endings.
    return zlib.crc32(" ".join(words[:_FEWEST_WORDS]).encode()) % _HELD_OUT_PARTS == 0


def _shuffled(tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row with its words in another order, unless they are all the same token."""
    shuffled = tokens.copy()
    for row, original in zip(shuffled, tokens, strict=True):
        words = row[1 : np.count_nonzero(row) - 1]
        while np.array_equal(row, original) and np.ptp(words):
            rng.shuffle(words)
    return shuffled


def _batch(tokens: np.ndarray, targets: np.ndarray, weights: np.ndarray | int = 1) -> Batch:
    return Batch(tokens, targets.astype(np.int32), np.full(len(targets), weights, np.float32))
