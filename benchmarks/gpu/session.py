"""One run of the GPU suite or benchmark: its options, its deadline, and the files that it writes."""

import argparse
import contextlib
import dataclasses
import faulthandler
import json
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import ddpx
from benchmarks.gpu import STARTED
from benchmarks.gpu import host as hosts
from benchmarks.gpu.host import Host
from benchmarks.gpu.pool import Outcome, Pool, Task
from benchmarks.report import table

PASS, FAIL, NOT_RUN = "pass", "**FAIL**", "not run"
ROOT = Path(__file__).parents[2]
_MINUTES, _REHEARSAL_MINUTES = 8, 60
# Kept back from the time limit, to end processes and write the tables.
_CLOSING_SECONDS = 15
_LONGEST_DETAIL = 200
_ENVIRONMENT = {
    # No network: no metadata server, no model hub, and sockets on loopback alone.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    # The pool counts one core for each process.
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # multiprocessing cleans up after the processes that the pool kills, and need not say so.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    detail: str = ""
    seconds: float = 0
    measures: dict[str, Any] = field(default_factory=dict)


def plain_verdict(outcome: Outcome) -> tuple[str, Any]:
    """A task passes if all its processes end well. The first one's result is the detail."""
    if fault := outcome.fault():
        return FAIL, fault
    result = outcome.exits[0].result
    return (PASS, result) if isinstance(result, str | dict) else (FAIL, "it ended early, with no result")


@dataclass(frozen=True)
class Part:
    """A task, and how to judge it. The verdict's second half is a row's detail, or its measures."""

    task: Task
    judge: Callable[[Outcome], tuple[str, Any]] = plain_verdict
    lacks: str | None = None  # Why it cannot run in this environment.


class Section(Protocol):
    """The parts behind one table."""

    parts: Sequence[Part]

    def review(self, rows: dict[str, Row]) -> list[Row]:
        """The section's rows, after any checks that compare one with another."""

    def table(self, rows: Sequence[Row]) -> str: ...


def cell(text: str) -> str:
    """An error's message as one cell of a Markdown table."""
    text = " ".join(text.split())
    text = text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "…"
    return text.replace("|", "\\|").replace("<", "&lt;")


def checks_table(rows: Sequence[Row], host: Host) -> str:
    lines = [
        [f"`{row.name}`", "" if row.result == NOT_RUN else host.name, row.result, cell(row.detail)]
        for row in rows
    ]
    return table(["Part", "Device", "Result", "Detail"], lines)


def _positive(text: str) -> float:
    if not 0 < float(text) < 10**4:
        raise ValueError(text)
    return float(text)


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run at a tiny size on the CPU, to find mistakes")
    add("--minutes", type=_positive, help=f"default: {_MINUTES}, or {_REHEARSAL_MINUTES} for a rehearsal")
    add("--jobs", type=int, help="processes that may work at once (default: one a core)")
    add("--output", type=Path, help="the folder for results (default: a new one in outputs/gpu)")
    return parser


def find_host(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Host:
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        return hosts.find(options.rehearse)
    except ddpx.DDPXError as error:
        parser.error(str(error))


def _context(host: Host, parts: Sequence[Part]) -> Any:
    """CUDA does not survive a fork, and an import may start it. Without CUDA, forking saves the imports."""
    if not host.is_rehearsal:
        return multiprocessing.get_context("spawn")
    modules = ["ddpx", "benchmarks.gpu.session", "ddpx.lightning.strategy", "torch._dynamo"]
    if any(part.task.is_timed for part in parts):
        modules += ["torchvision", "timm", "peft"]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules)
    return context


def _set_aside_earlier_results(folder: Path, device: str) -> dict[str, Row]:
    """Move an earlier command's files to a numbered folder. Return all rows that passed on this device."""
    if (folder / "results.json").exists():
        (place := folder / f"earlier-{len(list(folder.glob('earlier-*'))) + 1:03}").mkdir()
        for name in ("results.json", "results.md", "failures.log"):
            with contextlib.suppress(FileNotFoundError):
                (folder / name).rename(place / name)
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("earlier-*/results.json"))]
    rows = (Row(**row) for record in records if record.get("device") == device for row in record["rows"])
    return {row.name: row for row in rows if row.result == PASS}


class _Results:
    """The files are written anew after each part, so that a run which is killed loses nothing."""

    def __init__(self, folder: Path, heading: str, device: str, sections: Sequence[Section]) -> None:
        self._folder, self._heading, self._sections = folder, heading, sections
        self._parts = {part.task.name: part for section in sections for part in section.parts}
        folder.mkdir(parents=True, exist_ok=True)
        self._rows = _set_aside_earlier_results(folder, device) | {
            name: Row(name, NOT_RUN, part.lacks or "the run ended early")
            for name, part in self._parts.items()
        }
        self._device, self.is_complete = device, True
        (folder / "failures.log").write_text("")
        self._save()

    def add(self, outcome: Outcome) -> Row:
        name = outcome.task.name
        result, found = (NOT_RUN, outcome.not_run) if outcome.not_run else self._parts[name].judge(outcome)
        detail, measures = ("", found) if isinstance(found, dict) else (found, {})
        self._rows[name] = row = Row(name, result, detail, round(outcome.seconds, 1), measures)
        self.is_complete &= result != NOT_RUN
        if result != PASS:
            with (self._folder / "failures.log").open("a") as file:
                for index, each in enumerate(outcome.exits):
                    print(f"===== {name}, process {index}, exit code {each.code}\n{each.log}", file=file)
        self._save()
        return row

    def rows(self) -> list[Row]:
        return [row for section in self._sections for row in section.review(self._rows)]

    def text(self) -> str:
        tables = [section.table(section.review(self._rows)) for section in self._sections if section.parts]
        return "\n\n".join([self._heading, *tables]) + "\n"

    def _save(self) -> None:
        rows = [dataclasses.asdict(row) for row in self.rows()]
        record = {"heading": self._heading, "device": self._device, "rows": rows}
        for name, text in {"results.md": self.text(), "results.json": json.dumps(record, indent=1)}.items():
            (draft := self._folder / f"{name}.partial").write_text(text)
            draft.replace(self._folder / name)


def run(command: Sequence[str], options: argparse.Namespace, host: Host, sections: Sequence[Section]) -> int:
    """Return 1 if a row failed, 3 if none did but some were cut off, and otherwise 0."""
    end = STARTED + 60 * (options.minutes or (_REHEARSAL_MINUTES if host.is_rehearsal else _MINUTES))
    # The last resort, should this process itself be stuck. The workers end when it does.
    faulthandler.dump_traceback_later(max(end - time.monotonic() - 1, _CLOSING_SECONDS), exit=True)
    folder = options.output or Path("outputs/gpu", f"{datetime.now():%Y-%m-%d-%H-%M-%S}")
    try:
        results = _Results(folder, f"`{shlex.join(command)}`. {host.heading()}", host.name, sections)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write the results to {folder}: {error}")
    print(f"{host.heading()}\nResults go to {folder} as they arrive.", file=sys.stderr)
    # nvidia-smi numbers the cards in the order of the bus.
    os.environ.update(_ENVIRONMENT, CUDA_VISIBLE_DEVICES=host.card, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    parts = [part for section in sections for part in section.parts if not part.lacks]
    with tempfile.TemporaryDirectory(prefix="ddpx-gpu-", ignore_cleanup_errors=True) as scratch:
        cores = options.jobs or host.cores
        pool = Pool(_context(host, parts), Path(scratch), cores, host.free_gigabytes, end - _CLOSING_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda *_: pool.stop("the run was interrupted"))
        for outcome in pool.run([part.task for part in parts]):
            row = results.add(outcome)
            step = f"{row.measures['step_ms']:.2f} ms a step" if "step_ms" in row.measures else ""
            line = f"{row.name}: {row.result.strip('*')} ({row.seconds:.0f} s) {cell(row.detail or step)}"
            print(line, file=sys.stderr, flush=True)
        print(results.text(), end="", flush=True)
    if any(row.result == FAIL for row in results.rows()):
        print(f"Some rows failed. Their output is in {folder / 'failures.log'}.", file=sys.stderr)
        return 1
    return 0 if results.is_complete else 3
