"""Fit saved adapters to a model's own. Equal shapes are not enough, since the config scales the weights."""

import json
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ddpx import storage
from ddpx.checkpoint.reading import Path
from ddpx.checkpoint.weights import files_in
from ddpx.errors import DDPXError
from ddpx.weights import adapters
from ddpx.weights.adapters import Adapters
from ddpx.weights.models import adapted_models, plain_name, unwrapped_name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model."
# The settings that change what an adapter's weights compute, and not their shapes.
_SCALING = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "alora_invocation_tokens")
# These ways to initialize also change the base, and the adapter's files do not hold that change.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def _refuse_other_settings(
    theirs: dict[str, Any], ours: dict[str, Any], keys: Collection[str], source: Path
) -> None:
    if other := [key for key in keys if key in theirs and (theirs[key] or None) != (ours.get(key) or None)]:
        had, has = (", ".join(f"{key}={each.get(key)}" for key in other) for each in (theirs, ours))
        raise DDPXError(
            f"init_from={source} was trained with {had}, and the model has {has}, so the same weights "
            f"would give other results. Give the model {had}."
        )


def refuse_other_scales(module: nn.Module, saved: dict[str, Adapters], source: Path) -> None:
    """`saved` are a checkpoint's adapters. It may be of a task, and `module` the model in one."""
    for prefix, model in adapted_models(module).items():
        prefix = unwrapped_name(prefix)
        if (theirs := saved.get(prefix) or saved.get(f"model.{prefix}")) is None:
            continue
        ours = adapters.describe(model)
        for name in theirs.configs.keys() & ours.configs.keys():
            _refuse_other_settings(theirs.configs[name], ours.configs[name], ("r", *_SCALING), source)
        for layer in theirs.scales.keys() & ours.scales.keys():
            shared = theirs.scales[layer].keys() & ours.scales[layer].keys()
            _refuse_other_settings(
                theirs.scales[layer], ours.scales[layer], shared, f"{source} (the scale of {layer})"
            )


def config_beside(source: Path) -> dict[str, Any] | None:
    """That of an adapter as peft saves it, if `source` is its folder or its file of weights."""
    place = storage.at(source)
    files = files_in(place) if place.is_dir() else [place]
    if not any(each.name.startswith(_WEIGHTS) for each in files):
        return None
    place = files[0].parent
    try:
        return json.loads((place / _CONFIG).read_bytes()) if (place / _CONFIG).exists() else None
    except ValueError as error:
        raise DDPXError(f"{place / _CONFIG} is damaged: {error}.") from error


def places_for(
    module: nn.Module, config: dict[str, Any], names: Collection[str], source: Path
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model that takes an adapter's file, and its tensors under the names that such a file has."""
    models = list(adapted_models(module).values())
    models = [each for each in models if any(p.requires_grad for p in each.parameters())] or models
    if not models:
        raise DDPXError(
            f"init_from={source} is an adapter, and the model has none. It has lora_rank={config.get('r')}, "
            f"lora_alpha={config.get('lora_alpha')} and lora_targets={config.get('target_modules')}."
        )
    ours = adapters.describe(model := models[0])
    if len(models) > 1 or len(ours.active) != 1:
        raise DDPXError(f"init_from={source} is one adapter, and the module has several that may take it.")
    start = ["init_lora_weights"]
    pair = config, ours.configs[ours.active[0]]
    is_base_changed = any(str(each.get(start[0])).lower().startswith(_CHANGING_THE_BASE) for each in pair)
    _refuse_other_settings(*pair, ("r", *_SCALING, *(start if is_base_changed else ())), source)
    import peft

    state = model.state_dict(keep_vars=True)
    wanted: dict[str, Tensor] = {}
    for with_embeddings in (False, True):  # A file may hold the base's too.
        with warnings.catch_warnings(action="ignore"):
            saved = peft.get_peft_model_state_dict(
                model, dict(state), ours.active[0], save_embedding_layers=with_embeddings
            )
        wanted |= {
            plain_name(key): each
            for key, each in saved.items()
            if not with_embeddings or plain_name(key) in names
        }
    if not set(map(id, wanted.values())) <= set(map(id, state.values())):
        raise DDPXError(f"peft converts this kind of adapter as it saves it. Load {source} with peft.")
    return model, wanted
