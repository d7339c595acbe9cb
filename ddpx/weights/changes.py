"""Checkpoints of an adapted model that store what training changed, and refer to its base for the rest.

A tensor is left out only if, at that save, its bytes equal those of a tensor in the base's files. The
checkpoint keeps their SHA-256, which is checked whenever the tensor is read from there again.
"""

import collections
import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.checkpoint.reading import KEY, LEFT_OUT
from ddpx.checkpoint.weights import Stored, Weights
from ddpx.errors import DDPXError
from ddpx.log import log
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.weights import adapter_state
from ddpx.weights.base import Base
from ddpx.weights.models import adapted_models, library_models
from ddpx.weights.values import digest, held

Checkpoint = dict[str, Any]
# A tensor's name in the base, and the digest of all of it.
Match = tuple[str, str]
# Of the frozen weights. Any model may share a few norms with the base, which is no reason to depend on it.
_LEAST_SHARE = 0.1


def bases_of(module: nn.Module) -> dict[str, Base]:
    """Those of the models that have adapters, in them or around them, by their prefixes."""
    adapted = adapted_models(module)
    found = {
        prefix: Base.of(model)
        for prefix, model in library_models(module).items()
        if any(prefix.startswith(each) or each.startswith(prefix) for each in adapted)
    }
    return {prefix: base for prefix, base in found.items() if base is not None}


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.spec if isinstance(tensor, ShardedTensor) else None


class _Index:
    """Looks a base's tensors up by the digest of this rank's shard, whatever their names."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._made_for: Any = None
        self._found: dict[Any, set[Match]] = {}

    def matches(self, tensors: Sequence[Tensor]) -> list[set[Match]]:
        kinds = set(map(_kind, tensors))
        try:
            if (needed := (self._base.state(), kinds)) != self._made_for:
                self._made_for, self._found = needed, {}
                self._found = self._read(kinds)
        except (DDPXError, OSError) as error:
            self._made_for, self._found = None, {}
            log.warning(f"This checkpoint holds all weights, since {self._base} cannot be read: {error}")
        if not self._found:
            return [set() for _ in tensors]
        return [self._found.get((_kind(each), digest(held(each))), set()) for each in tensors]

    def _read(self, kinds: set[tuple[Any, ...]]) -> dict[Any, set[Match]]:
        found = collections.defaultdict(set)
        for name, stored in self._base.weights().items():
            for kind in (each for each in kinds if each[0] == stored.shape):
                whole = digest(values := stored.read().to(kind[1]))
                found[kind, digest(kind[2].own_shard(values)) if kind[2] else whole].add((name, whole))
        return dict(found)


def _agreed(index: _Index, tensors: list[Tensor], is_first_rank: bool) -> list[Match | None]:
    """A match needs every rank's shard to match. The first rank compares what is not sharded."""
    mine = [number for number, each in enumerate(tensors) if is_first_rank or isinstance(each, ShardedTensor)]
    opinions = [dict(zip(mine, index.matches([tensors[i] for i in mine]), strict=True)) if mine else {}]
    if sharded := [each for each in tensors if isinstance(each, ShardedTensor)]:
        opinions = sharded[0].spec.everyone.gather_objects(opinions[0], "saving a checkpoint")
    found = ([each[number] for each in opinions if number in each] for number in range(len(tensors)))
    matches = [min(set.intersection(*each), default=None) if each else None for each in found]
    saved = sum(tensor.numel() for tensor, match in zip(tensors, matches, strict=True) if match)
    return matches if saved >= _LEAST_SHARE * sum(each.numel() for each in tensors) else [None] * len(tensors)


class _Saver:
    def __init__(self) -> None:
        self._indexes: dict[str, _Index] = {}
        self._has_told = False

    def __reduce__(self) -> Any:
        """A copy of the module, such as a weight-averaging callback makes, needs no index."""
        return _Saver, ()

    def __call__(self, module: nn.Module, checkpoint: Checkpoint) -> None:
        is_first_rank, entries = getattr(module, "global_rank", 0) == 0, []
        parameters = module.named_parameters(remove_duplicate=False)
        frozen = [name for name, each in parameters if not each.requires_grad]
        for prefix, base in bases_of(module).items():
            # A weight-averaging callback keeps a second state dict beside the first.
            found = {
                (section, name): state[name]
                for section, state in checkpoint.items()
                if isinstance(state, dict)
                for name in frozen
                if name.startswith(prefix) and _can_be_compared(state.get(name))
            }
            index = self._indexes.setdefault(repr(base), _Index(base))
            tensors: dict[str, dict[str, Any]] = {}
            matches = _agreed(index, list(found.values()), is_first_rank)
            for ((section, name), tensor), match in zip(found.items(), matches, strict=True):
                if match is not None:
                    if section not in tensors:
                        tensors[section], checkpoint[section] = {}, copy.copy(checkpoint[section])
                    del checkpoint[section][name]
                    tensors[section][name] = *match, list(tensor.shape), str(tensor.dtype).split(".")[1]
            if tensors:
                entries.append({"base": dataclasses.asdict(base), "tensors": tensors})
        if entries:
            checkpoint[KEY] = checkpoint.get(KEY, {}) | {"format_version": 2, LEFT_OUT: json.dumps(entries)}
            if is_first_rank and not self._has_told:
                bases = ", ".join(each["base"]["location"] for each in entries)
                log.info(f"Checkpoints leave out the weights that are as in {bases}, and so need that model.")
            self._has_told = True


def _can_be_compared(value: Any) -> bool:
    if isinstance(value, ShardedTensor):
        return value.is_entire
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


class _Reader:
    """Reads a base's tensors, from the first of these copies of it that has them unchanged."""

    def __init__(self, bases: Sequence[Base], what: str) -> None:
        self._bases, self._what = list({str(each): each for each in bases}.values()), what
        self._opened: dict[str, Weights] = {}

    def read(self, name: str, expected: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        faults = []
        for base in list(self._bases):
            try:
                if str(base) not in self._opened:
                    self._opened[str(base)] = base.weights()
                if (stored := self._opened[str(base)].get(name)) is None:
                    raise DDPXError(f"it is another model, which has no {name}")
                if stored.shape != shape or digest(values := stored.read().to(dtype)) != expected:
                    raise DDPXError(f"its {name} differs from the one that the run trained with")
                return values
            except (DDPXError, OSError) as error:
                faults.append(f"{base}: {str(error).rstrip('.')}.")
        raise DDPXError(
            f"{self._what} stores only what training changed, and needs its base model for the rest. "
            f"{' '.join(faults)} Put that model back, or name a copy of it: with base=FOLDER to export or "
            "evaluate, or as the model to start from to train."
        )


def left_out(section: dict[str, Any], what: str, others: Sequence[Any] = ()) -> dict[str, Weights]:
    """What a checkpoint's own `section` refers to, by state dict. `others` are where the base may be now."""
    found: dict[str, Weights] = {}
    for entry in json.loads(section.get(LEFT_OUT, "[]")):
        base = Base(**entry["base"])
        moved = [each if isinstance(each, Base) else base.moved_to(each) for each in others]
        reader = _Reader([*moved, base], what)
        for key, tensors in entry["tensors"].items():
            for name, (original, expected, shape, dtype) in tensors.items():
                kind = tuple(shape), getattr(torch, dtype)
                read = functools.partial(reader.read, original, expected, *kind)
                found.setdefault(key, {})[name] = Stored(*kind, read)
    return found


def _load(module: nn.Module, base: Any, own: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
    if LEFT_OUT in checkpoint.get(KEY, {}):
        state = checkpoint["state_dict"].values()
        spec = next((each.spec for each in state if isinstance(each, ShardedTensor)), None)
        bases = [*([base] if base else []), *bases_of(module).values()]
        for key, tensors in left_out(checkpoint[KEY], "The checkpoint", bases).items():
            for name, stored in tensors.items():
                values = stored.read()
                if spec is not None and values.dim() and values.numel():
                    values = ShardedTensor.of(spec.own_shard(values), values.shape, spec)
                checkpoint[key][name] = values
        del checkpoint[KEY][LEFT_OUT]
    adapter_state.on_load(module, checkpoint)
    own(checkpoint)


def _save(module: nn.Module, saver: _Saver | None, own: Callable[..., None], checkpoint: Checkpoint) -> None:
    own(checkpoint)
    adapter_state.on_save(module, checkpoint)
    if saver is not None:
        saver(module, checkpoint)


def store_changes(module: Any, *, whole: bool = False, base: Any = None) -> None:
    """Make a LightningModule's checkpoints leave out the base of its peft models, and load such checkpoints.

    With `whole`, it loads them and still saves all weights. `base` is where a checkpoint's base is now, if
    that is neither where it was nor where the module's model came from.
    """
    module.on_load_checkpoint = functools.partial(_load, module, base, module.on_load_checkpoint)
    saver = None if whole else _Saver()
    module.on_save_checkpoint = functools.partial(_save, module, saver, module.on_save_checkpoint)
