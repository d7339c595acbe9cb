"""`python -m ddpx.check`: test ddpx on this host's devices, and print a table for a bug report."""

import argparse
import json
import os
import platform
import resource
import sys
import tempfile
import uuid
from importlib import metadata
from pathlib import Path

import ddpx
from ddpx import storage
from ddpx.backends import registry
from ddpx.backends.xla.runtime import cuda_plugin
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.membership import identity
from ddpx.patches import Changes

Row = tuple[str, str, str]
_CPU_REPLICAS = 2
# Of the variables that a bug report shows. None holds a secret.
_SETTINGS = (
    "TPU_",
    "CLOUD_TPU_",
    "PJRT_",
    "XLA_",
    "LIBTPU_",
    "NCCL_",
    "GLOO_",
    "CUDA_VISIBLE",
    "DDPX_POD",
    "SLURM_STEP_",
)
# These speak one version of the PJRT interface, and ddpx relies on their private parts.
_PINNED = {"torch": "2.9.0", "torch_xla": "2.9.0", "lightning": "2.6"}
# By the extra that brings each.
_PLUGINS = {
    "tpu": ("libtpu", "0.0.21"),
    "gpu": ("jax-cuda12-pjrt", "0.7.1"),
    "gpu-cuda13": ("jax-cuda13-pjrt", "0.7.2"),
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
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="ddpx-check-") as folder, Changes() as changes:
        if backend == "xla":
            changes.environ(DDPX_CACHE_DIR=folder)

        def launch(names: list[str]) -> bool:
            crash, written = None, Path(folder, "verdicts")
            written.write_text("")
            try:
                ddpx.launch(suite.run, (Path(folder), names), kind, devices, timeout, backend=backend)
            except RuntimeError as error:
                crash = _last_line(error)
            verdicts = [json.loads(line) for line in written.read_text().splitlines()]
            rows.extend((name, "pass" if passed else "FAIL", detail) for name, passed, detail in verdicts)
            if crash is not None:
                first, *others = names[len(verdicts) :] or ["exit"]
                rows.extend([(first, "FAIL", crash), *((name, "not run", "") for name in others)])
            return crash is None

        is_whole = launch([name for name in suite.checks(backend) if name != suite.AFTER_A_RESTART])
        if backend == "xla" and is_whole and identity.from_environment() == identity.RankInfo():
            launch([suite.AFTER_A_RESTART])
        elif backend == "xla":
            rows.append((suite.AFTER_A_RESTART, "not run", "it needs new processes, and so no launcher"))
    return rows


def _storage_row(url: str) -> Row:
    try:
        file, contents = storage.at(url) / f"ddpx-check-{uuid.uuid4().hex}", os.urandom(2**20)
        storage.write(file, contents)
        is_whole = file.read_bytes() == contents and file.name in storage.listing(file.parent)
        file.unlink()
    except (OSError, DDPXError) as error:
        return "storage", "FAIL", _last_line(error)
    return "storage", "pass" if is_whole else "FAIL", "wrote, listed, read and removed 1 MiB"


def _for_a_bug_report(rows: list[Row]) -> str:
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    lines = [
        f"ddpx {ddpx.__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"{hardware.tpu_chips()} TPU chips, {hardware.gpus()} GPUs, {os.cpu_count()} cores, "
        f"at most {resource.getrlimit(resource.RLIMIT_NOFILE)[1]} open files",
        *settings,
        "",
        _table(rows),
    ]
    return "\n".join(["For a bug report, paste this block:", "", "```", *lines, "```"])


def _export(folder: Path) -> int:
    from ddpx.planning.planner import export_steps

    try:
        export_steps(folder.expanduser().absolute())
    except (DDPXError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"Copy {folder} to a machine that has jax, and there run its run.py with Python.")
    return 0


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


def _rows(backend: str, device: str, devices: int | None, timeout: float) -> list[Row]:
    rows = [_version_row(*pin) for pin in _PINNED.items()]
    try:
        backend, kind = registry.choose(backend, device)
        if backend != "xla":
            rows = [("back end", "pass", backend), ("torch", "pass", metadata.version("torch")), rows[-1]]
        if kind != "cpu" and backend == "xla":
            rows.append(_version_row(*_PLUGINS[cuda_plugin.extra() if kind == "gpu" else kind]))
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
    parser.add_argument("--backend", choices=registry.NAMES, default="auto")
    parser.add_argument("--device", choices=("auto", "cpu", "tpu", "gpu"), default="auto")
    parser.add_argument(
        "--devices", type=int, help="processes on this host: by default one a device, or 2 on a CPU"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, help="the longest wait for another rank, in seconds"
    )
    parser.add_argument("--storage", metavar="URL", help="also try this place for checkpoints")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="only write steps for jax to run")
    options = parser.parse_args(arguments)
    if options.export:
        if vars(options) | {"export": None} != vars(parser.parse_args([])):
            parser.error("--export runs nothing on this host, and takes no other option")
        return _export(options.export)
    rows = _rows(options.backend, options.device, options.devices, options.timeout)
    rows += [_storage_row(options.storage)] if options.storage else []
    failed = [name for name, result, _ in rows if result == "FAIL"]
    if failed or identity.from_environment().local_rank == 0:
        print(f"Failed: {', '.join(failed)}." if failed else "All checks passed.", _for_a_bug_report(rows))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
