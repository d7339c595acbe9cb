"""Compile a traced graph without running it, and launch it again with no trace.

A replay's host time is spent here, mostly once for each tensor, so the loops over tensors run in C.
"""

import collections
import functools
from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.reads import DeviceAccess

_xla = torch_xla._XLAC
_donated: list[torch.Tensor] = []
_traced_at_last_sync: int | None = None


@functools.cache
def _idle() -> torch.Tensor:
    return lazy.value_of(lazy.upload([torch.zeros((), device="cpu")])[0])


def compile(outputs: list[torch.Tensor], donated: Sequence[torch.Tensor]) -> bytes:
    """Compile the graph of `outputs` unless it is cached, without running it, and return its hash."""
    _xla._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in donated:
        _xla._set_buffer_donation(tensor, True)
    try:
        graph = lazy.graph_hash(outputs)
        _xla._xla_warm_up_cache(outputs, [])
    finally:
        # A buffer left marked would be donated to the next graph that reads it.
        for tensor in donated:
            _xla._set_buffer_donation(tensor, False)
        _xla._xla_set_enable_alias_with_buffer_donor_config(False)
    return graph


def sync(access: DeviceAccess) -> None:
    """`torch_xla.sync`, less its walk over every live tensor if nothing was traced since the last one."""
    global _traced_at_last_sync
    if lazy.traced_tensors() == _traced_at_last_sync:
        access.wait_for_last_launch(_idle())
        xm._run_step_closures()
    else:
        _traced_at_last_sync = lazy.traced_tensors()
        torch_xla.sync()


def run(
    graph: bytes,
    inputs: list[torch.Tensor],
    targets: Sequence[torch.Tensor],
    donated: Sequence[torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """Launch a compiled graph, assign its first outputs to `targets`, and return the others.

    `donated` are the buffers that it takes, if `targets` no longer hold them.
    """
    with lazy.bare_results():  # Most outputs need no tensor around them.
        values = _xla._run_cached_graph(graph, inputs)
    lazy.count_as_untraced(values)
    # Freeing a donated buffer waits for the graph that took it, so keep them until the next launch.
    _donated[:] = map(torch._from_functional_tensor, targets) if donated is None else donated
    collections.deque(map(torch._functionalize_replace, targets, values), maxlen=0)
    collections.deque(map(torch._functionalize_commit_update, targets), maxlen=0)
    collections.deque(map(torch._functionalize_sync, targets), maxlen=0)  # type: ignore[attr-defined]
    return list(map(torch._to_functional_tensor, values[len(targets) :]))
