"""The wheel: what it holds, and that it runs the main job away from the checkout."""

import json
import re
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from ddpx.cli.folder.run_folder import RunFolder
from tests.cli.commands import rows, run, summary
from tests.harness import FORMAT_1, assert_holds_every_key
from tests.recipes.chat_model import write_chat_model

ROOT = Path(__file__).parents[1]
PLACES = {"ddpx": "ddpx", "conf": "ddpx/conf", "recipes": "ddpx/recipes"}
UV = (sys.executable, "-m", "uv")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PLACES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "LICENSE", "README.md"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, source)
    run(*UV, "build", "--wheel", "--offline", "--no-build-isolation", "--python", sys.executable, cwd=source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file_under_one_name(wheel):
    expected = {
        f"{place}/{file.relative_to(ROOT / name)}"
        for name, place in PLACES.items()
        for file in (ROOT / name).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }
    held = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in held if ".dist-info/" not in name} == expected
    assert {"ddpx/py.typed", "ddpx/conf/recipe/digits.yaml"} <= held
    assert any(name.endswith("/LICENSE") for name in held)


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    venv = (work := tmp_path_factory.mktemp("installed")) / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=work)
    run(*UV, "pip", "install", "--offline", "--no-deps", "--python", venv / "bin/python", wheel, cwd=work)
    # Borrow the 7 GB of dependencies. The checkout's editable install does not come with them.
    next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    where = run(venv / "bin/python", "-c", "import ddpx.recipes as r; print(r.__file__)", cwd=work)
    assert where.startswith(str(venv))
    return venv


def test_the_installed_command_trains_the_default_recipe(venv, tmp_path):
    (work := tmp_path / "my work").mkdir()
    printed = run(venv / "bin/ddpx-train", "device=cpu", cwd=work)

    (folder,) = work.glob("outputs/*/*")
    result = summary(folder)
    assert (result["format_version"], result["device"], result["world_size"]) == (1, "cpu", 2)
    assert result["metrics"]["val/accuracy"] >= 0.97
    assert_holds_every_key(result, RunFolder(FORMAT_1).read_summary())
    assert torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"] == result["steps"]
    assert float(rows(folder / "metrics.csv")[-1]["val/accuracy"]) == result["metrics"]["val/accuracy"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["devices"] == 2
    for noise in ("Warning", "WARNING", "Gloo", "GPU available", "GLOBAL_RANK", "Validation"):
        assert noise not in printed


WITHOUT_DDPX = """
import sys; sys.modules.update(ddpx=None, torch_xla=None)
import json, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("manual-model")
tokenizer = transformers.AutoTokenizer.from_pretrained("manual-model")
row = json.loads(open("chats.jsonl").readline())
messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
answer = len(row["completion"].encode()) + 1
logits = model(tokens).logits[0, -answer - 1 : -1]
print(torch.nn.functional.cross_entropy(logits, tokens[0, -answer:]).item())
"""


BRIEFLY = " trainer.devices=1 trainer.limit_train_batches=16"


@pytest.mark.parametrize(
    "more", [pytest.param(BRIEFLY, id="briefly"), pytest.param("", marks=pytest.mark.slow, id="as written")]
)
def test_the_manuals_five_commands_lead_to_a_model_that_loads_without_ddpx(venv, tmp_path, more):
    write_chat_model(tmp_path / "tiny")
    page = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)[0]
    install, *commands = filter(
        None, page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny").splitlines()
    )
    assert install.startswith("pip install") and len(commands) == 4
    commands[1] += more
    for command in commands:
        run("bash", "-c", command.replace("python", str(venv / "bin/python"), 1), cwd=tmp_path)
    result, evaluated = (
        summary(tmp_path / "manual"),
        json.loads((tmp_path / "manual/evaluation.json").read_text()),
    )
    assert evaluated["metrics"]["val/loss"] == pytest.approx(result["metrics"]["val/loss"], rel=1e-6)
    assert [graph["name"] for graph in result["report"]["graphs"]].count("training step") == 1
    assert result["report"]["replayed_share"] > 0.5
    first = json.loads((tmp_path / "losses.jsonl").read_text().splitlines()[0])
    printed = run(sys.executable, "-c", WITHOUT_DDPX, cwd=tmp_path, env={"USE_TORCH_XLA": "0"})
    assert float(printed.split()[-1]) == pytest.approx(first["loss"], rel=1e-5)


@pytest.mark.parametrize("script", ["train", "test"])
def test_an_unsupported_python_gets_one_sentence(tmp_path, script):
    printed = run(ROOT / "scripts" / script, cwd=tmp_path, env={"PYTHON": shutil.which("false")}, status=1)
    assert printed.startswith("ddpx needs Python 3.11 to 3.13") and printed.count("\n") == 1
