"""Find OpenXLA's CUDA plugin and the NVIDIA libraries that it needs, without importing torch or jax."""

import ctypes
import importlib.util
import os
from pathlib import Path

from ddpx.errors import DDPXError

# XLA takes this share of a GPU's memory at the start, and leaves the rest to NCCL and the driver.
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


def _in_package(package: str, pattern: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations or []) if spec else []
    return next((path for folder in folders for path in sorted(Path(folder).glob(pattern))), None)


def is_installed() -> bool:
    return _in_package("jax_plugins", "xla_cuda12/xla_cuda_plugin.so") is not None


def library() -> Path:
    path = _in_package("jax_plugins", "xla_cuda12/xla_cuda_plugin.so")
    if path is None:
        raise DDPXError(
            "XLA's CUDA plugin is not installed. In the ddpx checkout run `pip install '.[gpu]'`."
        )
    return path


def load_nvidia_libraries() -> None:
    """The plugin opens them by name, and wheels keep them off the loader's path."""
    for name in _LIBRARIES:
        if path := _in_package("nvidia", f"*/lib/lib{name}.so.*"):
            ctypes.CDLL(str(path))


def xla_flags() -> str:
    """XLA_FLAGS for a GPU. The last of two flags wins, so the user's go last."""
    flags = list(FLAGS)
    if nvcc := _in_package("nvidia", "cuda_nvcc"):
        flags.append(f"--xla_gpu_cuda_data_dir={nvcc}")
    return " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
