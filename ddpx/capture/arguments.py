"""Flattens a call's arguments. Their form selects its recordings, so their containers need no guards."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ddpx.capture import structures
from ddpx.capture.cpython import cached_by_class
from ddpx.capture.guards import Source

ARGUMENT = "argument"
tensor_kind = operator.attrgetter("__class__", "shape", "dtype", "requires_grad")


@cached_by_class
def is_container(cls: type) -> bool:
    is_data = issubclass(cls, (list, tuple, Mapping, types.SimpleNamespace)) or dataclasses.is_dataclass(cls)
    return is_data and not issubclass(cls, torch.nn.Module) and structures.can_take_apart(cls)


def named_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What their containers hold, by the expressions that reach it, such as `batch["ids"]`."""
    leaves: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    pending = list(arguments.items())[::-1]
    while pending:
        name, value = pending.pop()
        is_mapping = isinstance(value, Mapping)
        if not is_mapping and not is_container(type(value)):
            leaves[name] = value
        elif id(value) not in seen:
            seen[id(value)] = value
            (keys, attributes, slots), parts = structures.take_apart(dict(value) if is_mapping else value)
            keys = range(keys) if isinstance(keys, int) else keys
            steps = [f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in keys]
            steps += [f".{each}" for each in (*attributes, *slots)]
            pending += [(name + step, part) for step, part in zip(steps, parts, strict=True)][::-1]
    return leaves


class Arguments:
    """One for all the calls of a step, so that a recording can look up the present call's values."""

    def __init__(self, owns: Callable[[torch.Tensor], bool]) -> None:
        self._owns = owns
        self.values: list[Any] = []
        self.names: list[str] = []

    def take(self, named: Mapping[str, Any]) -> Hashable:
        """Flatten them into `values`. Return their form: their nesting, types, shapes and booleans."""
        form: list[Any] = [(*named,)]
        seen: dict[int, int] = {}
        values, self.names = self.values, list(named)
        values[:] = named.values()
        for position, value in enumerate(values):  # It grows meanwhile.
            cls: type = type(value)
            if issubclass(cls, torch.Tensor):
                form.append((tensor_kind(value), self._owns(value)))
            elif not is_container(cls):
                form.append((value if cls is bool else cls,))
            elif (first := seen.setdefault(id(value), position)) != position:
                form.append(("as", first))
            else:
                own_form, parts = structures.take_apart(value)
                form.append((cls, own_form))
                values += parts
        return tuple(form)

    def named(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values, strict=False))

    def sources(self) -> list[Source]:
        paths = {id(leaf): path for path, leaf in named_leaves(self.named()).items()}
        inner = [
            paths.get(id(each), "a value among the arguments") for each in self.values[len(self.names) :]
        ]
        return [
            Source((ARGUMENT, position), name, functools.partial(self.values.__getitem__, position))
            for position, name in enumerate([*self.names, *inner])
        ]
