"""Every option of the table, against every kind of input, in both trainers: it is applied, or it is refused by name.

An option counts as applied only if the batches differ from those without it. A new option fails until it has a case.
"""

import copy
import json
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import openpyxl
import pytest
from datasets import Dataset, concatenate_datasets

from nemo_sft import (
    Mixture,
    PackedTrainer,
    PromptCompletionSFTPreprocessingConfig,
    SFTDataError,
    SFTDataModule,
    make_preference_dataset,
    make_sft_dataset,
)
from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import TABLE, Stage
from tests.training import runs, toy

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH = 32
TEMPLATE = (
    "{{ mark | default('w3') }} {{ strftime_now('w1%d') }} {% for tool in tools or [] %}"
    "{% for name in tool.function.parameters.properties %}{{ name }} {% endfor %}{% endfor %}"
    "{% for m in messages %}{{ {'system': 'w4', 'user': 'w5', 'assistant': 'w6'}[m.role] }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}w6 {% endif %}"
)
OTHER_TEMPLATE = TEMPLATE.replace("w5", "w7")


@cache
def tokenizer():
    made = copy.deepcopy(toy.tokenizer())
    made.chat_template = TEMPLATE
    return made


def chat(*texts, roles=("user", "assistant") * 2):
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def token_row(prompt, reply, after=()):
    return {"input_ids": [*prompt, *reply, *after], "labels": [-100] * len(prompt) + reply + [-100] * len(after)}


def token_pair(prompt, chosen, rejected):
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def with_tool(argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return chat("w10", "w11") | {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


# In each, the last row repeats the first, and token 20 is trained.
CHATS = [chat(f"w{number} w10 w11", "w20 w21 w22 w23") for number in (30, 31, 32, 30)]
TOKENS = [token_row([number, 10, 11], [20, 21, 22, 23, 2], [12]) for number in (40, 41, 42, 40)]
PAIRS = [token_pair([number, 10], [20, 21, 22, 23, 24, 2], [25, 26, 2]) for number in (50, 51, 52, 50)]
STRINGS = [{"prompt": "w10 w11", "completion": " w20"}]


def jsonl(folder, rows, encoding="utf-8"):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding)
    return str(path)


def parquet(folder, rows):
    rows.to_parquet(path := str(folder / "rows.parquet"))
    return path


def workbook(folder, _):
    book = openpyxl.Workbook()
    for sheet, reply in ((book.active, "w20"), (book.create_sheet("Second"), "w21")):
        sheet.append(["prompt", "completion"])
        sheet.append(["w10", reply])
    book.save(path := str(folder / "rows.xlsx"))
    return path


def text_file(folder, _):
    (path := folder / "rows.txt").write_text("w10 w11\nw12 w13\n")
    return str(path)


def ebcdic_text(folder, _):
    (path := folder / "rows.txt").write_text("w10 w11\nw12 w13\n", "cp037")
    return str(path)


def pickled_packs(folder, _):
    pack = {"input_ids": [10, 11, 12, 13], "loss_mask": [0, 1, 1, 0], "seq_start_id": [0]}
    np.save(path := str(folder / "rows.npy"), np.array([pack], object))
    return path


def two_files(folder, rows):
    return toy.write_files(folder / "files", rows, [1, 3])


KINDS = ("rows", "file", "prepared", "tokens", "stream", "pairs", "mixture")
# The mixture holds the file and the prepared dataset.
KINDS_OF_STAGE = {
    Stage.FILES: {"file", "mixture"},
    Stage.ROWS: set(KINDS),
    Stage.TEXT: {"rows", "file", "mixture"},
    Stage.EXAMPLES: set(KINDS),
    Stage.OUTPUT: set(),
    Stage.RUNNING: set(KINDS),
}


class Case(NamedTuple):
    """A value, and data on which it shows."""

    value: Any
    rows: Any = CHATS
    file: Callable = jsonl
    tokens: list = TOKENS
    pairs: list = PAIRS
    # Options that both the run with the value and the run without it have.
    beside: dict = {}  # noqa: RUF012
    # The exceptions to the stage's rule. `unseen` kinds take the option, and give the same batches.
    refused: tuple = ()
    applied: tuple = ()
    unseen: tuple = ()


SERVED = ("prepared", "tokens", "pairs")
LONG = {
    "rows": [*CHATS, chat("w10", "w20 " * WIDTH)],
    "tokens": [*TOKENS, token_row([10], [20] * WIDTH)],
    "pairs": [*PAIRS, token_pair([10], [20] * WIDTH, [21])],
}
CASES = {
    "encoding": Case("cp037", file=ebcdic_text),
    "sheet": Case("Second", file=workbook),
    "sample_by": Case("document", file=text_file),
    "allow_pickle": Case(True, file=pickled_packs),
    # These two are for the hub.
    "revision": Case("main", refused=KINDS),
    "token": Case("made-up", refused=KINDS),
    "data_files": Case("00.jsonl", file=two_files),
    "limit": Case(2),
    "split": Case("train[1:3]"),
    "transform": Case(lambda row: [row, row]),
    "ignore": Case(
        ["weight"],
        rows=[row | {"weight": 2} for row in CHATS],
        tokens=[row | {"weight": 2} for row in TOKENS],
        pairs=[row | {"weight": 2} for row in PAIRS],
    ),
    "dedupe": Case(True, refused=("stream",)),
    "mask_alignment": Case(
        "shifted",
        tokens=[{"input_ids": [10, 11, 12, 13], "loss_mask": [0, 1, 1, 0]}],
        refused=("rows", "file", "stream", "pairs"),
    ),
    "on_invalid": Case(
        "drop",
        rows=[*CHATS, chat("w10", "w11", roles=("user", "gardener"))],
        tokens=[*TOKENS, {"input_ids": [10, 11], "labels": [11]}],
        pairs=[*PAIRS, token_pair([10], [-7], [21])],
    ),
    "on_unsupervised": Case(
        "drop",
        rows=[*CHATS, chat("w10")],
        tokens=[*TOKENS, token_row([10, 11], [])],
        pairs=[*PAIRS, token_pair([10], [], [21])],
    ),
    "columns": Case({"prompt": "x", "completion": "y"}, rows=[{"x": "w10", "y": "w20"}]),
    "roles": Case({"gardener": "assistant"}, rows=[chat("w10", "w11", roles=("user", "gardener"))]),
    "system": Case("w12"),
    "preference": Case("chosen", rows=[{"prompt": "w10", "chosen": "w20", "rejected": "w21"}]),
    "arrow_tools": Case("clean", rows=Dataset.from_list([with_tool("w12"), with_tool("w13")]), file=parquet),
    "allow_late_system": Case(True, rows=[chat("w10", "w11", "w20", roles=("user", "system", "assistant"))]),
    "chat": Case(False, rows=STRINGS),
    "chat_template": Case(OTHER_TEMPLATE, unseen=SERVED),
    "chat_template_kwargs": Case({"mark": "w8"}, unseen=SERVED),
    "template_date": Case("2026-01-15", beside={"template_date": "2026-01-16"}),
    "loss_on": Case("full", tokens=[{"input_ids": [10, 11, 12]}], applied=("tokens", "prepared")),
    "history": Case("rounds", rows=[chat("w10", "w20", "w11", "w21")]),
    "special_tokens_in_text": Case("keep", rows=[chat("w10 </s> w11", "w20")]),
    # These three need a processor. tests/images has them applied.
    "image_root": Case(".", refused=KINDS),
    "allow_image_urls": Case(True, refused=KINDS),
    "max_image_pixels": Case(1000, refused=KINDS),
    "preprocessing": Case(PromptCompletionSFTPreprocessingConfig(add_bos=True), rows=STRINGS),
    "start_of_turn_token": Case("w6"),
    "overflow": Case("drop", **LONG),
    "seq_length": Case(6, rows=[{"text": "w10 " * 9}], beside={"overflow": "truncate"}),
    "skipped_tokens": Case([20]),
    "prompt_weight": Case(0.5, refused=("pairs",)),
    "weigh_by": Case("example", refused=("pairs",)),
    # An untrained last token gets a cell.
    "shift_labels": Case(
        False,
        rows=[{"messages": [*CHATS[0]["messages"], {"role": "assistant", "content": "w24", "weight": 0}]}],
        applied=("rows", "file", "prepared", "tokens", "mixture"),
    ),
    "pad": Case(True),
    "keep_columns": Case(["id"]),
    "cache_dir": Case("cache", unseen=KINDS),
    "num_proc": Case(1, unseen=KINDS),
    "ray": Case(None, unseen=KINDS),
    "fast": Case(False, unseen=KINDS),
    "progress": Case(False, unseen=KINDS),
    "streaming": Case(True, refused=("prepared", "pairs"), applied=("mixture",), unseen=("stream",)),
}


def source_of(kind, case, folder):
    if kind == "mixture":
        return Mixture([source_of(each, case, folder) for each in ("file", "prepared")])
    if kind == "file":
        return case.file(folder, case.rows)
    if kind == "stream":
        return make_sft_dataset(case.rows, tokenizer(), streaming=True)
    # A factory would refuse the odd rows of a case, or settle them.
    if kind == "prepared":
        return make_sft_dataset(case.tokens, tokenizer()) if case.tokens == TOKENS else Dataset.from_list(case.tokens)
    if kind == "pairs":
        return make_preference_dataset(PAIRS, tokenizer()) if case.pairs == PAIRS else case.pairs
    return case.rows if kind == "rows" else case.tokens


def datamodule_loader(train, val=None, **options):
    data = SFTDataModule(train, val, tokenizer=tokenizer(), seq_length=WIDTH, **options)
    data.setup("fit")
    return data.train_dataloader()


@pytest.fixture(scope="module")
def packed_trainer(tmp_path_factory):
    model, arguments = toy.model(), runs.training_arguments(tmp_path_factory.mktemp("output"), data_seed=0)
    arguments.per_device_train_batch_size = 1

    def made(train, val=None, **options):
        return PackedTrainer(model, arguments, None, train, val, tokenizer(), seq_length=WIDTH, **options)

    return made


@pytest.fixture(scope="module")
def loaders(packed_trainer):
    """For each trainer, a function from its splits and options to its training loader."""
    return datamodule_loader, lambda *splits, **options: packed_trainer(*splits, **options).get_train_dataloader()


def batches(loader):
    keys = ("input_ids", "labels", "position_ids", "loss_weights")
    # A batch with weights withholds its labels.
    readable = ({**batch, "labels": batch.get("weighted_labels", batch["labels"])} for batch in loader)
    return [{key: batch[key].tolist() for key in keys if key in batch} for batch in readable]


def shown(loader):
    return {"batches": batches(loader), "has a length": loader.has_length}


def examples_in(loader):
    return sum(int(((batch["position_ids"] == 1) & (batch["input_ids"] > 0)).sum()) for batch in loader)


def test_the_cases_are_the_tables_options():
    assert CASES.keys() == TABLE.keys()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("option", TABLE)
def test_an_option_is_applied_or_refused(option, kind, loaders, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    case = CASES[option]
    source = source_of(kind, case, tmp_path)
    given = case.beside | {option: request.getfixturevalue("ray_cluster") if option == "ray" else case.value}

    def as_own(options):
        if kind == "mixture":
            return Mixture([{"source": each.source, **options} for each in source.parts.values()])
        return {"source": source, **options}

    # A trainer's own seq_length is the width of a pack, and PackedTrainer takes no pairs.
    trainers = loaders[:1] if kind == "pairs" else loaders
    ways = [lambda load=load: load(source, **given) for load in trainers if option != "seq_length"]
    if kind != "mixture" or option == "seq_length":
        ways += [lambda load=load: load(as_own(given)) for load in (trainers if not ways else trainers[:1])]

    taken = KINDS_OF_STAGE[TABLE[option].stage] | {*case.applied, *case.unseen}
    if kind not in taken - set(case.refused):
        for way in ways:
            with pytest.raises(OptionError, match=option):
                batches(way())
        return
    try:
        without = shown(datamodule_loader(source, **case.beside))
    except SFTDataError:
        without = None
    first, *others = (shown(way()) for way in ways)
    assert first["batches"]
    assert all(other == first for other in others)
    assert (first == without) == (kind in case.unseen)


@pytest.mark.parametrize("kind", KINDS)
def test_an_option_at_its_default_is_never_refused(kind, loaders, tmp_path):
    source = source_of(kind, Case(None), tmp_path)
    defaults = {name: option.default for name, option in TABLE.items() if name != "seq_length"}
    for load in loaders[:1] if kind == "pairs" else loaders:
        assert batches(load(source, **defaults)) == batches(load(source))


@pytest.mark.parametrize("more", [{}, {"on_invalid": "error"}])
def test_prepared_rows_are_deduplicated(loaders, more):
    rows = make_sft_dataset(TOKENS[:1] * 10, tokenizer())
    assert [examples_in(load(rows, dedupe=True, **more)) for load in loaders] == [1, 1]


@pytest.mark.parametrize(
    "options",
    [{"limit": 2}, {"split": "train[1:3]"}, {"skipped_tokens": [20]}, {"limit": 3, "prompt_weight": 0.5}],
    ids=str,
)
def test_a_ready_stream_gives_the_batches_of_one_made_with_the_options(loaders, options):
    def stream(**own):
        return make_sft_dataset(CHATS, tokenizer(), streaming=True, **own)

    for load in loaders:
        assert batches(load(stream(), **options)) == batches(load(stream(**options)))


def test_a_ready_stream_keeps_its_own_choices():
    stream = make_sft_dataset(CHATS, tokenizer(), streaming=True, skipped_tokens=[21], limit=2)
    loader = datamodule_loader(stream, skipped_tokens=[20], limit=3)
    assert examples_in(loader) == 2
    assert {label for batch in loader for label in batch["labels"].flatten().tolist()} == {-100, 22, 23, 2}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_of_token_ids_takes_no_option_for_text(loaders, tmp_path, streaming):
    path = jsonl(tmp_path, TOKENS)
    for load in loaders:
        with pytest.raises(OptionError, match="system"):
            load(path, system="w12", streaming=streaming)
        with pytest.raises(OptionError, match="system"):
            load({"source": path, "system": "w12"}, CHATS, streaming=streaming)
        assert batches(load(path, CHATS, system="w12", streaming=streaming)) == batches(load(path, streaming=streaming))


def test_an_option_for_all_sources_goes_to_those_that_it_applies_to(loaders, tmp_path):
    text, tokens = jsonl(tmp_path, CHATS, "utf-16"), make_sft_dataset(TOKENS, tokenizer())
    options = {"system": "w12", "encoding": "utf-16"}
    for load in loaders:
        expected = batches(load(Mixture([make_sft_dataset(text, tokenizer(), **options), tokens])))
        assert batches(load(Mixture([text, tokens]), **options)) == expected
        assert batches(load(tokens, text, **options)) == batches(load(tokens))
        with pytest.raises(OptionError, match="system does not apply: 'tokens' is tokenised already"):
            load(Mixture({"text": text, "tokens": {"source": tokens, "system": "w12"}}))


def test_a_streams_checkpoint_holds_the_options_that_only_another_source_takes(tmp_path):
    """Earlier releases gave them to every source, and their checkpoints must still resume."""
    sources = (TOKENS, jsonl(tmp_path, TOKENS))
    given = {"system": "w12", "overflow": "error", "streaming": True}
    settings = [datamodule_loader(source, CHATS, **given).state_dict()["settings"] for source in sources]
    text = datamodule_loader(CHATS, **given).state_dict()["settings"]
    key = "tokenizer and options fingerprint"
    assert [each[key] for each in settings] == [text[key]] * 2


def test_joined_datasets_take_options_too(loaders):
    rows = concatenate_datasets([make_sft_dataset(TOKENS, tokenizer())] * 2)
    assert [examples_in(load(rows, dedupe=True)) for load in loaders] == [3, 3]


@pytest.mark.parametrize("kind", ["prepared", "tokens"])
def test_the_template_given_with_token_ids_is_saved(packed_trainer, kind, tmp_path):
    packed_trainer(source_of(kind, Case(None), tmp_path), chat_template=OTHER_TEMPLATE).save_model(tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == OTHER_TEMPLATE


def test_labels_are_shifted_by_the_layout_alone(loaders):
    for load in loaders:
        assert batches(load(CHATS, shift_labels=True)) == batches(load(CHATS))


def test_the_packed_trainer_refuses_pairs(packed_trainer):
    with pytest.raises(OptionError, match="preference pairs"):
        packed_trainer(make_preference_dataset(PAIRS, tokenizer()), limit=2)
