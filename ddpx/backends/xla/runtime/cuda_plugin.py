"""Find OpenXLA's CUDA plugin and the NVIDIA libraries that it needs, without importing torch or jax."""

import contextlib
import ctypes
import importlib.util
import os
from pathlib import Path

from ddpx.errors import DDPXError

# The major versions of CUDA, each with the extra that brings its plugin.
VERSIONS = {12: "gpu", 13: "gpu-cuda13"}
# By default XLA takes this share of a GPU's memory, and leaves the rest to NCCL and the driver.
GPU_MEMORY_SHARE = 0.9
FLAGS = (
    # Without this scheduler, no all-reduce overlaps the backward pass.
    "--xla_gpu_enable_latency_hiding_scheduler=true",
    # Ranks would share the tuning of each graph, and wait a day for a rank that does not compile it.
    "--xla_gpu_shard_autotuning=false",
)
# In the order in which they depend on one another. torch's wheel brings them all.
_LIBRARIES = (
    "cudart",
    "nvJitLink",
    "nvrtc",
    "cublasLt",
    "cublas",
    "cusparse",
    "cusolver",
    "cufft",
    "cudnn",
    "nccl",
)


def _in_package(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations or []) if spec else []
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def _plugins() -> dict[int, Path]:
    """The installed plugins, by the major version of CUDA that each is for."""
    pattern = "xla_cuda{}/xla_cuda_plugin.so"
    return {each: path for each in VERSIONS for path in _in_package("jax_plugins", pattern.format(each))[:1]}


def _nvidia_files(version: int, pattern: str) -> list[Path]:
    """The wheels for CUDA 13 share one folder. Those for 12, and cuDNN and NCCL, each have their own."""
    found = _in_package("nvidia", f"*/{pattern}")
    of_13 = _in_package("nvidia", f"cu13/{pattern}")
    others = [path for path in found if path not in of_13]
    return of_13 + others if version == 13 else others


def is_installed() -> bool:
    return bool(_plugins())


def cuda_version() -> int:
    """That of the plugin to use. Of two plugins, the first whose CUDA libraries are installed."""
    installed = list(_plugins()) or list(VERSIONS)
    return next((each for each in installed if _nvidia_files(each, f"lib/libcudart.so.{each}")), installed[0])


def extra() -> str:
    """ddpx's extra that brings the plugin for this environment's CUDA."""
    return VERSIONS[cuda_version()]


def library() -> Path:
    if not is_installed():
        raise DDPXError(
            f"XLA's CUDA plugin is not installed. In the ddpx checkout run `pip install '.[{extra()}]'`."
        )
    return _plugins()[cuda_version()]


def load_nvidia_libraries() -> None:
    """The plugin opens them by name, and wheels keep them off the loader's path."""
    version = cuda_version()
    for name in _LIBRARIES:
        for path in _nvidia_files(version, f"lib/lib{name}.so.*")[:1]:
            ctypes.CDLL(str(path))


def xla_flags() -> str:
    """XLA_FLAGS for a GPU. The last of two flags wins, so the user's go last."""
    flags = list(FLAGS)
    for libdevice in _nvidia_files(cuda_version(), "nvvm/libdevice")[:1]:
        flags.append(f"--xla_gpu_cuda_data_dir={libdevice.parents[1]}")
    return " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


def memory_share() -> float:
    """The share of the GPU's memory that XLA takes at the start. The variable is the one that jax reads."""
    given = os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or GPU_MEMORY_SHARE
    with contextlib.suppress(ValueError):
        if 0 < float(given) <= 1:
            return float(given)
    raise DDPXError(f"XLA_PYTHON_CLIENT_MEM_FRACTION={given} is not a number above 0 and at most 1.")
