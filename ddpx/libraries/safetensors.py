"""safetensors, and the libraries that save through it. They find tied weights by address."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ddpx.backend import Backend
from ddpx.host.imports import on_import
from ddpx.libraries.visiting import visiting_host
from ddpx.patches import Changes, Span, patch

# By module. Users import the public functions by name, so it is those beneath them that are replaced.
_SAVERS = {
    "safetensors.torch": ("_flatten_as_ptr", "_flatten", "_remove_duplicate_names"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "diffusers.models.modeling_utils": ("ModelMixin.save_pretrained",),
    "huggingface_hub.serialization._torch": (
        "_remove_duplicate_names",
        "split_state_dict_into_shards_factory",
    ),
}


@patch("Saving as safetensors takes copies on the host", Span.RUN, "XLA's tensors have no address")
def from_the_host(changes: Changes, backend: Backend) -> None:
    def on_copies(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def save(*args: Any, **kwargs: Any) -> Any:
            tensors = [args[0], kwargs.get("state_dict")]
            with visiting_host("safetensors", tensors, backend):
                return stock(*args, **kwargs)

        return save

    def adapt(paths: tuple[str, ...], module: ModuleType) -> None:
        for path in paths:
            *classes, name = path.split(".")
            if name in vars(owner := functools.reduce(getattr, classes, module)):
                changes.wrap(owner, name, on_copies)

    def adapt_peft(module: ModuleType) -> None:
        """Not its `save_pretrained`, which would copy the whole frozen model too."""
        stock = module.get_peft_model_state_dict

        def adapter_state(*args: Any, **kwargs: Any) -> dict[str, Any]:
            with visiting_host("safetensors", state := stock(*args, **kwargs), backend):
                return dict(state)

        changes.set(module, "get_peft_model_state_dict", adapter_state)

    for name, paths in _SAVERS.items():
        changes.enter_context(on_import(name, functools.partial(adapt, paths)))
    changes.enter_context(on_import("peft.peft_model", adapt_peft))
