"""Running a user's model on a few made-up tokens, and leaving no trace."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import Batch, HuggingFaceLayout
from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Examples
from nemo_sft.modeling.limits import config_of
from nemo_sft.modeling.quantised import tokens_rounded_apart

_HALF = (torch.float16, torch.bfloat16)
KERNEL_FAULT = (
    "The kernel of packed attention failed; the model and the data are not at fault. To train without it, pass "
    "packed_attention=False, or leave out use_packed_attention."
)


def is_about_the_model(error: Exception) -> bool:
    """Whether an error on a packed batch says that the model cannot take one, and not that the machinery failed."""
    on_device = isinstance(error, torch.OutOfMemoryError) or str(error).startswith(("CUDA error", "HIP error"))
    return not on_device and KERNEL_FAULT not in getattr(error, "__notes__", ())


class Probe:
    """A model's logits for small batches. Use it within `probing`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # Set where the batches in training hold other keys than the packed "hf" layout's.
        self.batch_keys: Collection[str] | None = None
        self.embedding = _input_embedding(model)
        weight = next(self.embedding.parameters(), None)
        self.device = (next(model.parameters()) if weight is None else weight).device
        self._generator = torch.Generator().manual_seed(0)

    @property
    def precise(self) -> bool:
        """Whether arithmetic is true float32. Accelerators may round float32 products to 10 bits."""
        halved = torch.is_autocast_enabled("cpu") or any(
            weight.dtype in (*_HALF, torch.int8) for weight in self.model.parameters()
        )
        # Accelerate turns autocast on inside `forward`, and marks the model so.
        return self.device.type == "cpu" and not halved and not hasattr(self.model, "_original_forward")

    def tokens(self, length: int) -> Tensor:
        """Ids from the middle of the vocabulary, away from the control tokens at either end."""
        size = max(getattr(module, "num_embeddings", 0) for module in self.embedding.modules())
        return torch.randint(size // 4, size // 2 + 1, (length,), generator=self._generator, device="cpu")

    def alone(self, sequence: Tensor) -> Tensor:
        return self.logits({"input_ids": sequence[None], "use_cache": False})[0]

    def packed(self, rows: Sequence[Sequence[Tensor]]) -> Tensor:
        batch = packed_inputs(rows)
        if self.batch_keys is not None:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            batch = {key: value for key, value in batch.items() if key in self.batch_keys}
        return self.logits(batch)

    def logits(self, batch: Batch) -> Tensor:
        output = self.model(**{key: _to(value, self.device) for key, value in batch.items()})
        logits = output.logits if hasattr(output, "logits") else output[0] if isinstance(output, tuple) else output
        # Prompt tuning puts its virtual tokens first.
        return logits[:, -batch["input_ids"].shape[1] :].float()


def packed_inputs(rows: Sequence[Sequence[Tensor]]) -> Batch:
    """The model inputs that the collators make of these rows of sequences. Shorter rows are padded."""
    sequences = [sequence.numpy() for row in rows for sequence in row]
    ids = np.concatenate(sequences).astype(np.int32)
    examples = Examples(ids, np.zeros(len(ids), bool), offsets_of(list(map(len, sequences))))
    batch = HuggingFaceLayout(pad_id=0).packed(examples, offsets_of(list(map(len, rows))), None)
    del batch["labels"]
    return batch


def relative_error(logits: Tensor, reference: Tensor) -> Tensor:
    """For each token, how far its logits are from the reference's, as a share of their size."""
    # Some models rule tokens out with huge negative logits, which would hide everything else.
    live = reference > -1e4
    difference, size = (torch.where(live, each.detach(), 0).norm(dim=-1) for each in (logits - reference, reference))
    return difference / size.clamp_min(torch.finfo(size.dtype).tiny)


@contextmanager
def probing(model: nn.Module, kind: type[Probe] = Probe) -> Iterator[Any]:
    """Evaluation mode without gradients; modes, random state and sharding are put back afterwards."""
    probe = kind(_unwrapped(model))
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
            _gathered(probe.model),
            tokens_rounded_apart(probe.model),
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


def layer_lists(model: nn.Module) -> Iterator[nn.ModuleList]:
    """The model's outermost lists of modules, among which is that of its layers."""
    for child in model.children():
        yield from [child] if isinstance(child, nn.ModuleList) else layer_lists(child)


@contextmanager
def fewer_layers(probe: Probe) -> Iterator[None]:
    """Leave out the last layers, as long as each is of a kind that comes earlier too. Most models keep one.

    A sharded model stays whole, since its wrapper fetches weights in the order of the previous pass.
    """
    config = config_of(probe.model)
    lists = [each for each in layer_lists(probe.model) if len(each) == getattr(config, "num_hidden_layers", None)]
    with ExitStack() as restore:
        types, lists = getattr(config, "layer_types", None) or (), [] if has_sharding_hooks(probe.model) else lists
        if sum(len(each) - restore.enter_context(without_repeats(probe.model, each, types)) for each in lists):
            try:
                probe.alone(probe.tokens(2))
            except Exception:  # The model counts on all its layers, or cannot run at all, as the caller will find.
                restore.close()
        yield


@contextmanager
def without_repeats(model: nn.Module, layers: nn.ModuleList, types: Sequence[str] = ()) -> Iterator[int]:
    """End a list of the model's with the last layer that is the first of its kind, and yield how many are left.

    `types` are the configuration's names for the layers' kinds.
    """
    kinds = [(types[index : index + 1], _kind(layer)) for index, layer in enumerate(layers)]
    kept = max(map(kinds.index, kinds), default=-1) + 1
    with ExitStack() as restore:
        for owner in list(model.modules()) if kept < len(layers) else ():
            for name in [name for name, child in owner.named_children() if child is layers]:
                restore.callback(owner.add_module, name, layers)
                owner.add_module(name, _FirstLayers(layers, kept))
        yield kept


class _FirstLayers(nn.ModuleList):
    """A list that seems to end early, while all its layers are still its children.

    transformers hooks a model's layers only once, when hidden states or router logits are first asked for. A layer that
    was missing then would be missing from them ever after.
    """

    def __init__(self, layers: nn.ModuleList, count: int) -> None:
        super().__init__()
        self._modules, self._first = layers._modules, list(layers)[:count]

    def __len__(self) -> int:
        return len(self._first)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._first)

    def __getitem__(self, index: Any) -> Any:
        return self._first[index]


def _kind(layer: nn.Module) -> list[object]:
    """What tells a layer from another, apart from its weights and its number."""
    return [
        (
            type(module),
            len(module._forward_hooks) + len(module._forward_pre_hooks) + ("forward" in vars(module)),
            {
                name: value
                for name, value in vars(module).items()
                if isinstance(value, bool | str | None) or (isinstance(value, int) and not _is_a_number(name))
            },
        )
        for module in layer.modules()
    ]


def _is_a_number(attribute: str) -> bool:
    return "layer" in attribute or attribute.endswith("_id")


def has_sharding_hooks(model: nn.Module) -> bool:
    """Whether FSDP or a ZeRO-3 engine gathers the model's weights as it runs."""
    marks = ("reshard", "_fsdp_wrapped_module", "ds_grads_remaining")
    return any(
        type(module._parameters).__name__ == "ZeROOrderedDict" or any(hasattr(module, mark) for mark in marks)
        for module in model.modules()
    )


@contextmanager
def _gathered(model: nn.Module) -> Iterator[None]:
    """Gather what `zero.Init` has partitioned before an engine exists: each layer as it runs, the rest throughout."""
    partitioned = [weight for weight in model.parameters() if hasattr(weight, "ds_id") and not weight.numel()]
    layers = [layer for each in layer_lists(model) for layer in each if not isinstance(layer, nn.ModuleList)]
    in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
    outside = [weight for weight in partitioned if id(weight) not in in_layers]
    if not outside or has_sharding_hooks(model):
        yield
        return
    gather = import_module("deepspeed").zero.GatheredParameters
    running = {layer: ExitStack() for layer in layers}

    def fetch(layer: nn.Module, inputs: object) -> None:
        running[layer].enter_context(gather([weight for weight in layer.parameters() if not weight.numel()]))

    with gather(outside), ExitStack() as hooks:
        for layer, gathering in running.items():
            hooks.enter_context(gathering)
            hooks.enter_context(layer.register_forward_pre_hook(fetch))
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: running[layer].close(), always_call=True))
        yield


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


def _to(value: object, device: torch.device) -> object:
    return value.to(device) if isinstance(value, Tensor) else value
