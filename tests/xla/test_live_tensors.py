"""The scan for live tensors, beside threads that free them."""

import gc
import sys
import weakref

import torch

from ddpx.backends.xla.runtime import live_tensors
from tests.harness import run_ranks


def _held_only_by_torch(device):
    """An owner, and a weak reference to a tensor that dies with its `grad`, as gloo's do with their work."""
    owner = torch.zeros(1).to(device)
    owner.grad = torch.ones(1).to(device)
    return owner, weakref.ref(owner.grad)


def _most_references(action, tensor):
    """The most references that `tensor` has between two of the scan's bytecodes, where the GIL can pass."""
    counts = []

    def count(frame, event, argument):
        frame.f_trace_opcodes = True
        counts.append(sys.getrefcount(tensor()))
        return count if frame.f_code.co_filename == live_tensors.__file__ else None

    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events otherwise.
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(None)
    assert len(counts) > 20
    return max(counts)


def _extra_references(rank):
    torch.zeros(1).to("xla")
    gc.disable()
    extra = {}
    for name, action, device in [
        ("first scan", live_tensors.live_tensors, "cpu"),
        ("listing", live_tensors.live_tensors, "cpu"),
        ("young collection", lambda: gc.collect(0), "cpu"),
        ("full collection", gc.collect, "xla"),
    ]:
        owner, tensor = _held_only_by_torch(device)
        extra[name] = _most_references(action, tensor) - sys.getrefcount(tensor())
        assert tensor() is owner.grad
    return extra


def test_a_scan_holds_no_tensor_that_another_thread_could_free():
    """torch would warn of a tensor freed with live references, and leave those dangling."""
    (extra,) = run_ranks(_extra_references, 1)
    assert extra == dict.fromkeys(extra, 0)
