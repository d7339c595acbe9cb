"""A row of a data set, with the file and line that an error should name."""

from typing import Any, NamedTuple

from ddpx.errors import DDPXError

MOST_CHARACTERS_A_ROW = 2**26


class Row(NamedTuple):
    where: str
    # By name, in lower case.
    fields: dict[str, Any]

    def fault(self, cause: str) -> DDPXError:
        return DDPXError(f"{self.where}: {cause}.")


def row_of(where: str, fields: dict[Any, Any]) -> Row:
    named = {str(name).strip().lower(): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise DDPXError(
            f"{where}: two of its names differ only in letter case: {', '.join(map(str, fields))}."
        )
    return Row(where, named)


def is_empty(value: Any) -> bool:
    """Tables write a missing value as null, as empty text or, from pandas, as NaN."""
    return value in (None, "", [], {}) or value != value
