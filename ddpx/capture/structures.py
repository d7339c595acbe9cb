"""Take a container or a plain object apart, and put one together, without running any code of its class."""

import collections
import types
from collections.abc import Iterable
from typing import Any

from ddpx.capture.cpython import cached_by_class, native_base

_WITH_ITEMS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
_BASES = (object, types.SimpleNamespace, *_WITH_ITEMS)
# The keys of its items or their number, and the names of its attributes and of its slots.
Form = tuple[Any, tuple[str, ...], tuple[str, ...]]


def can_take_apart(cls: type) -> bool:
    return (
        native_base(cls) in _BASES
        or cls.__base__ is tuple
        or (issubclass(cls, tuple) and not cls.__dictoffset__)
    )


@cached_by_class
def slots_of(cls: type) -> dict[str, Any]:
    parts = [
        each for each in reversed(cls.__mro__) if "__slots__" in vars(each) or each is collections.defaultdict
    ]
    return {
        name: field
        for each in parts
        for name, field in vars(each).items()
        if type(field) is types.MemberDescriptorType
    }


def attributes_of(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def members(container: Any) -> list[Any]:
    """A container's items, or a dictionary's keys."""
    return list(native_base(type(container)).__iter__(container))


def take_apart(value: Any) -> tuple[Form, list[Any]]:
    cls, attributes, slots = type(value), attributes_of(value), {}
    items = members(value) if issubclass(cls, (tuple, *_WITH_ITEMS)) else []
    keys: Any = len(items)
    if issubclass(cls, dict):
        keys, items = tuple(items), [dict.__getitem__(value, key) for key in items]
    for name, field in slots_of(cls).items():
        try:
            slots[name] = field.__get__(value)
        except AttributeError:
            continue
    return (keys, tuple(attributes), tuple(slots)), [*items, *attributes.values(), *slots.values()]


def refill(container: Any, keys: Any, *items: Any) -> None:
    base: Any = native_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(container, key, item)
    else:
        extend(container, *items)


def extend(container: Any, *items: Iterable[Any]) -> None:
    base: Any = native_base(type(container))
    (base.update if base is set else base.extend)(container, items)


def fill(value: Any, form: Form, *parts: Any) -> Any:
    keys, attributes, slots = form
    count = keys if type(keys) is int else len(keys)
    if issubclass(type(value), _WITH_ITEMS):
        refill(value, keys, *parts[:count])
    refill(attributes_of(value), attributes, *parts[count : count + len(attributes)])
    for name, part in zip(slots, parts[count + len(attributes) :], strict=True):
        slots_of(type(value))[name].__set__(value, part)
    return value


def put_together(cls: Any, form: Form, *parts: Any) -> Any:
    base: Any = native_base(cls)
    return fill(
        base.__new__(cls, parts[: form[0]]) if issubclass(cls, tuple) else base.__new__(cls), form, *parts
    )
