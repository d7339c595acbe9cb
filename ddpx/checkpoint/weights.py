"""The weights in a checkpoint, a safetensors file or a state dict, read one tensor at a time."""

import contextlib
import functools
import json
import pickle
import re
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ddpx import storage
from ddpx.checkpoint import folder_reading, reading
from ddpx.errors import DDPXError
from ddpx.storage import Place

# Where training scripts put the weights of a file that holds more.
_HOLDERS = ("state_dict", "model", "model_state_dict")
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.bool: "BOOL", torch.complex64: "C64"},
}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


Weights = dict[str, Stored]


def _of_tensors(tensors: Mapping[str, Any], read: Callable[[str], Tensor]) -> Weights:
    return {
        name: Stored(tuple(each.shape), each.dtype, functools.partial(read, name))
        for name, each in tensors.items()
        if isinstance(each, Tensor)
    }


def _of_sharded(folder: Place) -> Weights:
    outline = (save := folder_reading.Save(folder)).outline()["state_dict"]

    def read(name: str) -> Tensor:
        save.fill({f"state_dict.{name}": (tensor := torch.empty_like(outline[name], device="cpu"))})
        return tensor

    return _of_tensors(outline, read)


def _of_safetensors(file: Path, origin: Place) -> Weights:
    import safetensors

    def read(name: str) -> Tensor:
        # Opened anew for each, or every page that was read would stay mapped.
        with safetensors.safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    dtypes = {code: dtype for dtype, code in _CODES.items()}
    try:
        with safetensors.safe_open(file, "pt") as opened:
            parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {
                name: Stored(tuple(part.get_shape()), dtypes[part.get_dtype()], functools.partial(read, name))
                for name, part in parts.items()
            }
    except (safetensors.SafetensorError, KeyError) as error:
        raise DDPXError(
            f"{origin} is no checkpoint, state dict or whole safetensors file ({error})."
        ) from error


def _of_torch_file(loaded: Any, origin: Place) -> Weights:
    if isinstance(loaded, dict):
        loaded = next((loaded[key] for key in _HOLDERS if isinstance(loaded.get(key), dict)), loaded)
    if not isinstance(loaded, dict) or not (weights := _of_tensors(loaded, loaded.__getitem__)):
        raise DDPXError(f"{origin} holds no state dict, at its top or under {', '.join(_HOLDERS)}.")
    return weights


def _of_file(file: Place, stack: contextlib.ExitStack) -> Weights:
    with file.open("rb") as opened:
        head = opened.read(16)
    if head.startswith(b"PK\x03\x04"):
        return _of_torch_file(reading.read(file, may_map=True), file)
    local = file
    if not isinstance(local, Path):
        storage.copy(file, local := Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name))
    if head[8:9] == b"{" or not head.startswith(b"\x80"):
        return _of_safetensors(local, file)
    try:  # torch.save's format before zip files, which much that is published still has.
        return _of_torch_file(torch.load(local, "cpu", weights_only=True), file)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        raise DDPXError(f"{file} is damaged, or holds more than weights_only=True loads.") from error


@contextlib.contextmanager
def opened(location: reading.Path) -> Iterator[Weights]:
    """A folder is a sharded checkpoint, or holds a model's safetensors files."""
    place = storage.at(location)
    with contextlib.ExitStack() as stack:
        try:
            is_folder = place.is_dir()
            files = (
                [each for each in storage.children(place) if each.name.endswith(".safetensors")]
                if is_folder
                else [place]
            )
            parts = [_of_file(file, stack) for file in files] or [_of_sharded(place)]
        except OSError as error:
            cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise DDPXError(f"Cannot read weights from {location}: {cause}.") from error
        weights = {name: each for part in parts for name, each in part.items()}
        if len(weights) < sum(map(len, parts)):
            raise DDPXError(f"{location} holds several sets of the same weights. Name one file.")
        yield weights


def write_safetensors(file: BinaryIO, weights: Weights, metadata: Mapping[str, str]) -> None:
    """The library's own writer needs every tensor in memory at once."""
    if odd := [name for name, each in weights.items() if each.dtype not in _CODES]:
        raise DDPXError(f"safetensors cannot hold {odd[0]}, which is {weights[odd[0]].dtype}.")
    order = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # So that each is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in order:
        shape, dtype, _ = weights[name]
        start, end = end, end + torch.Size(shape).numel() * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in order:
        file.write(weights[name].read().detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def plain_name(name: str) -> str:
    """A tensor's name without what DDP, `torch.compile` and peft add to it."""
    return re.sub(r"^module\.|(?<!\w)(_orig_mod|base_layer|base_model\.model)\.", "", name)
