"""Check that each model's export, whole and with LoRA, loads in its own library with the same logits.

    python -m tests.zoo.exports [NAME...] [--seed N]

Each model is saved as published, loaded from there, changed as training would, and put in a checkpoint as the
command line does. A second process, in which ddpx cannot be imported, loads all the exports.
"""

import argparse
import collections
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import peft
import timm
import torch
import transformers
from safetensors import safe_open
from torch import nn

from ddpx import weights
from ddpx.checkpoint.reading import KEY
from ddpx.weights import record
from tests.zoo import of_timm, of_transformers, without_ddpx

MODELS = {f"transformers/{name}": each for name, each in of_transformers.MODELS.items()}
# The others are built from a class, which timm has no way to name in a config.
MODELS |= {
    f"timm/{name}": each for name, each in of_timm.MODELS.items() if isinstance(each.build.args[0], str)
}
WAYS = ("whole", "merged", "merged with embeddings", "adapter")


class Holder(nn.Module):
    """What `store_changes` needs of a LightningModule."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def on_save_checkpoint(self, checkpoint):
        checkpoint[KEY] = {record.KEY: record.describe(self).as_json()}

    def on_load_checkpoint(self, checkpoint):
        pass


def perturb(model, batch):
    """Change what training would. An adapter gets no gradient if the model reads the weight itself."""
    without_ddpx.logits(model, batch).sum().backward()
    with torch.no_grad():
        for each in model.parameters():
            if each.grad is not None:
                each.add_(torch.randn_like(each), alpha=0.05)
    return model


def save_checkpoint(model, path):
    weights.store_changes(holder := Holder(model))
    holder.on_save_checkpoint(checkpoint := {"state_dict": holder.state_dict()})
    torch.save(checkpoint, path)
    return path


def _with_lora(model, with_embeddings):
    if not hasattr(model, "config"):
        layers = model.named_modules()
        # timm's own kinds of layer compute otherwise than the classes that they extend.
        plain = [
            name
            for name, each in layers
            if type(each) in (nn.Linear, nn.Conv2d) and getattr(each, "groups", 1) == 1
        ]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=plain))
    is_stateful = model.config.model_type == "mamba"  # peft refuses its out_proj.
    targets = ["in_proj", "x_proj"] if is_stateful else "all-linear"
    if with_embeddings:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        targets = [name for name, each in model.named_modules() if any(each is end for end in ends)]
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))


def _published_names(model, folder):
    model.save_pretrained(folder)
    return _names(folder)


def _names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def _ways(model):
    if not hasattr(model, "config"):
        return ("whole", "merged", "adapter")
    has_both = model.can_generate() or model.get_output_embeddings() is not None
    return [way for way in WAYS if has_both or way != "merged with embeddings"]


def export_all(name, folder, seed):
    """Yield each way of exporting the model, with its fault or else what `without_ddpx` is to check."""
    torch.manual_seed(seed)
    model, base = MODELS[name].build(), folder / "base"
    batch = MODELS[name].batch(model)
    if name.startswith("timm/"):
        timm.models.save_for_hf(model, base, safe_serialization=True)
        kind, batch = "timm", {"x": batch[0]}
    else:
        kind, names = type(model).__name__, _published_names(model, base)
    unsaved = tuple(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for way in _ways(model):
        out = folder / way
        try:
            torch.manual_seed(seed)
            trained = without_ddpx.load(kind, base)
            trained = perturb(trained if way == "whole" else _with_lora(trained, "embeddings" in way), batch)
            expected = without_ddpx.logits(trained, batch).detach()
            checkpoint = save_checkpoint(trained, folder / "last.ckpt")
            weights.export(checkpoint, out, lora="adapter" if way == "adapter" else None)
            if way != "whole":
                parameters = dict(Holder(trained).named_parameters())
                kept = torch.load(checkpoint)["state_dict"].keys() & parameters.keys()
                frozen = [each for each in kept if not parameters[each].requires_grad]
                frozen = [each for each in frozen if not each.endswith(unsaved)]
                assert not frozen, f"the checkpoint holds the base's {frozen[0]}"
            if kind != "timm" and way in ("whole", "merged"):
                odd = (_names(out) ^ names) - set(unsaved)
                assert not odd, f"names are not as published: {sorted(odd)[:3]}"
            if way in ("whole", "merged"):
                weights.load(again := without_ddpx.load(kind, base), out)
                assert without_ddpx.error(again, batch, expected) < without_ddpx.TOLERANCE, (
                    "init_from differs"
                )
        except Exception as error:
            yield way, f"{type(error).__name__}: {error}"[:300]
        else:
            yield way, {"kind": kind, "folder": str(out), "batch": batch, "expected": expected}


def check(names, folder, seed=0, apart=True):
    """The fault of each model and way, or None. With `apart`, the exports are loaded in another process."""
    found = {}
    for number, name in enumerate(names):
        (own := folder / str(number)).mkdir()
        found |= {f"{name}: {way}": each for way, each in export_all(name, own, seed)}
    cases = {key: each for key, each in found.items() if isinstance(each, dict)}
    if not apart:
        return found | {key: without_ddpx.fault(**each) for key, each in cases.items()}
    torch.save(cases, folder / "cases.pt")
    command = [sys.executable, "-P", without_ddpx.__file__, folder / "cases.pt", folder / "faults.json"]
    subprocess.run(command, check=True, timeout=1800, env=os.environ | {"USE_TORCH_XLA": "0"})
    return found | json.loads((folder / "faults.json").read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo.exports", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, such as 'timm/*' (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [name for name in options.names if not fnmatch.filter(MODELS, name)]:
        parser.error(f"no model is named {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    weights.changes.log.setLevel("WARNING")
    weights.starting.log.setLevel("WARNING")
    names = [name for name in MODELS if any(fnmatch.fnmatch(name, each) for each in options.names)]
    with tempfile.TemporaryDirectory() as folder:
        faults = check(names, Path(folder), options.seed)
    tried, right = collections.Counter(), collections.Counter()
    for key, fault in faults.items():
        cell = key.partition("/")[0], key.partition(": ")[2]
        tried[cell] += 1
        right[cell] += fault is None
        if fault:
            print(f"{key}: {fault}")
    print(f"\n| Library | {' | '.join(way.capitalize() for way in WAYS)} |\n{'|---' * (len(WAYS) + 1)}|")
    for library in dict.fromkeys(library for library, _ in tried):
        cells = (
            f"{right[library, way]} of {tried[library, way]}" if tried[library, way] else "" for way in WAYS
        )
        print(f"| {library} | {' | '.join(cells)} |")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
