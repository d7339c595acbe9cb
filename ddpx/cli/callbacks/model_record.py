"""Record what an export needs beside the weights: in each checkpoint, and in the run's `model_config/`."""

import functools
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ddpx.checkpoint.reading import KEY
from ddpx.cli.callbacks.hooks import add_to_hook
from ddpx.cli.saved_run import MODEL_CONFIG
from ddpx.errors import DDPXError
from ddpx.log import log
from ddpx.storage import atomic
from ddpx.weights import configs, record


def _add_record(text: str, checkpoint: dict[str, Any]) -> None:
    checkpoint[KEY] = checkpoint.get(KEY, {}) | {record.KEY: text}


class ModelRecord(Callback):
    def __init__(self, run: Path) -> None:
        self._folder = run / MODEL_CONFIG

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        section = checkpoint.get(KEY, {})
        data: Any = getattr(trainer, "datamodule", None)
        earlier = record.of_checkpoint(section, "the checkpoint", None)
        record.refuse_other_base(earlier, module, data)
        # A template that the config names, now or then, is the user's own choice.
        if record.settings_in(section).get("data.chat_template", True) or getattr(
            data, "chat_template", True
        ):
            return
        tokenizer = configs.tokenizer_of(module, data)
        if earlier.vocabulary and tokenizer is not None and tokenizer.chat_template != earlier.chat_template:
            raise DDPXError(
                "The tokenizer's chat template has changed since the checkpoint. Name the one to go on with "
                f"in data.chat_template. The run's own is {MODEL_CONFIG}/chat_template.jinja in its folder."
            )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        data = getattr(trainer, "datamodule", None)
        optimized = (p for each in trainer.optimizers for group in each.param_groups for p in group["params"])
        with atomic.staging(self._folder) as staged:
            staged.mkdir()
            try:
                described = record.describe(module, data, optimized)
                # On the module, since Lightning calls no callback for a checkpoint of weights alone.
                add_to_hook(module, "on_save_checkpoint", functools.partial(_add_record, described.as_json()))
                record.write_folder(staged, described, module, data)
            except Exception as error:  # Other people's models are too various for this to stop a run.
                log.warning(
                    f"An export of this run may hold its weights alone: {type(error).__name__}: {error}"
                )
