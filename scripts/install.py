"""Make `.venv` hold ddpx and the extras named on the command line. Uses only the standard library.

An extra written as `NAME?` is one that the caller can do without.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON, UV = VENV / "bin" / "python", VENV / "bin" / "uv"
STAMP = VENV / "ddpx-installed.json"
HALF_MADE, UNFINISHED = VENV / "ddpx-making", VENV / "ddpx-installing"
PINNED = ("--constraint", "constraints.txt")
NEEDED_FOR = {
    "tpu": "training on a TPU and planning for one",
    "gpu": "training on a GPU and planning for one",
    "gpu-cuda13": "training on a GPU with CUDA 13",
    "plan": "planning",
    "text": "the recipes for text",
    "sweep": "sweeps with Optuna or on SLURM",
    "tensorboard": "logger=tensorboard",
    "wandb": "logger=wandb",
    "mlflow": "logger=mlflow",
    "finetune": "pretrained models and recipe=llm_finetune",
    "data": "streams from Parquet, WebDataset and Hugging Face",
    "s3": "s3:// URLs",
    "gcs": "gs:// URLs",
    "dev": "the tests",
}


def hardware_extras() -> set[str]:
    """The extra for this host's accelerator. Exits if this Python cannot load torch_xla."""
    sys.path.insert(0, str(ROOT))
    from ddpx.backends.xla.on_import import load_libpython
    from ddpx.host import hardware

    load_libpython()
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


def read_stamp() -> tuple[str, set[str], set[str]]:
    """The fingerprint, the extras that were installed, and those that could not be."""
    try:
        stamp = json.loads(STAMP.read_text())
    except (OSError, ValueError):
        return "", set(), set()
    return stamp["fingerprint"], set(stamp["extras"]), set(stamp.get("failed", []))


def write_stamp(extras: set[str], failed: set[str]) -> None:
    stamp = {"fingerprint": fingerprint(), "extras": sorted(extras), "failed": sorted(failed)}
    STAMP.write_text(json.dumps(stamp))


def requirements(extra: str) -> list[str]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    found = []
    for item in listed:
        nested = re.fullmatch(r"ddpx\[(.*)]", item)
        found += [each for name in nested[1].split(",") for each in requirements(name)] if nested else [item]
    return found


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


def installed_files() -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in VENV.glob("lib/*/site-packages/*")}


def uv_install(*arguments: str) -> bool:
    """Whether it worked. uv fetches everything before it changes anything, so most failures do no harm."""
    before, was_unfinished = installed_files(), UNFINISHED.exists()
    # Otherwise every run would compile torch's sources again.
    options = ["--compile-bytecode"] if sys.dont_write_bytecode else []
    UNFINISHED.touch()
    command = [str(UV), "pip", "install", "--python", str(PYTHON), *PINNED, *options, *arguments]
    succeeded = False
    try:
        succeeded = subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0
    finally:  # After Ctrl-C too.
        is_untouched = installed_files() == before
        if succeeded or (is_untouched and not was_unfinished):
            UNFINISHED.unlink()
    if not succeeded and not is_untouched:
        sys.exit("Installing stopped halfway, for the reason above. Run the same command again to carry on.")
    return succeeded


def get_uv() -> None:
    if HALF_MADE.exists() or not works(PYTHON, "--version"):
        make_venv()
    if not works(UV, "--version"):
        if not works(PYTHON, "-m", "pip", "--version"):
            step("Installing pip", PYTHON, "-m", "ensurepip")
        step("Installing uv", PYTHON, "-m", "pip", "install", "--quiet", "--ignore-installed", *PINNED, "uv")
    share_pip_index()


def install_ddpx(*options: str) -> None:
    print("Installing ddpx and PyTorch (about 7 GB the first time) ...", file=sys.stderr)
    if not uv_install(*options, "--editable", "."):
        sys.exit("Installing ddpx failed, for the reason above. Run the same command again to carry on.")


def install_extra(extra: str, *options: str) -> bool:
    print(f"Installing the extra {extra} ...", file=sys.stderr)
    wanted = requirements(extra)
    if uv_install(*options, *wanted):
        return True
    lacking = [item for item in wanted if len(wanted) == 1 or not uv_install("--quiet", item)]
    print(
        f"Could not install {', '.join(lacking or wanted)}, for the reason above. .venv is still usable: "
        f"training on a CPU works without it, as does all but {NEEDED_FOR[extra]}. "
        f"To try again, run `python3 scripts/install.py {extra}`.",
        file=sys.stderr,
    )
    return False


def main(arguments: list[str]) -> int:
    required = {name for name in arguments if not name.endswith("?")}
    for_this_host = hardware_extras()
    wanted = {name.removesuffix("?") for name in arguments} | for_this_host
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two first runs at once would install over each other.
        stamped, present, failed = read_stamp()
        # An interrupted install can leave half a package that looks whole. Downloads are cached.
        options = ["--reinstall"] if UNFINISHED.exists() else []
        if stamped != fingerprint() or options or not PYTHON.exists():
            get_uv()
            install_ddpx(*options)
            wanted, present, failed = wanted | present, set(), set()
            write_stamp(present, failed)
        for extra in sorted(wanted - present - (failed - required - for_this_host)):
            get_uv()
            (present if install_extra(extra, *options) else failed).add(extra)
            write_stamp(present, failed - present)
    return int(bool(required - present))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to carry on.")
