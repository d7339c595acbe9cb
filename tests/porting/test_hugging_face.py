"""Saving, `generate` and padded batches, with transformers' models."""

import functools

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import ddpx
from ddpx.lightning.padding import LengthBuckets
from tests.harness import Counts, assert_close, run_ranks
from tests.lightning import modules
from tests.lightning.modules import TRACED, Classifier, loader

trainer = functools.partial(modules.trainer, use_distributed_sampler=False)
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def gpt2():
    import transformers

    torch.manual_seed(0)
    ids = {"bos_token_id": 0, "eos_token_id": 49, "pad_token_id": 49, "initializer_range": 0.5}
    sizes = {"vocab_size": 50, "n_positions": 512, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ids, **NO_DROPOUT))


def t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def batches(*lengths, target_of=None):
    """Padded to the longer of two rows, as a tokenizer's collator leaves them."""
    from transformers import BatchEncoding

    made = []
    for length in lengths:
        mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
        ids = torch.randint(1, 49, (2, length), generator=torch.Generator().manual_seed(length))
        labels = ids.masked_fill(mask == 0, -100)[:, : target_of and target_of(length)].contiguous()
        made.append(BatchEncoding({"input_ids": ids * mask, "attention_mask": mask, "labels": labels}))
    return DataLoader(made, batch_size=None, collate_fn=lambda batch: batch)


class Tuning(L.LightningModule):
    def __init__(self, model, **generating):
        super().__init__()
        self.model, self.generating, self.losses, self.texts = model, generating, [], []

    def training_step(self, batch):
        self.losses.append((loss := self.model(**batch).loss).detach())
        return loss

    def validation_step(self, batch):
        prompts = batch["input_ids"]
        made = self.model.generate(prompts, attention_mask=batch["attention_mask"], **self.generating)
        tokens = getattr(made, "sequences", made)
        assert tokens.device == self.device
        self.texts.append(tokens.cpu()[:, 0 if self.model.config.is_encoder_decoder else prompts.shape[1] :])

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.05)


def saves(rank):
    import peft
    from safetensors.torch import load_file, load_model, save_file, save_model

    class Saving(Tuning):
        def on_train_epoch_end(self):
            name = self.device.type
            self.model.save_pretrained(f"{name}/model")
            save_model(self.model, f"{name}/tied.safetensors")
            load_model(self.model, f"{name}/tied.safetensors")
            save_file({"first": next(self.parameters()).detach() * 2}, f"{name}/one.safetensors")
            assert all(each.device == self.device for each in self.parameters())

    def with_lora():
        return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True))

    for make, file in ((gpt2, "model"), (with_lora, "adapter_model")):
        for strategy in ("auto", TRACED):
            (fitter := trainer(strategy, 1, max_epochs=2)).fit(Saving(make()), batches(6, 6))
        assert len(fitter.strategy.report()["graphs"]) == 1
        for name in (f"model/{file}", "tied", "one"):
            assert_close(load_file(f"xla/{name}.safetensors"), load_file(f"cpu/{name}.safetensors"))


def generates(rank):
    from transformers import StoppingCriteria

    class StopAt(StoppingCriteria):
        def __call__(self, tokens, scores, **_):
            return (tokens[:, -1:] == self.stops).any(1)

    class Stopping(Tuning):
        def on_validation_start(self):
            (criterion := StopAt()).stops = torch.tensor([3, 4], device=self.device)
            self.generating["stopping_criteria"] = [criterion]

    cases = [
        (Tuning, gpt2, {"max_new_tokens": 40}, "32-true"),
        (Tuning, gpt2, {"max_new_tokens": 9}, "bf16-mixed"),
        (Stopping, gpt2, {"max_new_tokens": 9, "do_sample": True}, "32-true"),
        (Tuning, t5, {"max_new_tokens": 9, "num_beams": 2, "return_dict_in_generate": True}, "32-true"),
    ]
    counts = Counts()
    for kind, make, options, precision in cases:
        texts = []
        for strategy in ("auto", TRACED, {"pad_to_buckets": True}):
            module = kind(make(), **options)
            L.seed_everything(0, verbose=False)
            trainer(strategy, 1, precision=precision).validate(module, batches(5, 7), verbose=False)
            texts.append(module.texts)
        assert_close(texts[1:], texts[:1] * 2, 0)
    assert counts.compiles == 0


def pads(rank):
    lengths = (8, 40, 129, 100, 300, 512, 200)
    for make, target_of in ((gpt2, None), (t5, lambda length: length // 3)):
        data = batches(*lengths, target_of=target_of)
        trainer("auto", 1).fit(expected := Tuning(make()), data)
        (fitter := trainer({"pad_to_buckets": True, "strict": True}, 1)).fit(module := Tuning(make()), data)
        assert_close((module.losses, module.state_dict()), (expected.losses, expected.state_dict()))
        assert len(fitter.strategy.report()["graphs"]) == 3
    with pytest.raises(ddpx.DDPXError, match=r"step 1: .*pad_to_buckets=True"):
        trainer({"strict": True}, 1).fit(Tuning(gpt2()), batches(6, 9))
    with pytest.raises(ddpx.DDPXError, match="input_ids and attention_mask"):
        trainer({"pad_to_buckets": True}, 1).fit(Classifier(), loader(8))


def in_turn(rank):
    """In one process, since transformers is slow to import."""
    for case in (saves, generates, pads):
        case(rank)


def test_saving_generating_and_padding_give_eagers_results():
    run_ranks(in_turn, 1, join=False, deadline=300)


def test_buckets_pad_each_field_with_its_own_value_and_stop_at_the_models_limit():
    class Config:
        max_position_embeddings, pad_token_id, to_diff_dict = 6, 9, None

    (model := torch.nn.Identity()).config = Config()
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    batch = {"input_ids": mask + 1, "attention_mask": mask, "tags": mask - 5, "labels": torch.ones(2, 3)}
    padded, name = LengthBuckets(True, model).pad((batch, "a name"))
    rows = {key: value[0].tolist() for key, value in padded.items()}
    assert name == "a name" and batch["input_ids"].shape == (2, 3)
    assert rows == {
        "input_ids": [2, 2, 2, 9, 9, 9],
        "attention_mask": [1, 1, 1, 0, 0, 0],
        "tags": [-4, -4, -4, -5, -5, -5],
        "labels": [1, 1, 1],
    }
    assert LengthBuckets([4, 2], model).pad(batch)["tags"].shape == (2, 4)
    with pytest.raises(ddpx.DDPXError, match=r"length 3, above the last of pad_to_buckets=\[2\]"):
        LengthBuckets([2], model).pad(batch)
    for bad in ("yes", [], [0], 128, [1.5]):
        with pytest.raises(ddpx.DDPXError, match="pad_to_buckets="):
            ddpx.DDPXStrategy(pad_to_buckets=bad)
