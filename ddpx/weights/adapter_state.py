"""What a checkpoint must know of a module's adapters, and a state dict does not say.

peft merges an adapter by adding it to the base's weights and setting a flag, and keeps its scale in a config.
So a checkpoint holds the weights as they are unmerged, and a description of the adapters at that save.
"""

import copy
import dataclasses
import json
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.checkpoint.reading import KEY
from ddpx.log import log
from ddpx.weights import adapters, values
from ddpx.weights.adapters import Adapters
from ddpx.weights.models import adapted_models, unwrapped_name

# In ddpx's section of a checkpoint.
_ADAPTERS = "adapters"


def _merged_entries(module: nn.Module, checkpoint: dict[str, Any]) -> list[tuple[str, str]]:
    """By section and name. Values decide, since a callback such as an EMA may save other weights."""
    merged = {id(each) for layer in adapters.merged_layers(module) for each in layer.parameters()}
    return [
        (section, name)
        for name, tensor in module.named_parameters(remove_duplicate=False)
        if id(tensor) in merged
        for section, state in checkpoint.items()
        if isinstance(state, dict) and isinstance(state.get(name), Tensor)
        if torch.equal(values.held(state[name]), values.held(tensor))
    ]


def on_save(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Complete a LightningModule's checkpoint, once. Every rank calls this."""
    if _ADAPTERS in checkpoint.get(KEY, {}) or not (models := adapted_models(module)):
        return
    entries = _merged_entries(module, checkpoint)
    with adapters.unmerged(module):
        live = dict(module.named_parameters(remove_duplicate=False))
        copies = values.copies({name: live[name] for _, name in entries})
        checkpoint |= {section: copy.copy(checkpoint[section]) for section in dict(entries)}
        for section, name in entries:
            checkpoint[section][name] = copies[name]
        try:
            described = {
                unwrapped_name(p): dataclasses.asdict(adapters.describe(m)) for p, m in models.items()
            }
        except Exception as error:  # Other people's adapters are too various for this to cost a checkpoint.
            log.warning(f"This checkpoint does not record its adapters: {type(error).__name__}: {error}")
            described = {}
    checkpoint[KEY] = {"format_version": 1} | checkpoint.get(KEY, {}) | {_ADAPTERS: json.dumps(described)}


def on_load(module: nn.Module, checkpoint: Any) -> None:
    """Before the weights are loaded. A layer that stayed merged would ignore its adapter."""
    if _ADAPTERS in checkpoint.get(KEY, {}):
        for layer in adapters.merged_layers(module):
            layer.unmerge()


def saved_in(section: dict[str, Any]) -> dict[str, Adapters]:
    """By their models' prefixes."""
    return {prefix: Adapters(**each) for prefix, each in json.loads(section.get(_ADAPTERS, "{}")).items()}
