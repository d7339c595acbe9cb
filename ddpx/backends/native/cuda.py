"""The calls that only CUDA can run: capturing a graph, and uploading on a stream of its own."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ddpx.backends.native.capture.cuda_graphs import Driver


class CudaDriver(Driver):
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.new_pool()

    def new_pool(self) -> None:
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # The pool cannot take what earlier steps have freed.
        reserved = torch.cuda.memory_reserved(self._device)
        try:
            # A piece may launch no kernel, of which torch warns.
            with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            torch.cuda.synchronize(self._device)
            self._pool_bytes += torch.cuda.memory_reserved(self._device) - reserved

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        with torch.inference_mode(False):  # It makes the tensors that hold the generator's state.
            # In the default mode, the loader's pinning thread would break the capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            torch.cuda.set_sync_debug_mode("error")  # torch then raises before CUDA sees an illegal call.
            launch()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            graph.capture_end()
        return graph.replay

    def has_room(self) -> bool:
        return torch.cuda.mem_get_info(self._device)[0] >= self._pool_bytes


class Uploader:
    """The host runs ahead of the GPU, so a batch's copy overlaps the step before it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.requires_grad or tensor.layout is not torch.strided:
            return tensor
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = tensor.to(self._device, non_blocking=True)
        computing.wait_stream(self._stream)
        uploaded.record_stream(computing)
        return uploaded
