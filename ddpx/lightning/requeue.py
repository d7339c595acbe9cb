"""The checkpoint of a SLURM requeue, which Lightning would load in every call that names no other."""

import os
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

# The checkpoints from which a `fit` of this process has run to its end.
_finished_with: set[str] = set()


def note_finished_fit(trainer: pl.Trainer) -> None:
    if trainer.ckpt_path:
        _finished_with.add(os.path.abspath(trainer.ckpt_path))


class CheckpointConnector(_CheckpointConnector):
    """Unasked, it loads `hpc_ckpt_N.ckpt` only in a `fit`, and only until one has finished with it."""

    _unasked_in: str | None = None

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        self._unasked_in = state_fn if ckpt_path is None else None
        return super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)

    @property
    def _hpc_resume_path(self) -> str | None:
        path = super()._hpc_resume_path
        if path is None or self._unasked_in is None:
            return path
        return path if self._unasked_in == "fit" and os.path.abspath(path) not in _finished_with else None
