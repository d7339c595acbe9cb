"""Labelled images from WebDataset shards, Parquet files or a Hugging Face dataset."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ddpx.data.rows import Row

from .data import IMAGENET, ImageSpec
from .image_folder import centre_share, square_crop, unlabelled_crops
from .stream_data import StreamData

_IMAGES = ("image", "img", "jpg", "jpeg", "png", "webp")
_LABELS = ("label", "cls", "labels")


@dataclass
class _Images:
    classes: int
    size: int
    columns = (*_IMAGES, *_LABELS)

    def items(self, rows: list[Row]) -> list[tuple[str, bytes | None, int]]:
        return list(map(self._item, rows))

    def _item(self, row: Row) -> tuple[str, bytes | None, int]:
        image, label = (
            next((row.fields[name] for name in names if name in row.fields), None)
            for names in (_IMAGES, _LABELS)
        )
        # `datasets` gives either the bytes or a file on this host.
        content, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
        if not isinstance(content, bytes) and not path:
            raise row.fault(f"it has no image's bytes under {', '.join(_IMAGES)}")
        if not (text := str(label).strip()).isdecimal() or int(text) >= self.classes:
            raise row.fault(
                f"its label is {label!r}, and no number from 0 to {self.classes - 1} (data.classes)"
            )
        return row.where if content else str(path), content, int(text)

    def sample(self, item: tuple[str, bytes | None, int], seed: int | None) -> tuple[Tensor, int]:
        where, content, label = item
        return square_crop(where, self.size, seed, content), label


class ImageStream(StreamData):
    def __init__(self, *, classes: int, image_size: int, **stream: Any) -> None:
        super().__init__(**stream)
        self.spec = ImageSpec(classes=classes, height=image_size, width=image_size, names=(), **IMAGENET)
        self.crop_pct = centre_share(image_size)
        self.samples = _Images(classes, image_size)

    def read_unlabelled(self, location: str) -> tuple[Dataset, list[dict[str, Any]]]:
        return unlabelled_crops(location, self.spec.height)
