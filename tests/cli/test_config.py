"""Composing and checking a config, and building what it describes."""

import codecs
from pathlib import Path

import pytest
import yaml

from ddpx import DDPXError
from ddpx.cli import saved_job
from ddpx.cli.config import build
from ddpx.cli.config.checks import upgraded
from ddpx.cli.config.compose import load
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.saved_run import SavedRun
from tests.harness import FORMAT_1

RECIPE = "# café\ndefaults: [digits, _self_]\noptimizer:\n  lr: 1e-3\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lrr=1", "optimizer.lrr is not a key. Did you mean lr?"),
        ("+trainer.max_step=1", "trainer.max_step is not a key. Did you mean max_steps?"),
        ("+data.batchsize=1", "data.batchsize is not a key. Did you mean batch_size?"),
        ("optimizer.lr=fast", "optimizer.lr='fast': should be a valid number"),
        ("optimizer.lr=nan", "optimizer.lr=nan: should be a finite number"),
        ("data.batch_size=0", "data.batch_size=0: should be greater than 0"),
        ("trainer.devices=true", "trainer.devices=True: should be a valid integer, or 'auto'"),
        ("trainer.precision=64-true", "trainer.precision='64-true': should be '32-true'"),
        ("trainer.max_epochs=-1", "would never end"),
        ("strategy=ddp +strategy.zero=true", "strategy.zero is not a key"),
        ("strategy.zero_group_size=2", "needs strategy=zero"),
        ("model=resnet5", "model=resnet5 does not exist. Did you mean resnet50?"),
        ("recipe=nowhere.yaml", "Cannot read nowhere.yaml"),
        ("format_version=2", "this ddpx reads version 1"),
        ("digits", "Cannot read the argument 'digits'"),
    ],
)
def test_a_mistake_is_refused_by_name(overrides, message):
    with pytest.raises(DDPXError) as refusal:
        load(overrides.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode(),
        RECIPE.encode("utf-16"),
        codecs.BOM_UTF16_BE + RECIPE.encode("utf-16-be"),
        RECIPE.encode("utf-16-le"),
        b"defaults: digits\noptimizer.lr: 1e-3\n",
        b"defaults: [digits]\noptimizer: {eps: 1e-8}\noptimizer.lr: 1e-3\n",
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be", "utf-16-no-bom", "dotted", "dotted and nested"],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert load([f"recipe='{tmp_path}/mine.yaml'"]) == load(["optimizer.lr=0.001"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "mine.yaml is empty"),
        (b"seed: 1\n# caf\xe9\n", "mine.yaml, line 2, is not valid UTF-8"),
        (b"trainer:\n\tmax_epochs: 1\n", "mine.yaml is not a valid recipe.*line 2"),
        (b"seed: 1\nseed: 2\n", "duplicate key seed"),
        (b"- digits\n", "mine.yaml holds a list"),
        (b"optimizer: {lr: 1}\noptimizer.lr: 2\n", "sets optimizer.lr twice"),
        (b"defaults: digits\noptimizer: sgd\n", "override /optimizer: sgd"),
        (b"defaults: {optimizer: sgd}\n", "override /optimizer: sgd"),
        (b"defaults: [3]\n", "has 3 in its defaults"),
        (b"defaults: digts\n", "recipe=digts does not exist"),
        (b"seed: 1\n", "The recipe has no task"),
        (b"defaults: [digits, _self_]\ntrainer: {max_epoch: 1}\n", "trainer.max_epoch is not a key"),
    ],
)
def test_a_bad_recipe_file_is_refused(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(DDPXError, match=message):
        load([f"recipe='{tmp_path}/mine.yaml'"])


@pytest.mark.parametrize("given", ["pure_steps=true", "+pure_steps=false", "~pure_steps", "recipe=mine.yaml"])
def test_a_removed_key_gets_its_upgrade_step(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("task: {_target_: mine.Model}\npure_steps: true\n")
    with pytest.raises(DDPXError, match="pure_steps was removed: delete it"):
        load([given])


def test_the_models_on_offer_are_torchvisions_classifiers():
    assert load(["model=vit_b_16"]).model["name"] == "vit_b_16"
    with pytest.raises(DDPXError, match=r"model=fcn_resnet50 does not exist.*convnet.*resnet50"):
        load(["model=fcn_resnet50"])


def test_the_eager_back_end_refuses_what_it_cannot_honour():
    assert load(["strategy.backend=eager"]).strategy["replay"] == load([]).strategy["replay"] == "auto"
    for override in ("replay=true", "strict=true", "cpu_kernels=false", "hlo_dir=x", "cache_dir=x"):
        with pytest.raises(DDPXError, match=f"eager back end .* {override.partition('=')[0]}="):
            load(["strategy.backend=eager", f"strategy.{override}"])


def test_a_config_of_format_1_opens_whole():
    saved = yaml.safe_load((FORMAT_1 / "config.yaml").read_text())
    assert saved.pop("pure_steps") and RunFolder(FORMAT_1).read_config().model_dump() == saved
    evaluated = saved_job.config_of(SavedRun(FORMAT_1 / "sharded.ckpt", FORMAT_1), {})
    assert (evaluated.task, evaluated.strategy["replay"]) == (saved["task"], True)


def test_the_saved_config_keeps_users_text(tmp_path):
    config = load(["recipe=resnet_fashion", r"data.root='a \${seed} é: [b]'", "optimizer.lr=1e-5"])
    RunFolder(tmp_path).write_config(config)
    saved = RunFolder(tmp_path).read_config()
    assert saved == config
    assert build.build_data(saved).root == str(Path("a ${seed} é: [b]").absolute())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task._target_=nowhere.Model"], "task._target_=nowhere.Model cannot be imported"),
        (["optimizer._target_=torch.optim.Adamax", "+optimizer.beta=1"], "optimizer.beta is not a parameter"),
        (["task._target_=torch.nn.Identity"], "must give a LightningModule"),
        (["model._target_=torch.nn.Linear", "~model.width", "~model.dropout"], "missing.*'in_features'"),
        (["model=causal_lm"], "does not fit the data"),
    ],
)
def test_a_target_is_checked_against_its_signature(overrides, message):
    config = load(overrides)
    with pytest.raises(DDPXError, match=message):
        build.build_task(config, build.build_data(config))


@pytest.mark.parametrize("task", ["causal_lm.CausalLM", "large_lm.LargeCausalLM"])
def test_a_stored_task_loses_the_tokenizer_that_it_no_longer_takes(task):
    kept = {"_target_": f"ddpx.recipes.{task}"}
    assert upgraded({"task": kept | {"tokenizer": "gpt2"}}) == {"task": kept}
