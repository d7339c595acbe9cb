"""What the model sees of a row, and what it learns. All that a row says gets there, or the row is refused."""

import json
import random
import sys

import numpy as np
import pytest
from ddpx.recipes.documents import Documents

from ddpx import DDPXError, train
from ddpx.data import tokens
from ddpx.data.rows import row_of
from ddpx.data.sources import dataset_shards
from tests.recipes.chat_model import TEMPLATE

transformers = pytest.importorskip("transformers")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


TURNS = [say(role, text) for role, text in zip(["user", "assistant"] * 2, "AbCd", strict=True)]
ONE, TWO = "<user>A<end><assistant>[[b<end>]]", "<user>C<end><assistant>[[d<end>]]"
CALL, TOOL = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "description": "g"}
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}" + TEMPLATE.replace(
    "<end>", "{% for c in each.tool_calls %}{{ c.function | tojson }}{% endfor %}<end>"
)
CALLED = (
    f"{json.dumps(TOOL)}<user>A<end><assistant>[[{json.dumps(CALL)}<end>]]<tool>C<end><assistant>[[d<end>]]"
)


@pytest.fixture
def shown(chat_lm, tmp_path):
    def show(*rows, template=TEMPLATE, length=400, root=None, **options):
        root = root or tmp_path / "rows.jsonl"
        if rows:
            root.write_text("".join(json.dumps(each) + "\n" for each in rows))
        data = Documents(
            root=None, val=str(root), tokenizer=str(chat_lm), sequence_length=length, batch_size=1, **options
        )
        data.processor.chat_template = template
        data.setup("validate")
        return [each.partition("\n")[2] for each in data.previews()]

    return show


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": TURNS, "id": 7, "prompt": "A"}, ONE + TWO),
        ({"Messages": json.dumps(TURNS[:3])}, ONE),
        (
            {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]},
            "<user>A<end><assistant>b<end>" + TWO,
        ),
        ({"messages": [say("user", [{"type": "text", "text": "A"}], name=None), TURNS[1]]}, ONE),
        ({"system": "S", "conversations": share_gpt(("human", "A"), ("GPT", "b"))}, "<system>S<end>" + ONE),
        ({"prompt": "A", "completion": "b", "label": True}, ONE),
        ({"prompt": "A", "completion": '[{"x": 1}]'}, ONE.replace("b", '[{"x": 1}]')),
        ({"prompt": "A", "completion": json.dumps(TURNS)}, ONE.replace("b", json.dumps(TURNS))),
        ({"prompt": json.dumps(TURNS[:1]), "completion": json.dumps(TURNS[1:2])}, ONE),
        ({"": "0", "instruction": "A", "output": "b", "text": "A b"}, ONE),
        ({"prompt": "<end>A", "completion": "b"}, ONE.replace("A", "<end>A")),
        ({"prompt": "<user>A<end><assistant>", "completion": "b"}, ONE),
        ({"prompt": TURNS[:3], "completion": TURNS[3:]}, "<user>A<end><assistant>b<end>" + TWO),
        ({"instruction": "A", "input": float("nan"), "output": "b", "text": "### A ### b"}, ONE),
        (
            {"instruction": "C", "input": "i", "output": "d", "history": [["A", "b"]]},
            ONE + TWO.replace("C", "C\ni"),
        ),
        ({"text": "Abc", "prompt": "Write.", "url": "u"}, "A[[bc<end>]]"),
        ({"text": "Abc<end>"}, "A[[bc<end>]]"),
        ({"text": "A\x1b[2J"}, "A[[\\x1b[2J<end>]]"),
    ],
)
def test_each_form_is_read_as_its_own_tools_read_it(shown, caplog, row, expected):
    assert shown(row) == [expected]
    assert ("not read beside a text" in caplog.text) == (row.get("prompt") == "Write.")


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": [
                TURNS[0],
                say(
                    "assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"x": 1}'}}]
                ),
                say("tool", "C", tool_call_id="1"),
                TURNS[3],
            ],
        },
        {
            "functions": [TOOL],
            "messages": [
                TURNS[0],
                say("assistant", None, function_call=CALL),
                say("function", "C", name="f"),
                TURNS[3],
            ],
        },
        {
            "tools": json.dumps([TOOL]),
            "conversations": share_gpt(
                ("human", "A"), ("function_call", json.dumps(CALL)), ("observation", "C"), ("gpt", "d")
            ),
        },
    ],
)
def test_a_call_of_a_tool_is_learned_or_refused(shown, row):
    as_text = WITH_TOOLS.replace(
        "c.function | tojson",
        """'{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments + '}'""",
    )
    assert shown(row, template=WITH_TOOLS) == shown(row, template=as_text) == [CALLED]
    with pytest.raises(DDPXError, match=r"line 1: the chat template leaves out its \w+\[1\].tool_calls"):
        shown(row)


@pytest.mark.parametrize("as_json", [False, True])
def test_arrow_adds_no_arguments_of_other_rows(shown, tmp_path, monkeypatch, as_json):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    calls = [CALL, CALL | {"arguments": {"y": "z"}}]
    rows = [{"messages": [TURNS[0], say("assistant", "", tool_calls=[{"function": each}])]} for each in calls]
    if as_json:
        data = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(datasets.Json())))
    else:
        filled = [{"messages": [TURNS[0] | {"tool_calls": None}, row["messages"][1]]} for row in rows]
        data = datasets.Dataset.from_list(filled)
    data.to_parquet(file := tmp_path / "set/train.parquet")
    assert shown(root=file, template=WITH_TOOLS) == shown(*rows, template=WITH_TOOLS)
    (shard,) = dataset_shards(str(file.parent), None)["train"]
    assert [row.fields for row in shard.read([])] == rows


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"Q": "A", "a": "b", "context": "c"}, {"prompt": "q", "completion": "A", "context": None}, ONE),
        ({"body": "Ab", "prompt": "p", "completion": "c"}, {"text": "body"}, "A[[b<end>]]"),
        (
            {"chat": [{"who": "user", "says": "A", "ip": "1"}, {"who": "agent", "says": "b"}]},
            {"messages": "chat", "role": "who", "content": "says", "assistant": "agent", "ip": None},
            ONE,
        ),
    ],
)
def test_columns_map_other_names(shown, row, columns, expected):
    assert shown(row, columns=columns) == [expected]
    with pytest.raises(DDPXError, match=r"Write \{prompt:question\}"):
        shown(row, columns={"question": "prompt"})


NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if each.role != 'system'")
NO_THOUGHTS = TEMPLATE.replace("each.content", "each.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": TURNS[:1]}, TEMPLATE, "no assistant answers"),
        ({"messages": ["hi"]}, TEMPLATE, "its messages is not a list of objects"),
        ({"messages": [TURNS[0], {"role": "assistant"}]}, TEMPLATE, r"messages\[1\] needs a .role"),
        ({"messages": [TURNS[0], say("agent", "b"), *TURNS]}, TEMPLATE, "has the role agent"),
        ({"messages": [TURNS[0], TURNS[1] | {"weight": 0.5}]}, TEMPLATE, "has the weight 0.5"),
        (
            {"messages": [TURNS[0], TURNS[1] | {"reasoning_content": "A"}]},
            TEMPLATE,
            "{reasoning_content:null}",
        ),
        ({"messages": [say("user", [{"type": "image"}]), TURNS[1]]}, TEMPLATE, "a part of type image"),
        ({"messages": TURNS, "tools": [TOOL]}, TEMPLATE, "leaves out its tools"),
        ({"messages": TURNS, "documents": [{"text": "A"}]}, TEMPLATE, "leaves out its documents"),
        ({"messages": TURNS, "system": "A"}, NO_SYSTEM, "leaves out its system"),
        ({"messages": [say("system", "S"), *TURNS], "system": "T"}, TEMPLATE, "its system differs"),
        ({"prompt": "A", "completion": "<think>hm</think>b"}, NO_THOUGHTS, "part of its completion"),
        ({"prompt": "A", "completion": "b", "label": False}, TEMPLATE, "its label is False"),
        ({"instruction": "A", "context": "c", "output": "b"}, TEMPLATE, "its context would not reach"),
        ({"messages": TURNS, "images": [{"bytes": 1}]}, TEMPLATE, "its images would not reach"),
        ({"text": "A", "system": "S"}, TEMPLATE, "its system would not reach"),
        ({"messages": TURNS}, None, "no chat template"),
        ({"prompt": "A", "chosen": "b"}, TEMPLATE, "it has prompt, chosen, and none of text"),
        ({"prompt": "A", "completion": None}, TEMPLATE, "its completion is empty"),
        (
            {"prompt": "<user>A<end><assistant>", "completion": "b", "system": "S"},
            TEMPLATE,
            "rendered already",
        ),
        ({"messages": TURNS, "chat_template_kwargs": {"notes": "N"}}, TEMPLATE, "chat_template_kwargs.notes"),
        ({"messages": [TURNS[0], TURNS[1] | {"train": False}]}, TEMPLATE, "{weight:train}"),
        ({"conversations": share_gpt(("human", "A"), ("function_call", '{"name"'))}, TEMPLATE, "tool_calls"),
        ({"text": 3}, TEMPLATE, "int, not text"),
        ({"text": "\ud83d"}, TEMPLATE, "not valid Unicode"),
    ],
)
def test_a_row_that_would_lose_something_is_refused_by_line_and_field(shown, row, template, message):
    with pytest.raises(DDPXError, match=f"rows.jsonl, line 2: .*{message}"):
        shown({"text": "fine"}, row, template=template)


def test_an_answer_that_the_template_later_rewrites_is_its_own_document(shown):
    rewriting = TEMPLATE.replace("each.content", "each.content if loop.last or each.role == 'user' else '_'")
    assert shown({"messages": TURNS}, template=rewriting) == [ONE, "<user>A<end><assistant>_<end>" + TWO]


def test_an_answer_always_teaches_a_stop(shown):
    endless = TEMPLATE.replace("<end>", "")
    assert shown({"messages": TURNS}, template=endless) == [
        (ONE + TWO).replace("A<end>", "A").replace("C<end>", "C")
    ]
    assert shown({"prompt": "A ", "completion": "b"}, template=None) == ["A [[b<end>]]"]
    (alpaca,) = shown({"instruction": "A", "input": "i", "output": "b"}, template=None)
    assert alpaca.endswith("### Instruction:\nA\n\n### Input:\ni\n\n### Response:\n[[b<end>]]")


def test_the_templates_own_stop_token_is_told_to_the_export(chat_lm):
    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=8, batch_size=1)
    data.processor.eos_token = "<user>"
    assert data.processor.convert_ids_to_tokens(data.stop_tokens) == ["<end>", "<user>"]
    # One that ends a part of an answer would stop `generate` too soon.
    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=8, batch_size=1)
    data.processor.eos_token, data.processor.chat_template = (
        "<user>",
        TEMPLATE.replace("<end>", "<assistant><end>"),
    )
    assert data.processor.convert_ids_to_tokens(data.stop_tokens) == ["<end>", "<user>"]


def test_reasoning_before_a_call_is_learned_with_it(shown):
    turns = share_gpt(("human", "A"), ("function_call", f"<think>hm</think>\n{json.dumps(CALL)}"))
    assert shown({"conversations": turns}, template=WITH_TOOLS) == [
        ONE.replace("b", f"<think>hm</think>{json.dumps(CALL)}")
    ]


def test_a_column_that_the_data_lacks_is_refused(chat_lm, tmp_path):
    (tmp_path / "rows.csv").write_text("instruction,ctx,output\n" + "A,c,b\n" * 3)
    options = {"tokenizer": str(chat_lm), "sequence_length": 8, "batch_size": 1, "columns": {"input": "cxt"}}
    with pytest.raises(DDPXError, match=r"names cxt, and .* has no such column"):
        Documents(root=str(tmp_path / "rows.csv"), **options).load(1)


def test_a_text_gets_one_first_token(chat_lm):
    from tokenizers.processors import TemplateProcessing

    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=8, batch_size=1)
    data.processor.backend_tokenizer.post_processor = TemplateProcessing(
        "<user> $A", special_tokens=[("<user>", 1)]
    )
    for text in ("Ab", "<user>Ab"):
        (piece,) = data.samples.pieces([row_of("", {"text": text})])
        assert data.processor.decode(piece.tokens) == "<user>Ab"


@pytest.mark.parametrize("length", [2, 5, 16, 64])
def test_a_long_conversation_teaches_each_token_of_its_answers_once(chat_lm, length):
    turns = [say("user", "A" * 70), say("assistant", "abcdefghijklmnopqrstuvwxyz"), *TURNS]
    data = Documents(root="x", tokenizer=str(chat_lm), sequence_length=length, batch_size=1)
    pieces = list(data.samples.pieces([row_of("", {"messages": turns})]))
    learned = np.concatenate([each.labels[each.labels != -100] for each in pieces])
    assert data.processor.decode(learned) == f"{turns[1]['content']}<end>b<end>d<end>"
    for piece in pieces:
        assert len(piece.tokens) <= length
        assert all(
            label in (-100, token) for label, token in zip(piece.labels, piece.tokens[1:], strict=False)
        )


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"])
def test_a_long_text_gets_the_tokens_of_the_whole_from_short_windows(monkeypatch, text, kind):
    import tokenizers

    choices = random.Random(0)
    text = (
        text[:6000] + "=" * 1500 + "".join(choices.choices("漢字😀 \n0123", k=3000)) + " " * 900 + text[:2000]
    )
    pieces = getattr(tokenizers, kind)()
    pieces.train_from_iterator([text.replace("=", ""), *["=" * 8] * 50], vocab_size=330, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    whole, spans = tokens.tokens_and_spans(tokenizer, text, [(5, 700), (7000, 9001)])
    monkeypatch.setattr(tokens, "_WINDOW", 1024)
    monkeypatch.setattr(tokens, "_OVERLAP", 512)
    assert tokens.tokens_of(tokenizer, text).tolist() == whole.tolist() == tokenizer(text)["input_ids"]
    assert tokens.tokens_and_spans(tokenizer, text, [(5, 700), (7000, 9001)])[1] == spans


def test_debug_data_prints_rows_and_leaves_nothing(chat_lm, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id,q,a\n" + "1,A,b\n" * 30)
    job = ["recipe=llm_finetune", f"model.pretrained={chat_lm}", "data.root=rows.csv", "device=cpu"]
    monkeypatch.setattr("sys.argv", ["train", *job, "data.columns={prompt:q,completion:a}", "debug=data"])
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("ddpx.cli.config.hiding.on_screen", lambda: None)
    assert train.main() == 0
    assert capsys.readouterr().out.count(f"5 tokens, 2 learned\n{ONE}\n") == 5
    assert f"Columns that are not read, from {tmp_path}/rows.csv, line 2 on: id." in caplog.messages
    assert [each.name for each in tmp_path.rglob("*") if each.is_file()] == ["rows.csv"]
