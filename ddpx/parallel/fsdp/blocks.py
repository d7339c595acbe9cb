"""Find the blocks of a model: the layers whose weights are gathered, or recomputed, together."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from ddpx.errors import DDPXError

# Classes, or their names.
LayerTypes = Sequence[type | str]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def check_layer_types(option: str, layer_types: Any) -> None:
    def is_kind(each: Any) -> bool:
        return isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module))

    if (
        not isinstance(layer_types, list | tuple | set)
        or not layer_types
        or not all(map(is_kind, layer_types))
    ):
        raise DDPXError(f"{option}={layer_types!r} is not a list of module classes or of their names.")


def _is_of(module: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(module, kind)
    return any(kind in (each.__name__, f"{each.__module__}.{each.__name__}") for each in type(module).__mro__)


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
        # A stage is mostly blocks itself.
        if is_repeated and is_callable and may_be(child) and _size(child) > 2 * sum(map(_size, inner)):
            yield child
        else:
            yield from inner


def find_blocks(model: nn.Module, layer_types: LayerTypes | None = None, option: str = "") -> list[nn.Module]:
    """In the model's order. None holds another."""
    for kind in layer_types or ():
        if not any(_is_of(module, kind) for module in model.modules() if module is not model):
            raise DDPXError(
                f"{option} names {getattr(kind, '__name__', kind)}, and the model has no such layer."
            )
    named = layer_types or {
        name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()
    }
    found = list(_outermost(model, lambda module: any(_is_of(module, kind) for kind in named)))
    if not layer_types:
        inside = {layer for block in found for layer in block.modules()}
        found += [block for block in _repeated(model, _has_layers) if inside.isdisjoint(block.modules())]
    chosen = set(found or _repeated(model, lambda module: True))
    return [module for module in model.modules() if module in chosen]


class Forward:
    """Stands in a module's own `forward`. A copy of the module gets what was there before."""

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = module.forward, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        return _unwrapped, (self.__wrapped__,)


def _unwrapped(forward: Any) -> Any:
    return forward
