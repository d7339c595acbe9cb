"""Checks that this interpreter is laid out as its version's file says, before anything relies on that.

Each check compares addresses as plain numbers, inside memory that earlier checks have shown to be valid.
"""

import functools
import sys
import sysconfig
import weakref
from collections.abc import Generator
from types import FrameType
from typing import Any

from ddpx.capture import cpython
from ddpx.capture.cpython import PYTHON, frames


@functools.cache
def failure() -> str | None:
    """Why steps cannot be followed in this interpreter, or None. Call it with no trace function set."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in cpython.VERSIONS:
        return "ddpx can follow a step only in CPython 3.11 to 3.14"
    if sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "gettotalrefcount") or sys.maxsize < 2**32:
        return "ddpx cannot follow a step in a free-threaded, debug or 32-bit build of Python"
    for check in (_frames, _stack, _proxies, _numbers, _dictionaries):
        try:
            has_passed = check()
        except Exception:
            has_passed = False
        if not has_passed:
            return f"this build of Python fails ddpx's self-test ({check.__name__[1:]}). Please report that"
    return None


class _Plain:
    value: Any = None


def _frames() -> bool:
    """A generator's frame lies inside the generator, so a wrong pointer to it shows before it is followed."""

    def generator(argument: object) -> Generator[None, None, None]:
        yield

    made: Any = generator(argument := object())
    slots = frames.Slots(made.gi_frame)
    is_inside = id(made) < slots.inner < id(made) + sys.getsizeof(made) - PYTHON.LOCALS
    return is_inside and (slots.function_address(), slots.address(0)) == (id(generator), id(argument))


def _probe(one: object, other: object, depth: int) -> list[bool]:
    """It recurses, since a frame must go on reporting after another of the same code has ended."""
    inner = _probe(one, other, depth=depth - 1) if depth else []
    return [*inner, one is other]


class _Tracer:
    """Makes the probe's `is` true, by replacing its second operand with its first."""

    def __init__(self, one: object, other: object) -> None:
        self._one, self._addresses = one, [id(one), id(other)]
        self._instructions = frames.instructions(_probe.__code__)
        self.events = frames.InstructionEvents(_Tracer)

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code is not _probe.__code__:
            return None
        if event == "call":
            self.events.follow(frame, self)
            return self
        if event == "return":
            self.events.unfollow(frame)
        elif event == "opcode" and (instruction := self._instructions[frame.f_lasti]).operation == "identity":
            slots, top = frames.Slots(frame), instruction.top
            if [slots.address(top - 2), slots.address(top - 1)] == self._addresses:
                slots.replace(top - 1, self._one)
        return None


def _stack() -> bool:
    tracer = _Tracer(one := object(), other := object())
    counts = sys.getrefcount(one), sys.getrefcount(other)
    sys.settrace(tracer)
    try:
        results = _probe(one, other, 1)
    finally:
        sys.settrace(None)
        tracer.events.close()
    return results == [True, True] and counts == (sys.getrefcount(one), sys.getrefcount(other))


def _proxies() -> bool:
    proxy = weakref.proxy(referent := _Plain())
    return cpython.word_at(id(proxy) + PYTHON.REFERENT).value == id(referent)


def _numbers() -> bool:
    if int.__basicsize__ != PYTHON.INTEGER_SIZE + 8 or int.__itemsize__ != 4:
        return False
    copies = {number: cpython.unique_copy(number) for number in (-5, 0, 1, 256, 257, 0.5)}
    return all(copy is not number and repr(copy) == repr(number) for number, copy in copies.items())


def _dictionaries() -> bool:
    """Often enough for the interpreter to specialize the store, on both forms of an object's `__dict__`."""
    owners = _Plain(), _Plain()
    owners[1].__dict__ = {}
    for owner in owners:
        version = cpython.version_of(attributes := vars(owner))
        for value in range(200) if version is not None else ():
            before, owner.value = version.value, value  # type: ignore[union-attr]
            if version.value == before or attributes["value"] != value:  # type: ignore[union-attr]
                return False
    return True
