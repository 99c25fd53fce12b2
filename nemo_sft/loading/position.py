"""How far training has come, and how that is stored in a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nemo_sft.core.errors import SFTDataError
from nemo_sft.loading.earlier_defaults import LAST_VERSION

# Version 1 has no history, and knows prepared data by a hash of every token, not of the index.
# Version 2 differs only in the defaults with which its rows were prepared.
STATE_VERSION = 3
ORDER = "order"
# In place of the digest, which version 1 lacks.
UNRECORDED_BUFFER = -1


class Position(NamedTuple):
    """The start of a global step. It counts rows, so it means the same to any number of ranks."""

    epoch: int = 0
    # Rows of this epoch already trained, by all ranks together.
    rows: int = 0
    # The step size for which this epoch's padded rows were grouped; 0 until the epoch has begun.
    group: int = 0
    # Streams only: the first chunk of the buffer that holds the next row, and the rows before that buffer.
    chunk: int = 0
    rows_before_chunk: int = 0
    # A digest of that buffer's sizes, and of its tokens if they come from a transform; 0 where there is none.
    buffer: int = 0


def dump_state(
    position: Position,
    settings: Mapping[str, Any],
    step: Mapping[str, int],
    history: list[list[int]],
) -> dict[str, Any]:
    """Plain values only, fit for JSON and for `torch.load(weights_only=True)`."""
    return {
        "version": STATE_VERSION,
        "position": position._asdict(),
        "settings": dict(settings),
        "step": dict(step),
        "history": history,
    }


def parse_state(
    state: Mapping[str, Any],
    settings_for: Callable[[int], Mapping[str, Any]],
    step: Mapping[str, int],
    advice_on_defaults: Callable[[], str],
) -> Position:
    """The saved position, provided that it still points at the same examples.

    `step` holds world_size, batch_size and accumulation. They may change when the first does, or when their product
    does not.
    """
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise SFTDataError(
            f"The checkpoint's data position has format version {state.get('version')!r}, and this release of "
            f"nemo_sft reads up to version {STATE_VERSION}. Resume with the release that wrote it."
        )
    saved, current = dict(state["settings"]), dict(settings_for(state["version"]))
    if ("share_prefixes" in saved) != ("share_prefixes" in current):
        for settings in (saved, current):
            settings.setdefault("share_prefixes", False)
            settings.pop("max_group_size", None)
    before = state["step"]
    if before["world_size"] == step["world_size"] and (
        before["batch_size"] * before["accumulation"] != step["batch_size"] * step["accumulation"]
    ):
        saved |= before
        current |= step
    differences = [
        f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}"
        for name in saved | current
        if name != ORDER and saved.get(name) != current.get(name)
    ]
    if differences:
        rows_differ = any(saved.get(name) != current.get(name) for name in saved if name.endswith("fingerprint"))
        if rows_differ and state["version"] <= LAST_VERSION:
            differences.append(advice_on_defaults())
        raise SFTDataError(
            "Cannot resume exactly, because the data or its settings differ from the checkpoint's:\n  "
            + "\n  ".join(differences)
            + "\nRestore them. If nothing has changed but nemo_sft, which now reads some of these rows differently, "
            "use the release that wrote the checkpoint. Or start a new run from its weights."
        )
    if saved[ORDER] != current[ORDER]:
        raise SFTDataError(
            "Cannot resume exactly: the data and settings are unchanged, but these releases of nemo_sft and NumPy "
            "put the examples in another order. Resume with the releases that wrote the checkpoint."
        )
    return Position(**{"buffer": UNRECORDED_BUFFER} | state["position"])
