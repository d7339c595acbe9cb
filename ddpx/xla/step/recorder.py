"""Watch one trace, and turn it into a recording."""

import functools
import gc
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ddpx import trace
from ddpx.xla import generator, lazy
from ddpx.xla.reads import TraceWithReads
from ddpx.xla.step import cached_graph
from ddpx.xla.step.executed_code import ExecutedCode
from ddpx.xla.step.inventory import Inventory, Item
from ddpx.xla.step.python_state import PythonState, is_device_tensor
from ddpx.xla.step.recording import Output, Recording, Source

_MOST_ROUNDS = 4
_SEED = Source("seed", "the random seed", lazy.seed_tensor)


def _host_randomness() -> Any:
    _, keys, *position = np.random.get_state()
    torchs = torch.default_generator.get_state().numpy().tobytes(), generator.users_origin()
    return random.getstate(), np.asarray(keys).tobytes(), position, torchs


class Recorder:
    """Make one while the device is idle, `run` the step, then `finish`."""

    def __init__(self, step: TraceWithReads, arguments: dict[str, Any], state: PythonState) -> None:
        self._step, self._state = step, state
        self._code = ExecutedCode(state.add_globals)
        self._inventory = Inventory(arguments, state.tensor_places)
        self._outputs: list[torch.Tensor] = []
        self._output_of: dict[int, Output] = {}
        self._seed = lazy.seed_tensor()
        state.on_tensor = self._inventory.add
        step.add_state, step.add_root = self._inventory.add_owned, state.add

    def run(self, function: Callable[[], Any]) -> None:
        step, randomness = self._step, _host_randomness()
        with self._code.recording():
            self._result, self._structure = pytree.tree_flatten(function())
        if _host_randomness() != randomness:
            step.obstacles.append("draws random numbers on the host, or seeds a generator")
        if self._code.stepped_a_scheduler():
            step.obstacles.append("steps a scheduler")
        if self._code.looked_at_hyperparameters():
            makers = [make for _, make in step.feeds]
            trace.guard("a hyperparameter that the step reads", lambda: [make().tolist() for make in makers])
        step.obstacles += [f"holds the TorchScript module {name}" for name in self._state.hidden]
        if step.reads:
            step.obstacles.append("reads a value from the device")
        for metric, count in self._state.metrics:
            if updates := vars(metric)["_update_count"] - count:
                step.effects.append(functools.partial(_count_updates, vars(metric), updates))

    @property
    def result(self) -> Any:
        leaves = [self._outputs[leaf.index] if isinstance(leaf, Output) else leaf for leaf in self._result]
        return pytree.tree_unflatten(leaves, self._structure)

    def finish(self) -> tuple[Recording, Callable[[], Any]] | None:
        """The recording and the call that launches it. None if only a sync can launch this trace."""
        step, state = self._step, self._state
        if step.was_cut:
            return None
        if (written := self._inventory.written()) is None:
            step.obstacles.append("writes to a slice of a tensor that ddpx cannot reach")
            return None
        targets = [target for item in written if (target := item.tensor()) is not None]
        self._outputs += [target.detach().clone() for target in targets]
        replaced = self._take_results()
        gc.collect(0)
        if self._inventory.misses_a_result(self._outputs, written):
            step.obstacles.append("keeps a tensor that it computed, for instance in a list")
            return None
        buffers = self._sort_for_donation(written, targets)
        binding = self._inventory.bind(
            buffers, self._made_inputs(), written, [source for source, _ in replaced]
        )
        state.keep_only(self._code.names())
        recording = Recording(
            graph=cached_graph.compile(self._outputs, binding.donated) if self._outputs else b"",
            inputs=binding.inputs,
            constants=binding.constants,
            changed_in_place=[item.source for item in written],
            replaced=replaced,
            result=self._result,
            result_structure=self._structure,
            python_state=state,
            guards=[*step.guards, *binding.guards],
            effects=step.effects,
            obstacles=[*step.obstacles, *(f"itself makes a change: {change}" for change in state.changes())],
        )

        def launch() -> Any:
            lazy.discard_pending()
            return recording.launch(buffers, targets)

        return recording, launch

    def _sort_for_donation(self, written: list[Item], targets: list[torch.Tensor]) -> list[torch.Tensor]:
        """Put the written tensors, and their outputs, in the order of the graph's inputs, and return those.

        XLA gives the nth donated buffer of a size to the nth output of that size. If that is another
        tensor's buffer, the update cannot be in place, and costs a copy. The order of the inputs follows
        from that of the outputs, hence the rounds. From the last layer first, two or three suffice.
        """
        # `copy_` leaves a tensor the rank that the last launch gave it. Those stay in their order, or the
        # next trace would start from another one, and be a new graph.
        start = lazy.creation_order(self._seed)
        older = [i for i, target in enumerate(targets) if lazy.creation_order(target) < start]
        newer = list(reversed(range(len(older), len(targets))))
        rest = self._outputs[len(targets) :]
        for _ in range(_MOST_ROUNDS):
            order = [*newer, *older]
            buffers = lazy.graph_inputs([self._outputs[i] for i in order] + rest)
            position: dict[Any, int] = {handle: i for i, handle in enumerate(lazy.buffer_handles(buffers))}
            newer.sort(key=lambda i: position.get(written[i].handle, len(position)))
            if order == [*newer, *older]:
                break
        for items in (written, targets, self._outputs):
            items[: len(order)] = [items[i] for i in order]  # type: ignore[misc]
        return buffers

    def _made_inputs(self) -> dict[int, Source]:
        tensors, sources = [self._seed], [_SEED]
        for number, (tensor, make) in enumerate(self._step.feeds):
            tensors.append(tensor)
            sources.append(Source(("feed", number), "a fed value", functools.partial(_upload, make)))
        return dict(zip(lazy.buffer_handles(tensors), sources, strict=True))

    def _take_results(self) -> list[tuple[Source, Output | None]]:
        """Swap copies in for the tensors that the step returned or stored, so that the originals can die."""
        for place in self._state.new_tensor_places():
            self._inventory.add_as_empty(place)
        originals = [*self._result]  # Alive until the end, since `_output` knows them by identity.
        self._result = [self._output(leaf) if is_device_tensor(leaf) else leaf for leaf in self._result]
        replaced: list[tuple[Source, Output | None]] = []
        for source, tensor_before, value_before, *_ in self._inventory.items.values():
            if source.set is None:
                continue
            originals.append(now := source.get())
            if now is None and value_before is not None:
                replaced.append((source, None))
            elif not is_device_tensor(now):
                if value_before is not None:
                    self._step.obstacles.append(f"replaces the tensor {source.name} with a Python value")
            elif now is tensor_before():
                continue
            elif type(now) is not torch.Tensor or now.requires_grad:
                # A copy would cut it off from autograd.
                self._step.obstacles.append(f"stores {source.name} with its autograd history")
            else:
                replaced.append((source, output := self._output(now)))
                source.set(self._outputs[output.index])
        return replaced

    def _output(self, tensor: torch.Tensor) -> Output:
        if id(tensor) not in self._output_of:
            self._output_of[id(tensor)] = Output(len(self._outputs))
            self._outputs.append(tensor.detach().clone())
        return self._output_of[id(tensor)]


def _upload(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    return lazy.upload([make()])[0]


def _count_updates(metric: dict[str, Any], updates: int) -> None:
    metric["_update_count"] += updates
    metric["_computed"] = None
