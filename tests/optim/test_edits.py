"""Whatever a user does to `optimizer.state` between steps has the effect that it has in plain PyTorch."""

import copy
import functools
import io
import traceback

import pytest
import torch
from torch import nn, optim

import ddpx
from tests.harness import assert_close, compiled, run_ranks


def first(optimizer):
    return optimizer.state[optimizer.param_groups[0]["params"][0]]


def restart_by_replacing(optimizer):
    for state in optimizer.state.values():
        state.update({name: torch.zeros_like(value) for name, value in state.items()})


def scale_and_mask(optimizer):
    state = first(optimizer)
    state["exp_avg"].mul_(2).add_(0.1)
    state["exp_avg_sq"][1] = 0.5


def write_through_views(optimizer):
    first(optimizer)["exp_avg"].data.view(-1)[3:].zero_()
    for state in optimizer.state.values():
        state["step"].data.add_(3)


def write_to_the_state_dict(optimizer):
    saved = optimizer.state_dict()["state"]
    saved[0]["exp_avg"].zero_()
    saved[1]["exp_avg_sq"].data[2] = 0.5
    for state in saved.values():
        state["step"].add_(2)
    optimizer.kept = saved[0]["exp_avg"], first(optimizer)["exp_avg_sq"].view(-1)


def use_what_was_kept(optimizer):
    average, squares = optimizer.kept
    average.mul_(3)
    squares[:4].add_(squares.max())


def write_from_the_parameter(optimizer):
    parameter = optimizer.param_groups[0]["params"][0]
    optimizer.state[parameter]["exp_avg"] = parameter.detach() * 0.1


def keep_entries_of_ones_own(optimizer):
    first(optimizer).update(note="text", count=3, average=torch.ones(7))


def reload(optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    first(optimizer)["exp_avg"][0] *= 2


def reload_what_it_holds(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())


def pickle_an_entry(optimizer):
    torch.save(first(optimizer)["step"], file := io.BytesIO())
    step = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in optimizer.state.values():
        state["step"] = step + 1


def count_one_ahead(optimizer):
    first(optimizer)["step"] += 5


def forget_one(optimizer):
    del optimizer.state[optimizer.param_groups[0]["params"][0]]


def drop_the_momentum(optimizer):
    first(optimizer)["momentum_buffer"] = None


def set_the_momentum(optimizer):
    first(optimizer)["momentum_buffer"] = torch.ones_like(first(optimizer)["momentum_buffer"])


# Those that part the counters come last, since that is a new graph.
EDITS = {
    functools.partial(optim.Adam, lr=0.01): [
        scale_and_mask,
        write_through_views,
        write_to_the_state_dict,
        use_what_was_kept,
        write_from_the_parameter,
        restart_by_replacing,
        reload,
        reload_what_it_holds,
        pickle_an_entry,
        keep_entries_of_ones_own,
        count_one_ahead,
        forget_one,
    ],
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5): [drop_the_momentum, set_the_momentum],
}
LAYOUTS = ("replicated", "zero", "fsdp")


class Model(nn.Module):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(3, 3) for _ in range(count))

    def forward(self, x):
        return (torch.stack(list(self.weights)) * x).sin().sum()


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()


def shown(optimizer):
    states = [optimizer.state[parameter] for parameter in optimizer.param_groups[0]["params"][:2]]
    return [{name: value.cpu() for name, value in each.items() if torch.is_tensor(value)} for each in states]


def edit(rank):
    device, faults = ddpx.init(), {}
    for layout in LAYOUTS:
        for make, edits in EDITS.items():
            # Enough tensors for their state to be packed.
            reference = Model(16 if len(edits) > 2 and layout == "zero" else 2)
            own = copy.deepcopy(reference)
            model = ddpx.DistributedDataParallel(
                own if layout == "fsdp" else own.to(device), fsdp=layout == "fsdp"
            )
            optimizer, plain, run = make(model.parameters()), make(reference.parameters()), compiled(step)
            if layout == "zero":
                ddpx.shard_optimizer(optimizer, model)
            for change in (None, *edits):
                try:
                    for each in (optimizer, plain) if change else ():
                        change(each)
                    for x in torch.randn(5, 3):  # The last are replayed.
                        run(model, optimizer, x.to(device))
                        step(reference, plain, x)
                    assert_close(
                        (list(own.parameters())[:2], shown(optimizer)),
                        (list(reference.parameters())[:2], shown(plain)),
                    )
                except Exception:
                    faults[layout, change] = traceback.format_exc()
    # The last optimizer is sharded, so this has the shape of a part.
    first(optimizer)["momentum_buffer"] = torch.zeros(2, 3)
    with pytest.raises(ddpx.DDPXError, match=r"the shape \(2, 3\), for a parameter of the shape \(3, 3\)"):
        optimizer.step()
    return faults


@functools.cache
def faults_on(backend):
    return run_ranks(edit, 2, deadline=400)[0]


@pytest.mark.contract
@pytest.mark.parametrize("layout", LAYOUTS)
def test_edits_of_the_state_act_as_in_plain_pytorch(layout, backend):
    faults = {change: fault for (where, change), fault in faults_on(backend).items() if where == layout}
    assert not faults, "\n".join(f"{change}: {fault}" for change, fault in faults.items())
