"""The torch calls of one trace, kept to find the line at which a later trace went another way."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SETTINGS = (bool, int, float, str, torch.dtype, type(None), type(...))
# A number given to one of these is an input of the graph.
_STEMS = "add sub mul div truediv floordiv mod eq ne lt le gt ge fill masked_fill full where tensor"
_ARITHMETIC = frozenset(prefix + stem for stem in _STEMS.split() for prefix in ("", "r", "i"))
_SLICING = ("getitem", "setitem", "narrow", "select", "roll")
_SLICING_HINT = (
    "Each offset or size is a graph: index with a tensor (x[offset + torch.arange(n)], index_copy_), "
    "pick a region with a mask and torch.where, or do this on the host, in collate_fn"
)


class _Call(NamedTuple):
    line: str
    function: Any
    settings: Any
    result: Any

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", repr(self.function))
        return (self.function.__self__.__name__ if name in ("__get__", "__set__") else name).strip("_")


def _settings_of(value: Any) -> Any:
    """The plain values in an argument. Tensors are left out, since the log must not keep them alive."""
    if isinstance(value, _SETTINGS):
        return value
    if isinstance(value, numbers.Integral):  # numpy's.
        return int(value)
    if isinstance(value, tuple | list):
        return tuple(map(_settings_of, value[:16]))
    if isinstance(value, slice):
        return slice(*_settings_of((value.start, value.stop, value.step)))
    return _Other


class _OtherType:
    def __repr__(self) -> str:
        return "…"


_Other = _OtherType()


def _in_words(settings: Any) -> str:
    if isinstance(settings, slice):
        ends = (settings.start, settings.stop, *([] if settings.step is None else [settings.step]))
        return ":".join("" if end is None else repr(end) for end in ends)
    return f"({', '.join(map(_in_words, settings))})" if isinstance(settings, tuple) else repr(settings)


class CallLog:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def note(
        self, line: Callable[[], str], function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if getattr(function, "__self__", None) is torch._C.TensorBase.grad:
            return  # The first step finds none, and that changes no graph.
        if isinstance(result, Tensor):
            kind: Any = result.shape, result.dtype, result.requires_grad
        elif function is Tensor.__setitem__ or (isinstance(result, tuple) and type(result) is not torch.Size):
            kind = None
        else:
            return
        settings = _settings_of((*args[1:], *kwargs.values()))
        self._calls.append(_Call(line(), function, settings, kind))

    @property
    def first_line(self) -> str:
        return next((call.line for call in self._calls if call.line), "the step")

    def difference_from(self, earlier: "CallLog") -> str | None:
        """The first call that may have changed the graph, and how."""
        # With no line, a call is ddpx's or Lightning's, and follows from the user's.
        before, after = ([call for call in log._calls if call.line] for log in (earlier, self))
        doubtful = None
        for was, now in zip(before, after, strict=False):
            if (was.line, was.function) != (now.line, now.function):
                other = was.name if was.line == now.line else f"{was.name} at {was.line}"
                return f"{now.line} calls {now.name}, where the step called {other}"
            if was.settings != now.settings and (now.name not in _ARITHMETIC or was.result != now.result):
                given = f"{_in_words(now.settings)}, where it gave {_in_words(was.settings)}"
                if now.name in _SLICING:
                    return f"{now.line} slices at {given.replace('gave', 'sliced at')}. {_SLICING_HINT}"
                if was.result != now.result:
                    return f"{now.line} gives {now.name} {given}"
                doubtful = doubtful or f"{now.line} gives {now.name} {given}"
            elif was.result != now.result:
                changes = [(old, new) for old, new in zip(was.result, now.result, strict=True) if old != new]
                old, new = (tuple(each) if isinstance(each, tuple) else each for each in changes[0])
                what = "requires_grad of the result" if isinstance(new, bool) else "result"
                return f"at {now.line}, the {what} of {now.name} changed from {old} to {new}"
        if extra := [*after[len(before) :], *before[len(after) :]]:
            return (
                f"{extra[0].line} {'now' if len(after) > len(before) else 'no longer'} calls {extra[0].name}"
            )
        return doubtful
