"""A tiny BERT with no head, as a masked language model is published, and reviews that it can learn."""

import csv
import itertools

import torch

WORDS = {"good": "praise", "bad": "=blame", "café": "NA"}
REVIEWS = [
    (f"the {thing} was {word}" + " so so" * padding, label)
    for padding, thing, (word, label) in itertools.product(
        (0, 1, 2, 3, 40), ("film", "book", "play", "song"), WORDS.items()
    )
]


def write_encoder(folder):
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "film",
        "book",
        "play",
        "song",
        "was",
        "good",
        "bad",
        "cafe",
        "so",
    ]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), initializer_range=0.2, max_position_embeddings=256, **sizes)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    BertForMaskedLM(config).save_pretrained(folder)
    return folder


def write_table(path, rows, header=("text", "label")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
