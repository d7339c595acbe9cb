"""Find the blocks of a model: the layers whose weights are gathered, or recomputed, together."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ddpx.errors import DDPXError
from ddpx.parallel.options import LayerTypes

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _is_of(module: nn.Module, layer_type: type | str) -> bool:
    if isinstance(layer_type, type):
        return isinstance(module, layer_type)
    return any(
        layer_type in (each.__name__, f"{each.__module__}.{each.__name__}") for each in type(module).__mro__
    )


def _outermost(module: nn.Module, is_block: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_block(child) else _outermost(child, is_block)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_layers(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _repeated(module: nn.Module, may_be: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    counts = collections.Counter(map(type, module.children()))
    for child in module.children():
        inner = list(_repeated(child, may_be))
        is_repeated = isinstance(module, _CONTAINERS) and counts[type(child)] > 1
        is_callable = type(child).forward is not nn.Module.forward
        # A child that consists mostly of blocks, as a ResNet's stage does, is not one itself.
        if is_repeated and is_callable and may_be(child) and _size(child) > 2 * sum(map(_size, inner)):
            yield child
        else:
            yield from inner


def find_blocks(model: nn.Module, layer_types: LayerTypes | None = None, option: str = "") -> list[nn.Module]:
    """The blocks in the model's order. No block contains another."""
    for layer_type in layer_types or ():
        if not any(_is_of(module, layer_type) for module in model.modules() if module is not model):
            name = getattr(layer_type, "__name__", layer_type)
            raise DDPXError(f"{option} names {name}, and the model has no such layer.")
    named = layer_types or {
        name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()
    }
    found = list(_outermost(model, lambda module: any(_is_of(module, layer_type) for layer_type in named)))
    if not layer_types:
        inside = {layer for block in found for layer in block.modules()}
        found += [block for block in _repeated(model, _has_layers) if inside.isdisjoint(block.modules())]
    chosen = set(found or _repeated(model, lambda module: True))
    return [module for module in model.modules() if module in chosen]


class Forward:
    """Wraps a module's `forward`. A copy or a pickle of the module gets the unwrapped one."""

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = module.forward, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        return _unwrapped, (self.__wrapped__,)


def _unwrapped(forward: Any) -> Any:
    return forward
