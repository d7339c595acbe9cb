"""Text files as people have them, and fine-tuning on one."""

import codecs
import math
import tracemalloc

import numpy as np
import pytest
import torch
from ddpx.recipes.data import Draw
from ddpx.recipes.large_lm import TextOrNoise
from ddpx.recipes.text import PackedText, token_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ddpx import DDPXError
from tests.cli.commands import TRAIN, rows, run, summary


def packed(file, tiny_lm):
    return PackedText(
        root=str(file), tokenizer=str(tiny_lm), sequence_length=32, val_fraction=0.05, batch_size=4
    )


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
    ],
    ids=["plain", "bom", "crlf", "notepad", "utf-16-be", "utf-16-no-bom"],
)
def test_streaming_any_encoding_gives_the_whole_texts_tokens(tmp_path, tiny_lm, text, encode):
    long, tokenizer = text * 12, AutoTokenizer.from_pretrained(tiny_lm)
    (tmp_path / "a.txt").write_bytes(encode(long))
    tokens = np.fromfile(token_file(tmp_path / "a.txt", tokenizer), np.int32)
    assert tokens.tolist() == tokenizer(long, add_special_tokens=False)["input_ids"]


def test_memory_does_not_grow_with_the_file(tmp_path, tiny_lm, text, monkeypatch):
    monkeypatch.setattr("ddpx.data.tokens._WINDOW", 2**12)
    monkeypatch.setattr("ddpx.data.tokens._OVERLAP", 2**8)
    tokenizer, peaks = AutoTokenizer.from_pretrained(tiny_lm), []
    for copies in (16, 48):
        (tmp_path / "a.txt").write_text(text * copies)
        tracemalloc.start()
        token_file(tmp_path / "a.txt", tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "a.txt is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "a.txt is empty"),
        (b"one\ntwo\ncaf\xe9\n", "a.txt, line 3, is not valid UTF-8"),
        (b"PK\x03\x04\0\0 a zip file", "a.txt holds zero bytes"),
        (b"a cat", "a.txt has 2 tokens, too few"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, tiny_lm, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DDPXError, match=message):
        packed(tmp_path / "a.txt", tiny_lm).load(replicas=1)


def perplexities(folder, tiny_lm, text, name, *keys):
    (folder / "my text.txt").write_text(text)
    job = ["recipe=gpt_text", f"model.name={tiny_lm}", "data.root=my text.txt", "data.sequence_length=32"]
    job += ["optimizer.lr=0.01", "trainer.max_epochs=2", "device=cpu", f"hydra.run.dir={name}"]
    run(*TRAIN, *job, *keys, cwd=folder)
    return [
        float(row["val/perplexity"]) for row in rows(folder / name / "metrics.csv") if row["val/perplexity"]
    ]


def test_fine_tuning_with_zero_learns_and_opens_with_from_pretrained(tmp_path, tiny_lm, text):
    first, second = perplexities(tmp_path, tiny_lm, text, "zero")
    assert second < first < 100
    report = summary(tmp_path / "zero")["report"]
    assert report["graph_cuts"] == [] and report["replayed_calls"] > 0

    held_out = torch.stack(list(packed(tmp_path / "my text.txt", tmp_path / "zero/model").read()["val"]))
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(tmp_path / "zero/model")(held_out, labels=held_out).loss
    assert math.exp(loss) == pytest.approx(summary(tmp_path / "zero")["metrics"]["val/perplexity"], rel=1e-5)


@pytest.mark.slow
def test_fine_tuning_with_zero_matches_ddp(tmp_path, tiny_lm, text):
    ddp = perplexities(
        tmp_path, tiny_lm, text, "ddp", "strategy=ddp", "trainer.devices=1", "data.batch_size=8"
    )
    assert perplexities(tmp_path, tiny_lm, text, "zero") == pytest.approx(ddp, rel=1e-4)


def test_with_no_data_the_sharded_recipe_gets_the_same_random_tokens_each_time():
    data = TextOrNoise(root=None, tokenizer="llama-tiny", sequence_length=9, val_fraction=0.1, batch_size=1)
    train, val = data.read().values()
    assert train[0].shape == (9,) and train[0].equal(train[Draw(0, 5)]) and not train[0].equal(val[0])


@pytest.mark.slow
def test_the_sharded_recipe_rehearses_with_no_data_and_resumes(tmp_path):
    job = ["recipe=llm_fsdp", "hydra.run.dir=run", "model.layers=1", "data.sequence_length=9"]
    assert "rehearsal" in run(*TRAIN, *job, cwd=tmp_path)
    report = summary(tmp_path / "run")["report"]
    assert report["graph_cuts"] == [] and report["replayed_calls"] > 0
    assert [each["name"] for each in report["graphs"]].count("training step") == 1
    assert (tmp_path / "run/checkpoints/last.ckpt/__1_0.distcp").exists()
    run(*TRAIN, *job, "resume=auto", "strategy.backend=eager", "trainer.max_steps=8", cwd=tmp_path)
    assert summary(tmp_path / "run")["steps"] == 8
