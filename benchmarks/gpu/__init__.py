"""The benchmark on one GPU, and the process pool that it shares with the checks in tests/gpu."""

import time

# Before torch is imported, which counts against a run's time limit.
STARTED = time.monotonic()
