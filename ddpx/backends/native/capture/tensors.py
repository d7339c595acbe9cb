"""Knows which value of the tape each tensor holds, and which tensors are older than the step.

It keeps no tensor alive, since a recorded step must fit wherever a plain one does.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ddpx.backends.native.capture.tape import Layout, Tape, Value
from ddpx.capture.guards import Unsupported

storage_of = torch._C._storage_id  # type: ignore[attr-defined]
# A storage, an offset in it, a shape, strides and a dtype.
Region = tuple[Any, ...]


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for each in items:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)) and each and type(each[0]) is not int:
            found += tensors_in(each)
    return found


def _region(tensor: Tensor) -> Region:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported("uses a sparse, nested or quantized tensor. Use a dense one")
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass(eq=False)
class Input:
    """A tensor from before the step, as the step found it."""

    tensor: weakref.ref[Tensor]
    region: Region
    version: int
    # None until an operator uses it.
    value: Value | None = None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tensors:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # These go by the address of torch's own object. One that has passed to another tensor is new too.
        self._new: set[int] = set()
        self._values: dict[int, Value] = {}
        self._inputs: dict[int, Input] = {}
        self.inputs: list[Input] = []
        self._regions: dict[Value, Region] = {}
        # Assigning to `data` gives a tensor another's region, with no operator.
        self._by_region: dict[Region, Value] = {}
        # While one of these lives, no other storage gets its address.
        self._storages: dict[int, StorageWeakRef] = {}
        self._objects: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def is_new(self, tensor: Tensor) -> bool:
        return tensor._cdata in self._new

    def is_recorded(self, tensor: Tensor) -> bool:
        value = self._values.get(tensor._cdata)
        return value is not None and self.has_layout(tensor, value)

    def has_value(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and _region(tensor) in self._by_region

    def has_layout(self, tensor: Tensor, value: Value) -> bool:
        return self._regions.get(value) == _region(tensor)

    def offset_of(self, value: Value) -> int:
        return self._regions[value][1]

    def is_all_of_its_base(self, value: Value) -> bool:
        """As a weight's gradient is after two transposes. A complex view may differ by a conjugation."""
        region = self._regions[value]
        return region == self._regions[value.base] and not region[-1].is_complex

    def is_inside(self, tensor: Tensor, base: Value) -> bool:
        assert base.layout is not None
        ratio = base.layout.dtype.itemsize / tensor.itemsize
        start = int(tensor.storage_offset()) - self.offset_of(base) * ratio
        return start >= 0 and start + Layout.of(tensor).span <= base.layout.span * ratio

    def before(self, tensor: Tensor) -> Input | None:
        if (address := tensor._cdata) in self._new:
            return None
        if (found := self._inputs.get(address)) is None:
            found = self._inputs[address] = Input(weakref.ref(tensor), _region(tensor), _version(tensor))
            self._hold_address(tensor)
            self.inputs.append(found)
        return found

    def value_of(self, tensor: Tensor, may_be_input: bool = True) -> Value:
        region, value = _region(tensor), self._values.get(tensor._cdata)
        if value is not None and self._regions[value] == region:
            return value
        if may_be_input and (found := self.before(tensor)) is not None and found.region == region:
            value = self._value_of_input(found, tensor)
        elif (value := self._by_region.get(region)) is None:
            # It has taken the data of an input that no operator has used yet.
            if (found := next((each for each in self.inputs if each.region == region), None)) is None:
                raise Unsupported("uses a tensor that code out of ddpx's sight has made or changed")
            value = self._value_of_input(found, tensor)
        self._values[tensor._cdata] = value
        return value

    def _value_of_input(self, found: Input, tensor: Tensor) -> Value:
        if found.value is None:
            found.value = self._tape.value(Layout.of(tensor))
            self._regions[found.value], self._by_region[found.region] = found.region, found.value
            self._tape.inputs[found.value] = found.region[0]
        return found.value

    def add(self, tensor: Tensor) -> Value:
        value, region = self._tape.value(Layout.of(tensor)), _region(tensor)
        self._regions[value], self._by_region[region] = region, value
        self._hold_address(tensor)
        self.bind(tensor, value)
        return value

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._new.add(address := tensor._cdata)
        self._values[address] = value

    def _hold_address(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) not in self._storages:
            self._storages[storage] = StorageWeakRef(tensor.untyped_storage())

    def note_unrecorded(self, result: Any, operands: Iterable[Any]) -> None:
        """What ddpx's own bookkeeping makes is new, and has no value."""
        with torch._C.DisableTorchFunction():
            given = {each._cdata for each in tensors_in(operands)}
            self._new.update({each._cdata for each in tensors_in((result,))} - given)

    def add_object(self, result: Any) -> Value:
        """The result of a host call that is no tensor. Only other host calls can take it."""
        self._objects[id(result)] = weakref.ref(result), (value := self._tape.value(None))
        return value

    def value_of_object(self, given: Any) -> Value | None:
        reference, value = self._objects.get(id(given), (None, None))
        return value if reference is not None and reference() is given else None

    def rebound(self) -> list[Tensor]:
        alive = ((each, each.tensor()) for each in self.inputs)
        return [tensor for each, tensor in alive if tensor is not None and _region(tensor) != each.region]

    def with_new_versions(self) -> list[Input]:
        alive = ((each, each.tensor()) for each in self.inputs)
        return [each for each, tensor in alive if tensor is not None and _version(tensor) != each.version]
