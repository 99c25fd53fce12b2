"""Every order of tries finds the most that fits."""

import pytest

from nemo_sft.encoding.search import doubling, growing, halfway, most_that_fits, outwards_from


def search(answer, most, next_try):
    tried = []
    assert most_that_fits(lambda count: tried.append(count) or count <= answer, 1, most, next_try) == answer
    assert all(1 < count <= most for count in tried)
    return tried


@pytest.mark.parametrize("most", [1, 2, 7, 20])
def test_each_order_finds_each_answer_and_stays_near_it(most):
    for answer in range(1, most + 1):
        assert len(search(answer, most, halfway)) <= most.bit_length()
        assert all(count <= 2 * answer + 1 for count in search(answer, most, doubling(most)))
        assert all(count <= 2 * answer + 3 for count in search(answer, most, growing(3)))
        for guess in range(-2, most + 3):
            tried = search(answer, most, outwards_from(guess))
            assert all(abs(count - answer) <= abs(guess - answer) + 2 for count in tried)
