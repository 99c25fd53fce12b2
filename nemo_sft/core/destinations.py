"""Paths that are written to."""

import os
import re
from pathlib import Path

from nemo_sft.core.errors import OptionError

# `Path` has already turned "//" into "/" if the caller wrapped the URL in one. One letter is a Windows drive.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:(?:/|$)")


def local_path(name: str, path: str | os.PathLike) -> Path:
    """Refuse a URL, which the file system would take for a folder named after its scheme."""
    text = os.fspath(path).removeprefix("file://")
    if _URL.match(text):
        raise OptionError(
            f"{name} must be a path on this machine, not the URL {text!r}. "
            "Use a local or mounted folder, and copy the result afterwards."
        )
    return Path(text).expanduser()
