"""Let an all-gather succeed after an evaluation in which the ranks had unequal numbers of samples.

DDP's sampler gives all ranks as many samples by repeating the first ones. ddpx evaluates nothing twice, and
repeats the same entries in the gathered tensor instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddpx.padding import pad

# How many samples, or batches, of one loader each rank had.
Counts = tuple[int, ...]


@dataclass
class UnevenCounts:
    ranks: tuple[int, ...]
    # What a tensor may hold entries for. Each possibility lists loaders in the order of their entries.
    possibilities: list[list[Counts]]
    on_repeat: Callable[[], None]

    def explain(self, lengths: list[int]) -> list[Counts] | None:
        """For each loader, the entries that each rank has, if such `lengths` follow from the counts."""
        for loaders in self.possibilities:
            totals = list(map(sum, zip(*loaders, strict=True)))
            width = lengths[0] // max(totals[0], 1)
            if lengths == [width * total for total in totals]:
                return [tuple(width * count for count in counts) for counts in loaders]
        return None


# The counts of the latest evaluation, while no batch is running.
current: UnevenCounts | None = None


def all_gather(group: Any, tensor: Tensor) -> Tensor | None:
    """Returns None unless the lengths of the ranks' tensors follow from their numbers of samples."""
    if current is None or group.ranks != current.ranks:
        return None
    shapes = group.gather_objects(tuple(tensor.shape), "comparing the shapes for an all_gather")
    dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    if len(dims) != 1 or len(set(map(len, shapes))) > 1:
        return None
    lengths = [shape[dims[0]] for shape in shapes]
    if (loaders := current.explain(lengths)) is None:
        return None
    own = group.backend.read([tensor])[0].movedim(dims[0], 0)
    rows = group.all_gather(pad(own, 0, max(lengths)), f"all_gather of {tensor.dtype} in the shapes {shapes}")
    by_rank = [
        row[:length].split([counts[rank] for counts in loaders])
        for rank, (row, length) in enumerate(zip(rows, lengths, strict=True))
    ]
    whole = torch.cat([_evened(parts) for parts in zip(*by_rank, strict=True)], 1)
    whole = whole.movedim(1, dims[0] + 1).contiguous()
    current.on_repeat()
    return whole if tensor.is_cpu else group.backend.upload([whole])[0]


def _evened(parts: Sequence[Tensor]) -> Tensor:
    """Stack the parts. As in `DistributedSampler`, the nth short one repeats the start of the nth part."""
    longest, donors = max(map(len, parts)), iter(parts)
    return torch.stack(
        [
            torch.cat([part, next(donors)[: longest - len(part)]]) if len(part) < longest else part
            for part in parts
        ]
    )


def resize_outputs(outputs: list[Tensor], given: Tensor, gathered: Tensor) -> None:
    """Enlarge the outputs of a gather, which a rank with fewer samples has sized by its own tensor."""
    if gathered.shape[1:] == given.shape:
        return
    for output in outputs:
        shape: Any = gathered.shape[1:] if len(outputs) > 1 else gathered.shape
        if output.dim() < len(shape):
            shape = (shape[0] * shape[1], *shape[2:]) if output.dim() > 1 else (gathered.numel(),)
        if output._base is None:  # A view's base would not get the result, so that stays an error.
            output.data = output.new_empty(shape)
