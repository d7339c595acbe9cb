"""Data as a stream of rows: finding and reading files, reading rows as text, and dealing out batches."""

import ddpx.log  # noqa: F401  It sets the level and the handler that the loggers here inherit.
