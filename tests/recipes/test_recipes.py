"""Every shipped recipe, found by glob, and the parts that they share."""

from pathlib import Path

import pytest
import torch
from ddpx.recipes import models, schedules
from ddpx.recipes.arrays import Digits
from ddpx.recipes.data import DrawSampler
from lightning import Trainer

from ddpx.cli.config import build
from ddpx.cli.config.compose import load

RECIPES = sorted(file.stem for file in (Path(__file__).parents[2] / "conf/recipe").glob("*.yaml"))


def built(*overrides, replicas=1):
    config = load(overrides)
    data = build.build_data(config)
    return build.build_task(config, data, replicas), data


def attach(task, data, **options):
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **options)
    trainer.datamodule, task.trainer, data.trainer = data, trainer, trainer
    data.setup("fit")


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_a_recipe_takes_a_step_with_no_data_on_disk(recipe, tiny_lm):
    is_text = "tokenizer" in load([f"recipe={recipe}"]).data
    offline = [f"model.name='{tiny_lm}'", "data.sequence_length=128"] if is_text else []
    if "pretrained" in load([f"recipe={recipe}"]).model:
        offline = ["model=convnet", "data.image_size=8", "data.cutmix=1"]
    task, data = built(f"recipe={recipe}", "data.batch_size=2", *offline)
    task.configure_model()
    assert all(module.training for module in task.modules())
    loss = task.training_step(data.example_batch(), 0)
    assert loss.isfinite() and loss.requires_grad


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "inception_v3", "vit_b_32"])
def test_a_torchvision_model_takes_small_grey_images(name):
    with torch.device("meta"):
        model = models.torchvision_classifier(spec=Digits.spec, name=name)
        assert model(torch.zeros(2, 1, 8, 8)).shape == (2, 10)


def test_the_imagenet_schedule_is_torchvisions_scaled_and_warmed_up():
    task, data = built(
        "recipe=resnet_tpu", "model=convnet", "data.image_size=4", "data.num_workers=0", replicas=8
    )
    attach(task, data, max_epochs=90, limit_train_batches=10)
    scheduler = task.configure_optimizers()["lr_scheduler"]["scheduler"]
    rates = [
        scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step) for step in (0, 49, 299, 300, 599, 600, 899)
    ]
    assert rates == pytest.approx([0.008, 0.4, 0.4, 0.04, 0.04, 0.004, 0.004])


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "accumulate_grad_batches": 7},
        {"max_epochs": 3, "limit_train_batches": 0.5},
        {"max_epochs": 3, "max_steps": 50},
        {"max_epochs": -1, "max_steps": 500},
    ],
)
def test_the_schedule_is_as_long_as_lightning_says_the_run_is(options):
    task, data = built()
    attach(task, data, **options)
    length = task._run_length()
    task.trainer.strategy.connect(task)
    task.trainer._data_connector.attach_data(task, datamodule=data)
    assert length == task.trainer.estimated_stepping_batches


def test_cosine_warms_up_and_ends_at_zero():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    factor = schedules.cosine(optimizer, total_steps=100, warmup=0.2).lr_lambdas[0]
    assert [factor(step) for step in (0, 19, 60, 100, 120)] == pytest.approx([0.05, 1, 0.5, 0, 0])


def test_replicas_share_an_epoch_without_overlap_and_each_epoch_differs():
    samplers = [DrawSampler(range(11), num_replicas=3, rank=rank, drop_last=True) for rank in range(3)]
    dealt = [[draw.row for draw in sampler] for sampler in samplers]
    assert [len(share) for share in dealt] == [3, 3, 3] and len(
        {row for share in dealt for row in share}
    ) == 9
    samplers[0].set_epoch(1)
    assert [draw.row for draw in samplers[0]] != dealt[0]


def test_a_sampler_resumes_within_its_epoch_only():
    sampler = DrawSampler(range(10), num_replicas=2, rank=1, drop_last=True)
    first = iter(sampler)
    next(first)
    state, resumed = first.state_dict(), iter(sampler)
    resumed.load_state_dict(state)
    assert list(resumed) == list(first)
    sampler.set_epoch(1)
    later = iter(sampler)
    later.load_state_dict(state)
    assert list(later) == list(sampler)


def test_top1_and_top5_count_the_right_samples(monkeypatch):
    task, logged = built()[0], {}
    monkeypatch.setattr(task, "forward", lambda images: -torch.arange(10.0).expand(4, 10))
    monkeypatch.setattr(task, "log", lambda name, value, **options: logged.update({name: value}))
    task.validation_step((None, torch.tensor([0, 1, 4, 5])), 0)
    assert (logged["val/accuracy"], logged["val/top5"]) == (0.25, 0.75)
