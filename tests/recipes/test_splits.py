"""Which of a folder's files are trained on, against `datasets`' own answer."""

import gzip
import json
import random
from pathlib import Path

import pytest

from ddpx import DDPXError
from ddpx.data.sources import files_at

datasets = pytest.importorskip("datasets")
WORDS = [
    "train",
    "training",
    "validation",
    "valid",
    "dev",
    "val",
    "test",
    "testing",
    "eval",
    "part",
    "latest",
]
SHAPES = [
    "{}.jsonl",
    "c4-{}.00000.jsonl",
    "chat_{}.jsonl",
    "{}2.jsonl",
    "{}/a.jsonl",
    "en/{}-b/c.jsonl",
    "data/{}-00000-of-00001.jsonl",
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = (json.dumps({"text": name}) if content is None else content).encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return str(folder)


def found(folder, **options):
    splits = files_at(str(folder), **{"by_split": True} | options)
    return [
        sorted(str(Path(each.name).relative_to(folder)) for each in splits[key]) for key in ("train", "val")
    ]


def test_generated_layouts_split_as_in_datasets(tmp_path):
    from datasets.data_files import get_data_patterns, resolve_pattern

    def matching(patterns, folder):
        for pattern in patterns:
            try:
                yield from (str(Path(each).relative_to(folder)) for each in resolve_pattern(pattern, folder))
            except FileNotFoundError:
                continue

    choices = random.Random(0)
    for number in range(40):
        shapes = choices.sample(SHAPES[:-1], 2) if number % 4 else SHAPES[-1:]
        words = ["train", *choices.sample(WORDS if number % 4 else ["validation", "test", "part"], 3)]
        names = [shapes[0].format("train"), *(choices.choice(shapes).format(word) for word in words)]
        folder = write(tmp_path / f"layout{number}", dict.fromkeys(names))
        theirs = {
            str(split): set(matching(each, folder)) for split, each in get_data_patterns(folder).items()
        }
        # If nothing is named for training, `datasets` has no such split.
        train = theirs.get("train", set(names).difference(*theirs.values()))
        assert found(folder) == [sorted(train), sorted(theirs.get("validation", ()))], names


CARD = """---
configs:
- config_name: a
  data_files: [{split: train, path: x/*}, {split: dev, path: y.jsonl}]
"""
FOLDERS = {
    "held-out names": (["a.jsonl"], ["Dev.jsonl"], {"wiki.test.txt": "x", "chat_TEST.jsonl": None}),
    "a file in two splits": (["train.jsonl"], [], {"train_test.jsonl": None}),
    "mixed kinds": (["a.jsonl", "b.json.gz", "c.json"], [], {}),
    "beside a book": (["book.txt"], [], {"README.txt": "x", "LICENSE.txt": "x", "b.zip": "x"}),
    "beside rows": (["a.jsonl"], [], {"notes.txt": "x", "stats.json": '{"rows": 1}', "names.json": '["a"]'}),
    "a cache": (["a.jsonl"], [], {"cache-daf74e04b1657dbf.arrow": "x", "dataset_info.json": "{}"}),
    "beside books": (["a.txt", "b.txt"], [], {"metadata.csv": "file,title\na.txt,A\n"}),
    "an earlier save": (
        ["a.jsonl"],
        [],
        {"b.jsonl": None, "state.json": '{"_data_files": [{"filename": "a.jsonl"}]}'},
    ),
    "a copy": (["a.jsonl"], [], {"a.jsonl.gz": '{"text": "a.jsonl"}'}),
    "no copy": (["a.jsonl", "a.jsonl.gz"], [], {}),
    "a card": (["x/1.jsonl"], ["y.jsonl"], {"README.md": f"{CARD}---\n", "train.jsonl": None}),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_what_is_left_out_is_named(tmp_path, caplog, name):
    train, val, others = FOLDERS[name]
    write(tmp_path, dict.fromkeys(train + val) | others | {"._a.jsonl": "\0", "__MACOSX/a.jsonl": "\0"})
    assert found(tmp_path) == [train, val]
    used, _, left_out = caplog.messages[-1].partition("left out")
    assert all(each in used for each in train + val) and all(each in left_out for each in others)


def test_a_folder_to_evaluate_gives_its_held_out_files(tmp_path):
    write(tmp_path, dict.fromkeys(["all/a.jsonl", "some/train.jsonl", "some/test.jsonl"]))
    assert found(tmp_path / "all", by_split=False)[0] == ["a.jsonl"]
    assert found(tmp_path / "some", by_split=False)[0] == ["test.jsonl"]


def test_a_folder_with_no_clear_training_files_is_refused(tmp_path):
    write(tmp_path, dict.fromkeys(f"data/{each}_sft-00000-of-00001.jsonl" for each in ("train", "test")))
    with pytest.raises(DDPXError, match=r"(?s)no files to train on.*in the split train_sft"):
        found(tmp_path)
    write(tmp_path, {"README.md": f"{CARD}- config_name: b\n  data_dir: z\n---\n", "z/a.jsonl": None})
    with pytest.raises(DDPXError, match=r"Set data.subset to one of .*: a, b"):
        found(tmp_path)
    assert found(tmp_path, subset="b") == [["z/a.jsonl"], []]
