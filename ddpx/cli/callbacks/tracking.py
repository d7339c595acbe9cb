"""The run's loggers: each gets the config, and a resumed run goes on in the tracker's same run."""

import itertools
import json
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ddpx import storage
from ddpx.cli.callbacks.changed_settings import recorded
from ddpx.cli.config import build
from ddpx.cli.config.schema import Config
from ddpx.cli.folder.run_folder import RunFolder, write_json
from ddpx.storage import secrets

_FILE, _FORMAT_VERSION = "tracking.json", 1
_WANDB, _MLFLOW = (f"lightning.pytorch.loggers.{each.__name__}" for each in (WandbLogger, MLFlowLogger))


def _earlier_runs(config: Config, folder: RunFolder) -> dict[str, str]:
    if config.resume is None:
        return {}
    run = folder.path if config.resume == "auto" else storage.at(config.resume).parent.parent
    try:
        return json.loads((run / _FILE).read_bytes())["runs"]
    except (FileNotFoundError, PermissionError):  # A signed URL opens the checkpoint alone.
        return {}


def _start_anew(tracker: str, earlier: str, why: object) -> None:
    print(f"{tracker} cannot go on with the run {earlier} ({why}), so this is a new one.", file=sys.stderr)


def _mlflow(section: dict[str, Any], key: str, earlier: str | None) -> Any:
    """What is deleted in MLflow stays in its store, and can be neither used nor made again."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    logger = build.instantiate(section, key)
    if "run_id" in section:
        return logger
    client = MlflowClient(logger._tracking_uri)
    if earlier:
        try:
            if client.get_run(earlier).info.lifecycle_stage == "active":
                client.update_run(earlier, status="RUNNING")
                return build.instantiate(section | {"run_id": earlier}, key)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        _start_anew("MLflow", earlier, "it was deleted")
    name = wanted = logger._experiment_name
    for number in itertools.count(2):
        if (found := client.get_experiment_by_name(name)) is None or found.lifecycle_stage == "active":
            break
        name = f"{wanted}-{number}"
    if name == wanted:
        return logger
    print(f"MLflow's experiment {wanted} was deleted, so this run goes to {name}.", file=sys.stderr)
    return build.instantiate(section | {"experiment_name": name}, key)


def _wandb(section: dict[str, Any], key: str, earlier: str | None) -> Any:
    """Its server refuses the id of a run that was deleted."""
    if earlier and not section.keys() & {"id", "version"}:
        import wandb

        logger = build.instantiate({"id": earlier, "resume": "allow"} | section, key)
        try:
            _ = logger.experiment
            return logger
        except wandb.Error as error:
            _start_anew("Weights & Biases", earlier, error)
    return build.instantiate(section, key)


def _hide_secrets_from(logger: Logger) -> None:
    """Lightning gives each logger the arguments that the module and the data module saved."""
    log = logger.log_hyperparams

    def log_hyperparams(params: Any, *args: Any, **kwargs: Any) -> None:
        log(secrets.removed(params), *args, **kwargs)

    logger.log_hyperparams = log_hyperparams  # type: ignore[method-assign]


class Tracking(Callback):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self.loggers: dict[str, Logger] = {}
        is_first = getattr(rank_zero_only, "rank", 0) == 0
        earlier = _earlier_runs(config, folder) if is_first and config.logger else {}
        for name, section in config.logger.items():
            key = f"logger.{name}"
            if section["_target_"] == _WANDB:
                self.loggers[name] = _wandb(section, key, earlier.get(name))
            elif section["_target_"] != _MLFLOW:
                self.loggers[name] = build.instantiate(section, key)
            elif is_first:  # Making one sets its store up, which ranks cannot do at the same time.
                self.loggers[name] = _mlflow(section, key, earlier.get(name))
        for logger in self.loggers.values() if secrets.known() else ():
            _hide_secrets_from(logger)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        runs = {}
        for name, logger in self.loggers.items():
            settings = recorded(self._config)
            if isinstance(logger, MLFlowLogger):
                settings = _new_to_mlflow(logger, settings, trainer.global_step)
            logger.log_hyperparams(settings)
            if isinstance(logger, WandbLogger | MLFlowLogger):
                runs[name] = logger.version
        if runs:
            write_json(self._folder.path / _FILE, {"format_version": _FORMAT_VERSION, "runs": runs})

    def finish(self) -> None:
        for logger in self.loggers.values():
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()


def _new_to_mlflow(logger: MLFlowLogger, settings: dict[str, Any], step: int) -> dict[str, Any]:
    """It refuses to change a parameter, so a changed one becomes a tag. Lightning sends 250 characters."""
    logged = logger.experiment.get_run(logger.run_id).data.params
    for key, value in settings.items():
        if logged.get(key) not in (None, str(value)[:250]):
            logger.experiment.set_tag(logger.run_id, f"{key} from step {step}", value)
    return {key: value for key, value in settings.items() if key not in logged}
