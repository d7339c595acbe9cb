"""Scenarios for `activation_checkpointing`, run by test_requests.py. The oracle is the model without it."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ddpx
from tests.harness import Counts, assert_close, compiled, is_xla

WIDTH = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)


class Stateful(Block):
    """Its result depends on state that each call advances, in each way that a layer can."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.utils.parametrizations.spectral_norm(self.linear), nn.BatchNorm1d(WIDTH)
        self.code = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.register_buffer("written", torch.ones(()))
        self.register_buffer("replaced", torch.zeros(WIDTH))
        self.counts, self.log, self.features = {"calls": 0}, [], []
        self.norm.register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.features.append(output)

    def forward(self, x):
        self.counts["calls"] += 1
        self.log.append("called")
        self.written.data.add_(0.5)
        self.replaced = 0.5 * self.replaced + x.detach().mean(0)
        hidden = self.linear(self.norm(x) + self.replaced) + self.code
        self.code.data.mul_(0.5).add_(0.25)
        self.linear.bias.data.mul_(0.9)
        hidden = F.dropout(hidden * self.written.clone() * (1 / self.counts["calls"]), 0.25)
        return hidden.tanh() + self.features.pop().square().mean()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        result = torch.zeros_like(x)
        result.numpy()[:] = x.detach().numpy() * 2  # As a kernel outside torch would.
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


def in_place_through_views(block, x):
    hidden = block.linear(x.relu_())
    hidden[:, :2] = hidden[:, 2:4].clone().sin()
    hidden.T[3].mul_(2)
    hidden.data.clamp_(-0.5, 0.5)
    return hidden.sigmoid().square()


def written_after_it_is_saved(block, x):
    hidden = block.linear(x).tanh()
    block.linear.weight.data.mul_(0.5)
    result = hidden.square()
    hidden.data.add_(1)
    return result


def outside_torch(block, x):
    hidden = Doubling.apply(block.linear(x).sin())
    (scale := torch.ones(WIDTH)).numpy()[0] = 3
    return (hidden * scale).tanh()


def own_random_numbers(block, x):
    with torch.random.fork_rng():
        noise = torch.rand_like(x)
    own = torch.rand(x.shape, generator=block.generator)
    return F.dropout(block.linear(x * noise) * own, 0.5).sin() * torch.rand_like(x)


def own_settings(block, x):
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
        hidden = block.linear(x)[None, None]
        hidden = F.scaled_dot_product_attention(hidden, hidden, hidden)[0, 0].float()
    with torch.no_grad():
        scale = hidden.exp()
    return block.linear(hidden * scale).tanh()


def own_backward_pass(block, x):
    (slope,) = torch.autograd.grad(block.linear(x).tanh().sum(), x, create_graph=True)
    return checkpoint(lambda x: block.linear(x).sin(), slope.square(), use_reentrant=False).tanh()


def self_attention(block, x):
    """torch takes another route when query, key and value are one object, and for other strides."""
    x = Doubling.apply(x)
    return (block.attention(x, x, x)[0] @ block.linear.weight[:1].expand(2, WIDTH, WIDTH)).sum(
        0
    ) + block.linear(x)


class Doing(Block):
    def __init__(self, body):
        super().__init__()
        self.body, self.generator = body, torch.Generator().manual_seed(1)
        self.attention = nn.MultiheadAttention(WIDTH, 2, 0.5) if body is self_attention else None

    def forward(self, x):
        return self.body(self, x.clone())


def traced_sines():
    if is_xla():
        import torch_xla.debug.metrics as metrics

        return int(metrics.counter_value("xla::sin"))


def trained(make, device, steps, **options):
    """Each step makes two forward passes, so that the second changes what the first has read."""
    torch.manual_seed(0)
    blocks = nn.Sequential(nn.Linear(WIDTH, WIDTH), make(), make())
    model = ddpx.DistributedDataParallel(blocks.to(device), **options)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)

    def step(x):
        (loss := model(x).sin().mean() + model(x + 1).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run, batches, counts = compiled(step, strict=True), torch.randn(steps, 4, WIDTH), Counts()
    losses, traced = zip(*((run(x.to(device)), traced_sines()) for x in batches), strict=True)
    assert counts.compiles <= is_xla()
    assert steps < 6 or traced[-1] == traced[-2], "The last step was not replayed."
    return copy.deepcopy([each.cpu() for each in (*losses, *blocks.state_dict().values())]), blocks


def a_checkpointed_blocks_python_runs_once(rank, device):
    expected, _ = trained(Stateful, device, 6)
    for fsdp in (False, True):
        actual, blocks = trained(Stateful, device, 6, fsdp=fsdp, activation_checkpointing=[Stateful])
        assert_close(actual, expected)
        assert blocks[1].counts["calls"] == len(blocks[1].log) == 12


def whatever_a_checkpointed_block_does_with_tensors(rank, device):
    bodies = [in_place_through_views]
    if not is_xla():
        bodies += [
            written_after_it_is_saved,
            outside_torch,
            own_random_numbers,
            own_settings,
            own_backward_pass,
            self_attention,
        ]
    for body in bodies:
        expected, _ = trained(lambda body=body: Doing(body), device, 2)
        for fsdp in (False,) if is_xla() else (False, True):
            actual, _ = trained(
                lambda body=body: Doing(body), device, 2, fsdp=fsdp, activation_checkpointing=[Doing]
            )
            assert_close(actual, expected)


def a_checkpointed_block_frees_its_activations(rank, device):
    if is_xla():
        import torch_xla

        blocks = nn.Sequential(Doing(lambda block, x: block.linear(x).tanh())).to(device)
        model = ddpx.DistributedDataParallel(blocks, activation_checkpointing=[Doing])
        gradient = torch.autograd.grad(model(torch.ones(WIDTH).to(device)).sum(), blocks[0].linear.bias)
        graph = torch_xla._XLAC._get_xla_tensors_hlo(list(gradient))
        assert graph.count(" tanh(") == 1 and "opt-barrier" in graph
        return
    alive = []

    def body(block, x):
        alive.append(weakref.ref((hidden := block.linear(x).relu_()).untyped_storage()))
        return block.linear(F.dropout(hidden).square())

    for checkpointed in (False, [Doing]):
        model = ddpx.DistributedDataParallel(
            nn.Sequential(Doing(body)), activation_checkpointing=checkpointed
        )
        loss = model(torch.ones(2, WIDTH)).sum()
        assert (alive.pop()() is None) == bool(checkpointed)
        loss.backward(retain_graph=True)
        first = model.module[0].linear.weight.grad.clone()
        loss.backward()
        assert_close(model.module[0].linear.weight.grad, 2 * first)


def a_large_input_that_changes_between_the_passes(rank, device):
    if is_xla():  # There, every input is copied.
        return
    table = torch.ones(2**15, WIDTH)
    blocks = nn.Sequential(Doing(lambda block, x: (block.linear(x) + table).sin()))
    model, gradients = ddpx.DistributedDataParallel(blocks, activation_checkpointing=[Doing]), []
    for change in (lambda: None, lambda: table.data.zero_()):
        loss = model(torch.ones(WIDTH)).mean()
        change()
        gradients += torch.autograd.grad(loss, blocks[0].linear.bias)
    assert_close(*gradients)
    loss = model(torch.ones(WIDTH)).mean()
    table.add_(1)
    with pytest.raises(ddpx.DDPXError, match="changed in place before the backward pass"):
        torch.autograd.grad(loss, blocks[0].linear.bias)


SCENARIOS = [
    a_checkpointed_blocks_python_runs_once,
    whatever_a_checkpointed_block_does_with_tensors,
    a_checkpointed_block_frees_its_activations,
    a_large_input_that_changes_between_the_passes,
]
