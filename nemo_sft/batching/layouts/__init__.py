"""The batch formats, one file and one type each, and the table that finds them by name or by a batch's keys."""

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.layouts.huggingface import HuggingFaceLayout
from nemo_sft.batching.layouts.maxtext import MaxTextLayout
from nemo_sft.batching.layouts.megatron import MegatronLayout
from nemo_sft.batching.layouts.nemo import NemoLayout
from nemo_sft.core.options import require_choice

__all__ = ["LAYOUTS", "Batch", "BatchView", "HuggingFaceLayout", "Layout", "layout_named"]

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
