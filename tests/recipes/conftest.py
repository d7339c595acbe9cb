import logging
import random

import pytest
import torch

from tests.recipes.chat_model import write_chat_model
from tests.recipes.encoder import write_encoder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, caplog):
    """Keep caches out of the home folder, and let `caplog` hear the recipes."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    for name in ("ddpx.recipes", "ddpx.data"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])


@pytest.fixture(scope="session")
def text():
    choices = random.Random(0)
    words = (["the café", "a cat", "my dog"], ["sees", "likes", "chases"], ["fish.", "birds.", "you.\n"])
    return " ".join(choices.choice(group) for _ in range(700) for group in words)


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory, text):
    """A folder with an untrained GPT-2 that has no dropout, and a tokenizer of its kind."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tiny_lm")
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([text], vocab_size=300, show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_positions": 128, "n_embd": 16, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_lm(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat_lm"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))
