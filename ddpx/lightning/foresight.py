"""Tell from a hook's code what it may do, for choices that must be made before it runs."""

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ddpx.host.frames import is_machinery

_MOST_CALLS_DEEP = 4


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names(constant)


def _functions(value: Any, most_items: int = 0) -> list[Any]:
    if isinstance(value, nn.Module):
        return [type(value).forward]
    if isinstance(value, functools.partial):
        return [value.func]
    if type(value) in (list, tuple, dict) and len(value) <= most_items:
        return list(value.values() if isinstance(value, dict) else value)
    return list(vars(value).values()) if isinstance(value, type) else [value]


def _member(owner: Any, name: str) -> Any:
    layers = owner._modules if isinstance(owner, nn.Module) else {}
    return layers.get(name) if name in layers else inspect.getattr_static(owner, name, None)


def mentions(owners: Iterable[Any], hooks: Iterable[str], wanted: set[str], most_items: int = 0) -> bool:
    """Whether one of `wanted` is named by one of these methods, or by a helper that they reach by name.

    Every function in a list or a dictionary of up to `most_items` counts as reached with it.
    """
    known, seen = {id(owner): owner for owner in owners}, set()
    level = [each for owner in known.values() for hook in hooks for each in _functions(_member(owner, hook))]
    for _ in range(_MOST_CALLS_DEEP):
        functions = [inspect.unwrap(getattr(each, "__func__", each)) for each in level if _is_function(each)]
        level = []
        for function in functions:
            code = getattr(function, "__code__", None)
            if code is None or code in seen or is_machinery(code.co_filename):
                continue
            seen.add(code)
            if wanted & (names := set(_names(code))):
                return True
            found = [function.__globals__.get(name) for name in names]
            found += inspect.getclosurevars(function).nonlocals.values()
            for _ in range(2):  # As in `self.evaluator.finish`.
                known |= {id(each): each for each in found if each is not None and not _is_function(each)}
                found += [_member(owner, name) for owner in list(known.values()) for name in names]
            level += [each for value in found for each in _functions(value, most_items)]
    return False


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | staticmethod | classmethod)
