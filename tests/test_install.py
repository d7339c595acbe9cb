"""`scripts/install.py` with the real uv, on a small project whose index is a folder."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ddpx import DDPXError
from ddpx.cli.config import compose
from tests.harness import ROOT

PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "ddpx"
version = "1"

[project.optional-dependencies]
tpu = ["absent==1"]
text = ["present"]
dev = ["ddpx[text]", "missing>=2"]
"""
BACKEND = """
import shutil
def build_editable(folder, *args, **kwargs):
    open("builds", "a").write("x")
    return shutil.copy("ddpx-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def write_wheel(folder, name):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}_module.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


def test_an_extra_that_cannot_be_installed_is_named_and_harms_nothing(tmp_path):
    for name in ("scripts", "ddpx"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name, text in {"pyproject.toml": PROJECT, "backend.py": BACKEND, "constraints.txt": ""}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{tmp_path}']\n")
    write_wheel(tmp_path, "ddpx")
    write_wheel(tmp_path, "present")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv/bin/uv").symlink_to(Path(sys.executable).with_name("uv"))

    def install(*extras):
        command = [sys.executable, tmp_path / "scripts/install.py", *extras]
        environment = os.environ | {"UV_OFFLINE": "1"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
        return done.returncode, done.stderr

    status, printed = install("tpu?")
    assert status == 0 and "Could not install absent==1" in printed and "all but training on a TPU" in printed
    assert install("tpu?") == (0, "")
    status, printed = install("dev")
    assert status == 1 and "Could not install missing>=2," in printed
    assert install() == (0, "")
    subprocess.run([tmp_path / ".venv/bin/python", "-c", "import ddpx_module, present_module"], check=True)
    assert (tmp_path / "builds").read_text() == "x"

    write_wheel(tmp_path, "absent")
    assert install("tpu")[0] == 0
    (tmp_path / ".venv/ddpx-installing").touch()  # As a kill during an install leaves it.
    next(tmp_path.glob(".venv/lib/*/site-packages/absent_module.py")).unlink()
    assert install()[0] == 0
    subprocess.run([tmp_path / ".venv/bin/python", "-c", "import absent_module"], check=True)


@pytest.mark.parametrize(
    ("overrides", "extras"),
    [
        (["recipe=digits"], None),
        (["recipe=llm_fsdp"], "text"),
        (["recipe=mine.yaml"], "data text"),
        (["recipe=image_finetune"], "finetune"),
        (["model.pretrained=resnet18.a1_in1k"], "finetune"),
    ],
)
def test_scripts_train_installs_what_the_composed_recipe_needs(tmp_path, monkeypatch, overrides, extras):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("defaults: text_classify")
    Path("install.py").write_text("import sys; print(*sys.argv[1:], end='', file=open('asked', 'w'))")
    assert 'DDPX_INSTALLER="$root/scripts/install.py"' in (ROOT / "scripts/train").read_text()
    monkeypatch.setenv("DDPX_INSTALLER", "install.py")
    compose.load(overrides)
    assert (Path("asked").read_text() if Path("asked").exists() else None) == extras
    if extras:
        Path("install.py").write_text("raise SystemExit(1)")
        with pytest.raises(DDPXError, match="could not be installed"):
            compose.load(overrides)
