"""A text file as sequences of one length. It is tokenized once, as a stream, into a file read by offset."""

import hashlib
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import Dataset

from ddpx.data.text_files import read_pieces
from ddpx.data.tokens import CannotSplitError, windows
from ddpx.errors import DDPXError

from .causal_lm import load_tokenizer
from .data import Indexed, RecipeData, cache_folder, printable

log = logging.getLogger(__name__)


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
            try:
                with open(unfinished := cached.with_suffix(".part"), "wb") as file:
                    for tokens in windows(tokenizer, read_pieces(path), threads=8):
                        file.write(tokens[:, 0].astype(np.int32).tobytes())
            except CannotSplitError as error:
                raise DDPXError(f"{path} is too long to tokenize whole, and {error}.") from error
            unfinished.replace(cached)
    return cached


def _sequence(file: Path, length: int, row: int, seed: int | None) -> Tensor:
    return torch.from_numpy(np.fromfile(file, np.int32, count=length, offset=4 * row * length)).long()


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
        self.spec, self.val_fraction = sequence_length, val_fraction

    def example_batch(self) -> Tensor:
        return torch.zeros(self.batch_size, self.spec, dtype=torch.int64)

    def describe(self, sample: Any) -> str:
        """Every token but the first is learned."""
        if self.processor is None:
            return super().describe(sample)
        return printable("{}[[{}]]".format(*map(self.processor.decode, (sample[:1], sample[1:]))))

    def _sequences(self, file: str, fewest: int, need: str) -> Indexed:
        tokens = token_file(file, self.processor)
        if (count := tokens.stat().st_size // 4) < fewest * self.spec:
            raise DDPXError(f"{file} has {count} tokens, too few {need} at data.sequence_length={self.spec}.")
        log.info("%s has %d tokens: %d sequences, and %d left over.", file, count, *divmod(count, self.spec))
        return Indexed(range(count // self.spec), partial(_sequence, tokens, self.spec))

    def read(self) -> dict[str, Dataset]:
        if self.root is None:
            raise DDPXError("Set data.root to the text file to train on.")
        self.processor = load_tokenizer(self.tokenizer)
        if self.val is not None:
            files = {"train": self.root, "val": self.val} if self.will_train else {"val": self.val}
            return {split: self._sequences(file, 1, "for one sequence") for split, file in files.items()}
        whole = self._sequences(self.root, 2, "to train on one sequence and validate on another")
        held_out = min(len(whole) - 1, max(1, round(len(whole) * self.val_fraction)))
        log.info("The last %d are held out.", held_out)
        splits = {"train": whole.rows[:-held_out], "val": whole.rows[-held_out:]}
        return {split: Indexed(rows, whole.sample) for split, rows in splits.items()}
