"""Each document has the loss that it has alone, whatever the model does with masks and positions."""

import copy
from types import SimpleNamespace

import lightning
import pytest
import torch
from ddpx.recipes import varlen
from ddpx.recipes.documents import Documents
from ddpx.recipes.finetune import FineTune, pretrained_lm
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from ddpx import DDPXError
from ddpx.data.rows import row_of
from tests.harness import assert_close
from tests.recipes.varlen_stand_in import cpu_kernels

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


def built(kind, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 260, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | settings))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prepared(chat_lm, model, length=32):
    task = FineTune(model=lambda: model, optimizer=None)
    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=length, batch_size=1)
    task._trainer, task.log = SimpleNamespace(datamodule=data), lambda *_, **__: None
    task.configure_model()
    return task, data.samples


def batch_of(samples, rows):
    return default_collate([samples.sample(item, None) for item in samples.items(rows)])


def losses_alone(model, samples, rows):
    """Each from a copy of the model that has seen no other document."""
    losses = []
    for piece in samples.pieces(rows):
        tokens, labels = (torch.tensor(each).long() for each in piece[:2])
        logits = copy.deepcopy(model)(tokens[None], use_cache=False).logits[0]
        losses.append(functional.cross_entropy(logits, labels, reduction="sum").detach())
    return torch.stack(losses)


@pytest.mark.parametrize("name", MODELS)
def test_a_document_has_its_own_loss(chat_lm, name):
    kind, settings, packs = MODELS[name]
    task, samples = prepared(chat_lm, built(kind, **settings))
    batch = batch_of(samples, ROWS)
    assert len(batch["labels"]) == (1 if packs else 3)
    assert len(list(task._batching.calls(task.model, batch))) == 1
    assert_close(task(batch), losses_alone(task.model, samples, ROWS).sum(), 1e-4)
    if not packs:
        samples.packs = True
        with pytest.raises(DDPXError, match="cannot take packed documents"):
            task(batch_of(samples, ROWS))


def scaled_by_length(layer, inputs, output):
    return output * output.shape[1] ** 0.5


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
LONG = {"rope_parameters": LONG, "original_max_position_embeddings": 12, "pad_token_id": 0}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
# With the number of sequences that the documents take.
OF_LENGTH = {
    "longrope": ("phi3", LONG, 4),
    "longrope with a window": ("phi3", LONG | {"sliding_window": 20}, 6),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 12}, 4),
    "shape": ("llama", {}, 6),
}


@pytest.mark.parametrize("name", OF_LENGTH)
def test_a_documents_loss_depends_on_no_length_but_its_own(chat_lm, name):
    kind, settings, sequences = OF_LENGTH[name]
    model = built(kind, initializer_range=0.5, **settings)
    if name == "shape":
        model.get_input_embeddings().register_forward_hook(scaled_by_length)
    rows = [row_of("", {"text": ("low tide, high tide " * 2)[:n]}) for n in (5, 30, 13, 20, 12, 3)]
    untouched = copy.deepcopy(model)
    task, samples = prepared(chat_lm, model, length=48)
    expected, batch = losses_alone(untouched, samples, rows), batch_of(samples, rows)
    assert len(batch["labels"]) == sequences
    (loss := task(batch)).backward()
    assert loss.item() == pytest.approx(expected.sum().item(), rel=1e-6)
    each_alone = default_collate([samples.sample([piece], None) for piece in samples.pieces(rows)])
    predicted = task.predict_step(each_alone | {"source": None}, 0)
    assert (predicted["loss"] * predicted["tokens"]).tolist() == pytest.approx(expected.tolist(), rel=1e-5)


class Operators(TorchDispatchMode):
    """Notes each operator with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        shapes = [tuple(each.shape) for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.seen.append((func.overloadpacket.__name__, shapes))
        return result


def started(chat_lm, model, precision="32-true"):
    task, samples = prepared(chat_lm, model, length=40)
    task._trainer = lightning.Trainer(accelerator="cpu", precision=precision, logger=False)
    task.on_train_start()
    return task, samples


def stepped(task, batch):
    """The loss and the gradients, and the operators that made them."""
    batch = task.on_before_batch_transfer(batch, 0)
    with Operators() as operators:
        with task.trainer.precision_plugin.forward_context():
            loss = task(batch)
        gradients = torch.autograd.grad(loss, list(task.parameters()))
    return [loss.detach(), *gradients], operators.seen


@pytest.mark.parametrize(
    ("kind", "precision", "kernel", "tolerance"),
    [
        ("llama", "32-true", "_efficient_attention", 1e-5),
        ("gpt2", "32-true", "_efficient_attention", 1e-5),
        ("llama", "bf16-mixed", "_flash_attention", 3e-2),
    ],
)
def test_a_variable_length_kernel_takes_the_place_of_the_mask(
    chat_lm, monkeypatch, kind, precision, kernel, tolerance
):
    model = built(kind, num_attention_heads=4, hidden_size=32, initializer_range=0.2)
    masked, samples = started(chat_lm, copy.deepcopy(model), precision)
    texts = [
        ["the first one", "and then a second one", "x" * 30, "ab"],
        ["tides" * 7, "moon" * 10],
        [*"a" * 34, "crowds"],
    ]
    batches = [batch_of(samples, [row_of("", {"text": text}) for text in each]) for each in texts]
    monkeypatch.setattr(varlen, "DEVICES", ("cpu",))
    with cpu_kernels():
        task, _ = started(chat_lm, model, precision)
        results, (first, second, crowded) = zip(*(stepped(task, each) for each in batches), strict=True)
    for result, batch in zip(results, batches, strict=True):
        for found, expected in zip(result, stepped(masked, batch)[0], strict=True):
            assert (found - expected).abs().max() <= tolerance * expected.abs().max()
    names = {name for name, _ in first}
    assert first == second and {f"{kernel}_forward", f"{kernel}_backward"} <= names
    assert not names & {"_local_scalar_dense", "nonzero", "equal", "lift_fresh"}
    assert not [shape for _, shapes in first for shape in shapes if shape[-2:] == (40, 40)]
    assert f"{kernel}_forward" not in dict(crowded)
    tokens = batches[0]["input_ids"]
    assert_close(task.model(tokens).logits, masked.model(tokens).logits)


@pytest.mark.parametrize("fault", ["absent", "leaks", "gradients", "own attention"])
def test_a_kernel_that_fails_its_trial_leaves_the_mask(chat_lm, monkeypatch, fault):
    monkeypatch.setattr(varlen, "DEVICES", ("cpu",))
    if fault == "leaks":  # So that the trial on the model must find it.
        monkeypatch.setattr(varlen, "has_right_gradients", lambda *_: True)
    with cpu_kernels(fault):
        task, samples = started(chat_lm, built("falcon" if fault == "own attention" else "llama"))
        (loss, *_), operators = stepped(task, batch_of(samples, ROWS))
    assert task.model.config._attn_implementation == "sdpa"
    assert "_efficient_attention_forward" not in dict(operators)
    assert_close(loss, losses_alone(task.model, samples, ROWS).sum(), 1e-4)


def test_a_routers_loss_counts_as_in_transformers(chat_lm):
    model = built("mixtral", **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5)
    task, samples = prepared(chat_lm, model)
    batch, (piece,) = batch_of(samples, ROWS[:1]), samples.pieces(ROWS[:1])
    tokens, labels = (torch.tensor(each).long()[None] for each in piece[:2])
    factors = dict.fromkeys(("batch_factor", "update_factor"), 1 / labels.numel())
    assert_close(
        task.training_step(batch | factors, 0), task.model(tokens, labels=labels, shift_labels=labels).loss
    )


def test_a_model_that_sees_ahead_is_refused(chat_lm):
    with pytest.raises(DDPXError, match="sees later tokens"):
        prepared(chat_lm, built("roberta"))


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
