"""The batch formats, and the table that finds one by its name or by a batch's keys."""

from torch import Tensor

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.layouts.huggingface import HuggingFaceLayout
from nemo_sft.batching.layouts.shifted import MaxTextLayout, MegatronLayout, NemoLayout
from nemo_sft.batching.layouts.tree import TreeLayout, is_tree
from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import IGNORE, PAIRS_IN_STEP, WOULD_TRAIN_REJECTED
from nemo_sft.core.options import require_choice

__all__ = [
    "LAYOUTS",
    "Batch",
    "BatchView",
    "HuggingFaceLayout",
    "Layout",
    "TreeLayout",
    "count_targets",
    "is_tree",
    "layout_named",
    "require_hf_layout",
    "require_no_pairs",
]

# A batch with the marks of two layouts is in the later one.
_TYPES: tuple[type[Layout], ...] = (
    HuggingFaceLayout,
    NemoLayout,
    MegatronLayout,
    MaxTextLayout,
)
LAYOUTS = {kind.name: kind for kind in _TYPES}


def layout_named(name: str) -> type[Layout]:
    require_choice("layout", name, list(LAYOUTS))
    return LAYOUTS[name]


def _layout_of(batch: BatchView, planned: Layout | None) -> type[Layout]:
    """The layout whose keys the batch has. One that has lost those keys is taken to be in its loader's, `planned`."""
    if is_tree(batch):
        return TreeLayout
    marked = next((kind for kind in reversed(_TYPES) if any(key in batch for key in kind.marks)), None)
    return marked or (type(planned) if planned and _still_shifted(batch, planned) else HuggingFaceLayout)


def _still_shifted(batch: BatchView, planned: Layout) -> bool:
    """Whether a batch of the `planned` layout has shifted labels, which a program may have realigned."""
    if isinstance(planned, HuggingFaceLayout):
        return False
    labels, input_ids = batch.get("labels"), batch.get("input_ids")
    if labels is None or input_ids is None or labels.shape != input_ids.shape:
        return True
    return bool(((labels != IGNORE) & (labels != input_ids)).any())


def count_targets(batch: BatchView, planned: Layout | None = None) -> Tensor:
    """The number of targets in a batch of any layout."""
    return _layout_of(batch, planned).count_targets(batch)


def require_no_pairs(batch: BatchView) -> None:
    if PAIRS_IN_STEP in batch:
        raise OptionError(f"This batch holds preference pairs, and a loss on tokens {WOULD_TRAIN_REJECTED}")


def require_hf_layout(batch: BatchView, planned: Layout | None = None) -> None:
    """Refuse labels that a Hugging Face model would shift a second time."""
    if is_tree(batch):
        return
    if found := sorted(key for kind in _TYPES for key in kind.marks | kind.hints if key in batch):
        cause = f"has the keys {found} of another layout"
    elif planned is not None and _still_shifted(batch, planned):
        cause = f'was made with layout="{planned.name}"'
    else:
        return
    raise OptionError(f'This batch {cause}, whose labels are already shifted. A Hugging Face model needs layout="hf".')
