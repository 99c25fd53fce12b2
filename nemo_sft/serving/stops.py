"""Whether a model will stop where its training data's replies end."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_sft.pipeline.serving_needs import ServingNeeds

MAKE_CHAT_MODEL = "nemo_sft.make_chat_model(model, tokenizer, template)"


def id_list(ids: int | Sequence[int] | None) -> list[int]:
    """A configuration's `eos_token_id` as a list."""
    return [ids] if isinstance(ids, int) else [int(each) for each in ids or () if each is not None]


def stops_of(model: Any) -> list[int] | None:
    """The ids at which `generate` stops. None for a model that does not generate."""
    generation = getattr(model, "generation_config", None)
    return None if generation is None else id_list(generation.eos_token_id)


def stored_settings(
    name: str | os.PathLike | None, file: str, *, download: bool = True, revision: str | None = None
) -> dict[str, Any] | None:
    """A JSON file of a model's folder or hub repository, if there is one."""
    from transformers.utils import cached_file

    with suppress(OSError, ValueError):
        if name and (
            path := cached_file(os.path.expanduser(name), file, revision=revision, local_files_only=not download)
        ):
            settings = json.loads(Path(path).read_text("utf-8"))
            return settings if isinstance(settings, dict) else None
    return None


def stored_stops(name: str | os.PathLike | None) -> list[int] | None:
    """As `stops_of`, for the model of this name, without loading it."""
    settings = stored_settings(name, "generation_config.json") or stored_settings(name, "config.json")
    return None if settings is None else id_list(settings.get("eos_token_id"))


def stored_vocabulary(name: str | os.PathLike | None) -> int | None:
    """The number of embeddings of the model of this name, if its configuration is on this machine."""
    config = stored_settings(name, "config.json", download=False) or {}
    return (config.get("text_config") or config).get("vocab_size")


def trained_stops(needs: Sequence[ServingNeeds]) -> dict[int, str]:
    """The tokens that end the data's replies: the text of each, by its id."""
    return {id_: text for each in needs for text, id_ in each.stop_ids.items()}


def split_stop_problems(needs: Sequence[ServingNeeds]) -> Iterator[str]:
    for text in dict.fromkeys(text for each in needs for text in each.split_stops):
        yield (
            f"The chat template ends a reply with {text!r}, which is not one token of this tokenizer, so no "
            f"eos_token_id can stop generation there. Add it with {MAKE_CHAT_MODEL}, or use a template that ends "
            "replies with the tokenizer's EOS."
        )


def missed_stop_problem(needs: Sequence[ServingNeeds], stops: Collection[int]) -> str | None:
    """What `check` says of trained stop tokens that are not among the model's `stops`."""
    missed = {id_: text for id_, text in trained_stops(needs).items() if id_ not in stops}
    if not missed:
        return None
    named = " or ".join(f"{text!r} (id {id_})" for id_, text in missed.items())
    return (
        f"Replies are trained to end with {named}, but the model's eos_token_id is {list(stops)}. PackedTrainer and "
        "SFTModule mend that themselves, in the model and in the folder that they save. With another trainer, set "
        f"model.generation_config.eos_token_id = {[*missed, *stops]}, or it will not stop there. For a base model, "
        f"call {MAKE_CHAT_MODEL} first: it also makes the template's tokens trainable."
    )


def embeddings_problem(highest_id: int, embeddings: int) -> str:
    return (
        f"holds token id {highest_id:,}, but the model has {embeddings:,} embeddings. Use the model's own tokenizer, "
        f"or call model.resize_token_embeddings(len(tokenizer)). {MAKE_CHAT_MODEL} does that for a template's tokens."
    )
