"""Turn a checkpoint into weights under the model's own names, one tensor at a time."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx import storage
from ddpx.checkpoint import weights
from ddpx.checkpoint.weights import Stored, Weights, plain_name
from ddpx.cli.resuming import plain_data
from ddpx.cli.saved_run import MODEL_RECORD, SavedRun
from ddpx.errors import DDPXError

_ADAPTER_CONFIG = "adapter_config.json"
_OF_A_WHOLE_MODEL = ("config.json", "generation_config.json")


def _of_the_model(stored: Weights, prefix: str, metadata: dict[str, str]) -> Weights:
    """`Classify` normalizes its images itself. That goes into the file's metadata."""
    if {name for name in stored if not name.startswith(prefix)} == {"mean", "std"} != stored.keys():
        for name in ("mean", "std"):
            metadata[name] = json.dumps(
                [round(each / 255, 6) for each in stored.pop(name).read().flatten().tolist()]
            )
    renamed = {name.removeprefix(prefix): each for name, each in stored.items()}
    if len(renamed) < len(stored):
        raise DDPXError(f"Without the prefix {prefix!r}, two of the checkpoint's tensors have one name.")
    return renamed


def _with_product(base: Stored, down: Stored, up: Stored, scale: float, transposed: bool) -> Tensor:
    product = up.read().float() @ down.read().float() * scale
    return (base.read().float() + (product.T if transposed else product)).to(base.dtype)


def _merged(stored: Weights, layers: dict[str, Any] | None) -> Weights:
    if not layers:
        raise DDPXError(
            "Merging needs plain LoRA on linear layers, and the run's model_config/. "
            "Use lora=adapter, and merge that with peft."
        )
    merged = {plain_name(name): each for name, each in stored.items()}
    for name, options in layers.items():
        base, down, up = (
            merged[f"{name}.weight"],
            *(merged.pop(f"{name}.lora_{x}.default.weight") for x in "AB"),
        )
        merged[f"{name}.weight"] = base._replace(
            read=functools.partial(_with_product, base, down, up, **options)
        )
    return merged


def _adapter(stored: Weights, run: SavedRun) -> Weights:
    """Under the names that peft saves."""
    if source := (run.config() or {}).get("init_from"):
        raise DDPXError(
            f"This run began with init_from={source}, so its base model is not the one that an adapter "
            "would name. Use lora=merge."
        )
    own = {name: each for name, each in stored.items() if ".default" in name}
    return {name.replace("modules_to_save.", "").replace(".default", ""): each for name, each in own.items()}


def write(run: SavedRun, target: storage.Place, lora: str | None) -> storage.Place:
    """Return the file of weights, which is written last."""
    record, files = run.model_record(), run.model_files()
    metadata = {"classes": json.dumps(record["classes"])} if "classes" in record else {}
    with torch.serialization.safe_globals(plain_data()), weights.opened(run.checkpoint) as stored:
        stored = _of_the_model(stored, record.get("prefix", "model."), metadata)
        has_adapter = "lora" in record or any(".lora_A.default." in name for name in stored)
        if lora and not has_adapter:
            raise DDPXError(f"lora={lora}, but {run.checkpoint} has no LoRA weights.")
        if lora == "adapter":
            stored, name, left_out = _adapter(stored, run), "adapter_model.safetensors", _OF_A_WHOLE_MODEL
        else:
            stored = _merged(stored, record.get("lora")) if has_adapter else stored
            stored = {key: each for key, each in stored.items() if key not in record.get("tied", ())}
            name, left_out = "model.safetensors", (_ADAPTER_CONFIG,)  # type: ignore[assignment]
        if isinstance(target, Path):
            target.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as unless_whole:
            for file in files:
                if file.name not in (MODEL_RECORD, *left_out):
                    storage.copy(file, target / file.name)
                    unless_whole.callback((target / file.name).unlink)
            with storage.writing(target / name) as made:
                weights.write_safetensors(made, stored, metadata)
            unless_whole.pop_all()
    return target / name
