"""A recorded tape as `ddpx.capture` sees it: its guards, its dynamic scalars, and where its inputs are."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ddpx.backends.native.capture import program
from ddpx.backends.native.capture.executable import Executable
from ddpx.backends.native.capture.program import Values
from ddpx.backends.native.capture.tape import Node, Read, Tape, Value, values_in
from ddpx.backends.native.capture.tensors import Input, Tensors, storage_of
from ddpx.capture.capturer import Graph, Inputs
from ddpx.capture.constants import Constants
from ddpx.capture.guards import GuardFailure, Unsupported, same
from ddpx.capture.recording import aliasing


class Owner(NamedTuple):
    """What a graph needs of its step's capturer."""

    # Takes a key that equal tapes share, and returns an executable that may exist already.
    executable: Callable[[Hashable, Tape], Executable]
    prepare: Callable[[Executable], None]
    run: Callable[[Executable, Values], list[Tensor]]
    upload: Callable[[Sequence[Tensor]], list[Tensor]]


def _numbers(nodes: Sequence[Node]) -> Iterator[tuple[Node, Any, Any]]:
    """Each Python number that an operator takes, any of which may be a dynamic scalar, and its place."""
    for node in nodes:
        for key, argument in (*enumerate(node.args), *node.kwargs.items()):
            if type(argument) in (int, float):
                yield node, key, argument


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _text(node: Node, with_numbers: bool) -> str:
    shown = [
        type(each).__name__ if type(each) in (int, float) and not with_numbers else each
        for each in (*node.args, *node.kwargs.values())
    ]
    layouts = [each.layout for each in values_in(node.results)]
    name = getattr(node.target, "__name__", "")
    return f"{name}{shown}{[*node.kwargs]}{node.results}{layouts}{node.draws}{node.has_grad_mode}"


def _neighbours(tape: Tape, inputs: list[Input]) -> list[int]:
    """The inputs that share a storage which the step writes to. It notes on the tape those that overlap."""
    written, spans = tape.written_storages(), collections.defaultdict(list)
    for index, each in enumerate(inputs):
        storage, offset, *_, dtype = each.region
        if storage in written and each.value is not None and each.value.layout is not None:
            end = offset + each.value.layout.span
            spans[storage].append((offset * dtype.itemsize, end * dtype.itemsize, index))
    groups = [sorted(group) for group in spans.values() if len(group) > 1]
    for group in groups:
        if any(end > start for (_, end, _), (start, _, _) in itertools.pairwise(group)):
            tape.overlapping.update(inputs[index].value for *_, index in group)  # type: ignore[misc]
    return [index for group in groups for *_, index in group]


def _refuse_writes_to_arrays(tape: Tape, used: list[Input], arrays: list[Any]) -> None:
    """An array's bytes are checked before a replay, which is too early if the step then changes them."""
    written = (each.tensor() for each in (used if arrays else ()) if each.value in tape.written)
    for storage in (each.untyped_storage() for each in written if each is not None):
        if any(0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes() for array in arrays):
            raise Unsupported("writes to a tensor, and reads it as an array. Read it in a hook")


class _ReadGuard:
    def __init__(self, read: Read) -> None:
        self._read, self._pieces = read, program.split(read.nodes, [read.result])

    def check(self, values: Values) -> None:
        with program.below_autograd():
            for piece in self._pieces:
                piece.run(values)
        if not same(values[self._read.result.number], self._read.answer):
            raise GuardFailure(f"{self._read.line} branches on a tensor that keeps changing. Use torch.where")


class NativeGraph(Graph):
    def __init__(self, tape: Tape, tensors: Tensors, inputs: Inputs, owner: Owner) -> None:
        self._tape, self._owner = tape, owner
        distinct = list(dict.fromkeys(inputs.snapshots()))
        used = [each for each in tensors.inputs if each.value is not None]
        if not set(distinct).issuperset(used):
            raise Unsupported("uses a tensor that ddpx cannot find again. Keep it in an attribute")
        _refuse_writes_to_arrays(tape, used, inputs.host_arrays())
        self._numbers = [each.value.number for each in used]  # type: ignore[union-attr]
        self._positions: Any = list(map(inputs.position_if_read, used))
        self._versioned: Any = [inputs.position_if_read(each) for each in tensors.with_new_versions()]
        self._versioned = [each for each in self._versioned if each is not None]
        self._strides = [each.region[3] for each in distinct]
        self._storages = aliasing(each.region[0] for each in distinct)
        self._neighbours = _neighbours(tape, distinct)
        self._distances = self._distances_of([each.region[1] for each in distinct])
        self._constant_values = {value.number: held for value, held in tape.constants.items()}
        self._guards, self._guarded = self._guard_reads({each.value: i for i, each in enumerate(distinct)})
        self._places = list(_numbers(tape.nodes))
        self._lifted = [value for value in tape.constants if value.layout is not None]
        found = [
            *(number for *_, number in self._places),
            *(_on_host(tape.constants[v]) for v in self._lifted),
        ]
        self._constants = Constants(found, inputs.fed_scalars())
        lines = [_text(node, with_numbers=False) for node in tape.nodes]
        lines += [_text(node, True) for node in (*tape.views, *(read.nodes[-1] for read in tape.reads))]
        lines += [f"{value}{value.layout}" for value in (*tape.inputs, *tape.constants, *tape.results)]
        lines.append(f"{self._positions}{self._versioned}{self._storages}{[r.answer for r in tape.reads]}")
        lines.append(f"{self._distances}")
        self.fingerprint = hashlib.sha256("\n".join(lines).encode()).digest()
        self._executable: Executable | None = None
        self._known: TensorGuards | None = None
        self._is_recognized = False
        # For each dynamic scalar among the constants, the number of its value.
        self._dynamic: list[int] = []

    def _guard_reads(self, indexes: dict[Any, int]) -> tuple[list[_ReadGuard], dict[int, int]]:
        """The reads that depend on inputs, and for each of those inputs its index among the distinct ones."""
        guards, guarded = [], dict[int, int]()
        for read in self._tape.reads:
            bases = {each.base for node in read.nodes for each in node.operands} & self._tape.inputs.keys()
            guards += [_ReadGuard(read)] if bases else []
            guarded |= {each.number: indexes[each] for each in bases}
        return guards, guarded

    def _distances_of(self, offsets: list[Any]) -> list[int]:
        return [offsets[index] - offsets[self._storages[index]] for index in self._neighbours]

    def recognizes(self, tensors: list[Tensor]) -> bool:
        self._is_recognized = self._known is not None and self._known.check(*tensors)
        return self._is_recognized

    def accepts(self, tensors: list[Tensor]) -> bool:
        if not self._is_recognized:
            if list(map(Tensor.stride, tensors)) != self._strides:
                raise GuardFailure("the strides of its tensors keep changing. Make them contiguous")
            if any(each.is_conj() or each.is_neg() for each in tensors):
                raise GuardFailure("it takes a lazily conjugated tensor. Call resolve_conj() on it first")
            # torch.compile's own test, in C++. It covers strides too, and keeps no tensor.
            self._known = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        if aliasing(map(storage_of, tensors)) != self._storages:
            return False
        if (
            self._neighbours
            and self._distances_of(list(map(Tensor.storage_offset, tensors))) != self._distances
        ):
            return False
        for guard in self._guards:
            guard.check(self._constant_values | {n: tensors[i] for n, i in self._guarded.items()})
        return True

    def learn_from(self, earlier: "NativeGraph") -> str | None:
        if (difference := self._constants.learn(earlier._constants)) is not None:
            return difference
        linked = {self._place(index) for index in self._constants.links}
        for read in self._tape.reads:
            if any(
                node in linked or not linked.isdisjoint(v.base for v in node.operands) for node in read.nodes
            ):
                return f"{read.line} reads a tensor that is made from a changing number"
        return None

    def _place(self, index: int) -> Node | Value:
        return (
            self._places[index][0] if index < len(self._places) else self._lifted[index - len(self._places)]
        )

    def _make_executable(self) -> Executable:
        """An operator that takes a dynamic scalar becomes a host call, so that it runs just as in eager."""
        tape, numbers = self._tape, [number for *_, number in self._places]
        for index in self._constants.links:
            if isinstance(value := self._place(index), Node):
                (node, key, _), value, numbers[index] = self._places[index], tape.value(None), None
                node.args = tuple(value if key == at else each for at, each in enumerate(node.args))
                node.kwargs = {name: value if key == name else each for name, each in node.kwargs.items()}
                node.is_host_call = True
            self._dynamic.append(value.number)
        return self._owner.executable((self.fingerprint, repr(numbers)), tape)

    def bind(self, tensors: list[Tensor], scalars: Sequence[Any]) -> tuple[Values, list[Tensor]]:
        linked = self._constants.linked(scalars)
        self._executable = self._executable or self._make_executable()
        values = self._constant_values | dict(
            zip(self._numbers, map(tensors.__getitem__, self._positions), strict=True)
        )
        for number, each in zip(self._dynamic, linked, strict=True):
            is_on_device = isinstance(each, Tensor) and values[number].device != each.device
            values[number] = self._owner.upload([each])[0] if is_on_device else each
        self._owner.prepare(self._executable)
        return values, list(map(tensors.__getitem__, self._versioned))

    def run(self, bound: tuple[Values, list[Tensor]]) -> list[Tensor]:
        values, written = bound
        assert self._executable is not None
        torch._C._increment_version(written)
        return self._owner.run(self._executable, values)
