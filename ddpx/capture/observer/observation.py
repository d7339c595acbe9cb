"""One observed trace, from its first instruction to what is known at its end."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ddpx import trace
from ddpx.capture import cpython, global_state, structures
from ddpx.capture.arguments import Arguments, is_container
from ddpx.capture.capturer import Capture, Capturer
from ddpx.capture.guards import Source, Unsupported, holds
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.calls import Calls
from ddpx.capture.observer.dynamic_scalars import NUMBERS, DynamicScalars
from ddpx.capture.observer.following import Follower
from ddpx.capture.observer.history import INTERNAL, History
from ddpx.capture.observer.memory import Earlier, Memory
from ddpx.host import frames


def _is_plain_data(cls: type) -> bool:
    """Only C code can look into such an argument, so it needs no guard until it is passed to some."""
    return cls is torch.Tensor or (
        cpython.native_base(cls) is cls and category_of(cls) in (Category.ATOM, Category.ARRAY)
    )


def _hide_private_name(source: Source) -> None:
    """A hint names only what the user can change, so not an attribute that a library keeps to itself."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("ddpx.capture."):
        frame = frame.f_back
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    # torch's private classes, such as `_BatchNorm`, are the bases of public layers.
    is_private = source.name.startswith("`_") or (frame.f_code.co_qualname[0] == "_" and package != "torch")
    if is_private and frames.is_library(frames.file_of(frame)):
        source.name = f"{INTERNAL} {package}"


class Observation(trace.Observer):
    """Once the step has done something unsupported, it lets go of all that it has seen."""

    def __init__(self, capturer: Capturer, capture: Capture, arguments: Arguments, history: History) -> None:
        self.capture, self.arguments, self._history, self._line = capture, arguments, history, capture.line
        self.unsupported: str | None = None
        self.effects: list[Callable[[], None]] = []
        # For each guard, whether it held while the step's patches were still applied.
        self.held: list[bool] = []
        # The containers among the arguments, as they came.
        self.given: list[tuple[int, structures.Form, list[Earlier]]] = []
        memory = Memory(capturer, capture, DynamicScalars(capture.line), history.make_dynamic())
        memory.on_first_read = self._note_first_read
        self._calls: Calls | None = Calls(memory)
        self._follower = Follower(self._calls, self._meet_unsupported)
        with self._handling() as calls:
            self._take_arguments(calls)

    @property
    def memory(self) -> Memory | None:
        return self._calls.guard.memory if self._calls else None

    @property
    def can_replay(self) -> bool:  # type: ignore[override]
        return self._calls is not None

    def _take_arguments(self, calls: Calls) -> None:
        arguments, memory = self.arguments, calls.guard.memory
        for position, (value, source) in enumerate(zip(arguments.values, arguments.sources(), strict=True)):
            if is_container(type(value)):
                memory.argument_containers.setdefault(id(value), source)
                memory.ages.new.update((id(value), id(structures.attributes_of(value))))
                form, parts = structures.take_apart(value)
                self.given.append(
                    (position, form, [Earlier(each, memory.is_device_tensor(each)) for each in parts])
                )
            elif memory.is_device_tensor(value):
                memory.read(source)
            elif type(value) in NUMBERS and position < len(arguments.names):
                arguments.values[position] = cpython.unique_copy(value)
                memory.scalars.follow(arguments.values[position], source)
            elif not _is_plain_data(type(value)):
                memory.read(source)
            elif value is not None and type(value) is not bool:
                calls.guard.leaves.setdefault(id(value), []).append(source)

    def _note_first_read(self, source: Source) -> None:
        if source.name.startswith("`"):
            _hide_private_name(source)
        if source.key in self._history.failed:
            self._history.failed[source.key] = self._line()

    def _meet_unsupported(self, what: str) -> None:
        if self.unsupported is None:
            self.unsupported = f"{self._line() or 'it'} {what}"
        if (memory := self.memory) is not None:
            self._history.remember(memory.guards)
        self._calls, self.effects = None, []

    @contextlib.contextmanager
    def _handling(self) -> Iterator[Any]:
        """For a call from the step's own code, whose frames must not be followed in turn."""
        try:
            with self._follower.paused(), torch._C.DisableTorchFunction():
                yield self._calls
        except Exception as error:
            self._follower.stop(error)

    @contextlib.contextmanager
    def following(self, step: trace.Trace) -> Iterator[None]:
        if (memory := self.memory) is None:
            yield
            return
        memory.ages.new.update((id(step), id(step.checks)))
        capturer = memory.capturer
        del memory
        settings = global_state.settings(capturer)
        with self._follower.following():
            yield
        if global_state.settings(capturer) != settings:
            self.prevent_replay("leaves one of torch's settings changed. Use a `with` block")
        if self._calls is not None:
            with self._handling() as calls:
                self._finish(calls.guard.memory)

    def _finish(self, memory: Memory) -> None:
        memory.ages.note_the_new()
        if not memory.capturer.captures_host_draws:
            memory.scalars.refuse_other_draws()
        self._history.remember(memory.guards)
        if memory.unsupported_for_now is not None:
            # As a replay leaves them. A recurrent state that kept its history would stop the next call too.
            for value in tree_leaves([value for _, value in memory.stores()]):
                if memory.is_device_tensor(value) and value.grad_fn is not None:
                    self.capture.detach_if_spent(value)
            raise Unsupported(memory.unsupported_for_now)
        if (source := next(memory.changed_unseen(), None)) is not None:
            raise Unsupported(
                f"changes {source.name} through code that ddpx cannot follow. Do that outside the step"
            )
        self.held = list(itertools.starmap(holds, memory.guards))
        # Its guard could never hold again, and would keep the old object's tensors alive.
        expected = {source.key: value for source, value in memory.guards}
        for source, value in memory.stores():
            is_mutable = category_of(type(expected.get(source.key))) in (Category.CONTAINER, Category.OBJECT)
            if is_mutable and not memory.ages.is_old(value) and category_of(type(value)) is not Category.ATOM:
                raise Unsupported(
                    f"reads {source.name}, and replaces it with a new object. Change it in place"
                )

    def close(self) -> None:
        """Its parts refer to one another, and would keep old tensors alive until a full collection."""
        if (memory := self.memory) is not None:
            vars(memory).clear()
        self._calls = None

    # What trusted code declares

    def prevent_replay(self, reason: str) -> None:
        self._follower.stop(Unsupported(reason))

    def guard(self, name: str, read: Callable[[], Any]) -> None:
        if self._calls is not None:
            with self._handling() as calls:
                calls.guard.memory.guards.append((Source(("declared", name), name, read), read()))

    def on_replay(self, effect: Callable[[], None]) -> None:
        self.effects.append(effect)

    def state(self, holder: dict[str, Any], key: str) -> None:
        if self._calls is not None:
            with self._handling() as calls:
                calls.guard.memory.ages.make_old(holder)
                calls.guard.memory.read_item(holder, key)
                calls.guard.memory.write_item(holder, key)

    def uses(self, value: Any) -> None:
        if self._calls is not None:
            with self._handling() as calls:
                calls.guard.deep(value)

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return self._follower.paused()

    def feeds_from(self, holders: list[Any]) -> None:
        if (memory := self.memory) is not None and any(map(memory.was_changed, holders)):
            self.prevent_replay(
                "changes the optimizer's settings before it steps. Do that afterwards, or outside"
            )
