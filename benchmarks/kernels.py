"""Whether each family of CPU kernels still beats XLA's own: a small graph with it, and with all but it."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

import ddpx
from benchmarks.runner import Record, take_turns

_MAPS, _TOKENS = (16, 64, 32, 32), (8, 256, 256)
_RUNS_A_TURN = 5


class _Of(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _between_convolutions(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(64, 64, 1), *layers, nn.Conv2d(64, 64, 1))


def _attention(x: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True)


def _loss(logits: Tensor) -> Tensor:
    return functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def _cases() -> dict[tuple[str, str], tuple[nn.Module, tuple[int, ...]]]:
    """By family and operator: the layers, and the shape of their input."""
    return {
        ("convolution", "Convolution"): (nn.Conv2d(64, 64, 3, padding=1), _MAPS),
        ("convolution", "Strided convolution"): (nn.Conv2d(64, 128, 3, 2, 1), _MAPS),
        ("convolution", "Depthwise convolution"): (nn.Conv2d(64, 64, 3, padding=1, groups=64), _MAPS),
        ("pooling", "Max pooling"): (_between_convolutions(nn.MaxPool2d(3, 2, 1)), _MAPS),
        ("resampling", "Interpolation"): (_between_convolutions(nn.Upsample(48, mode="bilinear")), _MAPS),
        ("batch_norm", "Batch norm"): (_between_convolutions(nn.BatchNorm2d(64), nn.ReLU()), _MAPS),
        ("channels_last", "Keeping channels last"): (_between_convolutions(nn.SiLU()), _MAPS),
        ("norms", "Group norm"): (_between_convolutions(nn.GroupNorm(8, 64)), _MAPS),
        ("norms", "Layer norm"): (nn.LayerNorm(256), _TOKENS),
        ("matmul", "`linear`"): (nn.Linear(256, 1024), _TOKENS),
        ("attention", "Attention"): (_Of(_attention), (3, 8, 4, 256, 64)),
        ("softmax", "Cross-entropy"): (_Of(_loss), (512, 8192)),
        ("recurrent", "LSTM"): (nn.Sequential(nn.LSTM(256, 256), _Of(lambda both: both[0])), (32, 32, 256)),
        ("dropout", "Dropout"): (nn.Dropout(0.1), _TOKENS),
        ("tensor_lists", "Clipping"): (nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))), (1, 512)),
    }


class _Graph:
    """The forward and backward passes, compiled with the kernels that are on now."""

    def __init__(self, layers: nn.Module, x: Tensor, clips: bool) -> None:
        from ddpx.backends.xla.capture import cached_graph
        from ddpx.backends.xla.runtime import lazy

        leaves = [x.detach().requires_grad_(), *layers.parameters()]
        layers(leaves[0]).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(leaves, 1.0)
        outputs = [lazy.value_of(each.grad) for each in leaves if each.grad is not None]
        layers.zero_grad()
        inputs, started = lazy.graph_inputs(outputs), time.perf_counter()
        graph = cached_graph.compile(outputs, [])
        self.compile_seconds = time.perf_counter() - started
        self._run, self._wait = lambda: cached_graph.run(graph, inputs, []), lazy.wait_for_device
        self.take_turn()

    def take_turn(self) -> float:
        started = time.perf_counter()
        for _ in range(_RUNS_A_TURN):
            self._run()
            self._wait()
        return time.perf_counter() - started


def measure(most_turns: int) -> Iterator[Record]:
    os.environ["DDPX_CACHE_DIR"] = "none"
    device = ddpx.init("cpu", backend="xla")
    from ddpx.backends.xla import cpu_kernels

    for (family, operator), (layers, shape) in _cases().items():
        given: Any = layers.to(device), torch.randn(shape).to(device), family == "tensor_lists"
        graphs = []
        for left_out in (None, getattr(cpu_kernels, family)):
            cpu_kernels.kernels.undo()
            kept = [each for each in cpu_kernels._FAMILIES if each is not left_out]
            with mock.patch.object(cpu_kernels, "_FAMILIES", kept):
                cpu_kernels.kernels.keep()
            graphs.append(_Graph(*given))
        compiling = graphs[1].compile_seconds / graphs[0].compile_seconds
        yield take_turns(graphs[0], graphs[1], most_turns) | {"operator": operator, "compiling": compiling}
