"""Train each named case for a few steps on 2 replicas, and keep its HLO. It uses released names only."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch

import ddpx
from benchmarks.workloads import SMALL, Batches, loss_of, schedule

try:
    from ddpx.cli.config import build, compose
except ImportError:  # The other commit may have them here.
    from ddpx.cli import build, compose  # type: ignore[attr-defined,no-redef]

_STEPS = 3
_LANGUAGE_MODEL = "model"
_RECIPES = Path(__file__).resolve().parents[1] / "conf/recipe"  # This package is run through a link.
_VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "zero": ({"zero": True, "skip_nonfinite": True}, {"gradient_clip_val": 1.0, "precision": "bf16-mixed"}),
    "accumulating": ({}, {"accumulate_grad_batches": 2, "sync_batchnorm": True, "gradient_clip_val": 1.0}),
}
Job = tuple[lightning.LightningModule, Any, dict[str, Any], dict[str, Any]]


class _Task(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self._optimizer = SMALL[name].model(), SMALL[name].optimizer

    def training_step(self, batch: Any) -> torch.Tensor:
        self.log("loss", loss := loss_of(self.model, batch), sync_dist=True)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self.parameters())
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]


def _workload(name: str, variant: str) -> Job:
    return _Task(name), Batches(SMALL[name], 0, steps=2 * _STEPS), *_VARIANTS[variant]


def _save_small_language_model(folder: str) -> None:
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2)).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))).save_pretrained(
        folder
    )


def _recipe(name: str) -> Job:
    overrides = [f"recipe={name}", "data.batch_size=2"]
    if "tokenizer" in (compose.load(overrides).data or {}):
        overrides += [f"model.name={_LANGUAGE_MODEL}", "data.sequence_length=32"]
    config = compose.load(overrides)
    data = build.build_data(config)
    task = build.build_task(config, data, 2)
    vars(task)["_run_length"] = lambda: 100  # It would read the data.
    shaping = config.trainer.model_dump(include={"precision", "gradient_clip_val", "sync_batchnorm"})
    batches = torch.utils.data.DataLoader([data.example_batch()] * _STEPS, batch_size=None)  # type: ignore[arg-type,var-annotated]
    return task, batches, {"zero": config.strategy["zero"]}, shaping


def cases() -> dict[str, Callable[[], Job]]:
    recipes = sorted(file.stem for file in _RECIPES.glob("*.yaml"))
    return {
        **{f"{name}-{kind}": partial(_workload, name, kind) for name in SMALL for kind in _VARIANTS},
        **{f"recipe-{name}": partial(_recipe, name) for name in recipes},
    }


def _train(rank: int, names: list[str]) -> None:
    for name in names:
        lightning.seed_everything(0, verbose=False)
        task, batches, strategy, options = cases()[name]()
        quiet = ("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar")
        options = dict.fromkeys(quiet, False) | options
        lightning.Trainer(
            strategy=ddpx.DDPXStrategy(hlo_dir=f"hlo/{name}", **strategy),
            accelerator="cpu",
            devices=2,
            max_steps=_STEPS,
            limit_val_batches=0,
            use_distributed_sampler=False,
            **options,
        ).fit(task, batches)


if __name__ == "__main__":
    torch.manual_seed(0)
    _save_small_language_model(_LANGUAGE_MODEL)
    ddpx.launch(_train, (sys.argv[1:],), device="cpu", devices=2)
