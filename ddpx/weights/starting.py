"""Give a model its first weights, and say which of them train."""

import contextlib
import fnmatch
import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ddpx import storage
from ddpx.checkpoint import weights
from ddpx.checkpoint.reading import Path
from ddpx.checkpoint.weights import Weights
from ddpx.errors import DDPXError, listed
from ddpx.parallel.fsdp.swapping import swap
from ddpx.weights import adapters, changes, fitting_adapters, published, record
from ddpx.weights.models import bare_name, library_models, library_of, plain_name, without_peft

# Under this name the command line shows it on the first rank alone.
log = logging.getLogger("ddpx.recipes.starting")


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


def _readings(task: nn.Module, stored: Weights) -> Iterator[tuple[nn.Module, Weights]]:
    """The file may be of the whole task, of a model in it, or of another task with the same model."""
    of_model = (name for name in stored if name not in ("mean", "std"))
    within = {name.removeprefix("model."): stored[name] for name in of_model}
    if not library_of(task):
        yield task, stored
        if _tensors(task).keys() == stored.keys():
            return
    models = list(library_models(task).values())
    for module in dict.fromkeys([*models, *(() if library_of(task) else task.children())]):
        if library_of(module) == "transformers":
            # Weights that do not convert do not fit either, and their own names say best why.
            with contextlib.suppress(ValueError, RuntimeError, KeyError):
                yield module, published.as_in_memory(stored, without_peft(module))
        yield from ((module, stored), (module, within))


def _fit(reading: tuple[nn.Module, Weights]) -> tuple[int, bool]:
    """Of two models that fit alike, the weights are for the one that trains."""
    module, stored = reading
    names = _tensors(module)
    is_trained = any(each.requires_grad for each in module.parameters())
    return len({*names, *map(bare_name, names)} & stored.keys()), is_trained


def _adapter_names(module: nn.Module) -> list[str]:
    """The tensors that peft added to layers. A file may lack them all, since new ones change no result."""
    names = list(module.state_dict())
    layers = tuple({name.partition(".base_layer.")[0] + "." for name in names if ".base_layer." in name})
    own = [name for name in names if name.startswith(layers) and name.split(".")[-2] != "base_layer"]
    # DoRA's magnitudes are the norms of the weights that it was built on.
    return [plain_name(name) for name in own if "lora_magnitude_vector" not in name]


def _with_copies(wanted: dict[str, Tensor], stored: Weights) -> Weights:
    """peft's trained copy of a layer starts as the original, which the file may hold as a tied weight."""
    sources = {id(each): bare_name(name) for name, each in wanted.items() if bare_name(name) in stored}
    by_name = {bare_name(name): sources[id(each)] for name, each in wanted.items() if id(each) in sources}
    copies = {
        name: by_name[bare_name(name)]
        for name in wanted
        if name not in stored and name != bare_name(name) and bare_name(name) in by_name
    }
    others = {name: each for name, each in stored.items() if name in wanted or name not in copies.values()}
    return others | {name: stored[original] for name, original in copies.items()}


def _unequal_ties(loaded: dict[str, Tensor], stored: Weights) -> list[str]:
    first: dict[int, str] = {}
    pairs = [(first.setdefault(id(tensor), name), name) for name, tensor in loaded.items()]
    return [
        f"{one} and {other}"
        for one, other in pairs
        if one != other and not torch.equal(stored[one].read(), stored[other].read())
    ]


def _load(module: nn.Module, wanted: dict[str, Tensor], stored: Weights, source: Path) -> None:
    stored = _with_copies(wanted, stored)
    head = _new_head(module, wanted, stored)
    loaded = {name: tensor for name, tensor in wanted.items() if name in stored and name not in head}
    covered = set(map(id, loaded.values()))  # A file holds one of several tied weights.
    optional = _adapter_names(module)
    may_lack = {*head, *(() if stored.keys() & optional else optional)}
    absent = [name for name, tensor in wanted.items() if id(tensor) not in covered and name not in may_lack]
    faults = {
        "Missing": [name for name in absent if not name.endswith("num_batches_tracked")],
        "Not in the model": [name for name in stored if name not in wanted],
        "Of another shape": [
            f"{name} ({list(stored[name].shape)}, not {list(tensor.shape)})"
            for name, tensor in loaded.items()
            if stored[name].shape != tuple(tensor.shape)
        ],
        "Tied in the model, and different here": _unequal_ties(loaded, stored),
    }
    if any(faults.values()):
        lines = [f"{fault}: {listed(names)}." for fault, names in faults.items() if names]
        raise DDPXError("\n  ".join([f"init_from={source} does not fit the model.", *lines]))
    for name, tensor in loaded.items():
        if tensor.is_meta:
            values = stored[name].read().to(tensor.dtype, copy=True)
            swap(tensor, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
        else:
            with torch.no_grad():
                tensor.copy_(stored[name].read())
    log.info("Starting from the weights in %s.", source)
    if head:
        sizes = stored[head[0]].shape[0], len(wanted[head[0]])
        log.info(
            "Its head has %d outputs and the model's has %d, so that is replaced: %s.", *sizes, listed(head)
        )


def _matches(name: str, pattern: str) -> bool:
    """A pattern names a parameter, or a layer that holds it."""
    forms = (name, plain := plain_name(name), plain.removeprefix("model."))
    return any(fnmatch.fnmatchcase(form, each) for form in forms for each in (pattern, f"{pattern}.*"))


def freeze(module: nn.Module, patterns: str | Sequence[str]) -> None:
    """Keep as they are the parameters, and the layers, whose names match. `*` stands for any text."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (matched := [each for name, each in parameters.items() if _matches(name, pattern)]):
            names = (plain_name(name).removeprefix("model.") for name in parameters)
            layers = listed(dict.fromkeys(name.rpartition(".")[0] for name in names))
            raise DDPXError(f"freeze has {pattern}, which matches no parameter. The layers are {layers}.")
        for parameter in matched:
            parameter.requires_grad_(False)
    for name, layer in module.named_modules():
        has_statistics = getattr(layer, "track_running_stats", False)
        if has_statistics and any(_matches(f"{name}.weight", each) for each in patterns):
            layer.eval()  # Or its statistics would still change.
    trained = sum(each.numel() for each in module.parameters() if each.requires_grad)
    if not trained:
        raise DDPXError(f"freeze={list(patterns)} leaves nothing to train.")
    log.info(f"Training {trained:,} of {sum(each.numel() for each in module.parameters()):,} parameters.")


def load(module: nn.Module, source: Path, *, base: Path | None = None) -> None:
    """Put weights into a module, or into the model in it that they fit.

    Args:
        module: A model, or a module that holds one. It may be sharded, or on the meta device.
        source: A checkpoint, a state dict, a safetensors file, or a model's or adapter's folder or URL.
        base: Where the base model is now, for a checkpoint that leaves it out.
    """

    def read() -> None:
        bases = [*([base] if base else []), *changes.bases_of(module).values()]
        with weights.opened(source) as stored:
            whole = stored | changes.left_out(stored.section, str(source), bases).get("state_dict", {})
            whole = {plain_name(name): each for name, each in whole.items()}
            if (config := fitting_adapters.config_beside(source)) is not None:
                target, wanted = fitting_adapters.target_of(module, config, whole, source)
            else:
                target, whole = max(_readings(module, whole), key=_fit)
                wanted = _tensors(target)
                fitting_adapters.check_scales(
                    target, record.adapters_in(stored.section, source), whole, source
                )
            _load(target, wanted, whole, source)

    with adapters.unmerged(module):
        storage.again_if_replaced(read)
