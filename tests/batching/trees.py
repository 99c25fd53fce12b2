"""Examples that share prefixes, their tree batches, and a reader of those that uses none of the code under test."""

import numpy as np
from hypothesis import strategies as st

from nemo_sft.batching.layouts import TreeLayout
from nemo_sft.core.examples import Example, Examples


def example(ids, trained):
    """`trained` has an x for each target."""
    return {"input_ids": ids, "labels": [id_ if mark == "x" else -100 for id_, mark in zip(ids, trained, strict=True)]}


TRUNK = [11, 12, 13, 14, 15, 16]
CASES = {
    "a branch's first target": [example([*TRUNK, last, 30], "......x.") for last in (21, 22, 23)],
    "a shared token trained in one": [example([*TRUNK, 21, 30], "..xx...x"), example([*TRUNK, 22, 30], ".......x")],
    "a shared token trained in several": [example([*TRUNK, last, 30], ".xxxxxxx") for last in (21, 22, 23)],
    "copies": [example([*TRUNK, 21], "....xxx")] * 3,
    "a prefix of another": [example([*TRUNK, 21, 22, 23], ".......xx"), example(TRUNK, "....xx")],
    "branches of branches": [
        example([*TRUNK, *tail], "......" + "x" * len(tail))
        for tail in ([21, 31, 41, 5], [22, 31], [21, 31, 42, 6, 7, 8, 9], [21, 32, 41])
    ],
    "a long branch of a short trunk": [example([11, *range(n, n + 12)], "." + "x" * 12) for n in (20, 40)],
    "nothing to share": [example([21, 5, 6], ".xx"), example([22, 5, 6, 7], "..x.")],
}
ALL_CASES = [each for case in CASES.values() for each in case]


@st.composite
def related_examples(draw):
    """Each starts with a part of an earlier one. The alphabet is small, so more is shared by chance."""
    made = []
    for _ in range(draw(st.integers(1, 6))):
        start = draw(st.sampled_from(made))["input_ids"][: draw(st.integers(0, 12))] if made else []
        ids = start + draw(st.lists(st.sampled_from([3, 4, 5, 90]), min_size=max(2 - len(start), 0), max_size=9))
        places = draw(st.sets(st.integers(1, len(ids) - 1), min_size=1))
        made.append(example(ids, ["x" * (place in places) for place in range(len(ids))]))
    return made


def tree_batch(*rows, width=None, multiple=None):
    listed = [Example(np.array(each["input_ids"]), np.array(each["labels"]) != -100) for row in rows for each in row]
    return TreeLayout(0, multiple).packed(Examples.join(listed), np.cumsum([0, *map(len, rows)]), width)


def until_last_target(row):
    end = 1 + max(place for place, label in enumerate(row["labels"]) if label != -100)
    return {"input_ids": list(row["input_ids"][:end]), "labels": list(row["labels"][:end])}


def examples_in(batch):
    """Each example of a tree batch, up to its last target."""
    paths, path = [], []
    for token, depth in zip(batch["tree_ids"].flatten().tolist(), batch["tree_depths"].flatten().tolist(), strict=True):
        paths.append(path := [*path[:depth], token])
    found = {}
    terms = (batch[f"term_{key}"].tolist() for key in ("cells", "targets", "examples"))
    for cell, target, owner in zip(*terms, strict=True):
        ids, earlier = [*paths[cell], target], found.get(owner, {"input_ids": [], "labels": []})
        assert ids[: len(earlier["input_ids"])] == earlier["input_ids"]
        untrained = [-100] * (len(ids) - 1 - len(earlier["labels"]))
        found[owner] = {"input_ids": ids, "labels": [*earlier["labels"], *untrained, target]}
    return [found[owner] for owner in sorted(found)]
