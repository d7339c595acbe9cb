import pytest
import torch
import torch_xla

from ddpx.backends.xla.ops import corrections
from ddpx.backends.xla.torch_patches import torch_device


@pytest.fixture
def corrected():
    torch_xla.sync(wait=True)
    corrections.install()
    torch.manual_seed(0)
    with torch_device.no_autograd_threads.applied():
        yield
