"""What each rank must save, beyond Lightning's own state, to go on exactly where it stopped."""

import random
from typing import Any

import numpy as np
import torch

from ddpx.lightning import internals
from ddpx.lightning.internals import Loops
from ddpx.step.explain import log

_QUIET_SKIP = 100


def _random_state(loops: Loops) -> dict[str, Any]:
    """In types that `weights_only=True` loads."""
    kind, keys, *rest = np.random.get_state()
    version, words, spare = random.getstate()
    return {
        "loaders": [generator.get_state() for generator in loops.loader_generators()],
        "torch": torch.get_rng_state(),
        "numpy": [kind, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest],
        "python": [version, torch.tensor(words), spare],
    }


def _set_random_state(loops: Loops, state: dict[str, Any]) -> None:
    for generator, saved in zip(loops.loader_generators(), state["loaders"], strict=False):
        generator.set_state(saved)
    torch.set_rng_state(state["torch"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))


class DataPosition:
    """Lightning saves rank 0's loader alone, and restarts it before the sampler knows its epoch."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._at_epoch_start = _random_state(self._loops)
        self._resuming: dict[str, Any] | None = None
        loops.before_loader_starts(self._note_epoch_start)
        loops.after_epoch_setup(self._resume)

    def of_this_rank(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._resuming is not None and "random" in self._resuming:
            return self._resuming
        loaders = internals.loader_states(checkpoint)
        return {
            "loaders": loaders,
            "random": _random_state(self._loops),
            "random_at_epoch_start": self._at_epoch_start,
        }

    def load(self, checkpoint: dict[str, Any], of_this_rank: dict[str, Any] | None) -> None:
        """Without this rank's own state, as in a checkpoint from another world size, use Lightning's."""
        internals.reopen_unfinished_epoch(checkpoint)
        loaders = internals.loader_states(checkpoint, remove=True)
        self._resuming = of_this_rank or {"loaders": loaders}

    def _note_epoch_start(self) -> None:
        self._at_epoch_start = _random_state(self._loops)

    def _resume(self) -> None:
        saved, self._resuming = self._resuming, None
        if saved is None:
            return
        loops, done, is_own = self._loops, self._loops.batches_done_in_epoch, "random" in saved
        if is_own:
            _set_random_state(loops, saved["random_at_epoch_start" if done else "random"])
        self._note_epoch_start()
        if done == 0:
            loops.restart_loader([], skip=0)
            return
        if loops.loaders_can_resume and saved["loaders"]:
            loops.restart_loader(saved["loaders"], skip=0)
        else:
            if done > _QUIET_SKIP and loops.trainer.is_global_zero:
                log.info(f"Reading {done} batches again to find the place.")
            loops.restart_loader([], skip=done)
        if is_own:
            _set_random_state(loops, saved["random"])
