"""`DistributedDataParallel` for XLA, with buckets that are planned once and never rebuilt."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddpx.collectives import backend
from ddpx.errors import DDPXError
from ddpx.parallel import batch_norm, replicas
from ddpx.parallel.reducer import Reducer
from ddpx.runtime import trace, xla


class _Progress:
    """Where the wrapper stands between calls. It has slots, so that replay does not watch it by itself."""

    __slots__ = ("buffers_may_differ", "has_new_gradients", "hooked", "is_queued", "must_reduce")

    def __init__(self) -> None:
        self.buffers_may_differ = True
        self.must_reduce = self.is_queued = self.has_new_gradients = False
        self.hooked: set[nn.Parameter] = set()


class DistributedDataParallel(nn.Module):
    """Averages gradients across ranks by the time `backward()` returns.

    The arguments mean what they do in `torch.nn.parallel.DistributedDataParallel`.
    `compression=torch.bfloat16` sends buckets in that dtype.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        bucket_cap_mb: float = 25,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
        compression: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        group = backend.group_of(process_group)
        if compression not in (None, torch.bfloat16):
            raise DDPXError(f"compression={compression!r} is neither None nor torch.bfloat16.")
        if elsewhere := [
            name for name, parameter in module.named_parameters() if not xla.on_device(parameter)
        ]:
            raise DDPXError(f"{elsewhere[0]} is not on the XLA device. Pass `model.to(ddpx.init())`.")
        settings = {
            "bucket_cap_mb": bucket_cap_mb,
            "broadcast_buffers": broadcast_buffers,
            "find_unused_parameters": find_unused_parameters,
            "compression": compression,
        }
        replicas.check_same_model(module, group, settings)
        replicas.copy_from_first_rank(module, group)
        batch_norm.synchronize(module, group, nn.SyncBatchNorm)
        self.module = module
        self.process_group = process_group or dist.group.WORLD
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._reducer = Reducer(module, group, bucket_cap_mb, find_unused_parameters, compression)
        self._progress = _Progress()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward pass outside this block averages them all."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trace.watch("model", self)
        progress = self._progress
        will_reduce = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.broadcast_buffers and (buffers := list(self.module.buffers())):
            self._share_buffers(buffers, will_reduce)
        output = self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            progress.must_reduce, progress.is_queued = will_reduce, False
            self._hook_backward(output)
        return output

    def _share_buffers(self, buffers: list[torch.Tensor], will_reduce: bool) -> None:
        """As in torch, only a forward pass that follows a synchronized one starts from rank 0's buffers."""
        progress = self._progress
        trace.guard("whether buffers need a broadcast", lambda: progress.buffers_may_differ)
        if progress.buffers_may_differ:
            replicas.broadcast(buffers, self._reducer.group)
        progress.buffers_may_differ = will_reduce
        trace.on_replay(lambda: setattr(progress, "buffers_may_differ", will_reduce))

    def _hook_backward(self, output: Any) -> None:
        progress, reference = self._progress, weakref.ref(self)

        def queue(_: torch.Tensor) -> None:
            if not progress.is_queued and (wrapper := reference()) is not None:
                progress.is_queued = True
                torch.autograd.Variable._execution_engine.queue_callback(wrapper._finish_backward)

        def note_gradient(parameter: torch.Tensor) -> None:
            progress.has_new_gradients = True
            queue(parameter)

        # Queue from the outputs where possible: a reentrant checkpoint's inner pass ends too early.
        for tensor in torch.utils._pytree.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(queue)
        for parameter in self._reducer.parameters.values():
            if parameter.requires_grad and parameter not in progress.hooked:
                progress.hooked.add(parameter)
                parameter.register_post_accumulate_grad_hook(note_gradient)

    def _finish_backward(self) -> None:
        progress = self._progress
        is_due = progress.has_new_gradients and progress.must_reduce
        progress.is_queued = progress.has_new_gradients = False
        if is_due:
            self._reducer.reduce()
            if not xla.in_compiled_step():
                xla.launch_pending()
