"""Jobs started as users start them: by Lightning, by torchrun, by `ddpx.launch` and from a notebook."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import ddpx
from tests.harness import ROOT
from tests.lightning.modules import trainer

SCRIPT = """
import logging, os, sys, time
import ddpx
with ddpx.host.imports.uncollected():
    from tests.lightning.modules import Classifier, loader, trainer

class Faulty(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.current_epoch == 0:
            open(f"ready{self.global_rank}", "w").write(str(os.getpid()))
            if sys.argv[1] == f"rank {self.global_rank} raises":
                raise ValueError("a bad sample")
            if sys.argv[1] == "rank 0 is busy" and self.global_rank == 0:
                time.sleep(600)

endless = trainer(sys.argv[2], max_epochs=-1)
logging.getLogger("lightning.pytorch").setLevel(logging.INFO)  # As users have it.
endless.fit(Faulty(), loader(64))
"""


@contextlib.contextmanager
def started(folder, *arguments):
    """A process in a session of its own, whose members must all be gone when the block ends."""
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
        wait_until(lambda: not members(process.pid), 20, "a process outlived the job")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "output").read_text())


def members(session):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition, seconds, complaint):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("fault", "victim", "signal_number", "expected"),
    [
        pytest.param(
            "rank 1 raises", None, None, 'raise ValueError("a bad sample")', marks=pytest.mark.eager
        ),
        pytest.param(
            "rank 0 is busy", 1, signal.SIGKILL, "rank 1 was killed by signal 9", marks=pytest.mark.eager
        ),
        ("rank 0 dies", 0, signal.SIGKILL, "rank 0 died"),
        ("Ctrl-C", "all", signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_a_failed_or_interrupted_job_ends_everywhere(
    tmp_path, backend, fault, victim, signal_number, expected
):
    (tmp_path / "train.py").write_text(SCRIPT)
    ready = [tmp_path / f"ready{rank}" for rank in range(2)]
    with started(tmp_path, "train.py", fault, {"xla": "ddpx", "eager": "ddpx_eager"}[backend]) as process:
        wait_until(
            lambda: all(file.exists() and file.read_text() for file in ready), 200, "training did not start"
        )
        if victim == "all":
            os.killpg(process.pid, signal_number)
        elif victim is not None:
            os.kill(int(ready[victim].read_text()), signal_number)
        assert process.wait(30) != 0
    assert expected in (tmp_path / "output").read_text()


@pytest.mark.eager
def test_launch_reports_the_traceback_of_the_rank_that_raised(tmp_path):
    (tmp_path / "job.py").write_text(
        "import ddpx, torch.distributed as dist\n"
        "def work(rank, divisor):\n"
        "    1 / (rank - divisor)\n"
        "    dist.barrier()\n"
        "ddpx.launch(work, args=(1,), devices=2, backend='eager')\n"
    )
    with started(tmp_path, "job.py") as process:
        assert process.wait(200) == 1
    last_error = (tmp_path / "output").read_text().split("ddpx.errors.DDPXError: ")[-1]
    assert last_error.startswith("rank 1 raised") and "ZeroDivisionError" in last_error


NOTEBOOK = """
import ddpx, torch
from torch.utils.data import DataLoader
from tests.lightning.modules import Classifier, loader, trainer

class DefinedHere(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("ranks", float(self.trainer.world_size))
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

torch.ones(1, requires_grad=True).sum().backward()
module, expected = DefinedHere(), DefinedHere()
inputs, labels = loader(64).dataset.tensors
(fitter := trainer("ddpx", 2)).fit(module, loader(64, 32))
assert fitter.callback_metrics["ranks"] == 2 and len(fitter.strategy.report()["graphs"]) == 1

predictions = trainer("ddpx", 2).predict(module, DataLoader(inputs, 32))
torch.testing.assert_close(torch.cat(predictions), module(inputs))

# One replica runs in the kernel itself, where a backward pass on the CPU has already run.
trainer("ddpx", 1).fit(expected, loader(64, 64))
torch.testing.assert_close(module.state_dict(), expected.state_dict())
assert module.loss((inputs, labels)) < DefinedHere().loss((inputs, labels))
"""


@pytest.mark.slow
def test_a_notebook_trains_on_two_replicas(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[0].execution_count == 1


NO_METADATA = """
import sys
import ddpx
assert "torch" not in sys.modules
import requests

def refuse(url, **_):
    raise SystemExit(f"asked {url}")

requests.get = refuse
import lightning as L
for strategy in ("auto", "ddp", "ddpx"):
    L.Trainer(strategy=strategy, accelerator="auto", logger=False)
from ddpx.backends.xla.runtime import lazy
assert not lazy.is_started()

# The stub does catch the request that ddpx prevents.
print("reached the control")
import os
assert not [name for name in os.environ if name.startswith("TPU_")], "a job on real TPUs would inherit these"
from torch_xla._internal import tpu
ddpx.backends.xla.on_import.no_metadata_query.undo()
tpu.version()
"""


def test_no_trainer_asks_the_metadata_server_once_ddpx_is_imported():
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "PJRT_"))
    }
    done = subprocess.run(
        [sys.executable, "-c", NO_METADATA], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.stdout == "reached the control\n" and "asked http://metadata" in done.stderr, done.stderr


def test_rank_without_local_rank_places_a_host_or_is_refused(monkeypatch):
    given = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    monkeypatch.setattr(os, "environ", os.environ | given)
    # Some platforms count hosts in these two variables.
    assert trainer("ddpx", devices=4, num_nodes=2).strategy.rank_info().rank == 4
    with pytest.raises(ddpx.DDPXError, match=r"RANK=1 contradicts num_nodes=1.*devices=1 and num_nodes=2"):
        trainer("ddpx", devices=2).strategy.rank_info()
