"""Make `.venv` hold ddpx and the extras named on the command line. Uses only the standard library."""

import ctypes
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON, UV = VENV / "bin" / "python", VENV / "bin" / "uv"
STAMP = VENV / "ddpx-installed.json"
HALF_MADE, UNFINISHED = VENV / "ddpx-making", VENV / "ddpx-installing"


def hardware_extras() -> set[str]:
    """The extra for this host's accelerator. Exits if this Python cannot load torch_xla."""
    sys.path.insert(0, str(ROOT))
    from ddpx.runtime import hardware  # Importing ddpx loads libpython from wherever this Python keeps it.

    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    try:
        ctypes.CDLL(f"libpython{version}.so.1.0")
    except OSError:
        sys.exit(
            f"torch_xla needs a shared libpython, which {sys.executable} lacks: install libpython{version} "
            "(Debian, Ubuntu), or build Python with --enable-shared."
        )
    return {kind for kind in ("tpu", "gpu") if hardware.device_count(kind)}


def fingerprint() -> str:
    # An editable install holds the checkout's path, so a moved checkout is installed again.
    parts = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    return hashlib.sha256(b"\0".join([*parts, bytes(ROOT)])).hexdigest()


def read_stamp() -> tuple[str, set[str]]:
    try:
        stamp = json.loads(STAMP.read_text())
    except (OSError, ValueError):
        return "", set()
    return stamp["fingerprint"], set(stamp["extras"])


def works(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def step(doing: str, *command: str | Path) -> None:
    print(f"{doing} ...", file=sys.stderr)
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode != 0:
        sys.exit(f"{doing} failed, for the reason above. Run the same command again to carry on.")


def share_pip_index() -> None:
    """uv reads none of pip's settings, and a machine behind a mirror has only those."""
    setting = [str(PYTHON), "-m", "pip", "config", "get", "global.index-url"]
    index = os.environ.get("PIP_INDEX_URL") or subprocess.run(setting, capture_output=True, text=True).stdout
    if index.strip() and "UV_INDEX_URL" not in os.environ:
        os.environ.setdefault("UV_DEFAULT_INDEX", index.strip())


def make_venv() -> None:
    python = os.path.realpath(sys.executable)  # Not the link in a .venv that is about to go.
    if not works(python, "-c", "import ensurepip"):
        sys.exit(f"{python} cannot make environments: install python3-venv (Debian, Ubuntu).")
    shutil.rmtree(VENV, ignore_errors=True)
    VENV.mkdir(exist_ok=True)
    HALF_MADE.touch()
    step("Making .venv", python, "-m", "venv", VENV)
    HALF_MADE.unlink()


def install(extras: set[str]) -> None:
    if HALF_MADE.exists() or not works(PYTHON, "--version"):
        make_venv()
    pinned = ["--constraint", "constraints.txt"]
    if not works(UV, "--version"):
        if not works(PYTHON, "-m", "pip", "--version"):
            step("Installing pip", PYTHON, "-m", "ensurepip")
        step("Installing uv", PYTHON, "-m", "pip", "install", "--quiet", "--ignore-installed", *pinned, "uv")
    share_pip_index()
    # An interrupted install can leave half a package that looks whole. Downloads are cached.
    options = ["--reinstall"] if UNFINISHED.exists() else []
    if sys.dont_write_bytecode:  # Otherwise every run would compile torch's sources again.
        options.append("--compile-bytecode")
    UNFINISHED.touch()
    project = f".[{','.join(sorted(extras))}]" if extras else "."
    arguments = ["--python", str(PYTHON), *pinned, *options, "--editable", project]
    step("Installing ddpx and PyTorch (about 7 GB the first time)", UV, "pip", "install", *arguments)
    STAMP.write_text(json.dumps({"fingerprint": fingerprint(), "extras": sorted(extras)}))
    UNFINISHED.unlink()


def main(extras: set[str]) -> None:
    extras |= hardware_extras()
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two first runs at once would install over each other.
        stamped, present = read_stamp()
        if stamped != fingerprint() or extras - present or UNFINISHED.exists() or not PYTHON.exists():
            install(extras | present)


if __name__ == "__main__":
    try:
        main(set(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to carry on.")
