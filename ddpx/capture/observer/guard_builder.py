"""Builds the guards for a value that is passed to C code, which may read any part of it unobserved."""

import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ddpx.capture import cpython, structures
from ddpx.capture.guards import MISSING, Source, Unsupported
from ddpx.capture.natives import Category, category_of, hint_for
from ddpx.capture.observer.memory import Memory
from ddpx.capture.observer.scopes import Scope, scope_of
from ddpx.collectives import process_group
from ddpx.wrapper_tensor import AroundField, WrapperTensor

MOST_BYTES = 2**20
# C code looks these up, beside the special methods.
_CALLED_BY_NAME = ("keys", "forward", "backward", "setup_context")
_PLAIN = frozenset([bool, int, float, str, type(None)])
# The commonest of the classes that cannot change.
_BUILT_IN = _PLAIN | {dict, list, tuple, types.FunctionType, types.MethodType, types.BuiltinFunctionType}


def unwrapped(value: Any) -> Any:
    return cpython.behind_proxy(value) if type(value) in weakref.ProxyTypes else value


def content_of(array: Any) -> tuple[Any, ...]:
    """The shape, dtype and bytes of an array or a tensor on the host."""
    if isinstance(array, np.ndarray):
        return array.shape, array.dtype, array.tobytes()
    flat = array.detach().reshape(-1).contiguous()
    data = None if array.is_meta else flat.view(torch.uint8).numpy().tobytes()
    return tuple(array.shape), array.dtype, array.requires_grad, data


class GuardBuilder:
    def __init__(self, memory: Memory, as_callback: Callable[[Any], None]) -> None:
        self.memory, self._as_callback = memory, as_callback
        self._is_old, self._scalars = memory.ages.is_old, memory.scalars
        # The arguments that are plain data on the host, by identity, until they are used.
        self.leaves: dict[int, list[Source]] = {}
        self._known: set[int] = set()
        # For each lookup that is guarded already, the class that it ended in.
        self.owners: dict[tuple[int, str, int], type | None] = {}

    def know_class(self, cls: type) -> None:
        if id(cls) in self._known or cpython.is_immutable(cls):
            return
        self._known.add(id(cls))
        memory, bases = self.memory, functools.partial(vars(type)["__mro__"].__get__, cls)
        memory.read(Source((id(cls), "__mro__"), f"the bases of {cls.__name__}", bases))
        memory.read_names_of_class(attributes := memory.dictionary_of(cls))
        for name in attributes:
            if name in _CALLED_BY_NAME or (name.startswith("__") and name.endswith("__")):
                memory.read_item(attributes, name)
        for base in (*bases()[1:], type(cls)):
            self.know_class(base)

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """Guard and return what `cls`, or a base, defines under that name."""
        if (key := (id(cls), name, id(after))) not in self.owners:
            self.owners[key] = self._find_owner(cls, name, after)
        found = MISSING if (owner := self.owners[key]) is None else owner.__dict__.get(name, MISSING)
        return found.field if type(found) is AroundField else found

    def _find_owner(self, cls: type, name: str, after: type | None) -> type | None:
        self.know_class(cls)
        bases = cls.__mro__
        for base in bases if after is None else bases[bases.index(after) + 1 :]:
            if name in base.__dict__:
                if not cpython.is_immutable(base):
                    self.memory.read_item(self.memory.dictionary_of(base), name)
                return base
        return None

    def type_of(self, value: Any) -> None:
        if id(value) in self._known or type(value) in _BUILT_IN:
            return
        cls: type = type(value := unwrapped(value))
        if issubclass(cls, type):
            self.know_class(value)
        elif not cpython.is_immutable(cls) and id(value) not in self._known:
            self.know_class(cls)
            if category_of(cls) is not Category.TENSOR and self._is_old(value):
                self._known.add(id(value))
                get = functools.partial(type, value)
                self.memory.read(Source((id(value), "__class__"), f"the class of a {cls.__name__}", get))

    def specialize(self, value: Any) -> None:
        """If it is a plain argument or a dynamic scalar, replay only while it has this value."""
        self._scalars.specialize(value)
        for source in self.leaves.pop(id(value), ()):
            self.memory.read(source)

    def identity(self, value: Any) -> None:
        self.specialize(value)
        if self.memory.is_device_tensor(value):
            self.memory.specialize(value)
        elif (source := self.memory.argument_containers.get(id(value))) is not None:
            self.memory.guards.append((source, value))

    def itself(self, value: Any) -> None:
        """Guard the value, but not the objects that it holds."""
        self.specialize(value)
        if type(value) in _PLAIN:
            return
        self.type_of(value := unwrapped(value))
        category = category_of(cls := type(value))
        if self.memory.is_device_tensor(value):
            self.memory.use_tensor(value)
        elif issubclass(cls, WrapperTensor):
            self.memory.use_wrapper(value)
        elif category in (Category.TENSOR, Category.ARRAY) and self._is_old(value):
            self._on_the_host(value)
        elif category is Category.UNKNOWN and self._is_old(value):
            name = cpython.native_base(cls).__name__
            raise Unsupported(f"uses a {name}, whose state ddpx cannot see. {hint_for(name)}")
        elif issubclass(cls, dist.ProcessGroup) and dist.get_backend(value) != process_group.NAME:
            raise Unsupported("uses a process group that is not ddpx's. Leave out its `backend`")

    def _on_the_host(self, array: Any) -> None:
        holds_objects = isinstance(array, np.ndarray) and array.dtype.hasobject
        if holds_objects or array.nbytes > MOST_BYTES or getattr(array, "requires_grad", False):
            raise Unsupported(
                "uses a host array that is over 1 MB, or is not plain data. Move it to the device"
            )
        if isinstance(array, np.ndarray):
            self.memory.arrays.append(array)
        self.memory.read(
            Source((id(array), "data"), "an array on the host", functools.partial(content_of, array))
        )

    def shallow(self, value: Any) -> None:
        """Guard the value and which items it holds, for C code that moves items and looks into none."""
        self.itself(value)
        category = category_of(type(value := unwrapped(value)))
        if category is Category.CONTAINER and self._is_old(value):
            self.memory.contents(value)
        elif category is Category.VIEW:
            self.shallow(self.behind_view(value))

    def behind_view(self, view: Any) -> Any:
        (shown,) = gc.get_referents(view)
        return shown

    def deep(self, *values: Any) -> None:
        """Guard the values and all that C code can reach through them."""
        waiting, seen = list(values), {}
        while waiting:
            if type(value := waiting.pop()) in _PLAIN:
                self.specialize(value)
            elif _declares_its_state(type(value)):
                self.itself(value)
            elif id(value) not in seen:
                seen[id(value)] = value
                self.shallow(value)
                waiting += self._parts(unwrapped(value))

    def _parts(self, value: Any) -> list[Any]:
        category = category_of(cls := type(value))
        if category is Category.CONTAINER or issubclass(cls, tuple | frozenset):
            return [*structures.members(value), *(dict.values(value) if issubclass(cls, dict) else ())]
        if category is Category.FUNCTION:
            self._as_callback(value)
        elif issubclass(cls, types.SimpleNamespace):
            return [self.attributes_of(value) or vars(value)]
        elif category in (Category.VIEW, Category.FROZEN) or _is_native_iterator(cls):
            return [each for each in gc.get_referents(value) if not _is_native_counter(each)]
        return []

    def attributes_of(self, owner: Any) -> dict[str, Any] | None:
        """Guard and return the owner's `__dict__`, unless the step has made it."""
        base: Any = cpython.native_base(type(owner))
        get = functools.partial(base.__getattribute__, owner, "__dict__")
        try:
            attributes = get()
        except AttributeError:
            return None
        if self._is_old(owner):
            self.memory.read(
                Source((id(owner), "__dict__"), f"the attributes of a {type(owner).__name__}", get)
            )
        elif not self.memory.ages.is_known_as_old(attributes):
            self.memory.ages.new.add(id(attributes))
            return None
        return attributes


def _declares_its_state(cls: type) -> bool:
    """Whether it is a lazy dictionary of ddpx's, such as the Trainer's results, which guard themselves."""
    return (
        issubclass(cls, dict)
        and cls.__module__.startswith("ddpx.")
        and scope_of(vars(sys.modules[cls.__module__])) is Scope.TRUSTED
    )


def _is_native_iterator(cls: type) -> bool:
    is_known = cls.__module__ in ("builtins", "itertools", "collections", "_collections")
    return (
        is_known
        and cls is not types.GeneratorType
        and hasattr(cls, "__next__")
        and category_of(cls) is Category.UNKNOWN
    )


def _is_native_counter(value: Any) -> bool:
    """An iterator over a range or a string, inside a new iterator. The collector cannot tell its age."""
    return _is_native_iterator(type(value)) and not gc.is_tracked(value)
