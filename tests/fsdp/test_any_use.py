"""Whatever is done to a sharded tensor gives the values of a whole one, or a refusal that names it."""

import copy
import pickle
import random
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import ddpx
from ddpx.collectives import job
from ddpx.parallel.fsdp import conversion
from ddpx.parallel.fsdp.dispatch import LOWERED_BY_AUTOCAST
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor
from tests.harness import Counts, assert_close, compiled, init, is_xla, run_ranks
from tests.parallel.scenarios import assert_passes


def sharded(values, requires_grad=False):
    current, parameter = job.current(), nn.Parameter(values.detach().clone(), requires_grad)
    spec = ShardSpec(current.world)
    conversion.shard_parameter(parameter, spec.own_shard(parameter), spec)
    parameter.hold(current.backend.upload([parameter.local_shard()])[0])
    return parameter


def tensors_of(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def values_of(value):
    return [each.detach().cpu().clone() for each in tensors_of(value)]


def is_writable(tensor):
    """torch itself refuses to write to elements that overlap."""
    return tensor.layout == torch.strided and tensor.is_floating_point() and 0 not in tensor.stride()


# Every operator of torch's table


def call_then_write(function, sample, make):
    """The results, and the arguments after a write to each result. It shows both aliasing and writes."""
    given = tree_map_only(torch.Tensor, make, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    result = function(given[0], *given[1], **given[2])
    before = values_of(result)
    for each in filter(is_writable, tensors_of(result)):
        each.fill_(7)
    return before, values_of(given)


def operator_table(rank):
    from torch.testing._internal.common_methods_invocations import op_db

    init()
    warnings.simplefilter("ignore")
    wrong, refused, count = set(), set(), 0

    def plain(tensor):
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def cut(tensor):
        return sharded(plain(tensor)).data if tensor.is_floating_point() else plain(tensor)

    for op in op_db:
        if "empty" in op.name or not op.supports_dtype(torch.float32, "cpu"):  # Their values are undefined.
            continue
        torch.manual_seed(0), random.seed(0)
        samples = [each for each, _ in zip(op.sample_inputs("cpu", torch.float32), range(4), strict=False)]
        for sample in samples[-2:]:
            if any(each.layout != torch.strided for each in tensors_of((sample.input, sample.args))):
                continue
            for function in filter(None, (op.op, op.inplace_variant)):
                try:
                    expected = call_then_write(function, sample, plain)
                except Exception:
                    continue
                count += 1
                try:
                    assert_close(call_then_write(function, sample, cut), expected)
                except ddpx.DDPXError:
                    refused.add(op.name)
                except Exception as error:
                    wrong.add(f"{op.name}: {error!r}"[:300])
    return sorted(wrong), refused, count


@pytest.mark.slow
@pytest.mark.eager
def test_every_operator_views_and_writes_as_on_a_whole_tensor():
    ((wrong, refused, count),) = run_ranks(operator_table, 1)
    assert not wrong, "\n".join(wrong)
    assert count > 1000
    # In place, these change a tensor's shape or strides. The others write from one rank's batch.
    reshaping = {
        "addbmm",
        "nn.functional.dropout3d",
        "as_strided",
        "resize_",
        "resize_as_",
        "squeeze",
        "t",
        "transpose",
        "unsqueeze",
    }
    assert not [
        name for name in refused - reshaping if not re.search("embedding|(batch|instance)_norm", name)
    ]


# Sequences

VIEWS = [
    lambda t: t.data,
    lambda t: t.detach(),
    lambda t: t.mT,
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[..., torch.tensor(1)],
    lambda t: t.ravel(),
    lambda t: t.reshape(-1, 2),
    lambda t: t.view_as(torch.empty(t.numel(), device=t.device)),
    lambda t: t.swapaxes(0, -1),
    lambda t: t.tensor_split(2)[1],
    lambda t: t.unbind(-1)[0],
    lambda t: t.diagonal(),
    lambda t: t.unfold(0, 1, 1),
    lambda t: t.contiguous(),
    lambda t: t.to(torch.float32),
    lambda t: F.dropout(t, training=False),
    lambda t: torch.atleast_3d(t),
]
WRITES = [
    lambda t, other: t.mul_(0.5),
    lambda t, other: t.add_(1),
    lambda t, other: t.zero_(),
    lambda t, other: t.copy_(other),
    lambda t, other: t.lerp_(other, 0.25),
    lambda t, other: t.clamp_(-0.5, 0.5),
    lambda t, other: t.__setitem__(t > 0, 0.125),
    lambda t, other: t.__setitem__(0, 3),
    lambda t, other: torch.sub(other.expand_as(t), 1, out=t),
    lambda t, other: torch._foreach_add_([t], [other]),
    lambda t, other: F.relu(t, inplace=True),
    lambda t, other: nn.init.eye_(t),
]


def swap(one, other):
    one.data, other.data = other.data, one.data


ASSIGNMENTS = [
    swap,
    lambda one, other: setattr(one, "data", other.data),
    lambda one, other: setattr(one, "data", other.data.clone()),
    lambda one, other: setattr(one, "data", one.data * 0.5 + other.data),
    lambda one, other: one.set_(other.data),
]


def sequence(seed, make):
    """Every tensor's values after each action. The last of the first four starts as a plain tensor."""
    draw, first = random.Random(seed), torch.randn(4, 3, 4, generator=torch.Generator().manual_seed(seed))
    pool = [*map(make, first[:3]), make(first[3]).detach().clone()]
    for _ in range(12):
        kind, (one, other) = draw.random(), draw.sample(range(len(pool)), 2)
        view, write, assign = map(draw.choice, (VIEWS, WRITES, ASSIGNMENTS))
        with torch.set_grad_enabled(kind < 0.2):
            if kind < 0.4 and one != 3:
                yield lambda: pool.append(view(pool[one])), pool  # noqa: B023
            elif kind < 0.8:
                yield lambda: write(pool[one].data, pool[other].detach().clone()), pool  # noqa: B023
            elif one % 3 != other % 3:
                # Memory that a plain tensor keeps cannot be shared, so that one only ever swaps.
                pair = (one % 3, 3) if assign is swap and other % 2 else (one % 3, other % 3)
                yield lambda: assign(pool[pair[0]], pool[pair[1]]), pool  # noqa: B023


def random_views_writes_swaps_and_ties_give_a_whole_models_values(rank, device):
    seeds, done = range(8 if is_xla() else 30), 0
    for seed in seeds:
        ours = sequence(seed, lambda values: sharded(values, True))
        for (action, whole), (same, cut) in zip(
            sequence(seed, lambda values: nn.Parameter(values.clone())), ours, strict=True
        ):
            try:
                action()
            except (RuntimeError, IndexError, ValueError):
                continue  # It does not fit that tensor's shape.
            same()
            done += 1
            assert cut[0].device == device
            torch.testing.assert_close(values_of(cut), values_of(whole), msg=lambda text: f"{seed}: {text}")  # noqa: B023
    assert done > 5 * len(seeds)


# What cannot be shared, and what autograd and autocast add


def numpy_writes_arrive_and_memory_that_cannot_be_shared_is_refused(rank, device):
    if is_xla():  # An array is always on the host.
        return
    one, other = sharded(torch.zeros(3, 2)), sharded(torch.ones(2, 3))
    one.data.numpy().fill(0.5)
    (array := one.data.numpy())[2] = 2
    assert one.cpu().tolist() == [[0.5, 0.5], [0.5, 0.5], [2, 2]]
    one.data.apply_(lambda value: value + 1)
    assert one.cpu()[0, 0] == 1.5
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0
    with pytest.raises(ddpx.DDPXError, match="cannot share the memory of a view"):
        one.data = other.data.T
    with pytest.raises(ddpx.DDPXError, match="would change the layout"):
        one.data.t_()
    earlier, other.data = other.data, other.data.T
    assert other.shape == (3, 2)
    with pytest.raises(ddpx.DDPXError, match="its data became a view of itself"):
        earlier.sum()
    one.data = (plain := torch.zeros(7))[:6].view(3, 2)
    with pytest.raises(ddpx.DDPXError, match="cannot share a part of their memory"):
        other.data = plain[1:].view(3, 2)
    with pytest.raises(ValueError, match="read-only"):
        plain.numpy()[0] = 1

    model = ddpx.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), fsdp=True)
    model.module[1].weight.data = model.module[0].weight.data
    model(torch.ones(2)).sum().backward()
    with pytest.raises(ddpx.DDPXError, match=r"cannot update both 0\.weight and 1\.weight"):
        torch.optim.SGD(model.parameters(), 1).step()


def trained_with(change, device, fsdp):
    """The weights, and what `change` yields, with some steps after each `yield`. The last are replayed."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    next(changes := change(layers))
    model = ddpx.DistributedDataParallel(layers, fsdp=True) if fsdp else layers
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.02), []

    def step(x):
        model(x).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    run = compiled(step) if fsdp else step
    for shown in changes:
        seen += values_of(shown)
        for _ in range(4):
            run(torch.ones(3).to(device))
    return seen + values_of(layers.state_dict())


def taken_before_sharding(layers):
    row, state, square = layers[0].weight.data[1], layers.state_dict(), layers[1].weight.detach().T
    yield
    yield row, state
    row.zero_()
    state["1.bias"].add_(1)
    yield row, state, square
    row.note = "It is pickled too."
    yield copy.deepcopy(state), square.max(), pickle.loads(pickle.dumps(row))


def assigned_to_data(layers):
    yield
    layers[0].weight.data = (plain := torch.ones(4, 3).to(layers[0].weight.device))
    yield plain
    plain[0].mul_(2)
    yield plain
    nn.utils.vector_to_parameters(flat := (torch.arange(26) / 26).to(plain.device), layers.parameters())
    yield plain, flat
    flat[10:].data.mul_(0.5)
    yield plain, flat
    layers[0].weight.data = plain
    yield plain, flat


def tensors_that_would_share_a_weights_memory_follow_it(rank, device):
    for change in (taken_before_sharding, assigned_to_data):
        assert_close(trained_with(change, device, True), trained_with(change, "cpu", False))


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        context.save_for_backward(weight)
        return weight * weight

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Mixed(nn.Module):
    """A block in which autocast rounds some matrices, and leaves others exact."""

    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(5, 6), nn.Linear(6, 6)
        self.shift, self.teacher = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6, 6), False)

    def forward(self, hidden, tokens):
        hidden = self.up(hidden).float() + self.table(tokens) + Squared.apply(self.shift[1:])
        with torch.no_grad():
            self.teacher.data = self.teacher.data * 0.996 + self.up.weight.data * 0.004
        self.shift[0].data.mul_(0.5)
        return hidden + (hidden @ self.teacher.T).float()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Mixed(), Mixed()])

    def forward(self, hidden, tokens):
        for block in self.blocks:
            hidden = block(hidden, tokens)
        return hidden.square().mean()


def backward_has_the_data_of_its_forward_pass_and_a_shallow_copy_shares_memory(rank, device):
    results = []
    for is_sharded in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        wrapped = ddpx.DistributedDataParallel(model, fsdp=True) if is_sharded else model
        loss = wrapped(torch.ones(2, 3, device=model[0].weight.device)).square().sum()
        model[1].weight.data = model[1].weight.data * 2
        loss.backward()
        copy.copy(model[1].bias.data).zero_()
        results.append([model[0].weight.grad.cpu(), model[1].bias.detach().cpu()])
    assert_close(*results)


def torch_func_takes_clones_of_the_weights(rank, device):
    if is_xla():
        return
    layer = ddpx.DistributedDataParallel(nn.Linear(2, 1), fsdp=True).module
    gradient = torch.func.grad(
        lambda weights: torch.func.functional_call(layer, weights, torch.ones(2)).sum()
    )
    assert gradient({name: each.clone() for name, each in layer.state_dict().items()})["weight"].tolist() == [
        [1, 1]
    ]
    with pytest.raises(ddpx.DDPXError, match="Pass its clone"):
        gradient(layer.state_dict())


def collectives_take_the_whole(rank, device):
    weight = sharded(torch.arange(6.0).view(3, 2))
    dist.all_reduce(weight.data)
    dist.all_reduce(weight.data[1])
    dist.broadcast(weight.data, 1)
    assert weight.cpu().tolist() == [[0, 2], [8, 12], [8, 10]]


def under_autocast_embeddings_and_a_momentum_teacher_are_exact(rank, device):
    results = []
    first, tokens = Stack(), torch.tensor([rank, 2, 4])
    for fsdp in (False, True):
        model = ddpx.DistributedDataParallel(copy.deepcopy(first).to(device), fsdp=fsdp)
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)

        def step(hidden, tokens, model=model, optimizer=optimizer):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(hidden, tokens)
            loss.backward()
            weight = model.module.blocks[0].up.weight
            weight.grad.data = weight.grad.data.clamp(-0.1, 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        run, counts = compiled(step, strict=True), Counts()
        losses = [run(torch.full((3, 6), index / 7).to(device), tokens.to(device)) for index in range(6)]
        assert counts.compiles == is_xla()
        results.append(values_of((losses, model.state_dict())))
    assert_close(*results)
    if not is_xla():
        weight = model.module.blocks[0].up.weight
        assert_close(torch.autograd.grad((weight * 3).sum(), weight)[0], torch.full((6, 6), 3.0))


def autocast_does_round_the_arguments_that_travel_in_its_dtype(rank, device):
    def arguments(function):
        name = function.__name__
        if name.startswith("conv"):
            return [torch.randn(2, 2, *[2] * int(name[-2])) for _ in range(2)]
        if name.startswith("multi_head"):
            query, weights = torch.randn(3, 1, 4), (torch.randn(12, 4), None, None, None, False, 0.0)
            return [query, query, query, 4, 2, *weights, torch.randn(4, 4), None]
        return [torch.randn(*[3] * (3 if name == "bmm" else 2)) for _ in range(3 if name == "addmm" else 2)]

    for function in LOWERED_BY_AUTOCAST:
        exact = tree_map_only(torch.Tensor, lambda each: each.to(device), arguments(function))
        with torch.autocast(device.type, torch.bfloat16):
            results = [
                function(*given)
                for given in (exact, tree_map_only(torch.Tensor, torch.Tensor.bfloat16, exact))
            ]
        assert [each.dtype for each in tensors_of(results[0])] == [
            each.dtype for each in tensors_of(results[1])
        ]
        if not is_xla():
            assert_close(*results, 0)


SCENARIOS = [
    random_views_writes_swaps_and_ties_give_a_whole_models_values,
    numpy_writes_arrive_and_memory_that_cannot_be_shared_is_refused,
    tensors_that_would_share_a_weights_memory_follow_it,
    backward_has_the_data_of_its_forward_pass_and_a_shallow_copy_shares_memory,
    collectives_take_the_whole,
    torch_func_takes_clones_of_the_weights,
    under_autocast_embeddings_and_a_momentum_teacher_are_exact,
    autocast_does_round_the_arguments_that_travel_in_its_dtype,
]


@pytest.mark.contract
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(scenario, backend):
    assert_passes(scenario, SCENARIOS, backend)


def recurrent(rank):
    init()
    torch.manual_seed(0)
    layers = nn.LSTM(3, 4), nn.GRU(3, 4)
    expected = [layer(torch.ones(2, 3))[0] for layer in layers]
    # On CUDA alone, a recurrent layer takes its weights' addresses whenever it is moved.
    ShardedTensor.is_cuda, torch.backends.cudnn.is_acceptable = True, lambda tensor: True
    assert_close(
        [ddpx.DistributedDataParallel(each, fsdp=True)(torch.ones(2, 3))[0] for each in layers], expected
    )


@pytest.mark.eager
def test_recurrent_layers_are_sharded_on_cuda_too():
    run_ranks(recurrent, 1)
