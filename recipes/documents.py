"""Texts and conversations from a stream, packed into sequences of one length."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ddpx.data.conversations import Names
from ddpx.data.documents import IGNORED, Document, DocumentReader
from ddpx.data.packing import Sequences
from ddpx.data.rows import Row
from ddpx.data.spool import Spool
from ddpx.data.text_files import read_pieces
from ddpx.errors import DDPXError

from .causal_lm import load_tokenizer
from .data import printable
from .stream_data import StreamData

# In each file, for a column that `data.columns` names.
_MOST_ROWS_SEARCHED = 10_000


class _Located(Sequences):
    """One piece to a sequence, with where it came from."""

    def items(self, rows: list[Row]) -> list[list[Document]]:
        return [[piece] for piece in self.pieces(rows)]

    def sample(self, item: list[Document], seed: int | None) -> dict[str, Any]:
        return super().sample(item, seed) | {"source": item[0].where}


def _tokens_to_learn(sample: dict[str, Tensor]) -> int:
    return int((sample["labels"] != IGNORED).sum())


class Documents(StreamData):
    count_terms = staticmethod(_tokens_to_learn)

    def __init__(
        self,
        *,
        tokenizer: str,
        sequence_length: int,
        chat_template: str | None = None,
        text_column: str = "text",
        columns: dict[str, str | None] | None = None,
        **stream: Any,
    ) -> None:
        super().__init__(**stream)
        self.tokenizer, self.chat_template = tokenizer, chat_template
        # The number of positions that the model must have.
        self.spec = sequence_length
        columns = dict(columns or {})
        if text_column.strip().lower() != "text" and columns.setdefault("text", text_column) != text_column:
            raise DDPXError("data.text_column and data.columns name two columns for the text. Choose one.")
        self._names = Names(columns)

    @cached_property
    def processor(self) -> Any:
        tokenizer = load_tokenizer(self.tokenizer)
        if self.chat_template:
            tokenizer.chat_template = "".join(read_pieces(self.chat_template))
        return tokenizer

    @cached_property
    def samples(self) -> Sequences:  # type: ignore[override]
        return Sequences(DocumentReader(self.processor, self._names), self.spec)

    @property
    def stop_tokens(self) -> list[int]:
        """An export's `generate` stops at each."""
        return self.samples.reader.stop_tokens

    def read(self) -> dict[str, Any]:
        splits, missing = super().read(), set(self._names.columns if self.will_train else ())
        for source in self._stream.sources if missing else ():
            for row in itertools.islice(source.read(self.samples.columns), _MOST_ROWS_SEARCHED):
                if not (missing := missing - row.fields.keys()):
                    return splits
        if missing:
            raise DDPXError(f"data.columns names {min(missing)}, and {self.source} has no such column.")
        return splits

    def arrange(self, packs: bool, position_limit: int | None = None) -> None:
        """Lay the documents out as the model needs them. `Sequences` describes the arguments."""
        if (packs, position_limit) != (self.samples.packs, self.samples.position_limit):
            self.samples.packs, self.samples.position_limit = packs, position_limit
            if self._splits:
                self._splits["val"] = Spool(self.held_out_rows(), self.samples)

    def previews(self) -> Iterator[str]:
        """What the model sees of each row. What it learns to write is in double brackets."""
        for piece in (each for row in self.first_rows() for each in self.samples.pieces([row])):
            shown = [(int(piece.tokens[0]), False)]
            for label, following in itertools.zip_longest(piece.labels.tolist(), piece.tokens[1:].tolist()):
                if label != IGNORED:
                    shown.append((label, True))
                if following not in (None, label):
                    shown.append((following, False))
            text = ""
            for is_learned, run in itertools.groupby(shown, lambda each: each[1]):
                part = self.processor.decode([token for token, _ in run])
                text += f"[[{part}]]" if is_learned else part
            counts = f"{len(piece.tokens)} tokens, {(piece.labels != IGNORED).sum()} learned"
            yield printable(f"{piece.where}: {counts}\n{text}")

    def example_batch(self) -> dict[str, Tensor]:
        zeros = torch.zeros(self.batch_size, self.spec, dtype=torch.int64)
        positions, factor = zeros + torch.arange(self.spec), torch.tensor(1 / zeros.numel())
        tokens = {"input_ids": zeros, "labels": zeros.clone(), "position_ids": positions}
        return tokens | {"batch_factor": factor, "update_factor": factor.clone()}

    def predict_dataloader(self) -> DataLoader:
        samples = _Located(**vars(self.samples))
        samples.has_warned = True
        return DataLoader(Spool(self.held_out_rows(), samples), **self._options())
