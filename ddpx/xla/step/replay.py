"""Decide for each call whether a recording may stand in for the step's Python."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from ddpx.errors import DDPXError
from ddpx.xla.step.recording import Recording

_TRACES_TO_TRUST = 3
_LONGEST_INTERVAL = 1024
_MAX_SIGNATURES, _MAX_VARIANTS = 64, 8


@dataclass
class Variant:
    """The calls that share their arguments' signature and all the Python state that ddpx can see."""

    recording: Recording
    interval: int
    agreeing_traces: int = 1
    replays_since_check: int = 0
    # Set when two traces differed for no visible reason. Such a variant is traced from then on.
    instability: str | None = None

    @property
    def may_replay(self) -> bool:
        is_trusted = self.agreeing_traces >= _TRACES_TO_TRUST and not self.instability
        return is_trusted and not self.recording.obstacles and self.replays_since_check < self.interval


class Recordings:
    def __init__(self, name: str, first_interval: int) -> None:
        self._name, self._first_interval = name, first_interval
        self._variants: OrderedDict[Hashable, list[Variant]] = OrderedDict()
        # Why the latest traced call was not replayed.
        self.reason = ""

    def find(self, key: Hashable) -> Variant | None:
        variants = self._variants.get(key, [])
        reason = "its arguments keep changing"
        for position, variant in enumerate(variants):
            if not (changes := variant.recording.changes()):
                variants.insert(0, variants.pop(position))
                self._variants.move_to_end(key)
                return variant
            if position == 0:
                reason = changes[0]
        self.reason = reason
        return None

    def check(
        self, key: Hashable, variant: Variant | None, recording: Recording | None, obstacles: list[str]
    ) -> None:
        """Take in a new trace. Raise if it shows that the replays since the last one may have been wrong."""
        if obstacles := (recording.obstacles if recording else obstacles):
            self.reason = f"it {obstacles[0]}"
        if variant is None:
            if recording is not None:
                others = self._variants.pop(key, [])
                # The first step has no gradients to clear yet, but its trace can still vouch for the second.
                is_seconded = bool(others) and recording.difference_from(others[0].recording) is None
                variant = Variant(recording, self._first_interval, agreeing_traces=1 + is_seconded)
                self._variants[key] = [variant, *others][:_MAX_VARIANTS]
                if len(self._variants) > _MAX_SIGNATURES:
                    self._variants.popitem(last=False)
            return
        if variant.recording.obstacles:
            variant.recording, variant.agreeing_traces = recording or variant.recording, 1
            return
        if not variant.instability:
            variant.instability = recording.difference_from(variant.recording) if recording else self.reason
        if variant.instability and variant.replays_since_check:
            replays, variant.replays_since_check = variant.replays_since_check, 0
            raise DDPXError(
                f"The {self._name} depends on Python state that replay could not see: {variant.instability}. "
                f"Up to {replays} replayed calls may have used the old state. Pass the value in as a tensor, "
                "keep it as an attribute of the model, or set replay=False."
            )
        self.reason = variant.instability or self.reason
        if variant.replays_since_check >= variant.interval:
            variant.interval = min(2 * variant.interval, _LONGEST_INTERVAL)
        variant.recording = recording or variant.recording
        variant.agreeing_traces += 1
        variant.replays_since_check = 0
