"""`text_classify` and `image_finetune` as whole jobs: training, resuming, exporting and predicting."""

import contextlib
import csv
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning import Callback
from PIL import Image
from sklearn.metrics import f1_score

from ddpx import DDPXError, evaluate, export, predict
from ddpx.cli import saved_job
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import evaluation
from tests import harness
from tests.cli.commands import TRAIN, rows, run, summary
from tests.cli.test_whole_job import train
from tests.harness import assert_close
from tests.recipes.encoder import REVIEWS, write_encoder, write_table
from tests.scenarios import scenarios

QUIET = ["device=cpu", "trainer.enable_progress_bar=false"]
TEXT = [
    *("recipe=text_classify", "model.pretrained=encoder", "data.root=reviews.csv", "data.batch_size=4"),
    *("data.sequence_length=100", "data.val_fraction=0.2", "optimizer.lr=0.02", *QUIET),
]
IMAGES = [
    *("recipe=image_finetune", "model.pretrained=resnet", "data.root=images", "data.image_size=32"),
    *("data.batch_size=3", "data.num_workers=0", "data.rand_augment=5", "data.erasing=0.5", "data.mixup=0.2"),
    *("data.cutmix=1", "task.ema_decay=0.5", "optimizer.lr=0.02", "trainer.max_epochs=3", *QUIET),
]


def write_texts():
    write_encoder("encoder")
    write_table("reviews.csv", REVIEWS)


def write_images(count=10):
    from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=5)
    ResNetForImageClassification(config).save_pretrained("resnet")
    ConvNextImageProcessor().save_pretrained("resnet")
    for name, level in (("dark", 20), ("très clair", 200)):
        Path("images", name).mkdir(parents=True)
        for number in range(count):
            pixels = level + np.random.default_rng(number).integers(40, size=(40, 50, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")


def in_this_rank(config, request):
    (folder := RunFolder(Path(tempfile.mkdtemp(dir=".")))).evaluation_request.write_text(json.dumps(request))
    evaluation.evaluate(config, folder)


def predicted(*keys, to="out.csv"):
    predict._predict(["run=run", "trainer.devices=1", f"to={to}", *keys])
    with open(to, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file) if to.endswith(".csv") else map(json.loads, file))


def trained(name, keys, *more):
    return train(name, *keys, "trainer.devices=1", f"strategy.backend={harness.backend_name()}", *more)


def assert_resumes_exactly(keys, stop, steps, parts):
    keys = [*keys, f"scheduler.total_steps={steps}", "resume=auto"]
    trained("run", keys, f"trainer.max_steps={stop}")
    assert summary(trained("run", keys))["steps"] == steps
    resumed, unbroken = (torch.load(f"{each}/checkpoints/last.ckpt") for each in ("run", "unbroken"))
    for part in parts:
        assert_close(resumed[part], unbroken[part], 0)


def text():
    from transformers import pipeline

    write_texts()
    scores = summary(trained("unbroken", TEXT))["metrics"]
    assert scores["val/accuracy"] == scores["val/f1"] == 1
    assert_resumes_exactly(TEXT, 17, 36, ["state_dict"])

    write_table("reviews.csv", [(text, label.replace("praise", "+")) for text, label in REVIEWS])
    with pytest.raises(DDPXError, match="=blame is number 1 in the data, and 0 in the checkpoint"):
        trained("run", TEXT, "resume=auto")
    Path("reviews.csv").unlink()

    # One class is missing, and a third of the labels are wrong.
    truth = ["praise", "praise", "praise", "NA", "NA", "praise"]
    texts = [f"the film was {word}" for word in ("good", "good", "café", "café", "good", "good")]
    write_table("other.csv", zip(texts, truth, strict=True))
    evaluate._evaluate(["run=run", "data.val=other.csv", "trainer.devices=1"])
    scores = json.loads(Path("run/evaluation.json").read_text())["metrics"]
    guesses = ["praise", "praise", "NA", "NA", "praise", "praise"]
    expected = 4 / 6, f1_score(truth, guesses, average="macro")
    assert (scores["val/accuracy"], scores["val/f1"]) == pytest.approx(expected)

    texts = ["the book\nwas café", "the song was bad", "=1+1 the play was good"]
    write_table("new.csv", [(each,) for each in texts], header=["Body"])
    found = predicted("data=new.csv", "data.text_column=body")
    assert [list(row.values())[:5] for row in found[:2]] == [
        ["0", "new.csv", "2", texts[0], "NA"],
        ["1", "new.csv", "4", texts[1], "'=blame"],
    ]
    assert found[2]["text"] == f"'{texts[2]}" and Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with pytest.raises(DDPXError, match="would overwrite the data"):
        predicted("data=new.csv", "data.text_column=body", to="./new.csv")

    assert export.main(["run=run", "to=model"]) == 0
    found = predicted("data=new.csv", "data.text_column=body", to="out.jsonl")
    expected = [{"label": r["prediction"], "score": pytest.approx(r["probability"], 1e-4)} for r in found]
    assert pipeline("text-classification", "model", device="cpu")(texts) == expected


class Weights(Callback):
    """The head's bias before training, and after each update."""

    def on_train_start(self, trainer, module):
        Weights.seen = {}
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        Weights.seen[trainer.global_step] = module.model.classifier[1].bias.detach().cpu().clone()


def images():
    from transformers import pipeline

    write_images()
    keys = [*IMAGES, "trainer.accumulate_grad_batches=2"]
    trained("unbroken", keys, f"+callbacks.weights._target_={__name__}.Weights")
    average = Weights.seen.pop(0)
    for step, weights in Weights.seen.items():
        decay = min(0.5, step / (step + 9))
        average = decay * average + (1 - decay) * weights
    assert_resumes_exactly(keys, 4, 9, ["state_dict", "current_model_state"])
    saved = torch.load("run/checkpoints/last.ckpt")
    assert_close(saved["state_dict"]["model.classifier.1.bias"], average, 1e-6)
    assert_close(saved["current_model_state"]["model.classifier.1.bias"], weights, 0)
    evaluate._evaluate(["run=run", "trainer.devices=1"])
    loss = json.loads(Path("run/evaluation.json").read_text())["metrics"]["val/loss"]
    assert loss == pytest.approx(summary("unbroken")["metrics"]["val/loss"])

    Path("new/deep").mkdir(parents=True)
    Image.new("L", (30, 90), 30).save("new/a.JPG")
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(os.fsdecode(b"new/deep/caf\xe9.png"))
    Path("new/Thumbs.db").touch()
    shutil.rmtree("images")
    found = predicted("data=new")
    expected = [("new/a.JPG", "dark"), ("new/deep/caf\\udce9.png", "très clair")]
    assert [(row["file"], row["prediction"]) for row in found] == expected
    assert export.main(["run=run", "to=model"]) == 0
    best = pipeline("image-classification", "model", device="cpu")("new/a.JPG")[0]
    assert best == {"label": "dark", "score": pytest.approx(float(found[0]["probability"]), 1e-3)}


def digits():
    from sklearn.datasets import load_digits

    trained("run", [*QUIET, "model.width=8", "trainer.max_epochs=2"])
    Image.fromarray((15 * load_digits().images[4]).astype(np.uint8)).resize((64, 64)).save("four.png")
    assert [row["prediction"] for row in predicted("data=four.png")] == ["4"]


def scenario(name):
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other take minutes here.
    Path(name).mkdir()
    with contextlib.chdir(name), mock.patch.object(saved_job, "start", in_this_rank):
        globals()[name]()


NAMES = ["text", "images", "digits"]
test_a_job_on_the_eager_back_end = pytest.mark.eager(scenarios(scenario, NAMES, join=False))
test_a_job_on_xla = pytest.mark.slow(scenarios(scenario, NAMES[:2], join=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "keys"), [(write_texts, TEXT), (partial(write_images, 30), IMAGES)], ids=NAMES[:2]
)
def test_two_replicas_give_ddps_numbers_and_compile_only_for_each_length(tmp_path, monkeypatch, write, keys):
    monkeypatch.chdir(tmp_path)
    write()
    # Adam would turn rounding in a gradient that should be zero into a whole step.
    keys = [*keys, "optimizer=sgd", "trainer.max_epochs=3"]
    run(*TRAIN, *keys, "strategy=ddp", "run_dir=ddp", cwd=tmp_path)
    for backend in ("xla", "native"):
        run(*TRAIN, *keys, f"strategy.backend={backend}", f"run_dir={backend}", cwd=tmp_path)
        assert_close(
            *(torch.load(f"{each}/checkpoints/last.ckpt")["state_dict"] for each in (backend, "ddp"))
        )
        assert summary(backend)["metrics"] == pytest.approx(summary("ddp")["metrics"], abs=1e-5)
        report = summary(backend)["report"]
        assert report["replayed_calls"] and not report["graph_cuts"]
    report = summary("xla")["report"]
    graphs = [each for each in report["graphs"] if each["name"] == "training step"]
    assert len(graphs) == (2 if write is write_texts else 1)
    if write is not write_texts:  # An update of the average that compiled at each step would make more.
        assert report["compiles"] < summary("xla")["steps"]

    Path("one.txt").write_text("the film was good")
    one = "one.txt" if write is write_texts else "images/dark/0.png"
    run(sys.executable, "-m", "ddpx.predict", "run=xla", f"data={one}", "to=out.csv", cwd=tmp_path)
    assert [row["file"] for row in rows("out.csv")] == [one]
