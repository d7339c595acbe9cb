"""The strategy's settings, checked before any process starts. `DDPXStrategy` takes exactly these fields."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Literal

from ddpx.backends import registry
from ddpx.errors import DDPXError
from ddpx.parallel.options import ParallelOptions, seconds

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class StrategyOptions(ParallelOptions):
    replay: bool | Literal["auto"] = "auto"
    strict: bool = False
    timeout: float | timedelta = 1800
    _: KW_ONLY
    skip_nonfinite: bool = False
    cpu_kernels: bool = True
    async_save: bool = False
    hlo_dir: Folder = None
    profile_dir: Folder = None
    cache_dir: Folder = None
    backend: str = "auto"
    compile: bool = False
    pad_to_buckets: bool | Sequence[int] = False
    single_file: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "timeout", seconds(self.timeout))
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise DDPXError(f"{field.name}={value!r} is neither True nor False.")
        registry.check(self.backend, vars(self))
        lengths = self.pad_to_buckets
        are_lengths = isinstance(lengths, Sequence) and all(type(n) is int and n > 0 for n in lengths)
        if not isinstance(lengths, bool) and not (lengths and are_lengths):
            raise DDPXError(f"pad_to_buckets={lengths!r} is not True, False or a list of positive lengths.")
        super().__post_init__()

    def that_ranks_must_share(self) -> dict[str, object]:
        own = {name: getattr(self, name) for name in ("skip_nonfinite", "single_file")}
        return super().that_ranks_must_share() | own
