"""Account for a call before it is made. A callee written in Python is followed, and needs nothing here."""

import abc
import collections
import contextvars
import functools
import itertools
import operator
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddpx.capture import cpython, natives, structures
from ddpx.capture.guards import MISSING, Source, Unsupported
from ddpx.capture.natives import Category, Purity, category_of
from ddpx.capture.observer.arithmetic import PASSES, Arithmetic, Outcome
from ddpx.capture.observer.attributes import Attributes
from ddpx.capture.observer.containers import Containers
from ddpx.capture.observer.guard_builder import GuardBuilder, unwrapped
from ddpx.capture.observer.memory import Memory
from ddpx.capture.observer.scopes import Scope, scope_of

_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_SEE_ONLY_TYPES = (isinstance, issubclass, callable, super, abc._abc_instancecheck, abc._abc_subclasscheck)  # type: ignore[attr-defined]
_MOVE_ITEMS = (
    list,
    tuple,
    iter,
    zip,
    enumerate,
    reversed,
    itertools.chain,
    itertools.islice,
    collections.deque,
)
_PURE_OPERATORS = ("aten", "prims", "xla", "profiler", "_c10d_functional", "torchvision")
_PLACEHOLDER = id(getattr(functools, "Placeholder", MISSING))
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")
_FORMATS_AN_ATTRIBUTE = re.compile(r"\{[^}:!]*\.")


def _unknown(name: str) -> Unsupported:
    return Unsupported(f"calls {name}, which a replay would leave out. {natives.hint_for(name)}")


def _only_passes_on(function: types.FunctionType) -> bool:
    """Whether it is `torch.compile`'s wrapper around code that is followed, and that now runs as written."""
    original = vars(function).get("_torchdynamo_orig_callable")
    original = getattr(original, "__func__", original)
    return type(original) is types.FunctionType and scope_of(original.__globals__) is Scope.OBSERVED


def _answer_or_error(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Code may ask whether a stream is capturing, and catch the error of a host that has no CUDA."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return MISSING, type(error)


class Calls:
    def __init__(self, memory: Memory) -> None:
        self._memory, self._is_old = memory, memory.ages.is_old
        self.guard = guard = GuardBuilder(memory, self._as_callback)
        self.attributes, self.containers = Attributes(guard, self.call), Containers(guard)
        self.arithmetic, memory.on_hooks = Arithmetic(guard), guard.deep
        # Helpers that were handed to code that is not followed.
        self.callbacks: set[types.CodeType] = set()
        special: dict[Any, Callable[..., Any]] = {
            getattr: self._getattr,
            hasattr: self._getattr,
            setattr: lambda owner, *rest: self.special(owner, "__setattr__", *rest),
            delattr: lambda owner, name: self.special(owner, "__delattr__", name),
            vars: lambda owner: self.attributes.load(owner, "__dict__"),
            len: lambda sized: self.special(sized, "__len__") and None,
            next: self._next,
            bool: self.truth,
            id: guard.identity,
            operator.getitem: lambda holder, key: self.special(holder, "__getitem__", key),
            operator.setitem: lambda holder, *rest: self.special(holder, "__setitem__", *rest),
            operator.delitem: lambda holder, key: self.special(holder, "__delitem__", key),
            warnings.warn: self._warn,
        }
        self._special = {id(function): handler for function, handler in special.items()}

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        self.guard.specialize(function)
        cls: type = type(function := unwrapped(function))
        if cls is types.FunctionType:
            if scope_of(function.__globals__) is Scope.TRUSTED and not _only_passes_on(function):
                self._before_trusted(args, kwargs)
            return PASSES
        if cls is types.MethodType:
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if (handler := self._special.get(id(function))) is not None:
            return handler(*args)
        if cls in natives.FUNCTIONS or cls in natives.OF_NUMPY:
            return self._call_native(function, args, kwargs)
        self.guard.type_of(function)
        if type(own := self.guard.lookup(cls, "__call__")) is types.FunctionType:
            return self.call(own, (function, *args), kwargs)
        return self._call_object(function, args, kwargs)

    def special(self, owner: Any, name: str, *args: Any) -> Outcome | None:
        """Account for the special method that an operator or a statement calls."""
        self.guard.type_of(owner := unwrapped(owner))
        if (method := self.guard.lookup(type(owner), name)) is MISSING or method is None:
            self.guard.deep(owner, *args)
            return None
        return self.call(method, (owner, *args), {})

    def truth(self, value: Any = False) -> None:
        cls: type = type(value := unwrapped(value))
        if id(value) in self._memory.scalars.registers:
            self._memory.scalars.derive(bool, [value], bool(value))
        elif category_of(cls) in (Category.CONTAINER, Category.VIEW):
            self.special(value, "__len__")
        elif hasattr(cls, "__bool__") or hasattr(cls, "__len__"):
            self.guard.itself(value)
        else:
            self.guard.type_of(value)

    @staticmethod
    def advancing(iterator: Any) -> Outcome | None:
        is_followed = type(iterator) is types.GeneratorType or category_of(type(iterator)) is Category.OBJECT
        return PASSES if is_followed else None

    def _next(self, iterator: Any, *_: Any) -> Outcome | None:
        self.guard.itself(iterator)
        return self.advancing(iterator)

    def _getattr(self, owner: Any, name: str, *_: Any) -> Outcome:
        self.guard.specialize(name)
        self.attributes.load(owner, name)
        return PASSES

    def _warn(self, *args: Any) -> None:
        """Guard the filters, which decide if a warning shows. Showing it is Python, and is followed."""
        if getattr(sys.flags, "context_aware_warnings", False):  # The filters are then in a hidden variable.
            raise _unknown("warn")
        self.guard.deep(*args)
        for name in ("filters", "showwarning", "_showwarnmsg_impl"):
            self.attributes.load(warnings, name)
        self.guard.shallow(warnings.filters)

    def _before_trusted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if args and issubclass(type(args[0]), torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            name = getattr(args[0], "overloadpacket", args[0])._qualified_op_name
            if name.partition("::")[0] not in _PURE_OPERATORS or "print" in name:
                raise _unknown(name)
        self.guard.deep(*args, *kwargs.values())

    def _call_object(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        cls: type = type(function)
        if issubclass(cls, type):
            return self._construct(function, args, kwargs)
        if issubclass(cls, functools.partial):
            if _PLACEHOLDER in map(id, function.args):
                raise Unsupported("calls a `partial` that has a `Placeholder`. Use a lambda")
            self.guard.shallow(function.keywords)
            return self.call(function.func, (*function.args, *args), function.keywords | kwargs)
        if cls is staticmethod:
            return self.call(function.__func__, args, kwargs)
        if cls is natives.CACHE:
            return self._call_cache(function, args, kwargs)
        if issubclass(cls, weakref.ref):
            if self._is_old(function):
                self._memory.read(Source((id(function), "()"), "a weak reference", function))
            return None
        if cls is operator.itemgetter:
            for key in function.__reduce__()[1]:
                self.special(args[0], "__getitem__", key)
            return PASSES
        if cls is operator.attrgetter and not any("." in name for name in function.__reduce__()[1]):
            for name in function.__reduce__()[1]:
                self.attributes.load(args[0], name)
            return PASSES
        raise _unknown(getattr(function, "__qualname__", f"a {cls.__name__}"))

    def _construct(self, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        base, given = cpython.native_base(cls), (*args, *kwargs.values())
        if base is type and len(args) != 1:
            raise Unsupported("makes a class. Do that once, outside the step")
        if base is type or base is super:
            self._see_types(given)
            return None
        if natives.purity_of(base) is not Purity.PURE:
            raise _unknown(base.__name__)
        makers = [self.guard.lookup(cls, name) for name in ("__new__", "__init__")]
        makers = [getattr(maker, "__func__", maker) for maker in makers]
        in_python = [maker for maker in makers if type(maker) is types.FunctionType]
        for maker in in_python:
            self.call(maker, args, kwargs)
        if in_python and (
            base is object or category_of(cls) is Category.CONTAINER or type(makers[0]) is types.FunctionType
        ):
            return PASSES
        if base is functools.partial and args and issubclass(type(args[0]), functools.partial):
            self.guard.shallow(args[0].keywords)  # The new one copies them.
        if base in (functools.partial, types.MethodType):
            return None
        if issubclass(base, dict | types.SimpleNamespace) and all(
            issubclass(type(each), dict) for each in args
        ):
            self._move(args)
            return None
        return self._call_pure(base, args, kwargs)

    def _see_types(self, values: Sequence[Any]) -> None:
        for value in values:
            self.guard.type_of(value)

    def _move(self, iterables: Sequence[Any]) -> None:
        for iterable in iterables:
            self.guard.shallow(iterable)

    def _call_pure(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        if function in _SEE_ONLY_TYPES:
            self._see_types(args)
            return None
        if function in _MOVE_ITEMS and not (function is iter and len(args) > 1):
            self._move([*args, *kwargs.values()])
            return None
        if function.__name__.startswith(("heap", "insort", "_heap")) or function in natives.IN_PLACE:
            self._changing(args[0])
        return self.arithmetic.call(function, args, kwargs)

    def _changing(self, value: Any) -> None:
        if category_of(type(value)) is Category.CONTAINER and self._is_old(value):
            self._memory.rewrite(value)

    def _call_native(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        if type(function) in natives.OF_NUMPY:
            return self.arithmetic.call(function, args, kwargs)
        if type(function) in _UNBOUND:
            return self._call_method(function, args[0], args[1:], kwargs)
        if (receiver := natives.receiver_of(function)) is not None:
            return self._call_method(function, receiver, args, kwargs)
        if (purity := natives.purity_of(function)) is Purity.UNKNOWN:
            raise _unknown(
                f"{natives.module_of(function)}.{function.__name__}".lstrip("_.").removeprefix("builtins.")
            )
        if purity is Purity.GETTER and all(map(self._is_lasting, (*args, *kwargs.values()))):
            self._ask_again(function, args, kwargs)
        return self._call_pure(function, args, kwargs)

    def _is_lasting(self, value: Any) -> bool:
        category = category_of(type(value))
        if type(value) is tuple:
            return all(map(self._is_lasting, value))
        return category is Category.ATOM or (
            category in (Category.OBJECT, Category.FUNCTION) and self._is_old(value)
        )

    def _ask_again(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], answer: Any = MISSING
    ) -> None:
        given = (
            tuple(repr(each) if category_of(type(each)) is Category.ATOM else each for each in args),
            *kwargs.items(),
        )
        get = functools.partial(_answer_or_error, function, *args, **kwargs)
        self._memory.read(Source((id(function), given), f"{function.__name__}()", get), answer)

    def _call_cache(self, cached: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome:
        self.guard.deep(*args, *kwargs.values())
        misses, is_lasting = cached.cache_info().misses, all(map(self._is_lasting, (*args, *kwargs.values())))

        def after(result: Any) -> Any:
            if not is_lasting or cached.cache_info().misses != misses or result is MISSING:
                raise Unsupported(f"calls {cached.__name__} with arguments that its cache does not hold")
            self._ask_again(cached, args, kwargs, result)
            return result

        return Outcome(after)

    def _call_method(
        self, method: Any, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Outcome | None:
        name, category = method.__name__, category_of(type(owner))
        if name in ("__getattribute__", "__setattr__", "__delattr__"):
            self.guard.specialize(args[0])
            access = self.attributes.load_natively if name[2] == "g" else self.attributes.store_natively
            access(owner, *args)
            return PASSES
        if name in natives.IMPURE_NAMES:
            raise _unknown(name)
        if isinstance(owner, type):
            return self._call_on_class(name, owner, args, kwargs)
        if category is Category.CONTAINER:
            self.containers.call(name, owner, args)
            if name == "sort":
                self.guard.deep(*kwargs.values())
            return PASSES if name in ("__getitem__", "get") else None
        if type(owner) is types.MappingProxyType:
            return self.call(getattr(self.guard.behind_view(owner), name), args, kwargs)
        if category is Category.FROZEN and name in ("__getitem__", "__len__", "__iter__"):
            self.guard.deep(*args)
            return None
        if category is Category.TENSOR and name == "requires_grad_":
            self.attributes.store_natively(owner, "requires_grad", None)
        if type(owner) is contextvars.ContextVar:  # The step must leave it as it was.
            self._memory.read(
                Source((id(owner), "()"), f"`{owner.name}`", functools.partial(owner.get, MISSING))
            )
            return None
        if name in ("format", "format_map") and type(owner) is str and _FORMATS_AN_ATTRIBUTE.search(owner):
            raise Unsupported("formats an attribute with str.format. Use an f-string")
        if category in (Category.OBJECT, Category.FUNCTION):
            return self._call_on_object(name, owner, args, kwargs)
        if issubclass(type(owner), torch.distributed.ProcessGroup) and name not in ("rank", "size"):
            raise _unknown(name)
        return self.arithmetic.method(name, owner, args, kwargs)

    def _call_on_class(
        self, name: str, cls: type, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Outcome | None:
        self.guard.know_class(cls)
        if name == "__call__":
            return self._construct(cls, args, kwargs)
        if name in ("__instancecheck__", "__subclasscheck__") or (name == "__new__" and cls is object):
            self._see_types(args)
            return None
        if name == "__new__" and cls is tuple:
            self._move(args[1:])
            return None
        if name == "__new__" and category_of(cls) is Category.CONTAINER:
            return None
        if category_of(cls) is Category.UNKNOWN and cls.__module__ != "itertools" and name != "apply":
            raise _unknown(f"{cls.__name__}.{name}")
        self.guard.deep(*args, *kwargs.values())
        return None

    def _call_on_object(
        self, name: str, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Outcome | None:
        if name == "__call__":
            return self.call(owner, args, kwargs)
        if name in ("__get__", "__set__") and type(owner) in natives.FIELDS:
            access = self.attributes.load_natively if name == "__get__" else self.attributes.store_natively
            return access(args[0], owner.__name__, *(args[1:] if name == "__set__" else ()))
        if name == "__get__":
            return PASSES
        if type(owner) in natives.OF_NUMPY:
            return self.arithmetic.call(getattr(owner, name), args, kwargs)
        if name in _COPYING:
            for slot in structures.slots_of(type(owner)):
                self.attributes.load_natively(owner, slot)
            self.guard.shallow(self.guard.attributes_of(owner))
            return None
        is_harmless = name in ("__eq__", "__ne__", "__hash__", "__repr__", "__str__", "__format__")
        if not is_harmless and self._is_old(owner):
            raise _unknown(name)
        self.guard.deep(owner, *args, *kwargs.values())
        return None

    def _as_callback(self, function: Any) -> None:
        """Account for a function that is passed to C code, which may call it with values already guarded."""
        cls: type = type(function)
        if cls is types.FunctionType:
            self.callbacks.add(function.__code__)
        elif cls is types.MethodType or cls is staticmethod:
            self.guard.deep(function.__func__, getattr(function, "__self__", None))
        elif issubclass(cls, functools.partial):
            self.guard.deep(function.func, function.args, function.keywords)
        elif issubclass(cls, weakref.ref):
            self._call_object(function, (), {})
        elif cls is not operator.itemgetter and cls not in natives.OF_NUMPY:
            self._as_native_callback(function)

    def _as_native_callback(self, function: Any) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if type(function) not in natives.FUNCTIONS or name in natives.IMPURE_NAMES:
            raise _unknown(name)
        if type(function) in _UNBOUND:
            is_known = category_of(function.__objclass__) in (
                Category.ATOM,
                Category.FROZEN,
                Category.TENSOR,
                Category.ARRAY,
            )
        elif (receiver := natives.receiver_of(function)) is not None:
            self.guard.deep(receiver)
            if name not in ("get", "__getitem__", "__contains__"):
                self._changing(receiver)
            is_known = category_of(type(receiver)) is not Category.OBJECT or isinstance(receiver, type)
            if not is_known and name in _COPYING:
                is_known = self._call_on_object(name, receiver, (), {}) is None
        else:
            is_special = id(function) in self._special and function not in (len, next, id, operator.getitem)
            is_known = natives.purity_of(function) is Purity.PURE and not is_special
        if not is_known or "attr" in name:
            raise Unsupported(f"hands {name} to other code to call. Call it in a loop or a lambda")
