"""Projects that never import ddpx take its strategy from their command lines."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.cli.commands import run
from tests.harness import assert_close
from tests.scenarios import scenarios

PROJECT = """
import json, torch
import lightning.pytorch as pl

class Model(pl.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        torch.manual_seed(0)
        self.lr, self.net = lr, torch.nn.Linear(4, 1)

    def training_step(self, x):
        return (self.net(x)[:, 0] - x.sum(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(0, 1, 128).view(32, 4), 4)

    def on_train_end(self):
        strategy = self.trainer.strategy
        zero = getattr(getattr(strategy, "options", None), "zero", None)
        if self.global_rank == 0:
            weights = self.net.weight.cpu().tolist()
            json.dump([type(strategy).__name__, zero, self.trainer.world_size, weights], open(RESULT, "w"))
"""
CLI = """
from lightning.pytorch.cli import LightningCLI
from project import Model

if __name__ == "__main__":
    LightningCLI(Model, seed_everything_default=0)
"""
HYDRA = """
import hydra

@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(config):
    hydra.utils.instantiate(config.trainer).fit(hydra.utils.instantiate(config.model))

if __name__ == "__main__":
    main()
"""
TRAINER = {"accelerator": "cpu", "max_epochs": 2, "enable_progress_bar": False, "strategy": "ddp"}


def write_project(package="lightning.pytorch"):
    result = f"RESULT = {str(Path('result.json').absolute())!r}\n"
    for name, text in {"project.py": result + PROJECT, "cli.py": CLI, "app.py": HYDRA}.items():
        Path(name).write_text(text.replace("lightning.pytorch", package))
    Path("fit.yaml").write_text(yaml.safe_dump({"trainer": TRAINER}))
    config = {
        "model": {"_target_": "project.Model"},
        "trainer": {"_target_": f"{package}.Trainer", **TRAINER},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))


def with_cli(devices, backend, strategy="ddpx.DDPXStrategy"):
    options = [f"--trainer.strategy.backend={backend}", "--trainer.strategy.zero=true"]
    given = ["cli.py", "fit", "--config=fit.yaml", f"--trainer.devices={devices}"]
    return [*given, f"--trainer.strategy={strategy}", *options] if backend else given


def with_hydra(devices, backend):
    strategy = f"++trainer.strategy={{_target_:ddpx.DDPXStrategy,backend:{backend},zero:true}}"
    return ["app.py", f"+trainer.devices={devices}", strategy, "hydra.job.chdir=true"]


def result():
    *settings, weights = json.loads(Path("result.json").read_text())
    Path("result.json").unlink()
    return settings, torch.tensor(weights)


def in_this_process(name):
    write_project()
    sys.path.insert(0, str(Path.cwd()))
    commands = [with_hydra(1, "eager")]
    if name == "LightningCLI":  # The config that it saves must give the same run.
        commands = [with_cli(1, "eager"), ["cli.py", "fit", "--config=lightning_logs/version_0/config.yaml"]]
    for sys.argv in commands:
        runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")
        assert result()[0] == ["DDPXStrategy", True, 1]


test_the_strategy_takes_its_options = scenarios(in_this_process, ["LightningCLI", "Hydra"], join=False)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_two_replicas_start_and_give_ddps_weights(tmp_path, monkeypatch, package):
    monkeypatch.chdir(tmp_path)
    write_project(package)
    run(sys.executable, *with_cli(2, None), cwd=tmp_path)
    settings, expected = result()
    assert settings == ["DDPStrategy", None, 2]
    strategy = "ddpx.DDPXStrategy" if "." in package else "ddpx.pytorch_lightning.strategy.DDPXStrategy"
    for command in (with_cli(2, "xla", strategy), with_hydra(2, "xla")):
        run(sys.executable, *command, cwd=tmp_path)
        settings, weights = result()
        assert settings == ["DDPXStrategy", True, 2]
        assert_close(weights, expected)
