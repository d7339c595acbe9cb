"""Start a job on a saved run's weights, for `ddpx.evaluate` and `ddpx.predict`."""

import json
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from ddpx.backends import registry
from ddpx.cli import saved_run, supervise
from ddpx.cli.config import compose, placement
from ddpx.cli.config.checks import check, upgraded
from ddpx.cli.config.overrides import flattened, nested
from ddpx.cli.config.schema import Config
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.errors import HIDDEN, DDPXError
from ddpx.host import hardware
from ddpx.membership import identity
from ddpx.storage import secrets

# The key by which a data module takes a checkpoint's classes, and does not look for them in the data.
_KEYS_OF_CLASSES = {
    "ddpx.recipes.image_folder.ImageFolder": "classes",
    "ddpx.recipes.labelled_texts.LabelledTexts": "trained_classes",
}
# What concerns training alone, or the machine that trained.
_RESET: dict[str, Any] = {
    **{"resume": None, "init_from": None, "freeze": None, "run_dir": None, "logger": {}},
    **{"trainer.devices": "auto", "trainer.num_nodes": "auto"},
    **{"trainer.limit_val_batches": None, "trainer.limit_test_batches": None},
}
_RESET_IN_STRATEGY = ("zero_group_size", "fsdp_group_size", "hlo_dir", "profile_dir", "cache_dir")


def _option(group: str, name: Any, values: dict[str, Any]) -> dict[str, Any]:
    if group == "strategy":
        return compose.load([f"strategy={name}"]).strategy if name != "ddp" else {"name": name}
    file = resources.files(compose.MODULE) / group / f"{name}.yaml"
    if not file.is_file():
        raise DDPXError(f"{group}={name} does not exist.")
    model = {"name": (values.get("model") or {}).get("name")}  # A tokenizer's key may refer to it.
    with compose.plain_errors():
        known = OmegaConf.create({"model": model, group: yaml.safe_load(file.read_text())})
        return OmegaConf.to_container(known[group], resolve=True)  # type: ignore[return-value]


def _as_trained(run: saved_run.SavedRun, values: dict[str, Any]) -> None:
    """Take the checkpoint's own settings, such as `lora_alpha`, which a later resume may have changed."""
    try:
        own = run.own_config() or {}
    except DDPXError:  # It may need the user's classes. The ranks have those, and name any other fault.
        return
    for section in ("model", "task"):
        if isinstance(now := values.get(section), dict) and isinstance(then := own.get(section), dict):
            # Text names code and files, and the run knows best where those are now.
            same_kind = now.get("_target_") == then.get("_target_")
            now |= {key: each for key, each in then.items() if same_kind and not isinstance(each, str | dict)}
    if "image_size" in (values.get("data") or {}).keys() & (own.get("data") or {}).keys():
        values["data"]["image_size"] = own["data"]["image_size"]


def own_template(run: saved_run.SavedRun, overrides: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's chat template, since the base or a resume may since have brought another."""
    from ddpx.weights import record  # Imports torch.

    try:
        own = record.of_checkpoint(run.section, run.checkpoint, None)
    except DDPXError:  # As in `_as_trained`.
        return {}
    is_chosen = {"data.chat_template", "data.tokenizer"} & overrides.keys()
    return {"chat_template": own.chat_template} if own.vocabulary and not is_chosen else {}


def _with_base(values: dict[str, Any], base: str) -> None:
    """Point every key that names the pretrained model, the tokenizer's too, at `base`."""
    model = values.get("model") or {}
    if old := model.get("pretrained") or model.get("name"):
        for section in (each for each in map(values.get, ("model", "task", "data")) if each):
            section |= {key: base for key, each in section.items() if each == old}


def config_of(run: saved_run.SavedRun, overrides: dict[str, Any], base: str | None = None) -> Config:
    if not isinstance(values := upgraded(run.config()), dict):
        raise DDPXError(
            f"{run.checkpoint} does not record its config. Add run=FOLDER, a run of the same model."
        )
    _as_trained(run, values)
    if base:
        _with_base(values, base)
    for group in {"data", "strategy"} & overrides.keys():
        values[group] = _option(group, overrides.pop(group), values)
    if values["strategy"]["name"] == "ddp":  # It repeats samples to even out the ranks.
        values["strategy"] = compose.load(["strategy.backend=eager"]).strategy
    values["strategy"] |= dict.fromkeys(values["strategy"].keys() & _RESET_IN_STRATEGY)
    if backend := overrides.get("strategy.backend"):  # The run's options may be those of another one.
        values["strategy"] |= registry.fixed_options(backend)
    for key in ("fast_dev_run", "overfit_batches", "enable_checkpointing"):
        values["trainer"].pop(key, None)
    values["device"] = values["device"] if hardware.device_count(values["device"]) else "auto"
    given, stored = flattened(overrides), flattened(values)
    values = nested(_RESET | overrides, into=values)
    nested({key: secrets.mark(each) for key, each in given.items() if stored.get(key) == HIDDEN}, into=values)
    # Other data must get the labels that the model learned, whichever of the classes it has.
    if name := _KEYS_OF_CLASSES.get((values.get("data") or {}).get("_target_", "")):
        values["data"].setdefault(name, run.classes())
    return placement.place(check(values))


def check_file_of_rows(key: str, name: str) -> None:
    if not name.lower().endswith((".jsonl", ".csv")):
        raise DDPXError(f"{key}={name} ends in neither .jsonl nor .csv.")


def start(config: Config, request: dict[str, Any]) -> None:
    """Run the job to its end. `ddpx.cli.job.evaluation` reads the request."""
    with tempfile.TemporaryDirectory(prefix="ddpx-evaluate-") as name:
        (folder := RunFolder(Path(name))).write_config(config)
        folder.evaluation_request.write_text(json.dumps(request))
        if identity.external_layout():
            supervise.become_job(folder, config.recipe_folder)
        if status := supervise.run_job(folder, config.recipe_folder):
            raise supervise.failure(folder, status)
