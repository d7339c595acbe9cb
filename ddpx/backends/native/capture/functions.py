"""Finds the torch functions that look at a tensor's memory with no operator, which the recorder misses.

On a CPU, `tolist`, `numpy` and `tensor_split` by a tensor do, and on any device `torch.tensor([loss])` does.
So a tensor that a call takes and no operator uses counts as read, unless the call wants only its metadata.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddpx.backends.native.capture.recorder import Recorder
from ddpx.backends.native.capture.tensors import storage_of, tensors_in
from ddpx.capture.guards import Unsupported
from ddpx.wrapper_tensor import WrapperTensor

_METADATA = """
    __get__ __set__ __delete__ __len__ __hash__ size dim ndimension numel nelement stride storage_offset
    element_size dim_order get_device type to result_type backward grad register_hook
    register_post_accumulate_grad_hook _is_view _has_compatible_shallow_copy_type new requires_grad_
"""
_OF_METADATA = frozenset(_METADATA.split())
# They return their tensor, after calling Python on each element.
_BY_ELEMENT = ("apply_", "map_", "map2_")


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On a CPU, torch's own reads the labels to check them. `scatter_` checks them too."""
    if num_classes < 0 or tensor.dtype != torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder, name = kwargs or {}, self._recorder, getattr(func, "__name__", "")
        if name in _OF_METADATA or name.startswith("is_") or name.endswith("_as"):
            return func(*args, **kwargs)
        if recorder.is_recording:
            outer, recorder.used, lifted = recorder.used, set(), recorder.lifted
            result = (_one_hot if func is torch.nn.functional.one_hot else func)(*args, **kwargs)
            try:
                with torch._C.DisableTorchFunction():
                    self._check(name, (*args, *kwargs.values()), result, recorder.lifted != lifted)
            except Exception as error:
                recorder.refuse(error)
            outer |= recorder.used
            recorder.used = outer
        else:
            result = func(*args, **kwargs)
        # The rest of the step then runs at its usual speed. A backward pass would put the mode back.
        if not recorder.can_replay and torch._C._current_graph_task_id() == -1:
            recorder.leave()
        return result

    def _check(self, name: str, args: tuple[Any, ...], result: Any, has_lifted: bool) -> None:
        recorder = self._recorder
        if name in _BY_ELEMENT:
            raise Unsupported(f"calls {name}, which runs Python for each element. Use torch's operators")
        given = [each for each in tensors_in(args) if self._has_memory(each)]
        if not (unused := [each for each in given if storage_of(each) not in recorder.used]):
            return
        made = tensors_in((result,))
        passed_on = {storage_of(each) for each in made if self._has_memory(each)}
        for tensor in unused:
            is_in_a_list = has_lifted and not any(tensor is each for each in args)
            # What else gives a tensor takes sizes or positions from memory, and those are integers.
            may_be_read = not made or is_in_a_list or not (tensor.is_floating_point() or tensor.is_complex())
            if may_be_read and storage_of(tensor) not in passed_on and recorder.is_recording:
                recorder.reads.note_memory(recorder.tensors.value_of(tensor))

    def _has_memory(self, tensor: Tensor) -> bool:
        return self._recorder.owns(tensor) and not isinstance(tensor, WrapperTensor)
