"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from ddpx.membership.identity import free_port
from tests.harness import ROOT
from tests.lightning.test_launching import started

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plain-pytorch.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["launch", "torchrun"])
def test_the_plain_pytorch_examples_run(tmp_path, example):
    (tmp_path / "script.py").write_text(example)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with started(tmp_path, *(torchrun if "torchrun" in example else []), "script.py") as process:
        assert process.wait(200) == 0
    assert "ddpx:" not in (tmp_path / "output").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
