"""Refuses a batch that the model has no embeddings for, which would otherwise be an IndexError or a CUDA assertion."""

import torch
from torch import nn

from nemo_sft.batching.layouts import BatchView
from nemo_sft.batching.layouts.huggingface import WEIGHTED_LABELS
from nemo_sft.core.errors import SFTDataError
from nemo_sft.modeling.new_tokens import embedding_count
from nemo_sft.modeling.transfer import host_copy
from nemo_sft.serving.stops import embeddings_problem


@torch.compiler.disable
def require_known_ids(model: nn.Module, batch: BatchView) -> None:
    """Reads only what the host has already, so it never waits for the device."""
    keys = ("tree_ids", "term_targets") if "tree_ids" in batch else ("input_ids", "labels", WEIGHTED_LABELS)
    held = (host_copy(ids) for key in keys if isinstance(ids := batch.get(key), torch.Tensor))
    highest = max((int(ids.max()) for ids in held if ids is not None and ids.numel()), default=0)
    if (count := embedding_count(model)) is not None and highest >= count:
        raise SFTDataError(f"A batch {embeddings_problem(highest, count)}")
