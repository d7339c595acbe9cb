"""The weights in a checkpoint, a safetensors file or a state dict, read one tensor at a time."""

import contextlib
import functools
import json
import pickle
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


class Contents(dict[str, Stored]):
    """The weights that a file or folder holds. A checkpoint of ddpx's also has its own `section`."""

    def __init__(self, weights: Weights, section: Any = None) -> None:
        super().__init__(weights)
        self.section: dict[str, Any] = section if isinstance(section, dict) else {}


def _of_tensors(tensors: Mapping[str, Any], read: Callable[[str], Tensor]) -> Weights:
    return {
        name: Stored(tuple(each.shape), each.dtype, functools.partial(read, name))
        for name, each in tensors.items()
        if isinstance(each, Tensor)
    }


def _of_sharded(folder: Place) -> Contents:
    checkpoint = (save := folder_reading.Save(folder)).outline()
    outline = checkpoint["state_dict"]

    def read(name: str) -> Tensor:
        save.fill({f"state_dict.{name}": (tensor := torch.empty_like(outline[name], device="cpu"))})
        return tensor

    return Contents(_of_tensors(outline, read), checkpoint.get(reading.KEY))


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


def _of_torch_file(loaded: Any, origin: Place) -> Contents:
    section = None
    if isinstance(loaded, dict):
        section = loaded.get(reading.KEY)
        loaded = next((loaded[key] for key in _HOLDERS if isinstance(loaded.get(key), dict)), loaded)
    if not isinstance(loaded, dict) or not (weights := _of_tensors(loaded, loaded.__getitem__)):
        raise DDPXError(f"{origin} holds no state dict, at its top or under {', '.join(_HOLDERS)}.")
    return Contents(weights, section)


def _of_file(file: Place, stack: contextlib.ExitStack) -> Contents:
    with file.open("rb") as opened:
        head = opened.read(16)
    if head.startswith(b"PK\x03\x04"):
        return _of_torch_file(reading.read(file, may_map=True), file)
    local = file
    if not isinstance(local, Path):
        storage.copy(file, local := Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name))
    if head[8:9] == b"{" or not head.startswith(b"\x80"):
        return Contents(_of_safetensors(local, file))
    try:  # torch.save's format before zip files, which much that is published still has.
        return _of_torch_file(torch.load(local, "cpu", weights_only=True), file)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        raise DDPXError(f"{file} is damaged, or holds more than weights_only=True loads.") from error


def files_in(folder: Place) -> list[Place]:
    """A published model's weights: those that transformers would read, or else all safetensors files."""
    found = {each.name: each for each in storage.children(folder)}
    others = [each for name, each in found.items() if name.endswith(".safetensors")]
    for name in ("model.safetensors", "pytorch_model.bin"):
        if name in found:
            return [found[name]]
        if index := found.get(f"{name}.index.json"):
            try:
                shards = json.loads(index.read_bytes())["weight_map"].values()
                return [folder / each for each in sorted(set(shards))]
            except (ValueError, KeyError) as error:
                raise DDPXError(f"{index} is damaged ({error}).") from error
        if others:
            break
    return others


@contextlib.contextmanager
def opened(location: reading.Path) -> Iterator[Contents]:
    """A folder is a sharded checkpoint, or holds a model's files."""
    path = storage.at(location)
    with contextlib.ExitStack() as stack:
        try:
            files = files_in(path) if path.is_dir() else [path]
            with reading.allowing_plain_data():
                parts = [_of_file(file, stack) for file in files] or [_of_sharded(path)]
        except OSError as error:
            cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise DDPXError(f"Cannot read weights from {location}: {cause}.") from error
        weights = {name: each for part in parts for name, each in part.items()}
        if len(weights) < sum(map(len, parts)):
            raise DDPXError(f"{location} holds several sets of the same weights. Name one file.")
        yield Contents(weights, parts[0].section)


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
