"""Tables of labelled texts, as people save them."""

import json

import pytest
from ddpx.recipes.labelled_texts import LabelledTexts

from ddpx import DDPXError

CLEAN = "text,label\ngood film,1\nbad film,2\ngood book,1\nbad book,2\n"
ROWS = [("good film", 1), ("bad film", 2.0), ("good book", "1"), ("bad book", " 2.0")]


@pytest.fixture
def texts(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(content, root="a.csv", **keys):
        (tmp_path / root).write_bytes(content.encode() if isinstance(content, str) else content)
        return LabelledTexts(
            root=root, tokenizer=str(encoder), batch_size=1, **{"sequence_length": 200} | keys
        )

    return make


def shown(data):
    splits = data.read().values()
    described = ([data.describe(split[row]) for row in range(len(split))] for split in splits)
    return [[each.replace("[CLS] ", "").removesuffix(" [SEP]") for each in split] for split in described]


@pytest.mark.parametrize(
    ("content", "root"),
    [
        (CLEAN, "a.csv"),
        (CLEAN.replace(",", ";").replace("\n", ";\r\n").title().encode("utf-8-sig"), "a.csv"),
        (CLEAN.replace(",", "\t").encode("utf-16"), "a.tsv"),
        ("Reviews\n\n" + CLEAN.replace("good film", '"good\nfilm"') + ",\n\n", "a.csv"),
        (CLEAN.replace("book,1", "book, 1.0").replace("book,2", 'book,"2,00"'), "a.csv"),
        (CLEAN + "so so,\n ,3\n", "a.csv"),
        ("\n".join(json.dumps({"Text": text, "label": label, "id": 1}) for text, label in ROWS), "a.jsonl"),
    ],
    ids=["clean", "excel", "utf-16", "title and newline", "floats", "empty cells", "json"],
)
def test_every_form_gives_the_same_rows(texts, content, root, caplog):
    assert shown(texts(content, root)) == [["1: good film", "2: bad film"], ["1: good book", "2: bad book"]]
    assert ("Skipping rows with no text or no label: 2, such as a.csv, line 6" in caplog.text) == (
        ",3" in str(content)
    )


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("10 2 -1", ["-1", "2", "10"]),
        ("NA EU None null", ["EU", "NA", "None", "null"]),
        ("1.1 1.10 01 1 1.000", ["01", "1", "1.000", "1.1", "1.10"]),
        ("\u00e9 e\u0301 x", ["x", "\u00e9"]),
    ],
)
def test_labels_keep_their_spelling_and_numbers_their_order(texts, labels, classes):
    found = texts("text,label\n" + "".join(f"so,{each}\n" for each in labels.split())).classes
    assert found == classes


def test_classes_can_name_numbers_and_tell_letter_cases_apart(texts):
    data = texts(CLEAN.replace("2", "0"), classes=["thumbs down", "up"])
    assert shown(data)[0] == ["up: good film", "thumbs down: bad film"]
    assert shown(texts(CLEAN.replace("1", "a").replace("2", "A"), classes=["a", "A"]))[1][1] == "A: bad book"


def test_quotation_marks_are_text_in_a_tsv_file_that_quotes_nothing(texts):
    plain = ['"good film', "bad film", 'good book"', '"so" bad', '"so good']
    data = texts("text\tlabel\n" + "".join(f"{each}\t1\n" for each in plain), "a.tsv")
    assert [each["text"] for each in data.read_unlabelled("a.tsv")[1]] == plain
    data = texts('label\ttext\n1\t"good\nfilm"\n2\t"a ""b"""\n', "a.tsv")
    assert [each["text"] for each in data.read_unlabelled("a.tsv")[1]] == ["good\nfilm", 'a "b"']


def test_every_file_of_a_folder_is_predicted_on(texts, tmp_path):
    (tmp_path / "new").mkdir()
    for name in ("jan", "dev_tickets", "test"):
        data = texts(CLEAN, f"new/{name}.csv")
    assert len(data.read_unlabelled("new")[1]) == 12


def test_a_parquet_file_from_datasets_names_its_classes(texts, tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["good", "bad", "so"], "label": [0, 1, -1]})
    rows.cast_column("label", datasets.ClassLabel(names=["pos", "neg"])).to_parquet(tmp_path / "b.parquet")
    assert texts((tmp_path / "b.parquet").read_bytes(), "a.parquet").classes == ["neg", "pos"]


def test_a_pretrained_head_follows_its_labels_names(tmp_path):
    import torch
    import transformers
    from ddpx.recipes.causal_lm import load_tokenizer
    from ddpx.recipes.labelled_texts import TextSpec
    from ddpx.recipes.text_classify import text_classifier

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": 8, "max_position_embeddings": 10}
    config = transformers.RobertaConfig(id2label=dict(enumerate("BCA")), initializer_range=1.0, **sizes)
    (saved := transformers.RobertaForSequenceClassification(config).eval()).save_pretrained(tmp_path)

    def build(length):
        spec = TextSpec(classes=3, length=length, pad_token=1, names=("a", "b", "c"))
        return text_classifier(name=str(tmp_path), spec=spec).eval()

    tokens = torch.full((1, 8), 5)
    torch.testing.assert_close(build(8)(tokens).logits, saved(tokens).logits[:, [2, 0, 1]])
    with pytest.raises(DDPXError, match="more than the 8 positions"):
        build(9)
    with pytest.raises(DDPXError, match="has no tokenizer"):
        load_tokenizer(str(tmp_path))


def test_each_class_is_held_out_in_proportion_and_a_rare_one_is_trained_on(texts):
    train, val = shown(texts("text,label\n" + "good,a\n" * 40 + "bad,b\n" * 10 + "so,c\n"))
    assert (val, len(train), train[-1]) == (["a: good"] * 4 + ["b: bad"], 46, "c: so")


def test_a_pair_is_cut_to_fit_and_batches_have_a_few_lengths(texts):
    rows = "".join(f"{'so ' * words},good,{label}\n" for label in "ab" for words in (1, 2, 1, 70, 1, 300))
    data = texts("q,a,label\n" + rows, text_column="Q", pair_column="a", val_fraction=0.5)
    data.load(1)
    batches = list(data.val_dataloader())
    assert [batch["input_ids"].shape[1] for batch in batches] == [64, 128, 200] * 2
    assert [batch["attention_mask"].sum() for batch in batches[:3]] == [6, 74, 200]
    assert all(batch["token_type_ids"].sum() == 2 for batch in batches)
    assert batches[0].keys() == data.example_batch().keys()


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN.replace("text", "review"), {}, "no column text, but review, label.*data.text_column"),
        (CLEAN.replace("label", "stars"), {}, "no column label, but text, stars.*data.label_column"),
        (CLEAN, {"pair_column": "other"}, "no column other.*data.pair_column"),
        (CLEAN, {"label_column": "TEXT"}, "name one column"),
        (CLEAN.partition("\n")[2], {}, "no header.*data.text_column and data.label_column"),
        ("text,label\n", {}, "a.csv has no rows"),
        ("text,label\nso,\n", {}, "only rows with no text or no label"),
        (CLEAN.replace("2", "1"), {}, "a.csv has 1: '1'"),
        ("text,label\nso,1\nso,2\n", {}, "No label occurs twice"),
        ("text,label\nso,Good\nso,good\n", {}, "line 3 has the label 'good', and a.csv, line 2 has 'Good'"),
        (CLEAN, {"val": "val.csv"}, "val.csv, line 3: its label '3' is not among the classes.*'1', '2'"),
        (CLEAN, {"trained_classes": ["a", "b", "c"]}, "line 2: its label '1' is not among"),
        (CLEAN, {"sequence_length": 3}, "data.sequence_length=3 is outside"),
        ('{"text": "so", "label": [1, 2]}', {"root": "a.json"}, "line 1: its label is a list"),
    ],
)
def test_what_cannot_be_learned_is_refused_by_its_cause(texts, content, keys, message):
    texts("text,label\nso,1\nso,3\n", "val.csv")
    with pytest.raises(DDPXError, match=message):
        texts(content, **keys).read()


@pytest.mark.parametrize(
    ("content", "name", "places"),
    [
        ('id,text\n1,"a\nb"\n2,\n3,c\n', "b.csv", [{"line": 2, "text": "a\nb"}, {"line": 5, "text": "c"}]),
        ("a, b\nc\n\nd", "b.txt", [{"line": n, "text": t} for n, t in ((1, "a, b"), (2, "c"), (4, "d"))]),
        ('[{"text": "a\\ud83d"}]', "b, line 7.json", [{"line": 1, "item": "1", "text": "a?"}]),
    ],
)
def test_unlabelled_texts_say_where_they_are_from(texts, content, name, places):
    samples, origins = texts(content, name, trained_classes=["x", "y"]).read_unlabelled(name)
    assert origins == [{"file": name} | each for each in places] and len(samples) == len(places)
