"""Running a user's model on a few made-up tokens, and leaving no trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nemo_sft.errors import OptionError

_HALF = (torch.float16, torch.bfloat16)


class Probe:
    """A model's logits for small batches. Use it within `probing`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.embedding = _input_embedding(model)
        weight = next(self.embedding.parameters(), None)
        self.device = (next(model.parameters()) if weight is None else weight).device
        self._generator = torch.Generator().manual_seed(0)

    @property
    def precise(self) -> bool:
        """Whether arithmetic is true float32. Accelerators may round float32 products to 10 bits."""
        halved = torch.is_autocast_enabled("cpu") or any(weight.dtype in _HALF for weight in self.model.parameters())
        # Accelerate turns autocast on inside `forward`, and marks the model so.
        return self.device.type == "cpu" and not halved and not hasattr(self.model, "_original_forward")

    def tokens(self, length: int) -> Tensor:
        """Ids from the middle of the vocabulary, away from the control tokens at either end."""
        size = max(getattr(module, "num_embeddings", 0) for module in self.embedding.modules())
        return torch.randint(size // 4, size // 2 + 1, (length,), generator=self._generator, device="cpu")

    def alone(self, sequence: Tensor) -> Tensor:
        return self._logits({"input_ids": sequence[None], "use_cache": False})[0]

    def packed(self, rows: Sequence[Sequence[Tensor]]) -> Tensor:
        return self._logits(packed_inputs(rows))

    def _logits(self, batch: dict[str, Any]) -> Tensor:
        output = self.model(**{key: _to(value, self.device) for key, value in batch.items()})
        logits = output.logits if hasattr(output, "logits") else output[0] if isinstance(output, tuple) else output
        # Prompt tuning puts its virtual tokens first.
        return logits[:, -batch["input_ids"].shape[1] :].float()


def packed_inputs(rows: Sequence[Sequence[Tensor]]) -> dict[str, Any]:
    """The model inputs of the packed "hf" layout, for rows of equal width."""
    lengths = torch.tensor([len(sequence) for row in rows for sequence in row], device="cpu")
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    owner = torch.repeat_interleave(lengths)
    positions = torch.arange(len(owner), device="cpu") - offsets[owner]
    return {
        "input_ids": torch.stack([torch.cat(list(row)) for row in rows]),
        "position_ids": positions.view(len(rows), -1),
        "seq_idx": owner.view(len(rows), -1).int(),
        "cu_seq_lens_q": offsets.int(),
        "cu_seq_lens_k": offsets.int(),
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
        "use_cache": False,
    }


def relative_error(logits: Tensor, reference: Tensor) -> Tensor:
    """For each token, how far its logits are from the reference's, as a share of their size."""
    # Some models rule tokens out with huge negative logits, which would hide everything else.
    live = reference > -1e4
    difference, size = (torch.where(live, each.detach(), 0).norm(dim=-1) for each in (logits - reference, reference))
    return difference / size.clamp_min(torch.finfo(size.dtype).tiny)


@contextmanager
def probing(model: nn.Module) -> Iterator[Probe]:
    """Evaluation mode without gradients; modes, random state and sharding are put back afterwards."""
    probe = Probe(_unwrapped(model))
    modes = {module: module.training for module in probe.model.modules()}
    devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
    device_type = next((device.type for device in devices), "cpu")
    # Flash attention takes half precision only; a trainer gives it that by autocast.
    attention = getattr(getattr(probe.model, "config", None), "_attn_implementation", None) or ""
    autocast = probe.device.type == "cuda" and "flash" in attention and next(model.parameters()).dtype not in _HALF
    caching = torch.is_autocast_cache_enabled()
    try:
        # A caller's autocast would reuse weights that were cast with gradients off, and they would stop learning.
        torch.set_autocast_cache_enabled(False)
        # Not `eval()`: some adapters override it to merge their weights.
        for module in modes:
            module.training = False
        with (
            torch.random.fork_rng(devices, device_type=device_type),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cuda", torch.bfloat16) if autocast else nullcontext(),
        ):
            yield probe
    finally:
        torch.set_autocast_cache_enabled(caching)
        for module, training in modes.items():
            module.training = training
            # FSDP2 keeps the root's weights gathered after a forward pass; an optimiser needs the shards.
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]


def _unwrapped(model: nn.Module) -> nn.Module:
    """DDP would wait for a backward pass through it, and torch.compile would compile for the probe's shapes."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"Expected a causal language model, such as AutoModelForCausalLM gives, not {model!r:.80}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _input_embedding(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if hasattr(module, "get_input_embeddings"):
            return module.get_input_embeddings()  # type: ignore[operator]
        if isinstance(module, nn.Embedding):
            return module
    raise OptionError(f"Expected a causal language model, but this {type(model).__name__} has no token embedding.")


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
