"""ddpx leans on private parts of Lightning and torch_xla. These tests fail first when those move."""

import re

import torch_xla
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

from ddpx.lightning.internals import Loops
from ddpx.lightning.loaders import Loaders
from ddpx.lightning.position import Tracker
from tests.harness import ROOT
from tests.lightning.modules import trainer


def test_every_hook_finds_its_place_in_lightning_and_is_undone():
    fitter = trainer("ddpx")
    epoch_loop = fitter.fit_loop.epoch_loop
    owners = [fitter.fit_loop, epoch_loop, epoch_loop.val_loop, epoch_loop.automatic_optimization]
    owners += [
        fitter._logger_connector,
        fitter._signal_connector,
        fitter._checkpoint_connector,
        fitter._data_connector,
    ]
    before, loops = [dict(vars(owner)) for owner in owners], Loops(fitter)
    for hook in (
        loops.around_optimization,
        loops.around_evaluation_batch,
        loops.enter_for_each_batch,
        loops.before_evaluation_loader_end,
        loops.around_sampler_choice,
        loops.around_checkpoint_choice,
        loops.after_batch,
        loops.after_epoch,
        loops.on_sigterm,
        loops.on_requeue_signal,
        loops.before_epoch,
        loops.before_validation,
        loops.before_batch,
        loops.before_epoch_end,
        loops.around_fit_loop,
        loops.after_loading,
        loops.after_restoring_counters,
        loops.around_restoring_after_tuning,
    ):
        hook(print)
    Tracker(loops, print), Loaders(loops, None)
    loops.around_fetch(print, print)
    loops.around_evaluation(print, print)
    loops.publish_training_metrics_lazily()
    loops.use_results(_ResultCollection)
    loops.evaluate_without_inference_mode()
    assert all(vars(owner).keys() != was.keys() for owner, was in zip(owners, before, strict=True))
    loops.restore()
    assert [vars(owner) for owner in owners] == before


def test_every_private_call_of_torch_xla_exists_and_is_made_in_the_xla_package():
    names = set()
    for file in (ROOT / "ddpx").rglob("*.py"):
        source = file.read_text()
        is_used = re.search(r"\._XLAC|_XLAC\.|import .*_XLAC", source)  # The observer only names it.
        assert not is_used or "xla" in file.relative_to(ROOT).parts, file
        names.update(
            re.findall(r"\b(?:_xla|_XLAC)\.(_[a-z]\w+)", source), re.findall(r'"(_xla_\w+)"', source)
        )
    assert len(names) > 30
    assert [name for name in names - {"_XLAC"} if not hasattr(torch_xla._XLAC, name)] == []
