"""What a back end gives the rest of ddpx. Training reaches a back end through this contract alone."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ddpx.compile_stats import CompileStats
from ddpx.membership.identity import RankInfo
from ddpx.patches import Changes
from ddpx.transport import Transport

ReplayOption = bool | Literal["auto"]
# A tensor's shape in an earlier call and in this one, where it may be gone.
Reshaping = tuple[tuple[int, ...], tuple[int, ...] | None]


@dataclass(kw_only=True)
class Call:
    """One call of a step. `function` takes `arguments` and `context` in one mapping."""

    function: Callable[[Mapping[str, Any]], Any]
    arguments: Mapping[str, Any]
    # Arguments that explain no recompile, such as the batch's index.
    context: Mapping[str, Any] = field(default_factory=dict)
    # Whatever else tells two functions apart.
    form: Hashable = None
    number: int
    # What kind of graph the caller knows this to be, such as a batch that only accumulates.
    phase: str = ""
    # Whether calls like it come about once an epoch, as a loop's first and last do.
    is_rare: bool = False
    # Returns the numbers that will change later, each as a dictionary and its key.
    counters: Callable[[], Sequence[tuple[dict[str, Any], str]]] = tuple
    # Why these new shapes are no surprise here, if they are none.
    why_expected: Callable[[list[Reshaping]], str | None] = lambda changes: None
    # What to do about lengths that vary.
    length_hint: str = "Pad to a few lengths with ddpx.PaddingCollate"

    @property
    def given(self) -> dict[str, Any]:
        return {**self.arguments, **self.context}

    def run(self) -> Any:
        return self.function(self.given)


@dataclass(kw_only=True)
class Step:
    """A function that is called again and again."""

    name: str
    stats: CompileStats
    # Where to look for the Python state that may explain a recompile, and the types not to look into.
    roots: dict[str, Any]
    opaque: tuple[type, ...] = ()
    replay: ReplayOption = False
    # Whether a back end that can go without a compiler is to use one.
    compile: bool = False
    hlo_dir: Path | None = None


class Statistics(NamedTuple):
    """Totals for the process."""

    compiles: int = 0
    compile_seconds: float = 0.0
    compile_cache_hits: int = 0


class Backend(ABC):
    """One kind of device, driven in one way. The defaults are right for tensors that are computed at once."""

    name: str
    kind: str
    device: torch.device
    # Whether a compiler overlaps collectives with other work. If not, they overlap only if begun early.
    schedules_collectives = False
    # Whether a compiler plans a step's memory. If not, gradient buckets keep their buffers between steps.
    plans_memory = False
    # Whether every rank must run the same operators, at every step.
    needs_static_program = False
    # Whether torch's optimizers are replaced by update rules, in which each hyperparameter is a tensor.
    updates_by_rule = False
    # Whether torch's fused kernel does a rule's work, where there is one.
    fuses_updates = False
    # Whether the optimizer state of small parameters is packed, since each tensor adds to a launch's cost.
    packs_optimizer_state = False
    # Whether a step's random numbers follow from `seed_at`, and not from torch's own generator.
    seeds_by_position = False
    # Whether the device is tied to the first job that it serves.
    starts_once = False
    # Where values are made before they are uploaded. A plan, which needs none, makes them on "meta".
    host = "cpu"
    # If set, it moves a batch's tensor to the device while the step before is still running.
    prefetch: Callable[[Tensor], Tensor] | None = None

    # Starting

    def locate(self, rank_info: RankInfo) -> RankInfo:
        """Add what the hardware knows to one host's `rank_info`, such as the other hosts of a pod."""
        return rank_info

    @abstractmethod
    def start(self, job: Any) -> Transport:
        """Start this rank's device for a `collectives.job.Job` whose ranks have met."""

    @abstractmethod
    def prepare_run(self, run: Changes, rank_info: RankInfo, **options: Any) -> None:
        """Apply the patches that training needs, until `run` is closed. `options` are the strategy's."""

    def mesh_type(self) -> str:
        """Make torch's `DeviceMesh` work here, and return its device type."""
        return self.device.type

    # Steps

    @abstractmethod
    def runner(self, step: Step) -> Callable[[Call], Any]:
        """What runs each call of `step`: `Call.run` itself, or `ddpx.capture.runner.Runner.run`."""

    @property
    def prefers_host(self) -> bool:
        """Whether small work is, at this moment, cheaper on the host than on the device."""
        return False

    def constants(self) -> contextlib.AbstractContextManager[Any]:
        """Enter it around code whose Python numbers never change, so that a graph may hold them."""
        return contextlib.nullcontext()

    def on_host(self) -> contextlib.AbstractContextManager[Any]:
        """Around work on CPU tensors in the middle of a step, which then runs as it would under DDP."""
        return contextlib.nullcontext()

    def submit(self) -> None:  # noqa: B027
        """Outside a step, hand the device all the work so far."""

    @abstractmethod
    def wait(self) -> None:
        """Return when the device is idle, and raise any fault that it met."""

    @property
    def is_lost(self) -> bool:
        """Whether a failure has left the device with no values that could be read."""
        return False

    # Tensors

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device.type

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy tensors to the host, detached. Those that are there already are not copied."""
        return [tensor.detach().cpu() for tensor in tensors]

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().to(self.device) for tensor in tensors]

    def write(self, tensor: Tensor, result: Tensor) -> None:
        """`tensor.copy_(result)`, for a `result` that nothing else uses."""
        tensor.detach().copy_(result)

    def split(self, flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        parts = flat.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def divide(self, dividend: Tensor, divisor: Tensor, spare: Tensor) -> Tensor:
        """The quotient, laid out as `spare`, whose memory it may take."""
        torch.div(dividend, divisor, out=spare.detach())
        return spare

    def after(self, anchors: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors`, but nothing is computed from them before `anchors` are. This bounds a graph's memory."""
        return list(tensors)

    def row_picker(self, index: int) -> Callable[[Tensor], Tensor]:
        """What copies one row of a matrix, where `index` differs from rank to rank."""
        return lambda rows: torch.select_copy(rows, 0, index)

    # Random numbers

    def random_state(self) -> dict[str, Any]:
        """The device's own generator, under a key that no other back end uses."""
        return {}

    def set_random_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take this back end's key from `state`, if it is there."""

    def seed_at(self, position: int, anew: bool = False) -> None:  # noqa: B027
        """Seed the device from a step's position, unless the user has seeded torch since the last `anew`."""

    # Statistics

    def statistics(self) -> Statistics:
        return Statistics()

    def is_compiling(self) -> bool:
        """Whether a compile is under way. The monitor asks from its own thread."""
        return False

    @abstractmethod
    def memory(self) -> dict[str, Any]: ...

    @abstractmethod
    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[Any]: ...
