"""Examples' images in a public row and in the cache.

A row lists them in the column `image_slots`. The line in a dataset's description gives that column's version:

    [{"start": 3, "end": 70, "digest": "9f…", "width": 64, "height": 48, "image": {"bytes": None, "path": "/a.jpg"}}]
    {"nemo_sft_images": 1}

`image` is the Image feature of `datasets`, left undecoded, so `save_to_disk` and `push_to_hub` embed the file.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.core.examples import ImageFile, PlacedImage

IMAGES_KEY = "image_slots"
_VERSION_KEY, _VERSION = "nemo_sft_images", 1
IMAGES_LINE = json.dumps({_VERSION_KEY: _VERSION})
_NUMBERS = ("start", "end", "width", "height")
_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_COLUMN = pa.list_(pa.struct({"digest": pa.string(), "image": _FILE} | dict.fromkeys(_NUMBERS, pa.int32())))


def to_column(images: Iterable[Sequence[PlacedImage]]) -> pa.Array:
    """The column for some examples, given each one's images."""
    return pa.array([[_plain(*image) for image in own] for own in images], _COLUMN)


def _plain(start: int, end: int, file: ImageFile) -> dict[str, Any]:
    digest, width, height, path, content = file
    image = {"bytes": content, "path": path}
    return {"digest": digest, "image": image, "start": start, "end": end, "width": width, "height": height}


class ImageColumn(Sequence[Sequence[PlacedImage]]):
    """A stored column, whose cells are read only when they are asked for."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        return ImageColumn(self._column[index]) if isinstance(index, slice) else from_cell(self._column[index].as_py())


def from_cell(cell: Iterable[Mapping[str, Any]] | None) -> tuple[PlacedImage, ...]:
    """One row's images. A row without any has a null once it is joined to a dataset that has the column."""
    try:
        return () if cell is None else tuple(map(_placed, cell))
    except (LookupError, TypeError, ValueError):
        raise RowError(f"its {IMAGES_KEY} is not as make_sft_dataset wrote it. Prepare the rows again.") from None


def _placed(entry: Mapping[str, Any]) -> PlacedImage:
    start, end, width, height = (int(entry[name]) for name in _NUMBERS)
    content, path = entry["image"]["bytes"], entry["image"]["path"]
    # An embedded file keeps only its name.
    path, content = (None, bytes(content)) if content else (str(path), None)
    return PlacedImage(start, end, ImageFile(str(entry["digest"]), width, height, path, content))


def column_feature() -> Any:
    from datasets import Features, Image

    feature = Features.from_arrow_schema(pa.schema({IMAGES_KEY: _COLUMN}))[IMAGES_KEY]
    # A plain list before datasets 4.
    (feature[0] if isinstance(feature, list) else feature.feature)["image"] = Image(decode=False)
    return feature


def require_known_version(description: str) -> None:
    lines = (line for line in description.split("\n") if line.startswith(f'{{"{_VERSION_KEY}"'))
    if any(json.loads(line)[_VERSION_KEY] > _VERSION for line in lines):
        raise SFTDataError("This dataset's images were written by a newer nemo_sft. Upgrade to read them.")
