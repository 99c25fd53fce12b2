"""The dataset factories: thin presets over the one pipeline."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import FactoryOptions, Options, SquadOptions, lists_options, require_choice, require_count
from nemo_sft.encoding.tasks.pairs import PairTask
from nemo_sft.encoding.tasks.prompts import PromptTask
from nemo_sft.encoding.tasks.sft import SquadTask
from nemo_sft.images.stored import require_known_version
from nemo_sft.pipeline.announcements import warn_of
from nemo_sft.pipeline.first_pass import transformed_first
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.stream import Stream
from nemo_sft.sources.sources import Source, SourceInput, open_source
from nemo_sft.store.build import store_examples
from nemo_sft.store.cache import cache_root
from nemo_sft.store.description import scaling_lines, shift_record, stored_description, without_applied
from nemo_sft.store.public_rows import PairFormat, PromptFormat, RowFormat, stream_dataset
from nemo_sft.store.stored import StoredTable
from nemo_sft.tokenization.loading import TokenizerLike

if TYPE_CHECKING:
    from datasets import Dataset


@lists_options
def make_sft_dataset(
    source: SourceInput, tokenizer: TokenizerLike, seq_length: int | None = None, **options: Unpack[FactoryOptions]
) -> "Dataset":
    """Prepare conversations, prompt/completion pairs, text or token ids for training.

    `source` is a path, URL, glob or folder, a hub name, a `datasets.Dataset` or a list of dicts. `tokenizer` may be a
    name or folder to load, or a processor, with which rows may hold images. Rows hold `input_ids`, `labels`,
    `attention_mask` and `___PAD_TOKEN_IDS___`, token-aligned as Hugging Face's are: `labels[i]` is `input_ids[i]`, or
    -100. `shift_labels=True` gives NeMo's shifted rows. `seq_length` bounds an example's tokens before that shift.

    >>> dataset = make_sft_dataset([{"question": "2+2?", "answer": "4"}], tokenizer, seq_length=256)
    >>> tokenizer.decode([label for label in dataset[0]["labels"] if label != -100])
    '4<|im_end|>'
    """
    pipeline = Pipeline(tokenizer, Options(seq_length=seq_length, **without_applied(options, source)))
    return _prepare(source, pipeline, options)


@lists_options
def make_squad_dataset(
    tokenizer: TokenizerLike,
    seq_length: int | None = None,
    limit_dataset_samples: int | None = None,
    start_of_turn_token: str | None = None,
    fp8: bool = False,
    split: str = "train",
    dataset_name: SourceInput = "squad",
    *,
    padding: bool | str | None = None,
    truncation: bool | str | None = None,
    **options: Unpack[SquadOptions],
) -> "Dataset":
    """Prepare SQuAD with NeMo's prompts, training the answer only.

    Rows are shifted, as NeMo's are: `labels[i]` is the target of `input_ids[i]`. They are padded to `seq_length`,
    and a context that is too long is cut to the part around the answer.
    `padding` and `truncation` are NeMo Automodel's names for those two; `fp8` does nothing, as there.
    `dataset_name` is any source that `make_sft_dataset` takes, and the options are the same.

    >>> dataset = make_squad_dataset(tokenizer, seq_length=256, dataset_name="squad.json", split="train[:4]")
    >>> len(dataset), len(dataset[0]["input_ids"])
    (4, 256)
    """
    presets: dict[str, Any] = {"pad": True, "shift_labels": True}
    if padding is not None:
        require_choice("padding", padding, (True, False, "max_length", "longest", "do_not_pad"))
        presets["pad"] = padding == "max_length"
    if truncation is not None:
        require_choice("truncation", truncation, (True, False, "longest_first", "only_first", "do_not_truncate"))
        presets["overflow"] = "keep" if truncation in (False, "do_not_truncate") else "truncate"
    if limit_dataset_samples is not None:
        limit = require_count("limit_dataset_samples", limit_dataset_samples)
        if "[" in str(split):  # NeMo's rule.
            warn_of(f"limit_dataset_samples is ignored, since split={split!r} is already sliced.")
        else:
            presets["limit"] = limit
    for theirs, value, ours in (
        ("padding", padding, "pad"),
        ("truncation", truncation, "overflow"),
        ("limit_dataset_samples", limit_dataset_samples, "limit"),
    ):
        if value is not None and ours in options:
            raise OptionError(f"Pass either {theirs} or {ours}: they set the same thing.")
    given = {"seq_length": seq_length, "start_of_turn_token": start_of_turn_token, "split": split}
    pipeline = Pipeline(tokenizer, Options(**presets | given | options), SquadTask)
    return _prepare(dataset_name, pipeline, options)


@lists_options
def make_prompt_dataset(
    source: SourceInput, tokenizer: TokenizerLike, seq_length: int | None = None, **options: Unpack[FactoryOptions]
) -> "Dataset":
    """Prepare prompts for generation: one row of `input_ids`, `attention_mask` and `references` for each source row.

    `input_ids` are what the model is served before the row's last reply. `references` lists the row's gold answers as
    text, and is empty if it has none. `seq_length` bounds the prompt, which is cut without a look at the answer.
    Sources and options are `make_sft_dataset`'s; those that only say what is trained, such as `loss_on`, do nothing.

    >>> prompts = make_prompt_dataset([{"question": "2+2?", "answer": "4"}], tokenizer, seq_length=256)
    >>> prompts[0]["references"]
    ['4']
    """
    from nemo_sft.store.dataset_view import open_dataset

    pipeline = Pipeline(tokenizer, Options(seq_length=seq_length, **options), PromptTask)
    table = store_examples(_open(source, pipeline.options), pipeline)
    return open_dataset(table, PromptFormat.of(pipeline), source)


@lists_options
def make_preference_dataset(
    source: SourceInput, tokenizer: TokenizerLike, seq_length: int | None = None, **options: Unpack[FactoryOptions]
) -> "Dataset":
    """Prepare preference pairs: one row of `prompt_ids`, `chosen_ids` and `rejected_ids` for each source row.

    A side holds the tokens that `make_sft_dataset` would train after that prompt. `seq_length` bounds the prompt and
    one side, and a pair is kept, cut or dropped whole. Only if some side holds tokens that are not scored, such as a
    tool's result, do the rows also have `chosen_mask` and `rejected_mask`. Options are `make_sft_dataset`'s.

    >>> rows = [{"prompt": "Two and two make", "chosen": " four.", "rejected": " five."}]
    >>> tokenizer.decode(make_preference_dataset(rows, tokenizer, 512)[0]["chosen_ids"])
    ' four.<|im_end|>'
    """
    from nemo_sft.store.dataset_view import open_dataset

    table = prepare_pairs(source, tokenizer, seq_length=seq_length, **options)
    return open_dataset(table, PairFormat.for_report(table.report), source)


def prepare_pairs(source: SourceInput, tokenizer: TokenizerLike, **options: Any) -> StoredTable:
    """The examples of `make_preference_dataset`, two for each pair."""
    pipeline = Pipeline(tokenizer, Options(**options), PairTask)
    return store_examples(_open(source, pipeline.options), pipeline)


def prepare_examples(source: SourceInput, tokenizer: TokenizerLike, **options: Any) -> StoredTable | Stream:
    """As `make_sft_dataset`, for a trainer, which needs the examples and not their rows."""
    return prepare_with_rows(source, tokenizer, **options)[0]


def prepare_with_rows(
    source: SourceInput, tokenizer: TokenizerLike, **options: Any
) -> tuple[StoredTable | Stream, Source]:
    """`prepare_examples`, and the rows that they are made of, which can be read again without running a transform."""
    pipeline = Pipeline(tokenizer, Options(**options))
    opened = _open(source, pipeline.options)
    if pipeline.options.streaming:
        return Stream(opened, pipeline), opened
    opened, pipeline = transformed_first(opened, pipeline, cache_root(pipeline.options.cache_dir))
    return store_examples(opened, pipeline), opened


def _open(source: SourceInput, options: Options) -> Source:
    require_known_version(stored_description(source))
    opened = open_source(source, options)
    for notice in opened.notices:
        warn_of(notice)
    return opened


def _prepare(source: SourceInput, pipeline: Pipeline, given: Mapping[str, Any]) -> "Dataset":
    from nemo_sft.store.dataset_view import open_dataset

    opened = _open(source, pipeline.options)
    if pipeline.options.streaming:
        return stream_dataset(Stream(opened, pipeline))
    rows = RowFormat.of(pipeline)
    table = store_examples(opened, pipeline, rows)
    scaling = [] if table.weight_sums is None else scaling_lines(given, source)
    return open_dataset(table, rows, source, [shift_record(pipeline.options.shift_labels), *scaling])
