"""Tell from a hook's code whether it may gather, for choices that must be made before it runs."""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ddpx.host.frames import is_machinery

_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_tensor"}
_MOST_CALLS_DEEP = 4


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names(constant)


def _functions(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [type(value).forward]
    return list(vars(value).values()) if isinstance(value, type) else [value]


def _member(owner: Any, name: str) -> Any:
    layers = owner._modules if isinstance(owner, nn.Module) else {}
    return layers.get(name) if name in layers else inspect.getattr_static(owner, name, None)


def may_gather(owners: Iterable[Any], hooks: Iterable[str]) -> bool:
    """Whether a gather is named by one of these methods, or by a helper that they reach by name."""
    known = {id(owner): owner for owner in owners}
    level, seen = [_member(owner, hook) for owner in known.values() for hook in hooks], set()
    for _ in range(_MOST_CALLS_DEEP):
        functions = [inspect.unwrap(getattr(each, "__func__", each)) for each in level if _is_function(each)]
        level = []
        for function in functions:
            code = getattr(function, "__code__", None)
            if code is None or code in seen or is_machinery(code.co_filename):
                continue
            seen.add(code)
            if _GATHERS & (names := set(_names(code))):
                return True
            found = [function.__globals__.get(name) for name in names]
            found += inspect.getclosurevars(function).nonlocals.values()
            for _ in range(2):  # As in `self.evaluator.finish`.
                known |= {id(each): each for each in found if each is not None and not _is_function(each)}
                found += [_member(owner, name) for owner in list(known.values()) for name in names]
            level += [each for value in found for each in _functions(value)]
    return False


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | staticmethod | classmethod)
