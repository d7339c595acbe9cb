"""Turn the labels in a table, as people and their tools write them, into classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from ddpx.errors import DDPXError, listed

# F1 counts in a table of this many rows and columns.
MOST_CLASSES = 5000
# pandas writes 1 as 1.0 in a column that has a gap. With three zeros, it may be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?!000$)0+")


def name_of(label: Any) -> str:
    """The same for 1, "1", 1.0 and " 1.0 "."""
    name = unicodedata.normalize("NFC", str(label).strip())
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(name)) else name


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def classes_among(labels: Iterable[tuple[str, str]], source: str) -> list[str]:
    """The sorted names. Each label comes with the file and line that has it."""
    first: dict[str, tuple[str, str]] = {}
    for name, where in labels:
        other, there = first.setdefault(name.casefold(), (name, where))
        if other != name:
            raise DDPXError(
                f"{where} has the label {name!r}, and {there} has {other!r}. "
                "Spell them alike, or list both in data.classes if they are two classes."
            )
    names = [name for name, _ in first.values()]
    if not 2 <= len(names) <= MOST_CLASSES:
        raise DDPXError(
            f"A classifier needs from 2 to {MOST_CLASSES:,} classes, and {source} has {len(names):,}: "
            f"{listed(map(repr, names), 5)}. Check data.label_column."
        )
    return sorted(names, key=int) if all(map(_is_integer, names)) else sorted(names)


def numbering(classes: Sequence[str], may_be_numbers: bool) -> dict[str, int]:
    """Each label's class. If the classes are words, `may_be_numbers` also lets 0 stand for the first."""
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        raise DDPXError(f"data.classes has a name twice: {listed(classes)}.")
    if not may_be_numbers or any(map(_is_integer, classes)):
        return numbers
    return numbers | {str(number): number for number in numbers.values()}
