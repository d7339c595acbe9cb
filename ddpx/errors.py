"""The exceptions that ddpx raises, and how a message lists names and hides the secrets of a URL."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator

HIDDEN = "<secret>"
# A password may hold spaces, `@`, or `/` as in a database's URL. A name alone is a token only on the web. A
# part that is already hidden may hold the colon.
_USER_INFO = re.compile(
    r"""((?i:https?)?://) ([^/:\[\s]*:[^/\n]*) (?=@)
      | (://(?=[^/\s]*(?::|<secret)[^/\s]*@)|(?i:https?)://) ([^/\s]+) (?=@)
      | (://) ([^/:@\[\s]*(?::|<secret\d*>)(?!\d+[/,]|:)(?:(?!://)[^@\s])*) (?=@)""",
    re.VERBOSE,
)
# Off the web, a `?` with no `=` after it is part of a name.
_QUERY = re.compile(
    r"""((?i:https?)://[^?\s'"]*\? | ://[^?\s'"]*\?(?=[^\s'"]*(?:=|<secret))) ([^\s'"]*[^\s'".,:;)])""",
    re.VERBOSE,
)
# Where the text's end is known, a password is all from the first colon to the last `@`. If that holds a `?`,
# the `@` may lie in a query, whose rest is a secret too.
_ANY_USER_INFO = re.compile(
    r"""((?i:https?)?://) ([^/:\[]*(?::|<secret\d*>(?!@)) (?:(?!://)[^?])* (?:\?(?=.*@).*|(?=@)))
      | ((?i:https?)://) ([^/?]+) (?=@)""",
    re.VERBOSE | re.DOTALL,
)
_ANY_QUERY = re.compile(r"((?i:https?)://[^?]*\?|://[^?]*\?(?=.*(?:=|<secret)))(.+)", re.DOTALL)
Replace = Callable[[str], str]


def _replaced(text: str, patterns: Iterable[re.Pattern[str]], replace: Replace) -> str:
    def hide(found: re.Match[str]) -> str:
        before, secret = filter(None, found.groups())
        return before + replace(secret)

    for pattern in patterns if "://" in text else ():
        text = pattern.sub(hide, text)
    return text


def redacted_url(text: str, replace: Replace = lambda secret: HIDDEN) -> str:
    """Replace the user information and the query of each URL, and leave its host and path."""
    return _replaced(text, (_USER_INFO, _QUERY), replace)


def redacted_setting(text: str, replace: Replace) -> str:
    """Replace all of a config's value that could be a password or a query, however malformed its URL is."""
    return _replaced(text, (_ANY_USER_INFO, _ANY_QUERY), replace)


def redacted(message: str) -> str:
    """For showing. `bob:1234/xyz@host` may be a host, a port and a path, but is taken for a password."""
    if "://" not in message:
        return message
    words = re.split(r"(\s)", message)
    return redacted_url("".join(_replaced(each, [_ANY_USER_INFO], lambda _: HIDDEN) for each in words))


class DDPXError(RuntimeError):
    """Base of every error that ddpx raises."""

    def __str__(self) -> str:
        return redacted(super().__str__())


@contextlib.contextmanager
def os_errors_as(failure: str) -> Iterator[None]:
    """Raise an OSError as a DDPXError that starts with `failure`, such as "Cannot read PATH"."""
    try:
        yield
    except DDPXError:
        raise
    except OSError as error:
        raise DDPXError(f"{failure}: {error}.") from error


def install_hint(extra: str) -> str:
    return f"In the ddpx checkout run `pip install '.[{extra}]'`."


def listed(names: Iterable[str], most: int = 20) -> str:
    """The first few, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
