"""Getting and setting attributes, by the rules of `object.__getattribute__` and its kin."""

import types
from collections.abc import Callable
from typing import Any

import torch

from ddpx.capture.guards import MISSING, Source, Unsupported
from ddpx.capture.natives import FIELDS, IMPURE_NAMES, Category, category_of
from ddpx.capture.observer.guard_builder import GuardBuilder, unwrapped

# Their fields follow from state that C code keeps.
_OPAQUE = (Category.ATOM, Category.TENSOR, Category.ARRAY, Category.UNKNOWN)


def _is_python(function: Any) -> bool:
    return type(function) is types.FunctionType


class Attributes:
    def __init__(self, guard: GuardBuilder, call: Callable[..., Any]) -> None:
        self._guard, self._memory, self._call = guard, guard.memory, call
        self._is_old = guard.memory.ages.is_old

    def load(self, owner: Any, name: str) -> None:
        cls: type = type(owner := unwrapped(owner))
        if cls is super:
            return self.load_from_base(owner.__thisclass__, owner.__self__, name)
        self._meet(owner)
        if not _is_python(self._guard.lookup(cls, "__getattribute__")):
            self.load_natively(owner, name)
        if (fallback := self._guard.lookup(cls, "__getattr__")) is not MISSING and not _is_python(fallback):
            self._call(fallback, (owner, name), {})
        return None

    def load_from_base(self, cls: type, owner: Any, name: str) -> None:
        start = owner if isinstance(owner, type) and issubclass(owner, cls) else type(owner)
        self._through(self._guard.lookup(start, name, after=cls), owner, name)

    def load_natively(self, owner: Any, name: str) -> None:
        self._meet(owner)
        found = self._guard.lookup(cls := type(owner), name)
        if self._through(found, owner, name):
            return
        if issubclass(cls, type):
            self._guard.type_of(self._guard.lookup(owner, name))
        elif cls is types.MethodType:
            self.load(owner.__func__, name)
        elif self._memory.is_device_tensor(owner) and name not in vars(owner):
            self._absent_from_tensor(owner, name, found)
        elif (attributes := self._attributes(owner)) is not None:
            self._memory.read_item(attributes, name)
            if issubclass(cls, types.ModuleType) and name not in attributes:
                self._memory.read_item(attributes, "__getattr__")
        elif found is MISSING and category_of(cls) is Category.UNKNOWN:
            self._guard.itself(owner)

    def _meet(self, owner: Any) -> None:
        self._guard.type_of(owner)
        if category_of(type(owner)) is not Category.ATOM:
            self._guard.specialize(owner)

    def _attributes(self, owner: Any) -> dict[str, Any] | None:
        if self._memory.is_device_tensor(owner):
            if self._memory.before(owner) is None:
                return None
            self._memory.specialize(owner)
            self._memory.ages.make_old(owner)
        return self._guard.attributes_of(owner)

    def _absent_from_tensor(self, tensor: torch.Tensor, name: str, found: Any) -> None:
        """Guard that whichever tensor takes its place, such as the next batch, lacks the attribute too."""
        if (tensor_input := self._memory.use_tensor(tensor)) is not None and found is MISSING:
            get = tensor_input.source.get
            self._memory.read(
                Source((tensor_input.source.key, name), f"`{name}`", lambda: name in vars(get()))
            )

    def _through(self, descriptor: Any, owner: Any, name: str) -> bool:
        """Whether `descriptor` answers, whatever the owner's `__dict__` holds."""
        if (cls := type(descriptor)) in FIELDS:
            self._load_field(descriptor, owner, name)
            return True
        self._guard.type_of(descriptor)
        if issubclass(cls, property) and descriptor.fget is not None and not _is_python(descriptor.fget):
            self._call(descriptor.fget, (owner,), {})
        return hasattr(cls, "__set__") and hasattr(cls, "__get__")

    def _load_field(self, descriptor: Any, owner: Any, name: str) -> None:
        category = category_of(type(owner))
        if name == "__dict__" and isinstance(owner, type):
            self._memory.dictionary_of(owner)
        elif name == "__dict__":
            self._attributes(owner)
        elif name == "__class__":
            return
        elif category is Category.TENSOR and name in IMPURE_NAMES:
            raise Unsupported(f"reads a tensor's `{name}`. Do that outside the step")
        elif self._memory.is_device_tensor(owner):
            if self._memory.use_tensor(owner) is not None and name in ("grad", "_grad", "_base"):
                self._memory.specialize(owner)
                self._memory.read(self._field(owner, descriptor, name))
        elif category in _OPAQUE and not _is_slot(descriptor):
            self._guard.itself(owner)
        elif type(owner) is not types.MethodType and self._is_old(owner):
            self._memory.read(self._field(owner, descriptor, name))

    def _field(self, owner: Any, descriptor: Any, name: str) -> Source:
        is_gradient = name in ("grad", "_grad") and isinstance(owner, torch.Tensor)
        return self._memory.gradient(owner) if is_gradient else self._memory.field(owner, descriptor)

    def store_natively(self, owner: Any, name: str, value: Any = MISSING) -> None:
        """Account for `object.__setattr__`, or with no `value` for `object.__delattr__`."""
        self._meet(owner)
        descriptor = self._guard.lookup(cls := type(owner), name)
        if type(descriptor) in FIELDS:
            self._store_field(descriptor, owner, name, value)
        elif hasattr(type(descriptor), "__set__"):
            self._guard.type_of(descriptor)
            if isinstance(descriptor, property) and descriptor.fset and not _is_python(descriptor.fset):
                self._call(descriptor.fset, (owner, value), {})
        elif issubclass(cls, type):
            if value is MISSING:
                raise Unsupported(f"deletes `{name}` from a class. Set it to None")
            self._guard.know_class(owner)
            self._guard.owners.clear()
            self._memory.write_item(self._memory.dictionary_of(owner), name)
        elif (attributes := self._attributes(owner)) is not None:
            if value is MISSING:
                self._memory.rewrite(attributes)
            else:
                self._memory.write_item(attributes, name)

    def _store_field(self, descriptor: Any, owner: Any, name: str, value: Any) -> None:
        category = category_of(type(owner))
        if category in (Category.TENSOR, Category.ARRAY, Category.UNKNOWN):
            self._guard.deep(owner, value)
        is_on_device = self._memory.is_device_tensor(owner)
        if not (self._memory.before(owner) is not None if is_on_device else self._is_old(owner)):
            return
        if name in ("__dict__", "__class__") or value is MISSING:
            raise Unsupported(f"replaces or deletes an object's `{name}`. Do that outside the step")
        if is_on_device:
            self._memory.specialize(owner)
        if not (is_on_device and name == "data"):  # The launch sees that for itself.
            self._memory.write(self._field(owner, descriptor, name))


def _is_slot(descriptor: Any) -> bool:
    return "__slots__" in vars(descriptor.__objclass__)
