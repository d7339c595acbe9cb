"""On the native back end, nobody can tell replay from `replay=False`, with or without CUDA graphs."""

import logging
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx import trace
from ddpx.collectives import job
from tests.harness import assert_close, run_ranks
from tests.replay import cases
from tests.scenarios import scenarios

pytestmark = [pytest.mark.eager, pytest.mark.parametrize("backend", ["native", "graphs"], indirect=True)]
STEPS = 16
SEQUENCES = torch.randn(STEPS + 8, 4, generator=torch.Generator().manual_seed(0))


def plain_loop(mode, extra=None, forward=nn.Module.__call__, between=None, optimizer=None, batch=None):
    """Train with dropout, batch norm and a schedule. Returns all that can be seen, and the replays."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(True), nn.Dropout(0.3), nn.Linear(6, 1))
    optimizer = (optimizer or (lambda each: torch.optim.AdamW(each, 0.05)))(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loop = types.SimpleNamespace(model=model, kept=[], total=torch.zeros(()), optimizer=optimizer)
    loop.grid, loop.carried = torch.ones(3, 4), None
    loop.average = [each.detach().clone() for each in model.parameters()]
    loop.array, loop.lstm, replays = np.zeros(1, np.float32), nn.LSTM(4, 4), []
    loop.sums = [torch.full((32,), each, dtype=torch.bfloat16) for each in (1.0, 0.0)]
    loop.shared = torch.from_numpy(loop.array)

    def step(inputs, index):
        trace.on_replay(lambda: replays.append(None))
        optimizer.zero_grad()
        loss = forward(model, inputs).square().mean()
        loss = loss if extra is None else loss * extra(loop, inputs, index)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loop.total += loss.detach()
        return loss

    compiled, losses = ddpx.compile(step, replay=mode), []
    for index in range(STEPS):
        if between is not None:
            between(loop, index)
        losses.append(compiled(torch.randn(8, 4) if batch is None else batch(index), index))
        schedule.step()
    assert not any(each.requires_grad for each in losses)
    gradients = [each.grad for each in model.parameters()]
    state = model.state_dict(), optimizer.state_dict()["state"]
    return (losses, state, gradients, loop.total, loop.kept, loop.grid, loop.array, torch.rand(1)), len(
        replays
    )


def keeping(make):
    return lambda loop, inputs, index: loop.kept.append(make(loop, inputs)) or 1.0


def recomputing(is_reentrant):
    return lambda model, inputs: checkpoint(
        model[1:], F.dropout(model[0](inputs)), use_reentrant=is_reentrant
    )


def in_bfloat16(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return model(inputs).float()


def replacing_data(loop, inputs, index):
    loop.total.data = loop.total * 0.5
    return 1.0


def writing_through_views(loop, inputs, index):
    loop.grid[:, 1:3].t().mul_(0.5)
    (rows := inputs.clone()).unsqueeze_(0).transpose_(1, 2)
    torch.mul(rows, 2, out=(doubled := torch.empty(0)))
    return doubled.as_strided((3,), (2,), 1).sum() + inputs.as_strided((2,), (3,)).sum()


def assigning_by_mask(loop, inputs, index):
    (copy := inputs.clone())[torch.eye(8, 4, dtype=torch.bool)] = inputs[0]
    return copy.sum()


def writing_to_an_array(loop, inputs, index):
    torch.from_numpy(loop.array).add_(inputs[0, 0])
    return 1.0


def in_inference_mode(loop, inputs, index):
    with torch.inference_mode():
        scale = F.linear(inputs, loop.model[0].weight).reshape(-1).softmax(0).max()
    return scale.clone()


def reading_in_a_hook(loop, inputs, index):
    loop.handle = getattr(loop, "handle", None) or loop.model[0].bias.register_hook(
        lambda gradient: loop.kept.append(gradient.tolist())
    )
    return 1.0


def carrying_state(loop, inputs, index):
    """It is detached only when the next step takes it."""
    outputs, loop.carried = loop.lstm(
        inputs[None], loop.carried and tuple(each.detach() for each in loop.carried)
    )
    return outputs.sum()


def adding_to_an_old_tensor(loop, inputs, index):
    loop.grid += loop.model[0].bias.sum()
    return 1.0


def with_a_fallback(loop, inputs, index):
    try:
        with torch.no_grad():
            return torch.linalg.cholesky(torch.eye(2) * (1 - 2 * (index > 8) + 0 * inputs[0, 0])).sum()
    except KeyError:
        return 3.0
    except torch.linalg.LinAlgError:
        return 2.0


def ready_for_a_lack_of_memory(model, inputs):
    try:
        return model(inputs)
    except (torch.OutOfMemoryError, KeyError):
        return None
    finally:
        torch.is_grad_enabled()


def reading_its_own_write(loop, inputs, index):
    loop.shared.fill_(0).add_(inputs[0, 0] * (index > 8))
    return 1 + float(loop.array[0])


def under_another_default_dtype(loop, inputs, index):
    torch.set_default_dtype(torch.bfloat16)
    # Kept one by one, since inductor does not round between operators.
    loop.kept += [torch.arange(256) / 7, torch.linspace(0, 1, 257), torch.arange(300) > 258.5]
    torch.set_default_dtype(torch.float32)
    return 1.0


def windows_of_slices(loop, inputs, index):
    doubled, copied = inputs * 2, torch.empty(4).copy_(inputs[5])
    rows = [inputs[1], doubled[1], doubled[2].clone(), inputs[3].clone(), copied, inputs.t().contiguous()[1]]
    loop.kept += [each.as_strided((2,), (2,)) + 1 for each in rows]
    loop.kept += [
        doubled[4].clone().as_strided((2,), (2,), 1) + 1,
        torch.as_strided_copy(doubled[1], (2,), (2,)),
    ]
    loop.grid[1].as_strided((2,), (3,)).add_(doubled[6].as_strided((2, 2), (1, 2)) @ inputs[0, :2])
    return 1.0


def averaging(loop, inputs, index):
    weights = [each.detach() for each in loop.model.parameters()]
    torch._foreach_lerp_(loop.average, weights, 1 / (index + 2))
    loop.grid.addcdiv_(loop.grid, inputs[0], value=0.01 / (index + 2))
    return loop.average[0].sum()


def shifting_a_queue(loop, inputs, index):
    loop.grid[torch.tensor([0])] = inputs[0]
    loop.grid[1:] = loop.grid[:-1].clone()
    total, lost = loop.sums
    lost.add_(0.003)
    before = total.clone()
    lost.add_(before.sub_(total.add_(lost)))
    loop.kept.append(total.float())
    loop.kept += [(inputs - inputs.bfloat16().float()).sum() * 1e3, inputs.clone(), inputs.clone()]
    return 1.0


def changing_a_kept_copy(loop, index):
    if index:
        loop.kept[-1].zero_()


def loading(loop, index):
    if index == 9:
        loop.optimizer.load_state_dict(loop.optimizer.state_dict())
        loop.model[0].weight.data = loop.model[0].weight.data.clone()


def cycling_the_betas(loop, index):
    loop.optimizer.param_groups[0].update(betas=(0.9 - index / 100, 0.99), weight_decay=index / 100)


def with_labels(index):
    return torch.full((8, 4), index // 8), torch.randn(8, 4)


# The fewest replays, and how the step differs from the plain one.
REPLAYED = {
    "nothing changes": (13, {}),
    "bfloat16": (13, {"forward": in_bfloat16}),
    "SGD": (13, {"optimizer": lambda each: torch.optim.SGD(each, 0.05, 0.9, weight_decay=0.1)}),
    "RMSprop": (13, {"optimizer": lambda each: torch.optim.RMSprop(each, 0.01)}),
    "Adagrad": (13, {"optimizer": lambda each: torch.optim.Adagrad(each, 0.01)}),
    "betas and decay have schedules": (13, {"between": cycling_the_betas}),
    "an annealed weight": (13, {"extra": lambda loop, inputs, index: 1 / (index + 1)}),
    "a number is made a tensor": (13, {"extra": lambda loop, inputs, index: torch.tensor(index + 0.5)}),
    "checkpointing with dropout": (13, {"forward": recomputing(False)}),
    "reentrant checkpointing": (13, {"forward": recomputing(True)}),
    "results are kept": (13, {"extra": keeping(lambda loop, inputs: (inputs + 1).chunk(2))}),
    "a view of a weight is kept": (13, {"extra": keeping(lambda loop, _: loop.model[0].weight.detach()[1])}),
    "gradients are kept": (
        12,
        {"between": lambda loop, _: loop.kept.extend(filter(torch.is_tensor, [loop.model[0].bias.grad]))},
    ),
    "data is replaced": (13, {"extra": replacing_data}),
    "views are written to": (13, {"extra": writing_through_views}),
    "a mask picks what is assigned": (13, {"extra": assigning_by_mask}),
    "batches are slices": (13, {"batch": lambda index: SEQUENCES[index : index + 8]}),
    "batches are expanded": (
        13,
        {
            "batch": lambda index: torch.randn(8, 1).expand(8, 4),
            # Batch norm would magnify the rounding of columns that are all equal.
            "forward": lambda model, inputs: model(inputs + torch.eye(8, 4)),
            "extra": keeping(lambda loop, inputs: inputs @ loop.grid.T),
        },
    ),
    "strides change": (9, {"batch": lambda index: torch.randn(8, 4) if index < 8 else torch.randn(4, 8).T}),
    "state is loaded": (9, {"between": loading}),
    "inference mode": (13, {"extra": in_inference_mode}),
    "an LSTM": (12, {"extra": lambda loop, inputs, index: loop.lstm(inputs[None])[0].sum()}),
    "a recurrent state is carried": (11, {"extra": carrying_state}),
    "a handler for other errors": (13, {"forward": ready_for_a_lack_of_memory}),
    "another default dtype": (13, {"extra": under_another_default_dtype}),
    "windows of slices": (13, {"extra": windows_of_slices}),
    "an average with a schedule": (13, {"extra": averaging}),
    "a queue, a residue and twins": (13, {"extra": shifting_a_queue, "between": changing_a_kept_copy}),
    "arrays are made tensors": (
        13,
        {"extra": lambda loop, *_: 1 + torch.tensor(loop.array)[0] + torch.from_numpy(loop.array)[0]},
    ),
    "a distribution": (
        13,
        {"extra": lambda _, x, __: torch.distributions.Normal(x, 1).log_prob(x * 2).mean()},
    ),
    "one-hot labels": (13, {"extra": lambda loop, inputs, _: F.one_hot(inputs.argmax(1), 4)[:, 0].sum()}),
    "a constant is read": (13, {"extra": lambda *_: sum(torch.arange(3).cumsum(0).tolist())}),
    "LayerDrop that is off": (13, {"extra": lambda *_: 2.0 if torch.rand([]) < 0.0 else 1.0}),
    "a question about a mask": (
        10,
        {
            "batch": with_labels,
            "forward": lambda model, batch: model(batch[1]) * (2.0 if batch[0].bool().all() else 1.0),
        },
    ),
}
# What the notice must say, and how the step differs.
NOT_REPLAYED = {
    "item": ("reads a value", lambda loop, inputs, _: inputs.sum().item()),
    "a branch": ("reads a value", lambda loop, inputs, _: 2.0 if inputs.sum() > 0 else 1.0),
    "tolist": ("reads a value", lambda loop, inputs, _: inputs.tolist()[0][0]),
    "numpy": ("reads a value", lambda loop, inputs, _: float(np.asarray(inputs).sum())),
    "text": ("reads a value", lambda loop, inputs, _: len(repr(inputs))),
    "a list of tensors": ("reads a value", lambda loop, inputs, _: torch.tensor([inputs[0, 0]]).sum()),
    "sizes in a tensor": ("reads a value", lambda loop, x, _: len(x.tensor_split(x[:1].argmax(1))[0])),
    "a hook": ("reads a value", reading_in_a_hook),
    "a mask": ("shape depends on values", lambda loop, inputs, _: inputs[inputs > 0].sum()),
    "a product's gradient": ("differentiates prod", lambda loop, x, _: loop.model[0].weight[0].prod()),
    "a history is kept": ("autograd history", adding_to_an_old_tensor),
    "a handler": ("inside a `try`", with_a_fallback),
    "an array shows a write": ("an array", reading_its_own_write),
    "a library reads": (
        "calls torch/nn/utils/clip_grad.py",
        lambda _, x, __: nn.utils.get_total_norm(x, error_if_nonfinite=True),
    ),
    "an array is written to": ("an array", writing_to_an_array),
    "a changing number is read": (
        "changing number",
        lambda loop, x, index: 1.0 + bool(torch.tensor(index / 8) > 1),
    ),
    "LayerDrop": ("reads a value", lambda *_: 2.0 if torch.rand([]) < 0.3 else 1.0),
}


def notices():
    said = []
    logging.getLogger("ddpx").filters[:] = [lambda record: said.append(record.getMessage())]
    return said


def is_replayed(name):
    fewest, case = REPLAYED[name]
    said, pool = notices(), job.current().backend.runtime.pool
    launches = pool and pool.driver.replays
    (expected, _), (actual, replays) = plain_loop(False, **case), plain_loop("auto", **case)
    assert_close(actual, expected, 0)
    assert replays >= fewest and not said, (replays, said)
    assert pool is None or pool.driver.replays > launches


def runs_eagerly(name):
    words, extra = NOT_REPLAYED[name]
    said = notices()
    (expected, _), (actual, replays) = plain_loop(False, extra), plain_loop("auto", extra)
    assert_close(actual, expected, 0)
    (notice,) = said
    assert not replays and "runs eagerly" in notice and words in notice, notice
    assert __file__ in notice or "array" in words or "history" in words, notice


test_a_step_is_replayed_with_the_bits_of_no_replay = scenarios(is_replayed, REPLAYED)
test_a_step_that_cannot_be_replayed_runs_eagerly_and_names_its_line = scenarios(runs_eagerly, NOT_REPLAYED)


def with_a_host(rank):
    """On a GPU, some tensors are on the host. Here all but those in float32 play that part."""
    owns = eval(
        "lambda tensor: tensor.dtype == torch.float32", {"torch": torch, "__replay_scope__": "trusted"}
    )
    job.current().backend.runtime.owns, said = owns, notices()
    table, weight = torch.ones(4, dtype=torch.float64), torch.ones(4, requires_grad=True)

    def step(x, downloads):
        weight.grad = None
        largest, _ = (x * weight * (table * 2).float()).max(0)
        largest.backward()  # It takes the indexes, which are a result on the host.
        return weight.grad, largest.double() if downloads else None

    compiled, replays = (
        ddpx.compile(lambda *args: trace.on_replay(lambda: replays.append(1)) or step(*args)),
        [],
    )
    for index in range(32):
        table[0] = 1 + (index > 8)
        assert_close(compiled(x := torch.rand(4), index >= 16), step(x, index >= 16), 0)
    assert len(replays) >= 10 and len(said) == 1 and "copies a tensor to the host" in said[0], (replays, said)


def test_tensors_on_the_host_are_guarded_uploaded_or_passed_between_operators():
    run_ranks(with_a_host, 1)


def bad_label(rank):
    job.current().backend.runtime.pool = None  # A GPU reports it later, as it does in eager.
    step = ddpx.compile(lambda scores, labels: nn.functional.cross_entropy(scores, labels))
    for _ in range(3):
        step(torch.randn(2, 3), torch.tensor([0, 1]))
    with pytest.raises(IndexError, match=f"(?s)out of bounds.*{__file__}:"):
        step(torch.randn(2, 3), torch.tensor([0, 3]))


def failing_checks(rank):
    for function, error in [
        (torch.linalg.cholesky, torch.linalg.LinAlgError),
        (lambda matrix: torch.distributions.Normal(0, matrix.diag()).scale, ValueError),
    ]:
        step = ddpx.compile(lambda matrix, function=function: function(matrix))
        for _ in range(6):
            step(torch.eye(2))
        with pytest.raises(error):
            step(-torch.eye(2))


def test_an_operator_that_raises_in_a_replay_names_its_line():
    run_ranks(bad_label, 1)


def test_checks_of_values_are_replayed():
    run_ranks(failing_checks, 1)


def generated(rank):
    wrong, replayed = cases.compare(range(60))
    assert not wrong and replayed > 30, [cases.generate(seed) for seed in wrong]


def test_generated_steps_cannot_tell_replay_from_no_replay():
    run_ranks(generated, 1, join=False)


def one_rank_reads(rank):
    """Rank 1's step is never replayed, and from step 10 on changes a bucket that has left."""
    outcomes = []
    for mode in (False, "auto"):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model, replays = ddpx.DistributedDataParallel(layers, bucket_cap_mb=80 / 2**20), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(inputs, is_late, model=model, optimizer=optimizer, replays=replays):
            trace.on_replay(lambda: replays.append(None))
            optimizer.zero_grad()
            loss = model(inputs := inputs.detach().requires_grad_(is_late)).square().sum()
            if is_late:
                inputs.register_hook(lambda _: [model.module[2].weight.grad.mul_(0.5)].clear())
            loss.backward()
            optimizer.step()
            dist.all_reduce(total := loss.detach().clone())
            return total.item() if rank else total

        compiled = ddpx.compile(step, replay=mode)
        totals = [float(compiled(torch.randn(2, 4) + rank, rank == 1 and i >= 10)) for i in range(STEPS)]
        outcomes.append((totals, layers.state_dict()))
    assert_close(*outcomes, 0)
    assert len(replays) == (0 if rank else STEPS - 3)
    return outcomes[0][1]


def test_a_rank_that_replays_keeps_step_with_one_that_does_not():
    assert_close(*run_ranks(one_rank_reads, 2), 0)
