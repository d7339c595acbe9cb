"""transformers' architectures: each default config made small, saved, and loaded with default arguments."""

import re
import tempfile
from functools import partial

import torch
import transformers
from transformers import modeling_utils  # noqa: F401  Slow, and so shared by the forked workers.

from tests.zoo.specimen import BATCH, Specimen

WORDS, LENGTH, PIXELS, CLASSES, PAD = 96, 12, 32, 3, 1
# Each applies to the configs that have a number by that name.
_SIZES = {
    WORDS: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_target_positions",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner ffn_hidden_size",
    32: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size image_size
        projection_dim projection_size output_hidden_size classifier_proj_size""",
    16: "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    8: "head_dim d_kv d_head patch_size sliding_window",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_experts num_local_experts n_routed_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers
        num_key_value_heads num_experts_per_tok eos_token_id""",
    PAD: "pad_token_id",
    0: "bos_token_id decoder_start_token_id",
}
_RANDOM = re.compile(r"drop(out|_path|_connect|_rate)|pdrop|layerdrop|jitter")


def small_config(kind, **settings):
    """A setting that is a dictionary, under the name of a part's config, goes to that part."""
    default = transformers.AutoConfig.for_model(kind)
    fields = default.to_dict()
    numbers = {name for name, value in fields.items() if type(value) in (int, float)}
    small = {name: size for size, names in _SIZES.items() for name in names.split() if name in numbers}
    small |= {name: 0.0 for name in numbers if _RANDOM.search(name)}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            options = settings.pop(name, {})
            small[name] = small_config(options.pop("model_type", part.model_type), **options).to_dict()
    return type(default)(**{"pad_token_id": PAD} | small | settings)


def load(task, kind, **settings):
    auto = getattr(transformers, f"AutoModel{task}")
    settings = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        auto.from_config(small_config(kind, **settings)).save_pretrained(folder)
        return auto.from_pretrained(folder)


def mask(length=LENGTH):
    """Each batch's rows have other lengths, and one is full."""
    lengths = torch.randint(length // 2, length, (BATCH,))
    lengths[0] = length
    return (torch.arange(length) < lengths[:, None]).long()


def text(model=None):
    kept = mask()
    ids = torch.randint(4, WORDS - 1, kept.shape).masked_fill(kept == 0, PAD)
    return {"input_ids": ids.scatter(1, kept.sum(1, keepdim=True) - 1, 2), "attention_mask": kept}


def _targets(length=LENGTH - 4):
    return torch.randint(4, WORDS, (BATCH, length)).masked_fill(mask(length) == 0, -100)


def next_tokens(model):
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _masked_tokens(model):
    batch = next_tokens(model)
    is_chosen = torch.rand(BATCH, LENGTH) < 0.3
    batch["input_ids"].masked_fill_(is_chosen & (batch["attention_mask"] == 1), 3)
    batch["labels"].masked_fill_(~is_chosen, -100)
    return batch


def _label():
    return {"labels": torch.randint(CLASSES, (BATCH,))}


def _tags(model):
    batch = next_tokens(model)
    return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % CLASSES)}


def _spans(model):
    starts = torch.randint(LENGTH // 2, (BATCH,))
    return text() | {"start_positions": starts, "end_positions": starts + 1}


def _pixels(size=PIXELS):
    return {"pixel_values": torch.randn(BATCH, 3, size, size)}


def _waves():
    kept = mask(800)
    return {"input_values": torch.randn(kept.shape) * kept, "attention_mask": kept}


def _text_about_images(model):
    batch, patches = next_tokens(model), (PIXELS // 16) ** 2
    batch["input_ids"][:, 1 : 1 + patches] = model.config.image_token_id
    batch["labels"][:, 1 : 1 + patches] = -100
    return batch | _pixels()


def _specimen(task, batch, kind, **settings):
    return Specimen(partial(load, task, kind, **settings), batch)


masked = partial(_specimen, "ForMaskedLM", _masked_tokens)
causal = partial(_specimen, "ForCausalLM", next_tokens)
translator = partial(_specimen, "ForSeq2SeqLM", lambda _: text() | {"labels": _targets()})
classifier = partial(_specimen, "ForSequenceClassification", lambda _: text() | _label(), num_labels=CLASSES)
tagger = partial(_specimen, "ForTokenClassification", _tags, num_labels=CLASSES)
answerer = partial(_specimen, "ForQuestionAnswering", _spans)
vision = partial(_specimen, "ForImageClassification", lambda _: _pixels() | _label(), num_labels=CLASSES)
contrastive = partial(_specimen, "", lambda _: text() | _pixels() | {"return_loss": True})
_WAVES = {"conv_dim": (16, 16), "conv_kernel": (10, 3), "conv_stride": (5, 4), "num_conv_pos_embeddings": 16}
_WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2}
listener = partial(
    _specimen, "ForAudioClassification", lambda _: _waves() | _label(), num_labels=CLASSES, **_WAVES
)
_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_WINDOWS = {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 16, "patch_size": 4, "window_size": 4}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
_GROUPED = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}

MODELS = {
    # Encoders
    "bert": masked("bert"),
    "roberta": classifier("roberta"),
    "xlm-roberta": tagger("xlm-roberta"),
    "distilbert": answerer("distilbert"),
    "albert": masked("albert"),
    "electra": classifier("electra"),
    "deberta-v2": classifier("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "mpnet": masked("mpnet"),
    "modernbert": masked("modernbert", local_attention=8, cls_token_id=0, sep_token_id=2),
    "longformer": classifier("longformer", attention_window=4),
    "esm": masked("esm", vocab_size=WORDS, mask_token_id=3, position_embedding_type="rotary"),
    # Decoders
    "gpt2": causal("gpt2"),
    "gpt_neox": causal("gpt_neox"),
    "gptj": causal("gptj", rotary_dim=4),
    "opt": causal("opt"),
    "bloom": causal("bloom"),
    "falcon": causal("falcon"),
    "llama": causal("llama"),
    "llama-classifier": classifier("llama"),
    "mistral": causal("mistral"),
    "qwen2": causal("qwen2"),
    "qwen3": causal("qwen3"),
    "gemma2": causal("gemma2"),
    "gemma3": causal("gemma3_text"),
    "phi3": causal("phi3"),
    "olmo2": causal("olmo2", num_key_value_heads=2),
    "mamba": causal("mamba", state_size=4),
    # Mixtures of experts
    "mixtral": causal("mixtral", output_router_logits=True),
    "qwen2_moe": causal("qwen2_moe"),
    "qwen3_moe": causal("qwen3_moe", output_router_logits=True),
    "olmoe": causal("olmoe"),
    "gpt_oss": causal("gpt_oss"),
    "deepseek_v3": causal("deepseek_v3", **_LATENT, **_GROUPED),
    "granitemoe": causal("granitemoe"),
    "switch_transformers": translator(
        "switch_transformers",
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        decoder_start_token_id=0,
    ),
    # Encoders with decoders
    "t5": translator("t5", decoder_start_token_id=0),
    "mt5": translator("mt5"),
    "bart": translator("bart"),
    "mbart": translator("mbart"),
    "marian": translator("marian"),
    "pegasus": translator("pegasus"),
    "m2m_100": translator("m2m_100"),
    # Vision
    "vit": vision("vit"),
    "deit": vision("deit", architectures=["DeiTForImageClassification"]),
    "beit": vision("beit", use_relative_position_bias=True),
    "dinov2": vision("dinov2", image_size=48),
    "swin": vision("swin", **_WINDOWS),
    "convnext": vision("convnext", **_STAGES, num_stages=2, patch_size=4),
    "resnet": vision("resnet", **_STAGES),
    "segformer": _specimen(
        "ForSemanticSegmentation",
        lambda _: _pixels() | {"labels": torch.randint(CLASSES, (BATCH, PIXELS, PIXELS))},
        "segformer",
        **_STAGES,
        num_encoder_blocks=2,
        num_attention_heads=[1, 2],
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
        num_labels=CLASSES,
    ),
    # Vision with text
    "clip": contrastive("clip"),
    "siglip": contrastive("siglip"),
    "llava": _specimen(
        "ForImageTextToText",
        _text_about_images,
        "llava",
        image_token_index=WORDS - 1,
        vision_config={"patch_size": 16},
        vision_feature_layer=-1,
    ),
    # Audio
    "whisper": _specimen(
        "ForSpeechSeq2Seq",
        lambda _: {"input_features": torch.randn(BATCH, 8, 32), "labels": _targets()},
        "whisper",
        num_mel_bins=8,
        max_source_positions=16,
    ),
    "wav2vec2-ctc": _specimen("ForCTC", lambda _: _waves() | {"labels": _targets()}, "wav2vec2", **_WAVES),
    "hubert": listener("hubert"),
    "wavlm": listener("wavlm"),
    "ast": _specimen(
        "ForAudioClassification",
        lambda _: {"input_values": torch.randn(BATCH, 32, 16)} | _label(),
        "audio-spectrogram-transformer",
        max_length=32,
        num_mel_bins=16,
        num_labels=CLASSES,
    ),
}
