"""Texts or pairs of texts, each with a label, from CSV, JSON or Parquet files. They are held in memory."""

import collections
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import ddpx
from ddpx.data.formats import NoRowError, class_names, kind_of
from ddpx.data.rows import Row, is_empty
from ddpx.data.sources import MOST_NAMED, DataFile, every_file_at, files_at
from ddpx.errors import DDPXError, listed

from . import labels
from .causal_lm import load_tokenizer
from .data import Indexed, RecipeData, printable
from .stream_data import without_held_out

log = logging.getLogger(__name__)
_SHORTEST_PADDED = 64
_TEXTS_AT_A_TIME = 1000
_PLACE = re.compile(r"(.*?)(?:, (line|row) (\d+))?(?:, (item|sample) (.+))?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class TextSpec:
    """What a model and a task need to know about a set of labelled texts."""

    classes: int
    length: int
    pad_token: int
    names: tuple[str, ...] = ()


class _Example(NamedTuple):
    where: str
    # The text, and the second of a pair.
    texts: tuple[str, ...]
    label: str


class _Padding(ddpx.PaddingCollate):
    """Pads as the tokenizer does, which for some models is on the left."""

    def __init__(self, tokenizer: Any, longest: int) -> None:
        doublings = (_SHORTEST_PADDED << each for each in range(longest.bit_length()))
        super().__init__([*(each for each in doublings if each < longest), longest])
        self._tokenizer = tokenizer

    def __call__(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        longest = max(len(sample["input_ids"]) for sample in samples)
        size = next(each for each in self.sizes if each >= longest)
        return dict(self._tokenizer.pad(samples, padding="max_length", max_length=size, return_tensors="pt"))


def _sample(tokens: list[dict[str, np.ndarray]], classes: list[int], row: int, seed: int | None) -> Any:
    return {name: each.tolist() for name, each in tokens[row].items()} | {"labels": classes[row]}


def _cell(row: Row, column: str) -> str:
    if is_empty(value := row.fields.get(column)):
        return ""
    if isinstance(value, list | dict | bytes):
        hint = '. In pandas, use to_json(orient="records")' if isinstance(value, dict) else ""
        raise row.fault(f"its {column} is a {type(value).__name__}, and not one text or number{hint}")
    # JSON can hold half of an emoji, which no tokenizer takes.
    return str(value).encode(errors="replace").decode().strip()


def _origin(where: str) -> dict[str, Any]:
    """The file, and the line or row in it, as columns."""
    file, unit, number, part, key = _PLACE.fullmatch(where).groups()  # type: ignore[union-attr]
    return {"file": file} | ({unit: int(number)} if unit else {}) | ({part: key} if part else {})


def _rows(source: DataFile, columns: Sequence[str]) -> Iterator[Row]:
    """In plain text, each line is a row."""
    for row in source.read(columns):
        if kind_of(source.name) != ".txt":
            yield row
            continue
        for number, line in enumerate(row.fields[columns[0]].split("\n"), _origin(row.where)["line"]):
            if number == 1 and "\t" in line and columns[0] in map(str.strip, line.lower().split("\t")):
                raise DDPXError(f"{source.name} is a table, with a header and tabs. End its name in .tsv.")
            yield Row(f"{source.name}, line {number}", {columns[0]: line})


def _held_out(examples: list[_Example], fraction: float) -> tuple[list[_Example], list[_Example]]:
    """Rows at even steps within each class. Its first row stays, so that each class is trained on."""
    seen, step = collections.Counter[str](), round(1 / fraction)
    train: list[_Example] = []
    val: list[_Example] = []
    for example in examples:
        (val if seen[example.label] % step == 1 else train).append(example)
        seen[example.label] += 1
    return train, val


class LabelledTexts(RecipeData):
    def __init__(
        self,
        *,
        root: str | None,
        tokenizer: str,
        sequence_length: int,
        batch_size: int,
        val: str | None = None,
        val_fraction: float = 0.1,
        text_column: str = "text",
        pair_column: str | None = None,
        label_column: str = "label",
        classes: list[str] | None = None,
        trained_classes: list[str] | None = None,
        num_workers: int = 0,
    ) -> None:
        """`trained_classes` are a checkpoint's, with which the training data need not be read."""
        super().__init__(source=str(root), batch_size=batch_size, num_workers=num_workers)
        self.root, self.val, self.val_fraction = root, val, val_fraction
        self.tokenizer, self.sequence_length, self._given_classes = tokenizer, sequence_length, classes
        self._trained_classes = trained_classes
        keys = {"text_column": text_column, "pair_column": pair_column, "label_column": label_column}
        # By column, the key that names it. The label's is last.
        self._columns = {name.strip().lower(): key for key, name in keys.items() if name}
        if len(self._columns) < 2 + bool(pair_column):
            raise DDPXError(
                "Two of data.text_column, data.pair_column and data.label_column name one column."
            )

    @cached_property
    def processor(self) -> Any:
        tokenizer = load_tokenizer(self.tokenizer)
        if tokenizer.pad_token is None:  # As with GPT-2. The mask hides whichever token pads.
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        least = tokenizer.num_special_tokens_to_add(pair=len(self._columns) > 2) + 2
        if not least <= self.sequence_length <= tokenizer.model_max_length:
            raise DDPXError(
                f"data.sequence_length={self.sequence_length} is outside the lengths that {self.tokenizer} "
                f"takes: from {least} to {tokenizer.model_max_length} tokens."
            )
        return tokenizer

    @cached_property
    def classes(self) -> list[str]:
        if self._given_classes:
            return list(map(labels.name_of, self._given_classes))
        if self._trained_classes:
            return self._trained_classes
        if self.root is None:  # A plan needs no data.
            return ["0", "1"]
        return labels.classes_among(((each.label, each.where) for each in self._files[0]), self.source)

    @cached_property
    def spec(self) -> TextSpec:
        pad_token = self.processor.pad_token_id
        names = tuple(self.classes)
        return TextSpec(classes=len(names), length=self.sequence_length, pad_token=pad_token, names=names)

    @cached_property
    def _files(self) -> tuple[list[_Example], list[_Example]]:
        """The examples in the files for training, and in those for validation."""
        if self.root is None:
            raise DDPXError("Set data.root to a file or folder of texts and their labels.")
        found, val = files_at(self.root, True, list(self._columns)), self._val_files()
        train = without_held_out(found["train"], val, self.source)
        return self._examples(train), self._examples(val or found["val"])

    def _val_files(self) -> list[DataFile]:
        return files_at(self.val, False, list(self._columns))["train"] if self.val else []

    def _examples(self, sources: list[DataFile], has_labels: bool = True) -> list[_Example]:
        *texts, label = self._columns
        wanted = [*texts, label] if has_labels else texts
        examples, skipped, unread = [], [], dict[str, None]()
        for source in sources:
            found: dict[str, Any] = {}
            names = class_names(source.name, label) if has_labels and not self._given_classes else {}
            try:
                for row in _rows(source, wanted):
                    found |= row.fields
                    name = labels.name_of(_cell(row, label)) if has_labels else ""
                    name = labels.name_of(names.get(name, name))
                    example = _Example(row.where, tuple(_cell(row, each) for each in texts), name)
                    if example.texts[0] and (name or not has_labels):
                        examples.append(example)
                    else:
                        skipped.append(row.where)
            except NoRowError as error:
                keys = " and ".join(f"data.{self._columns[each]}" for each in wanted)
                raise DDPXError(f"{error} {keys} can name other columns.") from error
            if found and (missing := [each for each in wanted if each not in found]):
                others = printable(listed(filter(None, found)))
                raise DDPXError(
                    f"{source.name} has no column {missing[0]}, but {others}. "
                    f"Name the right one with data.{self._columns[missing[0]]}."
                )
            unread |= dict.fromkeys(each for each in found if each and each not in wanted)
        lacking = "no text or no label" if has_labels else "no text"
        if sources and not examples:
            cause = f"only rows with {lacking}" if skipped else "no rows"
            raise DDPXError(f"{listed((each.name for each in sources), MOST_NAMED)} has {cause}.")
        if skipped:
            log.warning(f"Skipping rows with {lacking}: {len(skipped):,}, such as {skipped[0]}.")
        if unread:
            log.info(f"Columns that are not read: {printable(listed(unread, MOST_NAMED))}.")
        return examples

    def _classes_of(self, examples: list[_Example]) -> list[int]:
        numbers = labels.numbering(self.classes, may_be_numbers=bool(self._given_classes))
        if unknown := next((each for each in examples if each.label not in numbers), None):
            raise DDPXError(
                f"{unknown.where}: its label {unknown.label!r} is not among the classes that the model is "
                f"trained on: {listed(map(repr, self.classes))}."
            )
        return [numbers[each.label] for each in examples]

    def _tokenized(self, examples: list[_Example], classes: list[int]) -> Indexed:
        tokens: list[dict[str, np.ndarray]] = []
        for start in range(0, len(examples), _TEXTS_AT_A_TIME):
            texts = zip(*(each.texts for each in examples[start : start + _TEXTS_AT_A_TIME]), strict=True)
            block = self.processor(*map(list, texts), truncation=True, max_length=self.sequence_length)
            for values in zip(*block.values(), strict=True):
                arrays = (np.array(each, np.int32) for each in values)
                tokens.append(dict(zip(block, arrays, strict=True)))
        if full := sum(len(each["input_ids"]) == self.sequence_length for each in tokens):
            log.info(
                f"{full:,} of {len(tokens):,} rows fill data.sequence_length={self.sequence_length}, "
                "and lose any further tokens."
            )
        return Indexed(range(len(tokens)), partial(_sample, tokens, classes))

    def read(self) -> dict[str, Indexed]:
        train: list[_Example]
        if self.val and not self.will_train:  # The training files may be gone.
            train, val = [], self._examples(self._val_files())
        else:
            train, val = self._files
        if not val:
            train, val = _held_out(train, self.val_fraction)
            if not val:
                names = listed(map(repr, self.classes), 5)
                raise DDPXError(f"No label occurs twice in {self.source}: {names}. Check data.label_column.")
            log.info(f"There is no data.val, so {len(val):,} of the rows are held out for validation.")
        splits = {"train": train, "val": val} if self.will_train else {"val": val}
        classes = {name: self._classes_of(examples) for name, examples in splits.items()}
        if self.will_train:
            counts = collections.Counter(classes["train"])
            sizes = (f"{name} ({counts[number]:,})" for number, name in enumerate(self.classes))
            log.info(f"Classes, with their rows for training: {printable(listed(sizes))}.")
        return {name: self._tokenized(examples, classes[name]) for name, examples in splits.items()}

    def read_unlabelled(self, location: str) -> tuple[Indexed, list[dict[str, Any]]]:
        *columns, _ = self._columns
        examples = self._examples(every_file_at(location, columns), has_labels=False)
        origins = [
            _origin(each.where) | dict(zip(("text", "pair"), each.texts, strict=False)) for each in examples
        ]
        return self._tokenized(examples, [0] * len(examples)), origins

    def describe(self, sample: Any) -> str:
        text, name = self.processor.decode(sample["input_ids"]), self.classes[sample["labels"]]
        return printable(f"{name}: {text}")

    def example_batch(self) -> dict[str, Tensor]:
        ones = torch.ones(self.batch_size, self.sequence_length, dtype=torch.int64)
        tokens = {name: ones.clone() for name in self.processor("a")}
        return tokens | {"labels": torch.zeros(self.batch_size, dtype=torch.int64)}

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"collate_fn": _Padding(self.processor, self.sequence_length)}
