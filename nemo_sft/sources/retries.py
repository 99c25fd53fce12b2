"""Asking a server again after a fault that is likely to pass."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tenacity import RetryCallState

Result = TypeVar("Result")

_ATTEMPTS = 6
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def with_retries(request: Callable[[], Result]) -> Result:
    from tenacity import Retrying, retry_if_exception, stop_after_attempt

    retrying = Retrying(
        retry=retry_if_exception(_may_pass), stop=stop_after_attempt(_ATTEMPTS), wait=_wait, reraise=True
    )
    return retrying(request)


def status_of(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp or the hub's client holds it."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec and the hub's client report most faults as a missing file."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _may_pass(error: BaseException) -> bool:
    import aiohttp

    for cause in _with_causes(error):
        if status := status_of(cause):
            return status in _PASSING_STATUSES
        if isinstance(cause, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return not isinstance(cause, aiohttp.ClientSSLError)
    return False


def _wait(state: "RetryCallState") -> float:
    """Twice as long each time, or as long as the server asks."""
    causes = _with_causes(state.outcome.exception() if state.outcome else None)
    asked = (str((getattr(cause, "headers", None) or {}).get("Retry-After")) for cause in causes)
    seconds = max([_FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1), *map(int, filter(str.isdecimal, asked))])
    return min(seconds, _LONGEST_WAIT_SECONDS)
