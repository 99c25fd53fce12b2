"""Measures whether sequences packed together affect each other in a model."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from itertools import accumulate

import torch
from torch import Tensor, nn

from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.probing import Probe, is_about_the_model, probing, relative_error

Rows = Sequence[Sequence[Tensor]]

_REMEDY = (
    "Train this model on padded rows: packing=False, or PaddingCollator in place of PackingCollator. "
    "A hybrid or recurrent model may pack once its optional kernels (causal-conv1d, mamba-ssm, "
    "flash-linear-attention) are installed and it is on a GPU."
)
# Shares of a token's logits that rounding alone does not reach.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


def check_isolation(model: nn.Module) -> None:
    """Raise `PackingLeakError` unless each sequence of a packed batch gets the logits that it has alone.

    The model runs on a few dozen tokens, where it is and as it is. Its weights, gradients and modes, and the random
    state, stay as they were. Every rank of a sharded model must make the call.

    >>> check_isolation(model)  # Once, before a stock Trainer or your own loop trains on packs.
    """
    check_isolation_with(model, None)


def check_isolation_with(model: nn.Module, batch_keys: Collection[str] | None) -> None:
    """As `check_isolation`, for batches that hold `batch_keys`, as another collator's may."""
    with probing(model) as probe:
        probe.batch_keys = batch_keys
        if probe.device.type == "meta":
            raise OptionError("The model is on the meta device. Load its weights before checking isolation.")
        before, watched, after, other = (probe.tokens(length) for length in (6, 7, 3, 14))
        alone = logits_alone(probe, watched)
        try:
            # With nothing before it, a sequence should differ from its solo run by rounding only.
            leading = probe.packed([[watched, before, after]])[0, : len(watched)]
        except Exception as error:
            if not is_about_the_model(error):
                raise
            cause = f"it fails on a packed batch ({type(error).__name__}: {error})"
            raise _refusal(probe, cause) from error
        noise = relative_error(leading, alone).median().item()
        row = [before, watched, after]
        _check_rows(probe, [row], alone, noise)
        # Some kernels find the boundaries in a batch's first row only. This one ends in padding, as packs do.
        rows: list[Sequence[Tensor]] = [other.split([5, 9]), row]
        if _accepts(probe, rows):
            _check_rows(probe, rows, alone, noise)


def logits_alone(probe: Probe, sequence: Tensor) -> Tensor:
    logits = probe.alone(sequence)
    if not logits.amax(-1).isfinite().all():
        raise ValueError("Isolation cannot be measured: the model's logits are not finite. Check its weights.")
    return logits


def _accepts(probe: Probe, rows: Rows) -> bool:
    """A kernel that takes one row only says so itself when given more, so that is no silent fault."""
    try:
        probe.packed(rows)
    except (ValueError, RuntimeError, AssertionError) as error:
        if not is_about_the_model(error):
            raise
        return False
    return True


def _check_rows(probe: Probe, rows: Rows, alone: Tensor, noise: float) -> None:
    if (fault := find_fault(probe, rows, alone, noise, watched=1)) is not None:
        raise _refusal(probe, fault if len(rows) == 1 else f"{fault}, in batches of several rows")


def find_fault(probe: Probe, rows: Rows, alone: Tensor, noise: float, watched: int, ancestors: int = 0) -> str | None:
    """What is wrong with the last row's sequence number `watched`, which should see that row's first `ancestors`."""
    starts = [0, *accumulate(map(len, rows[-1]))]
    cells = (-1, slice(starts[watched], starts[watched + 1]))
    leaks = _gradient_reaches_neighbours(probe, rows, cells, starts[ancestors])
    if leaks is None:
        others = [[probe.tokens(len(sequence)) for sequence in row] for row in rows]
        for kept in (*range(ancestors), watched):
            others[-1][kept] = rows[-1][kept]
        leaks = _neighbours_move_activations(probe, rows, others, cells)
    if leaks:
        return "a sequence's logits depend on the other sequences in its pack"
    # Gradients do not show ignored positions, nor a path that cannot be differentiated.
    error = relative_error(probe.packed(rows)[cells], alone)
    if probe.precise:
        moved, limit = error.max(), _FLOAT32_TOLERANCE
    else:
        # Rounding can send a token to another expert, so single tokens prove nothing.
        moved, limit = error.median(), _HALF_TOLERANCE + min(4 * noise, 2 * _HALF_TOLERANCE)
    return None if moved <= limit else f"packing a sequence moves its logits by {moved:.1%}"


def _gradient_reaches_neighbours(probe: Probe, rows: Rows, watched: tuple[int, slice], shared: int) -> bool | None:
    """Whether any gradient flows from the watched logits to another sequence's embeddings; None if unmeasurable.

    Under isolation it is exactly zero in any precision, and a leak far too weak to move a bf16 logit still shows.
    """
    if _owns_its_backward_pass(probe.model):
        return None
    shape = _shape(rows)
    embeddings: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.shape[:2] != shape:
            return output
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with probe.embedding.register_forward_hook(watch), torch.enable_grad():
        try:
            logits = probe.packed(rows)[watched]
            if not (embeddings and logits.requires_grad):
                return None
            gradients = torch.autograd.grad(logits, embeddings, torch.randn_like(logits), materialize_grads=True)
        except NotImplementedError:  # A kernel with no backward pass on this device.
            return None
    reached = torch.stack(gradients).abs().gt(0).any(0)
    reached[watched] = reached[-1, :shared] = False
    return bool(reached.any())


def _neighbours_move_activations(probe: Probe, rows: Rows, others: Rows, watched: tuple[int, slice]) -> bool:
    """Whether other tokens in the other sequences change what the model computes for the watched one.

    The first activation that differs at all decides. A leak changes it outright, however little of that reaches the
    logits. Experts that get other batch sizes change only its rounding.
    """
    for first, second in zip(_activations(probe, rows, watched), _activations(probe, others, watched), strict=False):
        if not torch.equal(first, second):
            rounding = 4 * torch.finfo(torch.float16 if probe.precise else torch.bfloat16).eps
            return bool(((first - second).norm(dim=-1) > rounding * first.norm(dim=-1)).any())
    return False


def _activations(probe: Probe, rows: Rows, watched: tuple[int, slice]) -> list[Tensor]:
    """The watched tokens' part of each module's output, in the order computed."""
    shape, found = _shape(rows), []

    def watch(module: nn.Module, inputs: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        # A square output may be a convolution's, which has its tokens last.
        if isinstance(output, Tensor) and output.shape[:-1] == shape and output.shape[-1] != shape[1]:
            found.append(output[watched].float().clone())

    with ExitStack() as hooks:
        for module in probe.model.modules():
            hooks.enter_context(module.register_forward_hook(watch))
        logits = probe.packed(rows)
    return [*found, logits[watched]]


def _shape(rows: Rows) -> tuple[int, int]:
    return len(rows), max(sum(map(len, row)) for row in rows)


def _owns_its_backward_pass(model: nn.Module) -> bool:
    """FSDP1 and DeepSpeed ZeRO-3 gather weights for the trainer's backward pass only."""
    marks = ("_is_flat_param", "_fsdp_flattened", "ds_id")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def _refusal(probe: Probe, cause: str) -> PackingLeakError:
    remedies = [_REMEDY] if compat.MASKS_FOLLOW_POSITIONS else [_REMEDY, compat.NEWER_TRANSFORMERS]
    if "attention_mask" in (probe.batch_keys or ()):
        remedies = ["The batches hold an attention_mask, which overrides their boundaries. Use PackingCollator."]
    name = type(probe.model).__name__
    return PackingLeakError("\n".join([f"This {name} cannot train on packed batches: {cause}.", *remedies]))
