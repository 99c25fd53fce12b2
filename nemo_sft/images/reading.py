"""The ways in which a row gives an image, and where each image of a column belongs in the messages.

| Owner | Spelling |
| --- | --- |
| A column | `images`, `image`, `image_path(s)`, `image_file(s)`, `img`, `img_path`, `image_url(s)` |
| transformers | `{"type": "image"}` with `path`, `image`, `url` or `base64`; with none, the column's next image |
| OpenAI | A part of the type `image_url` or `input_image` |
| Anthropic, Bedrock | An image part with a `source` |
| Gemini | `inlineData` or `fileData` |
| Ollama | `images` on a message |
"""

import base64
import os
import re
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import RowError, amount
from nemo_sft.images.marks import mark_of, numbers_in

# The first of these that has a value holds the row's images.
IMAGE_COLUMNS = (
    *("images", "image", "image_paths", "image_path", "image_files", "image_file"),
    *("img", "img_path", "image_urls", "image_url"),
)
IMAGE_PARTS = ("image", "image_url", "input_image", "inline_data", "inlinedata", "file_data", "filedata")
# The keys, at any depth, under which some API or the Image feature of `datasets` has the image. Content comes first.
_ENCODED_KEYS = ("bytes", "data", "base64")
PAYLOAD_KEYS = (*_ENCODED_KEYS, *IMAGE_PARTS, "source", "url", "path", "file_uri", "fileuri", "file_id")
_TYPE_KEYS = ("mime_type", "mimetype", "media_type")
# How JPEG, PNG, GIF and WebP files start in base64.
_BARE_BASE64 = re.compile(r"(/9j/|iVBOR|R0lGOD|UklGR)[A-Za-z0-9+/_\s-]{30,}=*\s*")
_FILE_NAME = re.compile(r".*\.(jpe?g|png|gif|webp|bmp|tiff?|avif)", re.IGNORECASE)
# LLaVA's. The line breaks beside it are that format's separators, and a template writes its own.
_TYPED_MARK = re.compile(r"(?:\r?\n)?<image>(?:\r?\n)?")
# In a row without images, the word within a sentence is only text.
_MARK_APART = re.compile(r"^<image>\r?$|\A\s*<image>|<image>\s*\Z", re.MULTILINE)

# A path or URL, a file's content, or a PIL image.
Source = Any


class InColumn(NamedTuple):
    """The source of a part such as {"type": "image"}, whose image is in the row's column."""

    # None for the next one.
    place: int | None


def source_of(value: Any, what: str, *, encoded: bool = False) -> Source:
    """The image that a value gives in any of the known spellings. With `encoded`, a string can only be base64."""
    if isinstance(value, Mapping):
        keys = {str(key).lower(): each for key, each in value.items() if each is not None}
        _require_image_type(next((keys[key] for key in _TYPE_KEYS if key in keys), "image/"), what)
        if (key := next((key for key in PAYLOAD_KEYS[:-1] if key in keys), None)) is not None:
            return source_of(keys[key], what, encoded=key in _ENCODED_KEYS)
    elif isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif is_pil_image(value):
        return value
    elif isinstance(value, str) and value.strip():
        if value.startswith("data:"):
            header, _, text = value.partition(",")
            _require_image_type(header.removeprefix("data:"), what)
            return _decoded(text, what)
        return _decoded(value, what) if encoded or _BARE_BASE64.fullmatch(value) else value
    raise RowError(
        f"{what} must be a path, a URL, base64, a file's bytes or a PIL image, not {reprlib.repr(value)}. Give the "
        "image with `transform`.",
        "bad_image",
    )


def _require_image_type(media_type: Any, what: str) -> None:
    kind = str(media_type).partition(";")[0].lower()
    if kind and not kind.startswith(("image/", "application/octet-stream")):
        raise unsupported_media(what, kind[:50])


def unsupported_media(where: str, kind: str) -> RowError:
    return RowError(
        f"{where} holds {kind!r} content. Text and images are supported, not audio, video or documents; remove it to "
        "train on the rest.",
        "media",
    )


def _decoded(text: str, what: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars=b"-_")
    except ValueError as error:
        raise RowError(f"{what} is not valid base64 ({error}). Encode the image's file again.", "bad_image") from None


def is_pil_image(value: Any) -> bool:
    # Whoever holds one has imported Pillow, and others need not have it.
    return (module := sys.modules.get("PIL.Image")) is not None and isinstance(value, module.Image)


def image_trait(value: Any) -> str | None:
    """For a field that nothing read: "image" if its value surely is one, and "image's name" if it names such a file."""
    if isinstance(value, list | tuple):
        value = value[0] if value else None
    if isinstance(value, dict):
        if value.keys() != {"bytes", "path"}:
            return None
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        return "image" if _BARE_BASE64.fullmatch(base64.b64encode(value[:30]).decode()) else None
    if isinstance(value, str):
        return (
            "image" if value.startswith("data:image/") else "image's name" if _FILE_NAME.fullmatch(value[-8:]) else None
        )
    return "image" if is_pil_image(value) else None


def with_marks(texts: Sequence[str], marks: Sequence[str], holder: str) -> list[str]:
    """The texts with a mark in place of each `<image>`. If they have none, all marks go ahead of the first text."""
    if not (typed := sum(text.count("<image>") for text in texts)):
        return ["".join(marks) + texts[0], *texts[1:]]
    if typed != len(marks):
        raise _count_differs(typed, len(marks), holder)
    remaining = iter(marks)
    return [_TYPED_MARK.sub(lambda _: next(remaining), text) for text in texts]


def _count_differs(marks: int, images: int, holder: str) -> RowError:
    return RowError(
        f"its messages mark {amount(marks, 'image')}, but {holder} holds {images}. Give one image for each "
        "<image> or image part.",
        "image_count",
    )


def place_images(conversation: Conversation, in_parts: Sequence[Source], listed: Sequence[Source], column: str) -> None:
    """Give the conversation its images: those of its parts, whose marks it has, and those that a column lists."""
    holder, messages = f"the column {column!r}" if column else "the row", conversation.messages
    # A reply cannot hold an image, so `<image>` is text there.
    asking = [message for message in messages if message.role != "assistant"]
    if not (in_parts or listed):
        if typed := sum(len(_MARK_APART.findall(message.content)) for message in asking):
            raise _count_differs(typed, 0, holder)
        return
    if not any(message.role == "user" for message in asking):
        raise RowError(
            "it has an image, but no request that the image could be part of. Write it as a request and a reply with "
            f"`transform`{f', or pass ignore=[{column!r}] to train on the text alone' * bool(column)}.",
            "media",
        )
    sources = _filled(in_parts, listed, holder)
    if listed and not any(isinstance(source, InColumn) for source in in_parts):
        _mark_column(asking, [mark_of(len(sources) + number) for number in range(len(listed))], holder)
        sources += listed
    if len(numbers_in(asking)) < len(sources):
        raise RowError("a reply holds an image, which no model can be trained to write. Move it to a request.", "media")
    # Only a chat template has a place for an image.
    conversation.images = sources
    conversation.plain = conversation.passage = conversation.write_prompt = None


def _filled(in_parts: Sequence[Source], listed: Sequence[Source], holder: str) -> list[Source]:
    """The parts' sources, with the column's images in place of the parts that have none of their own."""
    empty = [source for source in in_parts if isinstance(source, InColumn)]
    if empty and len(empty) != len(listed):
        raise _count_differs(len(empty), len(listed), holder)
    # Some data sets number every message's parts from 0, which says nothing of the column.
    places = [each.place for each in empty]
    order = iter(places if set(places) == set(range(len(empty))) else range(len(empty)))
    return [listed[next(order) or 0] if isinstance(source, InColumn) else source for source in in_parts]


def _mark_column(asking: list[Message], marks: Sequence[str], holder: str) -> None:
    if not any("<image>" in message.content for message in asking):
        asking = [message for message in asking if message.role == "user"]
    for message, text in zip(asking, with_marks([each.content for each in asking], marks, holder), strict=True):
        if message.flagged_spans and text != message.content:
            raise RowError("a message has both <image> and flags on its parts. Give the image as a part.", "bad_flag")
        message.content = text
