"""Watch one trace, and work out where its graph's inputs come from and where its outputs go."""

import functools
import gc
import operator
import pickle
import random
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ddpx.runtime import xla
from ddpx.runtime.live_tensors import live_tensors, weakly
from ddpx.runtime.trace import Trace
from ddpx.step.executed_code import ExecutedCode
from ddpx.step.python_state import Place, PythonState, is_device_tensor
from ddpx.step.recording import Output, Recording, Source, kind_of

_SEED = Source("seed", "the random seed", xla.seed_tensor)


class _Before(NamedTuple):
    """A source as it was before the step touched it."""

    source: Source
    tensor: Callable[[], torch.Tensor | None]
    # Kept alive so that no new buffer takes its handle.
    value: torch.Tensor | None = None
    handle: int | None = None
    kind: Any = None


def _host_randomness() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _source_at(place: Place) -> Source:
    name, holder, key = place
    get = (
        functools.partial(holder.get, key)
        if isinstance(holder, dict)
        else functools.partial(holder.__getitem__, key)
    )
    put = None if isinstance(holder, tuple) else functools.partial(operator.setitem, holder, key)
    return Source((id(holder), key), name, get, put)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Recorder:
    """Make one after the device is idle, `run` the step, then `finish`."""

    def __init__(self, step: Trace, leaves: dict[str, Any], state: PythonState) -> None:
        self._step, self._state = step, state
        self._code = ExecutedCode(state.add_globals)
        self._before: dict[Hashable, _Before] = {}
        self._gradients: dict[int, Source] = {}
        self._outputs: list[torch.Tensor] = []
        self._output_of: dict[int, Output] = {}
        self._arguments = [Source(name, name, functools.partial(leaves.get, name)) for name in leaves]
        # `live_tensors` covers what the walk of Python state could not reach.
        loose = [tensor for tensor in live_tensors() if tensor._base is None]
        sources = [*self._arguments, *map(_source_at, state.tensor_places)]
        for tensor in loose:
            if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
                read, write = (functools.partial(access, tensor, "grad") for access in (getattr, setattr))
                self._gradients[id(tensor)] = Source((id(tensor), "grad"), "a gradient", read, write)
        sources += self._gradients.values()
        named = {id(source.get()) for source in sources}
        sources += [Source(id(t), "a tensor from outside", weakly(t)) for t in loose if id(t) not in named]
        if any(xla.pending([tensor for source in sources if is_device_tensor(tensor := source.get())])):
            xla.launch_pending()
            xla.wait_for_device()
        for source in sources:
            self._note(source)
        self._seed = xla.seed_tensor()
        state.on_tensor = lambda place: self._note(_source_at(place))
        step.add_state = lambda holder, key: state.on_tensor(Place(key, holder, key))
        step.add_root = state.add

    def _note(self, source: Source) -> None:
        if source.key in self._before:
            return
        if not is_device_tensor(tensor := source.get()):
            self._before[source.key] = _Before(source, lambda: None)
            return
        try:
            handle = None if xla.pending([tensor])[0] else xla.buffer_handles([tensor])[0]
        except RuntimeError:  # Left over from an earlier step, which took its buffer.
            return
        before = _Before(source, weakly(tensor), xla.value_of(tensor), handle, kind_of(tensor))
        if (loose := self._before.pop(id(tensor), None)) is not None:
            before = loose._replace(source=source)  # Its place has become known during the step.
        self._before[source.key] = before

    def run(self, function: Callable[[], Any]) -> None:
        randomness = _host_randomness()
        with self._code.recording():
            self._result, self._structure = pytree.tree_flatten(function())
        if _host_randomness() != randomness:
            self._step.obstacles.append("draws random numbers on the host")
        if self._code.stepped_a_scheduler():
            self._step.obstacles.append("steps a scheduler")
        if self._step.reads:
            self._step.obstacles.append("reads a value from the device")
        for metric, count in self._state.metrics:
            if updates := vars(metric)["_update_count"] - count:
                self._step.effects.append(functools.partial(_count_updates, vars(metric), updates))

    @property
    def result(self) -> Any:
        leaves = [self._outputs[leaf.index] if isinstance(leaf, Output) else leaf for leaf in self._result]
        return pytree.tree_unflatten(leaves, self._structure)

    def finish(self) -> tuple[Recording, Callable[[], Any]] | None:
        """The recording and the call that launches it, or None if only `torch_xla.sync` can launch this trace."""
        if self._step.was_cut:
            return None
        changed = self._changed_in_place()
        if changed is None:
            self._step.obstacles.append("writes to a slice of a tensor that ddpx cannot reach")
            return None
        targets = [before.tensor() for before in changed]
        self._outputs += [target.detach().clone() for target in targets if target is not None]
        replaced = self._take_results()
        gc.collect(0)
        if self._leaves_tensors_behind():
            self._step.obstacles.append("keeps a tensor that it computed, for instance in a list")
            return None
        buffers = xla.graph_inputs(self._outputs)
        inputs, constants, donated, guards = self._bind(buffers, changed, replaced)
        self._state.keep_only(self._code.names())
        recording = Recording(
            graph=xla.compile_graph(self._outputs, donated),
            inputs=inputs,
            constants=constants,
            changed_in_place=[before.source for before in changed],
            replaced=replaced,
            result=self._result,
            result_structure=self._structure,
            python_state=self._state,
            guards=[*self._step.guards, *guards],
            effects=self._step.effects,
            obstacles=[
                *self._step.obstacles,
                *(f"itself makes a change: {text}" for text in self._state.changes()),
            ],
        )

        def launch() -> Any:
            xla.discard_pending()
            return recording.launch(buffers, targets)  # type: ignore[arg-type]

        return recording, launch

    def _changed_in_place(self) -> list[_Before] | None:
        """One whole tensor for each storage that the step wrote to."""
        whole: dict[int, _Before] = {}
        partial: set[int] = set()
        for before in self._before.values():
            tensor = before.tensor()
            if tensor is None or tensor._base is not None or not _was_written(tensor, before):
                continue
            if tensor.nbytes == tensor.untyped_storage().nbytes():
                whole.setdefault(_storage(tensor), before)
            else:
                partial.add(_storage(tensor))
        return list(whole.values()) if partial <= whole.keys() else None

    def _take_results(self) -> list[tuple[Source, Output | None]]:
        """Swap copies in for the tensors that the step returned or stored, so that the originals can die."""
        for place in self._state.new_tensor_places():
            source = _source_at(place)
            self._before.setdefault(source.key, _Before(source, lambda: None))
        originals = [*self._result]
        self._result = [self._output(leaf) if is_device_tensor(leaf) else leaf for leaf in self._result]
        replaced: list[tuple[Source, Output | None]] = []
        for before in self._before.values():
            if before.source.set is None:
                continue
            originals.append(now := before.source.get())
            if now is None and before.value is not None:
                replaced.append((before.source, None))
            elif is_device_tensor(now) and now is not before.tensor():
                # A copy would cut a stored tensor off from autograd.
                if type(now) is not torch.Tensor or now.requires_grad:
                    self._step.obstacles.append(f"stores {before.source.name} with its autograd history")
                    continue
                replaced.append((before.source, output := self._output(now)))
                before.source.set(self._outputs[output.index])
            elif before.value is not None and not is_device_tensor(now):
                self._step.obstacles.append(f"replaces the tensor {before.source.name} with a Python value")
        return replaced

    def _output(self, tensor: torch.Tensor) -> Output:
        if id(tensor) not in self._output_of:
            self._output_of[id(tensor)] = Output(len(self._outputs))
            self._outputs.append(tensor.detach().clone())
        return self._output_of[id(tensor)]

    def _leaves_tensors_behind(self) -> bool:
        known = [
            *self._outputs,
            *(t for before in self._before.values() if (t := before.tensor()) is not None),
        ]
        with torch._C.DisableTorchFunction():
            storages = set(map(_storage, known))
            return any(xla.pending([tensor for tensor in live_tensors() if _storage(tensor) not in storages]))

    def _bind(
        self,
        buffers: list[torch.Tensor],
        changed: list[_Before],
        replaced: list[tuple[Source, Output | None]],
    ) -> tuple[list[Source], list[torch.Tensor], list[torch.Tensor], list[Any]]:
        holders: dict[int | None, list[_Before]] = {}
        for before in self._before.values():
            holders.setdefault(before.handle, []).append(before)
        made = {xla.buffer_handles([self._seed])[0]: _SEED}
        for number, (tensor, make) in enumerate(self._step.feeds):
            made[xla.buffer_handles([tensor])[0]] = Source(("feed", number), "a fed value", _uploading(make))
        donatable = {before.handle for before in changed if before.source not in self._arguments}
        inputs, constants, donated, guards = [], [], [], []
        relied_on = {before.source.key: before for before in changed}
        relied_on |= {source.key: self._before[source.key] for source, _ in replaced}
        for buffer, handle in zip(buffers, xla.buffer_handles(buffers), strict=True):
            if handle in made:
                inputs.append(made[handle])
            elif handle in holders:
                first, *others = holders[handle]
                inputs.append(first.source)
                relied_on[first.source.key] = first
                tensors = [tensor for before in holders[handle] if (tensor := before.tensor()) is not None]
                if handle in donatable and len(set(map(_storage, tensors))) == 1:
                    donated.append(buffer)
                # The graph has one parameter for them all, which is right only while they stay one.
                if aliases := [o.source for o in others if o.source.set or o.source in self._arguments]:
                    check = functools.partial(_share_a_buffer, [first.source, *aliases])
                    guards.append(
                        (f"whether {first.source.name} and {aliases[0].name} are one tensor", check, True)
                    )
            else:
                constants.append(buffer)
                inputs.append(Source("constant", "a constant", functools.partial(_identity, buffer)))
        for before in list(relied_on.values()):
            if (gradient := self._gradients.get(id(before.tensor()))) and gradient.key in self._before:
                relied_on[gradient.key] = self._before[gradient.key]
        presence = [
            (f"the shape or presence of {before.source.name}", _reading_kind(before.source), before.kind)
            for before in relied_on.values()
        ]
        return inputs, constants, donated, presence + guards


def _was_written(tensor: torch.Tensor, before: _Before) -> bool:
    if xla.value_of(tensor) is not before.value or xla.pending([tensor])[0]:
        return True
    return xla.buffer_handles([tensor])[0] != before.handle


def _reading_kind(source: Source) -> Callable[[], Any]:
    get = source.get
    return lambda: kind_of(get())


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _uploading(make: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    return lambda: xla.upload([make()])[0]


def _share_a_buffer(sources: list[Source]) -> bool:
    return len(set(xla.buffer_handles([source.get() for source in sources]))) == 1


def _count_updates(metric: dict[str, Any], updates: int) -> None:
    metric["_update_count"] += updates
    metric["_computed"] = None
