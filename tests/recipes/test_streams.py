"""Rows from files as people save them, and how a stream deals them out."""

import gzip
import io
import itertools
import json
import tarfile
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import torch
from ddpx.recipes.image_stream import ImageStream
from PIL import Image

from ddpx import DDPXError
from ddpx.data import stream
from ddpx.data.formats import read_rows
from ddpx.data.json_values import json_values
from ddpx.data.loader import StreamLoader
from ddpx.data.sources import dataset_shards, files_at
from ddpx.data.stream import Stream, StreamState
from tests.harness import run_ranks

datasets, pyarrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
TEXTS = ["café, noir", 'a "b"\nc', "d;e"]
CSV = 'id,text\n1,"café, noir"\n2,"a ""b""\nc"\n3,d;e\n'
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def parquet(path):
    datasets.Dataset.from_dict({"Text": TEXTS}).to_parquet(path)


def arrow_file(path):
    table = pyarrow.table({"text": TEXTS})
    with pyarrow.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", CSV.replace("\n", "\r\n").replace("id,text", " ID , Text ").encode("utf-8-sig")),
        ("a.csv", f"My texts, 2026\n,\n\n{CSV}\n,\n".replace("\n", "\r").encode("utf-16")),
        ("a.csv", 'sep=;\nid;text\n1;café, noir\n;\n2;"a ""b""\nc"\n3;"d;e"'.encode()),
        ("a.tsv", 'text\tid\ncafé, noir\t1\n"a ""b""\nc"\t2\nd;e\t3\t\n'.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n \r\n").replace('"text"', '"TEXT"').encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.txt", "\n\n\n".join(TEXTS).encode()),
        ("a.parquet", parquet),
        ("a.arrow", arrow_file),
        ("a.json", json.dumps([{"text": text} for text in TEXTS]).encode()),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-16")),
        (
            "a.json.gz",
            gzip.compress("".join(json.dumps({"text": t}, indent=1) for t in TEXTS).encode(), mtime=0),
        ),
        ("a.jsonl.zst", b"".join(map(zstd, JSONL.splitlines(keepends=True)))),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content)
    assert [row.fields["text"] for row in read_rows(str(tmp_path / name), ["text"])] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"text": "cut', "a.jsonl, line 5: it is no valid JSON"),
        ("a.json", "[\n" + JSONL, "a.json, line 3: the array needs a comma or its end after item 1"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},', "a.json, line 2: it is no valid JSON"),
        ("a.json", '[{"text": "a"}, 7]', "a.json, line 1, item 2: it is no JSON object"),
        ("a.jsonl.zst", zstd(JSONL)[:-9].decode(errors="surrogateescape"), "Cannot read .*zst: Truncated"),
        ("a.jsonl", '{"text": 1, "Text": 2}', "line 1: .*letter case"),
        ("a.csv", f"Title\n{CSV}4,one, two\n", "a.csv, line 7: it has 3 cells, and the header 2"),
        ("a.csv", CSV + '4,"open\n5,x\n', "a.csv, line 6: its quotes"),
        ("a.csv", "id,body\n1,x\n", "no header with a column named text"),
        ("a.csv", "text\ncaf\udce9\n", "line 2, is not valid UTF-8"),
        ("a.parquet", "PAR1", "Cannot read .*a.parquet"),
        ("a.tar", "<html>" * 200, "Cannot read .*a.tar"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(DDPXError, match=message):
        list(read_rows(str(tmp_path / name), ["text"]))


class Numbers:
    columns = ("text",)

    def items(self, rows):
        return [row.fields["n"] for row in rows]

    def sample(self, item, seed):
        return torch.tensor([item, seed])


def write_numbers(folder, counts):
    folder.mkdir()
    numbers = itertools.count()
    for index, count in enumerate(counts):
        lines = (json.dumps({"n": n, "text": f"{n:099}"}) + "\n" for n in itertools.islice(numbers, count))
        (folder / f"part-{index}.jsonl").write_text("".join(lines))
    return str(folder)


def numbers(location):
    return Stream(files_at(location, by_split=True)["train"], Numbers())


@pytest.mark.parametrize(("read_by_all", "spread"), [(2**30, 1), (0, 40)])
def test_readers_get_every_row_once_and_like_shares(tmp_path, monkeypatch, read_by_all, spread):
    monkeypatch.setattr(stream, "_BYTES_READ_BY_ALL", read_by_all)
    data = numbers(write_numbers(tmp_path / "data", [3000, 7, 0, 900, 93]))
    held_out = [row.fields["n"] for row in data.hold_out(0.05)]
    shares = [[n for n, *_ in data.items([0, 0], reader, 6, StreamState())] for reader in range(6)]
    assert len(held_out) == 200 and sorted(sum(shares, held_out)) == list(range(4000))
    assert max(map(len, shares)) - min(map(len, shares)) <= spread * (5 if read_by_all == 0 else 1)
    assert shares[0] != sorted(shares[0]) and shares[0] != [
        n for n, *_ in data.items([0, 1], 0, 6, StreamState())
    ]


def test_patterns_and_datasets_give_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    plain = write_numbers(tmp_path / "plain", [3, 4, 5])
    for sources in (
        files_at(write_numbers(tmp_path / "data[1]", [3, 4, 5]), True),
        files_at(f"{plain}/part-{{0..2}}.jsonl", True),
        files_at(f"{plain}/*.jsonl", True),
        dataset_shards(plain, None),
    ):
        found = [[row.fields["n"] for row in source.read(["text"])] for source in sources["train"]]
        assert found == [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9, 10, 11]]
        assert [each.size for each in sources["train"]] == [360, 480, 602]


@pytest.mark.parametrize("is_array", [False, True])
def test_memory_is_flat_at_ten_times_the_data(tmp_path, monkeypatch, is_array):
    monkeypatch.setattr(stream, "BLOCK_ROWS", 256)

    def peak(rows):
        file = Path(write_numbers(tmp_path / str(rows), [rows]), "part-0.jsonl")
        if is_array:
            file.write_text(f"[{','.join(file.read_text().splitlines())}]")
        data = numbers(str(file))
        tracemalloc.start()
        assert sum(1 for _ in data.items([0, 0], 0, 1, StreamState())) == rows
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # The first read loads the libraries.
    assert peak(20_000) < 1.2 * peak(2_000)


def test_json_reads_the_same_wherever_its_pieces_end():
    rows = [{"a": [True, None, -1.5e10, float("-inf")], "b": '\U0001f600 \\ " ]'}, {}, {"c": {"d": "x" * 40}}]
    for text in (json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        whole = list(json_values(iter([text]), "a"))
        assert [value for _, value in whole] == rows
        for size in range(1, 30):
            assert list(json_values((text[at : at + size] for at in range(0, len(text), size)), "a")) == whole


class Terms(Numbers):
    def sample(self, item, seed):
        return {"n": torch.tensor(item), "seed": torch.tensor(seed)}


def epochs_and_resumes(rank, location):
    """The readers' shares are equal in bytes, and far from it in rows."""
    stream.BLOCK_ROWS, stream._BYTES_READ_BY_ALL = 7, 0
    epochs = {}
    for workers, accumulated in ((0, 3), (2, 1)):
        loader = partial(
            StreamLoader,
            stream=Stream(files_at(f"{location}/*", True)["train"], Terms()),
            batch_size=4,
            workers=workers,
            rank=rank,
            ranks=3,
            accumulated=accumulated,
            epoch=lambda: 0,
            count_terms=lambda sample: int(sample["n"]) % 5,
        )
        listed = lambda batch: {key: each.tolist() for key, each in batch.items()}  # noqa: E731
        first, states, whole = loader(), [], []
        for batch in first:
            whole.append(listed(batch))
            states.append(first.state_dict())
        for done in range(1, len(whole) + 1, 3 if workers else 1):
            (resumed := loader()).load_state_dict(states[done - 1])
            assert list(map(listed, resumed)) == whole[done:], (workers, done)
        assert loader().count() == len(whole)
        epochs[accumulated] = whole
    return epochs


@pytest.mark.eager
def test_an_epoch_leaves_out_less_than_a_global_batch_and_resumes_exactly(tmp_path):
    location = write_numbers(tmp_path / "data", [50, 105])
    (tmp_path / "data/long.jsonl").write_text(json.dumps({"n": 155, "text": "x" * 15000}))
    ranks = run_ranks(epochs_and_resumes, 3, location)
    for accumulated in (3, 1):
        steps = list(zip(*(each[accumulated] for each in ranks), strict=True))
        assert all(len(batch["n"]) == 4 for step in steps for batch in step)
        assert sorted(n for step in steps for batch in step for n in batch["n"]) == list(range(156))
        for start in range(0, len(steps), accumulated):
            update = [batch for step in steps[start : start + accumulated] for batch in step]
            weights = [sum(n % 5 for n in batch["n"]) * batch["update_factor"] for batch in update]
            assert sum(weights) == pytest.approx(3 * accumulated)


def test_webdataset_shards_are_read_from_a_url(tmp_path):
    import fsspec

    def shard(name, labels):
        with (
            fsspec.open(f"memory://{tmp_path.name}/{name}", "wb") as file,
            tarfile.open(None, "w", file) as tar,
        ):
            for index, label in enumerate(labels):
                Image.new("RGB", (9, 9), (index, 0, 0)).save(image := io.BytesIO(), "png")
                for member, data in {
                    f"{index}.PNG": image.getvalue(),
                    f"._{index}.PNG": b"",
                    f"{index}.cls": label,
                }.items():
                    (header := tarfile.TarInfo(f"images/{member}")).size = len(data)
                    tar.addfile(header, io.BytesIO(data))

    shard("train-0.tar", [b"0"] * 4)
    shard("val-0.tar", [b"2\n", b"1"])
    options = {"root": f"memory://{tmp_path.name}", "image_size": 4, "batch_size": 2}
    (data := ImageStream(classes=3, **options)).load(1)
    ((images, labels),) = data.val_dataloader()
    assert (images.shape, images[:, 0, 0, 0].tolist(), labels.tolist()) == ((2, 3, 4, 4), [0, 1], [2, 1])
    with pytest.raises(
        DDPXError, match=r"val-0.tar, sample images/0: its label is '2\\n', and no number from 0 to 1"
    ):
        ImageStream(classes=2, **options).load(1)
