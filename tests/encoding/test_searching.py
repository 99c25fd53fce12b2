"""Truncation's search from a guess finds what bisecting does, and stays near the answer."""

from nemo_sft.encoding.truncation import _first_true


def test_every_answer_from_every_guess():
    for stop in range(20):
        for answer in range(stop + 1):
            for likely in range(-2, stop + 3):
                tried = []
                assert _first_true(lambda at: tried.append(at) or at >= answer, stop, likely) == answer  # noqa: B023
                assert all(0 <= at < stop and abs(at - answer) <= abs(likely - answer) + 2 for at in tried)
