"""How many rows are in the works at once.

Few enough that their objects stay in the processor's cache from parsing to joining, and that rows which give many long
examples do not fill the memory. The pace depends on a chunk's own rows alone, so any process reports a chunk alike.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nemo_sft.pipeline.outcomes import Outcome

FIRST_ROWS = 8
_MOST_ROWS = 256
_TOKENS = 1 << 17


def rows_after(outcomes: Sequence[Outcome]) -> int:
    """How many rows to take next, if they are like these."""
    tokens = sum(len(each.uncut.ids) for outcome in outcomes for each in outcome.fitted)
    return min(_MOST_ROWS, 1 + _TOKENS * len(outcomes) // max(tokens, 1))


@contextmanager
def collection_paused() -> Iterator[None]:
    """A chunk makes many short-lived objects and no cycles; each collection would also walk torch's and Lightning's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
