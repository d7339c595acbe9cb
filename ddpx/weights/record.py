"""What an export needs to know of a module, besides its weights. A checkpoint carries it as JSON."""

import dataclasses
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ddpx import storage
from ddpx.data.conversations import Names
from ddpx.data.documents import DocumentReader
from ddpx.errors import DDPXError, listed
from ddpx.log import log
from ddpx.weights import adapter_state, adapters, configs, published
from ddpx.weights.adapters import Adapters
from ddpx.weights.base import Base
from ddpx.weights.destination import files_under
from ddpx.weights.models import adapted_models, library_models, library_of, unwrapped_name, without_peft

VERSION = 2
# The record's key in ddpx's section of a checkpoint, and its name in `model_config/`.
KEY, FILE = "models", "ddpx.json"
# In `model_config/`, what belongs to one model alone lies in a folder of its name under this one.
_OF_MODELS = "models"
_OF_VERSION_1 = ("config.json", configs.GENERATION, "adapter_config.json")
_DOCUMENTS = "ddpx.recipes.documents.Documents"


@dataclasses.dataclass
class Model:
    library: str | None
    is_trained: bool
    # The class, if transformers has it.
    architecture: str | None = None
    # The texts of its config files, by name.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    # The text of the config that it was loaded from, which code may have changed afterwards.
    base_config: str | None = None


@dataclasses.dataclass
class Record:
    """Models and adapters are by their prefixes, with no wrapper's name in them."""

    models: dict[str, Model] = dataclasses.field(default_factory=dict)
    adapters: dict[str, Adapters] = dataclasses.field(default_factory=dict)
    # The models to export by default. None means the whole module, and of several the user must choose.
    preferred: list[str] = dataclasses.field(default_factory=list)
    classes: list[str] | None = None
    image_size: list[int] | None = None
    crop_pct: float | None = None
    # Of the module's or its data's tokenizer: a digest, and the template or the templates by name.
    vocabulary: str | None = None
    chat_template: str | dict[str, str] | None = None

    def as_json(self) -> str:
        return json.dumps({"format_version": VERSION} | dataclasses.asdict(self), indent=1)


def _preferred(module: nn.Module, models: dict[str, Any], described: dict[str, Model]) -> list[str]:
    trained = [prefix for prefix, each in described.items() if each.is_trained]
    if of_libraries := [prefix for prefix in trained if described[prefix].library]:
        return ["model."] if "model." in of_libraries else of_libraries
    if len(trained) != 1 or any(each.requires_grad for each in module.parameters(recurse=False)):
        return []

    def shapes(prefix: str) -> dict[str, Any]:
        return {name: each.shape for name, each in models[prefix].named_parameters()}

    # A frozen layer may be a part of the one model. A copy of the trained one, or a library's, is another.
    others = [prefix for prefix in described if prefix != trained[0]]
    are_models = all(described[each].library or shapes(each) == shapes(trained[0]) for each in others)
    return trained if others and are_models else []


def _described(model: nn.Module, data: Any, is_trained: bool) -> Model:
    if (library := library_of(model)) is None:
        return Model(None, is_trained)
    with tempfile.TemporaryDirectory(prefix="ddpx-") as folder:
        try:
            configs.write(model := without_peft(model), data, is_trained, Path(folder))
        except (ValueError, TypeError) as error:  # Such as an argument that JSON cannot hold.
            name = type(model).__name__
            log.warning(f"An export of {name} has no config, which {library} cannot write: {error}")
            return Model(library, is_trained)
        files = {file.name: file.read_text(encoding="utf-8") for file in Path(folder).iterdir()}
    base = Base.of(model) if library == "transformers" else None
    base_config = base.config() if base else None
    return Model(library, is_trained, published.architecture_of(model), files, base_config)


def describe(module: nn.Module, data: Any = None, optimized: Iterable[nn.Parameter] | None = None) -> Record:
    """`data` is the data module. A trained model has a parameter that is `optimized` and not frozen."""
    optimized = module.parameters() if optimized is None else optimized
    # All may have been frozen afterwards, for inference.
    trained = {id(each) for each in optimized if each.requires_grad} or set(map(id, module.parameters()))
    found = library_models(module)
    plain = {
        f"{name}.": child
        for name, child in module.named_children()
        if list(child.parameters())
        and not any(f"{name}.".startswith(p) or p.startswith(f"{name}.") for p in found)
    }
    models = {unwrapped_name(prefix): each for prefix, each in (found | plain).items()}
    record = Record(classes=configs.classes_of(data), crop_pct=configs.crop_of(data))
    if (tokenizer := configs.tokenizer_of(module, data)) is not None:
        record.vocabulary = configs.vocabulary_digest(tokenizer)
        record.chat_template = tokenizer.chat_template
    for prefix, model in models.items():
        is_trained = any(id(each) in trained for each in model.parameters())
        record.models[prefix] = _described(model, data, is_trained)
    for prefix, model in adapted_models(module).items():
        record.adapters[unwrapped_name(prefix)] = adapters.describe(model)
    record.preferred = _preferred(module, models, record.models)
    record.image_size = configs.image_size_of(models.get([*record.preferred, "model."][0]), data)
    return record


def refuse_other_base(record: Record, module: nn.Module, data: Any) -> None:
    """A checkpoint's weights mean something else under another config, vocabulary or order of classes."""
    numbers = {name: number for number, name in enumerate(record.classes or ())}
    for number, name in enumerate(configs.classes_of(data) or ()):
        if numbers.get(name, number) != number:
            raise DDPXError(
                f"The class {name} is number {number} in the data, and {numbers[name]} in the checkpoint, "
                f"which was trained on {listed(numbers)}. To train on other classes, start a new run."
            )
    for prefix, model in library_models(module).items():
        earlier = record.models.get(unwrapped_name(prefix))
        if earlier and (base := Base.of(model)) and (changed := base.changes_since(earlier.base_config)):
            raise DDPXError(
                f"The config of {base} is not the one that the checkpoint was trained with: {changed}. "
                "Put that back, or start a new run from these weights with init_from."
            )
    tokenizer = configs.tokenizer_of(module, data)
    vocabulary = None if tokenizer is None else configs.vocabulary_digest(tokenizer)
    if record.vocabulary and vocabulary and vocabulary != record.vocabulary:
        raise DDPXError(
            "The tokenizer has another vocabulary than the checkpoint was trained with. "
            "The run's own is in its folder model_config."
        )


def write_folder(folder: Path, record: Record, module: nn.Module, data: Any = None) -> None:
    """`model_config/`: the record, and the tokenizers and processors, which are too large to go in it."""
    models = {unwrapped_name(prefix): each for prefix, each in library_models(module).items()}
    for prefix, model in models.items():
        size = configs.image_size_of(model, data)
        configs.write_preprocessors([model], size, record.crop_pct, _own_folder(folder, prefix))
    others = [] if "model." in models else [getattr(module, "model", None)]
    configs.write_preprocessors([*others, data, module], record.image_size, record.crop_pct, folder)
    (folder / FILE).write_text(record.as_json(), encoding="utf-8")


def _own_folder(folder: Any, prefix: str) -> Any:
    return folder / _OF_MODELS / (prefix.removesuffix(".") or "module")


def preprocessors_in(folder: storage.Place, prefix: str) -> dict[str, storage.Place]:
    """The files of a model's tokenizer or processor. The module's or its data's go before the model's own."""
    others = (FILE, _OF_MODELS, *_OF_VERSION_1)
    shared = {name: each for name, each in files_under(folder).items() if name.split("/")[0] not in others}
    found = files_under(_own_folder(folder, prefix)) | shared
    return {name: each for name, each in found.items() if ".safetensors" not in name}


def _parsed(text: str | bytes, origin: Any) -> dict[str, Any]:
    try:
        values = json.loads(text)
        is_newer = values["format_version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DDPXError(f"{origin} is damaged: {error}.") from error
    if is_newer:
        raise DDPXError(f"A newer release wrote {origin}. Upgrade ddpx.")
    return values


def _of_version_2(values: dict[str, Any]) -> Record:
    record = Record(**{key: value for key, value in values.items() if key != "format_version"})
    record.models = {prefix: Model(**each) for prefix, each in values["models"].items()}
    record.adapters = {prefix: Adapters(**each) for prefix, each in values["adapters"].items()}
    return record


def _of_version_1(values: dict[str, Any], folder: storage.Place) -> Record:
    """That version records one model, whose config files are in the same folder."""
    own = (each for each in storage.children(folder) if each.name in _OF_VERSION_1)
    files = {each.name: each.read_bytes().decode() for each in own}
    record, prefix = Record(classes=values.get("classes")), values.get("prefix", "model.")
    if adapter := files.pop("adapter_config.json", None):
        layers = (values["lora"] or {}).items()
        kinds = {name: "Conv1D" if each["transposed"] else "Linear" for name, each in layers}
        record.adapters[prefix] = Adapters({"default": json.loads(adapter)}, ["default"], kinds)
    if "config.json" in files:
        config = json.loads(files["config.json"])
        is_built_in = config.get("architectures") and "auto_map" not in config
        library = "timm" if "pretrained_cfg" in config else "transformers"
        architecture = config["architectures"][0] if is_built_in else None
        record.models[prefix] = Model(library, True, architecture, files)
        record.preferred = [prefix]
    return record


def _add_stop_tokens(record: Record, folder: storage.Place) -> None:
    """Version 1 did not record them, but they follow from the chat template in its folder."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(prefix="ddpx-") as local:
        for name, file in preprocessors_in(folder, "").items():
            storage.copy(file, Path(local, name))
        try:
            tokenizer = AutoTokenizer.from_pretrained(local, trust_remote_code=False)
        except (OSError, ValueError) as error:
            log.warning(f"The export lacks the stop tokens of the tokenizer in {folder}: {error}")
            return
    taught = DocumentReader(tokenizer, Names({})).stop_tokens
    for files in (each.files for each in record.models.values() if configs.GENERATION in each.files):
        files[configs.GENERATION] = configs.with_stop_tokens(files[configs.GENERATION], taught)


def _alpha(settings: dict[str, Any]) -> float | None:
    is_shipped = settings.get("model._target_") == "ddpx.recipes.finetune.pretrained_lm"
    if not is_shipped or not settings["model.lora_rank"]:
        return None
    return settings.get("model.lora_alpha") or 2 * settings["model.lora_rank"]


def settings_in(section: dict[str, Any]) -> dict[str, Any]:
    """The config of the run that wrote a checkpoint, by dotted keys."""
    return json.loads(section.get("settings", "{}")).get("config", {})


def adapters_in(section: dict[str, Any], checkpoint: Any) -> dict[str, Adapters]:
    """As far as the checkpoint itself says."""
    if KEY not in section and (alpha := _alpha(settings_in(section))):
        return {"model.": Adapters({"default": {"lora_alpha": alpha}}, ["default"], {})}
    return of_checkpoint(section, checkpoint, None).adapters | adapter_state.saved_in(section)


def of_checkpoint(section: dict[str, Any], checkpoint: Any, folder: storage.Place | None) -> Record:
    """The checkpoint's own, or else that of the run's `model_config/`."""
    if KEY in section:
        record = _of_version_2(_parsed(section[KEY], checkpoint))
        record.adapters |= adapter_state.saved_in(section)  # The record is from the start of training.
        return record
    if folder is None:
        return Record()
    values = _parsed((folder / FILE).read_bytes(), folder / FILE) if (folder / FILE).exists() else {}
    record = _of_version_2(values) if values.get("format_version") == 2 else _of_version_1(values, folder)
    # The folder describes the run's latest start, and this checkpoint may be from an earlier one.
    settings = settings_in(section)
    if values.get("format_version") == 1 and settings.get("data._target_") == _DOCUMENTS:
        _add_stop_tokens(record, folder)
    for each in record.adapters.values():
        each.foreign_start = settings.get("init_from")
        if alpha := _alpha(settings):
            each.scales, each.configs["default"]["lora_alpha"] = {}, alpha
    return record
