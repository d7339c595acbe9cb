import os

# Before anything imports torch_xla: no test may ask a cloud metadata server about TPUs.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")

import pytest

import ddpx  # noqa: F401  It loads libpython, which torch_xla needs.

pytest.register_assert_rewrite("tests.harness", "tests.lightning.modules")
