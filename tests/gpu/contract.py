"""ddpx's promises, checked on each rank of a job. A check returns its row's detail, or raises."""

import json
import os
import signal
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, DistributedSampler

import ddpx
from benchmarks.gpu.backends import require_kind
from ddpx.checking import suite
from tests.gpu.training import (
    BATCH,
    DTYPES,
    STEPS,
    Model,
    dataset,
    fit,
    reference_weights,
    trainer_for,
    weights_of,
)

# As a share of the distance that training moves the weights. Products in TF32 miss the first.
TOLERANCES = {"32-true": 3e-5, "16-mixed": 4 * 2**-10, "bf16-mixed": 4 * 2**-7}
_STOP_AT = STEPS + 2  # In the middle of the second epoch.


def _verdicts(names):
    """Those that `ddpx.checking.suite.run` has written to this folder."""
    verdicts = [json.loads(line) for line in Path("verdicts").read_text().splitlines()]
    if failed := [f"{name}: {detail}" for name, has_passed, detail in verdicts if not has_passed]:
        raise AssertionError("; ".join(failed))
    assert [name for name, *_ in verdicts] == names, f"only {len(verdicts)} of {len(names)} checks ran"
    return verdicts


def collectives(setup):
    """What `python -m ddpx.check` runs: each collective, and a loop of one's own."""
    backend = setup.options["backend"]
    require_kind(ddpx.init(setup.kind, backend=backend), setup.kind)
    names = [name for name in suite.checks(backend) if name != suite.AFTER_A_RESTART]
    suite.run(rank := int(os.environ.get("RANK", 0)), Path(), names)
    return f"the {len(_verdicts(names))} checks of `ddpx.check`" if rank == 0 else ""


def compile_cache(setup):
    """One process compiles a step, and a new one must load it."""
    names = ["one compile", suite.AFTER_A_RESTART]
    for name in names:
        ddpx.launch(suite.run, (Path.cwd(), [name]), setup.kind, 1, backend=setup.options["backend"])
    return _verdicts(names)[-1][-1]


def like_pytorch(setup, precision="32-true", **options):
    expected, model = reference_weights(setup, precision), Model()
    start, trainer = weights_of(model), trainer_for(setup, options, precision=precision)
    data = dataset(setup.ranks)
    in_order = DistributedSampler(data, setup.ranks, int(os.environ.get("RANK", 0)), shuffle=False)
    found = fit(setup, trainer, model, DataLoader(data, BATCH, sampler=in_order))
    assert model.computed_in == DTYPES[precision], f"it computed in {model.computed_in}"
    error = float((found - expected).norm() / (expected - start).norm())
    detail = f"{error:.0e} from PyTorch on {setup.reference_device.upper()}"
    assert error <= TOLERANCES[precision], f"{detail}, and {TOLERANCES[precision]:.0e} is allowed"
    report = trainer.strategy.report()
    if graphs := report["graphs"]:
        detail += f"; {len(graphs)} graph"
        assert len(graphs) == 1, f"{detail}: {graphs[-1]['reason']}"
    if report["backend"] != "eager":
        detail += f"; {report['replayed_calls']} of {STEPS} steps replayed"
        assert report["replayed_calls"], f"{detail}: {report['not_replayed']}"
    if report["backend"] == "native" and setup.kind == "gpu":
        detail += f", {report['cuda_graph_calls']} as CUDA graphs"
        assert report["cuda_graph_calls"], detail
    assert not report["graph_cuts"], f"{detail}; the step was cut: {report['graph_cuts'][0]}"
    return detail


def _two_epochs(setup, seed=0, source=None, **arguments):
    """With dropout and shuffling, so that a resume needs every generator's state."""
    model = Model(dropout=0.5)
    L.seed_everything(0, verbose=False)
    torch.manual_seed(seed)
    return fit(setup, trainer_for(setup, max_epochs=2, **arguments), model, ckpt_path=source)


def like_no_replay(setup):
    """With dropout under activation checkpointing, and accumulation, each of which has its own trap."""
    outcomes = []
    for replay in (False, "auto"):
        model, options = Model(dropout=0.5), {"replay": replay, "activation_checkpointing": True}
        options["compile"] = bool(replay) and setup.options.get("compile", False)
        trainer, start = (
            trainer_for(setup, options, max_epochs=3, accumulate_grad_batches=2),
            weights_of(model),
        )
        outcomes.append(fit(setup, trainer, model))
    assert trainer.strategy.report()["replayed_calls"], trainer.strategy.report()["not_replayed"]
    return _require_same(setup, *outcomes, start)


def _require_same(setup, expected, found, start):
    """Compiled steps round differently from the recorded ones, which a resume takes at other places."""
    if not setup.options.get("compile"):
        assert torch.equal(found, expected), f"off by {(found - expected).abs().max():.0e}"
        return "bit for bit"
    error = float((found - expected).norm() / (expected - start).norm())
    assert error <= TOLERANCES["32-true"], f"off by {error:.0e}"
    return f"to {error:.0e}"


def _resumes_exactly(setup, source, expected):
    step = torch.load(source, weights_only=True)["global_step"]
    assert STEPS < step < 2 * STEPS, f"the checkpoint is of step {step}"
    found = _two_epochs(setup, seed=1, source=source)
    return (
        f"resumed at step {step} of {2 * STEPS}, {_require_same(setup, expected, found, weights_of(Model()))}"
    )


def resume(setup):
    saver = ModelCheckpoint(".", "middle", every_n_train_steps=_STOP_AT)
    expected = _two_epochs(setup, callbacks=[saver], enable_checkpointing=True)
    return _resumes_exactly(setup, "middle.ckpt", expected)


class _Preempted(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == _STOP_AT - 1 and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def preemption(setup):
    """SIGTERM reaches the last rank alone. All must stop at one step, and save."""
    expected = _two_epochs(setup)
    try:
        _two_epochs(setup, callbacks=[_Preempted()])
    except SIGTERMException:
        return f"stopped on SIGTERM, and {_resumes_exactly(setup, 'last.ckpt', expected)}"
    raise AssertionError("training went on to its end after SIGTERM")
