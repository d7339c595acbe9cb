"""Each document has the loss that it has alone, whatever the model does with masks and positions."""

from types import SimpleNamespace

import pytest
import torch
from ddpx.recipes.documents import Documents
from ddpx.recipes.finetune import FineTune, pretrained_lm
from torch.nn import functional
from torch.utils.data import default_collate

from ddpx import DDPXError
from ddpx.data.rows import row_of
from tests.harness import assert_close

transformers = pytest.importorskip("transformers")
ROWS = [
    row_of("", each)
    for each in ({"text": "the first one"}, {"prompt": "A", "completion": "b"}, {"text": "c"})
]
EXPERTS = {"num_local_experts": 4, "sliding_window": None}
# With whether it can be packed.
MODELS = {
    "llama": ("llama", {}, True),
    "gpt2 eager": ("gpt2", {"attn_implementation": "eager"}, True),
    "falcon": ("falcon", {}, True),
    "experts": ("mixtral", EXPERTS, True),
    "balanced experts": ("mixtral", EXPERTS | {"output_router_logits": True}, False),
    "roberta": ("roberta", {"is_decoder": True}, False),
    "alibi": ("falcon", {"alibi": True}, False),
    "bloom": ("bloom", {}, False),
    "quiet convolutions": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
        False,
    ),
    "mamba": ("mamba", {}, False),
    "sliding window": ("mistral", {"sliding_window": 4}, False),
}


def prepared(chat_lm, kind, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=260, num_key_value_heads=2, **sizes | settings
    )
    task = FineTune(
        model=lambda: transformers.AutoModelForCausalLM.from_config(config).eval(), optimizer=None
    )
    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=32, batch_size=1)
    task._trainer, task.log = SimpleNamespace(datamodule=data), lambda *_, **__: None
    task.configure_model()
    return task, data.samples


def batch_of(samples, rows):
    return default_collate([samples.sample(item, None) for item in samples.items(rows)])


@pytest.mark.parametrize("name", MODELS)
def test_a_document_has_its_own_loss(chat_lm, name):
    kind, settings, packs = MODELS[name]
    task, samples = prepared(chat_lm, kind, **settings)
    batch = batch_of(samples, ROWS)
    assert len(batch["labels"]) == (1 if packs else 3)
    pairs = (
        (torch.tensor(each.tokens).long(), torch.tensor(each.labels).long()) for each in samples.pieces(ROWS)
    )
    alone = (
        functional.cross_entropy(task.model(x[None], use_cache=False).logits[0], y, reduction="sum")
        for x, y in pairs
    )
    assert_close(task(batch), sum(alone), 1e-4)
    if not packs:
        samples.packs = True
        with pytest.raises(DDPXError, match="cannot take packed documents"):
            task(batch_of(samples, ROWS))


def test_a_routers_loss_counts_as_in_transformers(chat_lm):
    task, samples = prepared(
        chat_lm, "mixtral", **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5
    )
    batch, (piece,) = batch_of(samples, ROWS[:1]), samples.pieces(ROWS[:1])
    tokens, labels = (torch.tensor(each).long()[None] for each in piece[:2])
    factors = dict.fromkeys(("batch_factor", "update_factor"), 1 / labels.numel())
    assert_close(
        task.training_step(batch | factors, 0), task.model(tokens, labels=labels, shift_labels=labels).loss
    )


def test_a_model_that_sees_ahead_is_refused(chat_lm):
    with pytest.raises(DDPXError, match="sees later tokens"):
        prepared(chat_lm, "roberta")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 2, "lora_alpha": 0}, "lora_alpha=0"),
        ({"lora_rank": 2, "lora_targets": []}, "lora_targets is empty"),
        ({"lora_rank": 2, "lora_targets": ["q_proj", "v_prog"]}, "has v_prog"),
        ({"lora_alpha": 0}, "need model.lora_rank"),
    ],
)
def test_a_lora_setting_is_honoured_or_refused(chat_lm, settings, message):
    with pytest.raises(DDPXError, match=message):
        pretrained_lm(name=str(chat_lm), spec=8, **settings)
