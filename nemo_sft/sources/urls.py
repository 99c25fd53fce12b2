"""URLs, and the secrets that they can hold."""

import re

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")
# A password may hold a slash.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s?]*|[^/\s:]*:(?!\d+/)[^\s?]*)@")
# Outside HTTP, a question mark is more often a wildcard.
_QUERY = re.compile(r"""(https?://[^\s?'"]*|\w://[^\s?'"]*(?=\?[^\s/]*=))\?[^\s'"]*""", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def without_secrets(text: str, token: str | bool | None = None) -> str:
    """The text less the token, and less the user, password and query of each URL in it."""
    if token and isinstance(token, str):
        # A token read from a file ends in a line break, which an error would spell otherwise.
        text = text.replace(token.strip() or token, "<token>")
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def shown_name(location: str) -> str:
    """A path as it is; a URL without its secrets."""
    scheme = scheme_of(location)
    if scheme is None:
        return location
    return without_secrets(location.partition("?")[0] if scheme in ("http", "https") else location)
