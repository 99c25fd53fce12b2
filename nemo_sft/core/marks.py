"""Marks that the package puts into a text, chosen so that the text cannot already hold them."""

import re
from collections.abc import Sequence


def unused_mark(base: str, texts: Sequence[str]) -> str:
    """`base`, lengthened with binary digits until it is in none of `texts`.

    The first character of `base` must not recur in it, nor be 0 or 1. Then no neighbour of a mark can join with a
    part of it to make another.
    """
    count = sum(text.count(base) for text in texts)
    if not count:
        return base
    # There are more endings of this width than places where `base` stands, so one is free.
    width = count.bit_length()
    pattern = re.compile(f"{re.escape(base)}([01]{{{width}}})")
    taken = {int(match[1], 2) for text in texts for match in pattern.finditer(text)}
    return f"{base}{next(ending for ending in range(count + 1) if ending not in taken):0{width}b}"
