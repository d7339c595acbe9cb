"""Choose the checkpoint that a job resumes from, and see that it overwrites no other."""

import pathlib
import sys
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import Strategy

from ddpx import storage
from ddpx.checkpoint import finding
from ddpx.checkpoint.reading import plain_data
from ddpx.cli.folder.run_folder import RunFolder, kept_name
from ddpx.errors import DDPXError


def allow_plain_data() -> None:
    torch.serialization.add_safe_globals(plain_data())


def _hand_over_once(strategy: Strategy, checkpoint: dict[str, Any]) -> None:
    """Have the strategy return this checkpoint when Lightning next asks it to load one."""

    def loaded(*_: Any, **__: Any) -> dict[str, Any]:
        del strategy.load_checkpoint
        return checkpoint

    strategy.load_checkpoint = loaded  # type: ignore[method-assign]


def _load_first_whole(paths: list[str], trainer: Trainer) -> str | None:
    """Loading checks a checkpoint, and each rank checks its own parts, so nothing is read twice."""
    for path in paths:
        with finding.passing_over_if_torn(warns=trainer.is_global_zero):
            _hand_over_once(trainer.strategy, trainer.strategy.load_checkpoint(path, weights_only=True))
            return path
    return None


def choose(resume: str | None, folder: RunFolder, trainer: Trainer, lightnings_choice: Any) -> Any:
    """Every rank calls this once the job has met. Rank 0 chooses, by its own config and folder."""
    found: Any = [], resume or lightnings_choice
    if trainer.is_global_zero and resume == "auto":
        try:
            found = list(map(str, finding.candidates(folder.checkpoints))), lightnings_choice
        except DDPXError as error:
            found = DDPXError(f"{error} Nothing was changed. To go on without that file, move it away.")
    if isinstance(found := trainer.strategy.broadcast(found), DDPXError):
        raise found
    candidates, otherwise = found
    path = _load_first_whole(candidates, trainer) or otherwise
    if resume and trainer.is_global_zero:
        afresh = f"No checkpoint in {folder.checkpoints}: starting afresh."
        print(f"Resuming from {path}." if path else afresh, file=sys.stderr)
    return path


def set_aside(checkpoint: storage.Place, why: str) -> None:
    kept = checkpoint.rename(kept_name(checkpoint))
    print(f"{why} {checkpoint}, which is kept as {kept.name}.", file=sys.stderr)


def set_aside_unless_resumed(last: storage.Place, resumed: Any) -> None:
    """A run replaces only the checkpoint that it goes on from."""
    source = storage.at(resumed) if resumed else None
    if isinstance(last, pathlib.Path) and isinstance(source, pathlib.Path):
        is_same = last.exists() and source.exists() and last.samefile(source)
    else:
        is_same = str(last) == str(source)
    if not is_same and last.exists():
        set_aside(last, "This run did not resume from")
