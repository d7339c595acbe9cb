import collections
import importlib.util
import os
import re
import signal

# Before anything imports torch_xla: no test may ask a cloud metadata server about TPUs.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")
# A count of compiles must not depend on which tests ran before.
os.environ["DDPX_CACHE_DIR"] = "none"

import pytest

import ddpx  # noqa: F401  It loads libpython, which torch_xla needs.

# Processes inherit ignored and blocked signals, as a shell's background job does Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
    signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, [])

pytest.register_assert_rewrite("tests.harness", "tests.lightning.modules")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("contract"):
        # The native back end runs some calls as the eager one does, so CI leaves that one out.
        marks = {"native": [], "eager": [pytest.mark.slow], "graphs": [pytest.mark.slow]}
        others = [pytest.param(name, marks=[pytest.mark.eager, *own]) for name, own in marks.items()]
        metafunc.parametrize("backend", ["xla", *others], indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    name = getattr(request, "param", "eager" if request.node.get_closest_marker("eager") else "xla")
    monkeypatch.setattr("tests.harness.BACKEND", name)
    return name


def pytest_ignore_collect(collection_path):
    """Without torch_xla, a file that has no test for the eager back end may not even import."""
    if importlib.util.find_spec("torch_xla") is None:
        if collection_path.match("test_*.py"):
            return not re.search(r"mark\.(eager|contract)", collection_path.read_text())
        return collection_path.match("tests/xla")
    return None


def pytest_terminal_summary(terminalreporter):
    reasons = collections.Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
