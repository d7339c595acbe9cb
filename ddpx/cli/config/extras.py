"""The extras that a config needs. Under `scripts/train` they are installed, and otherwise asked for."""

import importlib
import os
import subprocess
import sys
from collections.abc import Mapping

from ddpx.errors import DDPXError
from ddpx.host.imports import check_installed

# `scripts/train` sets this to the script that installs extras into its environment.
_INSTALLER = "DDPX_INSTALLER"
# For each target, its extra, and a module without which it cannot start. With None, only some files or models
# need the extra, and the code that meets those asks for it.
_EXTRAS = {
    "ddpx.recipes.causal_lm.CausalLM": ("text", "transformers"),
    "ddpx.recipes.large_lm.LargeCausalLM": ("text", "transformers"),
    "ddpx.recipes.text_classify.TextClassify": ("text", "transformers"),
    "ddpx.recipes.finetune.FineTune": ("finetune", "transformers"),
    "ddpx.recipes.pretrained.image_classifier": ("finetune", None),
    "ddpx.recipes.documents.Documents": ("data", None),
    "ddpx.recipes.image_stream.ImageStream": ("data", None),
    "ddpx.recipes.labelled_texts.LabelledTexts": ("data", None),
    "lightning.pytorch.loggers.TensorBoardLogger": ("tensorboard", "tensorboard"),
    "lightning.pytorch.loggers.WandbLogger": ("wandb", "wandb"),
    "lightning.pytorch.loggers.MLFlowLogger": ("mlflow", "mlflow"),
}


def provide(targets: Mapping[str, str]) -> None:
    """`targets` has the `_target_` of each section of a config, by the section's key."""
    needs = {key: _EXTRAS[target] for key, target in targets.items() if target in _EXTRAS}
    if needs and (installer := os.environ.get(_INSTALLER)):
        names = sorted({extra for extra, _ in needs.values()})
        if subprocess.run([sys.executable, installer, *names]).returncode:
            raise DDPXError(f"This recipe needs the extras {', '.join(names)}, which could not be installed.")
        importlib.invalidate_caches()
    for key, (extra, module) in needs.items():
        if module:
            check_installed(module, extra, needed_by=f"This {key}")
