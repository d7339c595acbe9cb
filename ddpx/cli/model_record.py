"""`model_config/` in a run's folder: all but the weights that an export needs, so that it builds no model."""

import copy
import shutil
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn

from ddpx.checkpoint.weights import plain_name
from ddpx.cli.run_folder import write_json
from ddpx.cli.saved_run import MODEL_CONFIG, MODEL_RECORD, MODEL_RECORD_VERSION
from ddpx.log import log


def _lora_layers(model: Any) -> dict[str, Any] | None:
    """How to merge each. None unless every adapter is a plain product beside a linear layer."""
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    configs = model.peft_config
    is_plain = list(configs) == ["default"] and not any(
        getattr(configs["default"], name, None) for name in ("use_dora", "modules_to_save", "lora_bias")
    )
    if (
        not is_plain
        or not layers
        or not all(isinstance(dict(e.lora_A).get("default"), nn.Linear) for e in layers.values())
    ):
        return None
    return {
        plain_name(name): {"scale": layer.scaling["default"], "transposed": bool(layer.fan_in_fan_out)}
        for name, layer in layers.items()
    }


def _of_transformers(model: Any, folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = {}
    if hasattr(model, "get_base_model") and getattr(model, "peft_config", None):
        record["lora"] = _lora_layers(model)
        adapter = copy.copy(next(iter(model.peft_config.values())))
        adapter.inference_mode = True
        adapter.save_pretrained(str(folder))
        model = model.get_base_model()
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    first_names = dict(model.named_parameters())
    tied = [name for name, _ in model.named_parameters(remove_duplicate=False) if name not in first_names]
    return record | {"tied": list(map(plain_name, tied))}


class ModelRecord(Callback):
    def __init__(self, run: Path) -> None:
        self._folder = run / MODEL_CONFIG

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        try:
            self._write(trainer, module)
        except Exception as error:  # Other people's models are too various for this to stop a run.
            shutil.rmtree(self._folder)
            log.warning(f"An export of this run will hold its weights alone: {type(error).__name__}: {error}")

    def _write(self, trainer: Trainer, module: LightningModule) -> None:
        data, children = getattr(trainer, "datamodule", None), dict(module.named_children())
        of_transformers = [
            n for n, each in children.items() if hasattr(getattr(each, "config", 0), "save_pretrained")
        ]
        name = of_transformers[0] if len(of_transformers) == 1 and "model" not in children else "model"
        model: Any = children.get(name)
        record: dict[str, Any] = {"format_version": MODEL_RECORD_VERSION, "prefix": f"{name}."}
        classes = getattr(data, "classes", None)
        if isinstance(classes, list):
            record["classes"] = list(map(str, classes))
        if name in of_transformers and hasattr(model, "can_generate"):
            if (
                "classes" in record
                and len(record["classes"]) == model.config.num_labels
                and getattr(data, "root", None)
            ):
                model.config.id2label = dict(enumerate(record["classes"]))
                model.config.label2id = {label: index for index, label in enumerate(record["classes"])}
            record |= _of_transformers(model, self._folder)
        elif isinstance(of_timm := getattr(model, "pretrained_cfg", None), dict):
            sized = {"architecture": of_timm["architecture"], "num_classes": model.num_classes}
            kept = {
                key: value
                for key, value in of_timm.items()
                if key not in ("file", "url", "hf_hub_id", "source", "label_names", "label_descriptions")
            }
            write_json(self._folder / "config.json", sized | {"pretrained_cfg": kept | sized})
        for owner in (model, data, module):
            for attribute in ("tokenizer", "processor"):
                if hasattr(found := getattr(owner, attribute, None), "save_pretrained"):
                    found.save_pretrained(self._folder)  # type: ignore[union-attr]
        write_json(self._folder / MODEL_RECORD, record)
