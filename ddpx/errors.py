"""The exceptions that ddpx raises, and how a message lists names and hides the secrets of a URL."""

import re
from collections.abc import Callable, Iterable

HIDDEN = "<secret>"
# A password may hold `@`, or `/` as in a database's URL. A name alone is a token only on the web. A part that
# is already hidden may hold the colon.
_USER_INFO = re.compile(
    r"""(://(?=[^/\s]*(?::|<secret)[^/\s]*@)|(?i:https?)://) ([^/\s]+) (?=@)
      | (://) ([^/:@\[\s]*(?::|<secret\d*>)(?!\d+[/,]|:)(?:(?!://)[^@\s])*) (?=@)""",
    re.VERBOSE,
)
# Off the web, a `?` with no `=` after it is part of a name.
_QUERY = re.compile(
    r"""((?i:https?)://[^?\s'"]*\? | ://[^?\s'"]*\?(?=[^\s'"]*(?:=|<secret))) ([^\s'"]*[^\s'".,:;)])""",
    re.VERBOSE,
)


def redacted(text: str, replace: Callable[[str], str] = lambda secret: HIDDEN) -> str:
    """The text with the user information and the query of each of its URLs replaced."""

    def hide(found: re.Match[str]) -> str:
        before, secret = filter(None, found.groups())
        return before + replace(secret)

    return _QUERY.sub(hide, _USER_INFO.sub(hide, text)) if "://" in text else text


class DDPXError(RuntimeError):
    """Base of every error that ddpx raises."""

    def __str__(self) -> str:
        return redacted(super().__str__())


def listed(names: Iterable[str], most: int = 20) -> str:
    """The first few, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
