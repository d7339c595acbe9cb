"""torchmetrics. In a step it updates on the device, and reads nothing. Outside one it runs on the host."""

import contextlib
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx import trace
from ddpx.backend import Backend
from ddpx.host.imports import on_import
from ddpx.libraries.visiting import call_on_host, visiting_host
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "observed"

# What leaves each aggregator's state as it is.
_NEUTRAL = {"sum_value": 0.0, "mean_value": 0.0, "max_value": -math.inf, "min_value": math.inf}


class _Scores(NamedTuple):
    """Stands for predictions that are no labels. They may be huge, and only their shape is checked."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Computed(NamedTuple):
    on_host: Any


def _zeros(like: Tensor | _Scores) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def _validate(stock: Callable[..., None], options: tuple[Any, ...], predictions: Any, *args: Any) -> None:
    stock(_zeros(predictions) if isinstance(predictions, _Scores) else predictions, *args, **dict(options))


def _validating_later(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def validate(predictions: Any, *args: Any, **options: Any) -> None:
        if not (isinstance(predictions, Tensor) and trace.is_captured(predictions.device)):
            return stock(predictions, *args, **options)
        # Shapes and types are known now, and so are refused at their line.
        with trace.tracing(None):
            stock(
                *(_zeros(arg) if isinstance(arg, Tensor) else arg for arg in (predictions, *args)), **options
            )
        if predictions.is_floating_point():
            predictions = _Scores(tuple(predictions.shape), predictions.dtype)
        return trace.check_later(_validate, stock, tuple(options.items()), predictions, *args)

    return validate


def _scores_ignoring(stock: Callable[..., Any]) -> Callable[..., Any]:
    """torchmetrics drops the ignored samples, which leaves a shape that depends on the data."""
    signature = inspect.signature(stock)

    def update(*args: Any, **kwargs: Any) -> Any:
        (call := signature.bind(*args, **kwargs)).apply_defaults()
        given = call.arguments
        drops = (
            given["ignore_index"] is not None
            and given["top_k"] == 1
            and given["multidim_average"] == "global"
        )
        if trace.current() is None or not drops:
            return stock(*args, **kwargs)
        is_ignored, given["ignore_index"] = given["target"] == given["ignore_index"], None
        # Count them as hits on the first class, and take those off again.
        given.update({name: given[name].masked_fill(is_ignored, 0) for name in ("preds", "target")})
        counts = stock(**given)
        given.update(dict.fromkeys(("preds", "target"), given["target"].new_zeros(1)))
        return tuple(
            count - one * is_ignored.sum() for count, one in zip(counts, stock(**given), strict=True)
        )

    return update


def _confusion_ignoring(stock: Callable[..., Any]) -> Callable[..., Any]:
    def format(
        preds: Tensor, target: Tensor, ignore_index: Any = None, convert_to_labels: bool = True
    ) -> Any:
        if trace.current() is None or ignore_index is None or not convert_to_labels:
            return stock(preds, target, ignore_index, convert_to_labels)
        preds, target = stock(preds, target)
        # These fall in no bin.
        return preds, target.long().masked_fill(target == ignore_index, -(2**31))

    return format


def _counting_in_fixed_bins(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The length of `torch.bincount`'s result depends on the data."""

    def bincount(x: Tensor, minlength: int | None = None) -> Tensor:
        if not minlength or not trace.is_captured(x.device):
            return stock(x, minlength)
        x = x.flatten().long()
        has_a_bin = (x >= 0) & (x < minlength)
        return x.new_zeros(minlength).scatter_add(0, x * has_a_bin, has_a_bin.long())

    return bincount


def _choosing_by_mask(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a CPU, torchmetrics reads its predictions to learn whether they are logits."""

    def normalize(tensor: Tensor, normalization: str | None) -> Tensor:
        if not normalization or not tensor.is_cpu or not trace.is_captured(tensor.device):
            return stock(tensor, normalization)
        normalized = tensor.sigmoid() if normalization == "sigmoid" else tensor.softmax(1)
        return torch.where(((tensor >= 0) & (tensor <= 1)).all(), tensor, normalized)

    return normalize


def _report_nans(strategy: str, has_nan: Tensor) -> None:
    if has_nan and strategy == "error":
        raise RuntimeError("Encountered `nan` values in tensor")
    if has_nan:
        sys.modules["torchmetrics"].utilities.rank_zero_warn("A metric met `nan` values, and left them out.")


def _masking_nans(stock: Callable[..., Any]) -> Callable[..., Any]:
    def cast(metric: Any, x: Any, weight: Any = None) -> Any:
        strategy, neutral = metric.nan_strategy, _NEUTRAL.get(metric.state_name)
        if not trace.is_captured(metric.device) or strategy == "disable" or neutral is None:
            return stock(metric, x, weight)
        x = torch.as_tensor(x, device=metric.device).to(metric.dtype)
        weight = (
            torch.ones_like(x) if weight is None else torch.as_tensor(weight, device=x.device).to(x.dtype)
        )
        is_nan = x.isnan() | weight.isnan()
        if isinstance(strategy, float):
            return x.masked_fill(is_nan, strategy), weight.masked_fill(is_nan, 1)
        if strategy != "ignore":
            trace.check_later(_report_nans, strategy, is_nan.any())
        return x.masked_fill(is_nan, neutral), weight.masked_fill(is_nan, 0)

    return cast


def _with_new_buffers(backend: Backend, stock: Callable[[Any], None]) -> Callable[[Any], None]:
    """A state that shares its default's buffer makes an epoch's first step another graph."""

    @functools.wraps(stock)
    def reset(metric: Any) -> None:
        stock(metric)
        if backend.prefers_host:
            state = {name: value for name, value in metric.metric_state.items() if isinstance(value, Tensor)}
            names = [name for name, value in state.items() if backend.holds(value)]
            defaults = backend.read([metric._defaults[name] for name in names])
            vars(metric).update(zip(names, backend.upload(defaults), strict=True))

    return reset


def _leaving_without_a_graph(backend: Backend, stock: Callable[..., Any]) -> Callable[..., Any]:
    """To learn where it has moved, a metric makes a tensor where it was."""

    def move(metric: Any, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if metric.device.type == backend.device.type:
            metric._device = function(backend.upload([torch.zeros(1, device="cpu")])[0]).device
        return stock(metric, function, *args, **kwargs)

    return move


def _unless_traced(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda collection: None if trace.current() else stock(collection)


def _compute_on_host(changes: Changes, backend: Backend, module: ModuleType) -> None:
    """Each metric wraps its own `compute` when it is made, so what that wrapper calls is replaced."""
    sync_context, forward = module.Metric.sync_context, module.Metric.forward
    squeeze, apply = module._squeeze_if_scalar, module.apply_to_collection
    visitors = [False]

    def should_visit(metric: Any) -> bool:
        # Lists grow and are sorted, so their shapes would make new graphs within a step too.
        has_lists = any(isinstance(default, list) for default in metric._defaults.values())
        has_a_network = next(metric.parameters(), None) is not None
        is_on_device = metric.device.type == backend.device.type
        return is_on_device and not has_a_network and (backend.prefers_host or has_lists)

    @contextlib.contextmanager
    def visit(metric: Any) -> Iterator[None]:
        with Changes() as visiting:
            for part in metric.modules():
                if isinstance(part, module.Metric):
                    visiting.set(part, "_device", torch.device("cpu"))
            yield

    @contextlib.contextmanager
    def around_compute(metric: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            visitors.append(is_visiting := should_visit(metric))
            stack.callback(visitors.pop)
            if is_visiting:
                stack.enter_context(visit(metric))
                stack.enter_context(visiting_host(f"{type(metric).__name__}.compute", metric, backend))
            stack.enter_context(sync_context(metric, *args, **kwargs))
            yield

    def finish(value: Any, *args: Any, **kwargs: Any) -> Any:
        """The wrapper's last act is to clone the result, which on the device would be a graph."""
        if not isinstance(value, _Computed):
            return apply(value, *args, **kwargs)
        return apply(value.on_host, Tensor, lambda each: backend.upload([each])[0])

    @functools.wraps(forward)
    def around_forward(metric: Any, *args: Any, **kwargs: Any) -> Any:
        has_gradients = any(getattr(each, "requires_grad", False) for each in (*args, *kwargs.values()))
        if has_gradients or not (backend.prefers_host and should_visit(metric)):
            return forward(metric, *args, **kwargs)
        with visit(metric):
            return call_on_host(type(metric).__name__, forward, (metric, *args), kwargs, backend)

    changes.set(module.Metric, "sync_context", around_compute)
    changes.set(module.Metric, "forward", around_forward)
    changes.set(module, "_squeeze_if_scalar", lambda x: _Computed(squeeze(x)) if visitors[-1] else squeeze(x))
    changes.set(module, "apply_to_collection", finish)


@patch("torchmetrics checks its inputs after the step", Span.RUN, "Its checks would read from the device")
def without_reads(changes: Changes) -> None:
    def adapt(package: ModuleType) -> None:
        wrappers = {
            "_tensor_validation": functools.cache(_validating_later),
            "_multiclass_stat_scores_update": functools.cache(_scores_ignoring),
            "_multiclass_confusion_matrix_format": functools.cache(_confusion_ignoring),
            "normalize_logits_if_needed": functools.cache(_choosing_by_mask),
            "_bincount": functools.cache(_counting_in_fixed_bins),
        }
        # Each module has imported them by name.
        for module in [each for name, each in sys.modules.items() if name.startswith("torchmetrics.")]:
            for name, (ending, wrapper) in itertools.product(list(vars(module)), wrappers.items()):
                if name == ending or (name.endswith(ending) and ending == "_tensor_validation"):
                    changes.wrap(module, name, wrapper)
        changes.wrap(package.aggregation.BaseAggregator, "_cast_and_nan_check_input", _masking_nans)
        # It would read the states, to find metrics that can share one.
        changes.wrap(package.MetricCollection, "_merge_compute_groups", _unless_traced)

    changes.enter_context(on_import("torchmetrics", adapt))


@patch("torchmetrics computes on the host", Span.RUN, "Each `compute` would compile dozens of graphs")
def computing_on_the_host(changes: Changes, backend: Backend) -> None:
    def adapt(package: ModuleType) -> None:
        changes.wrap(package.Metric, "reset", functools.partial(_with_new_buffers, backend))
        changes.wrap(package.Metric, "_apply", functools.partial(_leaving_without_a_graph, backend))
        _compute_on_host(changes, backend, package.metric)

    changes.enter_context(on_import("torchmetrics", adapt))
