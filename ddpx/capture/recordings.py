"""Keeps a step's recordings, and decides for each call whether to replay it, observe it or only run it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ddpx.capture.guards import GuardFailure, SourceChanged
from ddpx.capture.observer.history import History
from ddpx.capture.recording import Recording, Replay
from ddpx.compile_stats import checkpoints

FIRST_CHECK = 256
# A recording keeps alive all that it read, such as an optimizer that has since been replaced.
_CALLS_TO_FORGET = 256
_MOST_GROUPS, _MOST_VARIANTS = 64, 8
# It takes a round of three observed calls to see a number change, make it dynamic, and confirm that.
_ROUND, _FREE_ROUNDS, _LONGEST_WAIT = 3, 2, 1024
# An observed call costs about four traces, so this keeps their share under 3%.
_WAIT_IF_UNSUPPORTED = 128
# The observed calls that a step may spend on new groups, and what earns it another. Shapes that seldom come
# back would otherwise be observed for ever.
_MOST_CREDIT, _CALLS_A_CREDIT, _REPLAYS_A_CREDIT = 24, 256, 8
# A recording costs about what so many replays save, so a rare call must first show that it comes back.
_RARE_CALLS = 6


@dataclass
class Backoff:
    """Observing is slow, so a step that keeps failing to replay is observed ever more rarely."""

    # The calls until the next one that is observed.
    wait: int = 0
    # Observed calls, less one for each replay.
    wasted: int = 0

    def note_observed(self, calls: int = 1) -> None:
        self.wasted += calls
        if self.wasted >= _FREE_ROUNDS * _ROUND and not self.wasted % _ROUND:
            self.wait = min(4 ** (self.wasted // _ROUND), _LONGEST_WAIT)

    def note_replay(self) -> None:
        self.wasted = max(self.wasted - 1, 0)

    def end_round(self) -> None:
        """The step did something unsupported again, and further calls now would only meet that too."""
        if calls := max(_FREE_ROUNDS * _ROUND - self.wasted, -self.wasted % _ROUND):
            self.note_observed(calls)
        self.wait = max(self.wait, _WAIT_IF_UNSUPPORTED)


@dataclass(eq=False)
class Variant:
    """The calls of one group that find the same values in all that the step reads."""

    recording: Recording
    # Whether a second trace has confirmed it.
    is_trusted: bool = False
    # The replays from one check to the next, and those since the last.
    interval: int = 0
    replays: int = 0
    calls_since_use: int = 0
    # At the first replay that no trace has confirmed: the step's number, and the count of checkpoints.
    unchecked_since: tuple[int, int] | None = None

    def describe_failed_check(self, name: str, difference: str) -> str:
        assert self.unchecked_since is not None
        step, saved = self.unchecked_since
        good = f"ddpx knows of no good checkpoint: use one that was saved before step {step}."
        if path := checkpoints.last_of_first(saved):
            good = f"The last checkpoint that is known to be good is {path}."
        return (
            f"The {name} depends on state that replay could not see: {difference}. Up to {self.replays} "
            f"replayed calls, from step {step} on, may have used the old state. {good} "
            "Go on from there with replay=False, and please report this."
        )


@dataclass
class CallGroup:
    """The calls whose arguments have one form, under the same global state."""

    backoff: Backoff
    variants: list[Variant] = field(default_factory=list)
    traces_in_a_row: int = 0
    rare_calls: int = 0
    # Why the latest observed call was not replayed.
    reason: str = "it has not had arguments of these shapes and types often enough"
    has_failed_a_check: bool = False

    def note_unsupported(self, reason: str) -> None:
        """A first call often does things that no later one does."""
        if reason == self.reason:
            self.backoff.end_round()
        self.reason = reason

    def passes_over_rare_call(self) -> bool:
        self.rare_calls += 1
        return self.rare_calls <= _RARE_CALLS

    def should_observe(self) -> bool:
        if self.backoff.wait or self.has_failed_a_check:
            self.backoff.wait = max(self.backoff.wait - 1, 0)
            return False
        self.backoff.note_observed()
        return True

    def add(self, variant: Variant | None, recording: Recording) -> str | None:
        """Keep a new recording. If it checks one that was replayed, return any difference."""
        if variant is None:
            self.variants[:] = [Variant(recording), *self.variants][:_MOST_VARIANTS]
            return None
        difference = recording.learn_from(variant.recording)
        was_a_check = variant.is_trusted and variant.replays >= variant.interval
        if difference is not None:
            self.reason = f"{difference}, for a cause that ddpx cannot see"
        if difference is not None and was_a_check:
            self.variants, self.has_failed_a_check = [], True
            return difference
        variant.unchecked_since = None
        variant.interval = 4 * variant.interval if was_a_check else variant.interval or FIRST_CHECK
        variant.recording, variant.is_trusted, variant.replays = recording, difference is None, 0
        return None


class Recordings:
    def __init__(self) -> None:
        self.history, self._credit = History(), float(_MOST_CREDIT)
        self._groups: OrderedDict[Hashable, CallGroup] = OrderedDict()

    def group(self, key: Hashable) -> CallGroup:
        if (group := self._groups.get(key)) is None:
            # Where forms seldom come back, only those that do are worth observing.
            group = self._groups[key] = CallGroup(Backoff(wait=len(self._groups) >= _MOST_GROUPS // 8))
            if len(self._groups) > _MOST_GROUPS:
                self._groups.popitem(last=False)
        self._groups.move_to_end(key)
        return group

    def should_observe(self, group: CallGroup) -> bool:
        """Ask once for each call that is not replayed."""
        group.traces_in_a_row += 1
        self._earn(1 / _CALLS_A_CREDIT)
        if (self._credit < 1 and not group.variants) or not group.should_observe():
            return False
        self._earn(-1)
        return True

    def _earn(self, credit: float) -> None:
        self._credit = max(min(self._credit + credit, _MOST_CREDIT), -_MOST_CREDIT)

    def find(self, group: CallGroup) -> tuple[Variant | None, Replay | None]:
        """The variant that this call belongs to, and its replay unless the call must be traced."""
        group.variants = [each for each in group.variants if each.calls_since_use < _CALLS_TO_FORGET]
        for variant in group.variants:
            variant.calls_since_use += 1
        for position, variant in enumerate(list(group.variants)):
            if group.backoff.wait and not variant.is_trusted:
                continue
            recording, match = variant.recording, None
            state = torch.default_generator.get_state() if recording.draws_on_host else None
            try:
                match, variant.calls_since_use = recording.match(), 0
                if variant.is_trusted and variant.replays < variant.interval:
                    replay = recording.prepare(match)
                    variant.replays, group.traces_in_a_row = variant.replays + 1, 0
                    group.backoff.note_replay()
                    self._earn(1 / _REPLAYS_A_CREDIT)
                    return variant, replay
            except GuardFailure as failure:
                if position == 0:
                    reason = self.history.explain(failure)
                    # A first call finds much that no later one does, such as parameters with no gradient.
                    is_first = len(group.variants) == 1 and not variant.interval
                    if not is_first or recording.holds_a_replaced_container:
                        group.reason = reason
                if match is not None:
                    variant.replays = 0  # It is about to learn of a dynamic scalar, not to be checked.
                elif isinstance(failure, SourceChanged) and recording.holds_a_replaced_container:
                    group.variants.remove(variant)
            if state is not None:
                torch.default_generator.set_state(state)
            if match is not None:
                return variant, None
        return None, None
