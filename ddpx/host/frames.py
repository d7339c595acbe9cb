"""Tell the user's code from that of libraries, to name the line that a message is about."""

import functools
import os
import sys
import sysconfig
import types
from pathlib import Path

import torch

_DDPX = str(Path(__file__).parents[1]) + os.sep
_PACKAGES = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
_LIBRARY_FOLDERS = (
    *{sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")},
    _PACKAGES,
    _DDPX,
    "<frozen",
)
_MACHINERY = (
    _DDPX,
    *(
        _PACKAGES + name
        for name in ("torch/", "torch_xla/", "lightning", "pytorch_lightning/", "torchmetrics/")
    ),
)
_TENSOR_METHODS = tuple(f"{_PACKAGES}torch/{name}" for name in ("_tensor", "overrides.py", "_ops.py"))


@functools.cache
def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS)


@functools.cache
def is_machinery(filename: str) -> bool:
    return filename.startswith(_MACHINERY) or (is_library(filename) and not filename.startswith(_PACKAGES))


def file_of(frame: types.FrameType) -> str:
    """The frame's file. For generated code, such as a dataclass's methods, it is its module's."""
    filename = frame.f_code.co_filename
    return frame.f_globals.get("__file__") or filename if filename == "<string>" else filename


def is_ddpx(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_DDPX)


def innermost_line_of_a_framework() -> str | None:
    """`FILE:LINE` of the running code, if it is in torch, Lightning or torchmetrics."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (is_ddpx(frame) or file_of(frame).startswith(_TENSOR_METHODS)):
        frame = frame.f_back
    if frame is None or not is_machinery(file_of(frame)):
        return None
    return f"{file_of(frame).removeprefix(_PACKAGES)}:{frame.f_lineno}"


def users_line(outermost: types.FrameType | None = None) -> str:
    """`FILE:LINE` of the user's innermost call within `outermost`, then of the library that it led to."""
    frame: types.FrameType | None = sys._getframe(1)
    library = ""
    while frame is not None and frame is not outermost:
        filename = file_of(frame)
        if not is_library(filename):
            return f"{filename}:{frame.f_lineno}" + (f" (in {library})" if library else "")
        if not library and not is_machinery(filename):
            library = f"{filename.removeprefix(_PACKAGES)}:{frame.f_lineno}"
        frame = frame.f_back
    return library
