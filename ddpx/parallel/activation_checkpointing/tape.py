"""A block's torch calls, and running them again to refill the tensors that autograd saved."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

from ddpx.backend import Backend
from ddpx.errors import DDPXError
from ddpx.parallel.activation_checkpointing.snapshot import Snapshot, copy_of
from ddpx.parallel.fsdp.tensor import ShardedTensor

RandomState = tuple[Tensor, dict[str, Any]]
_KERNEL_SWITCHES = ("cudnn_enabled", "mkldnn_enabled")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


class Slot:
    """Stands for a tensor that a recorded call returned."""


@dataclass(eq=False)
class Saved:
    """Autograd holds this in the place of a tensor."""

    tape: "Tape"
    shape: torch.Size
    dtype: torch.dtype
    # With its version, from the recomputation until the backward pass takes it.
    recomputed: tuple[Tensor, int] | None = None

    def take(self) -> Tensor:
        if self.recomputed is None:
            self.tape.recompute()
        assert self.recomputed is not None
        (tensor, version), self.recomputed = self.recomputed, None
        return unchanged(tensor, version)


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    # The leaves of `(args, kwargs)`, with a `Slot` or a `Snapshot` for each tensor.
    leaves: list[Any]
    structure: TreeSpec
    settings: tuple[Any, ...]
    # Where its random numbers start, unless that is where those of the call before it ended.
    random_state: RandomState | None = None
    # For each tensor that it saved, in order. None for one that autograd holds itself.
    saved: list[weakref.ref[Saved] | None] = field(default_factory=list)
    results: list[Slot | None] = field(default_factory=list)
    writes_a_slot: bool = False

    def snapshots(self) -> list[Snapshot]:
        return [each for each in self.leaves if isinstance(each, Snapshot)]

    def is_needed(self) -> bool:
        return self.writes_a_slot or any(each and each() for each in self.saved)


class _AllRefilled(Exception):
    """Spares the work that follows the last saved tensor, often the block's last matrix product."""


class Tape:
    def __init__(self, backend: Backend, watching_operators: Callable[[], Any]) -> None:
        self.calls: list[Call] = []
        self._backend, self._modes = backend, _get_current_function_mode_stack()
        # Some of torch's functions take another route under a dispatch mode, so both runs have the same one.
        self._watching_operators = watching_operators
        self._switches = _switches(backend.device.type)

    def settings(self) -> tuple[Any, ...]:
        return tuple(get() for get, _ in self._switches)

    def random_state(self) -> RandomState:
        return torch.get_rng_state(), self._backend.random_state()

    def _set_random_state(self, state: RandomState) -> None:
        torch.set_rng_state(state[0])
        self._backend.set_random_state(state[1])

    def _apply(self, settings: tuple[Any, ...]) -> None:
        for (get, put), value in zip(self._switches, settings, strict=True):
            if get() != value:
                put(value)

    def recompute(self) -> None:
        end = max(index for index, call in enumerate(self.calls) if call.is_needed())
        calls = self.calls[: end + 1]
        last_use = {each: call for call in calls for each in call.leaves if isinstance(each, Slot | Snapshot)}
        with contextlib.ExitStack() as stack:
            stack.callback(self._apply, self.settings())
            # It would keep the casts of this run's weights.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if any(call.random_state for call in calls):
                stack.callback(self._set_random_state, self.random_state())
            values = _inputs([each for each in last_use if isinstance(each, Snapshot)])
            for context in (_function_modes(self._modes), self._watching_operators()):
                stack.enter_context(context)
            with contextlib.suppress(_AllRefilled):
                for call in calls:
                    results = self._run(call, values, may_stop=call is calls[-1] and not call.writes_a_slot)
                    pairs = zip(call.results, tree_leaves(results), strict=True)
                    values.update((slot, value) for slot, value in pairs if slot in last_use)
                    for each in call.leaves:
                        if isinstance(each, Slot | Snapshot) and last_use[each] is call:
                            values.pop(each, None)

    def _run(self, call: Call, values: dict[Any, Tensor], may_stop: bool) -> Any:
        def refill(tensor: Tensor) -> Any:
            if call.saved and not waiting:
                raise _different(call)
            if waiting and (reference := waiting.pop(0)) and (saved := reference()):
                if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
                    raise _different(call)
                saved.recomputed = tensor.detach(), tensor._version
            if may_stop and not waiting:
                raise _AllRefilled

        with torch.enable_grad():  # This call may be the one that wrote to an input.
            own = {each: copy_of(values[each]) for each in call.snapshots() if each.is_copy}
        given = collections.ChainMap(own, values)
        leaves = [given[each] if isinstance(each, Slot | Snapshot) else each for each in call.leaves]
        args, kwargs = tree_unflatten(leaves, call.structure)
        waiting = list(call.saved)
        self._apply(call.settings)
        if call.random_state:
            self._set_random_state(call.random_state)
        with torch.autograd.graph.saved_tensors_hooks(refill, lambda nothing: nothing):
            result = refill(*args) if call.function is save else call.function(*args, **kwargs)
        if waiting:
            raise _different(call)
        return result


def save(tensor: Tensor) -> None:
    """The function of a `Call` that stands for `save_for_backward`."""


def unchanged(tensor: Any, version: int | None) -> Any:
    """Autograd's check for writes in place, which it skips for tensors that saving hooks handle."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def _different(call: Call) -> DDPXError:
    name = getattr(call.function, "__name__", call.function)
    return DDPXError(
        f"In a checkpointed block, {name} saved other tensors when it was recomputed. "
        "Leave torch's settings as they are until the backward pass, or do not checkpoint that block."
    )


def _inputs(snapshots: list[Snapshot]) -> dict[Any, Tensor]:
    with torch._C.DisableTorchFunction():
        values = {each: each.value() for each in snapshots}
    plain = [each for each in snapshots if not isinstance(values[each], ShardedTensor)]
    # A back end with a compiler puts its barrier here, or it would keep the first run's results instead.
    detached = torch.utils.checkpoint.detach_variable(tuple(values[each] for each in plain))
    return values | dict(zip(plain, detached, strict=True))


@contextlib.contextmanager
def _function_modes(modes: list[Any]) -> Iterator[None]:
    """Bring back the forward pass's modes, which torch takes off while `backward` runs."""

    def install(stack: list[Any]) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)

    present = _get_current_function_mode_stack()
    install(modes)
    try:
        yield
    finally:
        install(present)


def _switches(device_type: str) -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """The getter and setter of each setting that decides which operators a torch function runs."""
    native: Any = torch._C
    switches: list[Any] = [(torch.is_grad_enabled, native._set_grad_enabled)]
    for kind in {device_type, "cpu"}:
        switches += [
            (functools.partial(get, kind), functools.partial(put, kind))
            for get, put in (
                (torch.is_autocast_enabled, torch.set_autocast_enabled),
                (torch.get_autocast_dtype, torch.set_autocast_dtype),
            )
        ]
    switches += [
        (getattr(native, f"_get_{name}"), getattr(native, f"_set_{name}")) for name in _KERNEL_SWITCHES
    ]
    return switches + [
        (getattr(native, f"_get_{name}_sdp_enabled"), getattr(native, f"_set_sdp_use_{name}"))
        for name in _ATTENTION_KERNELS
    ]
