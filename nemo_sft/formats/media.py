"""Images, audio and video, which are refused."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import has_value

MEDIA_KEYS = frozenset({"image", "images", "image_url", "audio", "audios", "video", "videos"})
MEDIA_PARTS = MEDIA_KEYS.union(
    ("input_image", "input_audio", "audio_url", "video_url", "file", "input_file", "document"),
    ("inline_data", "inlinedata", "file_data", "filedata"),
)


def refuse_media(keys: Mapping[str, Any], where: str) -> None:
    if not MEDIA_KEYS.isdisjoint(keys):
        for key in sorted(MEDIA_KEYS.intersection(keys)):
            if has_value(keys[key]):
                raise media_error(where, key)


def media_error(where: str, kind: str) -> RowError:
    return RowError(
        f"{where} holds {kind!r} content. Only text is supported, not images, audio or video; "
        "remove it to train on the text alone.",
        "media",
    )
