"""Models that no rank ever holds whole: built on the meta device or in `configure_model`, or pretrained."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.utils.data import DataLoader

import ddpx
from ddpx.parallel.fsdp import full_sharding
from ddpx.parallel.fsdp.blocks import find_blocks
from ddpx.parallel.fsdp.tensor import ShardedTensor
from tests.fsdp.models import Blocks, Network
from tests.harness import assert_close, init, is_xla, replays, run_ranks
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
            self.was_sharded = all(isinstance(each, ShardedTensor) for each in self.parameters())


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
    with torch.device("meta"):
        (bare := Blocks()).free = nn.Parameter(torch.empty(3))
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


class Constructed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.swapped = nn.Embedding(500, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.table.weight.data.normal_(std=0.02)
        nn.init.zeros_(self.head.weight)
        with torch.no_grad():
            self.head.bias[1:].fill_(-4)
        self.swapped.weight = nn.Parameter(torch.ones(3, 8) * torch.arange(8))
        self.scale = nn.Parameter(torch.tensor(0.07).log())
        self.register_buffer("mask", torch.ones(3, 3).tril())
        self.narrow = nn.Linear(8, 8)
        nn.init.trunc_normal_(self.narrow.weight, std=0.01, a=-0.02, b=0.02)
        self.teacher = copy.deepcopy(self.head)


def keeps_what_constructors_set(rank):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    init()
    config = LlamaConfig(
        vocab_size=31, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    with torch.device("meta"):
        models = (
            Constructed(),
            get_peft_model(LlamaForCausalLM(config), LoraConfig(target_modules=["q_proj"])),
        )
        written_later, adapted_later = [Constructed() for _ in range(5)], LlamaForCausalLM(config)
        normed, converted = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 3)
    found, adapted = (
        {
            name: each.cpu()
            for name, each in ddpx.DistributedDataParallel(model, fsdp=True).module.state_dict().items()
        }
        for model in (models[0], models[1])
    )
    expected = Constructed().state_dict()
    for name in ("head.weight", "swapped.weight", "scale", "mask"):
        assert_close(found[name], expected[name], 0)
    assert found["table.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert 0 < found["narrow.weight"].abs().max() <= 0.02
    assert found["head.bias"][1:].tolist() == [-4, -4] and 0 < found["head.bias"][0].abs() < 1
    assert_close(found["teacher.bias"], found["head.bias"], 0)
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    assert (
        adapted[f"{layer}.lora_A.default.weight"].all()
        and not adapted[f"{layer}.lora_B.default.weight"].any()
    )
    assert adapted[f"{layer}.base_layer.weight"].std() == pytest.approx(config.initializer_range, rel=0.15)

    ddpx.DistributedDataParallel(nn.Sequential(normed, converted.double()), fsdp=True)
    assert converted.weight.dtype == torch.float64 and converted.weight.all()
    assert float(torch.linalg.matrix_norm(normed.weight.detach(), 2)) == pytest.approx(1, abs=0.05)

    nn.init.ones_(written_later[0].swapped.bias)
    written_later[1].head.weight.data[0].fill_(1)
    written_later[2].head.weight.data = torch.ones_like(written_later[2].head.weight)
    written_later[3].mask.data.zero_()
    written_later[4].narrow.bias.data.zero_()
    with torch.device("meta"):  # A later block does not hide it.
        written_later[4].narrow.bias.clone(), written_later[4].narrow.bias.clone()
    for model in (*written_later, get_peft_model(adapted_later, LoraConfig(target_modules=["q_proj"]))):
        with pytest.raises(ddpx.DDPXError, match="ddpx did not see how it got its values"):
            ddpx.DistributedDataParallel(model, fsdp=True)


@pytest.mark.eager
def test_a_model_on_the_meta_device_keeps_what_its_constructor_set():
    pytest.importorskip("peft")
    run_ranks(keeps_what_constructors_set, 2)


class Deferred(nn.Linear):
    """Its constructor leaves the last touch to the trainer, as torchtitan's models do."""

    def __init__(self):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.empty(40, 40))

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)


class Related(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertForMaskedLM

        class Zeroed(BertForMaskedLM):
            def __init__(self, config):
                super().__init__(config)
                self.cls.predictions.transform.dense.weight.data.zero_()

        super().__init__()
        self.table, self.head = nn.Embedding(40, 40), nn.Linear(40, 40)
        self.head.weight = self.table.weight
        self.student, self.loaded, self.deferred = nn.Linear(4, 4), nn.Linear(4, 4), Deferred()
        self.loaded.load_state_dict(self.student.state_dict())
        self.clones = nn.ModuleList(copy.deepcopy(each) for each in (self.student, self.deferred))
        self.student.weight.data.mul_(2), self.deferred.weight.data.mul_(2)
        self.magnitude = nn.Parameter(self.deferred.weight.norm(dim=1).detach())
        self.student.bias.data = torch.full((4,), -4.6)
        self.rounded, self.mask = nn.Linear(4, 4).bfloat16().float(), torch.ones(2, 2).tril()
        sizes = {"hidden_size": 40, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.bert = Zeroed(BertConfig(vocab_size=9, **sizes))
        self.teacher = copy.deepcopy(self.bert)
        generator = torch.Generator("cpu").manual_seed(7)
        torch.randn(5, generator=generator)
        self.register_buffer("projection", torch.randn(3, generator=generator))
        for name in ("seeded", "seeded_again"):
            torch.manual_seed(5)
            self.add_module(name, nn.Linear(3, 3))


def keeps_relations(rank):
    init()
    expected = Related().state_dict()
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = Related()
    ddpx.DistributedDataParallel(model, fsdp=True)
    found = {name: each.cpu() for name, each in model.state_dict().items()}
    zeroed, query = (
        "cls.predictions.transform.dense.weight",
        "bert.encoder.layer.0.attention.self.query.weight",
    )
    for name in ("student.bias", "projection", "seeded.bias", "seeded_again.weight", f"bert.{zeroed}"):
        assert_close(found[name], expected[name], 0)
    for name, spread in {"head.weight": 1, "deferred.weight": 0.2, f"bert.{query}": 0.02}.items():
        assert found[name].std() == pytest.approx(spread, rel=0.1), name
    assert_close(found["loaded.weight"], found["clones.0.weight"], 0)
    assert_close(found["student.weight"], 2 * found["clones.0.weight"], 0)
    assert_close(found["deferred.weight"], 2 * found["clones.1.weight"], 0)
    assert_close(found["magnitude"], found["deferred.weight"].norm(dim=1), 0)
    assert_close(found["rounded.weight"], found["rounded.weight"].bfloat16().float(), 0)
    assert_close(found[f"teacher.{query}"], found[f"bert.{query}"], 0)
    assert model.mask.tolist() == [[1, 0], [1, 1]]


@pytest.mark.eager
def test_a_model_on_the_meta_device_keeps_its_ties_copies_and_seeds():
    pytest.importorskip("transformers")
    run_ranks(keeps_relations, 2)


class Built(Blocks):
    """As libraries build a model: empty and then loaded, with parametrizations, initialized through views."""

    def layers(self):
        return None

    def configure_model(self):
        from accelerate import init_empty_weights

        if self.net is None:
            weights = {name: each.clone() for name, each in nn.Linear(8, 6).state_dict().items()}
            with init_empty_weights():
                first = nn.Linear(8, 6)
            first.load_state_dict(weights, assign=True)
            self.net = nn.Sequential(
                first,
                nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
                nn.utils.weight_norm(nn.Linear(6, 6)),
                nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
                nn.utils.spectral_norm(nn.Linear(6, 6)),
                nn.Linear(6, 4),
            )
            nn.init.orthogonal_(self.net[-1].weight)


class Pruned(Blocks):
    """It keeps a view from before sharding, and the lottery ticket ties each weight to a plain tensor."""

    def setup(self, stage):
        self.row = vars(self).get("row", self.net.first.weight.data[0])

    def on_train_batch_end(self, *_):
        self.row.mul_(0.5)

    def configure_callbacks(self):
        weights = [(layer, "weight") for layer in list(self.modules())[::-1] if type(layer) is nn.Linear][:1]
        return [ModelPruning("l1_unstructured", weights, amount=0.2)]


def built_by_libraries(rank):
    pruned = []
    for strategy in () if is_xla() else ("ddp", FSDP):  # A move to a device unties them under DDP too.
        torch.manual_seed(0)
        trainer(strategy, limit_val_batches=0, max_epochs=2).fit(module := Pruned(), loader(16))
        module.row.add_(1)
        pruned.append(module.state_dict())
    assert_close(pruned[:1], pruned[1:])
    results = []
    for strategy in ("ddp", FSDP):
        torch.manual_seed(0)
        trainer(strategy, limit_val_batches=0).fit(module := Built(), loader(16))
        results.append(module.state_dict())
    assert_close(*results)


@pytest.mark.contract
def test_empty_weights_parametrizations_and_views_in_configure_model_give_ddps_numbers():
    pytest.importorskip("accelerate")
    run_ranks(built_by_libraries, 2, join=False)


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
    full_sharding.SMALL_MODEL_BYTES = 0
    for strategy in ("ddp", FSDP | {"activation_checkpointing": True}):
        L.seed_everything(0, verbose=False)
        (fitter := trainer(strategy)).fit(module := Language(folder), DataLoader(tokens, 2))
        results.append((module.state_dict(), module.text))
    assert all(isinstance(each, ShardedTensor) and each.is_cpu for each in module.parameters())
    assert_close(*results)
    assert not replays() or fitter.strategy.report()["replayed_calls"] > 0, fitter.strategy.report()


@pytest.mark.contract
def test_lora_on_a_model_that_is_loaded_into_shards_and_generates():
    pytest.importorskip("peft")
    run_ranks(pretrained, 2, join=False)


def mixed_precision(rank):
    from transformers import LlamaConfig, LlamaForCausalLM

    class Whole(Language):
        def configure_model(self):
            torch.manual_seed(0)
            self.model = LlamaForCausalLM(config)

        def on_train_end(self):
            pass

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=31, tie_word_embeddings=True, use_cache=False, **sizes)
    tokens, weights = torch.randint(31, (16, 7), generator=torch.Generator().manual_seed(0)), []
    sharded = FSDP | {"activation_checkpointing": True}
    for strategy, precision in (("ddp", "32-true"), ("ddp", "bf16-mixed"), (sharded, "bf16-mixed")):
        trainer(strategy, precision=precision, gradient_clip_val=0.1).fit(
            module := Whole(None), DataLoader(tokens, 2)
        )
        weights.append(nn.utils.parameters_to_vector(module.parameters()).detach())
    return [float((each - weights[0]).norm()) for each in weights[1:]]


@pytest.mark.slow
@pytest.mark.contract
def test_in_bfloat16_a_sharded_language_model_is_as_close_to_float32_as_ddps():
    (of_ddp, sharded), _ = run_ranks(mixed_precision, 2, join=False)
    assert 0 < sharded < 1.5 * of_ddp


@pytest.mark.parametrize(
    ("name", "kinds"), [("resnet18", {"BasicBlock": 8}), ("swin_t", {"SwinTransformerBlock": 12})]
)
def test_blocks_are_found_in_stages(name, kinds):
    import torchvision

    with torch.device("meta"):
        names = [type(each).__name__ for each in find_blocks(torchvision.models.get_model(name))]
    assert {each: names.count(each) for each in kinds} == kinds
