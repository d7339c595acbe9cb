"""What one rank of `ddpx.evaluate` or `ddpx.predict` does."""

import json
import logging
import os
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Subset

import ddpx
from ddpx import storage, weights
from ddpx.checkpoint.reading import KEY
from ddpx.cli.callbacks.hooks import add_to_hook
from ddpx.cli.callbacks.metrics_file import MetricsFile
from ddpx.cli.config import build
from ddpx.cli.config.schema import Config
from ddpx.cli.folder import resuming
from ddpx.cli.folder.run_folder import RunFolder, write_json
from ddpx.cli.job import trainers
from ddpx.cli.job.predictions import NamedPredictions, Predictions
from ddpx.errors import DDPXError
from ddpx.lightning.internals import Loops
from ddpx.recipes.data import RecipeData
from ddpx.storage import secrets
from ddpx.weights import configs, record

EVALUATION_VERSION = 1


def _to_write(location: str) -> storage.Place:
    return storage.with_parent(storage.at(location))


class _Restored:
    """A run's task and data, and a Trainer whose first loop loads the checkpoint."""

    def __init__(self, config: Config, folder: RunFolder, request: dict[str, Any]) -> None:
        self._config, self._folder, self._request = config, folder, request
        self.replicas = int(config.trainer.devices) * int(config.trainer.num_nodes)
        self.unloaded = [request["checkpoint"]]
        self.steps: int | None = None
        lightning.seed_everything(config.seed, workers=True, verbose=False)
        self.data = build.build_data(config)
        if "chat_template" in request and (tokenizer := configs.tokenizer_of(None, self.data)) is not None:
            tokenizer.chat_template = request["chat_template"]

    def task(self) -> lightning.LightningModule:
        # It would say that the head is new, though the checkpoint's is about to be loaded.
        logging.getLogger("ddpx.recipes.pretrained").setLevel(logging.WARNING)
        task = build.build_task(self._config, self.data, self.replicas)
        weights.store_changes(task, base=self._request.get("base"))

        def check(checkpoint: dict[str, Any]) -> None:
            self.steps = checkpoint.get("global_step")  # A live run may have replaced the file by the end.
            earlier = record.of_checkpoint(checkpoint.get(KEY, {}), "the checkpoint", None)
            record.refuse_other_base(earlier, task, self.data)

        add_to_hook(task, "on_load_checkpoint", check)
        return task

    def trainer(self, *writers: Predictions) -> lightning.Trainer:
        users = build.instantiate(self._config.callbacks, "callbacks").values()  # They may log metrics.
        trainer = trainers.trainer_of(
            self._config,
            self._folder,
            strategy=trainers.strategy_of(self._config),
            logger=MetricsFile(self._folder.path),
            callbacks=[*writers, *(each for each in users if not isinstance(each, Checkpoint | ProgressBar))],
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        resuming.allow_plain_data()
        Loops(trainer).around_checkpoint_choice(lambda _: self.unloaded.pop() if self.unloaded else None)
        return trainer


def _predict(run: _Restored, location: str, to: str) -> None:
    if not hasattr(run.data, "unlabelled_loader"):
        raise DDPXError(
            "ddpx.predict needs a data module with a method unlabelled_loader(path). For the samples of "
            "predict_dataloader, use `python -m ddpx.evaluate predictions=FILE`."
        )
    loader, origins = run.data.unlabelled_loader(location)
    inputs = {location, *(each.get("file", location) for each in origins)}
    if _identity(to) in map(_identity, inputs):
        raise DDPXError(f"to={to} would overwrite the data. Name another file.")
    if 0 < len(origins) < run.replicas:  # Lightning fails if a replica has nothing to predict.
        repeated = [index % len(origins) for index in range(run.replicas)]
        loader = DataLoader(Subset(loader.dataset, repeated), collate_fn=loader.collate_fn)
    task, writer = run.task(), NamedPredictions(_to_write(to), origins, configs.classes_of(run.data))
    trainer = run.trainer(writer)
    trainer.predict(task, loader, return_predictions=False, weights_only=True)
    if trainer.is_global_zero:
        print(f"Wrote {len(origins):,} predictions to {to}")


def _identity(location: Any) -> str:
    return str(location) if storage.is_url(location) else os.path.realpath(str(storage.at(location)))


def evaluate(config: Config, folder: RunFolder) -> None:
    request = json.loads(folder.evaluation_request.read_text())
    run = _Restored(config, folder, request)
    if "unlabelled" in request:
        return _predict(run, request["unlabelled"], request["predictions"])
    if isinstance(data := run.data, RecipeData):
        data.load(run.replicas, will_train=False)
    task = run.task()
    writers = [Predictions(_to_write(request["predictions"]))] if request["predictions"] else []
    trainer = run.trainer(*writers)
    metrics: dict[str, float] = {}
    if trainers.has_split(task, data, "validation_step", "val_dataloader"):
        trainer.validate(task, datamodule=data, verbose=False, weights_only=True)
        metrics |= trainers.scalars(trainer)
    if trainers.has_split(task, data, "test_step", "test_dataloader"):
        trainer.test(task, datamodule=data, verbose=False, weights_only=True)
        metrics |= trainers.scalars(trainer)
    if writers:
        owners = [each for each in (data, task) if each is not None]
        names = ("predict_dataloader", "val_dataloader", "test_dataloader")
        loaders = [getattr(each, name) for name in names for each in owners if is_overridden(name, each)]
        if not loaders:
            raise DDPXError("There is nothing to predict: no predict, validation or test loader.")
        owners[0].predict_dataloader = loaders[0]  # type: ignore[method-assign]
        trainer.predict(task, datamodule=data, return_predictions=False, weights_only=True)
    if run.unloaded:
        raise DDPXError(f"{type(task).__name__} has no validation_step or test_step with a loader for it.")
    if trainer.is_global_zero:
        result = {
            "format_version": EVALUATION_VERSION,
            "ddpx_version": ddpx.__version__,
            "checkpoint": request["checkpoint"],
            "steps": run.steps,
            "device": config.device,
            "world_size": trainer.world_size,
            "data": secrets.unnumbered(config.data),
            "metrics": metrics,
        }
        write_json(_to_write(request["to"]), result)
        print(f"{trainers.described(metrics)}\nSaved as {request['to']}")
