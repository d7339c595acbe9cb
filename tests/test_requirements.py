"""pyproject.toml asks for all that the source imports, and for no release that is known to be harmful."""

import ast
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported(folder):
    """By a statement, or by the `require` that names an extra."""
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require":
                yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def test_every_package_that_the_source_imports_is_declared():
    extras = [
        each for name, listed in PROJECT["optional-dependencies"].items() if name != "dev" for each in listed
    ]
    declared = {canonicalize_name(Requirement(each).name) for each in [*PROJECT["dependencies"], *extras]}
    # `mlflow` and the like come under another name, which only an installed package tells.
    providers = metadata.packages_distributions()
    modules = {name.partition(".")[0] for folder in ("ddpx", "recipes") for name in imported(folder)}
    undeclared = [
        module
        for module in modules - {"ddpx", *sys.stdlib_module_names}
        if declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    ]
    assert not undeclared


def test_the_releases_of_lightning_that_stole_credentials_are_shut_out():
    wanted = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}
    for name in ("lightning", "pytorch-lightning"):
        assert list(wanted[name].filter(["2.6.1", "2.6.2", "2.6.3", "2.6.6"])) == ["2.6.1", "2.6.6"]
