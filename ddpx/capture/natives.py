"""The types and functions written in C that are known. Any other keeps its step from being replayed."""

import collections
import contextvars
import enum
import functools
import operator
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from ddpx.capture.cpython import cached_by_class, native_base


class Category(enum.Enum):
    """How the instances of a class keep their state, which decides how they are guarded."""

    # It never changes, and holds nothing that does.
    ATOM = enum.auto()
    # All its state is in attributes.
    OBJECT = enum.auto()
    CONTAINER = enum.auto()
    # It always holds the same objects.
    FROZEN = enum.auto()
    # It shows a container.
    VIEW = enum.auto()
    FUNCTION = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    UNKNOWN = enum.auto()


FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
CACHE = type(functools.cache(len))
OF_NUMPY = (np.ufunc, type(np.sum))
_CHANGING = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift concat"
IN_PLACE = frozenset(getattr(operator, f"__i{name}__") for name in _CHANGING.split())
_BASES: dict[Category, tuple[Any, ...]] = {
    Category.ATOM: (
        *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range),
        *(types.CodeType, types.GenericAlias, types.UnionType, re.Pattern, re.Match, np.generic, np.dtype),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    ),
    Category.CONTAINER: (dict, list, set, collections.deque),
    Category.FROZEN: (tuple, frozenset, slice),
    Category.VIEW: (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    Category.FUNCTION: (
        *(*FUNCTIONS, *OF_NUMPY, CACHE, types.FunctionType, types.MethodType, functools.partial),
        *(staticmethod, operator.attrgetter, operator.itemgetter, weakref.ref),
    ),
    Category.OBJECT: (
        *(
            *FIELDS,
            type,
            types.ModuleType,
            types.SimpleNamespace,
            types.CellType,
            property,
            classmethod,
            super,
        ),
        *(
            BaseException,
            threading.local,
            contextvars.ContextVar,
            type(vars(collections.namedtuple("_", "a"))["a"]),
        ),
    ),
    Category.TENSOR: (torch._C.TensorBase,),
    Category.ARRAY: (np.ndarray,),
}
_OF_TORCH_WITHOUT_STATE = ("ProcessGroup", "ReduceOp")


@cached_by_class
def category_of(cls: type) -> Category:
    base = native_base(cls)
    if base is object or (base.__module__, base.__name__) == ("typing", "Generic"):
        return Category.OBJECT
    is_a_name = "__entries" in vars(base) or base.__name__ in _OF_TORCH_WITHOUT_STATE
    if is_a_name and base.__module__.startswith("torch"):
        return Category.ATOM
    return next((category for category, bases in _BASES.items() if issubclass(base, bases)), Category.UNKNOWN)


_PURE_MODULES = """
    builtins math cmath operator _operator itertools functools _functools collections _collections _abc
    _heapq _bisect _struct _typing typing _string _weakref weakref _sre re types
    unicodedata torch._C._nn torch._C._linalg torch._C._fft torch._C._special
"""
_IMPURE = """
    print open input exec eval breakpoint globals locals dir __import__ __build_class__ memoryview
    methodcaller getweakrefs getweakrefcount _abc_register call
    from_file _print fromfile fromregex tofile dump datetime64 __subclasses__
    data_ptr storage_offset is_set_to untyped_storage _typed_storage _version _cdata share_memory_ retain_grad
"""
_PURE = """
    sys.exc_info sys.exception sys.intern posix.fspath torch._C._log_api_usage_once torch._C._parse_to
    torch._C._disabled_torch_function_impl torch._C._disabled_torch_dispatch_impl torch._C._infer_size
    torch._C._group_tensors_by_device_and_dtype torch._C.DisableTorchFunction
    torch._C.DisableTorchFunctionSubclass
"""
_GETTERS = "sys.getrecursionlimit sys.getfilesystemencoding posix.getpid _thread.get_ident"
_OF_TORCH = re.compile(r"torch(_xla)?(\.|$)|_XLAC")
_TORCH_GETTER = re.compile(r"(^|_)(is|get|has|are)[_A-Z]")
# Those of `global_state.settings`, and the function mode that ddpx itself enters.
_TORCH_SETTING = re.compile("autocast|grad_enabled|torch_function|_sdp|default_dtype")
_PURE_MODULES_SET, IMPURE_NAMES, _PURE_SET, _GETTERS_SET = (
    frozenset(names.split()) for names in (_PURE_MODULES, _IMPURE, _PURE, _GETTERS)
)


class Purity(enum.Enum):
    # Its result follows from its arguments and from torch's settings.
    PURE = enum.auto()
    # It changes nothing, so it can be asked again before each replay.
    GETTER = enum.auto()
    UNKNOWN = enum.auto()


def module_of(function: Any) -> str:
    return function.__module__ or getattr(function.__self__, "__name__", "")


@functools.lru_cache(4096)
def purity_of(function: Any) -> Purity:
    """What calling a module's function, or a class, may depend on."""
    module, name = module_of(function), function.__name__
    if name in IMPURE_NAMES or module.startswith("numpy.random"):
        return Purity.UNKNOWN
    is_known = module in _PURE_MODULES_SET or module.startswith("numpy") or f"{module}.{name}" in _PURE_SET
    if is_known or is_torch_operator(function):
        return Purity.PURE
    if isinstance(function, type):
        return Purity.UNKNOWN if category_of(function) is Category.UNKNOWN else Purity.PURE
    if _OF_TORCH.match(module) and _TORCH_SETTING.search(name):
        return Purity.PURE
    is_getter = _OF_TORCH.match(module) and _TORCH_GETTER.search(name)
    return Purity.GETTER if is_getter or f"{module}.{name}" in _GETTERS_SET else Purity.UNKNOWN


def is_torch_operator(function: Any) -> bool:
    return function.__qualname__.startswith(("_VariableFunctionsClass.", "TensorBase._make_subclass"))


def receiver_of(function: Any) -> Any:
    """What a method written in C is bound to. None for a function."""
    receiver = getattr(function, "__self__", None)
    is_record = type(receiver).__name__.startswith(("PyCapsule", "pybind11_detail_function_record"))
    return None if is_record or type(receiver) is types.ModuleType else receiver


_HINTS = {
    "print|write": "Print in a hook outside the step",
    "time|perf_counter|monotonic": "Read the clock outside the step",
    "[Rr]andom|Generator|rand": "Draw on the device, or in the loader",
    "iterator|generator|cycle|count": "Take the next item outside the step, and pass it in",
}


def hint_for(name: str) -> str:
    otherwise = "Do that outside the step, and pass the result in as a tensor"
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, name)), otherwise)
