"""The logger on which ddpx speaks to the user."""

import logging
import sys

log = logging.getLogger("ddpx")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up at each line, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"ddpx: {record.getMessage()}", file=sys.stderr, flush=True)


if not log.handlers:
    log.addHandler(_Stderr())
    log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
