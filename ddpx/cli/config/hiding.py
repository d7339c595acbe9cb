"""Take secrets out of what Hydra is given, since it prints and saves that, and out of what is printed."""

import re
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import Node, OmegaConf

from ddpx.errors import HIDDEN, redacted
from ddpx.storage import secrets

_INTERPOLATION = re.compile(r"(\$\{.*\})")
_REFERENCE = re.compile(r"\$\{secret:\d+\}")


def _resolve(number: int, *, _node_: Node) -> Any:
    """Only Hydra's own plugins, such as a sweeper with a database, get the secret itself."""
    key, secret = _node_._get_full_key(""), secrets.revealed(mark := f"<secret{number}>")
    if key == "hydra.job.override_dirname":  # People name folders and trackers' runs after it.
        return f"secret{number}"
    if key.startswith("hydra."):
        return secret
    return secrets.hidden(secret) if "://" in str(secret) else mark  # A URL must stay one.


def register() -> None:
    OmegaConf.register_new_resolver("secret", _resolve, replace=True)


def _reference(secret: Any) -> str:
    """An interpolation in the secret names where a secret is, and stays."""
    parts = _INTERPOLATION.split(secret) if isinstance(secret, str) else [secret]
    marks = (
        part if index % 2 or part in ("", HIDDEN) else secrets.mark(part) for index, part in enumerate(parts)
    )
    return re.sub(r"<secret(\d+)>", r"${secret:\1}", "".join(marks))


def referring(values: Any, is_option: bool = False) -> Any:
    """Unresolved values, with `${secret:N}` in the place of each secret."""

    def refer(leaf: Any, is_option: bool) -> Any:
        if isinstance(leaf, str):  # It may be a copy of what an earlier command saved.
            leaf = _REFERENCE.sub(HIDDEN, secrets.unnumbered(leaf))
        if is_option and type(leaf) in (str, int, float) and leaf != "???":
            return _reference(leaf)
        if not isinstance(leaf, str):
            return leaf
        # An interpolation's colons and quotes are no part of the URL, and it may hold a URL itself.
        inner = "".join(_INTERPOLATION.findall(leaf))
        flat = leaf.replace(inner, "\0") if inner else leaf
        hidden = redacted(flat, lambda secret: _reference(secret.replace("\0", inner)))
        return hidden.replace("\0", redacted(inner, _reference))

    return secrets.map_leaves(values, refer, is_option)


def _plain(element: Any) -> Any:
    if isinstance(element, dict):
        return {key: _plain(each) for key, each in element.items()}
    if isinstance(element, list):
        return list(map(_plain, element))
    return element.text if isinstance(element, QuotedString) else element


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double if "'" in value else Quote.single).with_quotes()
    return "null" if value is None else str(value)


def in_argument(argument: str) -> str:
    key, equals, text = argument.partition("=")
    is_option = secrets.OPTIONS in key.lstrip("+~").split(".")
    if not equals or "://" in key:  # No override, but Hydra's error would quote it.
        return redacted(argument)
    if argument.startswith("-") or not (is_option or "://" in text or secrets.OPTIONS in text):
        return argument
    try:
        override = OverridesParser.create().parse_override(argument)
        values = _plain(
            list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
        )
    except HydraException:
        values = [text]
    # A comma in a password would make a sweep of its halves, in neither of which it shows as one.
    if len(values) > 1 and text.count("://") == 1 and text[0] not in "'\"" and redacted(text) != text:
        values = values if redacted(str(values)) != str(values) else [text]
    hidden = referring(values, is_option)
    return argument if hidden == values else f"{key}={','.join(map(_written, hidden))}"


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
