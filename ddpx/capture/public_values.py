"""The plain, public values within reach of a step. One that has changed may explain a recompile.

Only their text is kept. A container that was kept alive would keep its tensors too, as outputs of the graph.
"""

import collections
import contextlib
import enum
import functools
import logging
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device)
_MOST_STEPS_FROM_A_MODULE, _MOST_ITEMS = 3, 256
_OPAQUE = (type, types.ModuleType, logging.Logger, torch.Tensor, torch.optim.Optimizer)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, types.FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not set yet.
                yield variable, cell.cell_contents
    elif isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if isinstance(key, PLAIN))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        if isinstance(value, nn.Module):
            attributes = attributes | dict(value._modules.items())
        yield from ((f"{name}.{key}", item) for key, item in attributes.items() if key[:1] != "_")


def public_values(roots: dict[str, Any], opaque: tuple[type, ...]) -> dict[str, str]:
    """The text of each value, by the expression that reaches it."""
    found, seen = {}, set()
    waiting = collections.deque((name, root, 0) for name, root in roots.items())
    while waiting:
        name, value, steps = waiting.popleft()
        steps = 0 if isinstance(value, nn.Module) else steps
        if isinstance(value, PLAIN):
            found[name] = repr(value)[:40]
        elif steps <= _MOST_STEPS_FROM_A_MODULE and id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, (*_OPAQUE, *opaque)):
                waiting += ((*part, steps + 1) for part in _parts(name, value))
    return found
