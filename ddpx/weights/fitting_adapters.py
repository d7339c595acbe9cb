"""Fit saved adapters to a model's own. Equal shapes are not enough, since the config scales the weights."""

import json
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ddpx import storage
from ddpx.checkpoint.reading import Path
from ddpx.checkpoint.weights import files_in
from ddpx.errors import DDPXError
from ddpx.log import log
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


def check_scales(
    module: nn.Module, saved: dict[str, Adapters], loaded: Collection[str], source: Path
) -> None:
    """`saved` are a checkpoint's adapters. It may be of a task, and `module` the model in one."""
    for prefix, model in adapted_models(module).items():
        prefix, ours = unwrapped_name(prefix), adapters.describe(model)
        if (theirs := saved.get(prefix) or saved.get(f"model.{prefix}")) is None:
            if any(name.startswith(prefix) and ours.configs.keys() & name.split(".") for name in loaded):
                log.warning(f"{source} does not record its adapters' scale, so they get the model's own.")
            continue
        for name in theirs.configs.keys() & ours.configs.keys():
            _refuse_other_settings(theirs.configs[name], ours.configs[name], ("r", *_SCALING), source)
        for layer in theirs.scales.keys() & ours.scales.keys():
            had, has = theirs.scales[layer], ours.scales[layer]
            _refuse_other_settings(had, has, has.keys(), f"{source} (the scale of {layer})")


def config_beside(source: Path) -> dict[str, Any] | None:
    """The adapter's config, if `source` is the folder or the weights of one that peft saved."""
    path = storage.at(source)
    files = files_in(path) if path.is_dir() else [path]
    if not any(each.name.startswith(_WEIGHTS) for each in files):
        return None
    config = files[0].parent / _CONFIG
    try:
        return json.loads(config.read_bytes()) if config.exists() else None
    except ValueError as error:
        raise DDPXError(f"{config} is damaged: {error}.") from error


def target_of(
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
    pair, keys = (config, ours.configs[ours.active[0]]), ["r", *_SCALING]
    if any(str(each.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE) for each in pair):
        keys.append("init_lora_weights")
    _refuse_other_settings(*pair, keys, source)
    state = model.state_dict(keep_vars=True)
    own, with_embeddings = adapters.as_peft_saves(model, state, ours.active[0])
    wanted = {plain_name(key): each for key, each in own.items()}
    wanted |= {plain_name(key): each for key, each in with_embeddings.items() if plain_name(key) in names}
    if not set(map(id, wanted.values())) <= set(map(id, state.values())):
        raise DDPXError(f"peft converts this kind of adapter as it saves it. Load {source} with peft.")
    return model, wanted
