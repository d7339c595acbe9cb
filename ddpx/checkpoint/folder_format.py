"""A sharded checkpoint: `torch.distributed.checkpoint`'s folder, and a file with all but the tensors."""

import contextlib
import os
import pickle
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

FOLDER_VERSION = 1
REST, METADATA, SUMS = "rest.pt", ".metadata", "files.json"
_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": """
        Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata TensorProperties
        _MEM_FORMAT_ENCODING
    """,
    "torch.distributed.checkpoint.planner": "WriteItem WriteItemType TensorWriteData",
    "torch.distributed.checkpoint.storage": "WriteResult",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
    "pathlib": "PosixPath",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _PLAIN_DATA.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def unpickle(path: Path) -> Any:
    """torch would run any code that the index of a checkpoint names."""
    with open(path, "rb") as file:
        return _Unpickler(file).load()


def checksum(path: Path) -> list[int]:
    """The file's length and CRC-32."""
    total = 0
    with open(path, "rb") as file:
        while piece := file.read(2**22):
            total = zlib.crc32(piece, total)
        return [file.tell(), total]


@contextlib.contextmanager
def synced(path: Path) -> Iterator[Any]:
    """A file that appears under its name only once it is whole and on the disk."""
    with open(unfinished := path.with_name(f"{path.name}.partial"), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
