"""Ways to run a function that XLA tensors cannot follow."""

from typing import Any

import torch
from torch.autograd.grad_mode import inference_mode

from ddpx.host.imports import on_import
from ddpx.log import log
from ddpx.patches import Changes, Span, patch


@patch("`torch.inference_mode` is `no_grad`", Span.RUN, "A view of an XLA tensor raises in it")
def inference_as_no_grad(changes: Changes) -> None:
    def enter(region: Any) -> None:
        # torch's own `__exit__` ends whatever it finds here.
        region._inference_mode_context = torch.set_grad_enabled(not region.mode)

    changes.set(inference_mode, "__enter__", enter)


@patch("`torch.compile` runs the original", Span.RUN, "Its compilers know no XLA tensors")
def uncompiled(changes: Changes, should_notify: bool) -> None:
    def callback_for(callback: Any) -> None:
        nonlocal should_notify
        if callback and should_notify:
            should_notify = False
            log.info("Code under torch.compile runs as it was written, since XLA compiles the whole step.")

    def adapt(eval_frame: Any) -> None:
        changes.set(eval_frame, "_callback_from_stance", callback_for)

    changes.enter_context(on_import("torch._dynamo.eval_frame", adapt))
