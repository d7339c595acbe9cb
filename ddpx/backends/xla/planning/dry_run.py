"""Take each graph that a step would launch, and run none of them."""

import re
from collections.abc import Sequence

import torch
import torch_xla

from ddpx.backends.xla.capture.input_snapshot import gradients_of
from ddpx.backends.xla.planning.compiler import Graph
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.live_tensors import live_tensors

_xla = torch_xla._XLAC


class DryRun:
    """Give `intercept` to the `DeviceAccess`. A value that a graph would have computed reads as ones."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        # How often the graphs now being traced would run for one update.
        self.repeats = 1

    def intercept(self, read: Sequence[torch.Tensor]) -> None:
        name = _xla._get_current_graph_name()
        is_in_step = bool(name) and not name.endswith("_clear_pending")
        if not is_in_step and not self.graphs:
            return  # Set-up runs for real.
        with torch._C.DisableTorchFunction():
            if not read or any(lazy.pending(read)):
                if is_in_step:
                    self._take(read)
                lazy.discard_pending()
            for tensor in read:
                if "Data Handle: None" in _xla._get_xla_tensor_debug_info(tensor):
                    ones = torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
                    _xla._replace_xla_tensor(tensor, lazy.upload([ones])[0])

    def on_graph(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], feeds: list[tuple[int, int]]
    ) -> None:
        """The graph is still pending. `feeds` pairs each output with the input that it replaces."""

    def _take(self, read: Sequence[torch.Tensor]) -> None:
        live = live_tensors()
        live += [gradient for _, gradient in gradients_of(live)]
        # As in torch_xla, every live tensor with a pending value is an output.
        by_id = {lazy.creation_order(tensor): tensor for tensor in [*live, *read]}
        tensors = [by_id[number] for number in sorted(by_id)]
        pending = lazy.pending(tensors)
        outputs = [tensor for tensor, is_pending in zip(tensors, pending, strict=True) if is_pending]
        if not outputs:
            return
        # And an input is donated if an output has taken its place in the tensor that held it.
        holders, inputs = _xla._get_tensors_xla_device_data_node(outputs, [])
        replacing = {_alias_id(tensor): index for index, tensor in enumerate(outputs)}
        feeds = [(replacing[holder], index) for index, holder in enumerate(holders) if holder in replacing]
        self.on_graph(outputs, inputs, feeds)
        resting = [tensor for tensor, is_pending in zip(tensors, pending, strict=True) if not is_pending]
        sizes = dict(zip(lazy.buffer_handles(resting), (tensor.nbytes for tensor in resting), strict=True))
        graph = Graph(
            hlo=_xla._get_xla_tensors_hlo_proto(outputs),
            donated=tuple(index for _, index in feeds),
            idle_bytes=sum(sizes[handle] for handle in sizes.keys() - set(lazy.buffer_handles(inputs))),
            repeats=self.repeats,
        )
        self.graphs.append(graph)


def _alias_id(tensor: torch.Tensor) -> int:
    return int(re.findall(r"AliasID: (-?\d+)", _xla._get_xla_tensor_debug_info(tensor))[0])
