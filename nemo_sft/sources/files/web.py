"""fsspec's HTTP driver, set up for signed URLs and long downloads. It is imported only when a URL needs it."""

import re
from typing import Any
from urllib.parse import quote

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

_SILENT_SECONDS = 120
_SERVER = re.compile(r"[^/]*//[^/?#]*")
_UNSENDABLE = re.compile(r"[^!-~]+|%(?![0-9A-Fa-f]{2})")


class WebFileSystem(HTTPFileSystem):
    """A signature covers a URL's exact bytes, and aiohttp would turn `%2F` into `/`, also in a redirect."""

    def __init__(self) -> None:
        # By default a download is cut off after five minutes, and proxies are ignored.
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        super().__init__(client_kwargs={"timeout": timeout, "trust_env": True, "requote_redirect_url": False})

    def encode_url(self, url: str) -> URL:
        """Only what a request cannot hold, such as a space, is quoted."""
        rest = _SERVER.sub("", url, count=1)
        server = URL(url.removesuffix(rest))
        return URL(str(server) + _UNSENDABLE.sub(lambda match: quote(match[0]), rest), encoded=True)

    async def _ls(self, url: str, detail: bool = True, **kwargs: Any) -> Any:
        try:
            return await super()._ls(url, detail, **kwargs)
        except (aiohttp.ClientOSError, TimeoutError) as error:
            # fsspec passes over a folder whose listing raises an OSError, and its files would be missed.
            raise aiohttp.ClientConnectionError(str(error)) from error
