"""Turn a checkpoint or a module into a folder that the model's own library loads, one layer at a time."""

import collections
import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO, Literal

from torch import Tensor, nn

from ddpx import storage
from ddpx.checkpoint import weights
from ddpx.checkpoint.reading import Path as Location
from ddpx.checkpoint.weights import Stored, Weights
from ddpx.errors import DDPXError, listed
from ddpx.log import log
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.weights import adapter_state, changes, destination, published, record, values
from ddpx.weights.adapters import Adapted
from ddpx.weights.configs import GENERATION
from ddpx.weights.models import under, unwrapped_name
from ddpx.weights.record import Model, Record

WHOLE_MODULE = "."
_CONFIG, _IMAGES, _REST = "config.json", "preprocessor_config.json", "rest/model.safetensors"
Writers = dict[str, Callable[[BinaryIO], object]]


def export(
    source: nn.Module | Location,
    to: Location,
    *,
    model: str | None = None,
    lora: Literal["merge", "adapter"] | None = None,
    base: Location | None = None,
    module: nn.Module | None = None,
    data: Any = None,
    model_config: Location | None = None,
) -> storage.Place:
    """Write a folder that loads without ddpx, and return its file of weights.

    Args:
        source: A module, or a checkpoint, single or sharded.
        to: A new or empty folder, on a disk or at a URL.
        model: The attribute of the module to export, or "." for all of it. The default is the trained model.
        lora: Merge the adapters, which is the default, or write them alone.
        base: Where the base model is now, for a checkpoint that leaves it out.
        module: The module that a checkpoint is of, if the command line did not write it. It may be on "meta".
        data: What has a module's `tokenizer`, `processor`, `classes`, `stop_tokens` and the like.
        model_config: Beside a checkpoint, its run's folder of that name, which has the tokenizer.
    """
    if lora not in (None, "merge", "adapter"):
        raise DDPXError(f"lora={lora} is neither merge nor adapter.")
    destination.leftovers(target := storage.at(to))
    module = source if isinstance(source, nn.Module) else module

    def write() -> storage.Place:
        with contextlib.ExitStack() as stack:
            folder = storage.at(model_config) if model_config else None
            if isinstance(source, nn.Module):
                stored, section, absent = _of_module(source), {}, {}
            else:
                stored = stack.enter_context(weights.opened(source))
                section = stored.section
                # A later start of the run may have found the base elsewhere.
                latest = record.of_checkpoint({}, source, folder).adapters.values()
                bases = list(filter(None, [base, *(each.base_at() for each in latest)]))
                absent = changes.left_out(section, str(source), bases).get("state_dict", {})
            if module is None:
                described = record.of_checkpoint(section, source, folder)
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ddpx-")))
                record.write_folder(folder, described := record.describe(module, data), module, data)
                saved = adapter_state.saved_in(section)
                for prefix, now in described.adapters.items():  # The module's may have changed since.
                    described.adapters[prefix] = dataclasses.replace(saved.get(prefix, now), base=now.base)
            writers = _Export(stored | absent, described, model, folder).writers(lora, absent, base)
            destination.write(target, writers)
            return target / list(writers)[-1]

    return storage.again_if_replaced(write)


def _of_module(module: nn.Module) -> Weights:
    state = {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}
    if any(isinstance(each, ShardedTensor) or each.is_meta for each in state.values()):
        raise DDPXError("This process lacks the module's weights. Export its checkpoint, with module=.")
    return {
        name: Stored(tuple(each.shape), each.dtype, functools.partial(values.held, each))
        for name, each in state.items()
    }


def _renamed(stored: Weights, rename: Callable[[str], str]) -> Weights:
    renamed = {rename(name): each for name, each in stored.items()}
    if len(renamed) < len(stored):
        raise DDPXError("Without their prefixes, two tensors have one name. Name one model with model=.")
    return renamed


def _text(text: str) -> Callable[[BinaryIO], object]:
    return lambda file: file.write(text.encode())


def _json(values: dict[str, Any]) -> Callable[[BinaryIO], object]:
    return _text(json.dumps(values, indent=2) + "\n")


def _copy(source: storage.Place) -> Callable[[BinaryIO], object]:
    return lambda file: file.write(source.read_bytes())


def _templates(templates: str | dict[str, str] | None) -> Writers:
    """Under the names that transformers reads."""
    named = {"default": templates} if isinstance(templates, str) else templates or {}
    files = {name: f"additional_chat_templates/{Path(name).name}.jinja" for name in named}
    files["default"] = "chat_template.jinja"
    return {files[name]: _text(text) for name, text in named.items()}


def _skeleton(model: Model) -> Any:
    with tempfile.TemporaryDirectory(prefix="ddpx-") as folder:
        Path(folder, _CONFIG).write_text(model.files.get(_CONFIG, ""), encoding="utf-8")
        return published.skeleton(Path(folder), model.architecture)


def _set_everywhere(config: dict[str, Any], key: str, value: Any) -> None:
    """Also in the configs of a model's parts."""
    config[key] = value
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _set_everywhere(part, key, value)


class _Export:
    def __init__(
        self, stored: Weights, record: Record, name: str | None, folder: storage.Place | None
    ) -> None:
        self._stored, self._record, self._folder = _renamed(stored, unwrapped_name), record, folder
        self._prefix = self._choose(name)
        self._is_named = name is not None
        self._model = record.models.get(self._prefix, Model(None, True))
        prefix = self._prefix
        self._adapted = [
            each for each in record.adapters if each.startswith(prefix) or prefix.startswith(each)
        ]

    def _choose(self, name: str | None) -> str:
        models = self._record.models or dict.fromkeys(f"{each.split('.')[0]}." for each in self._stored)
        if name is not None:
            prefix = "" if name == WHOLE_MODULE else unwrapped_name(f"{name}.")
            if not under(prefix, self._stored):
                offered = listed(each.removesuffix(".") or WHOLE_MODULE for each in models)
                raise DDPXError(f"model={name} names nothing that has weights. The module has {offered}.")
            return prefix
        if len(preferred := self._record.preferred) > 1:
            keys = " or ".join(f"model={each.removesuffix('.')}" for each in preferred)
            raise DDPXError(f"The module has several models. Name one with {keys}.")
        return preferred[0] if preferred else ""

    def writers(self, lora: str | None, unchanged: Collection[str], base: Any) -> Writers:
        """Of each file of the export. The weights are last."""
        if not self._adapted and any(".base_layer." in name for name in under(self._prefix, self._stored)):
            raise DDPXError("The checkpoint has adapters, and no record of them. Add run=FOLDER, its run's.")
        if lora and not self._adapted:
            raise DDPXError(f"lora={lora}, but the model has no adapters.")
        files = record.preprocessors_in(self._folder, self._prefix) if self._folder else {}
        writers = {name: _copy(each) for name, each in files.items()}
        if self._record.vocabulary and files:  # The folder has those of the run's latest start.
            writers = {name: each for name, each in writers.items() if not name.endswith(".jinja")}
            writers |= _templates(self._record.chat_template)
        if _IMAGES in self._model.files and not (self._folder and (self._folder / _IMAGES).exists()):
            writers[_IMAGES] = _text(self._model.files[_IMAGES])
        if GENERATION in self._model.files:
            writers[GENERATION] = _text(self._model.files[GENERATION])
        metadata = self._take_metadata()
        if rest := self._rest():
            writers[_REST] = functools.partial(weights.write_safetensors, weights=rest, metadata={})
        config: dict[str, Any] | None
        if lora == "adapter":
            name, (stored, config) = "adapter_model.safetensors", self._adapter(unchanged, base)
            writers["adapter_config.json"] = _json(config)
        else:
            name, (stored, config) = "model.safetensors", self._whole()
            if config:
                writers[_CONFIG] = _json(config)
        writers[name] = functools.partial(weights.write_safetensors, weights=stored, metadata=metadata)
        return writers

    def _take_metadata(self) -> dict[str, str]:
        """`Classify` normalizes images with two buffers, which leave the weights and become metadata."""
        found = {key: getattr(self._record, key) for key in ("classes", "image_size", "crop_pct")}
        beside_model = {name for name in self._stored if not name.startswith("model.")}
        if beside_model == {"mean", "std"} and len(self._stored) > 2:
            for name in ("mean", "std"):
                levels = self._stored.pop(name).read().flatten().tolist()
                found[name] = [round(each / 255, 6) for each in levels]
        return {name: json.dumps(each) for name, each in found.items() if each}

    def _rest(self) -> Weights:
        """What the module has beside the model, such as a head of its own, but no other whole model."""
        others = [
            prefix
            for prefix, each in self._record.models.items()
            if prefix != self._prefix and (each.library or not self._model.library)
        ]
        if self._is_named or not self._prefix:
            return {}
        if others:
            names = [each.removesuffix(".") for each in others]
            log.info(f"Exporting {self._prefix[:-1]}, not {listed(names)}. model={names[0]} exports that.")
        models = self._prefix, *others
        rest = {name: each for name, each in self._stored.items() if not name.startswith(models)}
        if rest:
            log.info(f"{_REST} gets what the module has beside its model: {listed(rest)}.")
        return rest

    def _rebuilt(self, prefix: str) -> Adapted:
        skeleton = None
        for start, model in self._record.models.items():
            if prefix.startswith(start) and (whole := _skeleton(model)) is not None:
                skeleton = whole.get_submodule(prefix.removeprefix(start).removesuffix("."))
        return Adapted(under(prefix, self._stored), self._record.adapters[prefix], skeleton)

    def _adapter(self, unchanged: Collection[str], moved_base: Any) -> tuple[Weights, dict[str, Any]]:
        if len(self._adapted) > 1:
            keys = " or ".join(f"model={each.removesuffix('.')}" for each in self._adapted)
            raise DDPXError(f"Several models have adapters. Name one with {keys}.")
        known = under(prefix := self._adapted[0], dict.fromkeys(map(unwrapped_name, unchanged)))
        base = self._record.adapters[prefix].base_at(moved_base)
        model = self._record.models.get(prefix)
        if base and model and (changed := base.changes_since(model.base_config)):
            raise DDPXError(
                f"The adapter would give other results on {base}, whose config now has {changed}. "
                "Use lora=merge, or name a copy of the run's base with base=FOLDER."
            )
        try:
            for name in known:
                self._stored[prefix + name].read()
        except DDPXError as error:  # The adapter is whole, and may be all that can be saved of the run.
            log.warning(f"The adapter will not load as it was trained. {error}")
        return self._rebuilt(prefix).alone(known, base)

    def _whole(self) -> tuple[Weights, dict[str, Any] | None]:
        stored = dict(self._stored)
        for prefix in self._adapted:
            stored = {name: each for name, each in stored.items() if not name.startswith(prefix)}
            stored |= {prefix + name: each for name, each in self._rebuilt(prefix).merged().items()}
        if self._prefix or self._model.library or self._is_named:
            stored = under(self._prefix, stored)
        else:
            stored = _renamed(stored, lambda name: name.removeprefix("model."))
        config = json.loads(self._model.files.get(_CONFIG, "null"))
        if self._model.library != "transformers" or config is None:
            return stored, config
        dtypes: collections.Counter[Any] = collections.Counter()
        for each in stored.values():
            dtypes[each.dtype] += each.dtype.is_floating_point * len(each.shape)
        _set_everywhere(config, "dtype", str(dtypes.most_common(1)[0][0]).removeprefix("torch."))
        if (skeleton := _skeleton(self._model)) is None:
            return stored, config
        if (once := published.without_tied_copies(stored, skeleton)) is not None:
            stored = once
        elif not skeleton.config.is_encoder_decoder:
            # In T5 and its kin the setting also scales the output. transformers ties no two that differ.
            _set_everywhere(config, "tie_word_embeddings", False)
        return published.as_published(stored, skeleton), config
