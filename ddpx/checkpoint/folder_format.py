"""A sharded checkpoint: `torch.distributed.checkpoint`'s folder, and a file with all but the tensors.

An object store cannot rename a folder. There, each save has a folder of its own inside the checkpoint's, and
the file `latest`, which is written last, names the one that counts.
"""

import pickle
import re
import zlib
from typing import Any

import torch

from ddpx.checkpoint.reading import load_errors
from ddpx.errors import DDPXError
from ddpx.storage import Place

FOLDER_VERSION = 1
REST, METADATA, SUMS, LATEST = "rest.pt", ".metadata", "files.json", "latest"
SAVE_NAME = re.compile(r"[0-9a-f]{32}")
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
        module = "pathlib" if module == "pathlib._local" else module  # Python 3.13 alone has the latter.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _PLAIN_DATA.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def unpickle(path: Place) -> Any:
    """Load a pickle of plain data. torch would run any code that the index of a checkpoint names."""
    with path.open("rb") as file:
        return _Unpickler(file).load()


def checksum(path: Place) -> list[int]:
    """The file's length and CRC-32."""
    total = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            total = zlib.crc32(piece, total)
        return [file.tell(), total]


def files_of(checkpoint: Place) -> Place:
    """The folder that holds the checkpoint's files: itself, or the one that `latest` names."""
    with load_errors(checkpoint):
        try:
            name = (checkpoint / LATEST).read_bytes().decode(errors="replace").strip()
        except FileNotFoundError:
            return checkpoint
    if not SAVE_NAME.fullmatch(name):
        raise DDPXError(f"{checkpoint} is a folder, and no sharded checkpoint.")
    return checkpoint / name


def is_part_of_one(name: str) -> bool:
    return (
        name in (REST, METADATA, SUMS, LATEST) or name.endswith(".distcp") or bool(SAVE_NAME.fullmatch(name))
    )
