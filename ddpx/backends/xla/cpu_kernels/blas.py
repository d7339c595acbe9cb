"""The kernels' matrix product, by whichever of ATen's two libraries suits the processor.

ATen gives float32 to MKL, which uses AVX-512 only on Intel's processors. On others that have it, oneDNN is
twice as fast. The choice is not made by timing, since the two round differently and runs must repeat.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.machine_code import LIBTORCH

# at::native::mkldnn_matmul(left, right, out, beta, alpha). No operator leads there in float32.
_ONEDNN_MATMUL = "_ZN2at6native13mkldnn_matmulERKNS_6TensorES3_S3_ff"
_STRIP = 2**10


@functools.cache
def _onednn() -> Callable[..., None] | None:
    is_usable = torch.cpu._is_avx512_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if not is_usable or "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        return None
    function = ctypes.CDLL(LIBTORCH)[_ONEDNN_MATMUL]
    function.argtypes = [*[ctypes.POINTER(ctypes.c_void_p)] * 3, *[ctypes.c_float] * 2]
    function.restype = None
    return function


def _suits_onednn(left: Tensor, right: Tensor, out: Tensor) -> bool:
    """Checks all that the function would, since ctypes cannot catch its exceptions. Vectors suit MKL."""
    *batch, rows, inner = left.shape
    return (
        left.dtype is right.dtype is out.dtype is torch.float32
        and len(batch) < 2
        and right.shape[:-1] == (*batch, inner)
        and out.shape == (*batch, rows, right.shape[-1])
        and min(*batch, rows - 1, inner - 1, right.shape[-1] - 1) > 0
        and out.is_contiguous()
        and torch._C._get_mkldnn_enabled()
    )


def multiply(left: Tensor, right: Tensor, out: Tensor, *, accumulate: bool = False) -> Tensor:
    """Write the product of two matrices, or of two stacks of them, into `out`, or add it to `out`."""
    if (onednn := _onednn()) and _suits_onednn(left, right, out):
        onednn(*(ctypes.c_void_p(each._cdata) for each in (left, right, out)), accumulate, 1)
    elif accumulate:
        out.addmm_(left, right)
    elif out.dim() == 2 and out.shape[1] > 16 * _STRIP and out.dtype == torch.float32:
        # MKL goes over its result several times, and a vocabulary's logits do not fit the cache.
        for columns, strip in zip(right.split(_STRIP, 1), out.split(_STRIP, 1), strict=True):
            strip.copy_(left @ columns)
    else:
        torch.matmul(left, right, out=out)
    return out


def multiply_and_add(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        multiply(left, right, out)
    elif out.dtype == torch.float32:
        multiply(left, right, out.copy_(bias), accumulate=True)
    else:  # A narrow sum is rounded once.
        torch.addmm(bias, left, right, out=out)
