"""The data's tokens against a model's embeddings: ids that have no row, and rows that were never trained."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset

from nemo_sft.batching.layouts import BatchView
from nemo_sft.batching.layouts.huggingface import WEIGHTED_LABELS
from nemo_sft.core.errors import SFTDataError
from nemo_sft.loading.interleaving import MixedPlan
from nemo_sft.loading.plans import StreamPlan, TablePlan
from nemo_sft.modeling.models import embedding_count, has_frozen_rows, mark_new_tokens, token_layers
from nemo_sft.modeling.terms import host_copy
from nemo_sft.pipeline.stream import Stream
from nemo_sft.serving.stops import embeddings_problem, stored_vocabulary
from nemo_sft.store.dataset_view import indexed_table
from nemo_sft.store.public_rows import stream_of
from nemo_sft.store.tables import ExampleTable

# Of data that cannot be read whole in a moment: a stream, or a dataset that has no index.
_EXAMPLES_SAMPLED = 2000
# A row this close to another or to zero, as a share of the usual row's length, was never trained.
_ALIKE = 0.05
# Rows are first compared in this many random directions, which keeps distances to well within a factor of two.
_DIRECTIONS = 32
_ROWS_TOGETHER = 1024


@torch.compiler.disable
def require_known_ids(model: nn.Module, batch: BatchView) -> None:
    """Refuse a batch with an id that has no embedding, which would be an IndexError or a CUDA assertion.

    This reads only what the host has already, so it never waits for the device.
    """
    keys = ("tree_ids", "term_targets") if "tree_ids" in batch else ("input_ids", "labels", WEIGHTED_LABELS)
    held = (host_copy(ids) for key in keys if isinstance(ids := batch.get(key), torch.Tensor))
    highest = max((int(ids.max()) for ids in held if ids is not None and ids.numel()), default=0)
    if (count := embedding_count(model)) is not None and highest >= count:
        raise SFTDataError(f"A batch {embeddings_problem(highest, count)}")


def has_frozen_embeddings(model: nn.Module) -> bool:
    return any(map(has_frozen_rows, token_layers(model).values()))


def mark_unlearned_tokens(model: nn.Module, data: object, *, on_all_ranks: bool) -> None:
    """Mark the data's tokens that the model never learned as new, so that adapters train their rows.

    A token counts if its row is almost zero, the mean or another token's row, or was added after loading. `data` is a
    plan or a dataset of token ids. A stream, or a dataset that has no index, is judged by a sample. An iterable
    dataset is not read, so its tokens must come from `make_chat_model`.
    """
    count = embedding_count(model) or 0
    is_used = np.zeros(count, bool)
    for ids in _ids_in(data):
        is_used[ids[(ids >= 0) & (ids < count)]] = True
    used, stored = np.flatnonzero(is_used).tolist(), stored_vocabulary(getattr(model, "name_or_path", None)) or count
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
    if isinstance(data, MixedPlan):
        each_source = (_ids_in_stream(own) if isinstance(own, Stream) else _ids_in_table(own) for own in data.contents)
        return (ids for source in each_source for ids in source)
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
    return (examples.ids for _, examples in table.scan(known_only=True))


def _ids_in_stream(stream: Stream) -> Iterator[np.ndarray]:
    """The ids of a stream's first rows, and those that its template may write in later ones."""
    templates = "\n".join(stream.pipeline.serving_needs.templates.values())
    added = stream.pipeline.tokenizer.vocabulary.added_tokens
    yield np.array([token.id for text, token in added.items() if text in templates], np.int64)
    read = 0
    for chunk in stream.encode():
        yield chunk.examples.ids
        if (read := read + len(chunk.examples)) >= _EXAMPLES_SAMPLED:
            return


def _ids_in_rows(rows: Any) -> Iterator[np.ndarray]:
    """The ids of a sample of rows. An iterable dataset may be good for one pass only, so it is not read."""
    if isinstance(rows, Sized) and not isinstance(rows, IterableDataset) and hasattr(rows, "__getitem__"):
        for index in range(0, len(rows), len(rows) // _EXAMPLES_SAMPLED + 1):
            if isinstance(row := rows[index], Mapping):
                yield from (np.asarray(row[key], np.int64).ravel() for key in ("input_ids", "labels") if key in row)


@torch.no_grad()
def make_room_for(model: Any, tokenizer: Any, spellings: Mapping[int, Sequence[int]], known: int) -> None:
    """Grow the embeddings to hold the tokenizer, and start each untrained token as the mean of those that spell it.

    That tells new tokens apart, gives none a higher logit than an old one has, and is the same on every rank.
    The tokenizer had `known` tokens before.
    """
    rows = len(model.get_input_embeddings().weight)
    if len(tokenizer) > rows:  # Rows to spare are kept: they pad the matrix to a size that kernels like.
        with torch.random.fork_rng():
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = min(known, rows)
    head = model.get_output_embeddings()
    weights = {id(layer.weight): layer.weight for layer in (model.get_input_embeddings(), head) if layer is not None}
    for weight in weights.values():
        fresh = [id_ for id_ in spellings if id_ >= trained]
        fresh += untrained_rows(weight[:trained], [id_ for id_ in spellings if id_ < trained])
        bias = (
            head.bias if getattr(head, "weight", None) is weight and getattr(head, "bias", None) is not None else None
        )
        for values in (weight,) if bias is None else (weight, bias):
            usual = values[:trained].mean(dim=0)
            # These include tokens that the tokenizer had already, with no embedding.
            values[rows:] = usual
            for id_ in fresh:
                pieces = [each for each in spellings[id_] if each < trained]
                values[id_] = values[pieces].mean(dim=0) if pieces else usual


@torch.no_grad()
def untrained_rows(weight: Tensor, ids: Sequence[int]) -> list[int]:
    """The `ids` whose rows of the weight were never trained.

    Tokens that are reserved but never seen all get the same updates, and so end up alike. Rows that are added
    afterwards start as zero or as the mean.
    """
    blocks, width = weight.split(_ROWS_TOGETHER), weight.shape[1]
    limit = _ALIKE * float(torch.cat([block.float().norm(dim=1) for block in blocks]).median())
    mean = torch.stack([block.float().sum(dim=0) for block in blocks]).sum(dim=0) / len(weight)
    starts = torch.stack([mean, torch.zeros_like(mean)])
    directions = torch.randn(width, _DIRECTIONS, generator=torch.Generator().manual_seed(0), device="cpu")
    directions = directions.to(weight.device) / _DIRECTIONS**0.5
    sketch = torch.cat([(block.float() - mean) @ directions for block in (*blocks, starts)])
    chosen = torch.tensor(list(ids), dtype=torch.long, device=weight.device)
    chosen = chosen[_nearest(sketch[chosen], chosen, sketch.split(_ROWS_TOGETHER)) < 2 * limit]
    return chosen[_nearest(weight[chosen].float(), chosen, [*blocks, starts]) < limit].tolist()


def _nearest(rows: Tensor, places: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """Each row's distance to the nearest in `blocks`, other than itself. `places` says where the rows stand in them."""
    least, start = rows.new_full((len(rows),), torch.inf), 0
    for block in map(Tensor.float, blocks if len(rows) else ()):
        squares = block.square().sum(dim=1)
        for some, own, best in zip(
            *(each.split(_ROWS_TOGETHER) for each in (rows, places - start, least)), strict=True
        ):
            partial = torch.addmm(squares, some, block.T, alpha=-2)
            inside = (own >= 0) & (own < len(block))
            partial[inside, own[inside]] = torch.inf
            torch.minimum(best, partial.amin(dim=1), out=best)
        start += len(block)
    return (least + rows.square().sum(dim=1)).clamp(min=0).sqrt()
