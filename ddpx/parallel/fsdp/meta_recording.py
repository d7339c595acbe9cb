"""Record what constructors do to tensors under `torch.device("meta")`, to do it again with real memory."""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ddpx.parallel.fsdp.probe import written_by
from ddpx.patches import Changes, Span, patch

aten = torch.ops.aten
_WITHOUT_VALUES = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty}
_COPIES = {aten.clone, aten._to_copy}
# A record does not keep a real tensor alive that is larger.
_MOST_KEPT = 2**16
# For a meta storage: the step that last wrote to it, and which of that step's tensors it is.
_latest = WeakIdKeyDictionary()
# A parameter's storage, which it no longer has after a conversion such as `module.half()`.
_storage_of = WeakIdKeyDictionary()


class NotRecorded(Exception):
    """The values depend on a tensor that was not made under `torch.device("meta")`."""


@dataclass(eq=False)
class Operation:
    """An operator's call, with a `Value` for each meta tensor. It gives those written, then new ones."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    written: list["Value"]
    # Whether one of torch's own layers made it, and not the model's code.
    is_stock: bool

    @property
    def kind(self) -> Any:
        return getattr(self.operator, "overloadpacket", None)


@dataclass(frozen=True, eq=False)
class Value:
    """A meta tensor at one moment."""

    step: Operation | None
    index: int
    layout: tuple[Any, ...]

    def history(self) -> Iterator[Operation]:
        """From the latest write back to the step that made the storage."""
        value = self
        while (step := value.step) is not None:
            yield step
            if value.index >= len(step.written):
                return
            value = step.written[value.index]

    def copied_from(self) -> "Value | None":
        *_, first = [None, *self.history()]
        is_copy = first is not None and first.kind in _COPIES and isinstance(first.args[0], Value)
        return first.args[0] if first and is_copy else None

    def steps_that_give_values(self) -> list[Operation]:
        source = self.copied_from()
        own = [step for step in self.history() if step.kind not in _WITHOUT_VALUES]
        return own if source is None else own[:-1] + source.steps_that_give_values()


def value_of(tensor: Tensor) -> Value:
    storage = tensor.untyped_storage()
    step, index = _latest.get(storage) or _latest.get(_storage_of.get(tensor, storage), (None, 0))
    return Value(step, index, (tensor.shape, tensor.stride(), tensor.storage_offset()))


class Rerun:
    """Gives values on the CPU. A random step draws the same numbers for all that depends on it."""

    def __init__(self) -> None:
        self._seeds: dict[Operation, int] = {}

    def __call__(self, value: Value) -> Tensor:
        return self._compute(value, {})

    def _compute(self, value: Value, done: dict[Operation | None, list[Tensor]]) -> Tensor:
        if value.step is None:
            raise NotRecorded
        if value.step not in done:
            done[value.step] = self._run(value.step, done)
        return done[value.step][value.index].as_strided(*value.layout)

    def _run(self, step: Operation, done: dict[Operation | None, list[Tensor]]) -> list[Tensor]:
        leaves = [each for each in tree_leaves((step.args, step.kwargs)) if isinstance(each, Value)]
        real = {each: self._compute(each, done) for each in leaves}
        args, kwargs = tree_map_only(Value, real.__getitem__, (step.args, step.kwargs))
        kwargs |= {name: to for name, to in (("device", "cpu"), ("generator", None)) if name in kwargs}
        for each in step.written:
            done.pop(each.step, None)
        if step not in self._seeds:
            self._seeds[step] = int(torch.randint(2**62, (), device="cpu"))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seeds[step])
            result = step.operator(*args, **kwargs)
        return [*(real[each] for each in step.written), *_tensors(result)]


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _is_plain_meta(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and tensor.layout == torch.strided


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each with the name of its module, the nearest first."""
    return (
        (frame.f_globals.get("__name__", ""), frame) for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _is_in_a_torch_layer() -> bool:
    runs_others_code = ("torch.nn.modules.module", "torch.nn.modules.container")
    return any(
        name.startswith("torch.nn.modules.") and name not in runs_others_code for name, _ in _callers()
    )


def _record_skipped_initializer(tensor: Tensor) -> None:
    """In later versions of torch, `trunc_normal_` and others return at once from a meta tensor."""
    name, frame = next(each for each in _callers() if each[0] != __name__)
    if name == "torch.nn.init":
        code = frame.f_code
        arguments = {each: frame.f_locals[each] for each in code.co_varnames[: code.co_argcount]}
        _record(frame.f_globals[code.co_name], (), arguments, [tensor], None)


def _record(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor], result: Any) -> None:
    def kept(tensor: Tensor) -> Any:
        if _is_plain_meta(tensor):
            return value_of(tensor)
        is_small = type(tensor) is Tensor and tensor.is_cpu and tensor.numel() <= _MOST_KEPT
        return tensor.detach().clone() if is_small else Value(None, 0, ())

    made = [*written, *_tensors(result)]
    if made and all(map(_is_plain_meta, made)):
        values = {id(each): kept(each) for each in _tensors((args, kwargs))}
        args, kwargs = tree_map_only(Tensor, lambda each: values[id(each)], (args, kwargs))
        step = Operation(
            operator, args, kwargs, [values[id(each)] for each in written], _is_in_a_torch_layer()
        )
        for index, tensor in enumerate(written or made):
            _latest[tensor.untyped_storage()] = step, index


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            _record(func, args, kwargs, written_by(func, args, kwargs), result)
        return result


@patch(
    'A record of operators under `torch.device("meta")`',
    Span.PROCESS,
    "A model is built before ddpx sees it, and would lose the values that its constructor set",
)
def recording(changes: Changes) -> None:
    context = sys.modules["torch.utils._device"].DeviceContext  # Its import is still under way.
    stock = context.__torch_function__

    def call(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.device.type != "meta" or isinstance(func, torch._ops.HigherOrderOperator):
            return stock(self, func, types, args, kwargs)
        if args and type(args[0]) is nn.Parameter and _is_plain_meta(args[0]):
            _storage_of[args[0]] = args[0].untyped_storage()
        if func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            _record_skipped_initializer(args[0])
        with _Recorder():
            result = stock(self, func, types, args, kwargs)
        if func in (torch.tensor, torch.as_tensor) and not _tensors(args):  # No operator sees their numbers.
            _record(func, args, {**(kwargs or {}), "device": "meta"}, [], result)
        return result

    changes.set(context, "__torch_function__", call)
