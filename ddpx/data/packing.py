"""Fit documents into sequences of one length."""

import bisect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ddpx.data.documents import IGNORED, Document, DocumentReader
from ddpx.data.rows import Row

log = logging.getLogger(__name__)


def _pieces(document: Document, length: int) -> Iterator[Document]:
    """Each label is in one piece. A later piece of a conversation repeats some tokens, as its context."""
    tokens, labels, where = document
    if len(tokens) and labels.min() != IGNORED:
        for start in range(0, len(tokens), length):
            yield Document(tokens[start : start + length], labels[start : start + length], where)
        return
    done = 0
    while done < len(tokens):
        is_learned = labels[done : done + length] != IGNORED
        if not is_learned.any():
            done += length
            continue
        first = done + int(is_learned.argmax())
        start = 0 if first < length else min(first - length // 2, len(tokens) - length)
        own = labels[start : start + length].copy()
        own[: first - start], done = IGNORED, start + length
        yield Document(tokens[start:done].copy(), own, where)


def _packed(pieces: list[Document], length: int) -> list[list[Document]]:
    """From the longest down, each goes where it leaves the least room."""
    sequences: list[list[Document]] = []
    rooms: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=lambda each: -len(each.tokens)):
        if (fitting := bisect.bisect_left(rooms, (len(piece.tokens), 0))) == len(rooms):
            rooms.append((length, len(sequences)))
            sequences.append([])
        room, index = rooms.pop(fitting)
        sequences[index].append(piece)
        if room > len(piece.tokens):
            bisect.insort(rooms, (room - len(piece.tokens), index))
    return sequences


@dataclass
class Sequences:
    """Turns a stream's rows into samples of one length."""

    reader: DocumentReader
    length: int
    # If not, a sequence holds one document, and has a mask of its padding in the place of positions.
    packs: bool = True
    # For a model that scales all positions once one reaches this limit. A longer document gets a sequence
    # of its own, and the padding's positions stay below it.
    position_limit: int | None = None
    has_warned: bool = False

    @property
    def columns(self) -> Sequence[str]:
        return self.reader.columns

    def pieces(self, rows: list[Row]) -> Iterator[Document]:
        for document in (each for row in rows for each in self.reader.documents(row)):
            is_cut = len(document.tokens) > self.length and document.labels.min() == IGNORED
            if is_cut and not self.has_warned:
                self.has_warned = True
                log.warning(
                    "%s has %d tokens, more than data.sequence_length=%d. It and others go on in further "
                    "sequences, where an answer sees only the end of what came before it.",
                    *(document.where, len(document.tokens), self.length),
                )
            yield from _pieces(document, self.length)

    def items(self, rows: list[Row]) -> list[list[Document]]:
        pieces = list(self.pieces(rows))
        limit = (self.position_limit or self.length) if self.packs else 0
        short = [each for each in pieces if len(each.tokens) <= limit]
        return _packed(short, self.length) + [[each] for each in pieces if len(each.tokens) > limit]

    def sample(self, item: list[Document], seed: int | None) -> dict[str, Any]:
        """Positions start again with each document, and with the padding."""
        room = self.length - sum(len(piece.tokens) for piece in item)
        pieces = [*item, Document(np.zeros(room, np.int32), np.full(room, IGNORED), "")]
        columns = {"input_ids": [each.tokens for each in pieces], "labels": [each.labels for each in pieces]}
        if self.packs:
            padding = np.arange(room) % (self.position_limit or self.length)
            columns["position_ids"] = [*(np.arange(len(each.tokens)) for each in item), padding]
        else:
            columns["attention_mask"] = [np.ones(self.length - room), np.zeros(room)]
        return {name: torch.from_numpy(np.concatenate(parts)).long() for name, parts in columns.items()}
