"""What a contender is given to train."""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.gpu.stopwatch import Stopwatch
from benchmarks.gpu.workloads import WithLoss, Workload
from benchmarks.workloads import Batches

CLIP_NORM = 1.0


@dataclass(frozen=True, kw_only=True)
class Job:
    workload: Workload
    model: WithLoss
    batches: Batches
    stopwatch: Stopwatch
    device_type: str  # "cuda", or "cpu" in a rehearsal.

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def use_channels_last(self) -> None:
        """Convolutions pass the layout on from their weights."""
        self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def build_no_masks(self) -> None:
        """Compiled or captured, transformers builds a dense mask, which rules out the best kernels.

        It builds none for an implementation that it does not know, and no workload has padding.
        """
        configs: list[Any] = [module.config for module in self.model.modules() if hasattr(module, "config")]
        for config in configs:
            from transformers import AttentionInterface
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            AttentionInterface.register("unmasked", sdpa_attention_forward)
            config._attn_implementation = "unmasked"

    def compiled(self, mode: str) -> Any:
        """A rehearsal traces the model, and leaves out inductor, whose code for a CPU is other code."""
        if self.device_type == "cpu":
            return torch.compile(self.model, backend="aot_eager")
        return torch.compile(self.model, mode=mode)
