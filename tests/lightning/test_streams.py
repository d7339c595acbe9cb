"""A resumed run takes from a stream the items that an unbroken run does."""

import itertools

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.harness import run_ranks
from tests.lightning.modules import TRACED, trainer


class Queue(IterableDataset):
    """Hands out each item once, whoever asks. It gives four an epoch."""

    def __init__(self, first):
        self.items, self.starts = itertools.count(first), 0

    def __iter__(self):
        self.starts += 1
        return (torch.tensor([float(item)]) for item in itertools.islice(self.items, 4))


class Endless(IterableDataset):
    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield torch.tensor([self.place - 1.0])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Restarting:
    """Its state is a place within one epoch."""

    place = resume_at = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.place, self.resume_at = self.resume_at, 0
        while self.place < 6:
            self.place += 1
            yield torch.tensor([self.place - 1.0])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.resume_at = state["place"]


class Seeing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def on_train_epoch_start(self):
        self.drawn = torch.rand(()).item()

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(int(batch))

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(loader, source=None, **options):
    L.seed_everything(0, verbose=False)
    savers = [
        ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False),
        ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False),
    ]
    options |= {"callbacks": savers, "enable_checkpointing": True} if source is None else {}
    trainer(TRACED, 1, **options).fit(module := Seeing(), loader, ckpt_path=source)
    return module


def streams(_):
    for limit in ({"max_epochs": 2}, {"max_steps": 8}):
        unbroken = fit(DataLoader(Queue(0), None), **limit)
        assert unbroken.seen == list(range(8))
        for source in ("epoch=0.ckpt", "step=4.ckpt"):
            resumed = fit(DataLoader(queue := Queue(4), None), source, **limit)
            assert (resumed.seen, queue.starts) == ([4, 5, 6, 7], 1), (limit, source)
            assert source.startswith("step") or resumed.drawn == unbroken.drawn, limit

    for batches in (4, 6):
        fit(Restarting(), max_epochs=1, limit_train_batches=batches)
        resumed = fit(Restarting(), "epoch=0.ckpt", max_epochs=2, limit_train_batches=batches)
        assert resumed.seen == list(range(batches))

    for make in (Endless, lambda: StatefulDataLoader(Endless(), batch_size=None)):
        assert fit(make(), max_steps=6).seen == list(range(6))
        assert fit(make(), "step=3.ckpt", max_steps=6).seen == [3, 4, 5]
        assert fit(make(), max_epochs=2, limit_train_batches=3).seen == list(range(6))
        for source, expected in (
            ("epoch=0.ckpt", [3, 4, 5]),
            ("step=3.ckpt", [3, 4, 5]),
            ("step=4.ckpt", [4, 5]),
        ):
            assert fit(make(), source, max_epochs=2, limit_train_batches=3).seen == expected, source


@pytest.mark.eager
def test_no_item_is_dropped_or_repeated():
    run_ranks(streams, 1)
