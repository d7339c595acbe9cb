"""Refuse a bad config, by the key's name, without importing torch if the keys are the usual ones."""

import contextlib
import difflib
import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

from hydra.utils import get_object
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ddpx.backends import registry
from ddpx.cli.config import extras, schema
from ddpx.errors import DDPXError

_S = TypeVar("_S", bound=schema.Section)

# The Trainer's keys that other keys decide.
_SET_ELSEWHERE = {
    "accelerator": "device",
    "strategy": "strategy",
    "logger": "logger",
    "callbacks": "callbacks",
    "default_root_dir": "run_dir",
}
# The tasks that take each kind of batch of tokens.
_TASKS_OF_TEXT = {
    "ddpx.recipes.documents.Documents": ("FineTune",),
    "ddpx.recipes.text.PackedText": ("CausalLM", "LargeCausalLM"),
    "ddpx.recipes.large_lm.TextOrNoise": ("CausalLM", "LargeCausalLM"),
}


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def check(values: dict[str, Any]) -> schema.Config:
    """Turn resolved values into a typed config."""
    if values.get("format_version") != schema.FORMAT_VERSION:
        raise DDPXError(
            f"format_version={values.get('format_version')}: this ddpx reads version {schema.FORMAT_VERSION}."
        )
    for key in schema.REMOVED.keys() & values.keys():
        raise DDPXError(schema.REMOVED[key])
    if "task" not in values:
        raise DDPXError("The recipe has no task. Set task._target_ to the dotted name of a LightningModule.")
    config = _validate(schema.Config, values, "")
    name = config.strategy.get("name")
    if not isinstance(name, str) or name not in schema.STRATEGIES:
        raise DDPXError(f"strategy.name={name} is not one of {', '.join(schema.STRATEGIES)}.")
    _check_section(config.strategy, "strategy", schema.STRATEGIES[name], tag="name")
    for key, section in _targets(config).items():
        target = section.get("_target_")
        if not isinstance(target, str):
            raise DDPXError(f"{key} has no _target_, the dotted name of the class or function to call.")
        if target in schema.TARGETS:
            _check_section(section, key, schema.TARGETS[target], tag="_target_")
    _check_trainer(config.trainer.model_extra or {})
    _check_combinations(config)
    extras.provide({key: section["_target_"] for key, section in _targets(config).items()})
    return config


def upgraded(stored: Any) -> Any:
    """A config that a run saved, less the keys that have since been removed."""
    if not isinstance(stored, dict):
        return stored
    kept = {key: value for key, value in stored.items() if key not in schema.REMOVED}
    task = kept.get("task")
    if "export_at_end" not in kept and isinstance(task, dict) and "tokenizer" in task:
        # It was `CausalLM`'s. A user's task may import only in the job's ranks, which come here again.
        with contextlib.suppress(ImportError, ValueError, KeyError):
            if "tokenizer" not in inspect.signature(get_object(task["_target_"])).parameters:
                kept["task"] = {key: value for key, value in task.items() if key != "tokenizer"}
    return kept


def _targets(config: schema.Config) -> dict[str, schema.Target]:
    sections = {key: getattr(config, key) for key in ("task", "model", "data", "optimizer", "scheduler")}
    sections |= {f"logger.{name}": section for name, section in config.logger.items()}
    sections |= {f"callbacks.{name}": section for name, section in config.callbacks.items()}
    return {key: section for key, section in sections.items() if section is not None}


def _check_section(section: dict[str, Any], key: str, kind: type[schema.Section], tag: str) -> None:
    values = {name: value for name, value in section.items() if name not in (tag, "_partial_")}
    section.update(_validate(kind, values, f"{key}.").model_dump(exclude_unset=True))


def _validate(kind: type[_S], values: dict[str, Any], prefix: str) -> _S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            owner, path = _locate(kind, problem["loc"])
            key = prefix + ".".join(path)
            if problem["type"] == "extra_forbidden":
                problems[key] = f"{key} is not a key.{suggestion(path[-1], owner.model_fields)}"
            elif problem["type"] == "missing":
                problems[key] = f"{key} is missing."
            else:
                expected = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
                if key not in problems:
                    problems[key] = f"{key}={problem['input']!r}: {expected}."
                elif expected not in problems[key]:  # Each branch of a union complains in turn.
                    problems[key] = f"{problems[key][:-1]}, or {expected.removeprefix('should be ')}."
        raise DDPXError("\n".join(problems.values())) from None


def _locate(kind: type[schema.Section], location: tuple[Any, ...]) -> tuple[type[schema.Section], list[str]]:
    """The section that owns a problem, and its key without the names of union branches."""
    name = str(location[0])
    inner = kind.model_fields[name].annotation if name in kind.model_fields else None
    if len(location) > 1 and isinstance(inner, type) and inner in (schema.Trainer, schema.Metric):
        owner, path = _locate(inner, location[1:])
        return owner, [name, *path]
    return kind, [name]


def _check_trainer(keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        if key in _SET_ELSEWHERE:
            raise DDPXError(f"trainer.{key} is set by the key {_SET_ELSEWHERE[key]}.")
        from lightning import Trainer

        parameters = inspect.signature(Trainer).parameters
        if key not in parameters:
            raise DDPXError(f"trainer.{key} is not a key.{suggestion(key, parameters)}")
        try:
            if "_target_" not in str(value):
                settings = ConfigDict(arbitrary_types_allowed=True, strict=True)
                TypeAdapter(parameters[key].annotation, config=settings).validate_python(value)
        except ValidationError as error:
            expected = [each["msg"].removeprefix("Input should be ") for each in error.errors()]
            raise DDPXError(f"trainer.{key}={value!r}: should be {', or '.join(expected)}.") from None


def _check_combinations(config: schema.Config) -> None:
    trainer, optimizer = config.trainer, config.optimizer or {}
    task, data = config.task["_target_"], (config.data or {}).get("_target_")
    if (
        task.startswith("ddpx.")
        and data in _TASKS_OF_TEXT
        and task.rpartition(".")[2] not in _TASKS_OF_TEXT[data]
    ):
        raise DDPXError(f"{task} does not fit the data {data}. data=documents goes with recipe=llm_finetune.")
    if trainer.max_epochs == trainer.max_steps == -1 and not getattr(trainer, "max_time", None):
        raise DDPXError("trainer.max_epochs and trainer.max_steps are both -1, so the run would never end.")
    if config.strategy.get("backend") in ("native", "eager"):
        registry.check(config.strategy["backend"], config.strategy)
    if config.strategy.get("zero_group_size") and not config.strategy["zero"]:
        raise DDPXError("strategy.zero_group_size needs strategy=zero.")
    if config.strategy.get("fsdp_group_size") and not config.strategy.get("fsdp"):
        raise DDPXError("strategy.fsdp_group_size needs strategy=fsdp.")
    if task.startswith("ddpx.") and config.task.get("ema_decay") and config.strategy.get("fsdp"):
        raise DDPXError("task.ema_decay keeps a whole copy of the model, so it cannot go with strategy=fsdp.")
    if optimizer.get("nesterov") and not optimizer.get("momentum"):
        raise DDPXError("optimizer.nesterov=true needs optimizer.momentum above 0.")
    if config.lr_batch_size and not ("lr" in optimizer and "batch_size" in (config.data or {})):
        raise DDPXError("lr_batch_size needs both optimizer.lr and data.batch_size.")
