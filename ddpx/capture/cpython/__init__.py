"""Reads what CPython keeps hidden: a dictionary's version, a proxy's referent, a class's layout.

Each version's offsets and opcodes are in a file of its own. Nothing here that uses an offset may run unless
`self_test.failure()` is None, since a wrong offset is a crash.
"""

import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ddpx.capture.cpython.py311 import Python311
from ddpx.capture.cpython.py312 import Python312
from ddpx.capture.cpython.py313 import Python313
from ddpx.capture.cpython.py314 import Python314

T = TypeVar("T")
VERSIONS = {(3, 11): Python311, (3, 12): Python312, (3, 13): Python313, (3, 14): Python314}
PYTHON = VERSIONS.get(sys.version_info[:2], Python314)()
# Both are part of the stable ABI.
_TRAVERSE_SLOT, _IMMUTABLE_FLAG = 71, 1 << 8

word_at = ctypes.c_ssize_t.from_address
_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def version_of(dictionary: dict[Any, Any]) -> ctypes.c_ssize_t | None:
    """A word that changes whenever the dictionary does, if it has one. Keep the dictionary alive."""
    offset = PYTHON.version_offset(dictionary)
    return None if offset is None else word_at(id(dictionary) + offset)


def behind_proxy(proxy: Any) -> Any:
    return ctypes.py_object.from_address(id(proxy) + PYTHON.REFERENT).value


def unique_copy(number: Any) -> Any:
    """An equal number of the same type, whose identity nothing shares: not even if it is a small integer."""
    if type(number) is not int:
        return operator.mul(number, 1.0)
    if abs(number) > PYTHON.SMALL_INTEGERS[-1]:
        return operator.neg(-number)
    made = operator.neg(1000)  # Any arithmetic would end at the one shared object for this value.
    ctypes.memmove(id(made) + PYTHON.INTEGER_SIZE, id(number) + PYTHON.INTEGER_SIZE, 12)
    word_at(id(made) + PYTHON.INTEGER_SIZE).value &= ~PYTHON.SMALL_INTEGER_FLAG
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
    """The real dictionary behind a class's read-only `__dict__`."""
    return gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]
