"""Pretrained classifiers from torchvision, timm and Hugging Face. An image model has a normalization."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ddpx.errors import DDPXError
from ddpx.host.imports import require

from .causal_lm import load_pretrained
from .data import ImageSpec
from .models import fed_by, torchvision_sizes

log = logging.getLogger(__name__)
# Five halvings, as in most convolutional networks.
_LEAST_SIZE = (32, 32)


def _say_head_is_new(name: str, had: int, classes: int) -> None:
    log.info("The head of %s has %d outputs, and is replaced by one for %d classes.", name, had, classes)


def _keep_head(model: nn.Module, name: str, labels: Sequence[str], classes: Sequence[str]) -> None:
    """For a head with as many outputs as there are classes. If it knows their names, each gets its own."""
    rows = {str(label).casefold(): row for row, label in enumerate(labels)}
    order = [rows.get(each.casefold(), -1) for each in classes]
    if not classes or order == list(range(len(classes))):
        return
    if sorted(order) != list(range(len(classes))):
        log.info("The head of %s is kept, and its outputs stand for your classes in their order.", name)
        return
    *_, head = (each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.copy_(parameter[order])


def _of_torchvision(name: str, weights_name: str, spec: ImageSpec) -> nn.Module:
    from torchvision import models

    offered = models.get_model_weights(name).__members__
    if (weights := offered.get(weights_name)) is None:
        raise DDPXError(f"torchvision has no weights {weights_name} for {name}, but {', '.join(offered)}.")
    model = models.get_model(name, weights=weights)
    if getattr(model, "aux_logits", False):
        model.aux_logits, model.AuxLogits = False, None
    if (had := len(weights.meta["categories"])) != spec.classes:
        layers = [each for each in model.named_modules() if isinstance(each[1], nn.Linear | nn.Conv2d)]
        head, old = layers[-1]
        sizes = (old.weight.shape[1], spec.classes)
        model.set_submodule(head, nn.Linear(*sizes) if isinstance(old, nn.Linear) else nn.Conv2d(*sizes, 1))
        _say_head_is_new(name, had, spec.classes)
    else:
        _keep_head(model, name, weights.meta["categories"], spec.names)
    transform, (least, is_fixed) = weights.transforms(), torchvision_sizes(name)
    model.normalization = transform.mean, transform.std
    return fed_by(spec, model, name, transform.crop_size * 2 if is_fixed else least, is_fixed)


def _of_timm(name: str, spec: ImageSpec) -> nn.Module:
    model = require("timm", "finetune").create_model(name, pretrained=True)
    if model.num_classes != spec.classes:
        _say_head_is_new(name, model.num_classes, spec.classes)
        model.reset_classifier(spec.classes)
    else:
        _keep_head(model, name, list(model.pretrained_cfg.get("label_names") or ()), spec.names)
    settings = model.pretrained_cfg
    model.normalization = settings["mean"], settings["std"]
    is_fixed = settings.get("fixed_input_size", False)
    least = settings["input_size"] if is_fixed else settings.get("min_input_size") or _LEAST_SIZE
    return fed_by(spec, model, name, least[-2:], is_fixed)


def with_head(auto_class: str, name: str, classes: int, names: Sequence[str]) -> Any:
    """A transformers model whose head is new, unless it has one for as many classes."""
    config = load_pretrained("AutoConfig", name)
    labels = [label for _, label in sorted(config.id2label.items())]
    had, config.num_labels = config.num_labels, classes
    options = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    model, found = load_pretrained(auto_class, name, output_loading_info=True, **options)
    new = sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])])
    # BERT keeps the first layer of its head, the pooler, in the base model.
    body = f"{model.base_model_prefix}."
    if others := [key for key in new if key.startswith(body) and not key.startswith(f"{body}pooler.")]:
        raise DDPXError(
            f"The weights of {name} lack these keys, or have them in another shape: {', '.join(others)}."
        )
    if found["mismatched_keys"]:
        _say_head_is_new(name, had, classes)
    elif new:
        log.info("%s has no head, and gets a new one for %d classes.", name, classes)
    else:
        _keep_head(model, name, labels, names)
    return model


def _of_transformers(name: str, spec: ImageSpec) -> nn.Module:
    require("transformers", "finetune")
    model = with_head("AutoModelForImageClassification", name, spec.classes, spec.names)
    config = model.config
    model.processor = processor = load_pretrained("AutoImageProcessor", name)
    scale = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    normalizes = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalizes else ([0.0] * 3, [1.0] * 3)
    model.normalization = [each / scale for each in mean], [each / scale for each in std]
    is_transformer = hasattr(config, "patch_size") and hasattr(config, "num_attention_heads")
    is_fixed = is_transformer and "dino" not in config.model_type  # DINO interpolates its positions.
    size = config.image_size if is_fixed else _LEAST_SIZE
    return fed_by(spec, model, name, (size, size) if isinstance(size, int) else size, is_fixed)


def _timms_name(name: str) -> str | None:
    if Path(name).is_dir():
        config = Path(name, "config.json")
        is_timms = config.exists() and "pretrained_cfg" in json.loads(config.read_bytes())
        return f"local-dir:{name}" if is_timms else None
    if name.startswith("timm/"):
        return f"hf-hub:{name}"
    return name if "/" not in name or re.match(r"(hf[-_]hub|local-dir):", name) else None


def image_classifier(*, spec: ImageSpec, pretrained: str) -> nn.Module:
    """`pretrained` is torchvision's `NAME` or `NAME:WEIGHTS`, a name of timm's or the hub's, or a folder."""
    from torchvision import models

    name, _, weights = pretrained.replace("_Weights.", ":").partition(":")
    try:
        if name.lower() in models.list_models(module=models) and not Path(pretrained).is_dir():
            return _of_torchvision(name.lower(), weights or "DEFAULT", spec).train()
        of_timm = _timms_name(pretrained)
        return (_of_timm(of_timm, spec) if of_timm else _of_transformers(pretrained, spec)).train()
    except DDPXError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise DDPXError(f"Cannot load model.pretrained={pretrained}: {str(error).strip()}") from error
