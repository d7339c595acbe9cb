"""Read JSON one value at a time, whether it is one array or a value on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ddpx.data.rows import MOST_CHARACTERS_A_ROW
from ddpx.errors import DDPXError

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
# The longest text that the decoder refuses only because its end is missing, as `-Infinit` is.
_LONGEST_LITERAL = 16


class _Cursor:
    """A position in text that arrives in pieces. What lies before it is forgotten."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._index, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def _advance_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._index, index)
        self._index = index

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long value is decoded only a few times."""
        held, more, length = self._text[self._index :], [], 0
        if len(held) > MOST_CHARACTERS_A_ROW:
            raise DDPXError(f"{self.where}, has over {MOST_CHARACTERS_A_ROW:,} characters.")
        for piece in self._pieces:
            more.append(piece)
            if (length := length + len(piece)) > min(len(held), MOST_CHARACTERS_A_ROW - len(held)):
                break
        self._text, self._index = "".join([held, *more]), 0
        return length > 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._index)):
            self._advance_to(len(self._text))
            if not self._read_more():
                return ""
        self._advance_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._index += 1
        return is_next

    def value(self) -> tuple[str, Any]:
        """The next one, and where it starts."""
        self.peek()
        where = self.where
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._index)
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._text) - _LONGEST_LITERAL
                if (is_near_the_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise DDPXError(f"{where}: it is no valid JSON ({error.msg.removesuffix(' at')}).") from None
            except (ValueError, RecursionError) as error:
                raise DDPXError(f"{where}: it is no valid JSON ({error}).") from None
            self._advance_to(end)
            return where, value


def json_values(pieces: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each value at the top of the text, or each item if that is an array, with where it is."""
    cursor, items = _Cursor(pieces, name), 0
    while cursor.peek():
        if not cursor.skip("["):
            yield cursor.value()
            continue
        while not cursor.skip("]"):
            where, value = cursor.value()
            yield f"{where}, item {(items := items + 1)}", value
            if not cursor.skip(",") and cursor.peek() != "]":
                raise DDPXError(f"{cursor.where}: the array needs a comma or its end after item {items}.")
