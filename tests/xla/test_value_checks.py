"""Values that eager PyTorch refuses raise on XLA too, and never reach a result, a log or a checkpoint."""

import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

import ddpx
from ddpx.backends.xla.ops import corrections, native_ops
from ddpx.backends.xla.ops.corrections import host
from ddpx.backends.xla.transports.hlo import HloTransport
from ddpx.transport import Collective, Members
from tests.harness import Counts, assert_close, environments, run_processes, run_ranks, show
from tests.lightning.modules import REPLAYED, TRACED, Classifier, dataset, trainer


class LooksUpInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, index):
        context.index = index
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad + grad.index_select(0, context.index).sum(), None


def gradient_of_custom_function(x, index):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(LooksUpInBackward.apply(x, index).sum(), x)[0]


def assigned(x, index):
    x = x.clone()
    x[:, index] = 1.0
    return x


# Each looks two indexes up in a dimension of size 4.
LOOKUPS = {
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, label_smoothing=0.1),
    "cross_entropy of images": lambda x, i: F.cross_entropy(x[:2, :, None, None], i.view(2, 1, 1)),
    "embedding": lambda x, i: F.embedding(i.int(), x.T),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.T.contiguous(), mode="sum"),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "gather": lambda x, i: x.gather(1, i[None]),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add_": lambda x, i: x.clone().index_add_(1, i, x[:, :2]),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, 1:3]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "index_fill_": lambda x, i: x.T.clone().index_fill_(0, i, x[1, 1]),
    "scatter": lambda x, i: x.scatter(1, i[None], x),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "sum"),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[1, :2]),
    "subscript": lambda x, i: x[:, i],
    "subscript on the host": lambda x, i: x[:, i.cpu()],
    "subscript after a mask": lambda x, i: x.view(3, 2, 2, 4)[(torch.eye(3, 2) > 0).to(x.device), :, i],
    "assignment": assigned,
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, None, :2], i.view(1, 1, 2), 2),
    "a custom backward pass": lambda x, i: gradient_of_custom_function(x[0], i),
}


def looks_up_like_eager(rank):
    values = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    for name, look_up in LOOKUPS.items():
        for last in (3, 4, -1, -5):
            index = torch.tensor([0, last])
            try:
                expected = look_up(values, index)
            except (IndexError, RuntimeError):
                assert last != 3, name
                with pytest.raises(ddpx.DDPXError, match=f" {last} is out of range for .* 4"):
                    look_up(values.to("xla"), index.to("xla")).cpu()
            else:
                assert last in (3, -1), name
                assert_close({name: look_up(values.to("xla"), index.to("xla"))}, {name: expected})
    ignored = torch.tensor([1, -100])
    assert_close(F.nll_loss(values[:2].to("xla"), ignored.to("xla")), F.nll_loss(values[:2], ignored))


def refuses_other_values_like_eager(rank):
    half = torch.full((2,), 0.5)
    for name, function, good, bad in [
        ("binary_cross_entropy", lambda x: F.binary_cross_entropy(half.to(x.device), x), [0, 1], [0, 255]),
        ("binary_cross_entropy", lambda x: F.binary_cross_entropy(x, half.to(x.device)), [0.1, 0.9], [-1, 1]),
        ("bernoulli", torch.bernoulli, [0, 1], [0, 2]),
        ("bernoulli", lambda x: torch.full_like(x, 5).bernoulli_(x), [0, 1], [0, 2]),
        *(("multinomial", lambda x: x.multinomial(1), [0, 3], bad) for bad in ([0, 0], [1, torch.nan])),
        ("masked_scatter", lambda x: x.masked_scatter(x > 0, x[:1]), [0, 1], [1, 1]),
    ]:
        good, bad = torch.tensor(good).float(), torch.tensor(bad).float()
        assert_close(function(good.to("xla")), function(good))
        with pytest.raises(RuntimeError):
            function(bad)
        with pytest.raises(ddpx.DDPXError, match=name):
            function(bad.to("xla")).cpu()


def raises_from_steps(rank):
    table = torch.arange(4.0)[:, None].to("xla")

    def ids(*values):
        return torch.tensor(values).to("xla")

    for replay in (False, True):
        step = ddpx.compile(lambda ids: F.embedding(ids, table).sum(), replay=replay, strict=True)
        for _ in range(5):
            assert step(ids(1, 3)).item() == 4
        counts = Counts()
        spoiled, _, _ = step(ids(1, 7)), step(ids(9, 9)), step(ids(1, 3))
        assert (counts.compiles, counts.executions) == (0, 3)
        unlaunched = F.embedding(ids(2), table)
        with pytest.raises(ddpx.DDPXError, match="index 7 is out of range for an embedding of 4 rows"):
            spoiled.item()
        assert (unlaunched.item(), step(ids(1, 2)).item()) == (2, 3)

        step(ids(1, 8))
        with pytest.raises(ddpx.DDPXError, match="index 8 is out"):
            for _ in range(100):
                step(ids(1, 3))


def outlives_a_graph_that_does_not_compile(rank):
    values, index = torch.arange(4.0).to("xla"), torch.tensor([1]).to("xla")
    unguarded = mock.patch.object(host, "_NOT_FOR_BOOLEANS", ())
    with unguarded, pytest.raises(RuntimeError, match="Error while lowering"):
        (values[index] > 0).exp().cpu()
    assert values[index].item() == 1


def all_on_one_rank(rank):
    outlives_a_graph_that_does_not_compile(rank)
    looks_up_like_eager(rank)
    refuses_other_values_like_eager(rank)
    raises_from_steps(rank)


def test_what_eager_pytorch_refuses_raises_at_the_next_read():
    run_ranks(all_on_one_rank, 1)


class Unlogged(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def fit_with_a_bad_label(rank, strategy, weights_only):
    def save(fitter, *_):
        fitter.save_checkpoint(f"{fitter.global_step}.ckpt", weights_only=weights_only)

    data = dataset(128)
    data.tensors[1][8 * 11 + 1] = 4  # In rank 1's twelfth batch.
    saving = LambdaCallback(on_train_batch_end=save)
    fitter = trainer(strategy, callbacks=[saving], use_distributed_sampler=False)
    with pytest.raises(ddpx.DDPXError, match="label 4 is out of range for a loss over 4 classes"):
        fitter.fit(Unlogged(), DataLoader(data, 4, sampler=range(rank, 128, 2)))
    return max(int(path.stem) for path in Path().glob("*.ckpt"))


@pytest.mark.parametrize(("strategy", "weights_only"), [(TRACED, True), (REPLAYED, False)])
def test_one_ranks_bad_label_stops_all_before_it_is_saved(strategy, weights_only):
    assert run_ranks(fit_with_a_bad_label, 2, strategy, weights_only, join=False) == [11, 11]


def only_rank_zero_reads(rank):
    @ddpx.compile
    def step(ids):
        total = torch.ones(4, device=ids.device)[ids]
        dist.all_reduce(total)
        return total

    total = step(torch.tensor([5 * rank]).to("xla"))
    return total.item() if rank == 0 else None


def test_a_rank_that_never_reads_fails_as_it_exits():
    outcomes = run_processes(only_rank_zero_reads, environments(2), join=True)
    assert outcomes[1].exit_code == 1, show(outcomes)
    assert "The index 5 is out of range for a dimension of size 4" in outcomes[1].output


def saves_on_rank_zero(rank):
    model = ddpx.DistributedDataParallel(torch.nn.Linear(4, 3).to("xla"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @ddpx.compile
    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    for number in range(7):
        step(torch.ones(1, 4).to("xla"), torch.tensor([7 if (rank, number) == (1, 6) else 1]).to("xla"))
    while rank == 1 and not Path("done").exists():  # It reads nothing. The harness has a deadline.
        time.sleep(0.05)
    try:
        return model.module.weight.cpu()
    finally:
        Path("done").touch()


def test_no_rank_can_read_weights_that_another_ranks_bad_label_has_spoilt():
    outcomes = run_processes(saves_on_rank_zero, environments(2), join=True)
    for outcome in outcomes:
        assert "The label 7 is out of range" in (outcome.error or ""), show(outcomes)


def with_xlas_own_collectives(rank):
    """The absent peer sends twos, and says whether it has met a bad value."""
    transport, members = (
        HloTransport(corrections.install(), [0, 1], 0, shares_faults=True),
        Members((0, 1), ((0, 1),)),
    )
    call, sent = Collective("all_reduce", "", members, (2, 2), ("sum",)), []

    def all_reduce(flat, *_):
        sent[:] = [flat[-1].clone()]
        return flat + peer

    with mock.patch.object(native_ops, "all_reduce", all_reduce):
        ones = torch.ones(2, 2).to("xla")
        peer = torch.tensor([2.0] * 4 + [0]).to("xla")
        assert transport.run(call, ones).tolist() == [[3, 3], [3, 3]] and sent[0].item() == 0
        transport.run(call, ones[torch.tensor([0, 5]).to("xla")])
        with pytest.raises(ddpx.DDPXError, match="index 5 is out"):
            sent[0].item()
        assert sent[0].item() == 1
        peer = torch.tensor([2.0] * 4 + [1]).to("xla")
        with pytest.raises(ddpx.DDPXError, match="Another rank met a bad value"):
            transport.run(call, ones).cpu()


def test_a_sum_on_an_accelerator_carries_word_of_a_bad_value():
    run_ranks(with_xlas_own_collectives, 1)
