"""Train while killing a random rank at random moments, and compare the weights with an unbroken run's."""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ddpx  # isort: skip
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ddpx.checkpoint.finding import newest_whole
from ddpx.membership.identity import on_this_host

STEPS_PER_EPOCH, BATCH_SIZE = 20, 8
EXIT_SECONDS, RUN_SECONDS = 40, 600
# Ranks fork from a server that has imported torch, so that a restart takes seconds.
processes = multiprocessing.get_context("forkserver")


class NoisySamples(Dataset):
    def __init__(self, size: int) -> None:
        self.samples = torch.randn(size, 32, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.samples[index] + 0.1 * torch.randn(32), self.samples[index, :4].argmax()


class Network(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(0.2), nn.Linear(256, 4)
        )

    def training_step(self, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Progress(lightning.Callback):
    def __init__(self, step: Any) -> None:
        self.step = step

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.step.value = trainer.global_step


def train(environment: dict[str, str], folder: Path, epochs: int, step: Any, layout: str) -> None:
    os.environ.update(environment)
    sys.stderr = (folder / f"rank{environment['RANK']}.log").open("a", buffering=1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    multiprocessing.set_start_method("fork", force=True)
    lightning.seed_everything(0, workers=True, verbose=False)
    ranks, network = int(environment["WORLD_SIZE"]), Network()
    trainer = lightning.Trainer(
        strategy=ddpx.DDPXStrategy(
            zero=layout == "zero", fsdp=layout == "fsdp", replay=True, async_save=True, timeout=15
        ),
        accelerator="cpu",
        devices=ranks,
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[Progress(step), ModelCheckpoint(folder, every_n_train_steps=3)],
    )
    loader = DataLoader(
        NoisySamples(ranks * STEPS_PER_EPOCH * BATCH_SIZE), BATCH_SIZE, shuffle=True, num_workers=1
    )
    trainer.fit(network, loader, ckpt_path=newest_whole(folder) if trainer.is_global_zero else None)
    if trainer.is_global_zero:
        torch.save(network.state_dict(), folder / "weights.pt")


def attempt(
    folder: Path, ranks: int, epochs: int, layout: str, kill: tuple[int, int, float] | None = None
) -> float:
    """Run the job. `kill` is a rank, a step and a delay. Returns how long the others took to exit."""
    step = processes.RawValue("q", 0)
    job = [
        processes.Process(target=train, args=(place.as_environment(), folder, epochs, step, layout))
        for place in on_this_host(ranks)
    ]
    try:
        for process in job:
            process.start()
        deadline = time.monotonic() + RUN_SECONDS
        if kill is not None:
            victim, at_step, delay = kill
            while step.value < at_step and time.monotonic() < deadline and all(p.is_alive() for p in job):
                time.sleep(0.001)
            time.sleep(delay)
            if not all(process.is_alive() for process in job):
                sys.exit(f"The job ended before it could be killed.\n{logs(folder)}")
            job[victim].kill()
            deadline = time.monotonic() + EXIT_SECONDS
        since = time.monotonic()
        for process in job:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in job]
        if None in codes or (kill is None and any(codes)):
            sys.exit(f"A rank hung or failed: exit codes {codes}.\n{logs(folder)}")
        return time.monotonic() - since
    finally:
        for process in job:
            process.kill()


def logs(folder: Path) -> str:
    return "\n".join(log.read_text()[-3000:] for log in sorted(folder.glob("*.log")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="chooses the ranks and the moments")
    parser.add_argument("--layout", choices=("zero", "fsdp"), default="zero")
    arguments = parser.parse_args()
    processes.set_forkserver_preload(["ddpx", "ddpx.lightning.strategy"])
    draw, epochs = random.Random(arguments.seed), arguments.kills + 3
    steps = sorted(draw.sample(range(1, arguments.kills * STEPS_PER_EPOCH), arguments.kills))
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as broken:
        print(f"Training {epochs * STEPS_PER_EPOCH} steps unbroken.", flush=True)
        attempt(Path(unbroken), arguments.ranks, epochs, arguments.layout)
        for number, step in enumerate(steps, 1):
            # One kill in five lands while the job starts, loads its checkpoint or compiles.
            at_step, delay = (0, draw.uniform(0, 1)) if draw.random() < 0.2 else (step, draw.uniform(0, 0.02))
            victim = draw.randrange(arguments.ranks)
            seconds = attempt(
                Path(broken), arguments.ranks, epochs, arguments.layout, (victim, at_step, delay)
            )
            moment = f"step {at_step}" if at_step else "the start"
            print(
                f"{number}: killed rank {victim} {delay:.3f} s after {moment}; all gone in {seconds:.1f} s.",
                flush=True,
            )
        attempt(Path(broken), arguments.ranks, epochs, arguments.layout)
        expected, actual = (
            torch.load(Path(name, "weights.pt"), weights_only=True) for name in (unbroken, broken)
        )
    if different := [name for name in expected if not torch.equal(expected[name], actual[name])]:
        sys.exit(
            f"After {arguments.kills} kills, these differ from the unbroken run: {', '.join(different)}."
        )
    print(
        f"After {arguments.kills} kills, all {len(expected)} tensors equal the unbroken run's, bit for bit."
    )


if __name__ == "__main__":
    main()
