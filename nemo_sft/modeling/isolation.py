"""In which forms a model gives each example what it gets alone: in trees, in packs, in padded rows, or in none.

The verdicts join what `trials` measures with the lengths that `limits` reads. The `why_no_*` functions and
`most_tokens_together` answer before batches are planned. `IsolationGuard` answers for each batch as it comes.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.batching.layouts.huggingface import SEQUENCE_PARALLEL
from nemo_sft.batching.layouts.images import IMAGE_KEYS
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.core.options import require_count
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.modeling import compat
from nemo_sft.modeling.attention import attention_restored, has_packed_attention, switch_attention
from nemo_sft.modeling.image_trial import image_fault, suits_a_plain_call
from nemo_sft.modeling.limits import FormName, Limit, forget_earlier_lengths, length_limits, limit_broken, limit_passed
from nemo_sft.modeling.models import pretrained_part
from nemo_sft.modeling.probing import probing
from nemo_sft.modeling.terms import model_inputs, on_host
from nemo_sft.modeling.trials import CannotTry as CannotTry
from nemo_sft.modeling.trials import pack_fault, padding_fault, piece_fault, quick_trials, require_causal, tree_fault
from nemo_sft.tokenization.loading import images_of, load_tokenizer

_CHOOSE = (
    "Leave out `packing` in SFTModule or PackedTrainer, which then choose an exact way. For that, Lightning's fit must "
    "be given the DataModule, not its loader."
)
_PADDED_REMEDY = (
    f"{_CHOOSE} Elsewhere, train on padded rows: packing=False, or PaddingCollator in place of PackingCollator. "
    "A hybrid or recurrent model may pack once its optional kernels (causal-conv1d, mamba-ssm, "
    "flash-linear-attention) are installed and it is on a GPU."
)
_TREE_REMEDY = "Pass share_prefixes=False. If the model is then refused plain packs too, leave out `packing` as well."
_IMAGE_REMEDIES: dict[FormName, str] = {
    "trees": _TREE_REMEDY,
    "packs": f"{_CHOOSE} Elsewhere, call use_packed_attention(model), which some models' images need; or train on "
    "padded rows: packing=False, or PaddingCollator in place of PackingCollator.",
    "padded rows": f"{_CHOOSE} Elsewhere, give it one example a batch, with no padding.",
}
_LAID_OUT = "it lays out positions or masks by its images, and would do so for a whole row and not for each example"
_ONLY_ATTENTION = (
    "The ranks exchange tokens only in attention, so a recurrent or convolutional layer would start anew on each, "
    "whatever kernels are installed."
)
_REFUSALS: dict[FormName, str] = {
    "trees": "cannot share prefixes",
    "packs": "cannot train on packed batches",
    "padded rows": "cannot train on padded batches",
}
_passed_for_trees: WeakSet[nn.Module] = WeakSet()
_guards: "WeakKeyDictionary[nn.Module, IsolationGuard]" = WeakKeyDictionary()


def why_no_packs(
    model: nn.Module, width: int | None, longest: int, *, one_row: bool = False, packed_attention: bool = False
) -> str | None:
    """Why packs would be inexact, as a clause; or None.

    A row has `width` cells, or any number if that is None, and an example up to `longest` tokens. Some models take
    packs only if every batch has `one_row`, or only after the switch to `packed_attention`. The model stays as it was.
    Every rank of a sharded model must call. Raises `CannotTry` if the model cannot be run here.
    """
    if (limit := limit_passed(model, "packs", width, longest)) is not None:
        return limit.cause
    with attention_restored(model), quick_trials(model):
        if packed_attention:
            switch_attention(model)
        return pack_fault(model, one_row=one_row)


def why_no_trees(model: nn.Module, width: int | None, longest: int) -> str | None:
    """As `why_no_packs`, for trees. The model keeps the attention that it has."""
    if (limit := limit_passed(model, "trees", width, longest)) is not None:
        return limit.cause
    with attention_restored(model), quick_trials(model):
        return switch_attention(model, from_any=True) or tree_fault(model)


def require_pieces(model: nn.Module, *, has_images: bool, packed_attention: bool = True) -> None:
    """Refuse what one rank can tell would be inexact under `sequence_parallel`. The guard then tries the group."""
    if has_images:
        raise OptionError(
            "sequence_parallel cannot cut a row that has images, whose slots must meet their pixels on one rank. Leave "
            "it out. FSDP, gradient checkpointing and max_image_pixels save memory too."
        )
    if not packed_attention:
        raise OptionError("sequence_parallel works within packed attention. Leave out packed_attention=False.")
    if limits := length_limits(model, "trees"):
        raise _no_pieces(model, f"{limits[0].cause}, and a rank sees only its own piece")
    if (fault := why_no_trees(model, None, 0)) is not None:
        raise _no_pieces(model, fault, _ONLY_ATTENTION)


def most_tokens_together(model: nn.Module) -> tuple[int, str] | None:
    """The width beyond which a batch is exact only as one example with no padding, and the cause; or None.

    It is 0 if padded rows are never exact. A model that is not causal raises `PackingLeakError`. One that cannot be run
    here is judged by its configuration, and left to `IsolationGuard`.
    """
    with suppress(CannotTry):
        if (fault := padding_fault(model)) is not None:
            return 0, fault
    return next(((limit.tokens, limit.cause) for limit in length_limits(model, "padded rows")), None)


def why_no_images(
    model: nn.Module, form: FormName, processor: ImageProcessor, *, packed_attention: bool = False
) -> str | None:
    """Why batches of this form, which are exact for text, would be inexact with images. As `why_no_packs` otherwise."""
    with attention_restored(model):
        if packed_attention and form != "padded rows":
            with quick_trials(model):
                switch_attention(model, from_any=form == "trees")
        return image_fault(model, form, processor)


def check_isolation(model: nn.Module, seq_length: int | None = None, *, processor: Any = None) -> None:
    """Raise `PackingLeakError` unless each sequence of a packed batch gets the logits that it has alone.

    Some models keep sequences apart only up to some length. Such a model passes if `seq_length`, the most tokens that a
    row will have, is given and is within that length.

    If the data has images, pass their `processor`, or its name. Packs with images are then tried too.

    The model runs on a few made-up rows, where it is and as it is. Its weights, gradients and modes, and the random
    state, stay as they were. Every rank of a sharded model must make the call.

    >>> check_isolation(model)  # Once, before a stock Trainer or your own loop trains on packs.
    """
    with probing(model) as probe:
        if probe.device.type == "meta":
            raise OptionError("The model is on the meta device. Load its weights before checking isolation.")
    _check_packs(model, None)
    if processor is not None:
        _check_image_packs(model, processor)
    width = None if seq_length is None else require_count("seq_length", seq_length)
    for limit in length_limits(model, "packs"):
        if width is None or width > limit.tokens:
            stated = f"If no row will be longer, say so: check_isolation(model, seq_length={limit.tokens})."
            raise _refusal(model, "packs", limit.cause, _limit_remedy(limit, "packs"), stated)


class IsolationGuard:
    """Refuses any batch that would be inexact. It tries the model once, and looks at the lengths of every batch.

    Call it within the step: there the model is on its device, in its precision, and gathered if it is sharded.
    """

    def __init__(self) -> None:
        # Set on every rank where the data is known to have images, since a rank's first batch may have none.
        self.processor: ImageProcessor | None = None
        self._image_faults: dict[tuple[int, FormName], str | None] = {}
        # The fault of each model and form that has been tried. One that is raised at once is not kept.
        self._faults: dict[tuple[int, FormName], str | None] = {}
        # Each model, and the number of ranks that shared its rows.
        self._passed_in_pieces: set[tuple[int, int]] = set()

    @torch.compiler.disable
    def __call__(self, model: nn.Module, batch: BatchView) -> None:
        if SEQUENCE_PARALLEL in batch:
            self._check_pieces(model, batch)
            return
        if (form := _form_of(batch)) == "trees":
            prepare_for_trees(model, batch)
        else:
            self._check_text(model, form, batch)
        if self.processor is not None or IMAGE_KEYS in batch:
            self._check_images(model, form, batch)
        forget_earlier_lengths(model)

    def _check_pieces(self, model: nn.Module, batch: BatchView) -> None:
        key = id(model), batch[SEQUENCE_PARALLEL]
        if IMAGE_KEYS in batch or key not in self._passed_in_pieces:
            require_pieces(model, has_images=IMAGE_KEYS in batch)
            fault = switch_attention(model, from_any=True) or piece_fault(model, batch[SEQUENCE_PARALLEL])
            torch.clear_autocast_cache()
            if fault is not None:
                raise _no_pieces(model, fault, _ONLY_ATTENTION)
            self._passed_in_pieces.add(key)

    def _check_images(self, model: nn.Module, form: FormName, batch: BatchView) -> None:
        if (key := (id(model), form)) not in self._image_faults:
            if (processor := self.processor or batch[IMAGE_KEYS].processor) is None:
                raise OptionError(
                    "This batch has images, and the model cannot be checked on such without their processor. Make "
                    "the batch's collator or SFTDataModule in this process too, and keep it."
                )
            self._image_faults[key] = image_fault(model, form, processor)
        if (fault := self._image_faults[key]) is None:
            return
        if IMAGE_KEYS in batch or ("pixel_values" in batch and (form != "padded rows" or not _is_one_example(batch))):
            raise _refusal(model, form, fault, _IMAGE_REMEDIES[form])

    def _check_text(self, model: nn.Module, form: FormName, batch: BatchView) -> None:
        if (key := (id(model), form)) not in self._faults:
            self._faults[key] = self._try(model, form, batch)
            # Autocast would go on using the weights that it cast while gradients were off.
            torch.clear_autocast_cache()
        require_within_limits(model, batch)
        if (fault := self._faults[key]) is not None and not _is_one_example(batch):
            raise _refusal(model, form, fault, f"{_CHOOSE} Elsewhere, give it one example a batch, with no padding.")

    @staticmethod
    def _try(model: nn.Module, form: FormName, batch: BatchView) -> str | None:
        if form == "packs":
            _check_packs(model, [key for key, value in model_inputs(batch).items() if value is not None])
        # A module of the user's own may need more than token ids, or have no embedding to take them from.
        elif pretrained_part(model) is not None:
            with suppress(CannotTry):
                return padding_fault(model)
        return None


def guard_of(model: nn.Module) -> IsolationGuard:
    """The guard for a model that no trainer of this package holds."""
    return _guards.setdefault(model, IsolationGuard())


@torch.compiler.disable
def prepare_for_trees(model: nn.Module, batch: BatchView) -> None:
    """Switch to packed attention and try it, once; and refuse this tree if it is inexact. Every rank must call."""
    require_within_limits(model, batch)
    if has_packed_attention(model) and pretrained_part(model) in _passed_for_trees:
        return
    if (obstacle := switch_attention(model, from_any=True)) is not None:
        raise _refusal(model, "trees", obstacle, _TREE_REMEDY, *compat.UPGRADE_ADVICE)
    fault = tree_fault(model)
    # Autocast would go on using the weights that it cast while gradients were off.
    torch.clear_autocast_cache()
    if fault is not None:
        raise _refusal(model, "trees", fault, _TREE_REMEDY)
    _passed_for_trees.add(pretrained_part(model))


@torch.compiler.disable
def require_within_limits(model: nn.Module, batch: BatchView) -> None:
    """Refuse a batch whose lengths make it inexact for this model. Nothing is run, and no other rank is needed."""
    if "input_ids" in batch and (limit := limit_broken(model, form := _form_of(batch), batch)) is not None:
        raise _refusal(model, form, f"{limit.cause}, which this batch passes", _limit_remedy(limit, form))


def _form_of(batch: BatchView) -> FormName:
    return "trees" if is_tree(batch) else "packs" if _is_packed(batch) else "padded rows"


def _is_packed(batch: BatchView) -> bool:
    """Whether a batch may hold several sequences a row. Only another collator's has both positions and a mask."""
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if positions is None or mask is None:
        return positions is not None
    if mask.shape != positions.shape:  # A mask of the user's own, which may well hold the boundaries.
        return False
    real = on_host(mask) == 1
    return bool(((on_host(positions).diff() < 0) & real[:, 1:] & real[:, :-1]).any())


def _is_one_example(batch: BatchView) -> bool:
    mask = batch.get("attention_mask")
    return len(batch["input_ids"]) == 1 and (mask is None or bool(on_host(mask).all()))


def _check_packs(model: nn.Module, batch_keys: list[str] | None) -> None:
    if (fault := pack_fault(model, batch_keys)) is not None:
        remedies = [_PADDED_REMEDY, *compat.UPGRADE_ADVICE]
        if "attention_mask" in (batch_keys or ()):
            remedies = ["The batches hold an attention_mask, which overrides their boundaries. Use PackingCollator."]
        raise _refusal(model, "packs", fault, *remedies)
    require_causal(model)


def _check_image_packs(model: nn.Module, given: Any) -> None:
    """These packs go straight to the model, with nothing of `images.running`."""
    if (processor := images_of(load_tokenizer(given))) is None:
        raise OptionError(f"processor must be one for images, as AutoProcessor gives, not {given!r:.80}.")
    fault = image_fault(model, "packs", processor, afresh=True) if suits_a_plain_call(model, processor) else _LAID_OUT
    if fault is not None:
        remedy = "Train with SFTModule or PackedTrainer, which choose an exact way; or use PaddingCollator."
        raise _refusal(model, "packs", fault, remedy)


def _limit_remedy(limit: Limit, form: FormName) -> str:
    choose = _CHOOSE.replace("`packing`", "share_prefixes and `packing`") if form == "trees" else _CHOOSE
    if "padded rows" in limit.forms:
        other = "give each longer example a batch of its own, with no padding"
    else:
        other = "packing=False"
    return f"{choose} Elsewhere, use a seq_length of at most {limit.tokens:,}, or {other}."


def _no_pieces(model: nn.Module, cause: str, *more: str) -> PackingLeakError:
    name = type(pretrained_part(model) or model).__name__
    remedy = "Leave out sequence_parallel. FSDP, gradient checkpointing and a lower seq_length save memory too."
    return PackingLeakError("\n".join([f"This {name} cannot share a pack between ranks: {cause}.", *more, remedy]))


def _refusal(model: nn.Module, form: FormName, cause: str, *remedies: str) -> PackingLeakError:
    name = type(pretrained_part(model) or model).__name__
    return PackingLeakError("\n".join([f"This {name} {_REFUSALS[form]}: {cause}.", *remedies]))
