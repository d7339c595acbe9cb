"""Draw a page's tables of speeds as one bar chart. It reads the page, so the two cannot disagree."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A bar: its row, its series, and its speed as a multiple of ddp's.
Bar = tuple[str, str, float]
FILE = "benchmark.svg"
_COLOURS = {
    "XLA": "#0072b2",
    "native": "#e69f00",
    "native, compile=True": "#009e73",
    "XLA, first run": "#56b4e9",
    "XLA, run again": "#0072b2",
}
_NATIVE = {"ddpx-native": "native", "ddpx-native-compile": "native, compile=True"}
_TICKS = (0.5, 1, 2, 4, 8, 16)


def section(mode: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {mode} -->\n).*(?=<!-- /{mode} -->)", re.DOTALL)


def _rows(page: str, mode: str) -> list[dict[str, str]]:
    """The section's first table, each row by the header's names."""
    table = re.search(r"(^\|.*\n)+", "".join(section(mode).findall(page)), re.MULTILINE)
    lines = table[0].replace("`", "").splitlines() if table else []
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]


def _figure(cell: str) -> float:
    return float(cell.split()[0])


def _steps(page: str) -> Iterator[Bar]:
    def label(row: dict[str, str]) -> str:
        return row["Workload"] + ("" if row["Replicas"] == "1" else f", {row['Replicas']} replicas")

    for row in _rows(page, "speed"):
        if row.get("ddp"):
            yield label(row), "XLA", _figure(row["ddp"])
    for row in _rows(page, "native"):
        if row["Peer"] == "ddp" and row["Contender"] in _NATIVE:
            yield label(row), _NATIVE[row["Contender"]], _figure(row["Steps a second ÷ the peer's"])


def _jobs(page: str) -> Iterator[Bar]:
    for row in _rows(page, "jobs"):
        for run in ("first run", "run again"):
            yield row["Job"], f"XLA, {run}", _figure(row[f"Speed ÷ ddp's: {run}"])


def _draw_panel(axes: Any, title: str, bars: list[Bar]) -> None:
    """Bars start at 1, on a scale on which each doubling has the same length."""
    position, middles, shown = 0, {}, {}
    for label in dict.fromkeys(label for label, _, _ in bars):
        own = [(series, speed) for each, series, speed in bars if each == label]
        for offset, (series, speed) in enumerate(own):
            shown[series] = axes.barh(position + offset, speed - 1, left=1, color=_COLOURS[series])
            axes.text(1.02 * max(speed, 1), position + offset, f"{speed:.2f}", va="center", size=8)
        middles[label], position = position + (len(own) - 1) / 2, position + len(own) + 1
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_yticks(list(middles.values()), list(middles))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(shown.values(), shown, loc="center right")
    axes.set_title(f"{title} ÷ Lightning's ddp, on a CPU. Above 1 is faster.", loc="left", size=10)


def draw(page: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    text = page.read_text()
    panels = {"Steps a second": list(_steps(text)), "Speed of a whole job": list(_jobs(text))}
    panels = {title: bars for title, bars in panels.items() if bars}
    heights = [0.8 + 0.2 * len(bars) for bars in panels.values()]
    figure = Figure((8, sum(heights)), layout="constrained")
    rows = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for (axes,), (title, bars) in zip(rows, panels.items(), strict=True):
        _draw_panel(axes, title, bars)
    # The same tables then give the same file, with its text as text.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ddpx"}):
        figure.savefig(page.with_name(FILE), metadata={"Date": None})
