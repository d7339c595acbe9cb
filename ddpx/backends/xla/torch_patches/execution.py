"""Ways to run a function that XLA tensors cannot follow."""

from typing import Any

import torch
from torch.autograd.grad_mode import inference_mode

from ddpx.libraries import torch_compile
from ddpx.log import log
from ddpx.patches import Changes, Span, patch


@patch("`torch.inference_mode` is `no_grad`", Span.RUN, "A view of an XLA tensor raises in it")
def inference_as_no_grad(changes: Changes) -> None:
    def enter(region: Any) -> None:
        # torch's own `__exit__` ends whatever it finds here.
        region._inference_mode_context = torch.set_grad_enabled(not region.mode)

    changes.set(inference_mode, "__enter__", enter)


def uncompiled(run: Changes, should_notify: bool) -> None:
    """torch's compilers know no XLA tensors."""

    def always() -> bool:
        nonlocal should_notify
        if should_notify:
            should_notify = False
            log.info("Code under torch.compile runs as it was written, since XLA compiles the whole step.")
        return True

    torch_compile.run_as_written(run, always)
