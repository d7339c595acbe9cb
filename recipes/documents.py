"""Texts and conversations from a stream, packed into sequences of one length."""

import bisect
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import chat
from .causal_lm import load_pretrained
from .rows import Row
from .stream_data import Spool, StreamData
from .text_files import read_pieces

log = logging.getLogger(__name__)
IGNORED = -100


class _Piece(NamedTuple):
    """A document, or as much of one as fits a sequence. `labels` are the tokens that follow `tokens`."""

    tokens: np.ndarray
    labels: np.ndarray
    where: str


def _packed(pieces: list[_Piece], length: int) -> list[list[_Piece]]:
    """From the longest down, each goes where it leaves the least room."""
    sequences: list[list[_Piece]] = []
    rooms: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=lambda each: -len(each.tokens)):
        if (fitting := bisect.bisect_left(rooms, (len(piece.tokens), 0))) == len(rooms):
            rooms.append((length, len(sequences)))
            sequences.append([])
        room, index = rooms.pop(fitting)
        sequences[index].append(piece)
        bisect.insort(rooms, (room - len(piece.tokens), index))
    return sequences


@dataclass
class _Sequences:
    tokenizer: Any
    length: int
    text_column: str
    has_warned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return self.text_column, *chat.COLUMNS, "tools"

    def pieces(self, rows: list[Row]) -> Iterator[_Piece]:
        for row in rows:
            try:
                if (messages := chat.messages_of(row)) is None:
                    yield from self._of_text(row)
                else:
                    yield from self._of_chat(row, messages)
            except (TypeError, UnicodeError) as error:  # The tokenizer's answer to half of a surrogate pair.
                raise row.fault("its text is not valid Unicode") from error

    def _of_text(self, row: Row) -> Iterator[_Piece]:
        if self.text_column not in row.fields:
            raise row.fault(
                f"it has {', '.join(row.fields)}, and none of {self.text_column} (data.text_column), "
                "messages, or prompt and completion"
            )
        if not isinstance(text := row.fields[self.text_column] or "", str):
            raise row.fault(f"its {self.text_column} is {type(text).__name__}, not text")
        if not text.strip():
            return
        tokens, end = self.tokenizer(text, verbose=False)["input_ids"], self.tokenizer.eos_token_id
        tokens = np.array(tokens if end is None or tokens[-1:] == [end] else [*tokens, end], np.int32)
        for start in range(0, len(tokens) - 1, self.length):
            part = tokens[start : start + self.length + 1]
            yield _Piece(part[:-1], part[1:], row.where)

    def _of_chat(self, row: Row, messages: chat.Messages) -> Iterator[_Piece]:
        for tokens, is_answer in chat.tokenized(self.tokenizer, row, messages):
            if len(tokens) > self.length + 1 and not self.has_warned:
                self.has_warned = True
                log.warning(
                    "%s has %d tokens. It and others are cut to data.sequence_length=%d.",
                    *(row.where, len(tokens), self.length),
                )
            tokens, is_answer = tokens[: self.length + 1], is_answer[: self.length + 1]
            if is_answer[1:].any():
                yield _Piece(tokens[:-1], np.where(is_answer, tokens, IGNORED)[1:], row.where)

    def items(self, rows: list[Row]) -> list[list[_Piece]]:
        return _packed(list(self.pieces(rows)), self.length)

    def sample(self, item: list[_Piece], seed: int | None) -> dict[str, Tensor]:
        """Positions start again with each document, and with the padding."""
        room = self.length - sum(len(piece.tokens) for piece in item)
        pieces = [*item, _Piece(np.zeros(room, np.int32), np.full(room, IGNORED), "")]
        columns = {
            "input_ids": [piece.tokens for piece in pieces],
            "labels": [piece.labels for piece in pieces],
            "position_ids": [np.arange(len(piece.tokens)) for piece in pieces],
        }
        return {name: torch.from_numpy(np.concatenate(parts)).long() for name, parts in columns.items()}


class _Located(_Sequences):
    """One piece to a sequence, with where it came from."""

    def items(self, rows: list[Row]) -> list[list[_Piece]]:
        return [[piece] for piece in self.pieces(rows)]

    def sample(self, item: list[_Piece], seed: int | None) -> dict[str, Any]:
        return super().sample(item, seed) | {"source": item[0].where}


def _tokens_to_learn(batch: dict[str, Tensor]) -> int:
    return int((batch["labels"] != IGNORED).sum())


class Documents(StreamData):
    count_terms = staticmethod(_tokens_to_learn)

    def __init__(
        self,
        *,
        tokenizer: str,
        sequence_length: int,
        chat_template: str | None = None,
        text_column: str = "text",
        **stream: Any,
    ) -> None:
        super().__init__(**stream)
        self.tokenizer, self.chat_template = tokenizer, chat_template
        # The number of positions that the model must have.
        self.spec = sequence_length
        self.text_column = text_column.strip().lower()

    @cached_property
    def processor(self) -> Any:
        tokenizer = load_pretrained("AutoTokenizer", self.tokenizer)
        if self.chat_template:
            tokenizer.chat_template = "".join(read_pieces(self.chat_template))
        return tokenizer

    @cached_property
    def samples(self) -> _Sequences:
        return _Sequences(self.processor, self.spec, self.text_column)

    def example_batch(self) -> dict[str, Tensor]:
        zeros = torch.zeros(self.batch_size, self.spec, dtype=torch.int64)
        positions, factor = zeros + torch.arange(self.spec), torch.tensor(1 / zeros.numel())
        tokens = {"input_ids": zeros, "labels": zeros.clone(), "position_ids": positions}
        return tokens | {"batch_factor": factor, "update_factor": factor.clone()}

    def predict_dataloader(self) -> DataLoader:
        samples = _Located(self.processor, self.spec, self.text_column, has_warned=True)
        return DataLoader(Spool(self.held_out_rows(), samples.items, samples), **self._options())
