"""A model's config files as its own library writes them, with what the run's data taught it."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from ddpx.weights.models import library_of

GENERATION = "generation_config.json"


def classes_of(data: Any) -> list[str] | None:
    classes = getattr(data, "classes", None)
    return list(map(str, classes)) if isinstance(classes, list | tuple) else None


def image_size_of(model: Any, data: Any) -> list[int] | None:
    """The height and width of the images that reach the model. A shipped recipe may resize the data's."""
    spec = getattr(data, "spec", None)
    of_spec = (spec.height, spec.width) if spec is not None and hasattr(spec, "height") else None
    size = getattr(model, "fed_size", None) or of_spec or getattr(data, "image_size", None)
    if isinstance(size, int):
        return [size, size]
    return list(size) if isinstance(size, Sequence) else None


def crop_of(data: Any) -> float | None:
    """The share of an image's shorter side that evaluation keeps. Images of an `ImageSpec` are whole."""
    return getattr(data, "crop_pct", 1.0 if hasattr(getattr(data, "spec", None), "height") else None)


def tokenizer_of(module: Any, data: Any) -> Any:
    """The module's or the data module's tokenizer, or a processor that has one."""
    found = (getattr(owner, name, None) for owner in (module, data) for name in ("processor", "tokenizer"))
    return next((each for each in found if hasattr(each, "chat_template") and _vocabulary(each)), None)


def _vocabulary(tokenizer: Any) -> Any:
    return getattr(getattr(tokenizer, "tokenizer", tokenizer), "get_vocab", None)


def vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(_vocabulary(tokenizer)(), sort_keys=True).encode()).hexdigest()


def write(model: Any, data: Any, is_trained: bool, folder: Path) -> None:
    """Write its config files. The data's classes, size and stop tokens go only into a trained model's."""
    writer = _of_transformers if library_of(model) == "transformers" else _of_timm
    writer(model, data if is_trained else None, folder)


def _of_transformers(model: Any, data: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if (classes := classes_of(data)) and len(classes) == config.num_labels and not model.can_generate():
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: index for index, label in enumerate(classes)}
    config.save_pretrained(folder)
    if data is not None and hasattr(getattr(model, "processor", None), "do_resize"):
        _for_images(model.processor, model, image_size_of(model, data), crop_of(data)).save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(file := folder / GENERATION)
        file.write_text(with_stop_tokens(file.read_text("utf-8"), getattr(data, "stop_tokens", [])), "utf-8")


def with_stop_tokens(generation_config: str, tokens: Iterable[int]) -> str:
    values = json.loads(generation_config)
    own = [each for each in tree_leaves(values.get("eos_token_id")) if each is not None]
    if not (taught := [int(each) for each in tokens if each not in own]):
        return generation_config
    values.pop("_from_model_config", None)  # Or loading may prefer the model's config to this file.
    return json.dumps(values | {"eos_token_id": list(dict.fromkeys(own + taught))}, indent=2)


def _of_timm(model: Any, data: Any, folder: Path) -> None:
    from timm.models import get_model_input_config
    from timm.models._hub import save_config_for_hf

    takes = get_model_input_config(model)
    inputs: dict[str, Any] = {}
    if (size := image_size_of(model, data)) and not takes["fixed_input_size"]:
        inputs["input_size"] = (takes["input_size"][0], *size)
    if size and (crop := crop_of(data)):
        # Rounded down, as timm rounds down the side that it works out from this.
        inputs["crop_pct"] = math.floor(1e6 * size[0] / round(size[0] / crop)) / 1e6
        inputs |= {"crop_mode": "center" if crop < 1 else "squash", "interpolation": "bilinear"}
    # As `Classify` chooses them.
    spec: Any = getattr(data, "spec", None)
    normalization = getattr(model, "normalization", (spec.mean, spec.std) if hasattr(spec, "mean") else None)
    if isinstance(normalization, tuple) and len(normalization[0]) in (1, takes["input_size"][0]):
        inputs["mean"], inputs["std"] = normalization
    classes = classes_of(data)
    labels: dict[str, Any] = {"label_names": classes} if classes and len(classes) == model.num_classes else {}
    if labels:  # The pretrained model's would otherwise stay, if there are as many.
        labels["pretrained_cfg"] = {"label_names": classes, "label_descriptions": None}
    save_config_for_hf(model, str(folder / "config.json"), model_config=labels, data_config=inputs)


def _resized(processor: Any, size: Sequence[int]) -> Any:
    """A copy whose images have this height and width. One that crops keeps the share that it crops."""
    height, width = size
    processor, sides = copy.deepcopy(processor), dict(processor.size)
    if getattr(processor, "do_center_crop", False) and getattr(processor, "crop_size", None):
        scale = height / processor.crop_size["height"]
        processor.size = {name: round(side * scale) for name, side in sides.items() if side}
        processor.crop_size = {"height": height, "width": width}
    elif sides.get("shortest_edge"):
        processor.size = {name: side for name, side in sides.items() if side} | {"shortest_edge": min(size)}
    else:
        processor.size = {"height": height, "width": width}
    return processor


def _as_scored(size: Sequence[int], crop: float, mean: Sequence[float], std: Sequence[float]) -> Any:
    """A model's own processor may resize and order the channels in ways that no setting turns off."""
    from PIL.Image import Resampling
    from transformers import BitImageProcessor

    sides = {"height": size[0], "width": size[1]}
    return BitImageProcessor(
        size={"shortest_edge": round(min(size) / crop)} if crop < 1 else sides,
        resample=Resampling.BILINEAR,
        crop_size=sides,
        image_mean=list(mean),
        image_std=list(std),
    )


def _for_images(processor: Any, owner: Any, size: Sequence[int] | None, crop: float | None) -> Any:
    if size and crop and isinstance(getattr(owner, "normalization", None), tuple):
        return _as_scored(size, crop, *owner.normalization)
    is_sized = getattr(processor, "do_resize", False) and getattr(processor, "size", None)
    return _resized(processor, size) if size and is_sized else processor


def write_preprocessors(
    owners: Iterable[Any], image_size: Sequence[int] | None, crop: float | None, folder: Path
) -> None:
    for owner in owners:
        for attribute in ("tokenizer", "processor"):
            found: Any = getattr(owner, attribute, None)
            if hasattr(found, "save_pretrained"):
                _for_images(found, owner, image_size, crop).save_pretrained(folder)
