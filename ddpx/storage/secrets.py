"""Keep credentials out of all that is printed or saved, by replacing each with a mark such as `<secret1>`.

Configs and places hold only marks, and a secret is put back just where a client is made. The table of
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

from ddpx.errors import HIDDEN, DDPXError, redacted

# Linux starts no program with a variable of over 128 KiB, which a list of signed URLs can reach.
_TABLE, _PIECE_LENGTH = "DDPX_SECRETS", 100_000
MARK = re.compile(r"<secret(\d*)>")
OPTIONS = "storage_options"
# Wherever text is searched for a secret, a shorter one would match ordinary words and numbers.
_SHORTEST_SEARCHED = 8
_SERVER = re.compile(r"\w+://<secret\d*>@[^/\s]*")
_servers: dict[str, str] = {}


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
    """The mark that stands for it from now on."""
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


def map_leaves(value: Any, change: Callable[[Any, bool], Any], is_option: bool = False) -> Any:
    """`change` is told whether a leaf is within `storage_options`. What has no changed leaf is not copied."""
    if isinstance(value, dict):
        new = {
            change(key, False) if "://" in str(key) else key: map_leaves(
                each, change, is_option or key == OPTIONS
            )
            for key, each in value.items()
        }
        if all(key in new and new[key] is each for key, each in value.items()):
            return value
        (changed := copy.copy(value)).clear()
        changed.update(new)
        return changed
    if type(value) in (list, tuple):
        items = [map_leaves(each, change, is_option) for each in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
    leaf = change(value, is_option)
    return value if isinstance(value, str) and leaf == value else leaf


def _searched() -> list[str]:
    """With each password alone too, as a library may show it."""
    texts = [each for each in known() if isinstance(each, str)]
    passwords = [each.partition(":")[2] for each in texts if "://" not in each]
    return [each for each in {*texts, *passwords} if len(each) >= _SHORTEST_SEARCHED]


def hidden(value: Any, is_option: bool = False) -> Any:
    """Nested values, with marks for the values of `storage_options` and for the secrets in URLs."""

    def hide(leaf: Any, is_option: bool) -> Any:
        if is_option and type(leaf) in (str, int, float):
            return mark(leaf)
        return redacted(leaf, mark) if isinstance(leaf, str) else leaf

    return map_leaves(value, hide, is_option)


def removed(value: Any) -> Any:
    """For the records of code that was given the secrets themselves, and may have put one anywhere."""

    def remove(leaf: Any, is_option: bool) -> Any:
        if is_option and type(leaf) in (str, int, float):
            return HIDDEN
        return scrubbed(leaf) if isinstance(leaf, str) else leaf

    return map_leaves(value, remove) if _TABLE in os.environ else value


def restored(value: Any) -> Any:
    """Put a password back into each URL of a server that this process has since been given one for."""

    def restore(leaf: Any, _: bool) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return _SERVER.sub(lambda found: _servers.get(found[0], found[0]), leaf)

    return map_leaves(value, restore) if _servers else value


def revealed(value: Any, name: str = "") -> Any:
    """The inverse of `hidden`. `name` is the config's key, for the error."""

    def reveal(leaf: Any, _: bool) -> Any:
        if not isinstance(leaf, str) or not (numbers := MARK.findall(leaf)):
            return leaf
        table = known()
        if not all(0 < int(each or 0) <= len(table) for each in numbers):
            raise DDPXError(
                f"{name and f'{name}='}{unnumbered(leaf)} lacks its secret, since ddpx saves none. "
                f"Give {name or 'that key'} again on the command line, in full."
            )
        if MARK.fullmatch(leaf):
            return table[int(numbers[0]) - 1]
        whole = functools.partial(MARK.sub, lambda found: str(table[int(found[1]) - 1]))
        _servers.update({unnumbered(server): whole(server) for server in _SERVER.findall(leaf)})
        return whole(leaf)

    return map_leaves(value, reveal)


def unnumbered(value: Any) -> Any:
    """For values that come from another command, whose numbers stood for other secrets."""
    return map_leaves(value, lambda leaf, _: MARK.sub(HIDDEN, leaf) if isinstance(leaf, str) else leaf)


def scrubbed(text: str) -> str:
    """For what libraries and users' code say, which were given the secrets themselves."""
    if _TABLE not in os.environ:
        return text
    for secret in sorted(_searched(), key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return redacted(text)
