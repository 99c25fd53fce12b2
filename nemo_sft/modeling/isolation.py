"""The isolation check: does a model give each example of a pack, or of a tree, the logits that it has alone?"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.attention import attention_restored, has_packed_attention, known_boundaries, switch_attention
from nemo_sft.modeling.models import pretrained_part, text_config
from nemo_sft.modeling.probing import Probe, is_about_the_model, probing, relative_error
from nemo_sft.modeling.terms import model_inputs, on_host

_ProbeRows = Sequence[Sequence[Tensor]]
_REMEDY = (
    "Train this model on padded rows: packing=False, or PaddingCollator in place of PackingCollator. "
    "A hybrid or recurrent model may pack once its optional kernels (causal-conv1d, mamba-ssm, "
    "flash-linear-attention) are installed and it is on a GPU."
)
# Shares of a token's logits that rounding alone does not reach.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1
_TREE_REMEDY = "Leave out share_prefixes. If the model is then refused plain packs too, use packing=False."
# The probe's runs: a trunk that goes on into its first branch, a second and a third branch, and another tree.
_TRUNK = 5
_LENGTHS = (_TRUNK, 9, 7, 3, 4)
_DEPTHS = (0, _TRUNK, _TRUNK, _TRUNK + 2, 0)
# The greatest `seq_length` that each model has passed for.
_passed: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class IsolationGuard:
    """Runs the check once, ahead of a trainer's first packed batch or tree.

    Call it within the step: there the model is on its device, in its precision, and gathered if it is sharded.
    """

    def __init__(self) -> None:
        self._checked: int | None = None

    def __call__(self, model: nn.Module, batch: BatchView) -> None:
        if is_tree(batch):
            prepare_for_trees(model, batch["seq_length"])
        elif self._checked != id(model) and _is_packed(batch):
            _check_attention_chunks(model, batch["input_ids"].shape[1])
            _check_packs(model, [key for key, value in model_inputs(batch).items() if value is not None])
            # Autocast would go on using the weights that it cast while gradients were off.
            torch.clear_autocast_cache()
            self._checked = id(model)


def _is_packed(batch: BatchView) -> bool:
    """Whether a batch may hold several sequences a row. Only another collator's has both positions and a mask."""
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if positions is None or mask is None:
        return positions is not None
    if mask.shape != positions.shape:  # A mask of the user's own, which may well hold the boundaries.
        return False
    real = on_host(mask) == 1
    return bool(((on_host(positions).diff() < 0) & real[:, 1:] & real[:, :-1]).any())


def _check_attention_chunks(model: nn.Module, width: int) -> None:
    """Refuse packs wider than an attention chunk, which is too long for the probe to meet."""
    configured = next((module for module in model.modules() if hasattr(module, "config")), None)
    chunk = getattr(text_config(configured), "attention_chunk_size", None)
    if chunk and chunk < width and not compat.MASKS_FOLLOW_POSITIONS:
        raise PackingLeakError(
            f"This {type(model).__name__} cannot train on packs of {width:,}: its attention chunks would count from "
            f"the start of the pack.\nUse a seq_length of at most {chunk:,}, or packing=False. "
            + " ".join(compat.UPGRADE_ADVICE)
        )


def check_isolation(model: nn.Module) -> None:
    """Raise `PackingLeakError` unless each sequence of a packed batch gets the logits that it has alone.

    The model runs on a few dozen tokens, where it is and as it is. Its weights, gradients and modes, and the random
    state, stay as they were. Every rank of a sharded model must make the call.

    >>> check_isolation(model)  # Once, before a stock Trainer or your own loop trains on packs.
    """
    _check_packs(model, None)


def _check_packs(model: nn.Module, batch_keys: Collection[str] | None) -> None:
    """As `check_isolation`, for batches that hold `batch_keys`, as another collator's may."""
    with probing(model) as probe:
        probe.batch_keys = batch_keys
        if probe.device.type == "meta":
            raise OptionError("The model is on the meta device. Load its weights before checking isolation.")
        before, watched, after, other = (probe.tokens(length) for length in (6, 7, 3, 14))
        alone = _logits_alone(probe, watched)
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


def _logits_alone(probe: Probe, sequence: Tensor) -> Tensor:
    logits = probe.alone(sequence)
    if not logits.amax(-1).isfinite().all():
        raise ValueError("Isolation cannot be measured: the model's logits are not finite. Check its weights.")
    return logits


def _accepts(probe: Probe, rows: _ProbeRows) -> bool:
    """Whether the model takes several rows. A kernel that takes only one says so itself, which is no silent fault."""
    try:
        probe.packed(rows)
    except (ValueError, RuntimeError, AssertionError) as error:
        if not is_about_the_model(error):
            raise
        return False
    return True


def _check_rows(probe: Probe, rows: _ProbeRows, alone: Tensor, noise: float) -> None:
    if (fault := _find_fault(probe, rows, alone, noise, watched=1)) is not None:
        raise _refusal(probe, fault if len(rows) == 1 else f"{fault}, in batches of several rows")


def _find_fault(
    probe: Probe, rows: _ProbeRows, alone: Tensor, noise: float, watched: int, ancestors: int = 0
) -> str | None:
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


def _gradient_reaches_neighbours(
    probe: Probe, rows: _ProbeRows, watched: tuple[int, slice], shared: int
) -> bool | None:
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


def _neighbours_move_activations(
    probe: Probe, rows: _ProbeRows, others: _ProbeRows, watched: tuple[int, slice]
) -> bool:
    """Whether other tokens in the other sequences change what the model computes for the watched one.

    The first activation that differs at all decides. A leak changes it outright, however little of that reaches the
    logits. Experts that get other batch sizes change only its rounding.
    """
    for first, second in zip(_activations(probe, rows, watched), _activations(probe, others, watched), strict=False):
        if not torch.equal(first, second):
            rounding = 4 * torch.finfo(torch.float16 if probe.precise else torch.bfloat16).eps
            return bool(((first - second).norm(dim=-1) > rounding * first.norm(dim=-1)).any())
    return False


def _activations(probe: Probe, rows: _ProbeRows, watched: tuple[int, slice]) -> list[Tensor]:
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


def _shape(rows: _ProbeRows) -> tuple[int, int]:
    return len(rows), max(sum(map(len, row)) for row in rows)


def _owns_its_backward_pass(model: nn.Module) -> bool:
    """FSDP1 and DeepSpeed ZeRO-3 gather weights for the trainer's backward pass only."""
    marks = ("_is_flat_param", "_fsdp_flattened", "ds_id")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def _refusal(probe: Probe, cause: str) -> PackingLeakError:
    remedies = [_REMEDY, *compat.UPGRADE_ADVICE]
    if "attention_mask" in (probe.batch_keys or ()):
        remedies = ["The batches hold an attention_mask, which overrides their boundaries. Use PackingCollator."]
    name = type(probe.model).__name__
    return PackingLeakError("\n".join([f"This {name} cannot train on packed batches: {cause}.", *remedies]))


@torch.compiler.disable
def prepare_for_trees(model: nn.Module, seq_length: int) -> None:
    """Switch to packed attention, and measure a tree against its examples. Every rank of a sharded model must call."""
    part = pretrained_part(model)
    if has_packed_attention(model) and _passed.get(part, 0) >= seq_length:
        return
    for limit, cause in _length_limits(text_config(part)):
        if seq_length > limit:
            raise _tree_refusal(model, f"{cause} beyond {limit:,} tokens", f"Use a seq_length of at most {limit:,}.")
    if (obstacle := switch_attention(model, from_any=True)) is not None:
        raise _tree_refusal(model, obstacle, *compat.UPGRADE_ADVICE)
    with probing(model, _TreeProbe) as probe:
        try:
            fault = _find_tree_fault(probe)
        except Exception as error:
            if not is_about_the_model(error):
                raise
            raise _tree_refusal(model, f"it fails on a tree ({type(error).__name__}: {error})") from error
    # Autocast would go on using the weights that it cast while gradients were off.
    torch.clear_autocast_cache()
    if fault is not None:
        raise _tree_refusal(model, fault)
    _passed[part] = seq_length


class CannotTry(Exception):
    """The model cannot be run here, even on one example: its weights are absent, or it needs another device."""


def why_no_packs(model: nn.Module, width: int | None, longest: int) -> str | None:
    """Why packs of `width` cells (None: any width), with examples of up to `longest` tokens, would be inexact."""
    _require_runnable(model)
    if (alone := most_tokens_together(model)) is not None and longest > alone[0]:
        return alone[1]
    for limit, cause in _length_limits(text_config(pretrained_part(model))):
        by_width = "place in the row" in cause or ("chunks" in cause and not compat.MASKS_FOLLOW_POSITIONS)
        if by_width and (width is None or width > limit):
            return f"{cause} beyond {limit:,} tokens"
    try:
        check_isolation(model)
    except PackingLeakError as error:
        return _cause(error)
    return None


def why_no_trees(model: nn.Module, width: int | None, longest: int) -> str | None:
    """As `why_no_packs`, for trees. The model keeps the attention that it has."""
    _require_runnable(model)
    try:
        with attention_restored(model):
            prepare_for_trees(model, max(width or 0, longest))
    except PackingLeakError as error:
        return _cause(error)
    return None


def most_tokens_together(model: nn.Module) -> tuple[int, str] | None:
    """The length beyond which an example is exact only alone in a batch and unpadded, with the cause."""
    limits = [each for each in _length_limits(text_config(pretrained_part(model))) if "rotary" in each[1]]
    return min(((limit, f"{cause} beyond {limit:,} tokens") for limit, cause in limits), default=None)


def _cause(error: PackingLeakError) -> str:
    return str(error).partition("\n")[0].partition(": ")[2].removesuffix(".")


def _require_runnable(model: nn.Module) -> None:
    with probing(model) as probe:
        if probe.device.type == "meta":
            raise CannotTry("its weights are not loaded")
        try:
            probe.alone(probe.tokens(2))
        except Exception as error:
            raise CannotTry(f"{type(error).__name__}: {error}") from error


class _TreeProbe(Probe):
    def packed(self, rows: _ProbeRows) -> Tensor:
        depths = torch.cat([torch.arange(length) + depth for length, depth in zip(_LENGTHS, _DEPTHS, strict=True)])
        depths = depths.cpu()[None]
        batch = {"tree_ids": torch.cat([*rows[0]])[None], "tree_depths": depths}
        with known_boundaries(batch):
            return self.logits(model_inputs(batch))


def _find_tree_fault(probe: Probe) -> str | None:
    trunk, first, second, *_ = row = [probe.tokens(length) for length in _LENGTHS]
    # Nothing lies between the trunk and its first branch, so these should differ by rounding only.
    leading = _logits_alone(probe, torch.cat([trunk, first]))
    noise = relative_error(probe.packed([row])[0, : len(leading)], leading).median().item()
    alone = _logits_alone(probe, torch.cat([trunk, second]))[_TRUNK:]
    return _find_fault(probe, [row], alone, noise, watched=2, ancestors=1)


def _length_limits(config: object) -> Iterator[tuple[int, str]]:
    """The lengths beyond which the model treats a tree wrongly, each with its cause. The probe is too short to tell."""
    if chunk := getattr(config, "attention_chunk_size", None):
        yield chunk, "its attention works in chunks"
    if getattr(config, "attn_temperature_tuning", False) and (floor := getattr(config, "floor_scale", None)):
        yield int(floor) - 1, "its attention is scaled by a token's place in the row"
    for rotary in compat.rotary_settings(config):
        if (limit := compat.rescaled_beyond(config, rotary)) is not None:
            yield limit, "its rotary embedding changes with a batch's longest sequence"


def _tree_refusal(model: nn.Module, cause: str, *remedies: str) -> PackingLeakError:
    name = type(pretrained_part(model) or model).__name__
    return PackingLeakError("\n".join([f"This {name} cannot share prefixes: {cause}.", _TREE_REMEDY, *remedies]))
