"""An untrained Llama with tied weights, and a tokenizer of bytes that has a chat template."""

TEMPLATE = (
    "{% for each in messages %}<{{ each.role }}>{{ each.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_chat_model(folder):
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder.mkdir(exist_ok=True)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([], special_tokens=["<end>", "<user>", "<assistant>"], show_progress=False)
    pieces.save(file := str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=260, tie_word_embeddings=True, initializer_range=0.3, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
