"""`self.log` without device work: values wait in a queue, and are read only when something uses them.

Lightning would accumulate them on the device, where the first batch differs from the rest, and would
read them at every batch.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from ddpx import trace
from ddpx.collectives import process_group
from ddpx.collectives.group import Group
from ddpx.lightning import named_sync
from ddpx.lightning.internals import Loops, ResultCollection

__replay_scope__ = "trusted"

_LONGEST_QUEUE = 1024
_PROGRESS_BAR_SECONDS = 0.5
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
_TOTALS, _CACHES = ("value", "cumulated_batch_size"), ("_forward_cache", "_computed")


@dataclass
class LogCall:
    fx: str
    name: str
    metric: Metric | None
    dataloader_idx: int | None
    options: dict[str, Any]


class Entry(NamedTuple):
    call: LogCall
    value: torch.Tensor | None
    # The value across ranks, if the step shows that. It cannot wait: only some ranks may ever read it.
    synced: torch.Tensor | None


class _Declarations(ResultCollection):
    """Makes Lightning's checks of a call to `self.log`, and keeps no value."""

    def update_metrics(self, *_: Any) -> None:
        pass


class DeferredResults(ResultCollection):
    def __init__(self, training: bool, group: Group, syncing: Callable[[], Any]) -> None:
        super().__init__(training)
        self._group, self._syncing = group, syncing
        # False for a batch that not every rank has.
        self.can_sync_step = True
        self._declarations = _Declarations(training)
        self._declared: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._queue: list[Entry] = []
        self._has_step_values = False
        self._captured: list[Entry] | None = None
        self._synced: torch.Tensor | None = None
        self._sync_on_host: Any = None
        # Results from a checkpoint. Each gives way to the run's own first call, which has all its options.
        self._restored: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._queue or self._captured) or len(self) > 0

    @contextlib.contextmanager
    def capturing(self) -> Iterator[list[Entry]]:
        """Collect a step's entries, which are outputs of its graph, for `extend`."""
        self._captured = []
        try:
            yield self._captured
        finally:
            self._captured = None

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:  # type: ignore[override]
        metric, synced = (value if isinstance(value, Metric) else None), None
        self._sync_on_host, options["sync_dist_fn"] = options["sync_dist_fn"], self._sync
        self._declare(fx, name, options)
        reduction = getattr(options["reduce_fx"], "__name__", str(options["reduce_fx"])).lower()
        if metric is not None:
            trace.state(vars(metric), "_forward_cache")
            value = metric._forward_cache if options["on_step"] else None
        else:
            value = value.detach()
            is_shared = options["sync_dist"] and not options["rank_zero_only"]
            if is_shared and options["on_step"]:
                synced = value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
                members = process_group.members(options["sync_dist_group"], self._group)
                with self._syncing():
                    synced = named_sync.reduce(
                        name, synced, reduction, members if self.can_sync_step else None
                    )
            is_weighted = options["on_epoch"] and reduction in ("mean", "avg")
            if options["batch_size"] is None and is_weighted and self.batch is not None:
                options["batch_size"] = self.batch_size = self.batch_size or extract_batch_size(self.batch)
        if options["batch_size"] is None:
            options["batch_size"] = 1
        entry = Entry(LogCall(fx, name, metric, self.dataloader_idx, options), value, synced)
        if self._captured is not None:
            self._captured.append(entry)
        else:
            self.extend([entry])

    def _declare(self, fx: str, name: str, options: dict[str, Any]) -> None:
        """Make Lightning's checks now, so that a bad call raises at its own line."""
        key, settings = (fx, name, self.dataloader_idx), options | {"batch_size": 1}
        if self._declared.get(key) != settings:
            self._declarations.dataloader_idx = self.dataloader_idx
            with self._group.backend.constants(), trace.unobserved():
                self._declarations.log(fx, name, torch.zeros((), device="cpu"), **settings)
            self._declared[key] = settings

    def extend(self, entries: list[Entry]) -> None:
        self._queue += entries
        self._has_step_values |= any(entry.call.options["on_step"] for entry in entries)
        if len(self._queue) > _LONGEST_QUEUE:
            self._flush()

    def metrics(self, on_step: bool) -> Any:
        if self._has_step_values or not on_step:
            self._flush()
        if not on_step:
            self._compute_by_name()
        found = super().metrics(on_step)
        if self._captured is not None:
            trace.prevent_replay("reads the Trainer's metrics. Read them in a hook outside the step")
            self._add_values_of_this_step(found, self._captured)
        return found

    def _compute_by_name(self) -> None:
        """Sync an epoch's values sorted by name. Lightning's order, that of logging, may differ by rank."""
        due = [
            item for _, item in sorted(self.valid_items()) if item.meta.on_epoch and item._computed is None
        ]
        names_by_group: dict[Any, list[str]] = {}
        for item in due:
            sync = item.meta.sync
            if sync.should and not sync.rank_zero_only if item.is_tensor else item.value.sync_on_compute:
                group = sync.group if item.is_tensor else item.value.process_group
                names_by_group.setdefault(group, []).append(item.meta.name)
        for group, names in names_by_group.items():
            members = process_group.members(group, self._group)
            named_sync.require_same_names(names, members)
        for item in due:
            self._get_cache(item, on_step=False)

    def _add_values_of_this_step(self, found: Any, entries: list[Entry]) -> None:
        """The values stay on the device, since a read would be a graph break."""
        for call, value, synced in entries:
            if not call.options["on_step"] or value is None:
                continue
            value = value if synced is None else named_sync.value_of(synced)
            value = value.to(torch.promote_types(value.dtype, torch.get_default_dtype()))
            is_numbered = call.options["add_dataloader_idx"] and call.dataloader_idx is not None
            suffix = self.DATALOADER_SUFFIX.format(call.dataloader_idx) if is_numbered else ""
            forked = call.name + ("_step" if call.options["on_epoch"] else "") + suffix
            if self.training:
                found["callback"].update({call.name + suffix: value, forked: value})
            for kind, option in (("log", "logger"), ("pbar", "prog_bar")):
                if call.options[option]:
                    found[kind][forked] = value

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        trace.on_replay(functools.partial(self.reset, metrics, fx))
        with trace.unobserved():
            self._reset(metrics, fx)

    def _reset(self, metrics: bool | None, fx: str | None) -> None:
        if fx is None or any(entry.call.fx == fx for entry in self._queue):
            self._flush()
        super().reset(metrics, fx)

    def state(self) -> list[dict[str, Any]]:
        """What the epoch has logged so far, in types that `weights_only=True` loads."""
        self._flush()
        saved = []
        for _, item in self.valid_items():
            meta, names = item.meta, _TOTALS + _CACHES if item.is_tensor else _CACHES
            values = {name: each for name in names if torch.is_tensor(each := getattr(item, name, None))}
            options = {name: getattr(meta, name) for name in _OPTIONS} | {
                "reduce_fx": meta.reduce_fx.__name__,
                "sync_dist": meta.sync.should,
                "rank_zero_only": meta.sync.rank_zero_only,
            }
            on_host = [each.clone() for each in self._group.backend.read(list(values.values()))]
            values = dict(zip(values, on_host, strict=True))
            saved.append({"options": options, "is_metric": not item.is_tensor, "values": values})
        return saved

    def restore(self, saved: list[dict[str, Any]], module: torch.nn.Module, reduce: Any) -> None:
        self._flush()
        self._sync_on_host, modules = reduce, dict(module.named_modules())
        for entry in saved:
            options, zero = entry["options"], torch.zeros((), device="cpu")
            value = modules.get(options["metric_attribute"]) if entry["is_metric"] else zero
            if isinstance(value, Metric | torch.Tensor):
                self.pop(key := f"{options['fx']}.{options['name']}", None)
                self._synced = zero
                super().log(value=value, **options, sync_dist_fn=self._sync, batch_size=1)
                self._synced, self._restored[key] = None, self[key]
                vars(self[key]).update({name: each.clone() for name, each in entry["values"].items()})

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        item, before = self[key], self._restored.pop(key, None)
        if (
            before is not None
            and item.is_tensor
            and before.is_tensor
            and before.meta.reduce_fx is item.meta.reduce_fx
        ):
            vars(item).update({name: getattr(before, name) for name in _TOTALS if hasattr(before, name)})
        super().update_metrics(key, value, batch_size)

    def _get_cache(self, result_metric: Any, on_step: bool) -> torch.Tensor | None:  # type: ignore[override]
        value = ResultCollection._get_cache(result_metric, on_step)
        return None if value is None else self._group.backend.read([value])[0]

    def _sync(self, value: torch.Tensor, **options: Any) -> torch.Tensor:
        return self._sync_on_host(value, **options) if self._synced is None else self._synced

    def _flush(self) -> None:
        queue, self._queue, self._has_step_values = self._queue, [], False
        keys = [((call.fx, call.name, call.dataloader_idx), i) for i, (call, *_) in enumerate(queue)]
        # Of the values that are not accumulated, only the last can still be seen. The first keeps the names
        # in the order of logging, whenever each rank flushes.
        ends = {*dict(keys).values(), *dict(reversed(keys)).values()}
        needed = [
            entry
            for i, entry in enumerate(queue)
            if i in ends or (entry.call.options["on_epoch"] and entry.call.metric is None)
        ]
        tensors = [value for entry in needed for value in entry[1:] if isinstance(value, torch.Tensor)]
        read = dict(zip(map(id, tensors), self._group.backend.read(tensors), strict=True))
        current_loader = self.dataloader_idx
        try:
            for call, value, synced in needed:
                self.dataloader_idx = call.dataloader_idx
                self._synced = None if synced is None else named_sync.checked(call.name, read[id(synced)])
                value = read.get(id(value), value)
                if (key := f"{call.fx}.{call.name}") in self._restored:
                    del self[key]
                super().log(call.fx, call.name, value if call.metric is None else call.metric, **call.options)
                if call.metric is not None:
                    Loops.set_latest_value(
                        self, call.fx, call.name, call.options["add_dataloader_idx"], value
                    )
        finally:
            self.dataloader_idx, self._synced = current_loader, None


class ProgressBarMetrics:
    """Wraps a bar's `get_metrics`. A read waits for the step in flight, so it makes only two a second."""

    _read_at = 0.0

    def __call__(self, get_metrics: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        is_final = trainer.global_step == trainer.max_steps
        is_routine = trainer.training and not trainer.is_last_batch and not is_final
        if not is_routine or time.monotonic() - self._read_at > _PROGRESS_BAR_SECONDS:
            self._metrics = get_metrics(trainer, *args, **kwargs)
            self._read_at = time.monotonic()
        return dict(self._metrics)
