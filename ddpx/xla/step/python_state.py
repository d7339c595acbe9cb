"""The Python values that a step may depend on, found by walking from its model and its function.

A snapshot is quick to compare with the present. Replay compares before every step, and a compile that
no argument explains is explained from here.
"""

import functools
import itertools
import logging
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ddpx.parallel.synchronizer import Synchronizer
from ddpx.xla import lazy
from ddpx.xla.step.arguments import PLAIN

_MAX_DEPTH = 4
_MAX_ITEMS = 256
_MODULE_FIELDS_OF_INTEREST = {"training", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"}
_MODULE_PLUMBING = set(vars(nn.Module())) - _MODULE_FIELDS_OF_INTEREST
# torchmetrics' counter and cache, which replay keeps up itself.
_METRIC_BOOKKEEPING = {"_update_count", "_computed"}
# Each of these either guards itself or cannot affect a graph.
_OPAQUE = (type, types.ModuleType, logging.Logger, torch.optim.Optimizer, Synchronizer)


class Place(NamedTuple):
    name: str
    holder: Any
    key: Any


class _Watch(NamedTuple):
    name: str
    # The attributes that lead here. Code that names none of them cannot see the value.
    route: frozenset[str]
    read: Callable[[], Any]
    value: Any
    contents: Any


def is_device_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and lazy.on_device(value)


def _contents(value: Any, depth: int = 0) -> Any:
    """Equal for values that code cannot tell apart, such as a small list and its copy."""
    if isinstance(value, PLAIN):
        return type(value), value if value == value else "nan"
    if isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEMS and depth < 2:
        items = itertools.chain.from_iterable(value.items()) if isinstance(value, dict) else value
        return type(value), [_contents(item, depth + 1) for item in items]
    return id(value)


def _in_words(value: Any) -> str:
    return repr(value)[:40] if isinstance(value, PLAIN) else f"a {type(value).__name__}"


def _difference(old: Any, new: Any) -> str:
    return "" if _in_words(old) == _in_words(new) else f" from {_in_words(old)} to {_in_words(new)}"


def _outcome(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (LookupError, ValueError) as gone:
        return gone


class PythonState:
    def __init__(self, roots: dict[str, Any], opaque: tuple[type, ...] = ()) -> None:
        self.tensor_places: list[Place] = []
        self.on_tensor: Callable[[Place], None] = self.tensor_places.append
        # Each with its count of updates when it was found.
        self.metrics: list[tuple[nn.Module, int]] = []
        # TorchScript modules, whose attributes and code are out of Python's sight.
        self.hidden: list[str] = []
        self._dictionaries: list[tuple[str, dict[Any, Any]]] = []
        self._watches: list[_Watch] = []
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._seen: dict[Any, Any] = {}
        self._opaque = (*_OPAQUE, *opaque)
        for name, root in roots.items():
            self.add(name, root)

    def add(self, name: str, root: Any) -> None:
        self._visit(name, root, frozenset(), 0)

    def add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        for name in code.co_names:
            if name in namespace and not isinstance(namespace[name], (*self._opaque, types.FunctionType)):
                self._visit_item(name, namespace, name, frozenset(), 1)

    def keep_only(self, names_in_code: set[str]) -> None:
        self._watches = [watch for watch in self._watches if watch.route <= names_in_code]
        self._reads = [watch.read for watch in self._watches]
        self._values = [watch.value for watch in self._watches]
        self._seen, self._dictionaries, self.on_tensor = {}, [], self.tensor_places.append

    def new_tensor_places(self) -> Iterator[Place]:
        """Every entry of a watched dictionary that holds a device tensor now, whatever it held before."""
        for name, holder in self._dictionaries:
            yield from (
                Place(f"{name}.{key}", holder, key) for key, item in holder.items() if is_device_tensor(item)
            )

    def changes(self) -> list[str]:
        """What differs from the snapshot, in words."""
        try:
            if self._reads and all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return []
        except (LookupError, ValueError):
            pass
        return [
            f"{watch.name} changed{_difference(watch.value, now)}"
            for watch in self._watches
            if (now := _outcome(watch.read)) is not watch.value and _contents(now) != watch.contents
        ]

    def _watch(self, name: str, route: frozenset[str], read: Callable[[], Any]) -> Any:
        value = _outcome(read)
        self._watches.append(_Watch(name, route, read, value, _contents(value)))
        return value

    def _visit_item(self, name: str, holder: Any, key: Any, route: frozenset[str], depth: int) -> None:
        value, read = holder[key], functools.partial(operator.getitem, holder, key)
        if not is_device_tensor(value):
            self._visit(name, self._watch(name, route, read), route, depth)
            return
        self.on_tensor(Place(name, holder, key))
        if isinstance(value, nn.Parameter):
            self._watch(name, frozenset(), read)
            self._watch(
                f"{name}.requires_grad", frozenset(), functools.partial(getattr, value, "requires_grad")
            )

    def _visit(self, name: str, value: Any, route: frozenset[str], depth: int) -> None:
        if isinstance(value, (*PLAIN, *self._opaque)):
            return
        # An object with two names is watched under both, since the step may know only one. Depth ends cycles.
        visit = id(value), None if isinstance(value, nn.Module) else route
        if visit in self._seen:
            return
        if depth > _MAX_DEPTH and not isinstance(value, nn.Module):
            return
        self._seen[visit] = value
        if isinstance(value, nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, torch.Tensor):
            if not lazy.on_device(value) and not value.is_inference():
                self._watch(f"the version of {name}", route, functools.partial(getattr, value, "_version"))
        elif isinstance(value, dict | list | tuple | set):
            self._visit_container(name, value, route, depth)
        elif isinstance(value, types.MethodType):
            self._visit("self", value.__self__, route, depth)
            self._visit(name, value.__func__, route, depth)
        elif isinstance(value, functools.partial):
            self._visit(name, (value.func, *value.args, *value.keywords.values()), route, depth)
        elif isinstance(value, types.FunctionType):
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                held = self._watch(variable, route, functools.partial(getattr, cell, "cell_contents"))
                self._visit(variable, held, route, depth + 1)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._visit_attributes(name, vars(value), set(), route, depth)

    def _visit_container(self, name: str, value: Any, route: frozenset[str], depth: int) -> None:
        if not isinstance(value, tuple):
            self._watch(f"len({name})", route, value.__len__)
        if len(value) > _MAX_ITEMS or isinstance(value, set):
            return
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(key, PLAIN):
                self._visit_item(f"{name}[{key!r}]", value, key, route, depth + 1)

    def _visit_attributes(
        self, name: str, attributes: dict[str, Any], skipped: set[str], route: frozenset[str], depth: int
    ) -> None:
        self._dictionaries.append((name, attributes))
        self._watch(f"the number of attributes of {name}", route, attributes.__len__)
        for key in [key for key in attributes if key not in skipped]:
            self._visit_item(f"{name}.{key}", attributes, key, route | {key}, depth + 1)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.hidden.append(name)
            return
        skipped = _MODULE_PLUMBING
        if vars(module).keys() >= _METRIC_BOOKKEEPING:
            self.metrics.append((module, vars(module)["_update_count"]))
            skipped = skipped | _METRIC_BOOKKEEPING
        self._visit_attributes(name, vars(module), skipped, frozenset(), 0)
        self._dictionaries.append((name, module._buffers))
        self._watch(f"the number of layers in {name}", frozenset(), module._modules.__len__)
        for holder in (module._parameters, module._buffers, module._modules):
            for key in holder:
                self._visit_item(f"{name}.{key}", holder, key, frozenset(), 0)
