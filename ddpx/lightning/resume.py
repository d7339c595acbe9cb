"""What each rank must save, beyond Lightning's own state, to go on exactly where it stopped."""

import functools
import random
from typing import Any

import numpy as np
import torch

from ddpx.backend import Backend
from ddpx.lightning import internals
from ddpx.lightning.internals import Loops
from ddpx.lightning.loaders import TrainingLoaders
from ddpx.log import log

_QUIET_SKIP = 100


def _random_state(loaders: TrainingLoaders, backend: Backend) -> dict[str, Any]:
    """In types that `weights_only=True` loads."""
    kind, keys, *rest = np.random.get_state()
    version, words, spare = random.getstate()
    return {
        "loaders": [each.get_state() for each in loaders.generators()],
        "torch": torch.default_generator.get_state(),
        **backend.random_state(),
        "numpy": [kind, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest],
        "python": [version, torch.tensor(words), spare],
    }


def _set_random_state(loaders: TrainingLoaders, backend: Backend, state: dict[str, Any]) -> None:
    for each, saved in zip(loaders.generators(), state["loaders"], strict=False):
        each.set_state(saved)
    torch.default_generator.set_state(state["torch"])
    backend.set_random_state(state)
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))


class DataPosition:
    """Lightning saves rank 0's loader alone, and restarts it before the sampler knows its epoch."""

    def __init__(self, loops: Loops, backend: Backend) -> None:
        self._loops, self._loaders = loops, TrainingLoaders(loops)
        self._random_state = functools.partial(_random_state, self._loaders, backend)
        self._set_random_state = functools.partial(_set_random_state, self._loaders, backend)
        self._at_epoch_start = self._at_validation_start = self._random_state()
        self._resuming: dict[str, Any] | None = None
        loops.before_loader_starts(self._note_epoch_start)
        loops.before_validation(self._note_validation_start)
        loops.around_fetch(self._loaders.note_states_before_prefetch, lambda: None)
        loops.before_epoch(self._restore_generators)
        loops.after_epoch_setup(self._resume)
        self._loaders.hold_back_while(lambda: self._resuming is not None)

    def of_this_rank(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._resuming is not None and "random" in self._resuming:
            return self._resuming
        own = {
            "loaders": self._loaders.states_after_trained_batches(internals.loader_states(checkpoint)),
            "random": self._random_state(),
            "random_at_epoch_start": self._at_epoch_start,
        }
        if internals.is_in_validation(checkpoint):
            # It will start again, and be followed by hooks that look for what the epoch logged.
            own |= {"random": self._at_validation_start, "metrics": self._loops.training_epoch_metrics()}
        return own

    def load(self, checkpoint: dict[str, Any], of_this_rank: dict[str, Any] | None) -> None:
        """Without this rank's own state, as in a checkpoint from another world size, use Lightning's."""
        internals.reopen_unfinished_epoch(checkpoint)
        if internals.is_in_validation(checkpoint):
            self._loops.validate_from_the_start(checkpoint, (of_this_rank or {}).get("metrics", {}))
        loaders = internals.loader_states(checkpoint, remove=True)
        self._resuming = of_this_rank or {"loaders": loaders}

    def _note_epoch_start(self) -> None:
        self._at_epoch_start = self._random_state()

    def _note_validation_start(self) -> None:
        self._at_validation_start = self._random_state()

    def _restore_generators(self) -> None:
        """Before the epoch's hooks, which may draw or seed."""
        if self._resuming is not None and "random" in self._resuming:
            self._set_random_state(self._resuming["random"])

    def _resume(self) -> None:
        saved, self._resuming = self._resuming, None
        if saved is None:
            return
        self._loops.leave_finished_epoch()
        loaders, done, is_own = self._loaders, self._loops.batches_done_in_epoch, "random" in saved
        if done == 0:
            self._loops.end_epoch_as_usual()
            self._note_epoch_start()
            loaders.start_epoch(saved["loaders"])
            return
        if self._loops.trainer.is_last_batch:
            loaders.restore_streams(saved["loaders"])
            return
        self._loops.end_epoch_as_usual()
        if is_own:
            self._set_random_state(saved["random_at_epoch_start"])
        self._note_epoch_start()
        if loaders.can_resume and saved["loaders"]:
            loaders.continue_epoch(saved["loaders"], skip=0)
        else:
            if (done > _QUIET_SKIP or loaders.has_a_stream) and self._loops.trainer.is_global_zero:
                log.info(
                    f"Reading {done} batches again to find the place. A loader that does not start over "
                    "loses them: give it state_dict and load_state_dict."
                )
            loaders.continue_epoch([], skip=done)
        if is_own:
            self._set_random_state(saved["random"])
