"""Fill and planning time of packs that share prefixes, on made-up tokens in shuffled order.

python benchmarks/tree_packing.py [--rows N] [--capacity N] [--max-group-size N] [--only WORD]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.examples import Examples, Origins
from nemo_sft.packing.schedule import PackingRules, Schedule
from nemo_sft.packing.tree_schedule import TreeSchedule, path_lengths
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE, SortedExamples
from nemo_sft.store.prefixes import sort_by_prefix
from nemo_sft.store.tables import ExampleTable

PACKS_CHECKED = 200
# A span is a stretch of one long text: (start, length). An example is three: a prompt, a context and its own part.
Spans = tuple[np.ndarray, np.ndarray]


class MadeUp(ExampleTable):
    """Tokens follow Zipf's law, so unrelated examples now and then open with the same few."""

    def __init__(self, parts: list[Spans], rng: np.random.Generator) -> None:
        order = rng.permutation(len(parts[0][0]))
        self._starts, sizes = (np.column_stack(columns)[order] for columns in zip(*parts, strict=True))
        self._starts += np.arange(3) * 8 * len(order)
        self._ends = self._starts + sizes
        self._text = (50_000 ** rng.random(self._ends.max(), np.float32)).astype(np.int32)
        self.lengths = self.known_lengths = sizes.sum(axis=1).astype(np.int32)
        self.target_counts = (sizes[:, 2] // 2).astype(np.int32)

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        spans = map(slice, self._starts[indices].ravel().tolist(), self._ends[indices].ravel().tolist())
        ids = np.frombuffer(b"".join(map(self._text.data.__getitem__, spans)), np.int32)
        return Examples(ids, np.zeros(len(ids), bool), offsets_of(self.lengths[indices]))

    def origins_of(self, indices: np.ndarray) -> Origins:
        raise NotImplementedError

    def digests(self) -> np.ndarray:
        raise NotImplementedError


def workloads(rows: int, rng: np.random.Generator) -> dict[str, Callable[[], list[Spans]]]:
    each = np.arange(rows)

    def same(length: int) -> Spans:
        return np.zeros(rows, int), np.full(rows, length)

    def spans(owners: np.ndarray, median: int, spread: float, most: int) -> Spans:
        return 8 * owners, np.clip(rng.lognormal(np.log(median), spread, rows), 4, most).astype(int)[owners]

    def groups(mean: int) -> np.ndarray:
        return each.repeat(1 + rng.poisson(mean - 1, rows))[:rows]

    def turns() -> list[Spans]:
        chats = groups(4)
        history = (8 * chats, np.minimum(spans(chats, 120, 0.5, 600)[1] * (1 + each - chats.searchsorted(chats)), 1500))
        return [same(3), history, spans(each, 60, 0.6, 500)]

    return {
        "Five questions a context": lambda: [same(25), spans(groups(5), 160, 0.4, 900), spans(each, 25, 0.3, 99)],
        "One system prompt of 500 tokens": lambda: [same(500), same(0), spans(each, 120, 0.7, 1500)],
        "100 tool lists": lambda: [same(3), spans(each % 100, 600, 0.4, 1200), spans(each, 120, 0.7, 800)],
        "Split conversations": turns,
        "Nothing to share": lambda: [same(0), same(0), spans(each, 200, 0.8, 2048)],
    }


def measure(table: MadeUp, rules: PackingRules) -> str:
    """Times are the processor's. The plan is checked afterwards, some of its packs against their tokens."""
    lengths, start = path_lengths(table.known_lengths), time.process_time()
    order = sort_by_prefix(table, lengths)
    sorted_at = time.process_time()
    schedule = TreeSchedule(SortedExamples.of(order, lengths, table.target_counts), rules)
    schedule.epoch(0)
    first_at = time.process_time()
    trees = schedule.epoch(1)
    times = f"{first_at - sorted_at:.1f} | {time.process_time() - first_at:.1f} | {sorted_at - start:.1f}"

    cells = sum_by_row(lengths[trees.members] - trees.shared, trees.offsets)
    if not np.array_equal(np.sort(trees.members), np.arange(len(table))) or cells.max() > rules.capacity:
        raise RuntimeError("The plan loses an example or overfills a pack.")
    for row in range(min(PACKS_CHECKED, trees.rows)):
        if _distinct_prefixes(table.take(trees.members[trees.offsets[row] : trees.offsets[row + 1]])) != cells[row]:
            raise RuntimeError("A pack's tokens do not take the cells that were planned.")
    fill, plain = cells.mean() / rules.capacity, Schedule(table.lengths, rules).rows
    return f"{table.lengths.sum() / cells.sum():.2f}x | {plain / trees.rows:.2f}x | {fill:.2%} | {times}"


def _distinct_prefixes(examples: Examples) -> int:
    nodes: dict[tuple[int, int], int] = {}
    for example in examples:
        node = -1
        for token in example.ids[:-1].tolist():
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--capacity", type=int, default=2048, help="at least 2,048")
    parser.add_argument("--max-group-size", type=int, default=DEFAULT_GROUP_SIZE, help="0 for no cap")
    parser.add_argument("--only", default="", help="the workloads with this in their name")
    arguments = parser.parse_args()

    rules = PackingRules(
        capacity=arguments.capacity, share_prefixes=True, max_group_size=arguments.max_group_size or None
    )
    rng = np.random.default_rng(0)
    print("| Data | Fewer cells | Fewer packs | Fill | First epoch, s | Later epoch, s | Sorting once, s |")
    print("| --- " * 7 + "|")
    for name, parts in workloads(arguments.rows, rng).items():
        if arguments.only in name:
            print(f"| {name} | {measure(MadeUp(parts(), rng), rules)} |", flush=True)


if __name__ == "__main__":
    main()
