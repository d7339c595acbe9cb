"""The settings that a plain loop and the Lightning strategy have in common, and their checks.

The command line reads these before it imports torch, so this module does not import it either.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

from ddpx.errors import DDPXError

# Module classes, or their names.
LayerTypes = Sequence[type | str]
# These must keep their defaults under full sharding, for these reasons.
_NOT_WITH_FSDP = {
    "zero": "it shards the optimizer's state already",
    "find_unused_parameters": "all ranks must use the same ones, and may leave any unused without it",
    "bucket_cap_mb": "gradients travel by blocks",
}


def seconds(timeout: float | timedelta) -> float:
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not _is_positive(value):
        raise DDPXError(f"timeout={timeout!r} is not a positive number of seconds or a timedelta.")
    return float(value)


def check_cap(bucket_cap_mb: float) -> None:
    if not _is_positive(bucket_cap_mb):
        raise DDPXError(f"bucket_cap_mb={bucket_cap_mb!r} is not a positive number.")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _check_layer_types(option: str, given: object) -> None:
    from torch.nn import Module

    def is_valid(each: object) -> bool:
        return isinstance(each, str) or (isinstance(each, type) and issubclass(each, Module))

    if not isinstance(given, list | tuple | set) or not given or not all(map(is_valid, given)):
        raise DDPXError(f"{option}={given!r} is not a list of module classes or of their names.")


@dataclass(frozen=True)
class ParallelOptions:
    bucket_cap_mb: float = 25
    find_unused_parameters: bool = False
    zero: bool = False
    _: KW_ONLY
    zero_group_size: int | None = None
    fsdp: bool = False
    fsdp_group_size: int | None = None
    fsdp_blocks: LayerTypes | None = None
    activation_checkpointing: bool | LayerTypes = False

    def __post_init__(self) -> None:
        check_cap(self.bucket_cap_mb)
        if not isinstance(self.activation_checkpointing, bool):
            _check_layer_types("activation_checkpointing", self.activation_checkpointing)
        if self.fsdp_blocks is not None:
            _check_layer_types("fsdp_blocks", self.fsdp_blocks)
        for name in ("zero_group_size", "fsdp_group_size", "fsdp_blocks"):
            if getattr(self, name) is not None and not getattr(self, switch := name.partition("_")[0]):
                raise DDPXError(f"{name} is set, but {switch} is not.")
        for name, reason in _NOT_WITH_FSDP.items():
            if self.fsdp and (value := getattr(self, name)) != getattr(ParallelOptions, name):
                raise DDPXError(f"fsdp cannot honour {name}={value!r}: {reason}.")

    def that_ranks_must_share(self) -> dict[str, object]:
        names = (*_NOT_WITH_FSDP, "zero_group_size", "fsdp", "fsdp_group_size")
        return {name: getattr(self, name) for name in names}
