"""The trace function: it picks the frames to follow, and hands each of their instructions to its handler."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpx import trace
from ddpx.capture.cpython import PYTHON, frames
from ddpx.capture.cpython.py311 import Instruction
from ddpx.capture.guards import MISSING, Unsupported
from ddpx.capture.observer import handlers, torch_internals
from ddpx.capture.observer.arithmetic import Outcome
from ddpx.capture.observer.calls import Calls
from ddpx.capture.observer.instructions import Handler, Handlers
from ddpx.capture.observer.scopes import TRUSTED_FUNCTIONS, Scope, scope_of

# C code looks at what these return, whichever instruction led to them.
_ANSWERS = frozenset(
    f"__{name}__" for name in ("hash", "index", "bool", "len", "eq", "int", "float", "contains")
)
_MAKERS = tuple(PYTHON.MAKERS.split())
_PARTS_OF_A_FUNCTION = [
    vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")
]
_NOTHING = Outcome()


@functools.lru_cache(8192)
def _steps_of(code: types.CodeType) -> dict[int, tuple[Instruction, Handler | None, bool]]:
    """By offset: each instruction, its handler, and whether it may make an object."""
    return {
        offset: (each, getattr(Handlers, each.operation), each.opname.startswith(_MAKERS))
        for offset, each in frames.instructions(code).items()
    }


class _Frame:
    """The local trace function of one followed frame."""

    __slots__ = (
        "_caught",
        "_count",
        "_follower",
        "_guard",
        "_handlers",
        "_may_have_made",
        "_slots",
        "_steps",
        "outcome",
    )

    def __init__(self, follower: "Follower", calls: Calls, frame: types.FrameType) -> None:
        self._follower, self._guard, self._steps = follower, calls.guard, _steps_of(frame.f_code)
        self._slots, self.outcome, self._may_have_made = frames.Slots(frame), _NOTHING, False
        self._handlers = Handlers(calls, frame, self._slots)
        # The offsets inside a `try`, and if the last instruction was one, the count of operators before it.
        self._caught = follower.caught_offsets(frame)
        self._count: int | None = None

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> None:
        try:
            if self._caught:
                self._refuse_caught_operators(frame)
            if event == "opcode":
                step, handler, makes = self._steps[frame.f_lasti]
                if self._may_have_made and self._slots.holds_alone(step.top - 1):
                    self._guard.memory.ages.new.add(self._slots.address(step.top - 1))
                after, self.outcome, self._may_have_made = self.outcome.after, _NOTHING, makes
                if after is not None or handler is not None:
                    with torch._C.DisableTorchFunction():
                        if after is not None:
                            self._slots.replace(step.top - 1, after(self._slots.load(step.top - 1)))
                        if handler is not None:
                            self.outcome = handler(self._handlers, step) or _NOTHING
            elif event == "return":
                with torch._C.DisableTorchFunction():
                    self._leave(frame, value)
            elif event == "exception":
                with torch._C.DisableTorchFunction():
                    self._fail()
        except Exception as error:
            self._follower.stop(error)

    def _refuse_caught_operators(self, frame: types.FrameType) -> None:
        count = self._guard.memory.count_operators()
        if self._count not in (None, count):
            raise Unsupported(
                "runs operators inside a `try`, whose `except` a replay would skip. Move it out"
            )
        self._count = count if frame.f_lasti in self._caught else None

    def enter(self, code: types.CodeType) -> None:
        memory, function = self._guard.memory, self._slots.function()
        if code.co_flags & inspect.CO_VARKEYWORDS:
            slot = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            options = self._slots.load(slot)
            memory.ages.new.add(id(options.cell_contents if type(options) is types.CellType else options))
        if (id(function), "__code__") not in memory.seen and memory.ages.is_old(function):
            for field in _PARTS_OF_A_FUNCTION:
                if field.__get__(function) is not None:
                    memory.read(memory.field(function, field))
            if function.__kwdefaults__:
                memory.contents(function.__kwdefaults__)

    def _fail(self) -> None:
        after, self.outcome, self._may_have_made = self.outcome.after, _NOTHING, False
        if after is not None:
            after(MISSING)

    def _leave(self, frame: types.FrameType, result: Any) -> None:
        frames.InstructionEvents.unfollow(frame)
        caller, code = frame.f_back and frame.f_back.f_trace, frame.f_code
        is_passed_on = isinstance(caller, _Frame) and caller.outcome.passes and code.co_name not in _ANSWERS
        if result is not None and not is_passed_on and code is not trace.call.__code__:
            self._guard.deep(result)


class Follower:
    def __init__(self, calls: Calls, on_unsupported: Callable[[str], None]) -> None:
        self._calls: Calls | None = calls
        self._events: frames.InstructionEvents | None = None
        self._on_unsupported, self._has_stopped = on_unsupported, False
        # By identity, since hashing code is slow. The trusted ones need no second look.
        self._passed_over: dict[int, types.CodeType] = {}
        self._trusted: set[int] = set()
        self._caught: dict[int, tuple[types.CodeType, frozenset[int]]] = {}

    def caught_offsets(self, frame: types.FrameType) -> frozenset[int]:
        if id(code := frame.f_code) not in self._caught:
            self._caught[id(code)] = code, handlers.caught_offsets(frame)
        return self._caught[id(code)][1]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        try:
            self._events = frames.InstructionEvents(_Frame)
            sys.settrace(self._on_call)
        except ValueError as error:  # Other tools have taken all of `sys.monitoring`.
            self.stop(error)
        try:
            yield
        finally:
            if self._calls is not None and sys.gettrace() != self._on_call:
                self._on_unsupported("replaces Python's trace function")
            self.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        calls, self._calls = self._calls, None
        # On 3.11 all code is slower under a trace function. Later versions make it costly to change one.
        if is_lifted := sys.version_info < (3, 12) and sys.gettrace() == self._on_call:
            sys.settrace(None)
        try:
            yield
        finally:
            self._calls = None if self._has_stopped else calls
            if is_lifted and not self._has_stopped:
                sys.settrace(self._on_call)

    def stop(self, error: Exception | None = None) -> None:
        """Let go of all that was seen, since the step goes on and its garbage must be free to die."""
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        frame, self._calls, self._has_stopped = inspect.currentframe(), None, True
        while frame is not None:
            if isinstance(frame.f_trace, _Frame):
                frames.InstructionEvents.unfollow(frame)
            frame = frame.f_back
        if self._events is not None:
            self._events.close()
        if isinstance(error, Unsupported):
            self._on_unsupported(str(error))
        elif error is not None:
            self._on_unsupported(f"is beyond what ddpx can follow ({error!r})")

    def _pass_over(self, frame: types.FrameType, calls: Calls) -> None:
        if id(frame.f_code) not in self._passed_over:
            self._passed_over[id(frame.f_code)] = frame.f_code
            try:
                with torch._C.DisableTorchFunction():
                    torch_internals.guard_callees(frame, calls.guard.memory)
            except Exception as error:
                self.stop(error)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code, calls = frame.f_code, self._calls
        if id(code) in self._trusted or calls is None or self._events is None:
            return None
        if (scope := scope_of(frame.f_globals)) is Scope.TRUSTED and code is not trace.call.__code__:
            self._trusted.add(id(code))
            return self._pass_over(frame, calls)
        is_called_by_followed = frame.f_back is not None and type(frame.f_back.f_trace) is _Frame
        if scope is Scope.INHERITED and not is_called_by_followed and code not in calls.callbacks:
            return self._pass_over(frame, calls)
        if (frame.f_globals.get("__name__"), code.co_qualname) in TRUSTED_FUNCTIONS:
            return None
        try:
            with torch._C.DisableTorchFunction():
                followed = _Frame(self, calls, frame)
                if not frames.is_resumed(frame):
                    followed.enter(code)
        except Exception as error:
            return self.stop(error)
        self._events.follow(frame, followed)
        return followed
