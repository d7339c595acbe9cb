"""Secrets reach the stores that need them, and no screen, file, checkpoint or tracker."""

# ruff: noqa: F811
import base64
import itertools
import json
import os
import subprocess
import sys
import types

import fsspec
import hydra
import pytest
import torch
from omegaconf import OmegaConf, open_dict

from ddpx import DDPXError, export, storage
from ddpx.checkpoint import reading, writing
from ddpx.cli import saved_job
from ddpx.cli.config import arguments, build, compose, hiding, recipe_files
from ddpx.cli.saved_run import SavedRun
from ddpx.errors import redacted
from ddpx.storage import secrets
from tests.cli.commands import TRAIN, rows, run
from tests.stores import options, web  # noqa: F401

pytestmark = pytest.mark.eager
MODULE = """
import logging, fsspec, lightning as L, torch

class Model(L.LightningModule):
    def __init__(self, url, token, password, db, fails=False):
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
task: {_target_: with_secrets.Model, url: null, token: '${storage_options.token}', fails: false,
  password: null, db: 'mysql://me:${task.password}@host'}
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
        ("sftp://me:p@ss@host/a", "sftp://<secret>@host/a"),
        ("ftp://me:two words@host/a", "ftp://<secret>@host/a"),
        ("postgresql+psycopg://me:p/as#s@host:1/db", "postgresql+psycopg://<secret>@host:1/db"),
        ("redis://:pw@host", "redis://<secret>@host"),
        ("HTTPS://token@host/file?sig", "HTTPS://<secret>@host/file?<secret>"),
        ("zip://a.txt::ftp://me:pw@host/b.zip", "zip://a.txt::ftp://<secret>@host/b.zip"),
        ("Cannot read az://box/a?sv=1&sig=b/c%3D: gone.", "Cannot read az://box/a?<secret>: gone."),
        *((same, same) for same in ("abfs://box@account/a", "hf://datasets/a@main/b?.csv", "s3://a/b:c@d")),
        *((same, same) for same in ("http://host:80/a", "http://[::1]:80/a@b", "/runs/what?a=b")),
    ],
)
def test_a_urls_secrets_are_hidden_and_come_back(text, shown):
    assert redacted(text) == str(DDPXError(text)) == secrets.unnumbered(secrets.hidden(text)) == shown
    assert secrets.revealed(secrets.hidden(secrets.hidden(text))) == text


def test_a_path_with_an_at_sign_is_kept_where_ddpx_opens_it_and_hidden_in_messages():
    assert secrets.hidden(url := "hdfs://host:8020/acc@1.ckpt") == url
    assert str(DDPXError("No mysql://bob:1234/xyz@host/db.")) == "No mysql://<secret>@host/db."


def composed(*given):
    recipe_files.register()
    with hydra.initialize_config_module(compose.MODULE, version_base="1.3"):
        return hydra.compose("config", list(map(arguments.as_override, given)), return_hydra_config=True)


def saved_of(config):
    """What Hydra and the run would save."""
    hydras = OmegaConf.to_yaml(config)
    with open_dict(config):
        del config.hydra, config.logger
    return hydras + str(resolved := compose.resolve(config).model_dump()), resolved


def test_a_password_may_hold_any_text():
    parts = ["12/", " ", "@", "?", "#", ":", "=", "'", '"', ",", "[", "{", "\\", "é"]
    for first, second in itertools.permutations(parts, 2):
        for scheme in ("mysql", "https"):
            url = f"{scheme}://bob:{first}MARKER{second}MARKER@host/a?key=MARKER{first}MARKER"
            assert "MARKER" not in (shown := secrets.hidden_settings(url)) + hiding.referring(url), url
            assert secrets.revealed(shown) == url
            os.environ["DDPX_SECRETS"] = "[]"


URL = "db://bob:MARKER@host/0"


@pytest.mark.parametrize(
    ("task", "argument", "expected"),
    [
        ("{a: MARKER, out: 'db://bob:${task.a}@host/${seed}'}", "", URL),
        ("{a: null, out: 'db://bob:${.a}@host/0'}", "task.a=MARKER", URL),
        ("{a: {}, out: 'db://bob:${task.a.b[0]}@host/0'}", "+task.a={b:[MARKER]}", URL),
        ("{a: MARKER}", "+task.out='db://bob:${oc.select:task.a,none}@host/0'", URL),
        ("{a: '${oc.env:HELD}', b: 'bob:${.a}', out: 'db://${task.b}@host/0'}", "", URL),
        ("{a: {x: MARKER}, b: x, out: 'db://bob:${task.a.${task.b}}@host/0'}", "", URL),
        ("{a: bob, b: host, out: 'db://${.a}:MARKER@${.b}/0'}", "", URL),
        ("{a: 'https://host/a', out: '${.a}?sig=MARKER'}", "", "https://host/a?sig=MARKER"),
        ("{a: MARKER, b: 'db://${oc.env:UNSET,x}:${.a}@host', out: 'is ${.a}'}", "", "is MARKER"),
        ("{out: MARKER}", "storage_options.key=${task.out}", "MARKER"),
        ("{out: {key: MARKER, pin: 12}, storage_options: '${.out}'}", "", {"key": "MARKER", "pin": 12}),
        ("{storage_options: {a: '${oc.env:HELD}'}, out: '${.storage_options.a}'}", "", "MARKER"),
    ],
)
def test_a_key_that_a_secret_is_taken_from_is_a_secret(tmp_path, monkeypatch, task, argument, expected):
    monkeypatch.setenv("HELD", "MARKER")
    (recipe := tmp_path / "mine.yaml").write_text(f"task: {{_target_: builtins.dict, {task[1:]}")
    saved, values = saved_of(composed(f"recipe={recipe}", *argument.split()))
    assert "MARKER" not in saved and values["seed"] == 0
    given = {name: secrets.revealed(each, f"task.{name}") for name, each in values["task"].items()}
    assert given["out"] == expected
    if task.startswith("{a: MARKER, out"):  # It is too short to be searched for in text.
        assert "MARKER" not in str(secrets.removed(given))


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
        ("init_from=ftp://me:12/MARKER 2@host/a", "ftp://me:12/MARKER 2@host/a"),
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
    config = composed("storage_options.key=MARKER", "+hydra.job.env_set.DB=mysql://me:MARKER@host/db")
    assert config.hydra.job.env_set.DB == "mysql://me:MARKER@host/db"
    assert "MARKER" not in f"{config.hydra.job.override_dirname}{config.storage_options.key}"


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


def test_a_sweep_hides_a_key_that_only_one_of_its_recipes_takes_a_secret_from(tmp_path):
    (tmp_path / "plain.yaml").write_text("task: {_target_: mine.Model, a: null}")
    (tmp_path / "db.yaml").write_text("task: {_target_: mine.Model, a: null, b: 'db://me:${.a}@host'}")
    # The seed is refused, so no job starts.
    sweep = ["-m", "recipe=plain.yaml,db.yaml", "task.a=MARKER1,MARKER2", "seed=-1", "hydra.sweep.dir=out"]
    printed = run(*TRAIN, *sweep, cwd=tmp_path, status=1)
    assert len(rows(tmp_path / "out/results.csv")) == 4
    written = [each.read_text() for each in tmp_path.glob("out/**/*") if each.is_file()]
    assert "MARKER" not in "".join([printed, *written])


@pytest.fixture
def planted(options, web, tmp_path):
    """A job with a marker in each kind of secret, a way to run commands, and a search of what they left."""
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

    job = [f"--config-dir={inputs.parent}", f"recipe={inputs}/recipe.yaml", "+account=mine", url, *keys[1:]]
    job += ["task.password=MARKER"]

    def search(run_dir, *expected):
        written = [each for each in work.rglob("*") if each.is_file()] + storage.at(run_dir, options).files()
        assert {each.name for each in written} >= {"hparams.yaml", "best.ckpt", "multirun.yaml", *expected}
        assert [str(each) for each in written if b"MARKER" in each.read_bytes()] == []
        assert "MARKER" not in json.dumps(printed)

    return types.SimpleNamespace(
        job=job, url=url, keys=keys, work=work, printed=printed, command=command, search=search
    )


def test_a_sweep_and_its_job_leave_no_marker(planted):
    sweep = ["-m", *planted.job, "hydra.sweep.dir=sweep", "logger=tensorboard", "run_dir=s3://bucket/quick"]
    planted.command(*TRAIN, *sweep)
    assert rows(planted.work / "sweep/results.csv")[0]["x"] == "3.0"
    planted.search("s3://bucket/quick", "libraries.log", "last.ckpt")


@pytest.mark.slow
def test_submitit_a_failure_and_mlflow_leave_no_marker_and_the_run_goes_on_given_the_secrets_again(
    planted, monkeypatch, capsys
):
    job, url, keys, work, printed, command, search = vars(planted).values()
    sweep = ["-m", *job, "hydra/launcher=local", "hydra.sweep.dir=sweep", "task.fails=false,true"]
    command(*TRAIN, *sweep, "run_dir=s3://bucket/secret", status=1)
    done, failed = rows(work / "sweep/results.csv")
    assert done["x"] == "3.0" and "/x?<secret> is bad" in failed["status"]
    resumed = ["run_dir=s3://bucket/secret/0", "resume=auto", "trainer.max_epochs=2"]
    assert "Finished at step 2" in command(*TRAIN, *job, *resumed, "logger=[tensorboard,mlflow]")
    assert "Resuming from" in printed[-1] and "Changed since" not in printed[-1]

    evaluating = [sys.executable, "-m", "ddpx.evaluate", "run=s3://bucket/secret/0", *keys]
    assert "x=3.0000" in command(*evaluating, url, "task.token=none", "task.password=MARKER", "task.db=none")
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setenv("FSSPEC_S3", "{}")
    assert export.main(["run=s3://bucket/secret/0", f"to={work}/model", *keys]) == 0
    printed += capsys.readouterr()
    monkeypatch.syspath_prepend(work)
    with pytest.raises(DDPXError, match=r"lacks its secret.* Give task.url again"):
        build.build_task(saved_job.config_of(SavedRun.find("s3://bucket/secret/0", None), {}), None)

    search("s3://bucket/secret", "m.db", "libraries.log", "evaluation.json")
