"""Moves batches to a device and remembers them on the host, where reading them does not wait for the device."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nemo_sft.batching.layouts import Batch, BatchView

# For each moved tensor: its source, and its count of in-place changes on arrival.
_SOURCES = WeakIdKeyDictionary()


def move_batch(batch: BatchView, device: torch.device) -> Batch:
    """Only tensors move: attention kernels want the maximum lengths as Python ints."""
    # Tensors made in inference mode do not count their changes.
    with torch.inference_mode(False):
        return {key: _move(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()}


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.to(device, non_blocking=torch.device(device).type == "cuda")
    if tensor.is_cpu and moved is not tensor:
        _SOURCES[moved] = tensor, moved._version
    return moved


@torch.compiler.disable
def host_copy(tensor: Tensor) -> Tensor | None:
    """The tensor's values, if the host has them already."""
    if tensor.is_cpu:
        return tensor
    source, version = _SOURCES.get(tensor, (None, None))
    return source if source is not None and tensor._version == version else None


def on_host(tensor: Tensor) -> Tensor:
    known = host_copy(tensor)
    return tensor.cpu() if known is None else known


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. Only a copy from pinned memory is sure not to wait for the work queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
