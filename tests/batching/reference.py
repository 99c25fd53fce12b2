"""Plain-Python rows and batch readers that share no code with the library."""

from itertools import pairwise
from types import SimpleNamespace

from hypothesis import strategies as st

LAYOUTS = ["hf", "nemo", "megatron", "maxtext"]


def tokens(pad=0, eos=2, unk=None):
    """All that a collator asks of a tokenizer."""
    return SimpleNamespace(pad_token_id=pad, eos_token_id=eos, unk_token_id=unk)


def row(ids, trained, shifted=True, left=0, right=0, pad=0):
    labels = [token if flag else -100 for token, flag in zip(ids, trained, strict=True)]
    ids, labels = (ids[:-1], labels[1:]) if shifted else (list(ids), labels)
    return {
        "input_ids": [pad] * left + ids + [pad] * right,
        "labels": [-100] * left + labels + [-100] * right,
        "attention_mask": [0] * left + [1] * len(ids) + [0] * right,
    }


@st.composite
def sequences(draw, longest=12):
    """Ids and flags with at least one target. The vocabulary is small, so pad ids turn up as real tokens."""
    ids = draw(st.lists(st.integers(0, 9), min_size=2, max_size=longest))
    trained = draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids)))
    trained[draw(st.integers(1, len(ids) - 1))] = True
    return ids, trained


def predictions(examples):
    """Every (context, target) pair that the examples teach."""
    return sorted((tuple(ids[:at]), ids[at]) for ids, trained in examples for at in range(1, len(ids)) if trained[at])


def predictions_of_batch(batch, layout):
    """The same, read as each system's own model and loss read a batch."""
    batch = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}
    found = []
    for number, ids in enumerate(batch["inputs" if layout == "maxtext" else "input_ids"]):
        starts, targets = _READERS[layout](batch, number, len(ids))
        for start, end in pairwise([*starts, len(ids)]):
            found += [(tuple(ids[start : at + 1]), targets[at]) for at in range(start, end) if targets[at] != -100]
    return sorted(found)


def _hf(batch, number, width):
    positions = batch["position_ids"][number] if "position_ids" in batch else range(width)
    return [at for at in range(width) if positions[at] == 0], [*batch["labels"][number][1:], -100]


def _nemo(batch, number, width):
    spans = [span for span in batch["seq_lens_padded"][number] if span != -1000] if "seq_lens" in batch else [width]
    assert sum(spans) == width
    return [sum(spans[:index]) for index in range(len(spans))], batch["labels"][number]


def _megatron(batch, number, width):
    bounds = batch.get("cu_seqlens_q_padded", batch.get("cu_seqlens_q", [0, width]))
    bounds = bounds[number] if isinstance(bounds[0], list) else bounds
    assert bounds[-1] == width
    assert batch["loss_mask"][number] == [float(label != -100) for label in batch["labels"][number]]
    return bounds[:-1], batch["labels"][number]


def _maxtext(batch, number, width):
    segments = batch["inputs_segmentation"][number]
    counted = zip(batch["targets"][number], batch["targets_segmentation"][number], strict=True)
    starts = [at for at in range(width) if at == 0 or segments[at] != segments[at - 1]]
    return starts, [target if segment else -100 for target, segment in counted]


_READERS = {"hf": _hf, "nemo": _nemo, "megatron": _megatron, "maxtext": _maxtext}
