"""Records a block's torch calls on a tape, and has autograd save places on the tape instead of tensors.

The tape owns the storage of each new tensor that a recorded call returns. Every other tensor is an input,
of which it keeps a snapshot. Once owned storage is used in a way that the tape cannot repeat, it is an input
too. So what the recorder does not understand costs memory, and never changes a value.
"""

import contextlib
import enum
import functools
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from ddpx import trace
from ddpx.backend import Backend
from ddpx.dispatch_modes import run_operator
from ddpx.parallel.activation_checkpointing.snapshot import Snapshot
from ddpx.parallel.activation_checkpointing.tape import Call, RandomState, Saved, Slot, Tape, save, unchanged
from ddpx.parallel.fsdp import writes
from ddpx.parallel.fsdp.probe import written_by
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.wrapper_tensor import WrapperTensor, needs_no_values, storage_of, version_of

_CONSTANTS = (
    *(numbers.Number, str, range, enum.Enum, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
# The first three add to gradients. A kernel outside torch may be about to fill what the others return.
_NEVER_REPEATED = {
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    *(torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided),
}


class _WeakTable:
    """A weak dictionary by identity. torch's runs callbacks in the user's frames, which prevents replay."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def __getitem__(self, key: Any) -> Any:
        reference, value = self._entries.get(id(key), (None, None))
        return value if reference is not None and reference() is key else None

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[id(key)] = weakref.ref(key), value

    def clear(self) -> None:
        self._entries.clear()


class _Operators(TorchDispatchMode):
    """Announces each write before it happens, and calls `before_draw` before each random operator."""

    supports_higher_order_operators = True

    def __init__(self, before_draw: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_draw = before_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload):
            for tensor in written_by(func, args, kwargs):
                writes.announce(tensor)
            if torch.Tag.nondeterministic_seeded in func.tags:
                self._before_draw()
        return run_operator(func, args, kwargs)


class _Recorder(TorchFunctionMode):
    def __init__(self, backend: Backend) -> None:
        # Where a compiler plans the memory, a copy is free, and a dispatch mode would hide ddpx's kernels.
        self._copies_all = backend.plans_memory
        self._tape = Tape(backend, contextlib.nullcontext if self._copies_all else _Operators)
        # For a tensor that a call returned: its slot, and its `_fingerprint` as the tape last left it.
        self._slots = _WeakTable()
        self._owned = _WeakTable()
        self._latest_snapshot = _WeakTable()
        self._running: Call | None = None
        self._after_last_draw: RandomState | None = None

    def run(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with (
            torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()),
            contextlib.nullcontext() if self._copies_all else _Operators(self._before_draw),
            self,
        ):
            result = trace.call(forward, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            with trace.unobserved():
                buffers = [] if self._copies_all else list(map(storage_of, block.buffers()))
            for snapshot in (each for call in self._tape.calls for each in call.snapshots()):
                snapshot.copy_if(any(snapshot.storage() is each for each in buffers))
        # Autograd keeps the hooks, and so this object, until the backward pass.
        for table in (self._slots, self._owned, self._latest_snapshot):
            table.clear()
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            needs_no_values(func) and func is not Tensor.requires_grad_
        ) or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        with torch._C.DisableTorchFunction():
            slots = {id(each): self._slot_of(each) for each in tensors}
            if _can_repeat(func, leaves):
                inputs = {id(each): slots[id(each)] or self._snapshot(each) for each in tensors}
                leaves = [inputs[id(each)] if isinstance(each, Tensor) else each for each in leaves]
                self._running = Call(func, leaves, structure, self._tape.settings())
            call = self._running
            if call is not None and self._copies_all:
                call.random_state = self._tape.random_state()
        try:
            result = func(*args, **kwargs)
        finally:
            self._running = None
        with torch._C.DisableTorchFunction():
            if call is not None:
                self._record(call, tensors, slots, result)
            if _may_escape(func, result):
                for each in tensors:
                    self._owned[storage_of(each)] = False
        return result

    def _slot_of(self, tensor: Tensor) -> Slot | None:
        """Returns None for an input. An unknown view of owned storage, or an unseen write, makes it one."""
        slot, fingerprint = self._slots[tensor] or (None, None)
        if fingerprint != _fingerprint(tensor):
            self._owned[storage_of(tensor)] = False
        return slot if self._owned[storage_of(tensor)] else None

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        if (snapshot := self._latest_snapshot[tensor]) is None or not snapshot.is_current(tensor):
            snapshot = Snapshot(tensor)
            if self._copies_all:
                snapshot.copy_if(True)
            else:
                self._latest_snapshot[tensor] = snapshot
        return snapshot

    def _before_draw(self) -> None:
        if self._running is not None and self._running.random_state is None:
            self._running.random_state = self._tape.random_state()

    def _record(self, call: Call, tensors: list[Tensor], slots: dict[int, Slot | None], result: Any) -> None:
        inputs = [storage_of(each) for each in tensors if slots[id(each)] is None]
        for each in tensors:
            if (slot := slots[id(each)]) and self._slots[each][1] != _fingerprint(each):
                self._slots[each], call.writes_a_slot = (slot, _fingerprint(each)), True
        for each in tree_leaves(result):
            is_new = _is_plain(each) and not any(storage_of(each) is storage for storage in inputs)
            call.results.append(Slot() if is_new else None)
            if is_new:
                self._slots[each] = call.results[-1], _fingerprint(each)
                self._owned[storage_of(each)] = True
        if not (call.writes_a_slot or any(call.results) or any(call.saved)):
            return
        self._tape.calls.append(call)
        if self._copies_all and (before := call.random_state):
            # Each state that is restored is one more input of the graph.
            after = self._tape.random_state()
            if _are_equal(before, after) or _are_equal(before, self._after_last_draw):
                call.random_state = None
            if not _are_equal(before, after):
                self._after_last_draw = after

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        call = self._running
        with torch._C.DisableTorchFunction():
            kept = self._kept(tensor, call)
            if call is None and kept is None:
                leaves, structure = tree_flatten(((self._slot_of(tensor),), {}))
                self._tape.calls.append(
                    call := Call(save, leaves, structure, self._tape.settings(), results=[None])
                )
            saved = Saved(self._tape, tensor.shape, tensor.dtype)
        if call is not None:
            call.saved.append(None if kept else weakref.ref(saved))
        return kept or saved.take

    def _kept(self, tensor: Tensor, call: Call | None) -> Callable[[], Tensor] | None:
        """How to get back a saved tensor that is not recomputed, just as without checkpointing."""
        base = tensor if tensor._base is None else tensor._base
        if origin := vars(base).get("gathered_from"):
            return origin[0].unsharder.pack(tensor)
        if call is None:
            is_recomputed = self._slot_of(tensor) is not None
        elif self._copies_all and base.grad_fn is not None:
            is_recomputed = True  # Or a compiler fuses its use with its making, and keeps those operands too.
        else:
            is_recomputed = not any(storage_of(tensor) is each.storage() for each in call.snapshots())
        if is_recomputed:
            return None
        kept = tensor if isinstance(tensor, WrapperTensor) else tensor.detach()
        return functools.partial(unchanged, kept, version_of(kept))


def _is_plain(value: Any) -> bool:
    """A subclass or a sparse tensor may keep its values where the recorder cannot follow them."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _fingerprint(tensor: Tensor) -> Any:
    return id(storage_of(tensor)), version_of(tensor), tensor.requires_grad


def _can_repeat(func: Any, leaves: list[Any]) -> bool:
    def is_known(leaf: Any) -> bool:
        if isinstance(leaf, slice):
            return all(isinstance(each, _CONSTANTS) for each in (leaf.start, leaf.stop, leaf.step))
        if isinstance(leaf, Tensor):
            return _is_plain(leaf) or type(leaf) in (nn.Parameter, ShardedTensor)
        return isinstance(leaf, _CONSTANTS)

    # It is off in inference mode, and in an autograd function's forward, where kernels outside torch run.
    is_ordinary = torch._C._is_fwd_grad_enabled()
    return is_ordinary and func not in _NEVER_REPEATED and all(map(is_known, leaves))


def _may_escape(func: Any, result: Any) -> bool:
    """Whether the call hands out its tensors' memory, or returns nothing and so must have another effect."""
    if result is None:
        return func is not Tensor.__setitem__
    if func is Tensor.tolist:
        return False
    return func is Tensor.data_ptr or not all(
        isinstance(each, (Tensor, *_CONSTANTS)) for each in tree_leaves(result)
    )


def _are_equal(one: RandomState, other: RandomState | None) -> bool:
    return other is not None and one[1] == other[1] and torch.equal(one[0], other[0])


@torch._disable_dynamo
def checkpointed(
    backend: Backend, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    is_nested = any(isinstance(mode, _Recorder) for mode in _get_current_function_mode_stack())
    if is_nested or not torch.is_grad_enabled():
        return trace.call(forward, *args, **kwargs)
    return _Recorder(backend).run(block, forward, args, kwargs)
