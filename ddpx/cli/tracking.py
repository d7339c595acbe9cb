"""The run's loggers: each gets the config, and a resumed run goes on in the tracker's same run."""

import json
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ddpx import storage
from ddpx.cli import build
from ddpx.cli.changed_settings import flattened
from ddpx.cli.run_folder import RunFolder, write_json
from ddpx.cli.schema import Config

_FILE, _FORMAT_VERSION = "tracking.json", 1
_WANDB, _MLFLOW = (f"lightning.pytorch.loggers.{each.__name__}" for each in (WandbLogger, MLFlowLogger))


def _earlier_runs(config: Config, folder: RunFolder) -> dict[str, str]:
    if config.resume is None:
        return {}
    home = folder.path if config.resume == "auto" else storage.at(config.resume).parent.parent
    try:
        return json.loads((home / _FILE).read_bytes())["runs"]
    except FileNotFoundError:
        return {}


def _mlflow(section: dict[str, Any], key: str, earlier: str | None) -> Any:
    from mlflow.exceptions import MlflowException

    logger = build.instantiate({"run_id": earlier} | section, key)
    try:
        if earlier and "run_id" not in section:
            logger.experiment.update_run(earlier, status="RUNNING")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        print(f"MLflow's store no longer has the run {earlier}, so this is a new one.", file=sys.stderr)
        return build.instantiate(section, key)
    return logger


class Tracking(Callback):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self.loggers: dict[str, Logger] = {}
        is_first = getattr(rank_zero_only, "rank", 0) == 0
        earlier = _earlier_runs(config, folder) if is_first and config.logger else {}
        for name, section in config.logger.items():
            if section["_target_"] == _WANDB and name in earlier:
                section = {"id": earlier[name], "resume": "allow"} | section
            if section["_target_"] != _MLFLOW:
                self.loggers[name] = build.instantiate(section, f"logger.{name}")
            elif is_first:  # Making one sets its store up, which ranks cannot do at the same time.
                self.loggers[name] = _mlflow(section, f"logger.{name}", earlier.get(name))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        runs = {}
        for name, logger in self.loggers.items():
            settings = flattened(self._config.model_dump())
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
