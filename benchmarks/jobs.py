"""Whole jobs as a user times them, from the first import to the last checkpoint."""

import builtins
import inspect
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.report import Record, number, verdict, with_spread

NAMES = ("encoder", "images", "finetune")
# ddpx's first run starts with an empty compile cache, and its second finds what the first left.
RUNS = ("ddp", "ddpx", "ddpx-again")
_DEADLINE_SECONDS = 1800
_FINE_TUNING = """
    recipe=llm_finetune model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct model.lora_rank=8
    optimizer.lr=1e-3 data.root=chats.jsonl data.sequence_length=256 data.batch_size=1 device=cpu
"""
# The most time that the first run and the second may take, as multiples of ddp's.
_TARGETS = {"encoder": (1.35, 1.1), "images": (1.35, 1.1), "finetune": (1.25, 1.0)}


def _write_chats(folder: Path) -> None:
    """The data of docs/fine-tuning.md."""
    with (folder / "chats.jsonl").open("w") as file:
        for module in (builtins, math, os):
            for name, function in vars(module).items():
                if inspect.isroutine(function) and (text := inspect.getdoc(function)):
                    row = {"prompt": f"What is {module.__name__}.{name}?", "completion": text.splitlines()[0]}
                    print(json.dumps(row), file=file)


def _arguments(name: str, run: str) -> list[str]:
    strategy = run.removesuffix("-again")
    if name == "finetune":
        return ["-m", "ddpx.train", *_FINE_TUNING.split(), f"strategy={strategy}", f"run_dir=runs/{run}"]
    return [str(Path(__file__).with_name("short_job.py")), name, strategy]


def _measure(name: str, run: str, folder: Path) -> Record | RuntimeError:
    command = ["timeout", str(_DEADLINE_SECONDS), sys.executable, "-P", *_arguments(name, run)]
    environment = os.environ | {"DDPX_CACHE_DIR": str(folder / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    with (output := folder / "output").open("w") as file:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    if process.returncode:
        return RuntimeError(f"{name} failed under {run}:\n{output.read_text()[-2000:]}")
    # A whole job counts as one step.
    measures = {"step_ms": 1000 * seconds, "peak_mb": usage.ru_maxrss / 1024}
    return {"workload": name, "contender": run, "replicas": 1} | measures


def measure(names: Sequence[str], repeats: int) -> Iterator[Record | RuntimeError]:
    for _, name in itertools.product(range(repeats), names):
        with tempfile.TemporaryDirectory() as folder:
            _write_chats(Path(folder))
            yield from (_measure(name, run, Path(folder)) for run in RUNS)


def table(records: Sequence[Record], is_judged: bool = True) -> str:
    rows = []
    for name in dict.fromkeys(record["workload"] for record in records):
        peer, *own = ([r for r in records if (r["workload"], r["contender"]) == (name, run)] for run in RUNS)
        if not all([peer, *own]):
            continue
        cells = [f"`{name}`", number(statistics.median(each["step_ms"] for each in peer) / 1000)]
        for runs, most in zip(own, _TARGETS.get(name, (None, 1.25)), strict=True):
            speeds = [theirs["step_ms"] / ours["step_ms"] for theirs, ours in zip(peer, runs, strict=False)]
            cells.append(with_spread(speeds))
            if is_judged and most:
                cells[-1] += f" (≥ {1 / most:.2f}) {verdict(statistics.median(speeds) >= 1 / most)}"
        peaks = [max(each["peak_mb"] for each in runs) for runs in (*own, peer)]
        rows.append([*cells, ", ".join(map(number, peaks))])
    speeds_of = [f"Speed ÷ `ddp`'s: {each}" for each in ("first run", "run again")]
    return report.table(["Job", "`ddp`, s", *speeds_of, "Peak memory, MB: first, again, `ddp`"], rows)
