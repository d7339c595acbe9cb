"""Image folders and IDX files as people have them."""

import gzip
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import torch
from ddpx.recipes.arrays import FashionMNIST
from ddpx.recipes.data import Draw
from ddpx.recipes.image_files import read_image
from ddpx.recipes.image_folder import ImageFolder
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.utils.data import DataLoader
from torchvision import transforms

from ddpx import DDPXError

GREY = (np.arange(6 * 8).reshape(6, 8) * 5).astype(np.uint8)
RGB = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)


def save(path, pixels=RGB):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def folder(root, batch_size=1):
    return ImageFolder(root=str(root), batch_size=batch_size, num_workers=0, image_size=4)


def labels(split):
    return [split[row][1] for row in range(len(split))]


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.fromarray(GREY), "png", GREY[..., None]),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "png", GREY[..., None]),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "tif", GREY[..., None]),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "pgm", GREY[..., None]),
        (Image.fromarray(RGB).convert("CMYK"), "tif", RGB),
        (Image.fromarray(RGB).convert("RGBA"), "png", RGB),
        (Image.fromarray(RGB).quantize(), "png", RGB),
        (Image.new("RGBA", (8, 6), (9, 9, 9, 0)), "png", 255),
    ],
    ids=["grey", "16-bit", "16-bit tiff", "16-bit pgm", "cmyk", "rgba", "palette", "transparent"],
)
def test_every_mode_gives_the_same_pixels(tmp_path, image, suffix, expected):
    image.save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), np.broadcast_to(expected, RGB.shape))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_pixels_are_refused_however_small_their_values(tmp_path, dtype):
    with pytest.raises(DDPXError, match=r"a\.tif has 32-bit pixels"):
        read_image(save(tmp_path / "a.tif", GREY.astype(dtype)))


def test_thumbnail_and_recycling_folders_are_neither_classes_nor_images(tmp_path):
    for split in ("train", "val"):
        for name in ("ant/a.png", "bee/b.png", "ant/@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg", "@eaDir/ant/c.jpg"):
            save(tmp_path / split / name)
        for name in ("#recycle/d.png", "$RECYCLE.BIN/e.png", "bee/@__thumb/b.png", "@home/f.png"):
            save(tmp_path / split / name)
    data = folder(tmp_path)
    assert (data.classes, labels(data.read()["train"])) == (["@home", "ant", "bee"], [0, 1, 2])


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize(("kept", "cause"), [(0.7, "truncated"), (0, "not an image")])
def test_a_broken_image_is_named(tmp_path, kept, cause):
    file = save(tmp_path / "a.jpg", np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(DDPXError, match=f"a.jpg.*{cause}"):
        read_image(file)


def test_a_messy_tree_keeps_its_labels(tmp_path, caplog):
    for name in ("train/ant/a b.JPEG", "train/bee/é.jpg", "train/bee/deep/c.png", "elsewhere/d.png"):
        save(tmp_path / name)
    (tmp_path / "train/émeu").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "train/ant/link.png").symlink_to(tmp_path / "elsewhere/d.png")
    save(tmp_path / "val" / unicodedata.normalize("NFD", "émeu") / "e.png")
    for name in ("train/__MACOSX/a.png", "train/.ipynb_checkpoints/a.png", "train/ant/._a b.JPEG"):
        save(tmp_path / name)
    (tmp_path / "train/.DS_Store").touch()
    (tmp_path / "train/bee/notes.txt").touch()

    data = folder(tmp_path)
    splits = data.read()

    assert data.classes == ["ant", "bee", "émeu"]
    assert (labels(splits["train"]), labels(splits["val"])) == ([0, 0, 1, 1, 2], [2])
    assert "notes.txt" in caplog.text and "no images of 2 classes" in caplog.text
    image = splits["train"][Draw(0, seed=1)][0]
    assert (image.dtype, image.shape) == (torch.uint8, data.example_batch()[0].shape[1:])


def test_without_val_a_tenth_is_held_out(tmp_path, caplog):
    for index in range(20):
        save(tmp_path / f"train/{index % 2}/{index}.png")
    splits = folder(tmp_path).read()
    assert (len(splits["train"]), labels(splits["val"])) == (18, [0, 1])
    train, val = (set(splits[name].sample.args[0]) for name in ("train", "val"))
    assert not train & val
    assert "no val/ folder" in caplog.text


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("bus train", ["bus", "train"]),
        ("Training/a Training/b Valid/b test/c", ["a", "b"]),
        ("train test", None),
        ("seg_train/a seg_test/a", None),
        ("images", None),
    ],
)
def test_classes_may_lie_in_the_root_but_splits_are_never_taken_for_classes(tmp_path, folders, expected):
    for name in folders.split():
        save(tmp_path / name / "1.png")
        save(tmp_path / name / "2.png")
    if expected is None:
        with pytest.raises(DDPXError, match="has no train/ folder of classes"):
            folder(tmp_path).load(replicas=1)
        return
    splits = (data := folder(tmp_path)).read()
    assert (data.classes, labels(splits["val"])) == (expected, [1, 1] if "Valid" in folders else [0])


def batch_of(root, seed, **augmentation):
    data = ImageFolder(root=str(root), batch_size=2, num_workers=0, image_size=16, **augmentation)
    draws = [[Draw(0, seed), Draw(1, seed + 100)]]
    batch = next(iter(DataLoader(data.read()["train"], batch_sampler=draws, generator=torch.Generator())))
    assert [(each.shape, each.dtype) for each in batch] == [(e.shape, e.dtype) for e in data.example_batch()]
    return batch


@pytest.mark.parametrize(
    "key",
    [{"min_crop": 1.0}, {"flip": False}, {"rand_augment": 9}, {"erasing": 1}, {"mixup": 1}, {"cutmix": 1}],
    ids=str,
)
def test_each_augmentation_acts_and_follows_from_the_draws_alone(tmp_path, key):
    for name, pixels in {"train/a": RGB, "train/b": 255 - RGB, "val/a": RGB}.items():
        save(tmp_path / name / "1.png", pixels)
    state = torch.get_rng_state()
    plain, first, again = ([batch_of(tmp_path, n, **each)[0] for n in range(4)] for each in ({}, key, key))
    assert torch.get_rng_state().equal(state)
    assert all(map(torch.equal, first, again)) and not all(map(torch.equal, first, plain))


def test_mixed_labels_are_the_images_shares_and_no_flip_means_none(tmp_path):
    for name, pixels in {"train/a": 0 * GREY, "train/b": 0 * GREY + 255, "val/a": GREY}.items():
        save(tmp_path / name / "1.png", pixels)
    shares = set()
    for seed in range(8):
        images, targets = batch_of(tmp_path, seed, mixup=1.0, cutmix=1.0)
        torch.testing.assert_close(images.float().mean((1, 2, 3)) / 255, targets[:, 1], atol=1 / 255, rtol=0)
        shares.add(targets[0, 1].item())
    assert len(shares) > 4
    save(tmp_path / "train/a/1.png", GREY)  # Brighter to the right.
    images = (batch_of(tmp_path, seed, flip=False)[0][0] for seed in range(8))
    assert all((image[..., -1] > image[..., 0]).all() for image in images)


def test_augmentation_depends_on_the_draw_alone(tmp_path):
    save(tmp_path / "train/a/a.png")
    save(tmp_path / "val/a/a.png")
    train, state = folder(tmp_path).read()["train"], torch.get_rng_state()
    crops = [train[Draw(0, seed)][0] for seed in (1, 2, 1)]
    assert crops[0].equal(crops[2]) and not crops[0].equal(crops[1])
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(("scale", "orientation"), [(1, 1), (1, 6), (12, 1), (12, 8)])
def test_crops_are_torchvisions_and_a_large_jpeg_is_decoded_small(tmp_path, monkeypatch, scale, orientation):
    photo = Image.fromarray(load_sample_image("flower.jpg")).resize((60 * scale + 1, 45 * scale))
    (exif := Image.Exif())[0x0112] = orientation
    for split in ("train", "val"):
        photo.save(path := save(tmp_path / split / "a/a.jpg"), exif=exif)
    upright, decoded, crop = read_image(path), [], Image.Image.crop
    expected = [transforms.CenterCrop(40)(transforms.Resize(46)(upright))]
    for seed in range(6):
        torch.manual_seed(seed)
        expected.append(transforms.RandomHorizontalFlip()(transforms.RandomResizedCrop(40)(upright)))
    monkeypatch.setattr(
        Image.Image, "crop", lambda image, box: decoded.append(image.size) or crop(image, box)
    )
    splits = ImageFolder(root=str(tmp_path), batch_size=1, num_workers=0, image_size=40).read()
    actual = [splits["val"][0][0], *(splits["train"][Draw(0, seed)][0] for seed in range(6))]
    for ours, theirs in zip(actual, expected, strict=True):
        error = np.abs(ours.numpy().transpose(1, 2, 0).astype(int) - np.asarray(theirs))
        # A reduced decoding moves the crop by up to half a pixel.
        assert error.max() <= 1 if scale == 1 else error.mean() < 5
    assert (upright.size in decoded) == (scale == 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: None, "has 1 training samples, fewer than one global batch of 2"),
        (lambda root: shutil.rmtree(root / "train"), "has no train/ folder"),
        (lambda root: save(root / "val/b/a.png"), "val/b is a class that train/ does not have"),
        (lambda root: (root / "train/b").mkdir(), "train/b holds no images"),
        (lambda root: (root / "train/a/b.png").symlink_to("gone.png"), "b.png is a link to gone.png"),
        (lambda root: (root / "train/a/loop").symlink_to("."), "loop is a link to a folder that contains it"),
    ],
)
def test_an_unusable_tree_is_refused(tmp_path, spoil, message):
    save(tmp_path / "train/a/a.png")
    save(tmp_path / "val/a/a.png")
    spoil(tmp_path)
    with pytest.raises(DDPXError, match=message):
        folder(tmp_path).load(replicas=2)


def write_idx(root, pack, suffix):
    images = np.random.default_rng(0).integers(256, size=(24, 28, 28), dtype=np.uint8)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(24, dtype=np.uint8) % 10)):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            (root / f"{split}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    return images


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_are_read_gzipped_or_not(tmp_path, pack, suffix):
    images = write_idx(tmp_path, pack, suffix)
    splits = FashionMNIST(root=str(tmp_path), batch_size=1).read()
    assert [len(splits[name]) for name in ("train", "val", "test")] == [22, 2, 24]
    assert splits["val"][1][1] == 3
    np.testing.assert_array_equal(splits["val"][1][0][0], images[23])


@pytest.mark.parametrize("pack", [lambda content: content[:-5], lambda content: gzip.compress(content)[:-9]])
def test_a_truncated_idx_file_is_named(tmp_path, pack):
    write_idx(tmp_path, pack, "")
    with pytest.raises(DDPXError, match=r"Cannot read .*train-images-idx3-ubyte"):
        FashionMNIST(root=str(tmp_path), batch_size=1).read()


def test_fashion_mnist_is_downloaded_only_when_absent(tmp_path, monkeypatch):
    calls = []

    def download(root, download):
        calls.append(root)
        (root / "FashionMNIST/raw").mkdir(parents=True)
        write_idx(root / "FashionMNIST/raw", gzip.compress, ".gz")

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", download)
    for _ in range(2):
        assert len(FashionMNIST(root=str(tmp_path), batch_size=1).read()["test"]) == 24
    assert calls == [tmp_path]
