"""Keep a record, on the device, of the first value that an operator should have refused.

A graph cannot raise: XLA clamps or drops an index that is out of range, and goes on. So each check updates
a small tensor that passes from graph to graph, and the host looks at it when it reads from the device.
"""

import enum
import functools

import torch
from torch import Tensor

from ddpx.errors import DDPXError
from ddpx.runtime import trace, xla


class Fault(enum.Enum):
    LABEL = "The label {value} is out of range for a loss over {size} classes"
    TOKEN = "The index {value} is out of range for an embedding of {size} rows"
    INDEX = "The index {value} is out of range for a dimension of size {size}"
    MASK = "masked_scatter needs {value} elements, and its source has {size}"
    CROSS_ENTROPY = "binary_cross_entropy got an input or a target that is not between 0 and 1"
    BERNOULLI = "bernoulli got a probability that is not between 0 and 1"
    MULTINOMIAL = "multinomial got weights that are negative, not finite or all 0"


_BY_NUMBER = [None, *Fault]
# A record holds a fault's number, size and value. "latest" may be pending, and "launched" never is.
_records: dict[str, Tensor] = {}


@functools.cache
def _blank() -> Tensor:
    return xla.upload([torch.zeros(3, dtype=torch.int64, device="cpu")])[0]


def clear() -> None:
    _records.update(latest=_blank(), launched=_blank())


def require(holds: Tensor, fault: Fault, size: int = 0, value: Tensor | None = None) -> None:
    """Trace a check of the scalar `holds`. For a kernel at the key `XLA`, whose tensors are bare values."""
    if not xla.on_device(holds):
        if not holds:
            raise DDPXError(f"{fault.value.format(size=size, value=value)}.")
        return
    trace.state(_records, "latest")
    if not unlaunched():
        _records["launched"] = _records["latest"]
    before = xla.value_of(_records["latest"])
    known = [_BY_NUMBER.index(fault), size, *([0] if value is None else [])]
    (record,) = xla.upload([torch.tensor(known, device="cpu")])
    if value is not None:
        record = torch.cat([record, torch.view_copy(value, [1])])
    _records["latest"] = torch._to_functional_tensor(torch.where(holds | before.any(), before, record))


def unlaunched() -> list[Tensor]:
    """What a launch of some tensors alone must also compute."""
    return [_records["latest"]] if _records and xla.pending([_records["latest"]])[0] else []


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


def raise_if_faulty(record: Tensor) -> None:
    """`record` is a result of `take_launched`, copied to the host."""
    number, size, value = record.tolist()
    if (fault := _BY_NUMBER[number]) is not None:
        clear()  # Checks that are still pending would report it again.
        raise DDPXError(
            f"{fault.value.format(size=size, value=value)}. XLA ran on past it, so what was computed since "
            "is wrong, and this traceback shows only where it was noticed. Eager PyTorch shows the line."
        )
