"""Find the examples in the manual's pages, and run them at a tiny size."""

import ast
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ddpx.host import hardware
from tests.cli.commands import run
from tests.harness import ROOT
from tests.manual import stand_ins

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A command that matches a pattern cannot run here, for that reason. The first match counts.
_OBSTACLES = {
    r"pip (install|compile)|add_eager": "it installs packages; tests/test_package.py installs the wheel",
    r"scripts/test( --all| --newest-torch)?$": "it runs these tests",
    r"--nnodes|launcher=slurm": "it needs a cluster",
    r"scripts/bench(?! --device gpu)": "it measures at full size; tests/test_benchmark.py runs it small",
    r"device[= ]gpu(?!.*--rehearse)|gpu-suite(?!.*--(list|rehearse))": (
        None if hardware.gpus() else "it needs a GPU"
    ),
    r"device[= ]tpu": None if hardware.tpu_chips() else "it needs a TPU",
    r"target=v\d": None if hardware.has_libtpu() else "it needs libtpu",
}
_TRAINS = r"(ddpx\.train|scripts/train)(?!.*--(help|cfg))"
# A command gets the further arguments of every pattern that it matches.
_SHRINKING = {
    _TRAINS: "trainer.max_steps=2 trainer.limit_val_batches=1 trainer.limit_test_batches=1",
    rf"^(?!torchrun|.*trainer\.devices).*{_TRAINS}": "trainer.devices=1",
    r"ddpx\.train .*data\.root=": "data.batch_size=2",
    r"ddpx\.train -m": "strategy.backend=eager",
    r"n_trials": "hydra.sweeper.n_trials=2",
    r"ddpx\.plan recipe=llm_fsdp": "model.name=llama-tiny data.sequence_length=33",
    r"ddpx\.train recipe=llm_fsdp .*data\.root": "model.name=llama-tiny data.sequence_length=33",
    r"recipe=resnet_tpu(?!.*--cfg)": "model=convnet data.image_size=8",
    r"steps/run\.py": "--cases decoder --beside --seconds 0.1",
    r"scripts/operators$": "abs --dtypes float32 --workers 1",
    r"tests\.native\.operators$": "abs",
    r"(scripts/zoo|tests\.zoo\.exports)$": "timm/resnet",
    r"scripts/replay-cases$": "--count 2",
    r"scripts/same-graphs": "--cases recipe-digits",
    r"gpu-suite --rehearse": "eager/one/collectives",
    r"bench --device gpu --rehearse": "--workloads resnet18 --contenders lightning",
}
_BLOCK = re.compile(r"^(<!-- output -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@dataclass
class Example:
    # "file", "python", "command", or "output" for lines that the example before it must print.
    kind: str
    text: str

    @property
    def obstacle(self):
        matches = (reason for pattern, reason in _OBSTACLES.items() if re.search(pattern, self.text))
        return next(matches, None) if self.kind == "command" else None


def find(page):
    found = []
    for is_output, language, text in _BLOCK.findall(page.read_text()):
        if is_output:
            found.append(Example("output", text))
        elif re.match(r"# \w+\.(py|yaml)\n", text):
            found.append(Example("file", text))
        elif language == "python":
            found.append(Example("python", text))
        elif language in ("sh", "bash"):
            lines = (re.sub(r"\s+# .*", "", line) for line in re.sub(r"\\\n\s*", "", text).splitlines())
            found += [Example("command", line) for line in lines if line]
        else:
            assert language in ("text", "json", "yaml"), f"{page.name} has a block of unknown kind: {text}"
    return found


def _shrunk(command):
    further = [arguments for pattern, arguments in _SHRINKING.items() if re.search(pattern, command)]
    return " ".join([command, *further]).replace("--standalone", "--standalone --local-addr=127.0.0.1")


def _as_script(code):
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    unset = {node.id for node in names} - {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return stand_ins.USERS_OWN + code if unset & {"model", "loader", "batch", "optimizer"} else code


def run_in_order(examples, folder, environment):
    """Return all that they printed. Each must succeed, and leave no process behind."""
    stand_ins.write(folder, "\n".join(example.text for example in examples))
    # The checkout's scripts, which here use the running Python and install nothing.
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    (folder / "scripts/environment.sh").write_text(f"root='{ROOT}'\nprepare() {{ :; }}\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = environment | {"PATH": path, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    printed = []
    for example in examples:
        print(example.text)  # pytest shows it if the example fails.
        if example.kind == "file":
            (folder / example.text.split()[1]).write_text(example.text)
        elif example.kind == "python":
            (folder / "example.py").write_text(_as_script(example.text))
            printed.append(run(sys.executable, "example.py", cwd=folder, env=environment))
        elif example.kind == "command":
            printed.append(run("bash", "-c", _shrunk(example.text), cwd=folder, env=environment))
        else:
            assert all(line in printed[-1] for line in example.text.splitlines()), printed[-1]
    return "".join(printed)
