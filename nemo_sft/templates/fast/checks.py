"""When a shortcut's result is held against the reference's, and whether one ever differed."""

from itertools import count

# Primes, so that rows which each take the same number of steps are not all checked at the same step.
_RENDERS_APART, _SEARCHES_APART = 251, 127


class Checks:
    def __init__(self) -> None:
        # Whatever was served before this was set must be found again.
        self.disagreed = False
        self._renders, self._searches = count(), count()

    def render_is_due(self) -> bool:
        return next(self._renders) % _RENDERS_APART == 0

    def search_is_due(self) -> bool:
        """Also at each power of two, so that a small dataset is checked more closely."""
        number = next(self._searches)
        return number % _SEARCHES_APART == 0 or (number < _SEARCHES_APART and number.bit_count() == 1 and number > 2)
