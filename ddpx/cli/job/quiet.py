"""Keep the screen for ddpx and the user's code. What libraries say goes to the run's `libraries.log`."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

import ddpx
from ddpx.storage import secrets

# Outside the logger "ddpx", which prints all that it gets.
_NOTES = "py.warnings"


def _in_library(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed and not file.startswith(os.path.dirname(ddpx.__file__))


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return secrets.scrubbed(super().format(record))


def divert_libraries(log_file: Path, first_rank: bool) -> None:
    """Call after Lightning is imported, since that gives its loggers handlers of their own."""

    def for_screen(record: logging.LogRecord) -> bool:
        own = first_rank and record.name != _NOTES and not _in_library(record.pathname)
        return own or record.levelno >= logging.ERROR

    screen, file = logging.StreamHandler(), logging.FileHandler(log_file, encoding="utf-8", delay=True)
    screen.addFilter(for_screen)
    file.addFilter(lambda record: not for_screen(record))
    file.setFormatter(_WithoutSecrets())
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[screen, file], force=True)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
    for name in ("ddpx.recipes", "ddpx.data"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [screen], False
    # These two add a handler of their own when they are imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")

    show = warnings.showwarning

    def route(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        # A warning about a call is put down to the function mode through which all calls pass.
        if _in_library(filename) or filename.endswith("torch_patches/calls.py"):
            note(f"{filename}:{lineno}: {message}")
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = route  # type: ignore[assignment]


def note(message: str) -> None:
    """Write to the log file alone."""
    logging.getLogger(_NOTES).warning(message)
