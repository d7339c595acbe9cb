"""Merge adapters, or take them out, through peft. All but one layer at a time stays on the meta device."""

import contextlib
import copy
import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.checkpoint.weights import Stored, Weights
from ddpx.errors import DDPXError, listed
from ddpx.host.imports import require
from ddpx.log import log
from ddpx.weights.base import Base
from ddpx.weights.models import adapted_models, bare_name, library_of, unwrapped_name

_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d")
_KINDS = ("Linear", "Conv1D", "Embedding", *_CONVOLUTIONS)
_INSTEAD = "Use lora=adapter."


@dataclasses.dataclass
class Adapters:
    """One model's adapters. Layers are named by their paths in that model."""

    # peft's configs, by adapter.
    configs: dict[str, dict[str, Any]]
    active: list[str]
    # The class of each adapted layer that can be rebuilt from its class and its weight's shape.
    kinds: dict[str, str]
    # By layer and adapter, since code can change them after the config has set them.
    scales: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    base: dict[str, Any] | None = None
    # The `init_from` of a checkpoint that does not record its base.
    foreign_start: str | None = None
    # The layers that compute with their base's weights alone, since their adapters are merged or disabled.
    idle: list[str] = dataclasses.field(default_factory=list)

    def base_at(self, location: Any = None) -> Base | None:
        """`location` is where it has moved to, if it has."""
        base = Base(**self.base) if self.base else None
        return base.moved_to(location) if base and location else base


def _kind_of(layer: nn.Module) -> str | None:
    kinds = (each for each in type(layer).__mro__ if each.__module__.startswith(("torch.", "transformers.")))
    known = [each.__name__ for each in kinds if each.__name__ in _KINDS]
    return known[0] if known and getattr(layer, "groups", 1) == 1 else None


def _tuner_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    found = model.named_modules()
    return {unwrapped_name(name): each for name, each in found if isinstance(each, BaseTunerLayer)}


def _idle_layers(model: nn.Module) -> list[str]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    idle = []
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            is_merged = isinstance(layer, BaseTunerLayer) and layer.merged
            if is_merged and layer.disable_adapters:
                raise DDPXError(f"The adapter of {name} is both merged and disabled. Call unmerge_adapter().")
            if is_merged or layer.disable_adapters:
                idle.append(unwrapped_name(name))
    return idle


def merged_layers(module: nn.Module) -> list[Any]:
    return [each for each in _tuner_layers(module).values() if each.merged] if adapted_models(module) else []


@contextlib.contextmanager
def unmerged(module: nn.Module) -> Iterator[None]:
    """Take merged adapters out of the weights for a block, and then merge them again."""
    merged = [(each, list(each.merged_adapters)) for each in merged_layers(module)]
    for layer, _ in merged:
        layer.unmerge()
    try:
        yield
    finally:
        for layer, names in merged:
            layer.merge(adapter_names=names)


def describe(model: Any) -> Adapters:
    layers = _tuner_layers(model)
    configs = {name: each.to_dict() for name, each in model.peft_config.items()}
    text = json.dumps(configs, default=lambda each: sorted(each) if isinstance(each, set) else None)
    active = [name for each in layers.values() or [model] for name in each.active_adapters]
    scales = {name: getattr(each, "scaling", None) for name, each in layers.items()}
    base = Base.of(model) if library_of(model) else None
    return Adapters(
        configs=json.loads(text),
        active=list(dict.fromkeys(active)),
        kinds={name: kind for name, each in layers.items() if (kind := _kind_of(each.get_base_layer()))},
        scales={
            name: {adapter: scale for adapter, scale in each.items() if isinstance(scale, int | float)}
            for name, each in scales.items()
            if isinstance(each, dict)
        },
        base=dataclasses.asdict(base) if base else None,
        idle=_idle_layers(model),
    )


def _layer(kind: str, shape: tuple[int, ...], has_bias: bool) -> nn.Module:
    if kind == "Conv1D":
        from transformers.pytorch_utils import Conv1D

        return Conv1D(shape[1], shape[0])
    if kind == "Embedding":
        return nn.Embedding(shape[0], shape[1])
    if kind in _CONVOLUTIONS:
        return getattr(nn, kind)(shape[1], shape[0], shape[2:], bias=has_bias)
    return nn.Linear(shape[1], shape[0], bias=has_bias)


def _stand_in(stored: Weights, kinds: dict[str, str]) -> nn.Module:
    """For a model whose class is the user's own: just the layers that peft wrapped, under their names."""
    root = nn.Module()

    def holder_of(name: str) -> tuple[nn.Module, str]:
        holder, (*path, last) = root, name.split(".")
        for step in path:
            holder = holder._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
        return holder, last

    with torch.device("meta"):
        for name, kind in kinds.items():
            if weight := stored.get(f"{name}.base_layer.weight"):
                holder, last = holder_of(bare_name(f"{name}.").removesuffix("."))
                holder._modules[last] = _layer(kind, weight.shape, f"{name}.base_layer.bias" in stored)
        for name, each in stored.items():
            if ".original_module." in name:
                (holder, last), values = holder_of(bare_name(name)), torch.empty(each.shape, dtype=each.dtype)
                if values.is_floating_point():
                    holder.register_parameter(last, nn.Parameter(values))
                else:
                    holder.register_buffer(last, values)
    return root


def _with_adapters(model: Any, adapters: Adapters, is_stand_in: bool) -> Any:
    peft = require("peft", "finetune")
    for number, (name, saved) in enumerate(adapters.configs.items()):
        values = copy.deepcopy(saved) | ({"task_type": None} if is_stand_in else {})
        # Some ways to initialize read the base's values or the data, and there are none here.
        if isinstance(values.get("init_lora_weights"), str):
            values["init_lora_weights"] = True
        if "prompt_tuning_init" in values:
            values["prompt_tuning_init"] = "RANDOM"
        if number:
            model.add_adapter(name, peft.PeftConfig.from_peft_type(**values))
        else:
            model = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**values), name)
    if len(adapters.configs) > 1:
        if model.active_peft_config.is_prompt_learning:
            model.set_adapter(*adapters.active)
        else:
            model.base_model.set_adapter(adapters.active)
    return model


def as_peft_saves(model: Any, state: dict[str, Tensor], name: str) -> Iterator[dict[str, Tensor]]:
    """The tensors of an adapter's file: first without the base's embeddings, and then with them."""
    import peft

    for is_with in (False, True):
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            saved = peft.get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=is_with)
        yield saved


def _widened(tensor: Tensor) -> Tensor:
    """A copy, since peft merges in place. It has at least float32, so that a half's sum is rounded once."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True)


class Adapted:
    """A model with its adapters, as peft builds it. `skeleton` is the model without them, and is used up."""

    def __init__(self, stored: Weights, adapters: Adapters, skeleton: nn.Module | None) -> None:
        self._stored, self._adapters = stored, adapters
        model: Any = _stand_in(stored, adapters.kinds) if skeleton is None else skeleton
        self._before = model.state_dict(keep_vars=True)
        self._never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
        try:
            with warnings.catch_warnings(action="ignore"):  # They concern training.
                model = _with_adapters(model, adapters, is_stand_in=skeleton is None)
        except (ValueError, TypeError, AttributeError, KeyError, RuntimeError) as error:
            raise DDPXError(f"peft cannot rebuild the run's adapters: {error}") from error
        self._model = model
        self._is_rescaled = False
        for name, layer in _tuner_layers(model).items():
            getattr(layer, "kwargs", {}).pop("tied_adapter", None)  # Views, which cannot be copied.
            if scales := adapters.scales.get(name):
                self._is_rescaled |= any(layer.scaling.get(key) != each for key, each in scales.items())
                layer.scaling.update(scales)

    def _read(self, name: str) -> Tensor:
        if name not in self._stored:
            raise DDPXError(f"The checkpoint lacks {name}, so it is not of the model that the run describes.")
        return self._stored[name].read()

    def merged(self) -> Weights:
        """Under the names of the model without adapters."""
        from peft.utils import AuxiliaryTrainingWrapper

        if self._model.active_peft_config.is_prompt_learning:
            raise DDPXError(f"A learned prompt cannot be merged into the weights. {_INSTEAD}")
        layers = {
            unwrapped_name(name): each
            for name, each in self._model.named_modules(remove_duplicate=False)
            if hasattr(each, "base_layer") or isinstance(each, AuxiliaryTrainingWrapper)
        }

        def layer_of(name: str) -> str | None:
            prefixes = (name[: found.start()] for found in re.finditer(r"\.", name))
            return next((each for each in prefixes if each in layers), None)

        @functools.lru_cache(maxsize=1)
        def merge(layer: str) -> dict[str, Tensor]:
            return self._merge(layer, layers[layer])

        def merged_tensor(layer: str, name: str, dtype: torch.dtype) -> Tensor:
            return merge(layer)[name.removeprefix(f"{layer}.")].to(dtype)

        # Some adapters share tensors, which the tuner holds beside the model.
        results = {name: each for name, each in self._stored.items() if not name.startswith("base_model.")}
        for name, each in list(results.items()):
            if (layer := layer_of(name)) is not None:
                del results[name]
                if (bare := bare_name(name)) not in self._before:
                    continue
                if layer not in self._adapters.idle:
                    read = functools.partial(merged_tensor, layer, bare, each.dtype)
                    results[bare] = each._replace(read=read)
                elif ".modules_to_save." not in name:
                    results[bare] = each
        if unknown := [name for name in results if bare_name(name) != name]:
            raise DDPXError(f"Cannot merge the adapters of these tensors: {listed(unknown)}. {_INSTEAD}")
        return results

    def _merge(self, name: str, outline: nn.Module) -> dict[str, Tensor]:
        layer: Any = copy.deepcopy(outline)
        wide = {key: _widened(self._read(f"{name}.{key}")) for key in layer.state_dict()}
        try:
            layer.load_state_dict(wide, assign=True)
            absent = [key for key, each in layer.named_buffers() if each.is_meta and bare_name(key) == key]
            if absent:
                raise ValueError(f"no checkpoint holds its {absent[0]}")
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                if hasattr(layer, "unload_and_optionally_merge_module"):
                    return layer.unload_and_optionally_merge_module(True, False, None).state_dict()
                layer.merge()
                return layer.get_base_layer().state_dict()
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise DDPXError(f"peft cannot merge {name}: {str(error).rstrip('.')}. {_INSTEAD}") from error

    def alone(self, unchanged: Collection[str], base: Base | None) -> tuple[Weights, dict[str, Any]]:
        """The adapter's weights and config, as peft saves them. `unchanged` are known to be the base's."""
        adapters, model = self._adapters, self._model
        if reason := self._why_no_adapter():
            raise DDPXError(f"{reason} Use lora=merge.")
        old = set(map(id, self._before.values()))
        own: dict[str, Tensor] = {}
        state, names = {}, {}
        for key, each in model.state_dict(keep_vars=True).items():
            name = unwrapped_name(key)
            state[key] = each.detach() if id(each) in old else own.setdefault(key, self._read(name))
            names[id(state[key])] = name
        model.load_state_dict(own, strict=False, assign=True)
        compared = self._stored.keys() - {*unchanged, *map(unwrapped_name, own), *self._never_saved}
        changed = _changed({name: self._stored[name] for name in self._stored if name in compared}, base)
        for saved in as_peft_saves(model, state, adapters.active[0]):
            kept = {names.get(id(each)) for each in saved.values()}
            if not (lost := [name for name in changed if name not in kept]):
                break
        else:
            raise DDPXError(
                f"An adapter cannot hold these weights, which are not those of {base}: {listed(lost)}. "
                "Use lora=merge."
            )
        weights = {key: Stored(tuple(each.shape), each.dtype, each.detach) for key, each in saved.items()}
        weights |= {key: self._stored[names[id(each)]] for key, each in saved.items() if each.is_meta}
        named = {"base_model_name_or_path": base.location, "revision": base.revision} if base else {}
        return weights, adapters.configs[adapters.active[0]] | {"inference_mode": True} | named

    def _why_no_adapter(self) -> str | None:
        if source := self._adapters.foreign_start:
            return f"This run began with init_from={source}, and not with the base that an adapter names."
        if self._adapters.idle:
            return "The model's adapters are merged or disabled, which peft's files cannot say."
        if self._is_rescaled:
            return "The run changed its adapter's scale, which peft's files cannot say."
        if len(active := self._adapters.active) != 1:
            return f"The adapters {', '.join(active)} are all active, and peft's files hold one."
        return None


def _changed(stored: Weights, base: Base | None) -> list[str]:
    """Those that differ from the base's by more than the rounding of a weight average or of unmerging."""
    stored = {name: each for name, each in stored.items() if ".original_module." not in name}
    if not stored:
        return []
    try:
        if base is None:
            raise DDPXError("the run does not record one")
        originals = base.weights()
    except DDPXError as error:
        log.warning(f"The adapter needs the run's own base model, which was not checked: {error}.")
        return []

    def is_same(ours: Stored, theirs: Stored) -> bool:
        if ours.shape != theirs.shape:
            return False
        expected = theirs.read().to(ours.dtype)
        rounding = 1e-6 * float(expected.abs().max()) if expected.is_floating_point() else 0
        return torch.allclose(ours.read(), expected, 1e-3, rounding)

    def candidates(name: str) -> list[Stored]:
        """A file holds one of several tied weights."""
        return [originals[name]] if name in originals else list(originals.values())

    return [
        name
        for name, each in stored.items()
        if not any(is_same(each, other) for other in candidates(bare_name(name)))
    ]
