"""Feed batches to a model of transformers' so that each document gets the logits that it has alone.

What that takes differs from model to model, and is found by trials on the model at hand.
"""

import bisect
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ddpx.errors import DDPXError

from . import varlen

Batch = dict[str, Any]
# The trial's tokens times the model's parameters. A small model is tried at the whole length.
_WORK, _FEWEST_TOKENS = 2**32, 24
# Of the largest logit. Rounding stays ten times below it. A GPU's products may have only TF32's precision.
_TOLERANCE, _KERNEL_TOLERANCE = 1e-4, 1e-2
_LEAST_LEAK = 1e-6
# The settings from which transformers builds masks that a trial may be too short to show.
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size")


def marked_for_kernel(model: Any, batch: Batch) -> Batch:
    """Count a batch's documents while it is on the host. One with too many for the kernel takes the mask."""
    kernel, positions = varlen.KERNELS.get(model.config._attn_implementation), batch.get("position_ids")
    if kernel is None or positions is None:
        return batch
    length = positions.shape[1]
    return batch | {"varlen": length} if _documents(positions).max() <= kernel.capacity(length) else batch


def _documents(positions: Tensor) -> Tensor:
    """The number of each token's document in its sequence, from 1."""
    return (positions == 0).cumsum(1) + (positions[:, :1] != 0)


def _inputs(model: Any, batch: Batch) -> Batch:
    inputs, attention = (
        {"input_ids": batch["input_ids"], "use_cache": False},
        model.config._attn_implementation,
    )
    if (positions := batch.get("position_ids")) is None:
        return inputs | {"attention_mask": batch["attention_mask"]}
    inputs["position_ids"], documents = positions, _documents(positions)
    if batch.get("varlen") == positions.shape[1]:  # Padding that was added since has not been counted.
        return inputs | varlen.inputs(documents, varlen.KERNELS[attention])
    mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    if attention != "sdpa" and attention not in varlen.KERNELS:  # The others add their mask to the scores.
        mask = torch.where(mask, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
    return inputs | {"attention_mask": mask}


@dataclass(frozen=True)
class Batching:
    why_not_packed: str | None = None
    takes_padding: bool = True
    # A position from here on changes the logits of all tokens in a call, as under LongRoPE.
    position_limit: int | None = None
    # Such a position changes later calls too, until a short one, as under dynamic RoPE scaling.
    keeps_scaling: bool = False

    def calls(self, model: Any, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        """The inputs and the labels of each call of the model. Make each call before asking for the next."""
        if self.why_not_packed and "position_ids" in batch:
            raise DDPXError(
                f"This model cannot take packed documents: {self.why_not_packed}. Give the Trainer the data "
                "module, or call its arrange(packs=False)."
            )
        if self.takes_padding and self.position_limit is None:
            yield _inputs(model, batch), batch["labels"]
            return
        names = [name for name in ("input_ids", "labels", "position_ids", "attention_mask") if name in batch]
        for index in range(len(batch["labels"])):
            length = None if self.takes_padding else int(batch["attention_mask"][index].sum())
            row = batch | {name: batch[name][index : index + 1, :length] for name in names}
            inputs = _inputs(model, row)
            if self.position_limit and "position_ids" not in row:  # Padding repeats the last position.
                inputs["position_ids"] = row["attention_mask"].cumsum(1) - 1
            if self.keeps_scaling:
                _logits(model, row["input_ids"][:, :1])
            yield inputs, row["labels"]


@contextlib.contextmanager
def _trial(model: Any) -> Iterator[None]:
    modes = {each: each.training for each in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _distance(found: Tensor, expected: Tensor) -> float:
    """As a share of the largest logit. It is infinite if either has a NaN."""
    return float(((found - expected).abs().max() / expected.abs().max().clamp(1e-30)).nan_to_num(torch.inf))


def _rounding(model: Any) -> float:
    return 8 * torch.finfo(varlen.compute_dtype(model.device, model.dtype)).eps


def _random_tokens(model: Any, length: int) -> Tensor:
    """As many as a trial can afford. Special tokens lie at the ends of the vocabulary, and are avoided."""
    count = min(length, max(_WORK // sum(each.numel() for each in model.parameters()), _FEWEST_TOKENS))
    size, generator = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2, (1, count), generator=generator).to(model.device)


def _logits(model: Any, tokens: Tensor, **inputs: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False, **inputs).logits


def _packed_logits(model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    batch = marked_for_kernel(model, {"input_ids": tokens, "position_ids": positions})
    return model(**_inputs(model, batch)).logits


def _require_causal(model: Any) -> None:
    """A mask of ours makes any model causal, but the exported model has only its own."""
    tokens = _random_tokens(model, 4)
    logits = _logits(model, torch.cat([tokens, torch.cat([tokens[:, :2], tokens[:, 2:] + 1], 1)]))
    if _distance(logits[0, :2], logits[1, :2]) > _TOLERANCE:
        raise DDPXError(
            f"{model.name_or_path} sees later tokens, so it cannot learn to predict them. "
            "An encoder needs is_decoder set in its config.json."
        )


def _try_positions(model: Any, length: int) -> Batching:
    """Move one short sequence towards the end, and see whether another in the same call notices."""
    tokens, positions = _random_tokens(model, 4), torch.arange(4, device=model.device)[None]

    def beside(end: int, shift: int = 0) -> Tensor:
        given = {"position_ids": torch.cat([positions, positions + end - 4])}
        return _logits(model, torch.cat([tokens, tokens + shift]), **given)[0]

    def afresh(end: int) -> Tensor:
        beside(4)
        return beside(end)

    try:
        logits = beside(4)
        rounding = 10 * _distance(beside(4, shift=1), logits)
        if length <= 4 or _distance(beside(length), logits) <= rounding:
            return Batching()
    except Exception:  # It takes no positions, and raises what it likes.
        return Batching()
    limit = (
        bisect.bisect(range(length), False, lo=5, key=lambda n: _distance(afresh(n), logits) > rounding) - 1
    )
    at_limit, just_above = afresh(limit), afresh(limit + 1)
    beside(length)
    kept = max(_distance(beside(limit + 1), just_above), _distance(beside(limit), at_limit))
    beside(4)
    return Batching(position_limit=limit, keeps_scaling=kept > rounding)


def _leaks(model: Any) -> bool:
    """However little, since training may widen it. A change to a later document shows what rounding does."""
    tokens, index = _random_tokens(model, 12), torch.arange(12, device=model.device)[None]
    same, earlier, later = (
        _packed_logits(model, tokens + (index // 4 == changed), index % 4)[:, 4:8] for changed in (-1, 0, 2)
    )
    return _distance(earlier, same) > 10 * _distance(later, same) + _LEAST_LEAK


def _why_not_packed(model: Any, length: int, tolerance: float) -> str | None:
    tokens = _random_tokens(model, length)
    pair = tokens.tensor_split([max(tokens.numel() // 8, 1)], 1)
    alone = torch.cat([_logits(model, each) for each in pair], 1)
    positions = torch.cat([torch.arange(each.numel(), device=model.device) for each in pair])[None]
    try:
        packed = _packed_logits(model, tokens, positions)
    except Exception as error:  # Models raise what they like.
        return f"it fails on them with a {type(error).__name__}"
    if _distance(packed, alone) > tolerance or _leaks(model):
        return "it gives them other logits than on their own"
    return None


def _takes_padding(model: Any, length: int, batching: Batching) -> bool:
    tokens = _random_tokens(model, length)
    count = max(tokens.numel() // 8, 1)
    mask = (torch.arange(tokens.numel(), device=model.device) < count).long()[None]
    inputs, _ = next(batching.calls(model, {"input_ids": tokens, "labels": tokens, "attention_mask": mask}))
    padded, alone = model(**inputs).logits[:, :count], _logits(model, tokens[:, :count])
    return _distance(padded, alone) <= max(_TOLERANCE, _rounding(model))


def try_batching(model: Any, length: int) -> Batching:
    """The cheapest that is right for this model, in sequences of this length."""
    if model.device.type == "meta":  # A plan has no weights to try.
        return Batching()
    windows = (getattr(model.config.get_text_config(), name, None) for name in _LOCAL_ATTENTION)
    window = min((each for each in windows if each and each < length), default=None)
    with _trial(model):
        _require_causal(model)
        batching = _try_positions(model, length)
        if window:
            reason: str | None = f"it attends to {window} tokens at most"
        else:
            reason = _why_not_packed(model, batching.position_limit or length, _TOLERANCE)
        if reason is None:
            return batching
        return replace(batching, why_not_packed=reason, takes_padding=_takes_padding(model, length, batching))


def try_kernels(model: Any, length: int) -> str | None:
    """Give the model the first kernel that passes the trial, on its device and in the present autocast."""
    if model.config._attn_implementation in varlen.KERNELS:
        model.set_attn_implementation("sdpa")
    if model.config._attn_implementation != "sdpa" or model.device.type not in varlen.DEVICES:
        return None
    dtype, tolerance = (
        varlen.compute_dtype(model.device, model.dtype),
        max(_KERNEL_TOLERANCE, _rounding(model)),
    )
    for name, kernel in varlen.KERNELS.items():
        # torch refuses a card or a dtype that a kernel is not built for.
        with _trial(model), contextlib.suppress(RuntimeError, ValueError):
            if varlen.has_right_gradients(kernel, model.device, dtype):
                varlen.use(model, name)
                if model.config._attn_implementation == name and not _why_not_packed(
                    model, length, tolerance
                ):
                    return name
        model.set_attn_implementation("sdpa")
    return None
