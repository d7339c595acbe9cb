"""Learn which of its arguments a torch function views or writes, before any of them is gathered.

The function runs on meta tensors, and each operator's schema says what it aliases and what it changes.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx import trace

# The view operators that lead from one tensor to another.
ViewPath = tuple[Callable[[Tensor], Tensor], ...]


@dataclass(frozen=True, eq=False)
class Alias:
    """An argument of the call, or a view of one."""

    # Among the call's tensors.
    position: int
    path: ViewPath
    outline: Tensor


@dataclass
class Findings:
    # Each operator that wrote to an argument, and where.
    writes: list[tuple[Any, Alias]] = field(default_factory=list)
    # The first operator that computes new values. The probe ends there.
    stopped_at: Any = None
    # Whether the function ran to its end. If so, its result has an `Alias` in the place of each tensor.
    is_complete: bool = False
    result: Any = None


# A step makes the same calls again and again, and a probe costs more than most of them.
_known: dict[Any, Findings] = {}
_MOST_KNOWN = 4096


def follow(path: ViewPath, tensor: Tensor) -> Tensor:
    for step in path:
        tensor = step(tensor)
    return tensor


@functools.cache
def keeps_statistics(operator: Any) -> bool:
    """Whether it writes running statistics, which batch norm's schemas do not declare."""
    return any(each.name == "running_mean" for each in operator._schema.arguments)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable and not keeps_statistics(operator):
        return []
    arguments = operator._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    if keeps_statistics(operator) and given.get("training"):
        written += [given["running_mean"], given["running_var"]]
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]


def _is_index(tensor: Tensor) -> bool:
    """Whether it is a scalar index, as in `weight[torch.tensor(1)]`, which gives a view."""
    return type(tensor) is Tensor and tensor.dim() == 0 and not tensor.is_floating_point()


class _Stop(Exception):
    pass


class _Probe(TorchDispatchMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors, self.findings = tensors, Findings()
        self.aliases: dict[int, Alias] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = self.aliases.get(id(args[0])) if args else None
        if func is torch.ops.aten.empty.memory_format and kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)
        if (
            func is torch.ops.aten._local_scalar_dense.default
            and first
            and _is_index(self.tensors[first.position])
        ):
            return follow(first.path, self.tensors[first.position]).item()
        if func.is_view and first is not None:
            return self._view(first, func, args[1:], kwargs)
        written = [
            self.aliases[id(each)] for each in written_by(func, args, kwargs) if id(each) in self.aliases
        ]
        self.findings.writes += [(func, each) for each in written]
        if written == [first]:  # An operator in place returns its first argument, so it need not run.
            return args[0]
        self.findings.stopped_at = func
        raise _Stop

    def _view(self, source: Alias, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def step(index: int | None) -> Callable[[Tensor], Tensor]:
            if index is None:
                return lambda tensor: func(tensor, *args, **kwargs)
            return lambda tensor: func(tensor, *args, **kwargs)[index]

        result = func(source.outline, *args, **kwargs)
        for index, view in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            self.aliases[id(view)] = Alias(source.position, (*source.path, step(index)), view)
        return result


def _signature(value: Any) -> Any:
    """All of an argument that the findings may depend on. Raises TypeError if that is not known."""
    if isinstance(value, Tensor) and not _is_index(value):
        with torch._C.DisableTorchFunction():
            if value.layout == torch.strided and not value.is_nested:
                return value.shape, value.stride(), value.storage_offset(), value.dtype
    if type(value) in (tuple, list, torch.Size):
        return type(value), *map(_signature, value)
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return type(value), value
    raise TypeError


def probe(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    outline_of: Callable[[Tensor], Tensor],
) -> Findings:
    """Run `func` on meta tensors, leaving the arguments alone. If it needs real memory, nothing is found."""
    try:
        key = func, _signature(args), _signature(list(kwargs.items()))
    except TypeError:
        return _run(func, args, kwargs, tensors, outline_of)
    if (findings := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        findings = _known[key] = _run(func, args, kwargs, tensors, outline_of)
    return findings


def _run(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    outline_of: Callable[[Tensor], Tensor],
) -> Findings:
    mode, positions = _Probe(tensors), itertools.count()

    def stand_in(tensor: Tensor) -> Tensor:
        outline = outline_of(tensor)
        mode.aliases[id(outline)] = Alias(next(positions), (), outline)
        return outline

    def alias(tensor: Tensor) -> Alias:
        return mode.aliases[id(tensor)]

    with trace.unobserved(), torch.inference_mode(False):
        try:
            args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
            with mode:
                result = func(*args, **kwargs)
            mode.findings.result, mode.findings.is_complete = tree_map_only(Tensor, alias, result), True
        except Exception:  # If the arguments are at fault, the real call raises the real error.
            pass
    return mode.findings
