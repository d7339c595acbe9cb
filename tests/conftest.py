import collections
import importlib.util
import os
import re
import signal

# Before anything imports torch_xla: no test may ask a cloud metadata server about TPUs.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")

import pytest

import ddpx  # noqa: F401  It loads libpython, which torch_xla needs.

# A shell ignores Ctrl-C in a background job, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.harness", "tests.lightning.modules")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("contract"):
        metafunc.parametrize(
            "backend", ["xla", pytest.param("eager", marks=pytest.mark.eager)], indirect=True
        )


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    name = "eager" if request.node.get_closest_marker("eager") else "xla"
    monkeypatch.setattr("tests.harness.BACKEND", name)
    return name


# Most start several interpreters, and CI has 20 minutes. `scripts/test --all` runs them too.
SLOW = (
    "test_a_short_run_writes_its_tables_and_agrees_with_ddp",
    "test_a_notebook_trains_on_two_replicas",
    "test_an_optuna_study_through_submitit_follows_the_metrics_mode",
    "test_the_sharded_recipe_rehearses_with_no_data_and_resumes",
    "test_fine_tuning_with_zero_matches_ddp_and_opens_with_from_pretrained",
    "test_a_file_that_cannot_be_read_stops_the_run_and_a_torn_one_is_kept",
    "test_hosts_started_by_hand_resume_with_no_shared_disk",
    "test_ctrl_c_ends_every_rank",
    "test_resuming_mid_epoch_at_its_end_or_after_sigterm_is_exact[eager]",
    "test_a_signal_to_the_group_saves_in_training_and_in_validation[eager]",
    "test_a_failed_or_interrupted_job_ends_everywhere[rank 0",
    "test_each_override_is_honoured_or_named[strategy=ddpx]",
    "test_the_plain_pytorch_examples_run[torchrun]",
    "test_collectives_get_ddps_repeats_and_samples_count_once_without_them[3]",
)


def pytest_itemcollected(item):
    if item.name.startswith(SLOW):
        item.add_marker(pytest.mark.slow)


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
