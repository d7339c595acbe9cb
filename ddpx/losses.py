"""A language model's loss, whose logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ddpx.collectives import job
from ddpx.errors import DDPXError

__replay_scope__ = "trusted"

# 256 MB in float32.
_LOGITS_AT_A_TIME = 2**26


class _SummedLoss(torch.autograd.Function):
    """The gradients are made with the loss, a chunk at a time, so that no logits are computed twice."""

    @staticmethod
    def forward(context: Any, options: dict[str, Any], target: Tensor, *inputs: Any) -> Tensor:
        (hidden, *head), joined = inputs, job.current_or_none()
        wanted = [options["with_gradients"] and each for each in context.needs_input_grad[2:]]
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        head = [None if each is None else each.detach().to(dtype or each.dtype) for each in head]
        wide = torch.promote_types(hidden.dtype, torch.float32)
        total, by_chunk, sums = hidden.new_zeros((), dtype=wide), [], {}  # type: ignore[var-annotated]
        for rows, labels in zip(
            *(each.split(options["rows"]) for each in (hidden.detach(), target)), strict=True
        ):
            if joined is not None:  # Or a compiler would compute the chunks side by side.
                (rows,) = joined.backend.after([total, *by_chunk[-1:], *sums.values()], [rows])
            with torch.enable_grad():
                given: list[Any] = [each if each is None else each.detach() for each in (rows, *head)]
                leaves = {i: each.requires_grad_() for i, each in enumerate(given) if wanted[i]}
                loss = functional.cross_entropy(
                    functional.linear(*given).to(wide), labels, reduction="sum", **options["loss"]
                )
            for i, gradient in zip(
                leaves, torch.autograd.grad(loss, [*leaves.values()]) if leaves else (), strict=True
            ):
                if i == 0:
                    by_chunk.append(gradient)
                else:
                    sums[i] = sums[i].add_(gradient) if i in sums else gradient.to(wide)
            total = total + loss.detach()
        context.save_for_backward(torch.cat(by_chunk) if by_chunk else None, sums.get(1), sums.get(2))
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, scale: Tensor) -> Any:
        return None, None, *(None if each is None else each * scale for each in context.saved_tensors)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias).float(), target)`, `chunk_size` positions at a time.

    `hidden` has the shape of `target`, and then a dimension of features. `reduction` is "mean" or "sum".
    """
    if reduction not in ("mean", "sum"):
        raise DDPXError(f'reduction={reduction!r} is neither "mean" nor "sum".')
    if hidden.shape[:-1] != target.shape or target.is_floating_point():
        raise DDPXError(
            f"hidden has shape {tuple(hidden.shape)}, so target must be class indexes of shape "
            f"{tuple(hidden.shape[:-1])}, not {target.dtype} of shape {tuple(target.shape)}."
        )
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise DDPXError(f"chunk_size={chunk_size!r} is not a positive whole number.")
    options = {
        "rows": chunk_size or 2 ** max((_LOGITS_AT_A_TIME // len(weight)).bit_length() - 1, 0),
        "with_gradients": torch.is_grad_enabled(),
        "loss": {"ignore_index": ignore_index, "label_smoothing": label_smoothing},
    }
    # A sharded weight is gathered here, once for all chunks.
    head = [None if each is None else torch.ops.aten.alias(each) for each in (weight, bias)]
    total = _SummedLoss.apply(options, target.reshape(-1), hidden.reshape(-1, hidden.shape[-1]), *head)
    return total / (target != ignore_index).sum() if reduction == "mean" else total
