"""Give a model from the meta device the values that its constructors would have given it.

Each tensor's recorded history is repeated. Some constructors leave their initializer to the trainer, or skip
it on the meta device. That is called here, and its result takes the constructor's place in the history.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.errors import DDPXError
from ddpx.parallel.fsdp import meta_recording
from ddpx.parallel.fsdp.meta_recording import INITIALIZERS, Value
from ddpx.parallel.fsdp.tensor import ShardedTensor

_BUILD_IT_SO = (
    'Import ddpx first, and build and initialize the whole model under `with torch.device("meta")`. '
    "Or build it in configure_model, with no meta device."
)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _is_of_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "_init_weights") and hasattr(type(module), "initialize_weights")


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """A model of transformers' initializes all its layers itself."""
    for child in () if _is_of_transformers(module) else module.children():
        yield from _children_first(child)
    yield module


def _initializer(module: Any) -> Callable[[], Any] | None:
    if not _is_of_transformers(module):
        return next((getattr(module, name) for name in INITIALIZERS if hasattr(type(module), name)), None)
    for each in itertools.chain(module.modules(), module.parameters(), module.buffers()):
        vars(each).pop("_is_hf_initialized", None)
    return module.initialize_weights


def _fingerprint(tensor: Tensor) -> Any:
    """Changes with each write. One through a plain tensor's `data` shows only in its values."""
    if isinstance(tensor, ShardedTensor):
        return tensor.writes
    return tensor._version, hash(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes())


@contextlib.contextmanager
def _hidden(module: nn.Module, is_hidden: Callable[[Tensor], bool]) -> Iterator[None]:
    """Within the block, the module has meta tensors in the place of those that `is_hidden` picks."""
    with contextlib.ExitStack() as stack:
        holders: list[Any] = [each for one in module.modules() for each in (one._parameters, one._buffers)]
        for holder in holders:
            for name, tensor in list(holder.items()):
                if tensor is not None and is_hidden(tensor):
                    stack.callback(holder.__setitem__, name, tensor)
                    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    holder[name] = nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank
        yield


class FirstValues:
    """Make it while the model is on the meta device, and call `give` once its tensors have memory."""

    def __init__(self, model: nn.Module, left_to_load: Collection[str]) -> None:
        self._model = model
        absent = {name: each for name, each in tensors_of(model).items() if each.is_meta}
        self._names = {each: name for name, each in absent.items()}
        self._recorded = {each: meta_recording.value_of(each) for each in absent.values()}
        self._needed = [each for name, each in absent.items() if name not in left_to_load]
        for tensor in self._needed:
            if tensor.numel() and meta_recording.has_unseen_writes(tensor):
                raise DDPXError(
                    f"{self._names[tensor]} is on the meta device, and ddpx did not see how it got its "
                    f"values. {_BUILD_IT_SO}"
                )
        # The moment of its history that each tensor holds now.
        self._held: dict[Tensor, Any] = {}
        self._initialized: set[Any] = set()

    def _repeat(self, name: str, value: Value) -> Tensor:
        try:
            return self._rerun(value)
        except (meta_recording.NotRecorded, RecursionError):
            raise DDPXError(
                f"{name} is on the meta device, and ddpx cannot repeat how it got its values. {_BUILD_IT_SO}"
            ) from None

    def _release(self, tensor: Tensor) -> None:
        """Copy an initializer's result before it is overwritten, since other tensors may depend on it."""
        moment = self._held.pop(tensor, None)
        if self._rerun.replaced.get(moment) is tensor:
            self._rerun.replaced[moment] = tensor.detach().clone()

    def _bring_to(self, tensor: Tensor, value: Value) -> None:
        if self._held.get(tensor) != value.moment:
            values = self._repeat(self._names[tensor], value)
            self._release(tensor)
            tensor.copy_(values)
            self._held[tensor] = value.moment

    def _initialize(self, module: nn.Module) -> None:
        own = {each: self._recorded[each] for each in tensors_of(module).values() if each in self._recorded}
        initializer = _initializer(module)
        # transformers' ties weights on the meta device, and skips the rest.
        has_run = any(value.latest_in(module, INITIALIZERS) for value in own.values())
        if initializer is None or (has_run and not _is_of_transformers(module)):
            return
        # As the constructor left them. What was added or replaced later is not the initializer's.
        left = {each: value.latest_in(module, ("__init__",)) for each, value in own.items()}
        left = {each: value for each, value in left.items() if value and value.layout[0] == each.shape}
        unrecorded = {each for each, value in own.items() if value.step is None}
        # The copies of a module get the values of the first.
        calls = {(type(module), value.moment) for value in left.values() if value}
        if not unrecorded and calls <= self._initialized:
            return
        self._initialized |= calls
        for tensor, value in left.items():
            # transformers' overwrites, so a large model's numbers need not be drawn twice.
            if value and not _is_of_transformers(module):
                self._bring_to(tensor, value)
        before = {each: _fingerprint(each) for each in (*left, *unrecorded)}
        with _hidden(module, lambda each: each not in before):
            initializer()
        for tensor in (each for each, was in before.items() if _fingerprint(each) != was):
            value = left.get(tensor) or own[tensor]
            self._held[tensor] = value.moment
            if value.step is not None:
                self._rerun.replaced[value.moment] = tensor

    def give(self, agree: Callable[[Tensor], Tensor]) -> None:
        """`agree` broadcasts a generator's state from the first rank."""
        self._rerun = meta_recording.Rerun(agree)
        for module in dict.fromkeys(_children_first(self._model)):
            self._initialize(module)
        present = set(tensors_of(self._model).values())  # An initializer may have replaced some.
        for tensor in (each for each in self._needed if each in present):
            value = self._recorded[tensor]
            if (
                tensor.numel()
                and self._held.get(tensor) != value.moment
                and not self._rerun.has_values(value)
            ):
                raise DDPXError(
                    f"{self._names[tensor]} was built on the meta device, and no reset_parameters() gives it "
                    "values. Add that method to its module, or build the model in configure_model."
                )
            if tensor.numel():
                self._bring_to(tensor, value)
        for path, module in self._model.named_modules():
            for name, each in list(vars(module).items()):
                if type(each) is Tensor and each.is_meta and not each.requires_grad:
                    value = meta_recording.value_of(each)
                    if self._rerun.has_values(value):
                        vars(module)[name] = self._repeat(f"{path}.{name}", value)
