"""The strategy's settings, checked before any process starts."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ddpx.backends import registry
from ddpx.errors import DDPXError
from ddpx.parallel.buckets import check_cap
from ddpx.parallel.fsdp.blocks import LayerTypes, check_layer_types
from ddpx.parallel.fsdp.full_sharding import check_options

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    bucket_cap_mb: float
    find_unused_parameters: bool
    zero: bool
    zero_group_size: int | None
    replay: bool | Literal["auto"]
    strict: bool
    timeout: float
    skip_nonfinite: bool
    cpu_kernels: bool
    async_save: bool
    hlo_dir: Folder
    profile_dir: Folder
    cache_dir: Folder
    backend: str = "xla"
    pad_to_buckets: bool | Sequence[int] = False
    fsdp: bool = False
    fsdp_group_size: int | None = None
    fsdp_blocks: LayerTypes | None = None
    activation_checkpointing: bool | LayerTypes = False
    single_file: bool = False

    def __post_init__(self) -> None:
        check_cap(self.bucket_cap_mb)
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise DDPXError(f"{field.name}={value!r} is neither True nor False.")
        registry.check(self.backend, vars(self))
        lengths = self.pad_to_buckets
        are_lengths = isinstance(lengths, Sequence) and all(
            type(each) is int and each > 0 for each in lengths
        )
        if not isinstance(lengths, bool) and not (lengths and are_lengths):
            raise DDPXError(f"pad_to_buckets={lengths!r} is not True, False or a list of positive lengths.")
        if self.zero_group_size is not None and not self.zero:
            raise DDPXError("zero_group_size is set, but zero is not.")
        if not isinstance(self.activation_checkpointing, bool):
            check_layer_types("activation_checkpointing", self.activation_checkpointing)
        check_options(**vars(self))

    def check_world_size(self, world_size: int) -> None:
        for name in ("zero_group_size", "fsdp_group_size"):
            size = getattr(self, name)
            if size is not None and (type(size) is not int or size < 1 or world_size % size):
                raise DDPXError(f"{name}={size!r} does not divide the {world_size} ranks.")

    def that_ranks_must_share(self) -> dict[str, object]:
        names = (
            "bucket_cap_mb",
            "find_unused_parameters",
            "zero",
            "zero_group_size",
            "skip_nonfinite",
            "backend",
            "fsdp",
            "fsdp_group_size",
            "single_file",
        )
        return {name: getattr(self, name) for name in names}
