"""`python -m ddpx.check`: test ddpx on this host's devices, and print a table for a bug report."""

import argparse
import json
import platform
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import ddpx
from ddpx import backends
from ddpx.errors import DDPXError
from ddpx.membership import identity

Row = tuple[str, str, str]
_CPU_REPLICAS = 2
# These speak one version of the PJRT interface, and ddpx relies on their private parts.
_PINNED = {
    "cpu": {"torch": "2.9.0", "torch_xla": "2.9.0", "lightning": "2.6"},
    "tpu": {"libtpu": "0.0.21"},
    "gpu": {"jax-cuda12-pjrt": "0.7.1"},
}


def _version_row(package: str, wanted: str) -> Row:
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        return package, "FAIL", f"not installed; needs {wanted}"
    if f"{found.partition('+')[0]}.".startswith(f"{wanted}."):
        return package, "pass", found
    return package, "FAIL", f"{found}; needs {wanted}"


def _device_rows(backend: str, kind: str, devices: int | None, timeout: float) -> list[Row]:
    from ddpx.checking import suite

    if devices is None and kind == "cpu" and identity.from_environment().world_size == 1:
        devices = _CPU_REPLICAS
    crash = None
    with tempfile.TemporaryDirectory(prefix="ddpx-check-") as folder:
        try:
            ddpx.launch(suite.run, (Path(folder),), kind, devices, timeout, backend=backend)
        except RuntimeError as error:
            crash = _last_line(error)
        written = Path(folder, "verdicts")
        lines = written.read_text().splitlines() if written.exists() else []
    rows = [(name, "pass" if passed else "FAIL", detail) for name, passed, detail in map(json.loads, lines)]
    if crash is not None:
        first, *others = list(suite.checks(backend))[len(rows) :] or ["exit"]
        rows += [(first, "FAIL", crash), *((name, "not run", "") for name in others)]
    return rows


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


def _rows(backend: str, device: str, devices: int | None, timeout: float) -> list[Row]:
    rows = [_version_row(*pin) for pin in _PINNED["cpu"].items()]
    if backend == "eager":
        rows = [("torch", "pass", metadata.version("torch")), rows[-1]]
    try:
        kind = backends.choose_device(backend, device)
        rows += [_version_row(*pin) for pin in _PINNED[kind].items() if kind != "cpu" and backend == "xla"]
        return rows + _device_rows(backend, kind, devices, timeout)
    except (DDPXError, ImportError) as error:
        return [*rows, ("start", "FAIL", _last_line(error))]


def _table(rows: list[Row]) -> str:
    """Markdown that is also easy to read as it is."""
    rows = [("Check", "Result", "Detail"), *rows]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines = [f"| {name:{widths[0]}} | {result:{widths[1]}} | {detail} |" for name, result, detail in rows]
    return "\n".join([lines[0], f"|{'-' * (widths[0] + 2)}|{'-' * (widths[1] + 2)}|--------|", *lines[1:]])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ddpx.check", description=__doc__)
    parser.add_argument("--backend", choices=("xla", "eager"), default="xla")
    parser.add_argument("--device", choices=("auto", "cpu", "tpu", "gpu"), default="auto")
    parser.add_argument(
        "--devices", type=int, help="processes on this host: by default one a device, or 2 on a CPU"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, help="the longest wait for another rank, in seconds"
    )
    options = parser.parse_args(arguments)
    rows = _rows(options.backend, options.device, options.devices, options.timeout)
    failed = [name for name, result, _ in rows if result == "FAIL"]
    if failed or identity.from_environment().local_rank == 0:
        print(f"ddpx {ddpx.__version__}, Python {platform.python_version()}, {platform.platform()}\n")
        print(_table(rows))
        print(f"\nFailed: {', '.join(failed)}." if failed else "\nAll checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
