"""Keep users' text from running as a formula when a spreadsheet opens one of our CSV files."""

from typing import Any


def as_text(cell: Any) -> Any:
    if not isinstance(cell, str) or not cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell
