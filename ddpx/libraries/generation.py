"""transformers' `generate`, which runs on the host.

On the device its cache grows and its loop reads at each token, so each token would be several compiles.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from ddpx.backend import Backend
from ddpx.host.imports import on_import
from ddpx.libraries.visiting import call_on_host
from ddpx.log import log
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.patches import Changes, Span, patch

_HOME = "transformers.generation.utils"


def _descendants(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _descendants(child)


@patch("transformers' `generate` runs on the host", Span.RUN, "Each token would compile several graphs")
def on_the_host(changes: Changes, backend: Backend) -> None:
    must_say = backend.kind != "cpu"

    def around(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal must_say
            if all(each.device.type != backend.device.type for each in model.parameters()):
                return stock(model, *args, **kwargs)
            if must_say:
                must_say = False
                log.info("generate runs on the host, on a copy of the weights, and so compiles nothing.")
            return call_on_host("generate", stock, (model, *args), kwargs, backend)

        return generate

    def adapt(module: ModuleType) -> None:
        # Whisper's and others' own do much besides calling the base's.
        for kind in set(_descendants(module.GenerationMixin)):
            if "generate" in vars(kind):
                changes.wrap(kind, "generate", around)

    changes.enter_context(on_import(_HOME, adapt))


@patch("`generate` keeps all ranks in step, under FSDP", Span.RUN, "Each token needs every rank's parts")
def in_step(changes: Changes) -> None:
    def around(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
            if any(isinstance(each, ShardedTensor) and each.spec.size > 1 for each in model.parameters()):
                kwargs["synced_gpus"] = True
            return stock(model, *args, **kwargs)

        return generate

    changes.enter_context(
        on_import(_HOME, lambda module: changes.wrap(module.GenerationMixin, "generate", around))
    )


def _around_padding(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = next((name for name in ("input_ids", "inputs") if kwargs.get(name) is not None), None)
        prompt = kwargs[name] if name else args[0] if args else None
        if prompt is None or prompt.dim() != 2 or model.config.is_encoder_decoder:
            return stock(model, *args, **kwargs)
        mask, pad = kwargs.get("attention_mask"), model.config.get_text_config().pad_token_id
        is_text = prompt.cpu() != pad if mask is None and pad is not None else mask
        length = prompt.shape[1] if is_text is None else 1 + int(is_text.cpu().any(0).nonzero().max())
        if length == prompt.shape[1]:
            return stock(model, *args, **kwargs)

        def cut(value: Any) -> Any:
            is_of_tokens = isinstance(value, torch.Tensor) and value.shape == prompt.shape
            return value.cpu()[:, :length].to(value.device) if is_of_tokens else value

        result = stock(model, *map(cut, args), **{key: cut(value) for key, value in kwargs.items()})
        tokens = (result if isinstance(result, torch.Tensor) else result.sequences).cpu()
        prompts = prompt.cpu().repeat_interleave(len(tokens) // len(prompt), 0)
        whole = torch.cat([prompts, tokens[:, length:]], 1).to(prompt.device)
        if isinstance(result, torch.Tensor):
            return whole
        result["sequences"] = whole
        return result

    return generate


@patch(
    "`generate` goes on from a prompt's last token, under `pad_to_buckets`",
    Span.RUN,
    "A decoder would go on from the padding",
)
def past_padding(changes: Changes) -> None:
    changes.enter_context(
        on_import(_HOME, lambda module: changes.wrap(module.GenerationMixin, "generate", _around_padding))
    )
