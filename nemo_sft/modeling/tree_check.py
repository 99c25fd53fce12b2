"""Readies a model for tree batches, once, and refuses one that would not give each example its own logits."""

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.attention import attention_restored, has_packed_attention, pretrained_part, switch_attention
from nemo_sft.modeling.isolation import Rows, find_fault, logits_alone
from nemo_sft.modeling.logits import text_config
from nemo_sft.modeling.probing import Probe, is_about_the_model, probing, relative_error
from nemo_sft.modeling.segments import known_tree

_REMEDY = "Leave out share_prefixes. If the model is then refused plain packs too, use packing=False."
# The probe's runs: a trunk that goes on into its first branch, a second and a third branch, and another tree.
_TRUNK = 5
_LENGTHS = (_TRUNK, 9, 7, 3, 4)
_DEPTHS = (0, _TRUNK, _TRUNK, _TRUNK + 2, 0)
# The greatest `seq_length` that each model has passed for.
_passed: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


@torch.compiler.disable
def prepare_for_trees(model: nn.Module, seq_length: int) -> None:
    """Switch to packed attention, and measure a tree against its examples. Every rank of a sharded model must call."""
    part = pretrained_part(model)
    if has_packed_attention(model) and _passed.get(part, 0) >= seq_length:
        return
    for limit, cause in _length_limits(text_config(part)):
        if seq_length > limit:
            raise _refusal(model, f"{cause} beyond {limit:,} tokens", f"Use a seq_length of at most {limit:,}.")
    if (obstacle := switch_attention(model, from_any=True)) is not None:
        raise _refusal(model, obstacle, *[compat.NEWER_TRANSFORMERS] * (not compat.MASKS_FOLLOW_POSITIONS))
    with probing(model, _TreeProbe) as probe:
        try:
            fault = _measure(probe)
        except Exception as error:
            if not is_about_the_model(error):
                raise
            raise _refusal(model, f"it fails on a tree ({type(error).__name__}: {error})") from error
    # Autocast would go on using the weights that it cast while gradients were off.
    torch.clear_autocast_cache()
    if fault is not None:
        raise _refusal(model, fault)
    _passed[part] = seq_length


def why_no_trees(model: nn.Module, seq_length: int) -> str | None:
    """Why `prepare_for_trees` would refuse the model, which keeps the attention that it has."""
    try:
        with attention_restored(model):
            prepare_for_trees(model, seq_length)
    except PackingLeakError as error:
        return str(error).partition("\n")[0]
    return None


class _TreeProbe(Probe):
    def packed(self, rows: Rows) -> Tensor:
        depths = torch.cat([torch.arange(length) + depth for length, depth in zip(_LENGTHS, _DEPTHS, strict=True)])
        depths = depths.cpu()[None]
        with known_tree(depths):
            return self.logits({"input_ids": torch.cat([*rows[0]])[None], "position_ids": depths, "use_cache": False})


def _measure(probe: Probe) -> str | None:
    trunk, first, second, *_ = row = [probe.tokens(length) for length in _LENGTHS]
    # Nothing lies between the trunk and its first branch, so these should differ by rounding only.
    leading = logits_alone(probe, torch.cat([trunk, first]))
    noise = relative_error(probe.packed([row])[0, : len(leading)], leading).median().item()
    alone = logits_alone(probe, torch.cat([trunk, second]))[_TRUNK:]
    return find_fault(probe, [row], alone, noise, watched=2, ancestors=1)


def _length_limits(config: object) -> Iterator[tuple[int, str]]:
    """What starts only further into a sequence than the probe goes."""
    if chunk := getattr(config, "attention_chunk_size", None):
        yield chunk, "its attention works in chunks"
    if getattr(config, "attn_temperature_tuning", False) and (floor := getattr(config, "floor_scale", None)):
        yield int(floor) - 1, "its attention is scaled by a token's place in the row"
    for rotary in compat.rotary_settings(config):
        if (limit := _rescaled_beyond(config, rotary)) is not None:
            yield limit, "its rotary embedding changes with a batch's longest sequence"


def _rescaled_beyond(config: object, rotary: Mapping[str, Any]) -> int | None:
    kind, longest = str(rotary.get("rope_type", rotary.get("type"))), getattr(config, "max_position_embeddings", 0)
    if kind == "longrope":
        name = "original_max_position_embeddings"
        return min(filter(None, [rotary.get(name), getattr(config, name, None), longest]))
    return longest if "dynamic" in kind else None


def _refusal(model: nn.Module, cause: str, *remedies: str) -> PackingLeakError:
    name = type(pretrained_part(model) or model).__name__
    return PackingLeakError("\n".join([f"This {name} cannot share prefixes: {cause}.", _REMEDY, *remedies]))
