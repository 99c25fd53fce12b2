"""A task over every chunk of a source, on this machine's cores or on Ray, with a progress bar."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic, Protocol, TypeVar

from nemo_sft.core.options import Options
from nemo_sft.pipeline.cluster import run_on_ray
from nemo_sft.pipeline.workers import process_count, run_locally


class Work(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=Work)
Result = TypeVar("Result")


@dataclass
class _Measured(Generic[Item, Result]):
    task: Callable[[int, Item], Result]

    def __call__(self, numbered: tuple[int, Item]) -> tuple[int, Result]:
        return numbered[1].size, self.task(*numbered)


def map_chunks(
    task: Callable[[int, Item], Result], items: Iterable[Item], total: int | None, options: Options, label: str
) -> Generator[Result, None, None]:
    """Yield `task(number, item)` for each item, in order. The task must pickle. The items' sizes add up to `total`."""
    from tqdm.auto import tqdm  # Workers load this module too, and show no bar.

    rest = iter(items)
    head = list(islice(rest, 2))
    chunks = enumerate(chain(head, rest))
    if options.ray:
        results = run_on_ray(_Measured(task), chunks, options.ray)
    else:
        estimate = total and max(2, -(-2 * total // max(1, sum(chunk.size for chunk in head))))
        results = run_locally(_Measured(task), chunks, process_count(options.num_proc, estimate if head[1:] else 1))
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {elapsed}"
    bar = tqdm(total=total, desc=label, bar_format=bar_format, delay=1, disable=not options.progress)
    with closing(results), bar:
        for size, result in results:
            bar.update(size)
            yield result
