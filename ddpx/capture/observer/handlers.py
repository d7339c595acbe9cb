"""Finds the instructions of the user's code whose errors an `except` clause would catch."""

import builtins
import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddpx.host import frames

# What operators raise for bad values. Running out of memory is not among them: a replay's shapes are fixed.
_ERRORS = (IndexError, RuntimeError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
_NAMING = ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE")


def _classes(naming: Sequence[dis.Instruction], namespace: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for each in naming:
        if each.opname == "LOAD_GLOBAL":
            found.append(namespace.get(each.argval, getattr(builtins, each.argval, None)))
        elif each.opname == "LOAD_ATTR" and found:
            found[-1] = getattr(found[-1], each.argval, None)
    return found


def _catches(listed: list[dis.Instruction], start: int, namespace: dict[str, Any]) -> bool:
    """Whether the handler at this position is an `except` for an operator's error."""
    if listed[start].opname != "PUSH_EXC_INFO":
        return False
    position = start + 1
    while listed[position].opname != "POP_TOP":  # As in a bare `except`.
        naming = list(itertools.takewhile(lambda each: each.opname in _NAMING, listed[position:]))
        test, jump = listed[position + len(naming) :][:2]
        if test.opname != "CHECK_EXC_MATCH":
            return False
        classes = _classes(naming, namespace)
        if any(not isinstance(cls, type) or issubclass(error, cls) for cls in classes for error in _ERRORS):
            return True
        position = next(i for i, each in enumerate(listed) if each.offset == jump.argval)
    return True


def _covered(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[int]:
    listed = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    @functools.cache
    def is_caught(offset: int) -> bool:
        """A handler that does not catch passes the error to the one that covers it."""
        target = next((each.target for each in entries if each.start <= offset < each.end), None)
        if target is None or target <= offset:
            return False
        start = next(i for i, each in enumerate(listed) if each.offset >= target)
        return _catches(listed, start, namespace) or is_caught(target)

    return (offset for each in entries if is_caught(each.start) for offset in range(each.start, each.end))


def caught_offsets(frame: types.FrameType) -> frozenset[int]:
    if not frame.f_code.co_exceptiontable or frames.is_library(frames.file_of(frame)):
        return frozenset()
    return frozenset(_covered(frame.f_code, frame.f_globals))
