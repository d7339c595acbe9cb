"""The exceptions that ddpx raises, and the parts of a URL that no message may show."""

import re
from collections.abc import Callable

HIDDEN = "<secret>"
# A password may hold `@`, or `/` as in a database's URL. A name alone is a token only on the web.
_USER_INFO = re.compile(
    r"""(?P<before>://(?=[^/\s]*:[^/\s]*@)|(?i:https?)://)(?P<secret>[^/\s]+)(?=@)
      | (?P<before_slashes>://)(?P<with_slashes>[^/:@\[\s]*:(?!\d+[/,]|:)(?:(?!://)[^@\s])*)(?=@)""",
    re.VERBOSE,
)
# Off the web, a `?` with no `=` after it is part of a name.
_QUERY = re.compile(
    r"""(?P<before>(?i:https?)://[^?\s'"]*\?|://[^?\s'"]*\?(?=[^\s'"]*=))(?P<secret>[^\s'"]*[^\s'".,:;)])"""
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
