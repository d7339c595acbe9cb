"""Install ddpx without its XLA stack, for the Python that runs this, and leave its torch as it is.

Further arguments go to pip.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
XLA_MARKER = "platform_machine == 'x86_64'"


def main(arguments: list[str]) -> int:
    # An environment made by uv has no pip.
    has_pip = importlib.util.find_spec("pip") is not None
    if not has_pip and shutil.which("uv") is None:
        sys.exit(f"{sys.executable} has no pip, and uv is not on the PATH. Run `python -m ensurepip` first.")
    pip = (
        [sys.executable, "-m", "pip", "install"]
        if has_pip
        else ["uv", "pip", "install", "-p", sys.executable]
    )
    pins = [f"torch=={metadata.version('torch')}"] if importlib.util.find_spec("torch") else []
    # From a copy, so that the installed package does not ask for torch 2.9.0 at pip's next run either.
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ddpx", "conf", "recipes"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "LICENSE", folder)
        lines = (ROOT / "pyproject.toml").read_text().splitlines(keepends=True)
        Path(folder, "pyproject.toml").write_text("".join(line for line in lines if XLA_MARKER not in line))
        return subprocess.run([*pip, *pins, folder, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
