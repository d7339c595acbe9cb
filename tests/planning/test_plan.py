"""Real traces, compiled by the real TPU and CUDA compilers."""

import dataclasses
import json

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import ddpx
from ddpx import DDPXError
from ddpx import plan as command
from ddpx.backends.xla.planning.compiler import Graph
from ddpx.host import hardware
from ddpx.plan import plan
from ddpx.planning import advice, targets
from ddpx.planning.planner import compile_step
from ddpx.planning.report import TracedStep
from ddpx.planning.tracing import trace_step
from tests.collectives import contract
from tests.harness import FORMAT_1, assert_holds_every_key, needs_libtpu, run_ranks

WIDTH, BATCH = 512, 16
WEIGHT_BYTES = 4 * WIDTH**2


class Model(pl.LightningModule):
    def __init__(self, *more_layers):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), *more_layers)

    def training_step(self, batch, batch_idx):
        loss = self.layers(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Cutting(Model):
    def training_step(self, batch, batch_idx):
        output = self.layers(batch)
        scale = output.max().item()
        return output.square().mean() / scale + torch.histc(output.detach() * 2, 2).sum()


class Huge(Model):
    def training_step(self, batch, batch_idx):
        output = self.layers(batch).flatten().repeat(16)
        return torch.outer(output, output).sort(0).values.diagonal().sum()


class Gathering(Model):
    def training_step(self, batch, batch_idx):
        output = self.layers(batch)
        return output.gather(1, output.detach().argmax(1, keepdim=True)).sum()


def _trace(_, module, target, strategy, trainer):
    job = advice.Job(lambda _: (module, torch.ones(BATCH, WIDTH)), strategy, trainer)
    return trace_step(job, targets.find(target))


def traced(module, target, strategy=None, **trainer):
    """As `plan` does, but in a process that starts sooner."""
    return run_ranks(_trace, 1, module, target, strategy or {}, trainer, join=False)[0]


def planned(module, target, strategy=None, **trainer):
    return compile_step(traced(module, target, strategy, **trainer), targets.find(target))


def on_h100s_and(tpu):
    return pytest.mark.parametrize("target", ["h100-8", pytest.param(tpu, marks=needs_libtpu)])


def calls(collectives):
    return {(each.kind, each.group_size): each.count for each in collectives}


@on_h100s_and("v5e-8")
def test_a_plain_step_fits_with_its_state_donated(target):
    module = Model()
    before = module.layers[0].weight.clone()
    result = plan(module, torch.ones(BATCH, WIDTH), target)
    assert result.fits and (result.graphs, result.cuts, result.fallbacks) == (1, [], [])
    assert calls(result.traced_collectives) == calls(result.compiled_collectives) == {("all-reduce", 8): 1}
    assert result.traced_collectives[0].bytes == pytest.approx(WEIGHT_BYTES, abs=8)
    # The weight and Adam's two moments.
    assert result.memory.donated == pytest.approx(3 * WEIGHT_BYTES, rel=0.01)
    assert result.memory.state == pytest.approx(3 * WEIGHT_BYTES, rel=0.05)
    assert result.flops > 2 * 2 * BATCH * WIDTH**2
    assert torch.equal(module.layers[0].weight, before)


@on_h100s_and("v6e-8")
def test_zero_splits_the_state_and_scatters_for_real(target):
    result = planned(Model(), target, {"zero": True})
    assert calls(result.compiled_collectives) == {("reduce-scatter", 8): 1, ("all-gather", 8): 1}
    assert result.memory.donated == pytest.approx((1 + 2 / 8) * WEIGHT_BYTES, rel=0.01)


@on_h100s_and("v4-16")
def test_sub_groups_and_synchronized_batch_norm_compile(target):
    strategy = {"zero": True, "zero_group_size": 4}
    result = planned(
        Model(nn.BatchNorm1d(WIDTH)), target, strategy, sync_batchnorm=True, precision="bf16-mixed"
    )
    assert result.fits and result.graphs == 1, result
    found = calls(result.traced_collectives)
    assert found["reduce-scatter", 4] == found["all-reduce", 2] == found["all-gather", 4] == 1
    assert found["all-gather", 8] == 1  # The batch's statistics.


def test_accumulation_counts_every_batch_and_reduces_once_on_h100s():
    result = planned(Model(), "h100-8", accumulate_grad_batches=10)
    assert result.fits and result.graphs == 3, result
    assert calls(result.compiled_collectives) == {("all-reduce", 8): 1}
    assert result.flops == pytest.approx(10 * 2 * 2 * BATCH * WIDTH**2, rel=0.1)


def test_cuts_and_fallbacks_are_reported_with_their_lines():
    result = planned(Cutting(), "h100-8")
    assert result.fits and result.graphs == 3, result
    assert result.fallbacks == ["aten::histc"]
    assert len(result.cuts) == 2 and all(f"{__file__}:" in cut for cut in result.cuts)


def test_a_step_that_is_too_large_does_not_fit_and_gets_advice():
    result = planned(Huge(), "h100-8")
    assert result.compiles and not result.fits and result.memory.peak > result.usable_bytes
    job, tried = advice.Job(None, {"zero": True}, {}, batch_size=12), []
    fitting = dataclasses.replace(result, usable_bytes=result.memory.peak)

    def replan(candidate):
        tried.append(candidate)
        if candidate.strategy.get("activation_checkpointing"):
            raise DDPXError("found no repeated layers")
        return fitting if candidate.batch_size == 1 else result

    found = advice.with_advice(result, job, replan)
    overrides = "strategy.fsdp=true strategy.zero=false data.batch_size=1 trainer.accumulate_grad_batches=12"
    assert found.fitting_overrides == overrides.split() and overrides in str(found) and not found.fits
    assert all(each.batch_size * each.trainer.get("accumulate_grad_batches", 1) == 12 for each in tried)
    assert "bf16-mixed" in " ".join(advice.with_advice(result, job, lambda _: result).suggestions)


class Deep(Model):
    """Its weights would take 24 GiB."""

    def __init__(self):
        with torch.device("meta"):
            blocks = [
                nn.Sequential(nn.Linear(WIDTH, 2**21), nn.Tanh(), nn.Linear(2**21, WIDTH)) for _ in range(3)
            ]
            super().__init__(*blocks)


@on_h100s_and("v5p-8")
def test_a_meta_model_is_planned_sharded_with_its_gathers_in_bfloat16(target):
    module, chips = Deep(), targets.find(target).chips
    weights = sum(each.nbytes for each in module.parameters())
    result = planned(module, target, {"fsdp": True}, precision="bf16-mixed")
    assert result.fits and (result.graphs, result.cuts) == (1, []), result
    assert result.memory.state == pytest.approx(3 * weights / chips, rel=0.01)
    assert result.memory.new_outputs == pytest.approx(weights / chips, rel=0.01)  # The gradients' parts.
    assert result.overlapped_gathers is not None
    moved = {each.kind: each.bytes for each in result.compiled_collectives}
    assert moved["all-gather"] == pytest.approx(2 * weights / 2, rel=0.01)
    assert moved["reduce-scatter"] == pytest.approx(weights, rel=0.01)


def test_a_step_is_traced_with_the_lowerings_of_its_target():
    def gathers(target):
        step = traced(Gathering(), target)
        assert (len(step.graphs), step.cuts, step.fallbacks) == (1, [], [])
        assert b"scatter" in step.graphs[0].hlo  # The TPU's own form, a sum, is wrong.
        return b"gather" in step.graphs[0].hlo

    assert (gathers("h100-8"), gathers("v5e-8")) == (True, False)


def test_a_tpu_plan_without_libtpu_says_what_can_be_planned(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "has_libtpu", lambda: False)
    assert command.main(["target=v5e-8"]) == 2
    assert "libtpu, target=h100-8 can be planned" in capsys.readouterr().err


def _trace_every_collective(_):
    from ddpx.backends.xla.runtime import lazy
    from ddpx.collectives import job
    from ddpx.planning import lone_rank

    lone_rank.join(targets.find("v5p-8"))
    world = job.current().world.queued()
    inputs = lazy.upload([contract.values(case, 0, 4) for case in contract.CASES])
    outputs = [
        contract.call(case, world, tensor) for case, tensor in zip(contract.CASES, inputs, strict=True)
    ]
    hlo = lazy._xla._get_xla_tensors_hlo_proto(outputs)
    return TracedStep(graphs=[Graph(hlo=hlo)], cuts=[], fallbacks=[*lazy.fallback_counts()], parameters=0)


@needs_libtpu
def test_every_collective_compiles_for_a_tpu_in_every_dtype():
    (step,) = run_ranks(_trace_every_collective, 1, join=False)
    result = compile_step(step, targets.find("v5p-8"))
    assert result.compiles and result.fallbacks == [], result
    assert sum(calls(result.traced_collectives).values()) == len(contract.CASES)


def test_a_graph_that_the_compiler_refuses_ends_the_command_with_1(monkeypatch, capsys):
    step = TracedStep(graphs=[Graph(hlo=b"")], cuts=[], fallbacks=[], parameters=0)
    monkeypatch.setattr("ddpx.planning.recipe.make_plan", lambda _, target, *rest: compile_step(step, target))
    assert command.main(["target=h100-8"]) == 1
    assert "the step does not compile" in capsys.readouterr().out


def test_a_recipe_is_planned_as_json_with_no_data_on_disk(capfd):
    assert (
        command.main(
            ["recipe=resnet_fashion", "model=convnet", "--json", "data.batch_size=2", "target=h100-8"]
        )
        == 0
    )
    output = capfd.readouterr()
    result = json.loads(output.out)
    assert (result["format_version"], result["fits"], result["chips"], result["graphs"]) == (1, True, 8, 1)
    assert_holds_every_key(result, json.loads((FORMAT_1 / "plan.json").read_text()))
    assert "Compiling for h100-8" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a target"),
        (["target=v3-8"], "v5e-256, v5p-8"),
        (["target=v5e-8", "strategy=ddp"], "no graph to plan"),
        (["target=v5e-8", "device=gpu"], "contradicts"),
        (["target=v5e-8", "trainer.devices=3"], "do not make the 8 chips"),
        (["target=v5e-8", "strategy=zero", "strategy.zero_group_size=3"], "does not divide"),
        (["target=v5e-8", "trainer.precison=bf16-true"], "is not a key"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    assert command.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_the_function_refuses_what_is_no_lightning_module():
    with pytest.raises(ddpx.DDPXError, match="LightningModule"):
        plan(nn.Linear(1, 1), torch.ones(1), "v5e-8")


class InSubGroups(Model):
    def setup(self, stage):
        mesh = ddpx.device_mesh(torch.arange(8).view(2, 4))
        self.groups = [mesh.get_group(0), mesh.get_group(1), torch.distributed.new_group([0, 1, 2, 7])]

    def training_step(self, batch, batch_idx):
        scale = batch.mean()
        for group in self.groups:
            torch.distributed.all_reduce(scale, group=group)
        return super().training_step(batch * scale, batch_idx)


def test_the_collectives_of_sub_meshes_and_new_groups_stay_in_the_graph():
    result = planned(InSubGroups(), "h100-8")
    assert (result.fits, result.graphs, result.cuts) == (True, 1, []), result
    assert calls(result.traced_collectives) == {("all-reduce", n): 1 + (n == 4) for n in (2, 4, 8)}
