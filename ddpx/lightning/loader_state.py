"""What samplers and data sets keep from pass to pass with no `state_dict`: generators, counters, orders."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx.lightning.cursors import Cursor, epoch_of

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SCALARS = (bool, int, float, str, type(None))
# A generator is looked for this many attributes deep, and not in a container so long that it is the data.
_DEPTH, _MOST_ITEMS = 6, 64


def _generators(path: str, owner: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(owner) in seen or path.count(".") > _DEPTH:
        return
    seen.add(id(owner))
    if type(owner) in _GENERATORS:
        yield path, owner
    elif not isinstance(owner, Trainer | LightningModule | LightningDataModule | type):
        parts = dict(enumerate(owner[: _MOST_ITEMS + 1])) if type(owner) in (list, tuple) else owner
        parts = parts if type(parts) is dict else getattr(owner, "__dict__", None)
        if type(parts) is dict and len(parts) <= _MOST_ITEMS and "__builtins__" not in parts:
            for name, each in parts.items():
                yield from _generators(f"{path}.{name}", each, seen)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return tree_map_only(np.ndarray, np.ndarray.tolist, state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _is_an_order(value: Any) -> bool:
    """Indexes, or buckets of them. A list of anything else may be the data."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return "int" in str(value.dtype) and value.ndim > 0
    while type(value) is list and value and type(value[0]) is list:
        value = value[0]
    return type(value) is list and (not value or type(value[0]) is int)


def _digest(order: Any) -> bytes:
    return hashlib.sha256(pickle.dumps(order.cpu().numpy() if torch.is_tensor(order) else order)).digest()


class _Sampler:
    """Only attributes that the run has changed are saved, so that a resumed run's own settings hold."""

    def __init__(self, sampler: Any) -> None:
        self._attributes = vars(sampler)
        self._first = {name: each for name, each in self._attributes.items() if type(each) in _SCALARS}
        self._orders = {name: _digest(each) for name, each in self._attributes.items() if _is_an_order(each)}

    def changes(self, with_orders: bool) -> dict[str, Any]:
        found = {}
        for name, each in self._attributes.items():
            if type(each) in _SCALARS:
                if name not in self._first or each != self._first[name]:
                    found[name] = each
            elif with_orders and _is_an_order(each) and _digest(each) != self._orders.get(name):
                if isinstance(each, np.ndarray):
                    found[name] = {"array": torch.from_numpy(each.copy())}
                elif torch.is_tensor(each) or all(type(item) in _SCALARS for item in tree_leaves(each)):
                    found[name] = pickle.loads(pickle.dumps(each))
        return found

    def restore(self, changes: dict[str, Any]) -> None:
        for name, saved in changes.items():
            value = pickle.loads(pickle.dumps(saved))
            value = value["array"].numpy() if isinstance(value, dict) else value
            present = self._attributes.get(name)
            # In place where it can be, since a pass that is under way reads it.
            if type(present) is type(value) and _is_an_order(value) and len(present) == len(value):  # type: ignore[arg-type]
                present[:] = value  # type: ignore[index]
            else:
                self._attributes[name] = value


class LoaderState:
    def __init__(self, cursors: list[Cursor]) -> None:
        self._generators: dict[str, Any] = {}
        self._samplers: dict[str, _Sampler] = {}
        seen: set[int] = set()
        for number, cursor in enumerate(cursors):
            others = [getattr(cursor.loader, name, None) for name in ("dataset", "collate_fn")]
            samplers = [
                getattr(cursor.loader, "batch_sampler", None),
                *cursor.samplers,
                *cursor.wrapped_samplers,
            ]
            for index, owner in enumerate({id(each): each for each in (*samplers, *others)}.values()):
                if isinstance(owner, _Stateful) and cursor.has_state:
                    continue
                self._generators.update(_generators(name := f"{number} {index}", owner, seen))
                is_stock = type(owner).__module__.startswith(("torch.", "torchdata.", "lightning"))
                hides_its_epoch = id(owner) in map(id, cursor.epoch_owners) and epoch_of(owner) is None
                is_tracked = id(owner) in map(id, samplers) or hides_its_epoch
                if is_tracked and hasattr(owner, "__dict__") and not is_stock:
                    self._samplers[name] = _Sampler(owner)

    def saved(self, with_orders: bool) -> dict[str, Any]:
        return {
            "generators": {path: _state_of(each) for path, each in self._generators.items()},
            "samplers": {name: each.changes(with_orders) for name, each in self._samplers.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for path in self._generators.keys() & saved["generators"].keys():
            with contextlib.suppress(TypeError, ValueError):  # The code has another kind of generator now.
                _set_state(self._generators[path], saved["generators"][path])
        for name in self._samplers.keys() & saved["samplers"].keys():
            self._samplers[name].restore(saved["samplers"][name])
