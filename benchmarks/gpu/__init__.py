"""The benchmark on one GPU, and the process pool that it shares with the checks in tests/gpu."""
