"""`init_from` and `freeze`: give a new run's model its weights, and say which of them train."""

import fnmatch
import logging
from collections.abc import Iterable, Sequence

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from ddpx import storage
from ddpx.checkpoint import weights
from ddpx.checkpoint.weights import Weights, plain_name
from ddpx.collectives.sharded import become
from ddpx.errors import DDPXError

# Under this name it is shown on the first rank alone.
log = logging.getLogger("ddpx.recipes.starting")
_MOST_LISTED = 20


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    found = module.state_dict(keep_vars=True)
    return {plain_name(name): each for name, each in found.items() if isinstance(each, Tensor)}


def _new_head(module: nn.Module, wanted: dict[str, Tensor], stored: Weights) -> list[str]:
    """The last layer's names, if it has another number of outputs and nothing else differs in it."""
    layers = [each for each in module.modules() if next(each.parameters(recurse=False), None) is not None]
    own = {id(each) for each in layers[-1].parameters(recurse=False)} if layers else set()
    names = [name for name, tensor in wanted.items() if id(tensor) in own]
    pairs = [(tuple(wanted[name].shape), stored[name].shape) for name in names if name in stored]
    is_resized = all(ours[:1] != theirs[:1] and ours[1:] == theirs[1:] for ours, theirs in pairs)
    is_head = any(len(ours) > 1 for ours, _ in pairs) and len(pairs) == len(names) == len(own)
    return names if is_head and is_resized else []


def _load(task: LightningModule, stored: Weights, source: str) -> None:
    # The file may be of the whole task, of its model, or of another task with the same model.
    within = {
        name.removeprefix("model."): each for name, each in stored.items() if name not in ("mean", "std")
    }
    choices = [(task, stored), *((child, each) for child in task.children() for each in (stored, within))]
    module, stored = max(choices, key=lambda choice: len(_tensors(choice[0]).keys() & choice[1].keys()))
    wanted = _tensors(module)
    head = _new_head(module, wanted, stored)
    loaded = {name: tensor for name, tensor in wanted.items() if name in stored and name not in head}
    covered = set(map(id, loaded.values()))  # A file holds one of several tied weights.
    adapters = [] if any("lora_" in name for name in stored) else [name for name in wanted if "lora_" in name]
    absent = [
        name
        for name, tensor in wanted.items()
        if id(tensor) not in covered and name not in (*head, *adapters)
    ]
    faults = {
        "Missing": [name for name in absent if not name.endswith("num_batches_tracked")],
        "Not in the model": [name for name in stored if name not in wanted],
        "Of another shape": [
            f"{name} ({list(stored[name].shape)}, not {list(tensor.shape)})"
            for name, tensor in loaded.items()
            if stored[name].shape != tuple(tensor.shape)
        ],
    }
    if any(faults.values()):
        lines = [f"{fault}: {_listed(names)}." for fault, names in faults.items() if names]
        raise DDPXError("\n  ".join([f"init_from={source} does not fit the model.", *lines]))
    for name, tensor in loaded.items():
        if tensor.is_meta:
            values = stored[name].read().to(tensor.dtype, copy=True)
            become(tensor, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
        else:
            with torch.no_grad():
                tensor.copy_(stored[name].read())
    log.info("Starting from the weights in %s.", source)
    if head:
        sizes = stored[head[0]].shape[0], len(wanted[head[0]])
        log.info(
            "Its head has %d outputs and the model's has %d, so that is replaced: %s.", *sizes, _listed(head)
        )


def _matches(name: str, pattern: str) -> bool:
    """A pattern names a parameter, or a layer that holds it."""
    forms = (name, plain := plain_name(name), plain.removeprefix("model."))
    return any(fnmatch.fnmatchcase(form, each) for form in forms for each in (pattern, f"{pattern}.*"))


def _freeze(task: LightningModule, patterns: Sequence[str]) -> None:
    parameters = dict(task.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (matched := [each for name, each in parameters.items() if _matches(name, pattern)]):
            layers = dict.fromkeys(
                ".".join(plain_name(name).removeprefix("model.").split(".")[:-1]) for name in parameters
            )
            raise DDPXError(
                f"freeze has {pattern}, which matches no parameter. The layers are {_listed(layers)}."
            )
        for parameter in matched:
            parameter.requires_grad_(False)
    for name, layer in task.named_modules():
        if getattr(layer, "track_running_stats", False) and any(
            _matches(f"{name}.weight", p) for p in patterns
        ):
            layer.eval()  # Or its statistics would still change.
    trained = sum(each.numel() for each in task.parameters() if each.requires_grad)
    if not trained:
        raise DDPXError(f"freeze={list(patterns)} leaves nothing to train.")
    log.info(
        "Training %s of %s parameters.", f"{trained:,}", f"{sum(p.numel() for p in task.parameters()):,}"
    )


def prepare(task: LightningModule, init_from: str | None, freeze: Sequence[str] | None) -> None:
    """Now, or for a task that builds its model in `configure_model`, right after that."""

    def load(source: str) -> None:
        with weights.opened(source) as stored:
            _load(task, {plain_name(name): each for name, each in stored.items()}, source)

    def start() -> None:
        if init_from:
            storage.again_if_replaced(lambda: load(init_from))
        if freeze:
            _freeze(task, freeze)

    if not (init_from or freeze) or not is_overridden("configure_model", task):
        return start()
    build = task.configure_model

    def build_and_start() -> None:
        del task.configure_model  # Later stages call it again, and keep the trained weights.
        build()
        start()

    task.configure_model = build_and_start  # type: ignore[method-assign]
    return None
