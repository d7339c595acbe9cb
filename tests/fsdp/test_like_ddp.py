"""A sharded run gives DDP's numbers, whatever its code does with the parameters."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx.collectives import job
from tests.fsdp.models import Block, Blocks, Network
from tests.harness import Counts, assert_close, compiled, init, is_xla, replays, run_ranks
from tests.lightning.modules import Classifier, Normalized, Tied, compare_with_ddp, dataset, loader, trainer

FSDP = {"fsdp": True}


def uneven_sizes(rank, ranks, options):
    def settings():
        return {"gradient_clip_val": 0.3, "limit_val_batches": 0}

    fits = compare_with_ddp(Blocks, lambda: [loader(24 * ranks)], [options], ranks, options=settings)
    module, fitter = fits[-1]
    report = fitter.strategy.report()
    assert module.net.blocks[2].up.weight is module.net.blocks[0].up.weight
    assert all(type(each) is nn.Parameter for each in module.parameters())
    if is_xla():
        assert (report["compiles"], report["graph_cuts"]) == (1, []) and report["replayed_calls"] > 1
    # One rank has a batch more than the others, and each sample counts once.
    expected = module.loss(dataset(4 * ranks + 1).tensors)
    (result,) = trainer(options, ranks).test(module, loader(4 * ranks + 1), verbose=False)
    assert result["test_loss"] == pytest.approx(expected.item(), abs=1e-5)
    predictions = trainer(options, ranks).predict(module, loader(4 * ranks + 1))
    assert_close(torch.cat(predictions), module(dataset(4 * ranks + 1).tensors[0])[rank::ranks])


@pytest.mark.eager
def test_three_ranks_with_ties_groups_clipping_and_uneven_evaluation():
    run_ranks(uneven_sizes, 3, 3, FSDP | {"activation_checkpointing": True}, join=False)


@pytest.mark.eager
def test_two_groups_of_two():
    run_ranks(uneven_sizes, 4, 4, FSDP | {"fsdp_group_size": 2, "fsdp_blocks": [Block]}, join=False)


def gathering_ahead(rank):
    from ddpx.backends.xla.transports.gloo import GlooTransport

    GlooTransport.overlaps = True  # As an accelerator's does.
    uneven_sizes(rank, 2, FSDP)


def test_one_graph_that_gathers_ahead_and_is_replayed():
    run_ranks(gathering_ahead, 2, join=False)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        context.save_for_backward(weight)
        return weight * weight

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Meddling(Normalized):
    def training_step(self, batch, batch_idx):
        penalty = sum(each.square().sum() for each in self.parameters())
        hidden = self.net[:3](batch[0])
        logits = checkpoint(self.net[3], hidden, use_reentrant=True)
        return F.cross_entropy(logits, batch[1]) + 0.01 * (penalty + Doubling.apply(self.net[3].weight).sum())

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.5))
        self.net[3].bias.grad[1:].mul_(0.5)

    def on_train_batch_end(self, *_):
        self.net[0].weight.data.clamp_(-0.3, 0.3)
        with torch.no_grad():
            self.net[3].weight[1, :2] = 0.25


class Adversarial(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(8, 7), nn.Linear(7, 1)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(F.softplus(sign * self.critic(self.maker(batch[0]))).mean())
                self.clip_gradients(optimizer, 0.1, "norm" if sign == 1 else "value")
                optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.maker.parameters(), 0.01), torch.optim.SGD(self.critic.parameters(), 0.1)


def habits(rank):
    def settings():
        return {"accumulate_grad_batches": 2}

    # torch's DDP refuses a weight that is used both inside a reentrant checkpoint and outside.
    compare_with_ddp(Meddling, lambda: [loader(32), loader(8)], [FSDP], oracle="ddpx_eager", options=settings)
    compare_with_ddp(Adversarial, lambda: [loader(48)], [FSDP], oracle="ddp_find_unused_parameters_true")
    aliased = Tied()
    aliased.net[2].weight = nn.Parameter(aliased.net[0].weight.data)
    refusals = [
        (aliased, FSDP, "net.2.weight, a view of another parameter"),
        (Classifier("Adafactor", lr=0.1), FSDP, "FSDP cannot shard Adafactor"),
        (Classifier(), FSDP | {"fsdp_blocks": ["Blok"]}, "fsdp_blocks names Blok"),
    ]
    for module, options, message in refusals:
        with pytest.raises(ddpx.DDPXError, match=message):
            trainer(options, 1).fit(module, loader(8))


@pytest.mark.contract
def test_hooks_accumulation_buffers_and_two_optimizers():
    run_ranks(habits, 2, join=False)


def own_loop(rank):
    device = init()
    torch.manual_seed(rank)
    model = Network()
    dist.broadcast_object_list(state := [model.state_dict()])
    (reference := copy.deepcopy(model)).load_state_dict(state[0])
    wrapped = ddpx.DistributedDataParallel(model, fsdp=True, activation_checkpointing=["Block"])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (wrapped, reference)]

    def step(network, optimizer, inputs, labels):
        F.cross_entropy(network(inputs), labels).backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    ours, counts = compiled(lambda *batch: step(wrapped, optimizers[0], *batch), strict=True), Counts()
    for batch in loader(40, 8):
        norm = ours(*(each[rank::2].to(device) for each in batch))
        assert_close(norm, step(reference, optimizers[1], *batch))
    assert not is_xla() or (counts.compiles, counts.executions) == (1, 5)
    assert_close(model.state_dict(), reference.state_dict())
    momentum = optimizers[0].state[model.first.weight]["momentum_buffer"]
    assert getattr(momentum, "shard", momentum).numel() == 7 * 4
    job.current().world.barrier()
    if rank == 0:
        with pytest.raises(ddpx.DDPXError, match=r"gathering first.weight \(every rank must use"):
            model.first.weight.cpu()
    else:
        with pytest.raises(ddpx.DDPXError):
            dist.barrier()


@pytest.mark.contract
def test_a_loop_of_ones_own():
    run_ranks(own_loop, 2, join=False)


def weights_alive(rank):
    import gc

    init()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 13), nn.Linear(13, 6)) for _ in range(5)))
    wrapped, most = ddpx.DistributedDataParallel(model, fsdp=True), []

    def count(*_):
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        most.append(len({each.data_ptr() for each in tensors if each.shape == (13, 6)}))

    for block in model:
        block[1].register_forward_hook(
            lambda module, inputs, output: count() or (output.register_hook(count) and None)
        )
    wrapped(torch.ones(2, 6)).sum().backward()
    assert len(most) == 10 and max(most) == 1


@pytest.mark.eager
def test_one_block_is_whole_at_a_time():
    run_ranks(weights_alive, 2, join=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FSDP | {"zero": True}, "fsdp cannot honour zero=True"),
        (FSDP | {"find_unused_parameters": True}, "fsdp cannot honour find_unused_parameters"),
        ({"fsdp_group_size": 2}, "fsdp_group_size is set, but fsdp is not"),
        (FSDP | {"fsdp_blocks": Block}, "not a list of module classes"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ddpx.DDPXError, match=message):
        ddpx.DDPXStrategy(**options)


def mixed_precision(rank):
    for precision in ("bf16-mixed", "16-mixed") if not is_xla() else ("16-mixed",):
        modules = Classifier(), Classifier()
        for module, options in zip(modules, ({}, FSDP), strict=True):
            (fitter := trainer(options, precision=precision, gradient_clip_val=0.1)).fit(module, loader(56))
        assert_close(*(module.state_dict() for module in modules))
    assert not replays() or fitter.strategy.report()["replayed_calls"] > 0


@pytest.mark.contract
def test_mixed_precision_gives_the_replicated_layouts_numbers():
    run_ranks(mixed_precision, 2, join=False)
