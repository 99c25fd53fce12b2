"""The one search for the most that fits: exchanges, turns or characters.

Every try drafts and tokenises a row, so each caller chooses the order of tries that keeps them few and small.
"""

from collections.abc import Callable

# Given a count that fits and a greater one that does not, the count to try between them; or None to settle.
NextTry = Callable[[int, int], int | None]


def halfway(fitting: int, too_many: int) -> int:
    return (fitting + too_many + 1) // 2


def most_that_fits(fits: Callable[[int], bool], least: int, most: int, next_try: NextTry = halfway) -> int:
    """The greatest count from `least` to `most` that fits. `least` is never tried, and is the answer if no other is."""
    fitting, too_many = least, most + 1
    while too_many - fitting > 1 and (count := next_try(fitting, too_many)) is not None:
        fitting, too_many = (count, too_many) if fits(count) else (fitting, count)
    return fitting


def doubling(most: int) -> NextTry:
    """1, 3, 7 and so on until one is too many, so that no try is much larger than the answer."""
    return lambda fitting, too_many: min(most, 2 * fitting + 1) if too_many > most else halfway(fitting, too_many)


def growing(step: int) -> NextTry:
    """As `doubling`, for characters, where the answer is at least about `step`."""
    return lambda fitting, too_many: min(2 * fitting + step, (fitting + too_many) // 2)


def outwards_from(guess: int) -> NextTry:
    """The guess, and then counts ever further from it."""

    def next_try(fitting: int, too_many: int) -> int:
        if fitting >= guess:
            return min(2 * fitting - guess + 1, halfway(fitting, too_many))
        return guess if guess < too_many else max(2 * too_many - guess - 1, halfway(fitting, too_many))

    return next_try
