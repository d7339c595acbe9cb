"""Take secrets out of what Hydra is given, since it prints and saves that, and out of what is printed."""

import re
import sys
from collections.abc import Collection
from typing import Any

from omegaconf import Node, OmegaConf

from ddpx.cli.config import overrides
from ddpx.errors import HIDDEN, redacted, redacted_setting
from ddpx.storage import secrets
from ddpx.storage.secrets import OPTIONS, Key

# With up to five more inside one another.
INTERPOLATION = re.compile(r"(\$" + r"\{(?:[^{}]|" * 5 + r"\{[^{}]*\}" + r")*\}" * 5 + ")")
_REFERENCE = re.compile(r"\$\{secret:\d+\}")


def _resolve(number: int, *, _node_: Node) -> Any:
    """Only Hydra's own plugins, such as a sweeper with a database, get the secret itself."""
    key, secret = _node_._get_full_key(""), secrets.revealed(mark := f"<secret{number}>")
    if key == "hydra.job.override_dirname":  # People name folders and trackers' runs after it.
        return f"secret{number}"
    if key.startswith("hydra."):
        return secret
    return secrets.hidden_settings(secret) if "://" in str(secret) else mark  # A URL must stay one.


def register() -> None:
    OmegaConf.register_new_resolver("secret", _resolve, replace=True)


def reference(secret: Any) -> str:
    """The `${secret:N}` that stands for a value."""
    return re.sub(r"<secret(\d+)>", r"${secret:\1}", secrets.mark(secret))


def _hide_literals(secret: Any) -> str:
    """Hide all but the interpolations, or their placeholders, which only name where a secret is."""
    if not isinstance(secret, str):
        return reference(secret)
    parts = re.split(f"(\0|{INTERPOLATION.pattern[1:-1]})", secret)
    return "".join(part if index % 2 or not part else reference(part) for index, part in enumerate(parts))


def _hide_in_urls(text: str) -> str:
    # An interpolation's colons and quotes are no part of the URL, and its arguments may be URLs themselves.
    inner = (
        re.sub(r"""[^'"{}]+""", lambda found: redacted_setting(found[0], reference), each)
        for each in INTERPOLATION.findall(text)
    )
    flat = INTERPOLATION.sub("\0", text)
    scheme = "://" if flat.startswith("\0") and "://" not in flat else ""  # It may give the URL's start.
    hidden = redacted_setting(scheme + flat, _hide_literals).removeprefix(scheme)
    return re.sub("\0", lambda _: next(inner, ""), hidden)


def referring(values: Any, key: Key = ()) -> Any:
    """Unresolved values, with `${secret:N}` in the place of each secret."""

    def refer(leaf: Any, key: Key) -> Any:
        if isinstance(leaf, str):  # It may be a copy of what an earlier command saved.
            leaf = _REFERENCE.sub(HIDDEN, secrets.unnumbered(leaf))
        if OPTIONS in key and type(leaf) in secrets.TYPES and leaf != "???":
            return _hide_literals(leaf)
        return _hide_in_urls(leaf) if isinstance(leaf, str) else leaf

    return secrets.map_leaves(values, refer, key)


def in_argument(argument: str) -> str:
    key, text = overrides.key_of(argument), argument.partition("=")[2]
    if "=" not in argument or "://" in key:  # No override, but Hydra's error would quote it.
        return redacted(argument)
    if argument.startswith("-") or not any(each in argument for each in (OPTIONS, "://", "${")):
        return argument
    values = overrides.values_of(argument)
    # A comma in a password would make a sweep of its halves, in neither of which it shows as one.
    if len(values) > 1 and text.count("://") == 1 and text[0] not in "'\"":
        is_split = redacted(text) != text and all(redacted(str(each)) == str(each) for each in values)
        values = [text] if is_split else values
    hidden = referring(values, tuple(key.split(".")))
    return argument if hidden == values else overrides.with_values(argument, hidden)


def at_keys(argument: str, keys: Collection[Key]) -> str:
    """Hide what an override gives these keys."""

    def hide(leaf: Any, key: Key) -> Any:
        return _hide_literals(leaf) if key in keys and type(leaf) in secrets.TYPES else leaf

    values, key = overrides.values_of(argument), tuple(overrides.key_of(argument).split("."))
    hidden = [secrets.map_leaves(each, hide, key) for each in values]
    return argument if hidden == values else overrides.with_values(argument, hidden)


class _Scrubbing:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(secrets.scrubbed(text) if isinstance(text, str) else text)
        return len(text)


def on_screen() -> None:
    """Libraries and users' code are given the secrets themselves, and may print them or raise them."""
    sys.stdout, sys.stderr = _Scrubbing(sys.stdout), _Scrubbing(sys.stderr)  # type: ignore[assignment]
