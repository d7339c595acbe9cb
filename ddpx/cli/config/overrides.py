"""Read and write Hydra's `KEY=VALUE` overrides, and turn dotted keys into nested ones and back."""

from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ddpx.storage.secrets import map_leaves


def parse(argument: str) -> Override:
    return OverridesParser.create().parse_override(argument)


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def values_of(argument: str) -> list[Any]:
    """Its value, or each of a sweep's. Text that Hydra's grammar refuses is one value."""
    try:
        override = parse(argument)
        values = list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
    except HydraException:
        return [argument.partition("=")[2]]
    return map_leaves(values, lambda leaf, _: leaf.text if isinstance(leaf, QuotedString) else leaf)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double if "'" in value else Quote.single).with_quotes()
    return "null" if value is None else str(value)


def with_values(argument: str, values: list[Any]) -> str:
    return f"{argument.partition('=')[0]}={','.join(map(_written, values))}"


def quoted(argument: str) -> str:
    """Quote a value that Hydra's grammar would refuse, such as a path with accents or brackets."""
    value = argument.partition("=")[2]
    if argument.startswith("-") or ("/" not in value and value.isascii()):
        return argument
    try:
        parse(argument)
    except HydraException:
        return with_values(argument, [value])
    return argument


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(node, dict):
        return {prefix: node}
    parts = (flattened(value, f"{prefix}.{key}".lstrip(".")) for key, value in node.items())
    return {key: value for part in parts for key, value in part.items()}


def nested(dotted: dict[str, Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    values = {} if into is None else into
    for key, value in dotted.items():
        *parents, last = key.split(".")
        section = values
        for name in parents:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[last] = value
    return values
