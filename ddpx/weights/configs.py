"""A model's config files as its own library writes them, with what the run's data taught it."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ddpx.weights.models import library_of


def classes_of(data: Any) -> list[str] | None:
    classes = getattr(data, "classes", None)
    return list(map(str, classes)) if isinstance(classes, list | tuple) else None


def image_size_of(model: Any, data: Any) -> list[int] | None:
    """The height and width of the images that reach the model. A shipped recipe may resize the data's."""
    spec = getattr(data, "spec", None)
    of_spec = (spec.height, spec.width) if spec is not None and hasattr(spec, "height") else None
    size = getattr(model, "fed_size", None) or of_spec or getattr(data, "image_size", None)
    return [size, size] if isinstance(size, int) else list(size) if isinstance(size, Sequence) else None


def write(model: Any, data: Any, is_trained: bool, folder: Path) -> None:
    """A model that was not trained learned nothing of the data."""
    writer = _of_transformers if library_of(model) == "transformers" else _of_timm
    writer(model, data if is_trained else None, folder)


def _of_transformers(model: Any, data: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if (classes := classes_of(data)) and len(classes) == config.num_labels and not model.can_generate():
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: index for index, label in enumerate(classes)}
    config.save_pretrained(folder)
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        own = [] if generation.eos_token_id is None else generation.eos_token_id
        own = [own] if isinstance(own, int) else list(own)
        if taught := [int(each) for each in getattr(data, "stop_tokens", []) if each not in own]:
            generation.eos_token_id = list(dict.fromkeys(own + taught))
            generation._from_model_config = False  # Or loading may take the model's config in its place.
        generation.to_json_file(folder / "generation_config.json")


def _of_timm(model: Any, data: Any, folder: Path) -> None:
    from timm.models import get_model_input_config
    from timm.models._hub import save_config_for_hf

    takes, inputs = get_model_input_config(model), {}
    if (size := image_size_of(model, data)) and not takes["fixed_input_size"]:
        inputs["input_size"] = (takes["input_size"][0], *size)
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


def write_preprocessors(owners: Iterable[Any], image_size: Sequence[int] | None, folder: Path) -> None:
    for owner in owners:
        for attribute in ("tokenizer", "processor"):
            found: Any = getattr(owner, attribute, None)
            if hasattr(found, "save_pretrained"):
                is_for_images = (
                    image_size and getattr(found, "do_resize", False) and getattr(found, "size", None)
                )
                (_resized(found, image_size) if image_size and is_for_images else found).save_pretrained(
                    folder
                )
