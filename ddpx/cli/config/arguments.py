"""Turn arguments as people type them into overrides that Hydra takes."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ddpx.cli.config import hiding, schema


def quoted(argument: str) -> str:
    """Quote a value that Hydra's grammar would refuse, such as a path with accents or brackets."""
    key, equals, value = argument.partition("=")
    if argument.startswith("-") or not equals or ("/" not in value and value.isascii()):
        return argument
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return argument


def as_override(argument: str) -> str:
    """Some keys are in no file of `conf/`, and still need no `+`."""
    argument = hiding.in_argument(argument)
    key = argument.partition("=")[0]
    section, _, name = key.partition(".")
    is_open = (
        key == "model.pretrained"
        or (name and section == "storage_options")
        or (name and section == "trainer" and name not in schema.Trainer.model_fields)
    )
    return quoted(f"++{argument}" if is_open and "=" in argument else argument)
