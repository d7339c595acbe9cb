"""Side-by-side measurements of ddpx and its peers. Run them with `scripts/bench`."""

import os

import ddpx  # noqa: F401  Loads libpython for torch_xla.

os.environ["PJRT_DEVICE"] = "CPU"
