"""Decide for each call whether to replay it, to observe it, or only to trace it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ddpx.backends.xla.capture.recording import Changed, Recording
from ddpx.capture.observer.dynamic_scalars import ChangingSources, GuardFailure
from ddpx.compile_stats import checkpoints

FIRST_CHECK = 256
# A recording keeps alive all that it read, such as an optimizer that has since been replaced.
_CALLS_TO_FORGET = 256
_MOST_KINDS, _MOST_VARIANTS, _MOST_SUSPECTS = 64, 8, 64
# It takes three traces to see a number change, follow it, and confirm that.
_BURST, _FREE_BURSTS, _LONGEST_REST = 3, 2, 1024


@dataclass(eq=False)
class Variant:
    """The calls of one kind that find the same values in all that the step reads."""

    recording: Recording
    # Whether a second trace has confirmed it.
    is_trusted: bool = False
    interval: int = 0
    replays: int = 0
    calls_since_use: int = 0
    # At the first replay that no trace has confirmed: the step's number, and the count of checkpoints.
    unchecked_since: tuple[int, int] | None = None

    def describe_failed_check(self, name: str, difference: str) -> str:
        assert self.unchecked_since is not None
        step, saved = self.unchecked_since
        path = checkpoints.last_of_first(saved)
        good = (
            f"The last checkpoint that is known to be good is {path}."
            if path
            else f"ddpx knows of no good checkpoint: use one that was saved before step {step}."
        )
        return (
            f"The {name} depends on state that replay could not see: {difference}. Up to {self.replays} "
            f"replayed calls, from step {step} on, may have used the old state. {good} "
            "Go on from there with replay=False, and please report this."
        )


@dataclass
class Kind:
    """The calls whose arguments have one form."""

    variants: list[Variant] = field(default_factory=list)
    # Observed traces that no replay has paid for, and the calls until the next one.
    debt: int = 0
    rest: int = 0
    traces_in_a_row: int = 0
    # Why the latest observed call was not replayed.
    reason: str = "it has not had arguments of these shapes and types often enough"
    has_failed_a_check: bool = False


class Recordings:
    def __init__(self) -> None:
        self.changing = ChangingSources()
        self.suspects: dict[Hashable, str] = {}
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()

    def kind(self, key: Hashable) -> Kind:
        if (kind := self._kinds.get(key)) is None:
            # Where forms seldom come back, only those that do are worth observing.
            kind = self._kinds[key] = Kind(rest=len(self._kinds) >= _MOST_KINDS // 4)
            if len(self._kinds) > _MOST_KINDS:
                self._kinds.popitem(last=False)
        self._kinds.move_to_end(key)
        return kind

    def find(self, kind: Kind, seed: int) -> tuple[Variant | None, Callable[[], Any] | None]:
        """The variant that this call belongs to, and the call that replays it if it may be."""
        kind.variants = [each for each in kind.variants if each.calls_since_use < _CALLS_TO_FORGET]
        for variant in kind.variants:
            variant.calls_since_use += 1
        for position, variant in enumerate(list(kind.variants)):
            if kind.rest and not variant.is_trusted:
                continue
            recording, match = variant.recording, None
            state = torch.default_generator.get_state() if recording.draws_on_host else None
            try:
                match, variant.calls_since_use = recording.match(), 0
                if variant.is_trusted and variant.replays < variant.interval:
                    replay = recording.prepare(match, seed)
                    variant.replays, kind.debt, kind.traces_in_a_row = (
                        variant.replays + 1,
                        max(kind.debt - 1, 0),
                        0,
                    )
                    return variant, replay
            except GuardFailure as miss:
                if position == 0:
                    kind.reason = self._explain(miss)
                if match is not None:
                    variant.replays = 0  # It is about to learn of a number, not to be checked.
                elif isinstance(miss, Changed) and recording.holds_what_was_replaced:
                    kind.variants.remove(variant)
            if state is not None:
                torch.default_generator.set_state(state)
            if match is not None:
                return variant, None
        return None, None

    def _explain(self, miss: GuardFailure) -> str:
        if not isinstance(miss, Changed):
            return str(miss)
        line = self.suspects.setdefault(miss.source.key, "")
        if len(self.suspects) > _MOST_SUSPECTS:
            del self.suspects[next(iter(self.suspects))]
        hint = "Keep it as it is, or pass it in as a tensor on the device"
        return f"{line or 'it'} reads {miss.source.name}, which keeps changing. {hint}"

    def should_observe(self, kind: Kind) -> bool:
        kind.traces_in_a_row += 1
        if kind.rest or kind.has_failed_a_check:
            kind.rest = max(kind.rest - 1, 0)
            return False
        self._owe(kind, 1)
        return True

    def end_burst(self, kind: Kind) -> None:
        """After an obstacle, the rest of a later burst would only meet it again."""
        if kind.debt > _FREE_BURSTS * _BURST and kind.debt % _BURST:
            self._owe(kind, -kind.debt % _BURST)

    def _owe(self, kind: Kind, traces: int) -> None:
        kind.debt += traces
        if kind.debt >= _FREE_BURSTS * _BURST and not kind.debt % _BURST:
            kind.rest = min(4 ** (kind.debt // _BURST), _LONGEST_REST)

    def take(self, kind: Kind, variant: Variant | None, recording: Recording) -> str | None:
        """Return how it differs from the recording that was replayed in its place, which should never be."""
        if variant is None:
            kind.variants[:] = [Variant(recording), *kind.variants][:_MOST_VARIANTS]
            return None
        difference = recording.learn_from(variant.recording)
        was_a_check = variant.is_trusted and variant.replays >= variant.interval
        if difference is not None:
            kind.reason = f"{difference}, for a cause that ddpx cannot see"
        if difference is not None and was_a_check:
            kind.variants, kind.has_failed_a_check = [], True
            return difference
        variant.unchecked_since = None
        variant.interval = 4 * variant.interval if was_a_check else variant.interval or FIRST_CHECK
        variant.recording, variant.is_trusted, variant.replays = recording, difference is None, 0
        return None
