"""Find the models and peft's adapters inside a module, and name their tensors without any wrapper."""

import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def unwrapped_name(name: str) -> str:
    """Without what DDP, `torch.compile` and peft put around a whole model."""
    return re.sub(r"^module\.|(?<!\w)(_orig_mod|base_model\.model)\.", "", name)


def plain_name(name: str) -> str:
    """Also without what peft puts around an adapted layer."""
    return re.sub(r"(?<!\w)base_layer\.", "", unwrapped_name(name))


def bare_name(name: str) -> str:
    """As in the model before peft. A layer's trained copy and its original have the same one."""
    return re.sub(r"(?<!\w)(original_module|token_adapter|modules_to_save\.[^.]+)\.", "", plain_name(name))


def _is_a(module: nn.Module, library: str, kind: str) -> bool:
    """No object is of a library that has not been imported."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def without_peft(model: Any) -> Any:
    return model.get_base_model() if _is_a(model, "peft", "PeftModel") else model


def library_of(model: nn.Module) -> str | None:
    """The library that can load it again."""
    if _is_a(model := without_peft(model), "transformers", "PreTrainedModel"):
        return "transformers"
    return "timm" if "architecture" in (vars(model).get("pretrained_cfg") or ()) else None


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], Any], prefix: str = "") -> dict[str, Any]:
    if is_wanted(module):
        return {prefix: module}
    parts = (_outermost(child, is_wanted, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: each for part in parts for name, each in part.items()}


def library_models(module: nn.Module) -> dict[str, Any]:
    """Those of transformers and timm, by their prefixes in the module's state dict."""
    return _outermost(module, library_of)


def adapted_models(module: nn.Module) -> dict[str, Any]:
    """Those that peft has wrapped or injected adapters into, by their prefixes."""
    return _outermost(module, lambda each: _is_a(each, "peft", "PeftModel") or "peft_config" in vars(each))


def under(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): each for name, each in named.items() if name.startswith(prefix)}
