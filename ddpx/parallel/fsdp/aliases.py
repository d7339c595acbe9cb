"""Plain tensors and arrays that would share a sharded tensor's memory, if it had any.

What is written to a numpy array arrives. A tensor that was assigned to `data` is copied, so a later write to
it is refused.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ddpx import trace
from ddpx.errors import DDPXError

# For a shard: what to call before each use of it, with the name of the tensor that uses it.
_before_use = WeakIdKeyDictionary()


def before_use(shard: Tensor, label: str) -> None:
    if _before_use and (action := _before_use.get(shard)):
        action(shard, label)


def follow_array(array: Any, shard: Tensor, own_shard: Callable[[], Tensor]) -> None:
    """Copy the array's writes to the shard. Once the shard changes otherwise, the array becomes read-only."""
    alive, version = weakref.ref(array), shard._version

    def take(*_: Any) -> None:
        if shard._version == version:
            shard.data.copy_(own_shard())
        elif (stale := alive()) is not None:
            stale.flags.writeable = False

    def finish() -> None:
        take()
        if _before_use.get(shard) is take:
            del _before_use[shard]

    _before_use[shard] = take
    weakref.finalize(array, finish).atexit = False


def refuse_later_writes(plain: Tensor, shard: Tensor) -> None:
    if plain.is_inference():  # It has no version counter.
        return
    alive, version = weakref.ref(plain if plain._base is None else plain._base), plain._version

    def is_changed() -> bool:
        return (owner := alive()) is not None and owner._version != version

    def check(shard: Tensor, label: str) -> None:
        if alive() is None:
            del _before_use[shard]
            return
        trace.guard("a tensor that was assigned to a sharded one", is_changed)
        if is_changed():
            raise DDPXError(
                f"A tensor was assigned to the data of {label}, and then changed in place. "
                "A sharded tensor cannot follow that: assign a clone(), or write with copy_()."
            )

    _before_use[shard] = check


def retire(shard: Tensor) -> None:
    """Refuse any further use of the shard that a tensor had before its data became a view of itself."""

    def refuse(shard: Tensor, label: str) -> None:
        raise DDPXError(
            f"This shares the memory that {label} had before its data became a view of itself. "
            "A sharded tensor cannot follow that: assign the view's clone()."
        )

    _before_use[shard] = refuse
