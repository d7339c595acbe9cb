"""Feed packed documents to a model of transformers', and find out whether that model keeps them apart."""

from typing import Any

import torch
from torch import Tensor

from ddpx.errors import DDPXError

# The trial's tokens times the model's parameters. A small model is tried at the whole length.
_WORK, _FEWEST_TOKENS = 2**32, 24
# Of the largest logit. Rounding stays ten times below it.
_TOLERANCE = 1e-4
_LEAST_LEAK = 1e-6
# The settings from which transformers builds masks that a trial may be too short to show.
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size")


def inputs_of(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if (positions := batch.get("position_ids")) is None:
        return inputs | {"attention_mask": batch["attention_mask"]}
    documents = (positions == 0).cumsum(1)
    mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    if model.config._attn_implementation != "sdpa":  # The others add their mask to the scores.
        mask = torch.where(mask, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
    return inputs | {"position_ids": positions, "attention_mask": mask}


def _differ(found: Tensor, expected: Tensor) -> bool:
    return not bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _random_tokens(model: Any, count: int) -> Tensor:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    size, generator = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2, (1, count), generator=generator).to(model.device)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits


def _require_causal(model: Any) -> None:
    """A mask of ours makes any model causal, but the exported model has only its own."""
    tokens = _random_tokens(model, 4)
    logits = _logits(model, torch.cat([tokens, torch.cat([tokens[:, :2], tokens[:, 2:] + 1], 1)]))
    if _differ(logits[0, :2], logits[1, :2]):
        raise DDPXError(
            f"{model.name_or_path} sees later tokens, so it cannot learn to predict them. "
            "An encoder needs is_decoder set in its config.json."
        )


def _leaks(model: Any) -> bool:
    """However little, since training may widen it. A change to a later document shows what rounding does."""
    tokens, positions = _random_tokens(model, 12), torch.arange(12, device=model.device)[None] % 4

    def middle_logits(changed: int | None) -> Tensor:
        given = tokens + (torch.arange(12, device=model.device) // 4 == changed if changed is not None else 0)
        return model(**inputs_of(model, {"input_ids": given, "position_ids": positions})).logits[:, 4:8]

    logits = middle_logits(None)
    leak, rounding = ((middle_logits(each) - logits).abs().max() for each in (0, 2))
    return bool(leak > 10 * rounding + _LEAST_LEAK * logits.abs().max())


def _try_packing(model: Any, length: int) -> str | None:
    size = sum(each.numel() for each in model.parameters())
    tokens = _random_tokens(model, min(length, max(_WORK // size, _FEWEST_TOKENS)))
    pair = tokens.tensor_split([max(tokens.numel() // 8, 1)], 1)
    alone = torch.cat([_logits(model, each) for each in pair], 1)
    positions = torch.cat([torch.arange(each.numel(), device=model.device) for each in pair])[None]
    try:
        packed = model(**inputs_of(model, {"input_ids": tokens, "position_ids": positions})).logits
    except Exception as error:  # Models raise what they like.
        return f"it fails on them with a {type(error).__name__}"
    return "it gives them other logits than on their own" if _differ(packed, alone) or _leaks(model) else None


def why_not_packed(model: Any, length: int) -> str | None:
    """None if a packed pair of documents gives each the logits that it has alone."""
    if model.device.type == "meta":  # A plan has no weights to try.
        return None
    windows = (getattr(model.config.get_text_config(), name, None) for name in _LOCAL_ATTENTION)
    window = min((each for each in windows if each and each < length), default=None)
    modes = {each: each.training for each in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            _require_causal(model.eval())
            return f"it attends to {window} tokens at most" if window else _try_packing(model, length)
    finally:
        for each, is_training in modes.items():
            each.training = is_training
