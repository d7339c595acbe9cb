"""What one rank of `ddpx.evaluate` does."""

import json
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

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
from ddpx.cli.job.predictions import Predictions
from ddpx.errors import DDPXError
from ddpx.lightning.internals import Loops
from ddpx.recipes.data import RecipeData
from ddpx.storage import secrets
from ddpx.weights import configs, record

EVALUATION_VERSION = 1


def _to_write(location: str) -> storage.Place:
    return storage.with_parent(storage.at(location))


def evaluate(config: Config, folder: RunFolder) -> None:
    request = json.loads(folder.evaluation_request.read_text())
    replicas = int(config.trainer.devices) * int(config.trainer.num_nodes)
    lightning.seed_everything(config.seed, workers=True, verbose=False)
    data = build.build_data(config)
    if "chat_template" in request and (tokenizer := configs.tokenizer_of(None, data)) is not None:
        tokenizer.chat_template = request["chat_template"]
    if isinstance(data, RecipeData):
        data.load(replicas, will_train=False)
    task = build.build_task(config, data, replicas)
    weights.store_changes(task, base=request.get("base"))
    loaded: dict[str, Any] = {}

    def check(checkpoint: dict[str, Any]) -> None:
        loaded["steps"] = checkpoint.get("global_step")  # A live run may have replaced the file by the end.
        record.refuse_other_base(
            record.of_checkpoint(checkpoint.get(KEY, {}), "the checkpoint", None), task, data
        )

    add_to_hook(task, "on_load_checkpoint", check)
    writers = [Predictions(_to_write(request["predictions"]))] if request["predictions"] else []
    users = build.instantiate(config.callbacks, "callbacks").values()  # They may log metrics.
    trainer = trainers.trainer_of(
        config,
        folder,
        strategy=trainers.strategy_of(config),
        logger=MetricsFile(folder.path),
        callbacks=[*writers, *(each for each in users if not isinstance(each, Checkpoint | ProgressBar))],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    resuming.allow_plain_data()
    unloaded = [request["checkpoint"]]
    Loops(trainer).around_checkpoint_choice(lambda _: unloaded.pop() if unloaded else None)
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
    if unloaded:
        raise DDPXError(f"{type(task).__name__} has no validation_step or test_step with a loader for it.")
    if trainer.is_global_zero:
        result = {
            "format_version": EVALUATION_VERSION,
            "ddpx_version": ddpx.__version__,
            "checkpoint": request["checkpoint"],
            "steps": loaded.get("steps"),
            "device": config.device,
            "world_size": trainer.world_size,
            "data": secrets.unnumbered(config.data),
            "metrics": metrics,
        }
        write_json(_to_write(request["to"]), result)
        print(f"{trainers.described(metrics)}\nSaved as {request['to']}")
