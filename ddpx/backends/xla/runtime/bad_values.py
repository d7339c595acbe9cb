"""Keep a record, on the device, of the first value that an operator should have refused.

A graph cannot raise: XLA clamps or drops an index that is out of range, and goes on. So each check updates
a small tensor that passes from graph to graph, and the host looks at it when it reads from the device.
"""

import enum
import functools

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as registry
from torch import Tensor

from ddpx import trace
from ddpx.backends.xla.runtime import lazy
from ddpx.errors import DDPXError


class Fault(enum.Enum):
    LABEL = "The label {value} is out of range for a loss over {size} classes"
    TOKEN = "The index {value} is out of range for an embedding of {size} rows"
    INDEX = "The index {value} is out of range for a dimension of size {size}"
    MASK = "masked_scatter has fewer elements in its source than its mask selects"
    CROSS_ENTROPY = "binary_cross_entropy got an input or a target that is not between 0 and 1"
    BERNOULLI = "bernoulli got a probability that is not between 0 and 1"
    MULTINOMIAL = "multinomial got weights that are negative, not finite or all 0"
    DEVIATION = "normal got a standard deviation that is negative"
    DIVISOR = "An integer was divided by 0"
    ELSEWHERE = "Another rank met a bad value, such as a label out of range, and its results reached this one"


_BY_NUMBER = [None, *Fault]
_EXTREMES = (2**63 - 1, xb.Op.min), (-(2**63), xb.Op.max)
# A record holds a fault's number, size and value. "latest" may be pending, and "launched" never is.
_records: dict[str, Tensor] = {}


@functools.cache
def _blank() -> Tensor:
    return lazy.upload([torch.zeros(3, dtype=torch.int64, device="cpu")])[0]


@functools.cache
def _least_integer() -> Tensor:
    return lazy.upload([torch.tensor(-(2**63), device="cpu")])[0]


@functools.cache
def _from_elsewhere() -> Tensor:
    return lazy.upload([torch.tensor([_BY_NUMBER.index(Fault.ELSEWHERE), 0, 0], device="cpu")])[0]


def clear() -> None:
    _least_integer()  # Made outside any kernel, where an upload would be a bare value.
    _from_elsewhere()
    _records.update(latest=_blank(), launched=_blank())


def _build_check(
    before: xb.Op, values: xb.Op, number: int, lowest: int, size: int, ignored: int | None
) -> xb.Op:
    constant = functools.partial(xb.Op.scalar, before.builder(), dtype=xb.Type.S64)
    if ignored is not None:
        values = (values == constant(ignored)).select(values.zeros_like(), values)
    least, most = (values.reduce_all(constant(start), pick) for start, pick in _EXTREMES)
    is_too_large = most >= constant(size)
    fields = constant(number), constant(size), is_too_large.select(most, least)
    record = xb.Op.concat_in_dim([field.reshape([1]) for field in fields], 0)
    is_first = before.slice_in_dim(0, 1, 0).reshape([]) == constant(0)
    return (is_first & (is_too_large | (least < constant(lowest)))).select(record, before)


# One node, since tracing a dozen of torch's operators would cost a step a millisecond for each check.
_check = registry.register("ddpx_check", _build_check)


def as_int64(values: Tensor) -> Tensor:
    """Some lowerings leave another type in the graph than they declare, which a node of ours would refuse."""
    return torch.maximum(values, torch.expand_copy(lazy.value_of(_least_integer()), values.shape))


def require_range(fault: Fault, values: Tensor, lowest: int, size: int, ignored: int | None = None) -> None:
    """Check that `lowest <= values < size`. For a kernel at the key `XLA`, whose tensors are bare values."""
    if values.numel() == 0:
        return
    if not lazy.on_device(values):  # As a subscript may be.
        if len(outside := values[(values < lowest) | (values >= size)]):
            raise DDPXError(f"{fault.value.format(size=size, value=int(outside[0]))}.")
        return
    _begin_update()
    values = as_int64(values)
    number = _BY_NUMBER.index(fault)
    record = _check(_records["latest"], values, number=number, lowest=lowest, size=size, ignored=ignored)
    _records["latest"] = (
        record if torch._is_functional_tensor(record) else torch._to_functional_tensor(record)
    )


def _begin_update() -> None:
    trace.state(_records, "latest")
    if not unlaunched():
        _records["launched"] = _records["latest"]


def latest() -> Tensor:
    """The record of all checks so far, for a collective that must not spread what followed a bad value."""
    trace.state(_records, "latest")
    return _records["latest"]


def note_elsewhere(has_happened: Tensor) -> None:
    _begin_update()
    record = _records["latest"]
    _records["latest"] = torch.where(has_happened & (record[:1] == 0), _from_elsewhere(), record)


def require(fault: Fault, holds: Tensor) -> None:
    """Check that `holds` is true everywhere."""
    require_range(fault, holds, lowest=1, size=2)


def unlaunched() -> list[Tensor]:
    """What a launch of some tensors alone must also compute."""
    return [_records["latest"]] if _records and lazy.pending([_records["latest"]])[0] else []


def forget_unlaunched() -> None:
    if unlaunched():
        _records["latest"] = _records["launched"]


def take_launched() -> Tensor | None:
    """The record of the checks launched since the last call, if there were any."""
    if not _records or _records["latest"] is _blank():
        return None
    key = "launched" if unlaunched() else "latest"
    record = _records[key]
    _records["launched"] = _records[key] = _blank()
    return None if record is _blank() else record


def describe(record: Tensor) -> str | None:
    """The fault in a record that is on the host, if there is one."""
    number, size, value = record.tolist()
    if (fault := _BY_NUMBER[number]) is None:
        return None
    return (
        f"{fault.value.format(size=size, value=value)}. XLA ran on past it, so what was computed since "
        "is wrong, and this traceback shows only where it was noticed. Eager PyTorch shows the line."
    )


def raise_if_faulty(record: Tensor) -> None:
    """`record` is a result of `take_launched`, copied to the host."""
    if (fault := describe(record)) is not None:
        clear()  # Checks that are still pending would report it again.
        raise DDPXError(fault)
