"""Where torch_xla is not installed, and how ddpx comes to be installed there."""

import site
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.commands import run, summary
from tests.harness import ROOT

REFUSED = """
import sys, ddpx, lightning
for ask in (ddpx.init, ddpx.DDPXStrategy):
    try:
        ask(backend="xla")
    except ddpx.DDPXError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_xla"),
    [
        ("linux", "x86_64", "3.12", True),
        ("linux", "x86_64", "3.13", True),
        ("linux", "x86_64", "3.14", False),
        ("linux", "aarch64", "3.12", False),
        ("darwin", "arm64", "3.12", False),
        ("darwin", "x86_64", "3.12", False),
    ],
)
def test_the_xla_stack_is_asked_for_only_where_it_works(system, machine, python, has_xla):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    place = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    asked = [each for each in listed if each.marker is None or each.marker.evaluate(place)]
    assert ("torch_xla" in [each.name for each in asked]) == has_xla
    assert all("2.14.1" in each.specifier for each in asked if each.name == "torch") != has_xla


def test_ddpx_is_added_to_an_environment_with_no_torch_xla_and_trains_there(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    packages, python = next(tmp_path.glob("venv/lib/*/site-packages")), tmp_path / "venv/bin/python"
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not entry.name.startswith(("torch_xla", "_XLAC", "ddpx", "__editable__", "transformers")):
            (packages / entry.name).symlink_to(entry)

    run(python, ROOT / "scripts/add_eager.py", "--no-index", "--no-build-isolation", cwd=tmp_path)
    (installed,) = metadata.distributions(name="ddpx", path=[str(packages)])
    assert not [each for each in installed.requires if "torch_xla" in each or "torch==" in each]
    assert (packages / "torch").is_symlink()

    printed = run(python, "-c", REFUSED, cwd=tmp_path)
    assert printed.count("needs torch_xla, which is not installed. The native back end needs none") == 2
    train = [python, "-m", "ddpx.train", "trainer.max_epochs=3", "hydra.run.dir=run"]
    printed = run(*train, "strategy=zero", cwd=tmp_path)
    assert printed.count("using its native back end, since torch_xla is not installed") == 1
    result = summary(tmp_path / "run")
    assert result["metrics"]["val/accuracy"] > 0.8 and result["report"]["replayed_share"] > 0.5
