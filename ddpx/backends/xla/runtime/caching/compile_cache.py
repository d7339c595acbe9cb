"""The folder of executables. Any fault in it costs a compile, and nothing else."""

import collections
import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ddpx import storage
from ddpx.backends.xla.runtime.caching import compile_once
from ddpx.collectives import job
from ddpx.errors import DDPXError
from ddpx.log import log

MOST_BYTES = 10 * 2**30
_FORMAT = b"ddpx executable 1\n"
_ENTRY = re.compile(r"[0-9a-f]{64}")
_ABANDONED_SECONDS = 3600
# A CPU's executable splits its loops for so many threads as `PJRT_NPROC` says.
_FLAGS = ("XLA_FLAGS", "PJRT_NPROC", "LIBTPU_INIT_ARGS", "TPU_MEGACORE", "NVIDIA_TF32_OVERRIDE")
# A GPU's executable names algorithms of cuBLAS and cuDNN, and holds what ptxas made.
_COMPILERS = (
    "torch_xla",
    "libtpu",
    "jax-cuda12-pjrt",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-cu12",
    "nvidia-cuda-nvcc-cu12",
)

counts: collections.Counter[str] = collections.Counter()


@functools.cache
def _software() -> bytes:
    versions = [(name, each.version) for name in _COMPILERS for each in metadata.distributions(name=name)]
    return repr(versions).encode()


def _is_read_only() -> bool:
    return os.environ.get("XLA_PERSISTENT_CACHE_READ_ONLY", "0") != "0"


def _digest(parts: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


@dataclass
class Cache:
    folder: storage.Place
    _has_warned: bool = False

    def read(self, key: bytes) -> bytes | None:
        entry = self.folder / key.hex()
        try:
            stored = entry.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            self.warn(f"Cannot read the compile cache {self.folder}: {error}")
            return None
        executable = stored[len(_FORMAT) + len(key) :]
        if not stored.startswith(_FORMAT + _digest([key, executable])):
            return None
        if isinstance(entry, Path):
            with contextlib.suppress(OSError):
                entry.touch()  # What was used last is dropped last.
        return executable

    def key_of(self, describe: Callable[[], Sequence[bytes]]) -> bytes | None:
        if "xla_dump_to" in os.environ.get("XLA_FLAGS", ""):  # Only a compile writes its dump.
            return None
        try:
            return _digest(
                [*describe(), *(os.environ.get(name, "").encode() for name in _FLAGS), _software()]
            )
        except Exception as error:
            self.warn(f"Cannot look for a compiled graph in {self.folder}: {error}")
            return None

    def load(self, key: bytes, into_xla: Callable[[bytes], None]) -> bool:
        try:
            if (executable := self.read(key)) is not None:
                into_xla(executable)
                return True
        except Exception as error:
            self.warn(f"A compiled graph in {self.folder} did not load: {error}")
        return False

    def compiling(self, key: bytes) -> contextlib.AbstractContextManager[bool]:
        """Says whether it has waited for another process to compile this graph."""
        if isinstance(self.folder, Path) and not _is_read_only():
            return compile_once.after_any_other(self.folder / f"{key.hex()}.compiling.partial")
        return contextlib.nullcontext(False)

    @property
    def is_this_ranks_to_write(self) -> bool:
        """All ranks compile the same graphs, and a store throttles many writes to one name."""
        joined = job.current_or_none()
        return isinstance(self.folder, Path) or joined is None or joined.rank_info.rank == 0

    def write(self, key: bytes, executable: bytes) -> None:
        if len(executable) < MOST_BYTES and not _is_read_only():
            storage.write(self.folder / key.hex(), _FORMAT + _digest([key, executable]) + executable)
            self._trim()

    def warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{message}. Training goes on, and compiles what it must.")

    def _trim(self) -> None:
        total = 0
        for name, status in sorted(storage.listing(self.folder).items(), key=lambda item: -item[1].st_mtime):
            is_abandoned = name.endswith(".partial") and time.time() - status.st_mtime > _ABANDONED_SECONDS
            total += status.st_size if _ENTRY.fullmatch(name) else 0
            if is_abandoned or (_ENTRY.fullmatch(name) and total > MOST_BYTES):
                (self.folder / name).unlink(missing_ok=True)


current: Cache | None = None


def _private_folder(parent: Path) -> Path:
    """An executable is code, so no other user may be able to put one there."""
    parent.mkdir(0o700, parents=True, exist_ok=True)
    (folder := parent / f"executables-{os.getuid()}").mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def chosen(given: str | os.PathLike[str] | None) -> Cache | None:
    """A place that the user names must work. The default one is passed over if it does not."""
    if of_torch_xla := os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None):
        os.environ.setdefault("DDPX_CACHE_DIR", of_torch_xla)
    given = given or os.environ.get("DDPX_CACHE_DIR")
    if given == "none":
        return None
    try:
        place = storage.at(given or storage.cache_folder())
        if isinstance(place, Path):
            return Cache(_private_folder(place.absolute()))
        storage.children(place / "executables")
        return Cache(place / "executables")
    except (OSError, RuntimeError) as error:  # The second where a user has no home.
        if given:
            raise DDPXError(f"cache_dir={given} cannot hold the compile cache: {error}.") from error
        log.warning(f"Compiled graphs are not kept for later runs: {error}. Set cache_dir to keep them.")
        return None


def load_or_compile(
    describe: Callable[[], Sequence[bytes]],
    load: Callable[[bytes], None],
    compile: Callable[[], bool],
    serialize: Callable[[], bytes],
) -> None:
    """`describe` gives the program, its options and the devices. `compile` says whether it succeeded.

    This runs inside a call from C, which no exception may reach.
    """
    if (cache := current) is None or (key := cache.key_of(describe)) is None:
        compile()
        return
    if cache.load(key, load):
        counts["hits"] += 1
        return
    with cache.compiling(key) as has_waited:
        # A graph that another rank has just compiled counts as this run's compile.
        if not (has_waited and cache.load(key, load)) and compile() and cache.is_this_ranks_to_write:
            try:
                cache.write(key, serialize())
            except Exception as error:
                cache.warn(f"Cannot keep a compiled graph in {cache.folder}: {error}")
