"""The slices that a plan can be made for. docs/reference/plan.md gives the sources of the figures."""

import math
from dataclasses import dataclass

from ddpx.backends.xla.runtime.cuda_plugin import GPU_MEMORY_SHARE
from ddpx.errors import DDPXError


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    # jax's names for the compiler and for the generation.
    platform: str
    generation: str
    # What XLA lets a program have, which is less than the chip holds.
    usable_gib: float


@dataclass(frozen=True)
class Target:
    name: str
    chip: Chip
    # How many chips lie along each axis of the interconnect.
    shape: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Which of three axes close into a ring: all in whole 4x4x4 cubes, or those of 16 in a flat slice."""
        if len(self.shape) == 3:
            return (all(length % 4 == 0 for length in self.shape),) * 3
        return (*(length == 16 for length in self.shape), False)


_V4 = Chip(name="TPU v4", platform="tpu", generation="v4", usable_gib=30.75)
_V5E = Chip(name="TPU v5e", platform="tpu", generation="v5e", usable_gib=15.75)
_V5P = Chip(name="TPU v5p", platform="tpu", generation="v5", usable_gib=95)
_V6E = Chip(name="TPU v6e", platform="tpu", generation="v6e", usable_gib=31.25)
_H100 = Chip(name="H100", platform="cuda", generation="h100", usable_gib=79.6 * GPU_MEMORY_SHARE)
_CUBES = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 8, 8)]
_SHEETS = [(2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]

# Google names v4 and v5p slices by their cores, of which a chip has two.
_TARGETS = [
    *(Target(f"v4-{2 * math.prod(shape)}", _V4, shape) for shape in _CUBES),
    *(Target(f"v5e-{math.prod(shape)}", _V5E, shape) for shape in _SHEETS),
    *(Target(f"v5p-{2 * math.prod(shape)}", _V5P, shape) for shape in _CUBES),
    *(Target(f"v6e-{math.prod(shape)}", _V6E, shape) for shape in _SHEETS),
    *(Target(f"h100-{8 * hosts}", _H100, (hosts, 8)) for hosts in (1, 2, 4, 8, 16, 32)),
]
TARGETS = {target.name: target for target in _TARGETS}


def find(name: str | None) -> Target:
    known = TARGETS.get(str(name).lower().replace("v5litepod", "v5e"))
    if known is None:
        problem = "Name a target, as in target=v5e-8." if name is None else f"target={name} is not known."
        raise DDPXError(f"{problem} The targets are {', '.join(TARGETS)}.")
    return known
