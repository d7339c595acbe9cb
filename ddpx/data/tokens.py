"""Tokenize a text of any length in little memory. A tokenizer takes over 100 bytes a character."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# A quarter of the overlap must hold the longest token.
_WINDOW, _OVERLAP = 2**17, 2**13
_MOST_STARTS_TRIED = 64


class CannotSplitError(ValueError):
    """No two windows of a text agree on their tokens."""


def _window(tokenizer: Any, text: str, start: int) -> np.ndarray:
    """A row for each token: its id, and the offsets in `text` of its start and its end."""
    encoded = tokenizer(
        text[start : start + _WINDOW], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    offsets = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(encoded["input_ids"], np.int64), offsets])


def _windows(tokenizer: Any, text: str) -> Iterator[np.ndarray]:
    """Windows overlap, and are joined in the middle of a stretch that both tokenize alike."""
    start, tokens = 0, _window(tokenizer, text, 0)
    while (end := start + _WINDOW) < len(text):
        low, middle, high = (end - _OVERLAP * quarters // 4 for quarters in (3, 2, 1))
        shared = tokens[(low <= tokens[:, 1]) & (tokens[:, 1] < high)]
        # In a long run of one character, tokens depend on where the window starts.
        for start in range(end - _OVERLAP, end - _OVERLAP + _MOST_STARTS_TRIED):
            following = _window(tokenizer, text, start)
            if np.array_equal(shared, following[(low <= following[:, 1]) & (following[:, 1] < high)]):
                break
        else:
            raise CannotSplitError(
                f"the tokens around its character {middle:,} depend on text far before them"
            )
        yield tokens[tokens[:, 1] < middle]
        tokens = following[following[:, 1] >= middle]
    yield tokens


def tokens_of(tokenizer: Any, text: str) -> np.ndarray:
    """With no special tokens added."""
    if len(text) <= _WINDOW or not tokenizer.is_fast:  # The others give no offsets.
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    return np.concatenate([each[:, 0].astype(np.int32) for each in _windows(tokenizer, text)])


def tokens_and_spans(
    tokenizer: Any, text: str, spans: Sequence[tuple[int, int]]
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The tokens, and for each span of characters the span of the tokens that end in it."""
    parts, edges = [], np.zeros((len(spans), 2), np.int64)
    for tokens in _windows(tokenizer, text):
        parts.append(tokens[:, 0].astype(np.int32))
        edges += np.searchsorted(np.maximum.accumulate(tokens[:, 2]), spans, side="right")
    return np.concatenate(parts), [(start, stop) for start, stop in edges.tolist()]
