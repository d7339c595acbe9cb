"""Models that no rank ever holds whole: built on the meta device or in `configure_model`, or pretrained."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpx
from ddpx.collectives.sharded import Sharded
from ddpx.parallel import fully_sharded
from ddpx.parallel.blocks import find_blocks
from tests.fsdp.models import Blocks, Network
from tests.harness import assert_close, is_xla, run_ranks
from tests.lightning.modules import loader, trainer

FSDP = {"fsdp": True}


class Late(Blocks):
    def layers(self):
        return None

    def configure_model(self):
        if self.net is None:
            self.net = Network()
            self.extra = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(6, 2, 5), 2, enable_nested_tensor=False
            )
            self.table = nn.Embedding(9, 3, padding_idx=4)
            self.was_sharded = all(isinstance(each, Sharded) for each in self.parameters())


def first_weights(rank):
    def on_meta():
        with torch.device("meta"):
            return Blocks()

    results = []
    for make in (on_meta, Late):
        module = make()
        torch.manual_seed(rank)
        trainer(FSDP, torch.distributed.get_world_size()).validate(module, loader(12), verbose=False)
        results.append(module.state_dict())
    assert module.was_sharded
    (bare := on_meta()).free = nn.Parameter(torch.empty(3, device="meta"))
    with pytest.raises(ddpx.DDPXError, match="free was built on the meta device"):
        trainer(FSDP, 1).validate(bare, loader(4))
    return results


@pytest.mark.eager
def test_first_weights_are_the_same_at_any_world_size():
    alone, among_three = run_ranks(first_weights, 1)[0], run_ranks(first_weights, 3)[2]
    assert_close(among_three, alone, 0)
    (late := Late()).configure_model()
    assert_close(among_three[1], late.state_dict(), 0)
    assert all(value.any() for name, value in alone[0].items() if "norm.bias" not in name)


class Language(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.model = folder, None

    def configure_model(self):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(self.folder).train()
        self.model = get_peft_model(base, LoraConfig(r=3, target_modules=["q_proj", "down_proj"]))

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch).loss

    def on_train_end(self):
        prompt = torch.tensor([[3, 4 + self.global_rank]], device=self.device)
        self.text = self.model.generate(input_ids=prompt, max_new_tokens=2 + 2 * self.global_rank).cpu()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 1.0)


def pretrained(rank):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes))
    assert find_blocks(model) == list(model.model.layers)
    model.save_pretrained(folder := f"weights{rank}")
    tokens, results = torch.randint(31, (24, 7)), []
    fully_sharded.SMALL_MODEL_BYTES = 0
    for strategy in ("ddp", FSDP | {"activation_checkpointing": True}):
        L.seed_everything(0, verbose=False)
        (fitter := trainer(strategy)).fit(module := Language(folder), DataLoader(tokens, 2))
        results.append((module.state_dict(), module.text))
    assert all(isinstance(each, Sharded) and each.is_cpu for each in module.parameters())
    assert_close(*results)
    assert not is_xla() or fitter.strategy.report()["replayed_calls"] > 0, fitter.strategy.report()


@pytest.mark.contract
def test_lora_on_a_model_that_is_loaded_into_shards_and_generates():
    pytest.importorskip("peft")
    run_ranks(pretrained, 2, join=False)


@pytest.mark.parametrize(
    ("name", "kinds"), [("resnet18", {"BasicBlock": 8}), ("swin_t", {"SwinTransformerBlock": 12})]
)
def test_blocks_are_found_in_stages(name, kinds):
    import torchvision

    with torch.device("meta"):
        names = [type(each).__name__ for each in find_blocks(torchvision.models.get_model(name))]
    assert {each: names.count(each) for each in kinds} == kinds
