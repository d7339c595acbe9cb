"""Runs each call of a step: replays it if a recording matches, and otherwise has the back end capture it."""

import contextlib
from typing import Any

import torch

from ddpx.backend import Call, Step
from ddpx.capture import global_state
from ddpx.capture.arguments import Arguments
from ddpx.capture.capturer import Capture, Capturer
from ddpx.capture.guards import Unsupported
from ddpx.capture.observer.ages import collector_paused
from ddpx.capture.observer.observation import Observation
from ddpx.capture.recording import Recording, Replay
from ddpx.capture.recordings import CallGroup, Recordings, Variant
from ddpx.compile_stats import checkpoints
from ddpx.errors import DDPXError
from ddpx.host import processes

# The user is told why a step is not replayed after so many calls in a row: of any group, or of one.
_CALLS_BEFORE_NOTICE, _OF_ONE_GROUP = 16, 8


class Runner:
    def __init__(self, step: Step, capturer: Capturer) -> None:
        self._step, self._stats, self._capturer = step, step.stats, capturer
        self._arguments, self._recordings = Arguments(capturer.owns), Recordings()
        self._traces_in_a_row, self._was_ever_replayed = 0, False

    def run(self, call: Call) -> Any:
        if self._capturer.is_capturing():
            return call.run()
        with self._capturer.step(call):
            if not self._step.replay:
                return self._run_uncaptured(call)
            try:
                return self._replay_or_capture(call)
            finally:
                self._arguments.values.clear()

    def _replay_or_capture(self, call: Call) -> Any:
        reason, settings = global_state.unsupported(), global_state.settings(self._capturer)
        # A launch makes an object for each output before it frees the old ones, which looks like growth.
        with torch._C.DisableTorchFunction(), collector_paused():
            group = self._recordings.group(
                (call.phase, call.form, self._arguments.take(call.given), settings)
            )
            variant, replay = (None, None) if reason else self._recordings.find(group)
            if variant is not None and replay is not None:
                return self._replay(call, variant, replay)
        if call.is_rare and group.passes_over_rare_call():
            return self._run_uncaptured(call)
        outcome: Recording | str | None = None
        if self._recordings.should_observe(group) and not reason:
            result, outcome = self._capture(call)
        else:
            result = self._run_uncaptured(call)
        if reason:
            group.reason = reason
        elif isinstance(outcome, str):
            group.note_unsupported(outcome)
        elif outcome is not None and (difference := group.add(variant, outcome)):
            assert variant is not None
            self._capturer.before_replay()  # Let this call's collectives end, or they would fail too.
            raise DDPXError(variant.describe_failed_check(self._step.name, difference))
        self._note_not_replayed(group)
        return result

    def _replay(self, call: Call, variant: Variant, replay: Replay) -> Any:
        variant.unchecked_since = variant.unchecked_since or (call.number, checkpoints.count)
        self._capturer.before_replay()
        self._stats.calls["replayed"] += 1
        self._stats.not_replayed.pop(self._step.name, None)
        self._traces_in_a_row, self._was_ever_replayed = 0, True
        with processes.interrupts_deferred():
            result, checks = variant.recording.replay(replay)
        self._capturer.check_later(checks)
        return result

    def _run_uncaptured(self, call: Call) -> Any:
        result = self._capturer.run_uncaptured(call)
        self._stats.calls["traced"] += 1
        return result

    def _capture(self, call: Call) -> tuple[Any, Recording | str]:
        """Run the call under the observer. Return its result, and its recording or why there is none."""
        self._recordings.history.expect_changes(call.counters())
        with self._capturer.capture(call) as capture, collector_paused():
            with torch._C.DisableTorchFunction():
                observation = Observation(self._capturer, capture, self._arguments, self._recordings.history)
            with contextlib.closing(observation):
                result = capture.run(call, self._arguments.named(), observation)
                with torch._C.DisableTorchFunction():
                    outcome = self._record(capture, observation, result)
                capture.launch()
        if isinstance(outcome, Recording):
            with torch._C.DisableTorchFunction():
                outcome.settle()
        self._stats.calls["traced"] += 1
        capture.report()
        self._capturer.check_later(capture.trace.checks)
        return result, outcome

    def _record(self, capture: Capture, observation: Observation, result: Any) -> Recording | str:
        try:
            capture.compile()
            return observation.unsupported or Recording(observation, (result, capture.trace.checks))
        except Unsupported as unsupported:
            return observation.unsupported or f"it {unsupported}"
        except Exception as error:
            if not self._capturer.runs_eagerly:
                raise
            return f"it is beyond what ddpx records ({error!r})"  # The call itself has run, and is right.

    def _note_not_replayed(self, group: CallGroup) -> None:
        self._traces_in_a_row += 1
        if not self._was_ever_replayed:
            self._stats.not_replayed[self._step.name] = group.reason
        if group.traces_in_a_row == _OF_ONE_GROUP or self._traces_in_a_row == _CALLS_BEFORE_NOTICE:
            how = "runs eagerly, and is" if self._capturer.runs_eagerly else "is being traced,"
            notice = f"The {self._step.name} {how} not replayed"
            if self._capturer.runs_eagerly and self._stats.strict and self._step.replay:
                raise DDPXError(f"{notice}: {group.reason}. (strict=True)")
            self._stats.say_once(f"{notice}: {group.reason}.", notice)
