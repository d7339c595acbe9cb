"""What a run's checkpoints hold, through resuming, evaluating and exporting. Jobs run in one rank."""

import contextlib
import json
import shutil
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from lightning import Callback, LightningModule, Trainer
from safetensors.torch import load_file

from ddpx import DDPXError, DDPXStrategy, evaluate, export, weights
from ddpx.cli import saved_job
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import evaluation
from ddpx.cli.saved_run import SavedRun
from tests.cli.commands import summary
from tests.cli.test_whole_job import train
from tests.harness import assert_close, run_ranks
from tests.recipes.chat_model import write_chat_model

pytestmark = pytest.mark.eager
SAMPLES = Path(__file__).parent
LORA = [
    *("recipe=llm_finetune", "data.root=chats.jsonl", "data.sequence_length=48", "data.batch_size=1"),
    *("data.val_fraction=0.2", "device=cpu", "trainer.devices=1", "strategy.backend=eager", "resume=auto"),
    *("model.lora_rank=2", "model.lora_targets=[q_proj,lm_head]", "optimizer.lr=0.05", "scheduler=constant"),
    *("trainer.max_epochs=-1", "trainer.enable_progress_bar=false"),
    "metric.mode=max",  # So that the first start has the best checkpoint.
]
EMA = "+callbacks.a={_target_:lightning.pytorch.callbacks.EMAWeightAveraging,decay:0.9}"


def score(run, checkpoint=None, base=None, **overrides):
    """What `ddpx.evaluate` has its rank do."""
    found, folder = SavedRun.find(run, checkpoint), RunFolder(Path("evaluating"))
    folder.path.mkdir(exist_ok=True)
    request = evaluate._request(found, {"to": "result.json", "base": base}, overrides)
    folder.evaluation_request.write_text(json.dumps(request))
    evaluation.evaluate(saved_job.config_of(found, {"trainer.devices": 1} | overrides, base), folder)
    return pytest.approx(json.loads(Path("result.json").read_text())["metrics"]["val/loss"], rel=1e-5)


def exported_score(run, checkpoint, *keys):
    """Of the merged export, as the model of a run that learns nothing."""
    for each in ("out", "of_export"):
        shutil.rmtree(each, ignore_errors=True)
    assert export.main([f"run={run}", f"checkpoint={checkpoint}", "to=out", *keys]) == 0
    plain = [each for each in LORA if "lora" not in each]
    result = summary(
        train("of_export", *plain, "model.pretrained=out", "optimizer.lr=0", "trainer.max_steps=1")
    )
    return pytest.approx(result["metrics"]["val/loss"], rel=1e-5)


class Halving(Callback):
    """Swaps other weights in for the whole of a validation, and puts none of them in a checkpoint."""

    def on_validation_start(self, trainer, module):
        module.model.weight.data /= 2

    def on_validation_end(self, trainer, module):
        module.model.weight.data *= 2


class Merging(Callback):
    """Leaves the adapters merged from a validation to the next batch, and so while `last.ckpt` is saved."""

    def on_validation_start(self, trainer, module):
        if not module.model.get_model_status().merged_adapters:
            module.model.merge_adapter()

    def on_train_batch_start(self, trainer, module, *_):
        if module.model.get_model_status().merged_adapters:
            module.model.unmerge_adapter()


class Line(LightningModule):
    """With no batch norm, for which Lightning's SWA would add an epoch."""

    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.model(batch) - 3).square().mean()

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(4), batch_size=2)

    val_dataloader = train_dataloader


def averaging():
    recipe = {"task": {"_target_": f"{__name__}.Line"}, "metric": {"name": "val/loss", "mode": "min"}}
    Path("line.yaml").write_text(yaml.safe_dump(recipe | {"trainer": {"max_epochs": 4, "devices": 1}}))
    swa = "lightning.pytorch.callbacks.StochasticWeightAveraging,swa_lrs:0.05,swa_epoch_start:1"
    callbacks = {"ema": EMA, "swa": f"+callbacks.a={{_target_:{swa}}}"}
    callbacks["halving"] = f"+callbacks.a._target_={__name__}.Halving"
    with mock.patch("ddpx.cli.callbacks.scored.copied_state") as copied:
        train("plain", "recipe=line.yaml", "device=cpu", "strategy.backend=eager")
    assert not copied.called
    for name, callback in callbacks.items():
        result = summary(train(name, "recipe=line.yaml", "device=cpu", "strategy.backend=eager", callback))
        own = {"callbacks": {}} if name == "halving" else {}
        assert result["best"]["value"] == score(name, "best", **own), name
        assert result["metrics"]["val/loss"] == score(name, **own), name
        is_last = result["metrics"]["val/loss"] == score(name, "last", **own)
        assert is_last == (name == "ema") != Path(name, "checkpoints/final.ckpt").exists(), name


def with_lora():
    shutil.copy(SAMPLES / "format_1/chats.jsonl", ".")
    train("unbroken", *LORA, EMA, "model.pretrained=base", "++whole_checkpoints=true", "trainer.max_steps=4")
    train("run", *LORA, EMA, "model.pretrained=base", "trainer.max_steps=2")
    saved = torch.load("run/checkpoints/last.ckpt")
    assert saved["ddpx"]["format_version"] == 2 and all(
        "lora_" in each for each in saved["current_model_state"]
    )

    Path("base").rename("moved")
    train("run", *LORA, EMA, "model.pretrained=moved", "trainer.max_steps=4")
    for name in ("run", "unbroken"):
        assert export.main([f"run={name}", f"to={name}_out"]) == 0
    assert_close(*(load_file(f"{name}_out/model.safetensors") for name in ("run", "unbroken")), 0)
    assert torch.load("unbroken/checkpoints/last.ckpt")["ddpx"]["format_version"] == 1

    result = summary(
        train("run", *LORA, EMA, "model.pretrained=moved", "trainer.max_steps=8", "model.lora_alpha=5")
    )
    assert result["best"]["step"] == 2 and export.main(["run=run", "checkpoint=best", "to=first"]) == 0
    Path("moved").rename("again")
    assert (
        result["best"]["value"]
        == score("run", "best", "again")
        == exported_score("run", "best", "base=again")
    )
    with pytest.raises(
        DDPXError, match=r"needs its base model.*/out: its .* differs.*/moved: there is no such"
    ):
        train("run", *LORA, EMA, "model.pretrained=out", "trainer.max_steps=9")


def merging():
    shutil.copy(SAMPLES / "format_1/chats.jsonl", ".")
    keys = [*LORA, "model.pretrained=base", "model.lora_targets=[q_proj]", "trainer.val_check_interval=2"]
    unbroken = summary(train("unbroken", *keys, "trainer.max_steps=4"))["metrics"]["val/loss"]
    for steps in (2, 4):
        result = summary(
            train("run", *keys, f"trainer.max_steps={steps}", f"+callbacks.a._target_={__name__}.Merging")
        )
    assert result["metrics"]["val/loss"] == pytest.approx(unbroken, rel=1e-5)
    assert unbroken == exported_score("run", "last")


def own_trainer(**options):
    """With no call of `store_changes`."""
    import peft

    def adapted(alpha):
        torch.manual_seed(0)
        module = Line()
        config = peft.LoraConfig(r=1, lora_alpha=alpha, target_modules=["0"], init_lora_weights=False)
        module.model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
        return module

    strategy = DDPXStrategy(**{"backend": "eager"} | options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(strategy=strategy, accelerator="cpu", max_epochs=1, callbacks=Merging(), **quiet)
    trainer.fit(module := adapted(2))
    scored = pytest.approx(trainer.callback_metrics["val/loss"].item(), rel=1e-5)
    trainer.save_checkpoint("own.ckpt")
    assert trainer.validate(module, ckpt_path="own.ckpt", verbose=False)[0]["val/loss"] == scored
    with pytest.raises(DDPXError, match="with lora_alpha=2, and the model has lora_alpha=3"):
        weights.load(adapted(3), "own.ckpt")
    weights.load(started := adapted(2), "own.ckpt")
    assert started.training_step(torch.eye(4)).item() == scored


def earlier_formats():
    """In format 1, best.ckpt has another alpha than the folder's later start. Format 2 lacks its base."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    shutil.copytree(SAMPLES / "format_1", "old")
    shutil.copy("old/chats.jsonl", ".")
    state = torch.load("old/checkpoints/last.ckpt")["state_dict"]
    names = {name: name.removeprefix("model.base_model.model.").replace("base_layer.", "") for name in state}
    model = LlamaForCausalLM(LlamaConfig.from_pretrained("old/model_config"))
    model.load_state_dict({names[name]: each for name, each in state.items() if "lora_" not in name})
    model.save_pretrained("base")
    AutoTokenizer.from_pretrained("old/model_config").save_pretrained("base")

    data = {"data.root": "chats.jsonl"}
    best = torch.load("old/checkpoints/best.ckpt")["ddpx"]["best"]["value"]
    assert best == score("old", "best", **data) == exported_score("old", "best")
    assert export.main(["run=old", "checkpoint=best", "to=adapter", "lora=adapter"]) == 0
    assert json.loads(Path("adapter/adapter_config.json").read_text())["lora_alpha"] == 1
    end = AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("<end>")
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [2, end]
    assert summary(train("old", *LORA, "model.pretrained=base", "trainer.max_steps=9"))["steps"] == 9
    assert best == exported_score("old", "best")

    shutil.copy(SAMPLES / "format_2.ckpt", "old/checkpoints/last.ckpt")
    assert score("old", "last") == exported_score("old", "last", "base=base")
    assert summary(train("old", *LORA, "model.pretrained=base", "trainer.max_steps=10"))["steps"] == 10


@contextlib.contextmanager
def edited(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
    yield
    Path(path).write_text(text)


def changed_base():
    shutil.copy(SAMPLES / "format_1/chats.jsonl", ".")
    keys = (*LORA, "model.pretrained=base")
    best = summary(train("run", *keys, "trainer.max_steps=1"))["best"]["value"]
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        assert best == score("../run", "best")
    with (
        edited("base/config.json", "1e-06", "0.1"),
        pytest.raises(DDPXError, match=r"rms_norm_eps=0.1 \(was"),
    ):
        score("run")
    with edited("base/tokenizer.json", "<user>", "<human>"), pytest.raises(DDPXError, match="another vocab"):
        score("run")
    with edited("base/chat_template.jinja", "<end>", " <end>"):
        assert best == score("run", "best")
        with pytest.raises(DDPXError, match="chat template has changed"):
            train("run", *keys, "trainer.max_steps=2")
        shutil.copy("base/chat_template.jinja", "other.jinja")
    other = {"data.chat_template": "other.jinja"}
    assert best != score("run", "best", **other)
    result = summary(
        train("run", *keys, "trainer.max_steps=2", "data.chat_template=other.jinja", "keep_best=false")
    )
    assert best == score("run", "best")
    for name, template in (("best", "base/chat_template.jinja"), ("last", "other.jinja")):
        assert export.main(["run=run", f"checkpoint={name}", f"to={name}"]) == 0
        assert Path(name, "chat_template.jinja").read_text() == Path(template).read_text()
    assert result["metrics"]["val/loss"] == score("run")


def scenarios(_, base):
    """By name, the error of each that failed."""

    failures = {}
    for scenario in (averaging, with_lora, merging, own_trainer, earlier_formats, changed_base):
        shutil.copytree(base, f"{scenario.__name__}/base")
        try:
            with contextlib.chdir(scenario.__name__):
                scenario()
        except Exception:
            failures[scenario.__name__] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    pytest.importorskip("peft")
    return run_ranks(scenarios, 1, write_chat_model(tmp_path_factory.mktemp("base")), join=False)[0]


@pytest.mark.parametrize(
    "name", ["averaging", "with_lora", "merging", "own_trainer", "earlier_formats", "changed_base"]
)
def test_a_run_evaluates_and_exports_the_weights_that_it_scored(failures, name):
    assert name not in failures, failures[name]


def test_a_sweeps_folder_stands_for_its_best_finished_job(tmp_path):
    for job, (last, best) in {"0": (1, 5), "1": (3, 4), "2": (None, None), "3": (9, 9)}.items():
        (folder := tmp_path / job / "checkpoints").mkdir(parents=True)
        for name in ("last.ckpt", "best.ckpt"):
            (folder / name).touch()
        (tmp_path / job / "config.yaml").write_text(yaml.safe_dump({"metric": {"name": "m", "mode": "max"}}))
        if last:
            RunFolder(tmp_path / job).write_summary(metrics={"m": last}, best={"value": best})
    with pytest.raises(DDPXError, match="no run's folder"):
        SavedRun.find(str(tmp_path), None)
    (tmp_path / "results.csv").write_text("job\n1\n0\n2\n")  # Job 3 is an earlier sweep's.
    assert [SavedRun.find(str(tmp_path), each).folder.name for each in (None, "best")] == ["1", "0"]
    (tmp_path / "results.csv").write_text("job\n2\n")
    with pytest.raises(DDPXError, match="none of its jobs has finished"):
        SavedRun.find(str(tmp_path), None)
