"""Tokenize a text of any length in little memory. A tokenizer takes over 100 bytes a character."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

# A quarter of the overlap must hold the longest token.
_WINDOW, _OVERLAP = 2**17, 2**13
_MOST_STARTS_TRIED = 64


class CannotSplitError(ValueError):
    """No two windows of a text agree on their tokens."""


def _overlapping(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Windows of a text, each with its offset."""
    held, start = "", 0
    for piece in pieces:
        held, used = held + piece, 0
        while len(held) - used > _WINDOW:
            yield start + used, held[used : used + _WINDOW]
            used += _WINDOW - _OVERLAP
        held, start = held[used:], start + used
    yield start, held


def _tokenized(tokenizer: Any, parts: Sequence[tuple[int, str]]) -> list[np.ndarray]:
    """Of each, a row for each token: its id, and the offsets of its start and its end."""
    starts, texts = zip(*parts, strict=True)
    encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = (np.fromiter(itertools.chain(*each), np.int64) for each in encoded["offset_mapping"])
    return [
        np.column_stack([np.array(ids, np.int64), ends.reshape(-1, 2) + start])
        for start, ids, ends in zip(starts, encoded["input_ids"], offsets, strict=True)
    ]


def windows(tokenizer: Any, pieces: Iterable[str], threads: int = 1) -> Iterator[np.ndarray]:
    """The tokens of a text that arrives in pieces, as rows like those of `_tokenized`.

    Windows overlap, and are joined in the middle of a stretch that both tokenize alike.
    """
    parts, tokens = _overlapping(pieces), np.zeros((0, 3), np.int64)
    while batch := list(itertools.islice(parts, threads)):
        for (start, text), following in zip(batch, _tokenized(tokenizer, batch), strict=True):
            low, middle, high = (start + _OVERLAP * quarters // 4 if start else 0 for quarters in (1, 2, 3))
            shared = tokens[(low <= tokens[:, 1]) & (tokens[:, 1] < high)]
            # In a long run of one character, tokens depend on where the window starts.
            for skipped in range(1, _MOST_STARTS_TRIED + 1):
                if np.array_equal(shared, following[(low <= following[:, 1]) & (following[:, 1] < high)]):
                    break
                (following,) = _tokenized(tokenizer, [(start + skipped, text[skipped:])])
            else:
                raise CannotSplitError(
                    f"the tokens at its character {middle:,} depend on text far before them"
                )
            yield tokens[tokens[:, 1] < middle]
            tokens = following[following[:, 1] >= middle]
    yield tokens


def tokens_of(tokenizer: Any, text: str) -> np.ndarray:
    """With no special tokens added."""
    if len(text) <= _WINDOW or not tokenizer.is_fast:  # The others give no offsets.
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    return np.concatenate([each[:, 0].astype(np.int32) for each in windows(tokenizer, [text])])


def tokens_and_spans(
    tokenizer: Any, text: str, spans: Sequence[tuple[int, int]]
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The tokens, and for each span of characters the span of the tokens that end in it."""
    parts, edges = [], np.zeros((len(spans), 2), np.int64)
    for tokens in windows(tokenizer, [text]):
        parts.append(tokens[:, 0].astype(np.int32))
        edges += np.searchsorted(np.maximum.accumulate(tokens[:, 2]), spans, side="right")
    return np.concatenate(parts), [(start, stop) for start, stop in edges.tolist()]
