"""A task over every chunk of a source, on this machine's cores or on Ray, with a progress bar."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from nemo_sft.options import Options
from nemo_sft.reading.sources import Source
from nemo_sft.store.cluster import run_on_ray
from nemo_sft.store.workers import process_count, run_locally

Result = TypeVar("Result")


@dataclass
class _Measured(Generic[Result]):
    task: Callable[[int, Any], Result]

    def __call__(self, numbered: tuple[int, Any]) -> tuple[int, Result]:
        return numbered[1].size, self.task(*numbered)


def map_chunks(
    task: Callable[[int, Any], Result], source: Source, options: Options, label: str
) -> Generator[Result, None, None]:
    """Yield `task(number, chunk)` for each chunk, in order. The task must pickle."""
    rest = iter(source.chunks())
    head = list(islice(rest, 2))
    chunks = enumerate(chain(head, rest))
    if options.ray:
        results = run_on_ray(_Measured(task), chunks, options.ray)
    else:
        estimate = source.size and max(2, -(-2 * source.size // max(1, sum(chunk.size for chunk in head))))
        results = run_locally(_Measured(task), chunks, process_count(options.num_proc, estimate if head[1:] else 1))
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}" if source.size else "{desc}: {elapsed}"
    bar = tqdm(total=source.size, desc=label, bar_format=bar_format, delay=1, disable=not options.progress)
    with closing(results), bar:
        for size, result in results:
            bar.update(size)
            yield result
