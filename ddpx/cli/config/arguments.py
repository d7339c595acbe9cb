"""Turn arguments as people type them into overrides that Hydra takes."""

from ddpx.cli.config import hiding, overrides, schema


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
    return overrides.quoted(f"++{argument}" if is_open and "=" in argument else argument)
