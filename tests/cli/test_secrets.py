"""Secrets reach the stores that need them, and no screen, file, checkpoint or tracker."""

# ruff: noqa: F811
import base64
import json
import subprocess
import sys

import fsspec
import hydra
import pytest
import torch

from ddpx import DDPXError, evaluate, export, storage
from ddpx.checkpoint import reading, writing
from ddpx.cli.config import arguments, build, compose, recipe_files
from ddpx.cli.saved_run import SavedRun
from ddpx.errors import redacted
from ddpx.storage import secrets
from tests.cli.commands import TRAIN, rows, run
from tests.stores import options, web  # noqa: F401

pytestmark = pytest.mark.eager
MODULE = """
import logging, fsspec, lightning as L, torch

class Model(L.LightningModule):
    def __init__(self, url, token, fails=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(1, 1)
        print("Reading", url, "with", token)
        logging.getLogger("py.warnings").warning(url)
        self.x = torch.tensor([[float(fsspec.filesystem("http").cat_file(url))]])
        if fails:
            raise ValueError(f"{url} is bad")

    def training_step(self, x):
        return self.net(x).square().mean()

    def validation_step(self, x):
        self.log("x", x.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.x)

    val_dataloader = train_dataloader
"""
RECIPE = """
task: {_target_: with_secrets.Model, url: null, token: '${storage_options.token}', fails: false}
metric: {name: x}
storage_options: {token: MARKER-in-a-recipe}
strategy: {backend: eager}
trainer: {devices: 1}
"""


@pytest.fixture(autouse=True)
def no_secrets_yet(monkeypatch):
    monkeypatch.setenv("DDPX_SECRETS", "[]")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p@ss@host/a@b", "sftp://<secret>@host/a@b"),
        ("postgresql+psycopg://me:p/a?s#s@host:1/db", "postgresql+psycopg://<secret>@host:1/db"),
        ("redis://:pw@host", "redis://<secret>@host"),
        ("HTTPS://token@host/file?sig", "HTTPS://<secret>@host/file?<secret>"),
        ("zip://a.txt::ftp://me:pw@host/b.zip", "zip://a.txt::ftp://<secret>@host/b.zip"),
        ("Cannot read az://box/a?sv=1&sig=b/c%3D: gone.", "Cannot read az://box/a?<secret>: gone."),
        *((same, same) for same in ("abfs://box@account/a", "hf://datasets/a@main/b?.csv", "s3://a/b:c@d")),
        *((same, same) for same in ("http://host:80/a@b", "http://[::1]:80/a@b", "/runs/what?a=b")),
    ],
)
def test_a_urls_secrets_are_hidden_and_come_back(text, shown):
    assert redacted(text) == str(DDPXError(text)) == secrets.unnumbered(secrets.hidden(text)) == shown
    assert secrets.revealed(secrets.hidden(secrets.hidden(text))) == text


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("storage_options.secret=MARKER+/=", "MARKER+/="),
        ("storage_options.pin=12345678", 12345678),
        ("storage_options.anon=true", True),
        ("storage_options.client_kwargs={a:MARKER,b:[MARKER2]}", {"a": "MARKER", "b": ["MARKER2"]}),
        ("+task.storage_options={a:'MARKER\\'s'}", {"a": "MARKER's"}),
        ("storage_options.key=${oc.env:HELD}", "MARKER"),
        ("init_from=ftp://me:MARKER,2@host/a", "ftp://me:MARKER,2@host/a"),
        ("init_from=https://host/a?b=MARKER&c=d", "https://host/a?b=MARKER&c=d"),
        ("init_from='ftp://me:MARKER@host/${seed}'", "ftp://me:MARKER@host/0"),
        ("init_from=ftp://me:${oc.env:HELD}@host/a", "ftp://me:MARKER@host/a"),
        ("init_from='az://box/a?sig=${oc.env:HELD}'", "az://box/a?sig=MARKER"),
        ("init_from=${oc.env:UNSET,'ftp://me:MARKER@host/a'}", "ftp://me:MARKER@host/a"),
        (
            "+task.urls=[ftp://a:MARKER@one,ftp://a:MARKER2@two]",
            ["ftp://a:MARKER@one", "ftp://a:MARKER2@two"],
        ),
    ],
)
def test_hydra_and_the_config_see_no_secret_however_it_is_written(monkeypatch, argument, value):
    monkeypatch.setenv("HELD", "MARKER")
    config = compose.load([argument, "task._target_=mine.Model"])
    found = config.model_dump() | {"storage_options": config.storage_options}
    assert "MARKER" not in f"{arguments.as_override(argument)}{found}"
    for name in argument.partition("=")[0].lstrip("+").split("."):
        found = found[name]
    assert secrets.revealed(found) == value


def test_of_hydras_own_keys_only_a_plugins_get_a_secret():
    recipe_files.register()
    given = ["storage_options.key=MARKER", "+hydra.job.env_set.DB=mysql://me:MARKER@host/db"]
    with hydra.initialize_config_module(compose.MODULE, version_base="1.3"):
        composed = hydra.compose("config", list(map(arguments.as_override, given)), return_hydra_config=True)
    assert composed.hydra.job.env_set.DB == "mysql://me:MARKER@host/db"
    assert "MARKER" not in f"{composed.hydra.job.override_dirname}{composed.storage_options.key}"


def test_a_long_list_of_signed_urls_reaches_another_process():
    urls = [f"https://host/{index}?signature={index:0900}" for index in range(300)]
    shown = f"from ddpx.storage import secrets; print(secrets.revealed({secrets.hidden(urls)[-1]!r}))"
    assert subprocess.check_output([sys.executable, "-c", shown], text=True, timeout=100).strip() == urls[-1]


def test_a_mark_from_another_command_is_not_taken_for_one_of_this_commands_secrets():
    config = compose.load(["storage_options.key=first", "init_from='ftp://<secret1>@127.0.0.1:1/a'"])
    with pytest.raises(DDPXError, match="lacks its secret"):
        storage.at(config.init_from)


def test_a_callbacks_urls_are_saved_without_their_password_and_get_it_back(web, tmp_path):
    storage.at(url := f"http://me:MARKER@{web.host}/run")
    state = {"saver": {"dirpath": url, "best_k_models": {f"{url}/1.ckpt": torch.ones(())}}}
    writing.write({"callbacks": state}, tmp_path / "a.ckpt")
    assert b"MARKER" not in (tmp_path / "a.ckpt").read_bytes()
    assert reading.read(tmp_path / "a.ckpt")["callbacks"] == state


def test_a_job_and_a_sweep_leave_no_marker_and_the_run_goes_on_given_the_secrets_again(
    options, web, tmp_path, monkeypatch, capsys
):
    (inputs := tmp_path / "inputs/account").mkdir(parents=True)
    (inputs / "mine.yaml").write_text("# @package _global_\nstorage_options: {key: MARKER-in-an-option}")
    (inputs / "recipe.yaml").write_text(RECIPE)
    (work := tmp_path / "work").mkdir()
    (work / "with_secrets.py").write_text(MODULE)
    password = "Basic " + base64.b64encode(b"me:MARKER-password").decode()
    web.files["/x?signature=MARKER-query"] = b"3"
    web.fault = lambda request: None if request.headers["Authorization"] == password else 401
    url = f"task.url=http://me:MARKER-password@{web.host}/x?signature=MARKER-query"
    keys = [
        f"storage_options.{key}={value}" for key, value in (options | {"secret": "MARKER-option"}).items()
    ]
    variables = {
        "MLFLOW_TRACKING_URI": "sqlite:///m.db?password=MARKER-tracker",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    printed = []

    def command(*words, **settings):
        printed.append(run(*words, cwd=work, env=variables, **settings))
        return printed[-1]

    # A sweep, whose first job is then resumed alone.
    job = [f"--config-dir={inputs.parent}", f"recipe={inputs}/recipe.yaml", "+account=mine", url, *keys[1:]]
    sweep = ["-m", *job, "hydra/launcher=local", "hydra.sweep.dir=sweep", "task.fails=false,true"]
    command(*TRAIN, *sweep, "run_dir=s3://bucket/secret", status=1)
    done, failed = rows(work / "sweep/results.csv")
    assert done["x"] == "3.0" and "/x?<secret> is bad" in failed["status"]
    resumed = ["run_dir=s3://bucket/secret/0", "resume=auto", "trainer.max_epochs=2"]
    assert "Finished at step 2" in command(*TRAIN, *job, *resumed, "logger=[tensorboard,mlflow]")
    assert "Resuming from" in printed[-1] and "Changed since" not in printed[-1]

    evaluating = [sys.executable, "-m", "ddpx.evaluate", "run=s3://bucket/secret/0", *keys]
    assert "x=3.0000" in command(*evaluating, url, "task.token=none")
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setenv("FSSPEC_S3", "{}")
    assert export.main(["run=s3://bucket/secret/0", f"to={work}/model", *keys]) == 0
    printed += capsys.readouterr()
    monkeypatch.syspath_prepend(work)
    with pytest.raises(DDPXError, match=r"lacks its secret.* Give task.url again"):
        build.build_task(evaluate._config(SavedRun.find("s3://bucket/secret/0", None), {}), None)

    written = [each for each in work.rglob("*") if each.is_file()]
    written += storage.at("s3://bucket/secret", options).files()
    names = {each.name for each in written}
    assert names >= {"m.db", "hparams.yaml", "best.ckpt", "multirun.yaml", "libraries.log", "evaluation.json"}
    assert [str(each) for each in written if b"MARKER" in each.read_bytes()] == []
    assert "MARKER" not in json.dumps(printed)
