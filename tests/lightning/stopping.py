"""A small run that depends on all that a resume could lose, its loaders, and ways to stop it."""

import contextlib
import csv
import dataclasses
import itertools
import os
import random
import shutil
import signal
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpx.capture.arguments import named_leaves
from tests.lightning.modules import trainer

BATCHES, EPOCHS = 3, 3


def noise():
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 10


class Numbers(Dataset):
    def __init__(self, size, is_noisy=True):
        self.size, self.is_noisy = size, is_noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + (noise() if self.is_noisy else 0.0)


class Plain(IterableDataset):
    shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch  # Under a name that ddpx cannot know.

    def __iter__(self):
        return (each + self.shift + noise() for each in random.sample(range(9), 2 * BATCHES))


class Spanning(IterableDataset):
    """Each epoch goes on where the last one ended."""

    place = 0

    def __iter__(self):
        for _ in range(2 * BATCHES):
            self.place += 1
            yield self.place + noise()

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Endless(Spanning):
    def __iter__(self):
        return itertools.chain.from_iterable(Spanning.__iter__(self) for _ in itertools.count())


class Remembering(Sampler):
    """Each order follows from the last one, from a count of its own, and from its own generator."""

    def __init__(self, size):
        self.order, self.passes, self.generator = list(range(size)), 0, np.random.default_rng(1)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.order)
        return ((each + self.passes) % len(self) for each in self.order)


class Augmented(Numbers):
    def __init__(self, size):
        super().__init__(size)
        self.transforms = [{"a": random.Random(2), "b": np.random.RandomState(3)}]

    def __getitem__(self, index):
        return index + sum(each.random() for each in self.transforms[0].values())


def remembering(task):
    size = 2 * BATCHES * task.trainer.world_size
    return DataLoader(Augmented(size), 2, sampler=Remembering(size))


def hub_stream(task, rows=2 * BATCHES, shards=2):
    import datasets

    table = datasets.Dataset.from_dict({"x": [float(task.global_rank + row) for row in range(rows)]})
    return table.to_iterable_dataset(num_shards=shards)


def shuffled(task, batches=BATCHES, kind=DataLoader, is_noisy=True, **options):
    return kind(
        Numbers(2 * batches * task.trainer.world_size, is_noisy), batch_size=2, shuffle=True, **options
    )


def stateful(task, batches=BATCHES, **options):
    data = Numbers(2 * batches * task.trainer.world_size, is_noisy=not options)
    sampler = DistributedSampler(data, task.trainer.world_size, task.global_rank)
    return StatefulDataLoader(data, 2, sampler=sampler, **options)


class Rows:
    columns = ("text",)

    def items(self, rows):
        return [float(row.fields["text"]) for row in rows]

    def sample(self, item, seed):
        return item + seed % 7 / 10


def own_stream(task):
    from ddpx.data.loader import StreamLoader
    from ddpx.data.sources import files_at
    from ddpx.data.stream import Stream

    ranks, file = task.trainer.world_size, Path(f"rows{task.global_rank}.jsonl")
    file.write_text("".join(f'{{"text": "{row}"}}\n' for row in range(2 * BATCHES * ranks)))
    return StreamLoader(
        stream=Stream(files_at(str(file), by_split=False)["train"], Rows()),
        batch_size=2,
        workers=0,
        rank=task.global_rank,
        ranks=ranks,
        accumulated=task.trainer.accumulate_grad_batches,
        epoch=lambda: task.current_epoch,
    )


def drawn(task):
    return DataLoader(torch.rand(2 * BATCHES * task.trainer.world_size) + task.current_epoch, 2, shuffle=True)


# Each gives BATCHES an epoch. Beside it are the Trainer's options that it needs.
LOADERS = {
    "shuffled": (shuffled, {}),
    "own generator": (
        lambda task: shuffled(task, generator=torch.Generator().manual_seed(1)),
        {"use_distributed_sampler": False, "limit_train_batches": BATCHES},
    ),
    "state of its own": (remembering, {}),
    "workers": (lambda task: shuffled(task, num_workers=1), {}),
    "persistent workers": (
        lambda task: shuffled(task, is_noisy=False, num_workers=1, persistent_workers=True),
        {},
    ),
    "stateful": (stateful, {}),
    "stateful, shuffled": (lambda task: shuffled(task, kind=StatefulDataLoader), {}),
    "stateful, workers": (lambda task: stateful(task, num_workers=1), {}),
    "iterable": (lambda task: DataLoader(Plain(), 2), {}),
    "stream across epochs": (
        lambda task: StatefulDataLoader(Endless(), 2),
        {"limit_train_batches": BATCHES},
    ),
    "datasets": (lambda task: StatefulDataLoader(hub_stream(task), 2), {}),
    "datasets, no set_epoch": (lambda task: StatefulDataLoader(hub_stream(task), 2), {}),
    "datasets, shuffled": (
        lambda task: StatefulDataLoader(hub_stream(task).shuffle(0, buffer_size=3), 2),
        {},
    ),
    "datasets, plain loader": (lambda task: DataLoader(hub_stream(task).shuffle(0, buffer_size=3), 2), {}),
    "datasets, workers": (
        lambda task: StatefulDataLoader(hub_stream(task, 8), 2, num_workers=2),
        {"limit_train_batches": BATCHES},
    ),
    "combined, cycling": (lambda task: [shuffled(task), shuffled(task, 1), stateful(task, 2)], {}),
    "combined, no length": (
        lambda task: [DataLoader(Plain(), 2), shuffled(task, 2), StatefulDataLoader(hub_stream(task, 4), 2)],
        {},
    ),
    "combined, longest": (
        lambda task: CombinedLoader([shuffled(task), stateful(task, 1), shuffled(task, 1)], "max_size"),
        {},
    ),
    "combined, shortest": (
        lambda task: CombinedLoader([DataLoader(Plain(), 2), StatefulDataLoader(Endless(), 2)], "min_size"),
        {},
    ),
    "ddpx's stream": (own_stream, {}),
    "reloaded": (drawn, {"reload_dataloaders_every_n_epochs": 1}),
    "reloaded at times": (drawn, {"reload_dataloaders_every_n_epochs": 2}),
}
VALIDATIONS = {
    "each epoch": {},
    "every 2 batches": {"val_check_interval": 2, "check_val_every_n_epoch": None},
    "every 2 epochs": {"check_val_every_n_epoch": 2},
}


@dataclasses.dataclass(frozen=True)
class Case:
    loader: str
    way: str
    accumulated: int = 1
    validation: str = "each epoch"
    strategy: tuple = ()


class Task(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.events = case, []
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
        self.register_buffer("average", torch.zeros(4))
        self.mean = torchmetrics.MeanMetric(nan_strategy="disable")

    def note(self, *event):
        if not self.trainer.sanity_checking:
            self.events.append((*event, self.current_epoch, self.trainer.fit_loop.total_batch_idx))

    def train_dataloader(self):
        return LOADERS[self.case.loader][0](self)

    def val_dataloader(self):
        return DataLoader(torch.rand(2 * self.trainer.world_size), 1)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        tensors = [each for each in named_leaves({"batch": batch}).values() if each is not None]
        return sum(each.float() for each in tensors)[:, None] / 10

    def loss(self, batch):
        return (self.net(batch) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        self.mean(loss := self.loss(batch))
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), on_step=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.SGD(self.parameters(), 0.05, 0.9), torch.optim.lr_scheduler
        # No loss improves by that much, so each of its steps but the first lowers the rate.
        plateau = schedules.ReduceLROnPlateau(optimizer, "min", 0.7, 0, threshold=0.999)
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": schedules.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]

    def on_train_epoch_start(self):
        self.note("epoch start", noise())
        self.net[1].train(self.current_epoch != 1)
        loaders = self.trainer.train_dataloader
        for loader in loaders if isinstance(loaders, list) else [loaders]:
            if (
                hasattr(getattr(loader, "dataset", None), "set_epoch")
                and "no set_epoch" not in self.case.loader
            ):
                loader.dataset.set_epoch(self.current_epoch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("batch", batch_idx, batch.cpu().flatten().tolist(), self.trainer.is_last_batch)
        self.average.lerp_(self.net[0].bias.detach(), 0.5)

    def on_validation_start(self):
        self.note("validation start")

    def on_validation_end(self):
        self.note("validation end", self.training)

    def on_train_epoch_end(self):
        self.note("epoch end", float(self.trainer.callback_metrics["loss_epoch"]))

    def on_save_checkpoint(self, checkpoint):
        self.events_at_save = len(self.events)


class Killed(SIGTERMException):
    """Of this kind, so that the ranks can go on to another fit."""


class Stopper(L.Callback):
    """Stops the run in one way, once it has trained on `at` batches."""

    def __init__(self, way, at):
        self.way, self.at = way, at

    def on_train_batch_start(self, trainer, *_):
        done = trainer.fit_loop.total_batch_idx
        if self.way == "error" and done == self.at:
            trainer.save_checkpoint("run/last.ckpt")
            raise Killed
        if self.way == "SIGTERM" and done + 1 == self.at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_batch_end(self, trainer, *_):
        done = trainer.fit_loop.total_batch_idx + 1
        if self.way.startswith("should_stop") and done == self.at:
            trainer.should_stop = True
        if self.way.startswith("kill") and done > self.at:
            raise Killed


class Clock(Timer):
    """Each batch takes a second."""

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def time_elapsed(self, stage="train"):
        return self.trainer.fit_loop.total_batch_idx + 1


class AtBatch(ModelCheckpoint):
    def __init__(self, at):
        super().__init__("run", "last", every_n_train_steps=1, enable_version_counter=False)
        self.at = at

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.at:
            self._save_checkpoint(trainer, "run/last.ckpt")


WAYS = (
    "kill after a batch's checkpoint",
    "kill after the default checkpoint",
    "error",
    "SIGTERM",
    "max_steps",
    "max_time",
    "should_stop",
    "should_stop, saved after fit",
)


def steps_in(batches, accumulated):
    epochs, rest = divmod(batches, BATCHES)
    return epochs * -(-BATCHES // accumulated) + -(-rest // accumulated)


@dataclasses.dataclass
class Outcome:
    events: list
    weights: dict
    rows: list
    patience_used: int


def fit(case, at=None):
    """Go on from run/last.ckpt if it is there, and stop after `at` batches."""
    L.seed_everything(0, workers=True, verbose=False)
    way, task = case.way if at else "", Task(case)
    watcher = EarlyStopping("val_epoch", min_delta=1e9, patience=99, strict=False)
    saver = (
        AtBatch(at) if "batch's" in case.way else ModelCheckpoint("run", "last", enable_version_counter=False)
    )
    is_saved_by_hand = way in ("error", "SIGTERM") or "after fit" in way
    if at is None or is_saved_by_hand:
        saver = ModelCheckpoint("run", save_top_k=0)
    callbacks = [Stopper(way, at), watcher, saver, *([Clock({"seconds": at})] if way == "max_time" else [])]
    fitter = trainer(
        dict(case.strategy),
        torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        max_epochs=EPOCHS,
        max_steps=steps_in(at, case.accumulated) if way == "max_steps" else -1,
        accumulate_grad_batches=case.accumulated,
        callbacks=callbacks,
        enable_checkpointing=True,
        logger=CSVLogger("run", name="", version=""),
        log_every_n_steps=3 - case.accumulated,
        num_sanity_val_steps=1,
        enable_autolog_hparams=False,
        **LOADERS[case.loader][1] | VALIDATIONS[case.validation],
    )
    task.events_at_save = 0
    with contextlib.suppress(SIGTERMException), warnings.catch_warnings(action="ignore"):
        fitter.fit(task, ckpt_path="run/last.ckpt" if os.path.exists("run/last.ckpt") else None)
        if is_saved_by_hand and at:
            fitter.save_checkpoint("run/last.ckpt")
    if at:
        del task.events[task.events_at_save :]
    if way == "max_time":
        assert not fitter.fit_loop._should_accumulate(), "max_time stopped within an accumulation"
    rows = []
    if at is None and fitter.is_global_zero:
        with open("run/metrics.csv", newline="") as file:
            rows = list(csv.DictReader(file))
    weights = {name: each.detach().cpu().tolist() for name, each in task.state_dict().items()}
    return Outcome(task.events, weights, rows, watcher.wait_count)


def joined(whole, events, more, way):
    """A stop's own validation and end of epoch, which `whole` lacks, are left out."""
    if way.startswith(("max", "should")):
        agreed = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(events, whole, strict=False))
        )
        extra = [event for event in events[agreed:] if event not in whole]
        assert not any(event[0] in ("batch", "epoch start") for event in extra), extra
        events = [event for event in events if event not in extra]
    return events + more


def on_first_rank(action, *args):
    is_joined = torch.distributed.is_initialized()
    if is_joined:
        torch.distributed.barrier()
    if not is_joined or torch.distributed.get_rank() == 0:
        action(*args)
    if is_joined:
        torch.distributed.barrier()


def use(folder):
    """Make `run` a copy of `folder`, or with None an empty one."""
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(folder, "run") if folder else os.mkdir("run")


def keep(folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree("run", folder)


def check(case, series):
    """Each of `series` is the numbers of batches after which to stop, before running to the end."""
    on_first_rank(use, None)
    whole, first_runs = fit(case), {}
    assert sum(event[0] == "batch" for event in whole.events) == BATCHES * EPOCHS
    for stops in series:
        if case.way.startswith(("should_stop", "max_time")):  # At the last batch, these end a whole run.
            stops = tuple(min(at, BATCHES * EPOCHS - 1) for at in stops)
        first = stops[0]
        if first not in first_runs:
            on_first_rank(use, None)
            first_runs[first] = fit(case, first).events
            on_first_rank(keep, f"after {first}")
        on_first_rank(use, f"after {first}")
        events = first_runs[first]
        for at in (*stops[1:], None):
            outcome = fit(case, at)
            events = joined(whole.events, events, outcome.events, case.way)
        outcome.events = events
        for name, expected in vars(whole).items():
            assert getattr(outcome, name) == expected, f"{name} differ after stops at {stops}"


STOPS = range(1, BATCHES * EPOCHS + 1)
# One run that stops after every batch.
IN_TURN = [tuple(STOPS)]
EACH = [(first,) for first in STOPS]
PAIRS = list(itertools.combinations(STOPS, 2))
