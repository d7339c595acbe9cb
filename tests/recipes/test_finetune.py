"""`recipe=llm_finetune`: what counts in the loss, and what is exported."""

import json
import os
from pathlib import Path

import pytest
import torch
from ddpx.recipes.documents import Documents
from lightning import Callback
from torch.nn import functional

from ddpx import export
from ddpx.checkpoint import weights
from ddpx.data.rows import row_of
from tests.cli.commands import summary
from tests.cli.test_whole_job import evaluated, train
from tests.harness import assert_close, run_ranks

AutoModelForCausalLM = pytest.importorskip("transformers").AutoModelForCausalLM


def packed(model, *fields, length):
    samples = Documents(root="x", tokenizer=str(model), sequence_length=length, batch_size=1).samples
    items = samples.items([row_of(f"line {number}", each) for number, each in enumerate(fields, 1)])
    return [samples.sample(item, None) for item in items]


def loss_by_document(model, sample):
    """Each on its own, with transformers' own mask and positions."""
    starts = (sample["position_ids"] == 0).nonzero().flatten()[1:].tolist()
    parts = zip(*(sample[name].tensor_split(starts) for name in ("input_ids", "labels")), strict=True)
    return sum(functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in parts)


class Seen(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        torch.save({key: each.cpu() for key, each in batch.items()}, f"{index}-{trainer.global_rank}.batch")


def sharded_with_lora(rank, model, data):
    os.environ.pop("NODE_RANK", None)
    job = [f"model.pretrained={model}", f"data.root={data}", "recipe=llm_finetune", "data.sequence_length=48"]
    job += ["device=cpu", "data.batch_size=1", "trainer.accumulate_grad_batches=2", "scheduler=constant"]
    job += ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "trainer.gradient_clip_val=null"]
    job += ["resume=auto", "data.val_fraction=0.2"]
    under_ddp, job = [*job, "strategy=ddp"], [*job, "strategy=fsdp", "strategy.backend=eager"]
    train("full", *job, "trainer.max_steps=1", f"+callbacks.seen._target_={__name__}.Seen")
    expected = AutoModelForCausalLM.from_pretrained(model)
    batches = [torch.load(file) for file in Path().glob("*.batch")]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    assert len(counts) == 4 and len(set(counts)) > 1
    samples = [{key: each[0] for key, each in batch.items() if each.dim()} for batch in batches]
    (sum(loss_by_document(expected, sample) for sample in samples) / sum(counts)).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    with weights.opened("full/checkpoints/last.ckpt") as stored:
        assert_close(
            {name: each.read() for name, each in stored.items()}, expected.state_dict(prefix="model.")
        )

    for name, steps in (("whole", 4), ("lora", 2), ("lora", 4)):
        train(name, *job, "model.lora_rank=2", f"trainer.max_steps={steps}")
    for steps in (2, 4):
        train("ddp", *under_ddp, "model.lora_rank=2", f"trainer.max_steps={steps}")
    torch.distributed.barrier()
    assert summary("lora")["metrics"] == summary("whole")["metrics"]
    # By its weights, since `ddp` repeats a held-out sequence to even out the ranks.
    with (
        weights.opened("ddp/checkpoints/last.ckpt") as resumed,
        weights.opened("whole/checkpoints/last.ckpt") as whole,
    ):
        assert_close(*({name: each.read() for name, each in stored.items()} for stored in (resumed, whole)))
        assert all("lora_" in name for name in (*resumed, *whole))

    evaluated("lora", "rows.jsonl", **{"strategy": "zero", "strategy.backend": "eager"})
    if rank == 0:
        check_exports(model, data)


def check_exports(model, data):
    import peft

    assert (
        export.main(["run=lora", "to=merged"]) == export.main(["run=lora", "to=adapter", "lora=adapter"]) == 0
    )
    merged, tokens = AutoModelForCausalLM.from_pretrained("merged"), torch.arange(20)[None]
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "adapter")
    assert_close(merged(tokens).logits, adapted(tokens).logits)
    held_out = list(map(json.loads, Path(data).read_text().splitlines()))[::5]
    samples = [packed(model, fields, length=48)[0] for fields in held_out]
    sums = torch.stack([loss_by_document(merged, sample) for sample in samples]).detach()
    counts = torch.stack([(sample["labels"] != -100).sum() for sample in samples])
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    assert [row["source"] for row in rows] == [f"{data}, line {line}" for line in range(1, 62, 5)]
    assert_close(torch.tensor([row["loss"] for row in rows]), sums / counts)
    for metrics in (summary("lora")["metrics"], json.loads(Path("result.json").read_text())["metrics"]):
        assert metrics["val/loss"] == pytest.approx(float(sums.sum() / counts.sum()), rel=1e-6), (
            metrics,
            sums,
            counts,
        )


@pytest.mark.eager
def test_the_loss_is_a_mean_over_an_updates_tokens_and_exports_give_the_same_logits(chat_lm, tmp_path):
    rows = ({"prompt": "q" * (n % 7 + 1), "completion": str(n**n)[: n % 19 + 1]} for n in range(61))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_ranks(sharded_with_lora, 2, chat_lm, tmp_path / "chats.jsonl", join=False)
