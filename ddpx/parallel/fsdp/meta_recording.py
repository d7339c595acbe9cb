"""Record what constructors do to tensors under `torch.device("meta")`, to do it again with real memory."""

import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ddpx.parallel.fsdp import writes
from ddpx.parallel.fsdp.probe import written_by
from ddpx.patches import Changes, Span, patch
from ddpx.wrapper_tensor import storage_of

aten = torch.ops.aten
INITIALIZERS = ("reset_parameters", "_reset_parameters", "init_weights")
_WITHOUT_VALUES = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty}
_COPIES = {aten.clone, aten._to_copy}
# A record does not keep a real tensor alive that is larger.
_MOST_KEPT = 2**16
# For a meta storage: the step that last wrote to it, and which of that step's tensors it is.
_latest = WeakIdKeyDictionary()
# A parameter's storage, which it no longer has after a conversion such as `module.half()`.
_storage_of = WeakIdKeyDictionary()
# By how much a tensor's version may exceed its recorded writes, after `set_` or an assignment to `data`.
_earlier_writes = WeakIdKeyDictionary()
# For a parameter: the `_Draws` of the meta block that last used it.
_block_of = WeakIdKeyDictionary()
_has_called_init_weights = WeakIdKeyDictionary()


class NotRecorded(Exception):
    """The values depend on a tensor that was not made under `torch.device("meta")`."""


@dataclass(eq=False)
class Operation:
    """An operator's call, with a `Value` for each meta tensor. Its outputs are those written, then new."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    written: list["Value"]
    # The constructors and initializers that were running, each as its module's class and its name.
    callers: frozenset[tuple[type, str]]
    # For a draw whose seed the model's code chose: the generator's state, or the draw before this one.
    follows: "Tensor | Operation | None" = None

    @property
    def kind(self) -> Any:
        return getattr(self.operator, "overloadpacket", None)


@dataclass(frozen=True, eq=False)
class Value:
    """A meta tensor at one moment."""

    step: Operation | None
    index: int
    layout: tuple[Any, ...]

    @property
    def moment(self) -> tuple[Operation | None, int]:
        """The same for all views of the storage."""
        return self.step, self.index

    def history(self, through_copies: bool = True) -> Iterator["Value"]:
        """This value and those before it, back to the step that made the storage, or its original's."""
        value = self
        while (step := value.step) is not None:
            yield value
            if value.index < len(step.written):
                value = Value(*step.written[value.index].moment, value.layout)
            elif through_copies and step.kind in _COPIES and isinstance(step.args[0], Value):
                value = step.args[0]
            else:
                return

    def latest_in(self, module: nn.Module, methods: Collection[str]) -> "Value | None":
        """The latest value in its history that one of these methods of the module's class wrote."""
        for value in self.history():
            if value.step and any(
                name in methods and isinstance(module, kind) for kind, name in value.step.callers
            ):
                return value
        return None


def value_of(tensor: Tensor) -> Value:
    storage = tensor.untyped_storage()
    step, index = _latest.get(storage) or _latest.get(_storage_of.get(tensor, storage), (None, 0))
    return Value(step, index, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def _unrecorded_writes(tensor: Tensor) -> int:
    """Its version counts all writes. Its history has a step for each recorded one, and one that made it."""
    return tensor._version + 1 - len(list(value_of(tensor).history(through_copies=False)))


def has_unseen_writes(tensor: Tensor) -> bool:
    """A buffer with no history at all is left to its module's initializer."""
    if value_of(tensor).step is None:
        return isinstance(tensor, nn.Parameter)
    return _unrecorded_writes(tensor) > _earlier_writes.get(tensor, 0)


def _note_assignment(tensor: Tensor, value: Tensor) -> bool:
    """An assignment to `data` is an unseen write, unless `Module.to` makes it or a block records it."""
    with torch._C.DisableTorchFunction():
        if _is_plain_meta(tensor) and _is_plain_meta(value) and value_of(tensor).step is not None:
            is_same = (
                storage_of(tensor) is storage_of(value) and value_of(tensor).layout == value_of(value).layout
            )
            if not is_same and not any(frame.f_code is nn.Module._apply.__code__ for _, frame in _callers()):
                _earlier_writes[tensor], _storage_of[tensor] = (
                    -math.inf,
                    _storage_of.get(tensor, storage_of(tensor)),
                )
    return False


writes.assigners.append(_note_assignment)


class Rerun:
    """Repeats recorded operations on the CPU. A random one draws the same numbers each time."""

    def __init__(self, agree: Callable[[Tensor], Tensor]) -> None:
        # For moments of a history, the tensors whose values are to be taken in their place.
        self.replaced: dict[Any, Tensor] = {}
        self._agree = agree
        self._seeds: dict[Operation, int] = {}
        self._state_after: dict[Operation, Tensor] = {}

    def __call__(self, value: Value) -> Tensor:
        return self._compute(value, {})

    def has_values(self, value: Value) -> bool:
        return any(
            each.moment in self.replaced or (each.step and each.step.kind not in _WITHOUT_VALUES | _COPIES)
            for each in value.history()
        )

    def _compute(self, value: Value, done: dict[Any, Tensor]) -> Tensor:
        if value.step is None:
            raise NotRecorded
        if value.moment in self.replaced and value.moment not in done:
            done[value.moment] = self.replaced[value.moment].detach().cpu().clone()
        if value.moment not in done:
            done.update(((value.step, index), each) for index, each in enumerate(self._run(value.step, done)))
        return done[value.moment].as_strided(*value.layout)

    def _state_before(self, step: Operation) -> Tensor:
        if isinstance(step.follows, Tensor):
            return self._agree(step.follows)
        if step.follows is None:
            if step not in self._seeds:
                self._seeds[step] = int(torch.randint(2**62, (), device="cpu"))
            return torch.Generator("cpu").manual_seed(self._seeds[step]).get_state()
        earlier: list[Operation] = []
        draw: Any = step.follows
        while isinstance(draw, Operation) and draw not in self._state_after:
            earlier.append(draw)
            draw = draw.follows
        for draw in reversed(earlier):
            self._run(draw, {})
        return self._state_after[step.follows]

    def _run(self, step: Operation, done: dict[Any, Tensor]) -> list[Tensor]:
        leaves = [each for each in tree_leaves((step.args, step.kwargs)) if isinstance(each, Value)]
        real = {each: self._compute(each, done) for each in leaves}
        args, kwargs = tree_map_only(Value, real.__getitem__, (step.args, step.kwargs))
        kwargs |= {name: to for name, to in (("device", "cpu"), ("generator", None)) if name in kwargs}
        for each in step.written:
            done.pop(each.moment, None)
        state = self._state_before(step)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.set_state(state)
            result = step.operator(*args, **kwargs)
            if step.follows is not None:
                self._state_after[step] = torch.default_generator.get_state()
        return [*(real[each] for each in step.written), *_tensors(result)]


class _Draws:
    """Follows the generators within one meta block, where a draw does not advance them."""

    def __init__(self) -> None:
        self._unseeded = torch.default_generator.get_state()
        # By generator: its state when it last drew, and that draw.
        self._last: dict[int, tuple[Tensor, Operation]] = {}

    def link(self, step: Operation) -> None:
        """A draw gets a seed of its own later, unless the model's code has chosen one."""
        default: Any = torch.default_generator
        generator = step.kwargs.get("generator") or default
        if generator.device.type != "cpu":
            return
        state, last = generator.get_state(), self._last.get(generator._cdata)
        if last is not None and torch.equal(state, last[0]):
            step.follows = last[1]
        elif last is None and generator._cdata == default._cdata and torch.equal(state, self._unseeded):
            return
        else:
            step.follows = state
        torch.rand(1, generator=generator, device="cpu")  # So that the same seed, set again, shows.
        self._last[generator._cdata] = generator.get_state(), step


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _is_plain_meta(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and tensor.layout == torch.strided


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The calling frames, the nearest first, each with the name of its module."""
    return (
        (frame.f_globals.get("__name__", ""), frame) for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _running_methods() -> frozenset[tuple[type, str]]:
    """The running constructors and initializers, but no constructor that is past its `init_weights`."""
    running = []
    for _, frame in _callers():
        code = frame.f_code
        if code.co_name in ("__init__", *INITIALIZERS) and code.co_argcount:
            running.append((frame.f_locals.get(code.co_varnames[0]), code.co_name))
    running = [(owner, name) for owner, name in running if isinstance(owner, nn.Module)]
    _has_called_init_weights.update((owner, True) for owner, name in running if name == "init_weights")
    is_late = any(owner in _has_called_init_weights for owner, _ in running)
    return frozenset((type(owner), name) for owner, name in running if name != "__init__" or not is_late)


def _record_skipped_initializer(tensor: Tensor, draws: _Draws) -> None:
    """In later versions of torch, `trunc_normal_` and others return at once from a meta tensor."""
    name, frame = next(each for each in _callers() if each[0] != __name__)
    if name == "torch.nn.init":
        code = frame.f_code
        arguments = {each: frame.f_locals[each] for each in code.co_varnames[: code.co_argcount]}
        _record(frame.f_globals[code.co_name], (), arguments, [tensor], None, draws)


def _record(
    operator: Any,
    args: Any,
    kwargs: dict[str, Any],
    written: list[Tensor],
    result: Any,
    draws: _Draws | None = None,
) -> None:
    def kept(tensor: Tensor) -> Any:
        if _is_plain_meta(tensor):
            return value_of(tensor)
        is_small = type(tensor) is Tensor and tensor.is_cpu and tensor.numel() <= _MOST_KEPT
        return tensor.detach().clone() if is_small else Value(None, 0, ())

    made = [*written, *_tensors(result)]
    if made and all(map(_is_plain_meta, made)):
        values = {id(each): kept(each) for each in _tensors((args, kwargs))}
        args, kwargs = tree_map_only(Tensor, lambda each: values[id(each)], (args, kwargs))
        step = Operation(operator, args, kwargs, [values[id(each)] for each in written], _running_methods())
        if draws is not None:
            draws.link(step)
        for index, tensor in enumerate(written or made):
            _latest[tensor.untyped_storage()] = step, index


class _Recorder(TorchDispatchMode):
    def __init__(self, draws: _Draws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            draws = self._draws if torch.Tag.nondeterministic_seeded in func.tags else None
            _record(func, args, kwargs, written_by(func, args, kwargs), result, draws)
        return result


@patch(
    'A record of operators under `torch.device("meta")`',
    Span.PROCESS,
    "A model is built before ddpx sees it, and would lose the values that its constructor set",
)
def recording(changes: Changes) -> None:
    context = sys.modules["torch.utils._device"].DeviceContext  # Its import is still under way.
    stock, stock_init = context.__torch_function__, context.__init__

    def init(self: Any, device: Any) -> None:
        stock_init(self, device)
        if self.device.type == "meta":
            self._ddpx_draws = _Draws()
            writes.data_field.keep()

    def call(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (draws := getattr(self, "_ddpx_draws", None)) is None or isinstance(
            func, torch._ops.HigherOrderOperator
        ):
            return stock(self, func, types, args, kwargs)
        if args and type(args[0]) is nn.Parameter and _is_plain_meta(args[0]):
            _storage_of[args[0]] = args[0].untyped_storage()
            if _block_of.get(args[0]) is draws:  # Within a block, only `set_` passes the recorder by.
                _earlier_writes[args[0]] = _unrecorded_writes(args[0])
            elif not has_unseen_writes(args[0]):
                _block_of[args[0]] = draws
        if func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            _record_skipped_initializer(args[0], draws)
        with _Recorder(draws):
            result = stock(self, func, types, args, kwargs)
        if func == Tensor.data.__set__ and _is_plain_meta(args[0]):  # type: ignore[attr-defined]
            _storage_of[args[0]] = args[0].untyped_storage()
            _earlier_writes[args[0]] = _unrecorded_writes(args[0])
        if func in (torch.tensor, torch.as_tensor) and not _tensors(args):  # No operator sees their numbers.
            _record(func, args, {**(kwargs or {}), "device": "meta"}, [], result)
        return result

    changes.set(context, "__init__", init)
    changes.set(context, "__torch_function__", call)
