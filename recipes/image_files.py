"""Find and decode the images of a class-per-folder tree, as people really have them on disk."""

import io
import logging
import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from ddpx.errors import DDPXError

log = logging.getLogger(__name__)
# A box as left, top, right and bottom, and the height and width that it is resized to.
Region = tuple[tuple[int, int, int, int], tuple[int, int]]

_QUARTER_TURNS = (5, 6, 7, 8)
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"),
    ".avif",
)
_TRAIN, _VAL = ("train", "training"), ("val", "valid", "validation")
_LAYOUTS = "Images go in train/CLASS/ and val/CLASS/ under it, or directly in two or more folders CLASS/."
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, 1
# What NAS boxes, desktops and archivers leave among the images, in lower case. Most hold thumbnails.
_SYSTEM_FOLDERS = (
    *("@eadir", "@__thumb", "@recycle", "@recently-snapshot", "@sharebin", "@tmp", "#recycle", "#snapshot"),
    *("$recycle.bin", "system volume information", "lost+found", "__macosx", "__pycache__"),
)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries, without hidden and system ones, in the same order on any file system."""
    try:
        with os.scandir(folder) as entries:
            kept = [
                each for each in entries if each.name[0] != "." and each.name.lower() not in _SYSTEM_FOLDERS
            ]
    except OSError as error:
        raise DDPXError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in kept:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise DDPXError(f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist.")
    return sorted(kept, key=_name)


def _name(entry: os.DirEntry[str]) -> str:
    # macOS spells an accented letter as two code points, and most other systems as one.
    return unicodedata.normalize("NFC", entry.name)


def class_folders(split: Path) -> tuple[dict[str, str], list[str]]:
    """The path of each class by its name, in label order, and the files that lie outside any class."""
    entries = _entries(split)
    folders = {_name(entry): entry.path for entry in entries if entry.is_dir()}
    if not folders:
        raise DDPXError(f"{split} has no class folders. Put each image in a folder named after its class.")
    if len(folders) < sum(entry.is_dir() for entry in entries):
        raise DDPXError(f"{split} has two folders whose names differ only in how accents are encoded.")
    return folders, [entry.path for entry in entries if not entry.is_dir()]


def list_images(folder: str, ancestors: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """The images at any depth under a folder, and its other files."""
    real = os.path.realpath(folder)
    if real in ancestors:
        raise DDPXError(f"{folder} is a link to a folder that contains it.")
    images, others = [], []
    for entry in _entries(folder):
        if entry.is_dir():
            inner = list_images(entry.path, (*ancestors, real))
            images += inner[0]
            others += inner[1]
        elif entry.name.lower().endswith(_EXTENSIONS):
            images.append(entry.path)
        else:
            others.append(entry.path)
    return images, others


def images_at(location: str) -> list[str]:
    """One image, or those at any depth under a folder."""
    if not os.path.exists(location):
        raise DDPXError(f"There is no image or folder {location} on this host.")
    images, others = list_images(location) if os.path.isdir(location) else ([location], [])
    if not images:
        raise DDPXError(f"{location} holds no images. Their names end in {', '.join(_EXTENSIONS)}.")
    if others:
        log.warning(f"Skipping files that are not images: {len(others):,}, such as {others[0]}.")
    return images


def training_folder(root: Path) -> Path:
    """`root/train`, or `root` itself if the folders in it are the classes."""
    if not root.is_dir():
        raise DDPXError(f"data.root={root} is not a folder. {_LAYOUTS}")
    train = _folder_named(root, _TRAIN)
    if train and any(entry.is_dir() for entry in _entries(train)):
        return train
    # With only images in it, train/ may be a class, beside bus/ and car/.
    folders = [entry.path for entry in _entries(root) if entry.is_dir()]
    if len(folders) < 2:
        cause = "it has fewer than two folders"
    elif split := _folder_named(root, (*_VAL, "test")):
        cause = f"{split} is named like a split"
    elif empty := next((each for each in folders if not _holds_an_image(each)), None):
        cause = f"{empty} has no image directly in it"
    else:
        return root
    raise DDPXError(
        f"data.root={root} has no train/ folder of classes, and holds no classes itself: {cause}. {_LAYOUTS}"
    )


def validation_folder(root: Path) -> Path | None:
    return _folder_named(root, _VAL) if root.is_dir() else None


def _folder_named(root: Path, names: Sequence[str]) -> Path | None:
    folders = {entry.name.lower(): Path(entry.path) for entry in _entries(root) if entry.is_dir()}
    return next((folders[name] for name in names if name in folders), None)


def _holds_an_image(folder: str) -> bool:
    return any(entry.name.lower().endswith(_EXTENSIONS) for entry in _entries(folder))


def _from_deep_grey(image: Image.Image, path: str) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit image white."""
    tags = getattr(image, "tag_v2", {})
    # Pillow widens a PGM's 16 bits to its 32-bit mode, and leaves a TIFF's 12 bits unscaled.
    (bits, *_), (kind, *_) = tags.get(_BITS_PER_SAMPLE, (16,)), tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))
    if image.mode == "F" or bits > 16 or kind != _UNSIGNED:
        depth = "32-bit" if image.mode == "F" or bits > 16 else "signed"
        raise DDPXError(
            f"The image {path} has {depth} pixels, of unknown range. Save it with 8 or 16 bits, unsigned."
        )
    return Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))


def read_image(
    path: str,
    before_decoding: Callable[[Image.Image], None] = lambda image: None,
    content: bytes | None = None,
) -> Image.Image:
    """Decode to 8-bit RGB as a viewer shows it: upright, and on white where it is transparent.

    With `content`, `path` only names the image in errors.
    """
    try:
        with open(path, "rb") if content is None else io.BytesIO(content) as file:
            image: Image.Image = Image.open(file)
            before_decoding(image)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DDPXError(f"Cannot read the image {path}: {cause}. Replace it or remove it.") from error
    if image.mode[0] in "IF":
        image = _from_deep_grey(image, path)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_region(path: str, choose: Callable[[int, int], Region], content: bytes | None = None) -> np.ndarray:
    """The pixels, channels first, of the region that `choose` picks from the upright width and height."""
    chosen: list[tuple[Region, int, int]] = []

    def decode_no_more_than_is_needed(image: Image.Image) -> None:
        if isinstance(image, JpegImageFile):
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            width, height = image.size[::-1] if is_turned else image.size
            (left, top, right, bottom), (rows, columns) = region = choose(width, height)
            chosen.append((region, width, height))
            # Twice the pixels that are wanted, so that the filter below still decides their values.
            scale = max(min((right - left) // columns, (bottom - top) // rows) // 2, 1)
            image.draft(None, (max(image.width // scale, 1), max(image.height // scale, 1)))

    image = read_image(path, decode_no_more_than_is_needed, content)
    (box, size), width, height = chosen[0] if chosen else (choose(*image.size), *image.size)
    shares = (image.width / width, image.height / height) * 2
    left, top, right, bottom = (round(edge * share) for edge, share in zip(box, shares, strict=True))
    # With four bytes to a pixel, torch resizes six times as fast as Pillow, by the same filter.
    memory = bytearray(image.crop((left, top, right, bottom)).tobytes("raw", "RGBX"))
    pixels = torch.frombuffer(memory, dtype=torch.uint8).view(1, bottom - top, right - left, 4)
    resized = torch.nn.functional.interpolate(pixels.movedim(-1, 1), size, mode="bilinear", antialias=True)
    return resized.numpy()[0, :3]
