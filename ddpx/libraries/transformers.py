"""Hugging Face transformers."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ddpx import trace
from ddpx.host.imports import on_import
from ddpx.patches import Changes, Span, patch


@patch(
    "transformers is told of a capture",
    Span.STEP,
    "Its models would read each attention mask to choose a shortcut, which causes a graph break",
)
def capturing(changes: Changes) -> None:
    utilities = sys.modules.get("transformers.utils.import_utils")
    if utilities is not None and "is_cuda_stream_capturing" in vars(utilities):
        changes.set(utilities, "is_cuda_stream_capturing", lambda: True)


def _unobserved(stock: Callable[..., bool], *args: Any) -> bool:
    with trace.unobserved():
        return stock(*args)


@patch(
    "transformers' choice of a kernel for experts is not observed",
    Span.STEP,
    "It asks whether addresses are aligned. The kernel asks again in each replay, and raises if they are not",
)
def choosing_grouped_kernels(changes: Changes) -> None:
    experts = sys.modules.get("transformers.integrations.moe")
    if experts is not None and "_can_use_grouped_mm" in vars(experts):
        changes.wrap(experts, "_can_use_grouped_mm", lambda stock: partial(_unobserved, stock))


def _kernelize(stock: Callable[..., Any], model: Any, *, device: Any = None, **options: Any) -> Any:
    if getattr(device, "type", device) != "xla":
        return stock(model, device=device, **options)
    # With no kernel to choose from, each layer gets its own `forward` back, whatever it had on the host.
    with sys.modules["kernels"].use_kernel_mapping({}, inherit_mapping=False), Changes() as changes:
        logger = logging.getLogger("kernels")  # It would say so for each layer, at each switch.
        changes.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        return stock(model, device="cpu", **options)


@patch(
    "transformers takes no kernels from the hub for XLA",
    Span.RUN,
    "It looks for them at each `train()` and `eval()`, and raises for a device that has none",
)
def without_hub_kernels(changes: Changes) -> None:
    def adapt(module: ModuleType) -> None:
        if "_kernels_kernelize" in vars(module):
            changes.wrap(module, "_kernels_kernelize", lambda stock: partial(_kernelize, stock))

    changes.enter_context(on_import("transformers.integrations.hub_kernels", adapt))
