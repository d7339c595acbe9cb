"""A text file as sequences of one length. It is tokenized once, as a stream, into a file read by offset."""

import hashlib
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import Dataset

from ddpx.data.text_files import read_pieces
from ddpx.errors import DDPXError

from .causal_lm import load_pretrained
from .data import Draw, RecipeData, cache_folder, printable

log = logging.getLogger(__name__)

_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s\S)", re.DOTALL)


def _whole_words(path: Path | str) -> Iterator[str]:
    """The text in pieces that end where a word does, so that cutting changes no token."""
    rest = ""
    for piece in read_pieces(path):
        text = rest + piece
        words = _UP_TO_LAST_GAP.match(text)
        cut = words.end() if words else len(text)
        rest = text[cut:]
        yield text[:cut]
    yield rest


def token_file(path: Path | str, tokenizer: Any) -> Path:
    """The file's tokens as int32, cached by the text and by the tokenizer's whole definition."""
    digest = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode())
    blank = True
    for piece in read_pieces(path):
        digest.update(piece.encode())
        blank = blank and not piece.strip()
    if blank:
        raise DDPXError(f"{path} is empty.")
    cached = cache_folder("text") / f"{digest.hexdigest()[:32]}.int32"
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            log.info("Tokenizing %s into %s.", path, cached)
            pieces, unfinished = _whole_words(path), cached.with_suffix(".part")
            with open(unfinished, "wb") as file:
                while batch := list(itertools.islice(pieces, 8)):
                    for tokens in tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]:
                        file.write(np.array(tokens, np.int32).tobytes())
            unfinished.replace(cached)
    return cached


class _Sequences(Dataset):
    def __init__(self, tokens: Path, length: int, rows: range) -> None:
        self.tokens, self.length, self.rows = tokens, length, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Draw | int) -> Tensor:
        row = self.rows[key.row if isinstance(key, Draw) else key]
        tokens = np.fromfile(self.tokens, np.int32, count=self.length, offset=4 * row * self.length)
        return torch.from_numpy(tokens).long()


class PackedText(RecipeData):
    """The end of the text is held out, so that no validation sequence has its neighbours in training."""

    def __init__(
        self,
        *,
        root: str | None,
        tokenizer: str,
        sequence_length: int,
        val_fraction: float,
        batch_size: int,
        num_workers: int = 0,
        val: str | None = None,
    ) -> None:
        super().__init__(source=str(root), batch_size=batch_size, num_workers=num_workers)
        self.root, self.val, self.tokenizer = root, val, tokenizer
        self.processor: Any = None
        self.sequence_length, self.val_fraction = sequence_length, val_fraction

    @property
    def spec(self) -> int:
        """The number of positions that the model must have."""
        return self.sequence_length

    def example_batch(self) -> Tensor:
        return torch.zeros(self.batch_size, self.sequence_length, dtype=torch.int64)

    def describe(self, sample: Any) -> str:
        """Every token but the first is learned."""
        if self.processor is None:
            return super().describe(sample)
        return printable("{}[[{}]]".format(*map(self.processor.decode, (sample[:1], sample[1:]))))

    def _whole(self, file: str) -> Dataset:
        tokens = token_file(file, self.processor)
        if not (sequences := tokens.stat().st_size // 4 // self.sequence_length):
            raise DDPXError(f"{file} has fewer tokens than data.sequence_length={self.sequence_length}.")
        return _Sequences(tokens, self.sequence_length, range(sequences))

    def read(self) -> dict[str, Dataset]:
        if self.root is None:
            raise DDPXError("Set data.root to the text file to train on.")
        self.processor = load_pretrained("AutoTokenizer", self.tokenizer)
        if self.val is not None:
            files = {"train": self.root, "val": self.val} if self.will_train else {"val": self.val}
            return {split: self._whole(file) for split, file in files.items()}
        tokens = token_file(self.root, self.processor)
        count = tokens.stat().st_size // 4
        sequences, left_over = divmod(count, self.sequence_length)
        if sequences < 2:
            raise DDPXError(
                f"{self.root} has {count} tokens, too few to train on one sequence and validate on another "
                f"at data.sequence_length={self.sequence_length}."
            )
        cut = sequences - min(sequences - 1, max(1, round(sequences * self.val_fraction)))
        log.info(
            "%d tokens: %d sequences to train on, %d held out, %d tokens left over.",
            *(count, cut, sequences - cut, left_over),
        )
        return {
            "train": _Sequences(tokens, self.sequence_length, range(cut)),
            "val": _Sequences(tokens, self.sequence_length, range(cut, sequences)),
        }
