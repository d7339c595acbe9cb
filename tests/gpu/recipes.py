"""The README's two recipes, through the command line that `scripts/train` runs."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.session import ROOT

# Overrides on a GPU, and in a rehearsal. The digits must be learnt. ResNet-50 gets synthetic images.
_BRIEFLY = ["trainer.limit_val_batches=1", "data.num_workers=0"]
_OVERRIDES = {
    "digits": {"gpu": [], "cpu": ["trainer.max_epochs=3"]},
    "resnet_tpu": {
        "gpu": [*_BRIEFLY, "trainer.max_steps=12", "data.batch_size=32"],
        "cpu": [
            *_BRIEFLY,
            "trainer.max_steps=2",
            "data.batch_size=2",
            "data.image_size=32",
            "model=resnet18",
        ],
    },
}
_LEAST_ACCURACY = {"digits": 0.9, "resnet_tpu": 0}


def _lay_out_package(folder):
    """As a wheel has it. In a checkout, `ddpx.conf` and `ddpx.recipes` are importable only once installed."""
    for source, target in {"ddpx": "ddpx", "conf": "ddpx/conf", "recipes": "ddpx/recipes"}.items():
        shutil.copytree(ROOT / source, folder / target, dirs_exist_ok=True)


def train(setup, recipe):
    _lay_out_package(package := Path("package").absolute())
    paths = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    overrides = [f"recipe={recipe}", f"device={setup.kind}", "trainer.devices=1", "run_dir=run"]
    overrides += ["trainer.enable_progress_bar=false", *_OVERRIDES[recipe][setup.kind]]
    overrides += [f"strategy.{name}={value}" for name, value in setup.options.items()]
    command = [sys.executable, "-m", "ddpx.train", *overrides]
    if status := subprocess.call(command, env=os.environ | {"PYTHONPATH": paths}, stdin=subprocess.DEVNULL):
        for log in Path("run").glob("*.log"):
            print(log.read_text())
        errors = [path.read_text() for path in Path("run").glob("error.txt")]
        raise AssertionError(" ".join([f"ddpx.train exited with code {status}.", *errors]))
    return judged(json.loads(Path("run/summary.json").read_text()), setup, recipe)


def judged(summary, setup, recipe):
    ran = summary["device"], summary["report"]["backend"]
    assert ran == (setup.kind, setup.options["backend"]), f"it ran on {ran}"
    loss, accuracy = (summary["metrics"][f"val/{name}"] for name in ("loss", "accuracy"))
    assert loss is not None and math.isfinite(loss), f"the validation loss is {loss}"
    detail = f"{summary['steps']} steps; validation loss {loss:.3g}, accuracy {accuracy:.1%}"
    assert accuracy >= _LEAST_ACCURACY[recipe], detail
    return detail
