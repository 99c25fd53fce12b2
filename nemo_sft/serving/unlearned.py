"""Finds the tokens that a run's data holds and its model never learned, which frozen embeddings cannot teach."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch.distributed as dist
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset

from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.modeling.new_tokens import embedding_count, has_frozen_rows, mark_new_tokens, token_layers
from nemo_sft.pipeline.stream import Stream
from nemo_sft.serving.embeddings import untrained_rows
from nemo_sft.serving.stops import stored_vocabulary
from nemo_sft.store.dataset_view import indexed_table
from nemo_sft.store.stream_view import stream_of
from nemo_sft.store.tables import ExampleTable

_EXAMPLES_READ_TOGETHER = 1024
# Of data that cannot be read whole in a moment: a stream, or a dataset that has no index.
_EXAMPLES_SAMPLED = 2000


def has_frozen_embeddings(model: nn.Module) -> bool:
    return any(map(has_frozen_rows, token_layers(model).values()))


def mark_unlearned_tokens(model: nn.Module, data: object, *, on_all_ranks: bool) -> None:
    """Mark them as new, as `make_chat_model` does. `data` is a plan or a dataset of token ids."""
    count = embedding_count(model) or 0
    is_used = np.zeros(count, bool)
    for ids in _ids_in(data):
        is_used[ids[(ids >= 0) & (ids < count)]] = True
    used, stored = np.flatnonzero(is_used).tolist(), stored_vocabulary(model) or count
    # Rows that were added since the model was loaded may be random, and then look like any other.
    found = {id_ for id_ in used if id_ >= stored}
    layers = (part for layer in token_layers(model).values() for part in layer.modules())
    weights = {id(part.weight): part.weight for part in layers if _has_a_row_a_token(part, count)}
    for weight in weights.values():
        with _gathered(weight):
            if len(weight) >= count and weight.is_floating_point() and not (weight.is_meta or _is_split(weight)):
                found.update(untrained_rows(weight, used))
    agreed = [sorted(found)]
    if on_all_ranks and dist.is_initialized():  # With FSDP, only the first rank may have loaded the weights.
        dist.broadcast_object_list(agreed)
    if agreed[0]:
        mark_new_tokens(model, agreed[0])


def _has_a_row_a_token(layer: nn.Module, count: int) -> bool:
    rows = layer.num_embeddings if isinstance(layer, nn.Embedding) else getattr(layer, "out_features", 0)
    # Not an adapter's own matrices, which are trained anyway.
    return isinstance(layer, nn.Embedding | nn.Linear) and rows >= count and not layer.weight.requires_grad


def _is_split(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh") or weight.ndim != 2


def _gathered(weight: Tensor) -> AbstractContextManager:
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([weight])


def _ids_in(data: Any) -> Iterator[np.ndarray]:
    if isinstance(data, TablePlan):
        return _ids_in_table(data.examples)
    if (stream := data.stream if isinstance(data, StreamPlan) else stream_of(data)) is not None:
        return _ids_in_stream(stream)
    while isinstance(data, Subset):
        data = data.dataset
    if isinstance(data, Dataset) and (table := indexed_table(data)) is not None:
        return _ids_in_table(table)
    return _ids_in_rows(data)


def _ids_in_table(table: ExampleTable) -> Iterator[np.ndarray]:
    for start in range(0, len(table), _EXAMPLES_READ_TOGETHER):
        yield table.take(np.arange(start, min(start + _EXAMPLES_READ_TOGETHER, len(table))), known_only=True).ids


def _ids_in_stream(stream: Stream) -> Iterator[np.ndarray]:
    """Those of its first rows, and those that its template may write in later ones."""
    templates = "\n".join(stream.pipeline.serving_needs.templates.values())
    added = stream.pipeline.tokenizer.vocabulary.added_tokens
    yield np.array([token.id for text, token in added.items() if text in templates], np.int64)
    read = 0
    for chunk in stream.encode():
        yield chunk.examples.ids
        if (read := read + len(chunk.examples)) >= _EXAMPLES_SAMPLED:
            return


def _ids_in_rows(rows: Any) -> Iterator[np.ndarray]:
    """An iterable dataset may be good for one pass only, so it is not read."""
    if isinstance(rows, Sized) and not isinstance(rows, IterableDataset) and hasattr(rows, "__getitem__"):
        for index in range(0, len(rows), len(rows) // _EXAMPLES_SAMPLED + 1):
            if isinstance(row := rows[index], Mapping):
                yield from (np.asarray(row[key], np.int64).ravel() for key in ("input_ids", "labels") if key in row)
