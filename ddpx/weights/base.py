"""The pretrained weights that a model was loaded from: where they are, and how to read them again."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_flatten_with_path

from ddpx.checkpoint import weights
from ddpx.checkpoint.weights import Weights
from ddpx.errors import DDPXError, listed
from ddpx.weights import published
from ddpx.weights.models import without_peft

_CONFIG = "config.json"
# Settings that do not change what a model computes from given weights.
_WITHOUT_EFFECT = {
    *("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"),
    *("id2label", "label2id", "bos_token_id", "eos_token_id"),
}


@dataclasses.dataclass(frozen=True)
class Base:
    # An absolute path, or with a `revision` a name on the Hugging Face hub.
    location: str
    revision: str | None
    # Of a name on the hub, the files to fetch.
    files: list[str]
    architecture: str | None

    @classmethod
    def of(cls, model: Any) -> "Base | None":
        """Where the model says that it came from. Only a comparison of values shows whether that holds."""
        model = without_peft(model)
        of_timm = vars(model).get("pretrained_cfg") or {}
        name = getattr(model, "name_or_path", None) or of_timm.get("file") or of_timm.get("hf_hub_id")
        if not isinstance(name, str):
            return None
        architecture = published.architecture_of(model)
        if os.path.isdir(name):
            return cls(os.path.abspath(name), None, [], architecture)
        if (snapshot := _cached(name)) is None:
            return None
        files = [each.name for each in (snapshot / _CONFIG, *snapshot.glob("*.index.json")) if each.exists()]
        files += [each.name for each in weights.files_in(snapshot)]
        return cls(name, snapshot.name, files, architecture)

    def moved_to(self, location: Any) -> "Base":
        folder = os.path.abspath(os.path.expanduser(location))
        return dataclasses.replace(self, location=folder, revision=None)

    def __str__(self) -> str:
        return f"{self.location} (revision {self.revision})" if self.revision else self.location

    def folder(self) -> Path:
        """A model of the hub is fetched again if it has left the cache."""
        if self.revision is None:
            return Path(self.location)
        from huggingface_hub import hf_hub_download

        try:
            files = [hf_hub_download(self.location, name, revision=self.revision) for name in self.files]
        except Exception as error:  # The hub's client has no common class for its errors.
            raise DDPXError(f"it cannot be fetched: {str(error).strip().splitlines()[0]}") from error
        return Path(files[0]).parent

    def config(self) -> str | None:
        """The text of its config file, if that can be read."""
        try:
            return (self.folder() / _CONFIG).read_text(encoding="utf-8")
        except (DDPXError, OSError, IndexError):
            return None

    def changes_since(self, earlier: str | None) -> str:
        """The settings in which its config differs from that one, as transformers reads both."""
        if earlier is None or (text := self.config()) in (None, earlier):
            return ""
        old, new = _settings(earlier), _settings(str(text))
        keys = [key for key in old | new if old.get(key) != new.get(key)]
        return listed(f"{key}={new.get(key)} (was {old.get(key)})" for key in keys)

    def state(self) -> list[tuple[str, int, int]]:
        """The names, sizes and times of its files of weights."""
        files = {each.name: os.stat(str(each)) for each in weights.files_in(self.folder())}
        return [(name, each.st_size, each.st_mtime_ns) for name, each in files.items()]

    def weights(self) -> Weights:
        """Under their names in memory."""
        if not weights.files_in(folder := self.folder()):
            raise DDPXError("it holds no weights" if folder.is_dir() else "there is no such folder")
        with weights.opened(folder) as stored:  # Files on a disk stay readable.
            try:
                model = published.skeleton(folder, self.architecture)
                return stored if model is None else published.as_in_memory(stored, model)
            except (OSError, ValueError, RuntimeError) as error:
                raise DDPXError(f"transformers cannot read it: {str(error).splitlines()[0]}") from error


def _settings(text: str) -> dict[str, Any]:
    """With the defaults filled in, since each release of transformers writes other keys."""
    from transformers import CONFIG_MAPPING

    values = json.loads(text)
    if values.get("model_type") in CONFIG_MAPPING:
        values = CONFIG_MAPPING[values["model_type"]].from_dict(values).to_dict()
    leaves = tree_flatten_with_path(values, is_leaf=lambda each: not isinstance(each, dict))[0]
    by_keys = {tuple(str(each.key) for each in path): value for path, value in leaves}  # type: ignore[attr-defined]
    return {".".join(keys): value for keys, value in by_keys.items() if _WITHOUT_EFFECT.isdisjoint(keys)}


def _cached(name: str) -> Path | None:
    """The hub's snapshot of that name, with no request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file) for file in (_CONFIG, "model.safetensors")]
    except ValueError:  # It is no name of the hub's.
        return None
    return next((Path(each).parent for each in found if isinstance(each, str)), None)
