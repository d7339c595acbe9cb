"""The choice of device, replicas and run folder, with the hardware's discovery faked."""

import os

import hydra
import pytest

from ddpx import DDPXError
from ddpx.backends.xla.devices import tpu
from ddpx.cli.config import compose, placement, recipe_files
from ddpx.host import hardware


def settle(*overrides):
    recipe_files.register()
    with hydra.initialize_config_module(compose.MODULE, version_base="1.3"):
        composed = hydra.compose("config", list(overrides))
    rehearsal = placement.rehearse(composed, overrides)
    return rehearsal, placement.place(compose.resolve(composed))


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "tpu_chips", lambda: 0)
    monkeypatch.setattr(hardware, "gpus", lambda: 0)


@pytest.fixture
def torchrun(monkeypatch):
    def start(run_id="none", local=2, world=2, attempt=0, rank=0):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", run_id)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
        monkeypatch.setenv("WORLD_SIZE", str(world))
        monkeypatch.setenv(
            "TORCHELASTIC_ERROR_FILE", f"/logs/{run_id}_x1/attempt_{attempt}/{rank}/error.json"
        )

    return start


def test_the_tpu_recipe_rehearses_without_a_tpu_and_the_command_line_wins():
    rehearsal, config = settle("recipe=resnet_tpu", "data.batch_size=5")
    assert rehearsal
    assert (config.device, config.trainer.devices, config.trainer.max_steps) == ("cpu", 2, 4)
    assert (config.model["name"], config.trainer.precision) == ("resnet50", "bf16-mixed")
    assert config.data["batch_size"] == 5


def test_naming_a_device_runs_the_whole_recipe():
    rehearsal, config = settle("recipe=resnet_tpu", "device=cpu")
    assert not rehearsal
    assert (config.trainer.max_steps, config.trainer.max_epochs, config.data["batch_size"]) == (-1, 90, 128)


def test_the_tpu_recipe_takes_every_chip_of_the_slice(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(tpu, "pod", lambda: tpu.Pod(("127.0.0.1", "127.0.0.2"), this_host=1))
    monkeypatch.setattr(hardware, "tpu_chips", lambda: 8)
    monkeypatch.setattr(hardware, "has_libtpu", lambda: True)
    monkeypatch.setattr(hardware, "choose_device", lambda requested: "tpu")
    rehearsal, config = settle("recipe=resnet_tpu")
    assert (rehearsal, config.device, config.trainer.devices) == (False, "tpu", 8)
    assert (config.trainer.num_nodes, os.environ["NODE_RANK"]) == (2, "1")
    with pytest.raises(DDPXError, match="this TPU slice has 2 hosts"):
        settle("trainer.num_nodes=1")


def test_eager_ddp_takes_the_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: 4)
    config = settle("strategy=ddp")[1]
    assert (config.device, config.trainer.devices) == ("gpu", 4)
    with pytest.raises(DDPXError, match="this host has 4 GPUs"):
        settle("strategy=ddp", "trainer.devices=5")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe=resnet_tpu device=tpu", "no TPU"),
        ("strategy=ddp device=gpu", "no GPU"),
        ("strategy=ddp device=tpu", "cannot use a TPU"),
        ("strategy=zero strategy.zero_group_size=2 trainer.devices=3", "does not divide 3 replicas"),
    ],
)
def test_what_the_host_cannot_do_is_refused(overrides, message):
    with pytest.raises(DDPXError, match=message):
        settle(*overrides.split())


def test_torchrun_sets_the_layout(torchrun):
    torchrun(local=3, world=6)
    trainer = settle()[1].trainer
    assert (trainer.devices, trainer.num_nodes) == (3, 2)
    with pytest.raises(DDPXError, match="launcher started 3"):
        settle("trainer.devices=2")


def test_torchruns_ranks_and_restarts_share_a_folder(torchrun):
    torchrun()
    first = placement.run_name()
    torchrun(attempt=1, rank=1)
    assert placement.run_name() == first
    torchrun(run_id="../night run", world=4)
    assert placement.run_name() == "torchrun-.._night_run"
    torchrun(world=4)
    with pytest.raises(DDPXError, match="--rdzv-id"):
        placement.run_name()


@pytest.mark.parametrize(
    ("local", "overrides", "layout"),
    [
        ({}, [], (1, 4, "3")),
        ({}, ["trainer.devices=2"], (2, 4, "3")),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, [], (2, 2, "1")),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, [], None),
        ({"LOCAL_RANK": "3"}, [], None),
    ],
)
def test_variables_set_by_hand_give_the_layout_or_are_refused(monkeypatch, local, overrides, layout):
    given = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    monkeypatch.setattr(os, "environ", given | local)
    if layout is None:
        with pytest.raises(DDPXError, match="both LOCAL_RANK and LOCAL_WORLD_SIZE"):
            settle(*overrides)
    else:
        trainer = settle(*overrides)[1].trainer
        assert (trainer.devices, trainer.num_nodes, os.environ["NODE_RANK"]) == layout
