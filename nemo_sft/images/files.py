"""An image's file. Preparation reads its bytes and header, for a digest and a size; only a batch decodes its pixels."""

import http.client
import io
import os
import re
import stat
import unicodedata
import urllib.request
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urljoin

import numpy as np
import xxhash

from nemo_sft.core.errors import OptionError, RowError, SFTDataError, import_extra
from nemo_sft.core.examples import ImageFile
from nemo_sft.core.options import Options, local_path
from nemo_sft.images.reading import Source, is_pil_image

# Of the cache's copy of an image that has no file of its own.
COPY_SUFFIX = ".image"
# Pillow knows others, and hands some of those to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MOST_BYTES, _MOST_PIXELS = 256 << 20, 80_000_000
_MOST_REMEMBERED_FILES, _MOST_REMEMBERED_URLS = 100_000, 64
_SECONDS_TO_WAIT, _URLS_AT_ONCE = 30, 16
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_ORIENTATION_IN_PNG = (b"eXIf", b"Raw profile type exif", b"tiff:Orientation")
_NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)

# What changes whenever a file or a URL's content does; "" if it cannot be read.
Stamp = str


class ImageOpener:
    """Turns rows' references into checked `ImageFile`s, and records the stamp of each file and URL that it meets."""

    def __init__(self, options: Options) -> None:
        self._fetches, self._most_pixels = options.allow_image_urls, options.max_image_pixels or _MOST_PIXELS
        # Workers may have another working directory.
        self._here, self._root = os.getcwd(), None
        if options.image_root is not None:
            self._root = os.path.abspath(local_path("image_root", options.image_root))
            if not os.path.isdir(self._root):
                raise OptionError(f"image_root={os.fspath(options.image_root)!r} is not a folder.")
        # The name of the source whose row is being read.
        self.source = ""
        self.stamps: dict[str, Stamp] = {}
        self._files: dict[str, tuple[Stamp, ImageFile]] = {}
        self._urls: dict[str, tuple[Stamp, ImageFile]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stamps": {}, "_files": {}, "_urls": {}}

    def folder_of(self, source: str) -> str:
        """Where the relative paths in a source's rows start."""
        if self._root or _is_url(source):
            return self._root or urljoin(source, ".")
        folder = os.path.normpath(os.path.join(self._here, os.path.dirname(_local(source))))
        return folder if os.path.isdir(folder) else self._here

    def open(self, source: Source) -> ImageFile:
        if not isinstance(source, str | bytes):
            source = plain_source(source)
        if isinstance(source, bytes):
            return self._checked(source, "its image", None)
        if not (_SCHEME.match(location := _local(source)) or os.path.isabs(location)):
            folder = self.folder_of(self.source)
            location = urljoin(folder, location) if _is_url(folder) else os.path.join(folder, location)
        return self._from_url(location) if _SCHEME.match(location) else self._from_path(location)

    def _from_path(self, path: str) -> ImageFile:
        # Taken first, so that a later change is noticed even if it comes while the file is read.
        stamp = self.stamps[path] = stamp_of(path)
        if not stamp:  # macOS writes accents in file names otherwise.
            spellings = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
            if found := next(filter(stamp_of, spellings), None):
                return self._from_path(found)
        if (known := self._files.get(path)) and known[0] == stamp:
            return known[1]
        try:
            content = _read(path)
        except (OSError, ValueError) as error:
            raise RowError(
                f"its image {path[:300]!r} cannot be read: {getattr(error, 'strerror', None) or error}. Relative paths "
                "start at the data file's folder, unless image_root names another.",
                "missing_image",
            ) from None
        file = self._checked(content, f"its image {path!r}", path)
        _remember(self._files, path, (stamp, file), _MOST_REMEMBERED_FILES)
        return file

    def _from_url(self, url: str) -> ImageFile:
        # A query or a password may be a secret.
        what = f"its image {re.sub(r'//[^/]*@', '//', url.partition('?')[0])[:300]!r}"
        if not _is_url(url):
            raise RowError(f"{what} is neither a path nor an http(s) URL. Download it, and give its path.", "image_url")
        if not self._fetches:
            raise RowError(
                f"{what} is a URL, and data may not make this machine fetch one unasked. Pass allow_image_urls=True, "
                "or download the images and give their paths.",
                "image_url",
            )
        if url not in self._urls:
            try:
                self.stamps[url] = ""
                self.stamps[url], content = _fetched(url)
            except _NETWORK_ERRORS as error:
                cause = str(error).replace(url.partition("?")[2] or "\0", "")
                raise RowError(f"{what} cannot be fetched: {cause}. Mend the URL.", "missing_image") from None
            known = self.stamps[url], self._checked(content, what, None)
            _remember(self._urls, url, known, _MOST_REMEMBERED_URLS)
        self.stamps[url], file = self._urls[url]
        return file

    def _checked(self, content: bytes, what: str, path: str | None) -> ImageFile:
        with _opened(content, what) as image:
            width, height = image.size
            if width * height > self._most_pixels:
                raise RowError(
                    f"{what} has {width:,} x {height:,} pixels, more than max_image_pixels={self._most_pixels}. Scale "
                    "it down, or raise that limit.",
                    "image_too_large",
                )
            if _is_sideways(image, content):
                width, height = height, width
            if not _ends_whole(image.format, content):
                image.load()  # Cameras append other data, so only decoding can tell.
        return ImageFile(xxhash.xxh3_128_hexdigest(content), width, height, path, None if path else content)


def _remember(known: dict[str, Any], key: str, value: Any, most: int) -> None:
    if len(known) >= most:
        known.clear()
    known[key] = value


def _is_url(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def _local(location: str) -> str:
    return os.path.expanduser(unquote(location[7:]) if location.startswith("file://") else location)


def _read(path: str) -> bytes:
    # Reading a pipe or a device would never end.
    if not stat.S_ISREG((status := os.stat(path)).st_mode) or status.st_size > _MOST_BYTES:
        raise ValueError(f"it is not a file of at most {_MOST_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        return file.read()


def _fetched(url: str, *, stamp_only: bool = False) -> tuple[Stamp, bytes]:
    with urllib.request.urlopen(url, timeout=_SECONDS_TO_WAIT) as response:
        tag = response.headers.get("ETag")
        content = b"" if tag and stamp_only else response.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
    return tag or xxhash.xxh3_128_hexdigest(content), content


def stamp_of(location: str) -> Stamp:
    with suppress(*_NETWORK_ERRORS):
        if _is_url(location):
            return _fetched(location, stamp_only=True)[0]
        status = os.stat(location)
        # A copy is named by its content, and several workers may write it.
        times = () if location.endswith(COPY_SUFFIX) else (status.st_mtime_ns, status.st_ctime_ns)
        return " ".join(map(str, (status.st_size, *times)))
    return ""


def stamps_of(locations: Collection[str]) -> dict[str, Stamp]:
    urls = list(filter(_is_url, locations))
    with ThreadPoolExecutor(_URLS_AT_ONCE) as threads:
        fetched = dict(zip(urls, threads.map(stamp_of, urls), strict=True))
    return {each: fetched[each] if each in fetched else stamp_of(each) for each in locations}


# Headers and pixels


@contextmanager
def _opened(content: bytes, what: str) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "images")
    pillow.init()
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            yield pillow.open(io.BytesIO(content), formats=[each for each in _FORMATS if each in pillow.OPEN])
    except RowError:
        raise
    except pillow.DecompressionBombError as error:
        raise RowError(f"{what} is larger than Pillow will open: {error} Scale it down.", "image_too_large") from None
    except pillow.UnidentifiedImageError:
        detail = f"{what} is not an image in one of the formats {', '.join(_FORMATS)}. Convert or replace it."
        raise RowError(detail, "bad_image") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise RowError(f"{what} is damaged or cut off ({error}). Replace it.", "bad_image") from None


def _is_sideways(image: Any, content: bytes) -> bool:
    """Whether EXIF turns the image by a quarter. Pillow has done that to a TIFF's size already."""
    # To look for EXIF, Pillow decodes a PNG.
    if image.format == "TIFF" or (image.format == "PNG" and not any(map(content.__contains__, _ORIENTATION_IN_PNG))):
        return False
    return image.getexif().get(_ORIENTATION) in _SIDEWAYS


def _ends_whole(kind: str, content: bytes) -> bool:
    """Whether the file's last bytes, or its stated size, show that it is not cut off."""
    match kind:
        case "JPEG" | "MPO":
            return content.endswith(b"\xff\xd9")
        case "PNG":
            return content.endswith(b"IEND\xaeB`\x82")
        case "GIF":
            return content.endswith(b"\x00;")
        case "WEBP":
            return int.from_bytes(content[4:8], "little") + 8 <= len(content)
        case "BMP":
            return int.from_bytes(content[2:6], "little") == len(content)
    return False


def _unloaded_path(image: Any) -> str | None:
    """The file of a PIL image that has only been opened, and so cannot have been changed."""
    is_untouched = getattr(image, "tile", None) and not image.tell() and not image.decoderconfig
    return os.path.abspath(os.fsdecode(image.filename)) if is_untouched and os.path.isfile(image.filename) else None


def plain_source(image: Any) -> str | bytes:
    """A PIL image as the path of its file or, failing that, as a PNG of the pixels that a batch will use."""
    if path := _unloaded_path(image):
        return path
    try:
        _as_seen(image).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None, exif=b"")
    except Exception as error:  # As in `_opened`.
        raise RowError(f"its PIL image cannot be read ({error}). Replace it.", "bad_image") from None
    return file.getvalue()


def identity_of(value: Any) -> str | None:
    """What decides the pixels of an object in a row, for the source's fingerprint. None if it cannot be an image.

    The cache follows a file's content by its stamp.
    """
    if isinstance(value, bytes | bytearray):
        return xxhash.xxh3_128_hexdigest(value)
    if not is_pil_image(value):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else None
    with suppress(Exception):  # Its row is refused for that.
        return _unloaded_path(value) or f"{value.size} {xxhash.xxh3_128_hexdigest(_as_seen(value).tobytes())}"
    return None


def pixels_of(file: ImageFile) -> Any:
    """The image as an upright RGB PIL image, if its file is still what was prepared."""
    what = f"The image {file.path!r}" if file.path and not file.content else "An image that a row holds"
    try:
        content = file.content or _read(file.path or "")
    except (OSError, ValueError) as error:
        raise SFTDataError(
            f"{what} cannot be read any more ({error}). Restore it, or prepare the data again."
        ) from None
    if xxhash.xxh3_128_hexdigest(content) != file.digest:
        raise SFTDataError(f"{what} has changed since the data was prepared. Prepare the data again.")
    with _opened(content, what) as image:
        return _as_seen(image)


def thumbnail_of(file: ImageFile, box: tuple[int, int]) -> Any:
    """The image scaled down to fit a box, or None if it cannot be decoded."""
    try:
        image = pixels_of(file)
    except SFTDataError:
        return None
    image.thumbnail(box)
    return image


def _as_seen(image: Any) -> Any:
    """What a viewer shows: turned as EXIF says, with white behind anything transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    # `convert` would clip 16 bits to 8, which turns all but the darkest pixels white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.getextrema()[1] > 255):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image
