import re
from importlib import metadata

import pytest

from ddpx import check
from ddpx.checking import suite
from ddpx.collectives.channel import Channel
from tests.harness import run_ranks

run_suite = suite.run


def results(output):
    return dict(re.findall(r"^\| (.+?) +\| (pass|FAIL|not run) +\|", output, re.MULTILINE))


def test_everything_passes_on_the_cpu(capsys):
    status = check.main(["--device", "cpu"])
    output = capsys.readouterr().out
    assert results(output) == dict.fromkeys(
        ["torch", "torch_xla", "lightning", *suite.checks("xla")], "pass"
    ), output
    assert status == 0 and "2 x CPU" in output


def with_broken_collective(rank, folder, names, crashes):
    def reduce_scatter(self, description, tensor, result, op):
        if crashes:
            raise RuntimeError("the link is down")
        result.copy_(tensor[rank])

    Channel.reduce_scatter = reduce_scatter
    run_suite(rank, folder, names)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_broken_collective_fails_its_rows(capsys, monkeypatch, crashes):
    def launch(function, arguments, *_, **__):  # On ranks that start sooner.
        try:
            run_ranks(with_broken_collective, 2, *arguments, crashes)
        except AssertionError as error:
            raise RuntimeError(error) from error

    monkeypatch.setattr("ddpx.launch", launch, raising=False)
    status = check.main(["--device", "cpu"])
    found = results(capsys.readouterr().out)
    assert status == 1 and found["all_gather"] == "pass" and found["reduce_scatter"] == "FAIL"
    assert (found["replay"], found["ZeRO"]) == (("not run", "not run") if crashes else ("pass", "FAIL"))


def test_a_wrong_version_and_a_missing_device_fail(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("ddpx.host.hardware._PCI_DEVICES", tmp_path)
    monkeypatch.setattr(
        metadata, "version", {"torch": "2.9.0+cpu", "torch_xla": "2.8.1", "lightning": "2.60"}.get
    )
    assert check.main(["--device", "tpu"]) == 1
    output = capsys.readouterr().out
    assert results(output) == {"torch": "pass", "torch_xla": "FAIL", "lightning": "FAIL", "start": "FAIL"}
    assert "no TPU" in output
