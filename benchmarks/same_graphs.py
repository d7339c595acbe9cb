"""Check that this tree traces the same HLO as another commit, on the recipes and benchmark workloads."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
_DEADLINE_SECONDS = 3600


def graphs_of(tree: Path, names: Sequence[str], folder: Path) -> dict[str, str]:
    """The cases are this tree's, and the package that runs them is `tree`'s, laid out as in the wheel."""
    package = folder / "packages/ddpx"
    for source, target in (("ddpx", package), ("conf", package / "conf"), ("recipes", package / "recipes")):
        shutil.copytree(tree / source, target)
    (package.parent / "benchmarks").symlink_to(ROOT / "benchmarks")
    with open(folder / "log", "w") as log:
        status = subprocess.run(
            [sys.executable, "-m", "benchmarks.graph_cases", *names],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(package.parent)},
            stdout=log,
            stderr=log,
            timeout=_DEADLINE_SECONDS,
        ).returncode
    if status:
        sys.exit(f"The cases did not run. See {folder / 'log'}.")
    return {str(file.relative_to(folder / "hlo")): file.read_text() for file in folder.glob("hlo/*/*/*.hlo")}


def differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [name for name in sorted(before.keys() | after.keys()) if before.get(name) != after.get(name)]


def main(arguments: Sequence[str]) -> int:
    from benchmarks.graph_cases import cases

    parser = argparse.ArgumentParser(prog="scripts/same-graphs", description=__doc__)
    parser.add_argument("revision", metavar="REV")
    parser.add_argument("--cases", nargs="+", choices=cases(), default=list(cases()))
    options = parser.parse_args(arguments)
    archive = subprocess.run(
        ["git", "archive", "--end-of-options", options.revision], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        parser.error(f"{options.revision} is no commit of this repository")
    folder = ROOT / "outputs/same-graphs"
    shutil.rmtree(folder, ignore_errors=True)
    (source := folder / "source").mkdir(parents=True)
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    before = graphs_of(source, options.cases, folder / "before")
    after = graphs_of(ROOT, options.cases, folder / "after")
    for name in (different := differences(before, after)):
        print(f"differs: {name}")
    count = len(before.keys() | after.keys())
    print(f"{count - len(different)} of {count} graphs are the same. The HLO is in {folder}.")
    return 1 if different or not count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
