"""`ddpx.DistributedDataParallel` in an ordinary loop, against torch's own on gloo."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from tests.harness import Counts, assert_close, collective_calls, compiled, is_xla, run_ranks


def both(make, ranks=None, **options):
    """The same model under ddpx, and under torch's DDP on the CPU. Each rank starts from its own."""
    torch.manual_seed(dist.get_rank())
    model, ours, gloo = make(), dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
    if ranks and dist.get_rank() not in ranks:
        return None
    reference = nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=gloo, **options)
    return ddpx.DistributedDataParallel(model.to(ddpx.init()), process_group=ours, **options), reference


def stepper(model, optimizer):
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def resnet(rank):
    import torch_xla

    def make():
        return torchvision.models.ResNet(
            torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=4
        ).double()

    device = ddpx.init()
    model, reference = both(make, bucket_cap_mb=10)
    step, expected = (
        stepper(each, torch.optim.SGD(each.parameters(), 0.01, 0.9)) for each in (model, reference)
    )
    counts, compiles = Counts(), []
    for run in [torch_xla.compile(step, full_graph=True)] * 3 + [ddpx.compile(step, strict=True)] * 2:
        inputs, labels = torch.randn(4, 3, 32, 32).double(), torch.randint(4, (4,))
        assert_close(run(inputs.to(device), labels.to(device)), expected(inputs, labels))
        compiles.append(counts.compiles)
    assert (compiles, counts.executions) == ([1, 1, 1, 2, 2], 5)  # Each orders the outputs in its own way.
    assert_close(model.module.state_dict(), reference.module.state_dict())


def test_a_resnet_compiles_once_and_matches_torch():
    run_ranks(resnet, 2, deadline=400)


def meanings(rank):
    device = ddpx.init()

    def normalized():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))

    def accumulate(model, batches):
        for index, batch in enumerate(batches):
            with model.no_sync() if index < len(batches) - 1 else contextlib.nullcontext():
                model(batch).sin().mean().backward()
        return [parameter.grad for parameter in model.parameters()], list(model.buffers())

    for options, ranks, run in [
        ({}, None, compiled(accumulate, strict=True)),
        ({"broadcast_buffers": False}, [0, 2], accumulate),
    ]:
        if pair := both(normalized, ranks, **options):
            batches, before = torch.randn(3, 5, 4), collective_calls("all_reduce")
            assert_close(run(pair[0], list(batches.to(device))), accumulate(pair[1], batches))
            assert collective_calls("all_reduce") - before == (0 if ranks else 1)

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
            self.layers[1].weight = self.layers[0].weight

        def forward(self, inputs, used, run=nn.Module.__call__):
            for index in used:
                inputs = run(self.layers[index], inputs) if index else self.layers[0](inputs)
            return {"output": inputs}

    def gradients(model, inputs, *arguments):
        model.zero_grad()
        model(inputs, *arguments)["output"].sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model, reference = both(Branching, find_unused_parameters=True)
    assert model.module.layers[1].weight is model.module.layers[0].weight
    inputs = torch.randn(2, 4)
    expected = gradients(reference, inputs, [rank])
    assert expected[-1] is None
    assert_close(ddpx.compile(gradients)(model, inputs.to(device), [rank]), expected)

    model, reference = both(Branching)
    expected = gradients(reference, inputs, range(4))
    recompute = lambda layer, inputs: checkpoint(layer, inputs, use_reentrant=True)  # noqa: E731
    assert_close(gradients(model, inputs.to(device), range(4), recompute), expected)
    compressed = ddpx.DistributedDataParallel(
        copy.deepcopy(reference.module).to(device), compression=torch.bfloat16
    )
    for rounded, exact in zip(gradients(compressed, inputs.to(device), range(4)), expected, strict=True):
        assert rounded.dtype == torch.float32 and (rounded.cpu() - exact).norm() < exact.norm() * 2**-6
    assert not torch.equal(compressed.module.layers[0].weight.grad.cpu(), expected[0])
    with pytest.raises(ddpx.DDPXError, match=r"did not use layers\.3\.weight"):
        gradients(model, inputs.to(device), range(3))
    with pytest.raises(ddpx.DDPXError, match=f"weight is not on {'xla:0' if is_xla() else 'cpu'}"):
        ddpx.DistributedDataParallel(nn.Linear(1, 1, device="cpu" if is_xla() else "meta"))


@pytest.mark.contract
def test_options_have_torchs_meanings():
    run_ranks(meanings, 3)
