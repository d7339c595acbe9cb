"""Turn a checked config into the objects that it describes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.utils import get_object
from lightning import LightningDataModule, LightningModule

from ddpx.cli.config.checks import suggestion
from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError
from ddpx.storage import secrets


def build_data(config: Config) -> Any:
    """The data module, which has read nothing yet. The shipped ones have an `example_batch()`."""
    if config.data is None:
        return None
    return _expect(instantiate(config.data, "data"), LightningDataModule, "data")


def build_task(config: Config, data: Any, replicas: int = 1) -> LightningModule:
    """The LightningModule. It is passed each of `model`, `optimizer` and `scheduler` that the config has."""
    parts: dict[str, Any] = {}
    if config.model is not None:
        parts["model"] = instantiate(config.model, "model", data)
    if config.optimizer is not None:
        optimizer = {**config.optimizer, "_partial_": True}
        if config.lr_batch_size and config.data:
            batch_size, rate = secrets.revealed([config.data["batch_size"], optimizer["lr"]])
            global_batch = batch_size * replicas * config.trainer.accumulate_grad_batches
            optimizer["lr"] = rate * (global_batch / config.lr_batch_size)
        parts["optimizer"] = instantiate(optimizer, "optimizer")
    if config.scheduler is not None:
        parts["scheduler"] = instantiate({**config.scheduler, "_partial_": True}, "scheduler")
    return _expect(instantiate(config.task, "task", data, **parts), LightningModule, "task")


def strategy_options(config: Config) -> dict[str, Any]:
    """The keywords of the strategy that `config.strategy["name"]` names."""
    return {key: value for key, value in config.strategy.items() if key != "name"}


def instantiate(node: Any, key: str, data: Any = None, /, **parts: Any) -> Any:
    """Call each `_target_` under `node`. One that has a parameter `spec` is given the data module's.

    Hydra's function of this name would interpolate the resolved values a second time, and would report a
    misspelt key as a TypeError.
    """
    if isinstance(node, list):
        return [instantiate(item, f"{key}.{index}", data) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    keywords = {name: instantiate(value, f"{key}.{name}", data) for name, value in node.items()} | parts
    if "_target_" not in keywords:
        return keywords
    name, deferred = keywords.pop("_target_"), keywords.pop("_partial_", False)
    target = _locate(name, key)
    if not name.startswith("ddpx."):  # The shipped ones leave that to `storage.at`, and see no secret.
        keywords = {each: secrets.revealed(value, f"{key}.{each}") for each, value in keywords.items()}
    signature = inspect.signature(target)
    if "spec" in signature.parameters and "spec" not in keywords:
        keywords["spec"] = _spec(data, signature.parameters["spec"], name)
    try:
        signature.bind_partial(**keywords)
    except TypeError:
        unknown = next(keyword for keyword in keywords if keyword not in signature.parameters)
        if unknown in parts:
            raise DDPXError(f"The config has a section {unknown}, but {name} does not take one.") from None
        hint = suggestion(unknown, signature.parameters)
        raise DDPXError(f"{key}.{unknown} is not a parameter of {name}.{hint}") from None
    if deferred:
        return partial(target, **keywords)
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise DDPXError(f"{key}: {name} is {error}.") from None
    return target(**keywords)


def _locate(name: str, key: str) -> Callable[..., Any]:
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ImportError | AttributeError | ValueError):
            raise cause from None  # A bug in the user's module, whose traceback they need.
        raise DDPXError(f"{key}._target_={name} cannot be imported: {cause}.") from error
    if not callable(target):
        raise DDPXError(f"{key}._target_={name} is neither a class nor a function.")
    return target


def _spec(data: Any, parameter: inspect.Parameter, name: str) -> Any:
    spec, kind = getattr(data, "spec", None), parameter.annotation
    checkable = isinstance(kind, type) and kind not in (parameter.empty, Any)
    if spec is None or (checkable and not isinstance(spec, kind)):
        raise DDPXError(f"{name} does not fit the data: {type(data).__name__} has no spec of its kind.")
    return spec


def _expect(built: Any, kind: type, key: str) -> Any:
    if not isinstance(built, kind):
        raise DDPXError(f"{key}._target_ must give a {kind.__name__}, but gave a {type(built).__name__}.")
    return built
