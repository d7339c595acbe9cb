"""Start from weights, track, keep the best, evaluate and export. Jobs run in the test's own ranks."""

import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ddpx import DDPXError, export
from ddpx.checkpoint import folder_reading
from ddpx.cli import saved_job
from ddpx.cli.config import build, compose, placement
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import evaluation, starting, training
from ddpx.cli.saved_run import SavedRun
from tests.cli.commands import rows, summary
from tests.harness import FORMAT_1, assert_close, run_ranks

SMALL = ["device=cpu", "trainer.devices=1", "model.width=4", "trainer.enable_progress_bar=false"]
EAGER = [*SMALL, "strategy.backend=eager", "trainer.limit_train_batches=4"]


def train(name, *overrides, **changes):
    config = placement.place(compose.load(overrides)).model_copy(update=changes)
    (folder := RunFolder(Path(name).absolute())).path.mkdir(exist_ok=True)
    folder.write_config(config)
    training.train(config, folder)
    return folder.path


def evaluated(run, predictions, **overrides):
    """What `ddpx.evaluate` has each of its ranks do."""
    (folder := RunFolder(Path(f"evaluating-{os.getpid()}"))).path.mkdir()
    request = {"checkpoint": f"{run}/checkpoints/last.ckpt", "to": "result.json", "predictions": predictions}
    folder.evaluation_request.write_text(json.dumps(request))
    evaluation.evaluate(saved_job.config_of(SavedRun.find(run, None), overrides), folder)


def started(*overrides):
    config = compose.load(overrides)
    task = build.build_task(config, build.build_data(config))
    starting.prepare(task, config.init_from, config.freeze)
    return task


@pytest.fixture
def source(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("ddpx.recipes.starting"), "handlers", [caplog.handler])
    return started("model.width=4")


@pytest.mark.parametrize(
    "write",
    [
        lambda task: torch.save({"state_dict": task.state_dict(), "epoch": 3}, "weights"),
        lambda task: torch.save(task.model.state_dict(), "weights"),
        lambda task: torch.save(task.model.state_dict(), "weights", _use_new_zipfile_serialization=False),
        lambda task: torch.save({"model": task.model.state_dict(prefix="module._orig_mod.")}, "weights"),
        lambda task: save_file(task.model.state_dict(), "weights"),
    ],
    ids=["checkpoint", "state dict", "legacy", "wrapped", "safetensors"],
)
def test_weights_load_however_they_were_saved(source, write):
    write(source)
    assert_close(started("model.width=4", "init_from=weights").state_dict(), source.state_dict(), 0)


def test_another_head_is_replaced_and_any_other_difference_is_listed(source, caplog):
    weights = source.model.state_dict() | {"2.2.weight": torch.ones(7, 128), "2.2.bias": torch.ones(7)}
    save_file(weights, "seven")
    loaded = started("model.width=4", "init_from=seven").model.state_dict()
    assert torch.equal(loaded["0.0.weight"], weights["0.0.weight"]) and len(loaded["2.2.bias"]) == 10
    assert "7 outputs" in caplog.text and "replaced: 2.2.weight, 2.2.bias" in caplog.text
    weights["extra"] = weights.pop("0.1.bias")
    save_file(weights, "other")
    with pytest.raises(
        DDPXError, match=r"(?s)Missing: 0.1.bias.*in the model: extra.*shape: 0.0.weight.*2.2.w"
    ):
        started("model.width=8", "init_from=other")
    Path("page").write_text("<html>Not found</html>")
    for name, message in (("page", "no checkpoint, state dict or"), ("absent", "no such file")):
        with pytest.raises(DDPXError, match=message):
            started(f"init_from={name}")


def test_layers_freeze_by_pattern(source):
    task = started("freeze=[0,'*.2.bias']")
    trained = [name for name, each in task.model.named_parameters() if each.requires_grad]
    assert trained == ["1.0.weight", "1.2.weight", "2.2.weight"]
    assert (task.model[0][1].training, task.model[1][2].training) == (False, True)
    for pattern, message in (("backbone", "matches no parameter"), ("'*'", "nothing to train")):
        with pytest.raises(DDPXError, match=message):
            started(f"freeze={pattern}")


def pretrained_models(_):
    import timm
    import torchvision
    import transformers

    os.environ["TORCH_HOME"] = os.getcwd()
    Path("hub/checkpoints").mkdir(parents=True)
    squeezenet, url = torchvision.models.squeezenet1_1(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    torch.save(squeezenet.state_dict(), Path("hub/checkpoints", Path(url).name))
    for overrides in (["model.pretrained=squeezenet1_1"], ["model=squeezenet1_1", "model.pretrained=true"]):
        task = started(*overrides)
        assert torch.equal(task.model.features[0].weight, squeezenet.features[0].weight)
        assert task(torch.zeros(2, 1, 8, 8)).shape == (2, 10)
        assert_close(task.mean.flatten() / 255, torch.tensor([0.485, 0.456, 0.406]))

    timm.models.save_for_hf(timm.create_model("test_resnet"), "of_timm", safe_serialization=True)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    vit.save_pretrained("of_hub")
    transformers.ViTImageProcessor(image_mean=[0.1, 0.2, 0.3]).save_pretrained("of_hub")
    loaders = {
        "of_timm": (32, lambda folder: timm.create_model(f"local-dir:{folder}", pretrained=True)),
        "of_hub": (8, transformers.AutoModelForImageClassification.from_pretrained),
    }
    for name, (size, load) in loaders.items():
        options = [each for each in EAGER if each != "model.width=4"]
        run = train(f"{name}_run", *options, f"model.pretrained={name}", "trainer.max_epochs=1")
        assert export.main([f"run={run}", f"to={name}_out"]) == 0
        task = started(f"model.pretrained={name}", f"init_from={run}/checkpoints/last.ckpt").eval()
        images = torch.rand(2, 3, size, size) * 255
        output = load(f"{name}_out").eval()((images - task.mean) / task.std)
        assert_close(getattr(output, "logits", output), task(images), 0)
    assert timm.create_model("local-dir:of_timm_out").pretrained_cfg["input_size"] == (3, 32, 32)
    processor = transformers.AutoImageProcessor.from_pretrained("of_hub_out")
    assert processor(torch.zeros(3, 50, 70), return_tensors="pt")["pixel_values"].shape == (1, 3, 8, 8)
    assert_close(task.mean.flatten() / 255, torch.tensor([0.1, 0.2, 0.3]))


def test_pretrained_image_models_bring_their_normalization_and_export_to_their_own_loaders():
    run_ranks(pretrained_models, 1, join=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.pretrained=resnet18 model.width=4", "model.width has no effect"),
        ("model=resnet50 model.pretrained=resnet18", "Leave model= out"),
        ("trainer.max_tim=1", "trainer.max_tim is not a key. Did you mean max_time?"),
        ("trainer.fast_dev_run=often", "trainer.fast_dev_run='often': should be a valid integer"),
        ("trainer.accelerator=cpu", "set by the key device"),
        ("recipe=gpt_text data=documents", "goes with recipe=llm_finetune"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(overrides, message):
    with pytest.raises(DDPXError) as refusal:
        compose.load(overrides.split())
    assert message in str(refusal.value)


def tracked(_):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update({f"WANDB_{each}_DIR": os.getcwd() for each in ("CACHE", "CONFIG", "DATA")})
    import mlflow
    import wandb

    loggers = {
        "wandb": {"_target_": "lightning.pytorch.loggers.WandbLogger", "save_dir": "."},
        "mlflow": {"_target_": "lightning.pytorch.loggers.MLFlowLogger", "tracking_uri": "sqlite:///m.db"},
    }
    common = [*SMALL, "trainer.log_every_n_steps=2", "scheduler=constant", "peak_flops=1e9", "resume=auto"]
    common += ["optimizer=sgd", "optimizer.momentum=0", "model.dropout=0", "trainer.limit_val_batches=0"]
    run = train("run", *common, "trainer.max_steps=1", "trainer.log_every_n_steps=1", logger=loggers)
    after = torch.load(run / "checkpoints/last.ckpt")["state_dict"]
    torch.manual_seed(0)
    moved = [after[name] - each for name, each in started("model.width=4").named_parameters()]
    first = rows(run / "metrics.csv")[0]
    assert float(first["run/lr"]) == pytest.approx(0.005)
    norm = torch.cat([each.flatten() for each in moved]).norm().item() / 0.005
    assert float(first["run/grad_norm"]) == pytest.approx(norm, rel=1e-3)

    train("run", *common, "trainer.max_steps=12", logger=loggers)
    report = summary(run)["report"]
    assert report["replayed_calls"] > 0 and not report["graph_cuts"]
    train("eager", *common, "trainer.max_steps=2", "strategy.backend=eager")
    # Forward and two gradients, of which the first layer needs one.
    flops = 2 * (2 * 64 * 9 * 4 + 3 * 64 * 9 * 4 * 8 + 3 * 128 * 10)
    for row in (rows(run / "metrics.csv")[-1], rows("eager/metrics.csv")[-1]):
        assert float(row["run/mfu"]) * 1e9 / float(row["run/samples_per_second"]) == pytest.approx(flops)

    ids, client = (
        json.loads((run / "tracking.json").read_text())["runs"],
        mlflow.MlflowClient("sqlite:///m.db"),
    )
    (only,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (only.info.run_id, only.data.params["optimizer.lr"]) == (ids["mlflow"], "0.005")
    assert only.data.tags["trainer.max_steps from step 1"] == "12"
    steps = [each.step for each in client.get_metric_history(ids["mlflow"], "run/mfu")]
    assert steps == [0, 1, 3, 5, 7, 9, 11]
    offline = [file.read_bytes() for file in Path("wandb").glob(f"offline-run-*/run-{ids['wandb']}.wandb")]
    assert len(offline) == 2 and all(b"optimizer.lr" in each and b"run/grad_norm" in each for each in offline)

    # What was deleted in a tracker does not block the next resume.
    client.delete_experiment(only.info.experiment_id)
    init = wandb.init

    def refusing_the_deleted(**options):
        if options["id"] == ids["wandb"]:
            raise wandb.errors.CommError("The run was previously created and deleted")
        return init(**options)

    wandb.init = refusing_the_deleted
    train("run", *common, "trainer.max_steps=13", "strategy.backend=eager", logger=loggers)
    new = json.loads((run / "tracking.json").read_text())["runs"]
    assert summary(run)["steps"] == 13 and all(new[name] != ids[name] for name in ids)
    assert client.get_run(new["mlflow"]).info.lifecycle_stage == "active"


def test_every_logger_gets_the_config_and_the_vitals_and_a_resumed_run_is_the_same_run():
    run_ranks(tracked, 1, join=False)


def best_and_presets(_):
    # The worst loss is called best, so the first epoch stays ahead through a resume.
    worst = [*EAGER, "metric.name=val/loss", "metric.mode=max", "scheduler=constant", "resume=auto"]
    first = summary(train("run", *worst, "trainer.max_epochs=1"))
    weights = torch.load("run/checkpoints/last.ckpt")["state_dict"]
    later = summary(train("run", *worst, "trainer.max_epochs=3"))
    assert later["metrics"]["val/loss"] < first["metrics"]["val/loss"] == later["best"]["value"]
    assert_close(torch.load("run/checkpoints/best.ckpt")["state_dict"], weights, 0)
    train("run", *worst, "metric.mode=min", "trainer.max_epochs=4")
    assert torch.load("run/checkpoints/best.ckpt")["global_step"] == 16
    assert Path("run/checkpoints/best.ckpt.kept-1").exists()

    assert export.main(["run=run", "to=plain"]) == 0
    started("model.width=4").model.load_state_dict(load_file("plain/model.safetensors"))
    assert safe_open("plain/model.safetensors", "pt").metadata()["mean"] == "[0.29]"
    assert export.main(["run=run", "to=plain"]) == export.main(["run=run", "to=new", "lora=adapter"]) == 1
    Path("run/checkpoints/best.ckpt").rename("alone.ckpt")
    assert saved_job.config_of(SavedRun.find(None, "alone.ckpt"), {"model.dropout": 0.5}).model["width"] == 4

    assert (
        summary(train("one", *EAGER, "debug=one_batch"))["steps"] == 1
        and not Path("one/checkpoints").exists()
    )
    overfit = train("overfit", *EAGER[:-1], "debug=overfit", "task.label_smoothing=0", "model.dropout=0")
    assert summary(overfit)["metrics"]["train/loss"] < 0.05
    with pytest.raises(RuntimeError, match="returned nan values"):
        train("anomaly", "model.width=4", "device=cpu", "debug=anomaly", "optimizer.lr=1e38")
    timed = ["trainer.max_time=00:00:00:00", "trainer.max_epochs=1000", "trainer.profiler=simple"]
    assert summary(train("timed", *EAGER, *timed))["steps"] <= 1
    assert "FIT Profiler Report" in next(Path("timed").glob("fit-profile*.txt")).read_text()


@pytest.mark.eager
def test_the_best_weights_outlast_a_resume_and_the_trainers_own_keys_work():
    run_ranks(best_and_presets, 1, join=False)


def test_a_sharded_checkpoint_of_the_first_format_exports(tmp_path):
    assert export.main([f"checkpoint={FORMAT_1}/sharded.ckpt", f"to={tmp_path}"]) == 0
    expected = dict(folder_reading.read(FORMAT_1 / "sharded.ckpt")["state_dict"])
    assert_close(load_file(tmp_path / "model.safetensors"), expected, 0)


def past_a_torn_shard(rank):
    sharded = ["device=cpu", "model.width=4", "strategy=fsdp", "strategy.backend=eager", "resume=auto"]
    sharded += ["scheduler=constant", "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false"]
    last = Path("run/checkpoints/last.ckpt")
    for steps in (1, 2):
        train("run", *sharded, f"trainer.max_steps={steps}")
        torch.distributed.barrier()
        if rank == 0 and steps == 1:
            shutil.copytree(last, last.with_name("earlier.ckpt"))
        torch.distributed.barrier()
    expected = folder_reading.read(last)["state_dict"]
    torch.distributed.barrier()
    if rank == 0:  # Only the other rank reads this file, and its size stays right.
        (shard := last / "__1_0.distcp").write_bytes(bytes(shard.stat().st_size))
    torch.distributed.barrier()
    train("run", *sharded, "trainer.max_steps=2")
    torch.distributed.barrier()
    assert last.with_name("last.ckpt.kept-1").exists()
    assert_close(dict(folder_reading.read(last)["state_dict"]), dict(expected), 0)


@pytest.mark.eager
def test_ranks_fall_back_together_when_one_finds_its_shard_torn():
    run_ranks(past_a_torn_shard, 2, join=False)


def evaluate_on_three(rank):
    small = ["device=cpu", "model.width=4", "strategy.backend=eager", "trainer.max_steps=5"]
    train("run", *small)
    torch.distributed.barrier()
    evaluated("run", "rows.csv", **{"data.batch_size": 7, "trainer.devices": 3})
    if rank == 0:
        metrics, predicted = json.loads(Path("result.json").read_text())["metrics"], rows("rows.csv")
        assert json.loads(Path("result.json").read_text())["steps"] == 5
        data = build.build_data(compose.load([])).read()["val"]
        assert [int(row["label"]) for row in predicted] == [label for _, label in data]
        hits = sum(row["label"] == row["prediction"] for row in predicted)
        assert metrics["val/accuracy"] == pytest.approx(hits / 360)
        assert metrics["val/loss"] == pytest.approx(summary("run")["metrics"]["val/loss"])


@pytest.mark.eager
def test_predictions_come_in_the_datas_order_and_agree_with_the_metrics():
    run_ranks(evaluate_on_three, 3, join=False)
