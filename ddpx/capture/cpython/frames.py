"""Meets each instruction of a running frame, and reads and writes that frame's stack."""

import _ctypes
import ctypes
import dis
import itertools
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from ddpx.capture.cpython import PYTHON, word_at
from ddpx.capture.cpython.py311 import Instruction

_object_at: Any = _ctypes.PyObj_FromPtr
_ADDRESS = ~PYTHON.BORROWED
_ENDS = PYTHON.ENDS.split()
# Where the flag that marks an immortal object lies in its first word, if slots can be borrowed.
_IMMORTAL_SHIFT = 48


def _depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """The stack's depth before each instruction that can be reached, by its offset."""
    position = {each.offset: i for i, each in enumerate(listed)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    starts = [(0, 0), *((each.target, each.depth + each.lasti + 1) for each in handlers)]
    depths: dict[int, int] = {}
    while starts:
        offset, depth = starts.pop()
        for each in itertools.islice(listed, position[offset], None):
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in dis.hasjrel:
                starts.append((each.argval, depth + PYTHON.stack_effect(each, jump=True)))
            if each.opname.removesuffix("_NO_INTERRUPT") in _ENDS:
                break
            depth += PYTHON.stack_effect(each, jump=False)
    return depths


def instructions(code: CodeType) -> dict[int, Instruction]:
    """By the offset at which each is reported."""
    listed, decoded = list(dis.get_instructions(code)), []
    depths, variables = _depths(code, listed), len({*code.co_varnames, *code.co_cellvars})
    for i, each in enumerate(listed):
        if each.offset in depths:
            operation = PYTHON.OPERATIONS.get(each.opname, "refuse")
            top = variables + len(code.co_freevars) + depths[each.offset]
            plain = Instruction(each.offset, each.opname, operation, each.arg or 0, each.argval, top)
            decoded.append(PYTHON.decode(plain, listed, i, code))
    return {each.offset: each for each in decoded}


def is_resumed(frame: FrameType) -> bool:
    """Whether a frame that is being entered is a generator's that has run before."""
    code = frame.f_code.co_code
    return code[frame.f_lasti] != dis.opmap["RESUME"] or bool(code[frame.f_lasti + 1])


class Slots:
    """A running frame's variables, and then its stack."""

    def __init__(self, frame: FrameType) -> None:
        self.inner = word_at(id(frame) + PYTHON.INNER_FRAME).value
        self._words: Any = ctypes.cast(self.inner + PYTHON.LOCALS, ctypes.POINTER(ctypes.c_ssize_t))

    def function_address(self) -> int:
        return word_at(self.inner + PYTHON.FUNCTION).value & _ADDRESS

    def function(self) -> Any:
        return _object_at(self.function_address())

    def address(self, slot: int) -> int:
        return self._words[slot] & _ADDRESS

    def load(self, slot: int) -> Any:
        if not (address := self._words[slot] & _ADDRESS):
            raise ValueError(f"slot {slot} of the frame is empty")
        return _object_at(address)

    def operands(self, instruction: Instruction, count: int) -> list[Any]:
        """What the top `count` slots hold. Empty slots are left out, as versions order them differently."""
        words = self._words[instruction.top - count : instruction.top]
        return [_object_at(word & _ADDRESS) for word in words if word & _ADDRESS]

    def holds_alone(self, slot: int) -> bool:
        """Whether the slot has the only reference to its object."""
        word = self._words[slot]
        return bool(word) and not word & PYTHON.BORROWED and word_at(word).value == 1

    def replace(self, slot: int, value: Any) -> None:
        if (old := self.load(slot)) is not value:
            was_owned = not self._words[slot] & PYTHON.BORROWED
            _ctypes.Py_INCREF(value)
            self._words[slot] = id(value) | (word_at(id(value)).value >> _IMMORTAL_SHIFT & PYTHON.BORROWED)
            if was_owned:
                _ctypes.Py_DECREF(old)


class InstructionEvents:
    """Sends an "opcode" event to the `f_trace` of each followed frame. Make it before `sys.settrace`."""

    def __init__(self, tracer_type: Any) -> None:
        self._tracer_type, self._thread = tracer_type, threading.get_ident()
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._codes: dict[int, CodeType] = {}
        self._tool = self._take_tool() if PYTHON.NEEDS_MONITORING else None
        if self._tool is None:  # 3.12 reports instructions only if some frame has asked for them by then.
            sys._getframe().f_trace_opcodes = True

    def _take_tool(self) -> int:
        # Python reserves the other numbers for debuggers, coverage, profilers and optimizers.
        tool = 4 if self._monitoring.get_tool(4) is None else 3
        self._monitoring.use_tool_id(tool, "ddpx")
        self._monitoring.register_callback(tool, self._monitoring.events.INSTRUCTION, self._on_instruction)
        return tool

    def follow(self, frame: FrameType, tracer: Any) -> None:
        frame.f_trace, frame.f_trace_lines = tracer, False  # First, or 3.12 would not heed the next line.
        if self._tool is None:
            frame.f_trace_opcodes = True
        elif id(code := frame.f_code) not in self._codes:
            self._codes[id(code)] = code
            self._monitoring.set_local_events(self._tool, code, self._monitoring.events.INSTRUCTION)

    @staticmethod
    def unfollow(frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = None, False, True

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        frame: Any = sys._getframe(1)
        if isinstance(frame.f_trace, self._tracer_type) and threading.get_ident() == self._thread:
            frame.f_trace(frame, "opcode", None)

    def close(self) -> None:
        tool, self._tool = self._tool, None
        if tool is not None:
            while self._codes:
                self._monitoring.set_local_events(tool, self._codes.popitem()[1], 0)
            self._monitoring.register_callback(tool, self._monitoring.events.INSTRUCTION, None)
            self._monitoring.free_tool_id(tool)
