"""Pad samples of varying length to a few sizes, so that a few graphs serve every batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from ddpx.errors import DDPXError


class PaddingCollate:
    """A `collate_fn` that pads the first dimension of each sample's tensors up to the next of `sizes`.

    `padding` is the value to pad with, or one for each key or position of a sample. In that case, the
    fields that it does not name are not padded. Scalars and strings are collated as usual.
    """

    def __init__(self, sizes: Sequence[int], padding: float | Mapping[Any, float] = 0) -> None:
        if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise DDPXError(f"sizes={sizes!r} is not a list of positive whole numbers.")
        self.sizes, self.padding = sorted(sizes), padding

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            fields: Any = first.keys()
        elif isinstance(first, tuple | list) and not _is_numbers(first):
            fields = range(len(first))
        else:
            fields, samples = None, [(sample,) for sample in samples]
        if isinstance(self.padding, Mapping) and (unknown := self.padding.keys() - set(fields or [0])):
            raise DDPXError(f"padding names {sorted(unknown, key=str)}, which the samples do not have.")
        batch = {
            field: self._collate(field, [sample[field] for sample in samples]) for field in fields or [0]
        }
        if fields is None:
            return batch[0]
        return batch if isinstance(first, Mapping) else list(batch.values())

    def _collate(self, field: Any, values: list[Any]) -> Any:
        padding = self.padding.get(field) if isinstance(self.padding, Mapping) else self.padding
        if padding is None or not (getattr(values[0], "ndim", 0) or _is_numbers(values[0])):
            return default_collate(values)
        tensors = [torch.as_tensor(value) for value in values]
        longest = max(tensors, key=len)
        size = next((size for size in self.sizes if size >= len(longest)), None)
        if size is None:
            raise DDPXError(
                f"Field {field!r} has length {len(longest)}, above the largest size, {self.sizes[-1]}."
            )
        batch = longest.new_full((len(tensors), size, *longest.shape[1:]), padding)
        for row, tensor in zip(batch, tensors, strict=True):
            row[: len(tensor)] = tensor
        return batch


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)
