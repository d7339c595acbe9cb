"""The manual's examples run, its links lead somewhere, and its tables keep up with the code."""

import dataclasses
import json
import re
import shlex
import tomllib

import pytest

from ddpx.cli.config.compose import load
from ddpx.lightning.options import StrategyOptions
from tests.harness import ROOT
from tests.manual.examples import PAGES, find, run_in_order
from tests.stores import options  # noqa: F401

IN_CI = {"docs/quick-start.md", "docs/plain-pytorch.md", "docs/reference/api.md"}
# Their examples are models to copy, so ddpx must find nothing in them to warn of.
WITHOUT_NOTICES = {"docs/plain-pytorch.md", "docs/reference/api.md"}


def name(page):
    return str(page.relative_to(ROOT))


def sessions():
    """Each page's examples that can run here, and a skipped case for each reason why others cannot."""
    for page in PAGES:
        examples = find(page)
        for obstacle in dict.fromkeys(example.obstacle for example in examples):
            marks = [] if name(page) in IN_CI else [pytest.mark.slow]
            yield pytest.param(
                name(page),
                [example for example in examples if example.obstacle == obstacle],
                marks=[pytest.mark.skip(f"A command in the manual: {obstacle}")] if obstacle else marks,
                id=name(page),
            )


def commands(pattern):
    """What follows `pattern` in each command that has it."""
    texts = (example.text for page in PAGES for example in find(page) if example.kind == "command")
    found = [match[1] for text in texts if (match := re.search(f"{pattern}(.*)", text))]
    assert found
    return found


@pytest.mark.parametrize(("page", "examples"), list(sessions()))
def test_the_examples_run(request, tmp_path, page, examples):
    has_store = any("s3://" in example.text for example in examples)
    store = {"FSSPEC_S3": json.dumps(request.getfixturevalue("options"))} if has_store else {}
    printed = run_in_order(examples, tmp_path, store)
    assert page not in WITHOUT_NOTICES or "ddpx:" not in printed


def test_training_commands_have_valid_configs_whatever_hardware_they_need():
    for arguments in commands(r"-m ddpx\.train"):
        # Sweeps, Hydra's own flags and a page's own recipe file need the real command.
        if not re.search(r" -|\.yaml", arguments):
            load(shlex.split(arguments))


def test_benchmark_commands_have_valid_arguments():
    from benchmarks.__main__ import _parse

    for arguments in commands("scripts/bench(?! --device gpu)"):
        _parse(shlex.split(arguments))


def test_install_commands_name_real_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for listed in commands(r"pip install '\.\["):
        assert set(listed.removesuffix("]'").split(",")) <= extras.keys()


def test_the_reference_lists_every_option_of_the_strategy():
    table = (ROOT / "docs/reference/strategy.md").read_text().split("## Options")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(StrategyOptions))


def links(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield ((page.parent / target).resolve() if target else page), heading


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_to_files_and_headings(page):
    for linked, heading in links(page):
        assert linked.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]


@pytest.mark.parametrize("folder", ["docs", "docs/reference"])
def test_the_index_links_to_every_page(folder):
    index = ROOT / folder / "README.md"
    assert set(index.parent.glob("*.md")) - {linked for linked, _ in links(index)} == {index}


def test_the_pages_that_the_code_names_exist():
    folders = ("ddpx", "recipes", "benchmarks", "scripts", "tests")
    source = "".join(file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", source))
    assert named and not [page for page in named if not (ROOT / page).exists()]
