"""Keep credentials out of all that is printed or saved, by replacing each with a mark such as `<secret1>`.

Configs and paths hold only marks, and a secret is put back just where a client is made. The table of
secrets is in the environment, so that every process of a job has it and no file does.
"""

import copy
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from ddpx.errors import HIDDEN, DDPXError, redacted, redacted_setting, redacted_url

# Linux starts no program with a variable of over 128 KiB, which a list of signed URLs can reach.
_TABLE, _PIECE_LENGTH = "DDPX_SECRETS", 100_000
MARK = re.compile(r"<secret(\d*)>")
OPTIONS = "storage_options"
TYPES = (str, int, float)
# The names that lead to a value in nested containers.
Key = tuple[str, ...]
# Wherever text is searched for a secret, a shorter one would match ordinary words and numbers.
_SHORTEST_SEARCHED = 8
_SERVER = re.compile(r"\w+://<secret\d*>@[^/\s]*")
_servers: dict[str, str] = {}
# Each secret that code was given as a whole argument, with the argument's name.
_given: list[tuple[Key, Any]] = []


def _pieces() -> Iterator[str]:
    return (f"{_TABLE}_{index}" if index else _TABLE for index in itertools.count())


def known() -> list[Any]:
    text = ""
    for name in _pieces():
        text += (piece := os.environ.get(name, ""))
        if len(piece) < _PIECE_LENGTH:
            break
    return json.loads(text or "[]")


def mark(secret: Any) -> str:
    """Add a secret to the table, and return its mark."""
    if isinstance(secret, str) and MARK.fullmatch(secret):
        return secret
    if isinstance(secret, str) and HIDDEN not in secret:
        secret = revealed(secret)  # It may have been put together from other secrets.
    if secret not in (table := known()):
        table.append(secret)
        text = json.dumps(table)
        for name, start in zip(_pieces(), range(0, len(text) + 1, _PIECE_LENGTH), strict=False):
            os.environ[name] = text[start : start + _PIECE_LENGTH]
    return f"<secret{table.index(secret) + 1}>"


def map_leaves(value: Any, change: Callable[[Any, Key], Any], key: Key = ()) -> Any:
    """Apply `change(leaf, key)`, also to dict keys that are URLs. What has no changed leaf is not copied.

    `ddpx.nested` and pytree would import torch, which the command leaves to its ranks.
    """
    if isinstance(value, dict):
        new = {
            change(name, ()) if "://" in str(name) else name: map_leaves(each, change, (*key, str(name)))
            for name, each in value.items()
        }
        if all(name in new and new[name] is each for name, each in value.items()):
            return value
        (changed := copy.copy(value)).clear()
        changed.update(new)
        return changed
    if type(value) in (list, tuple):
        items = [map_leaves(each, change, (*key, str(index))) for index, each in enumerate(value)]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
    leaf = change(value, key)
    return value if isinstance(value, str) and leaf == value else leaf


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    return map_leaves(value, lambda leaf, _: change(leaf) if isinstance(leaf, str) else leaf)


def _searched() -> list[str]:
    """The secrets to look for in text. A library may show a password without its user's name."""
    texts = [each for each in known() if isinstance(each, str)]
    passwords = [each.partition(":")[2] for each in texts if "://" not in each]
    return [each for each in {*texts, *passwords} if len(each) >= _SHORTEST_SEARCHED]


def hidden(value: Any, key: Key = (), redact: Callable[..., str] = redacted_url) -> Any:
    """Nested values, with marks for the values of `storage_options` and for the secrets in URLs."""
    texts = sorted((each for each in known() if isinstance(each, str)), key=len, reverse=True)

    def hide(leaf: Any, key: Key) -> Any:
        if OPTIONS in key and type(leaf) in TYPES:
            return mark(leaf)
        if not isinstance(leaf, str):
            return leaf
        if "@" in leaf and redact is redacted_url:  # It would not find a malformed password by itself.
            for secret in (each for each in texts if f"://{each}@" in leaf):
                leaf = leaf.replace(f"://{secret}@", f"://{mark(secret)}@")
        return redact(leaf, mark)

    return map_leaves(value, hide, key)


def hidden_settings(values: Any, key: Key = ()) -> Any:
    """As `hidden`, for a config, whose URLs may be malformed."""
    return hidden(values, key, redacted_setting)


def removed(value: Any) -> Any:
    """Nested values with no secret, for records such as hyperparameters, whose code had the real ones."""

    def remove(leaf: Any, key: Key) -> Any:
        if type(leaf) in TYPES and (OPTIONS in key or (key[-1:], leaf) in _given):
            return HIDDEN
        return scrubbed(leaf) if isinstance(leaf, str) else leaf

    return map_leaves(value, remove) if _TABLE in os.environ else value


def restored(value: Any) -> Any:
    """Put a password back into each URL of a server that this process has since been given one for."""
    restore = functools.partial(_SERVER.sub, lambda found: _servers.get(found[0], found[0]))
    return _map_texts(value, restore) if _servers else value


def revealed(value: Any, name: str = "") -> Any:
    """The inverse of `hidden`. `name` is the config's key, for the error."""

    def reveal(leaf: Any, key: Key) -> Any:
        if not isinstance(leaf, str) or not (numbers := MARK.findall(leaf)):
            return leaf
        table = known()
        if not all(0 < int(each or 0) <= len(table) for each in numbers):
            raise DDPXError(
                f"{name and f'{name}='}{unnumbered(leaf)} lacks its secret, since ddpx saves none. "
                f"Give {name or 'that key'} again on the command line, in full."
            )
        if MARK.fullmatch(leaf):
            _given.append((key[-1:], secret := table[int(numbers[0]) - 1]))
            return secret
        whole = functools.partial(MARK.sub, lambda found: str(table[int(found[1]) - 1]))
        _servers.update({unnumbered(server): whole(server) for server in _SERVER.findall(leaf)})
        return whole(leaf)

    return map_leaves(value, reveal, tuple(name.split(".")))


def unnumbered(value: Any) -> Any:
    """Drop the marks' numbers, which stand for other secrets in another command."""
    return _map_texts(value, functools.partial(MARK.sub, HIDDEN))


def scrubbed(text: str) -> str:
    """Text with no secret, for what libraries and users' code print."""
    if _TABLE not in os.environ:
        return text
    for secret in sorted(_searched(), key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return redacted(text)
