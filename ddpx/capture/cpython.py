"""What CPython 3.11 and 3.12 keep hidden: a frame's stack, a dictionary's version, a class's core."""

import ctypes
import dis
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
IS_KNOWN = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize == 2**63 - 1
_IS_OLDER = sys.version_info < (3, 12)
# Offsets in bytes, from CPython's headers.
_INNER_FRAME, _FUNCTION, _LOCALS = 24, 0 if _IS_OLDER else 16, 72
_DICTIONARY_VERSION, _REFERENT, _DIGITS = 24, 16, 16
_TRAVERSE_SLOT, _IMMUTABLE_FLAG = 71, 1 << 8
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}

_object_at, _word_at = ctypes.py_object.from_address, ctypes.c_ssize_t.from_address
_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_incref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_decref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))


class Instruction(NamedTuple):
    # Where a trace function meets it.
    offset: int
    name: str
    arg: int
    value: Any
    # The slot just above the stack's top, before it runs.
    top: int
    keywords: tuple[str, ...]


def _depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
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
                starts.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
            if each.opname.removesuffix("_NO_INTERRUPT") in _ENDS:
                break
            depth += dis.stack_effect(each.opcode, each.arg, jump=False) + (each.opname == "RETURN_GENERATOR")
    return depths


def _count_locals(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def instructions(code: CodeType) -> Iterator[Instruction]:
    listed = list(dis.get_instructions(code))
    depths, base, prefix, keywords = _depths(code, listed), _count_locals(code), None, ()
    for each in filter(lambda each: each.offset in depths, listed):
        # 3.11 reports a long instruction at its prefix, and counts a call's arguments as gone too early.
        if _IS_OLDER and each.opname == "EXTENDED_ARG":
            prefix = each.offset if prefix is None else prefix
            continue
        arg, is_call = each.arg or 0, each.opname == "CALL"
        top = base + depths[each.offset] + (arg if _IS_OLDER and is_call else 0)
        value = each.argrepr if each.opname in ("BINARY_OP", "CALL_INTRINSIC_1") else each.argval
        yield Instruction(each.offset if prefix is None else prefix, each.opname, arg, value, top, keywords)
        keywords = code.co_consts[arg] if each.opname == "KW_NAMES" else () if is_call else keywords
        prefix = None


class Slots:
    """A running frame's locals, and then its stack."""

    def __init__(self, frame: FrameType) -> None:
        self._inner = _word_at(id(frame) + _INNER_FRAME).value
        self.objects: Any = ctypes.cast(self._inner + _LOCALS, ctypes.POINTER(ctypes.py_object))
        self.addresses: Any = ctypes.cast(self._inner + _LOCALS, ctypes.POINTER(ctypes.c_ssize_t))

    @property
    def function(self) -> Any:
        return _object_at(self._inner + _FUNCTION).value

    def holds_alone(self, slot: int) -> bool:
        return bool(address := self.addresses[slot]) and _word_at(address).value == 1

    def replace(self, slot: int, value: Any) -> None:
        old = self.objects[slot]
        _incref(value)
        self.addresses[slot] = id(value)
        _decref(old)


def version_of(dictionary: dict[Any, Any]) -> ctypes.c_ssize_t:
    """Its `value` moves with each change. The caller keeps the dictionary alive."""
    return _word_at(id(dictionary) + _DICTIONARY_VERSION)


def behind_proxy(proxy: Any) -> Any:
    return _object_at(id(proxy) + _REFERENT).value


def unique_copy(number: Any) -> Any:
    """An equal number of the same type, whose identity nothing shares: not even if it is a small integer."""
    if type(number) is not int:
        return operator.mul(number, 1.0)
    if abs(number) > 256:
        return operator.neg(-number)
    made = operator.neg(1000)  # Any arithmetic would end at the one shared object for this value.
    ctypes.memmove(id(made) + _DIGITS, id(number) + _DIGITS, 12)
    return made


def cached_by_class(function: Callable[[type], T]) -> Callable[[Any], T]:
    return functools.lru_cache(1024)(function)


class _WrittenInPython:
    pass


@cached_by_class
def native_base(cls: type) -> Any:
    """The class, written in C, whose layout the instances of `cls` have."""
    while _slot(cls, _TRAVERSE_SLOT) == _slot(_WrittenInPython, _TRAVERSE_SLOT) and cls.__base__:
        cls = cls.__base__
    return cls


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_FLAG)


def dictionary_of(cls: type) -> dict[str, Any]:
    """The one behind the read-only view."""
    return gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]


def is_resumed(frame: FrameType) -> bool:
    """Whether a frame that is being entered is a generator's that has run before."""
    code = frame.f_code.co_code
    return code[frame.f_lasti] != dis.opmap["RESUME"] or bool(code[frame.f_lasti + 1])
