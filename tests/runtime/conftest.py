import pytest
import torch
import torch_xla

from ddpx.runtime import corrections, cpu_kernels


@pytest.fixture
def corrected():
    torch_xla.sync(wait=True)
    was_enabled = cpu_kernels.is_enabled()
    cpu_kernels.disable()
    corrections.install()
    torch.manual_seed(0)
    # As ddpx does: after an earlier test's backward pass on the CPU, autograd has no thread for XLA.
    with torch.autograd.set_multithreading_enabled(False):
        yield
    (cpu_kernels.enable if was_enabled else cpu_kernels.disable)()
