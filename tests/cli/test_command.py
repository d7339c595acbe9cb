"""What the command answers without starting a job, and how Ctrl-C ends one."""

import pytest

from tests.cli.commands import TRAIN, run
from tests.harness import ROOT

CTRL_C = """
import signal, psutil
from lightning import Callback

class Press(Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 2 and trainer.is_global_zero:
            psutil.Process().parent().send_signal(signal.SIGINT)
"""


@pytest.fixture
def without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}


def test_help_lists_the_recipes_and_the_models(tmp_path):
    printed = run(*TRAIN, "--help", cwd=tmp_path)
    recipes = sorted(each.stem for each in ROOT.glob("conf/recipe/*.yaml"))
    assert "digits" in recipes and f"recipe: {', '.join(recipes)}" in " ".join(printed.split())
    assert "model: alexnet, causal_lm, convnet, convnext_base" in printed


def test_the_config_is_shown_and_a_path_needs_no_quotes(without_torch):
    printed = run(*TRAIN, "data=image_folder", "data.root=/données (2)/it's", "--cfg", "job", **without_torch)
    assert "root: /données (2)/it's" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "optimizer.lrr is not a key. Did you mean lr?"),
        ("seed=-1", "seed=-1: should be greater than or equal to 0."),
        ("resume=/no.ckpt", "resume=/no.ckpt is not a file. Name a .ckpt file, or use resume=auto."),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(without_torch, tmp_path, override, message):
    assert run(*TRAIN, override, status=1, **without_torch) == f"error: {message}\n"
    assert not list(tmp_path.glob("outputs/*/*"))


def test_a_checkpoint_is_not_overwritten_by_a_fresh_run(without_torch, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/checkpoints/last.ckpt").touch()
    assert "Add resume=auto" in run(*TRAIN, "hydra.run.dir=run", status=1, **without_torch)
    assert (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_ctrl_c_ends_every_rank(tmp_path):
    (tmp_path / "keyboard.py").write_text(CTRL_C)
    press = "+callbacks.press._target_=keyboard.Press"
    assert "Traceback" not in run(*TRAIN, press, "trainer.max_epochs=10000", cwd=tmp_path, status=130)


@pytest.mark.slow
def test_sigterm_to_a_rank_gives_the_status_of_sigterm(tmp_path):
    to_a_rank = CTRL_C.replace(".parent()", "").replace("SIGINT", "SIGTERM")
    (tmp_path / "press.py").write_text(to_a_rank)
    keys = ["+callbacks.press._target_=press.Press", "trainer.devices=1", "strategy.backend=eager"]
    assert "Stopped by SIGTERM" in run(*TRAIN, *keys, cwd=tmp_path, status=143)
