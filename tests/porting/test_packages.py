"""Fabric, and the `pytorch_lightning` package."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F

import ddpx
from tests.harness import assert_close, backend_name, compiled, is_xla, replays, run_ranks
from tests.lightning.modules import Classifier, for_this_backend, loader, warm_up


def on_pytorch_lightning(rank):
    import pytorch_lightning as pl

    class Older(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Classifier().net

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return warm_up(torch.optim.AdamW(self.parameters(), 0.1))

    def fit(strategy, **options):
        saver = pl.callbacks.ModelCheckpoint(f"run{len(outcomes)}", "last")
        fitter = pl.Trainer(
            strategy=strategy, devices=2, max_epochs=2, logger=False, gradient_clip_val=1, callbacks=[saver]
        )
        pl.seed_everything(0)
        fitter.fit(module := Older(), loader(64), loader(16), **options)
        saved = torch.load(saver.best_model_path, weights_only=True)["state_dict"]
        outcomes.append((module.state_dict(), saved, fitter.callback_metrics))
        assert_close(outcomes[-1], outcomes[0])

    outcomes, strategy = [], ddpx.DDPXStrategy(**for_this_backend({"zero": True, "replay": True}))
    for each in ("ddp", "ddpx" if is_xla() else f"ddpx_{backend_name()}", strategy):
        fit(each)
    assert bool(strategy.report()["replayed_calls"]) == replays()

    class Own(ddpx.DDPXStrategy):
        pass

    with pytest.raises(ddpx.DDPXError, match="Own needs a Trainer that is imported from `lightning`"):
        pl.Trainer(strategy=Own(**for_this_backend({})))


@pytest.mark.contract
def test_the_pytorch_lightning_package_gives_ddps_numbers():
    run_ranks(on_pytorch_lightning, 2, join=False)


def with_fabric(strategy, wrap, precision="32-true"):
    fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=2, precision=precision)
    fabric.launch()
    fabric.seed_everything(1, verbose=False)
    with fabric.rank_zero_first(), fabric.init_module():
        model = Classifier().net
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))

    @wrap
    def step(inputs, labels):
        with fabric.no_backward_sync(model):
            fabric.backward(F.cross_entropy(model(inputs[:2]), labels[:2]))
        fabric.backward(loss := F.cross_entropy(model(inputs[2:]), labels[2:]))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        return fabric.all_reduce(loss.detach())

    losses = [step(*batch) for batch in fabric.setup_dataloaders(loader(96, shuffle=True))]
    fabric.save("state.ckpt", {"model": model, "optimizer": optimizer, "steps": len(losses)})
    saved = torch.load("state.ckpt", weights_only=True)
    model.load_state_dict({name: torch.zeros_like(value) for name, value in saved["model"].items()})
    assert fabric.load("state.ckpt", {"model": model, "optimizer": optimizer}) == {"steps": 12}
    gathered = fabric.all_gather(fabric.broadcast(rank := fabric.global_rank) + rank)
    return losses, model.state_dict(), saved["model"], saved["optimizer"]["state"], gathered


def on_fabric(rank):
    expected = with_fabric("ddp", lambda step: step)
    sharded = ddpx.DDPXStrategy(**for_this_backend({"zero": True}))
    for strategy, replay in (("ddpx" if is_xla() else f"ddpx_{backend_name()}", False), (sharded, True)):
        actual = with_fabric(strategy, lambda step, replay=replay: compiled(step, strict=True, replay=replay))
        assert_close(actual, expected)
    for precision in ("bf16-mixed", "16-mixed"):
        losses, *_ = with_fabric(sharded, lambda step: compiled(step, strict=True), precision)
        assert_close(losses, expected[0], 0.05)
    with pytest.raises(ddpx.DDPXError, match="Under Fabric, async_save has no effect"):
        L.Fabric(strategy=ddpx.DDPXStrategy(**for_this_backend({"async_save": True})))


@pytest.mark.contract
def test_fabric_gives_ddps_numbers():
    run_ranks(on_fabric, 2, join=False)
