"""A run's data, prepared before any model is loaded. Its faults then show at once, and its size sets the defaults."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from nemo_sft.batching.layouts import HuggingFaceLayout
from nemo_sft.cli.flags import with_objects
from nemo_sft.cli.train.defaults import SEED, DataSize
from nemo_sft.cli.train.settings import Settings, each_source
from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.loading.data import BUFFER_SIZE, Loop, RunData
from nemo_sft.loading.holdout import Holdout
from nemo_sft.loading.mixture import Mixture
from nemo_sft.sources.sources import has_validation_folder
from nemo_sft.sources.urls import shown_name

_BYTES_SAMPLED = 1 << 20


class Survey(NamedTuple):
    size: DataSize
    # The most tokens of an example, in the splits that do not stream.
    longest: int
    # For the examples of each source, and for a local model's weights: a `fingerprint`, and any `count`.
    fingerprints: dict[str, dict[str, Any]]
    report: str
    # The date that the chat template printed, if it prints one.
    date: str | None


def survey_data(settings: Settings, tokenizer: Any, options: dict[str, Any], *, quiet: bool) -> Survey:
    """Prepare the data as the trainer will, which then finds it in the cache."""
    given, seed = splits_of(settings), settings.get("data_seed")
    sizes = settings.get("val_size") or None, settings.get("val_groups")
    holdout = Holdout.of(*sizes, train=given["train"], val=given.get("eval"), val_name="val")
    data = RunData(
        lambda: tokenizer,
        options,
        seq_length=settings.get("seq_length"),
        packing=None,
        layout=HuggingFaceLayout.for_tokenizer(tokenizer),
        shuffle=False,
        seed=settings.get("seed", SEED) if seed is None else seed,
        buffer_size=BUFFER_SIZE,
        max_segments=None,
        share_prefixes=None,
        max_group_size=None,
        holdout=holdout,
    )
    splits = [data.split(name, split, training=name == "train") for name, split in given.items()]
    fingerprints, reports, dates, longest = _weights_fingerprint(settings["model"]), [], set(), 0
    for split, role in zip(splits, ("data", "val"), strict=False):
        with _advising(settings["model"], role):
            facts = data.facts(split, quiet=quiet)
        longest = max(longest, 0 if facts.streams else facts.longest or 0)
        sources = each_source(settings.get(role) or settings["data"])
        for (name, prepared), source in zip(split.prepared.items(), sources, strict=True):
            label = f"{role} ({_name_of(source) if len(sources) == 1 else name})"
            if (stream := facts.streams.get(name)) is not None:
                identity: dict[str, Any] = {"fingerprint": stream.source.fingerprint()}
                dates.add(stream.pipeline.date)
            else:
                identity = {"fingerprint": facts.tables[name].fingerprint, "count": len(facts.tables[name])}
                dates.add(getattr(getattr(prepared.content, "report", None), "template_date", None))
            fingerprints[f"The examples of {label}"] = identity
            reports.append(f"{label}\n{_report_of(prepared)}\n")
    if division := splits[0].division:
        reports.append("".join(f"{line}\n" for line in (division.doubt, "Held out:", *division.origins()) if line))

    facts = data.facts(splits[0], quiet=quiet)
    size = DataSize(facts.rules_and_layout(facts.plain_form)[0].capacity or 1, facts.processor is not None)
    if not facts.streams:
        tokens = sum(share.tokens or 0 for share in data.shares(splits[0], Loop(1, quiet=quiet), 0))
        size = size._replace(tokens=tokens, examples=sum(map(len, facts.tables.values())))
    dates.discard(None)
    return Survey(size, longest, fingerprints, "\n".join(reports), dates.pop() if len(dates) == 1 else None)


def _weights_fingerprint(model: str) -> dict[str, dict[str, Any]]:
    """The ends of a local model's files, which differ once it is trained anew. Hashing it all could take minutes."""
    digest = xxhash.xxh3_64()
    for path in sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            digest.update(file.read(_BYTES_SAMPLED))
            file.seek(max(path.stat().st_size - _BYTES_SAMPLED, 0))
            digest.update(file.read())
    return {"The weights of the model": {"fingerprint": digest.hexdigest()}}


def all_sources(settings: Settings) -> list[Settings]:
    return [*each_source(settings["data"]), *each_source(settings.get("val"))]


def have_validation_folders(settings: Settings) -> bool:
    """Whether each source of `val`, or else of `data`, has a validation split of its own."""
    shared = settings | ({"split": None} if settings.get("val") else {})
    sources = each_source(settings.get("val") or settings["data"])
    return all(has_validation_folder(each["source"], shared | each) for each in sources)


def _name_of(source: Settings) -> str:
    first, *more = [source["source"]] if isinstance(source["source"], str) else source["source"]
    return os.path.basename(shown_name(first).rstrip("/")) + ", ..." * bool(more)


def _report_of(prepared: Any) -> str:
    try:
        return str(prepared.report())
    except SFTDataError as error:  # Streams, and token ids from elsewhere, have none.
        return str(error)


def splits_of(settings: Settings) -> dict[str, Any]:
    """The trainer's `train` split, and any `eval` split."""
    limit = {"seq_length": settings["longest_example"]} if settings.get("longest_example") else {}

    def split(sources: Any, change: Callable[[Settings], Settings], **mixing: Any) -> Any:
        parts = [with_objects(limit | change(each)) for each in each_source(sources)]
        if len(parts) == 1:
            return parts[0]
        names = list(sources) if isinstance(sources, dict) else list(map(_name_of, parts))
        names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
        return Mixture(dict(zip(names, parts, strict=True)), **mixing)

    mixing = {
        "weights": settings.get("weights"),
        "by": settings.get("mix_by", "examples"),
        "size": settings.get("mix_size"),
    }
    splits = {"train": split(settings["data"], dict, **mixing)}
    # The shared `split` is the training data's.
    taken = {"split": settings.get("val_split")}
    if settings.get("val"):
        splits["eval"] = split(settings["val"], lambda each: taken | each)
    elif settings.get("val_split"):
        splits["eval"] = split(settings["data"], lambda each: each | taken | {"weight": None})
    return splits


@contextmanager
def _advising(model: str, role: str) -> Iterator[None]:
    try:
        yield
    except SFTDataError as error:
        reasons = {problem.reason for problem in error.problems}
        if role == "val" and len(error.problems) > 1 and reasons == {"missing_column"}:
            raise SFTDataError(
                f"The validation rows lack a column, as in {error.problems[0]}\nA loss needs answers. If this is a "
                "test set without them, give --val-size in its place, and look for leaks with `nemo-sft check --val`."
            ) from error
        if "no_chat_template" not in reasons:
            raise
        raise OptionError(
            f"The data holds conversations, and {model} has no chat template. Give --chat-template the name of a chat "
            "model to borrow from, such as this model's instruct version, or a Jinja file."
        ) from error
