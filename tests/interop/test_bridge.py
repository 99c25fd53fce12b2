"""Megatron-Bridge's prompt/completion preprocessing."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, SFTDataError, make_sft_dataset, read_report, tokenize_prompt_completion_example
from nemo_sft import PromptCompletionSFTPreprocessingConfig as Config
from tests import resources

BOS, EOS, SEP = 1, 2, 3
ROW = {"prompt": "abcde", "completion": "xyz"}


class Letters:
    """The least that a tokenizer can offer. Its special ids spell ^, $ and | below."""

    bos_token_id, eos_token_id, sep_token_id = BOS, EOS, SEP

    def encode(self, text):
        return list(text.encode())


def spell(ids):
    return "".join({BOS: "^", EOS: "$", SEP: "|"}.get(token, chr(token)) for token in ids.tolist())


def tokenize(row=ROW, tokenizer=None, config=None, **arguments):
    return tokenize_prompt_completion_example(row, tokenizer or Letters(), Config(**config or {}), **arguments)


@pytest.mark.parametrize(
    ("config", "arguments", "text", "trained"),
    [
        ({}, {}, "abcdexyz$", "xyz$"),
        ({"add_bos": True, "add_sep": True}, {"prefix_token_ids": b"PQ"}, "^PQabcde|xyz$", "xyz$"),
        ({"add_sep": True, "add_eos": False}, {"sep_token_id": ord("/")}, "abcde/xyz", "xyz"),
        ({"prompt_template": "{{Q}} {prompt}?", "separator": "\n"}, {}, "{Q} abcde?\nxyz$", "\nxyz$"),
        ({"add_bos": True, "loss_mode": "full"}, {}, "^abcdexyz$", "^abcdexyz$"),
        ({"add_bos": True}, {"max_length": 8}, "^abcxyz$", "xyz$"),
        ({"add_bos": True}, {"max_length": 4}, "^xy$", "xy$"),
        ({"add_bos": True, "truncation_method": "left"}, {"max_length": 8}, "^cdexyz$", "xyz$"),
        ({"add_bos": True, "truncation_method": "left"}, {"max_length": 4}, "^yz$", "yz$"),
        ({"add_bos": True}, {"max_length": 2}, "^$", "$"),
        ({}, {"max_length": 9, "minimum_completion_length": 6}, "abxyz$", "xyz$"),
        ({}, {"max_length": 8, "prefix_token_ids": b"PQ"}, "PQabxyz$", "xyz$"),
        ({}, {"skipped_tokens": torch.tensor([ord("y"), EOS])}, "abcdexyz$", "xz"),
        ({}, {"skipped_tokens": {ord("x")}}, "abcdexyz$", "yz$"),
        ({}, {"skipped_tokens": torch.tensor([])}, "abcdexyz$", "xyz$"),
    ],
)
def test_layout_truncation_and_mask(config, arguments, text, trained):
    result = tokenize(config=config, **arguments)
    assert (spell(result.input_ids), spell(result.input_ids[result.loss_mask])) == (text, trained)


def test_the_result_names_its_pieces():
    result = tokenize(config={"add_bos": True, "add_sep": True})
    assert (spell(result.prompt_ids), spell(result.completion_ids)) == ("^abcde|", "xyz")
    assert [value.dtype for value in vars(result).values()] == [torch.int64, torch.bool, torch.int64, torch.int64]


def test_columns_and_stripping():
    row, columns = {"q": " a\n ", "a": " \tb "}, {"prompt_column": "q", "completion_column": "a"}
    assert spell(tokenize(row, config=columns).input_ids) == "a\n\tb$"
    assert spell(tokenize(row, config=columns | {"strip_whitespace": False}).input_ids) == " a\n  \tb $"
    assert spell(tokenize({"prompt": "a"}, allow_missing_completion=True).input_ids) == "a$"


@pytest.mark.parametrize("column", ["messages", "conversation", "conversations"])
@pytest.mark.parametrize("field", ["prompt", "completion"])
def test_a_text_column_may_have_a_conversation_s_name(gpt2, field, column):
    row, config = {column if key == field else key: text for key, text in ROW.items()}, {f"{field}_column": column}
    assert spell(tokenize(row, config=config).input_ids) == "abcdexyz$"
    prepared = make_sft_dataset([row], gpt2, preprocessing=Config(**config))
    assert prepared[0]["input_ids"] == [*gpt2.encode("abcde"), *gpt2.encode("xyz"), gpt2.eos_token_id]
    with pytest.raises(ValueError, match="is a conversation"):
        tokenize(row | {column: [{"role": "user", "content": "a"}]}, config=config)


def test_the_tokenizer_has_two_names():
    call = partial(tokenize_prompt_completion_example, example=ROW, preprocessing=Config())
    assert spell(call(tokenizer_or_processor=Letters()).input_ids) == "abcdexyz$"
    assert spell(call(tokenizer=Letters()).input_ids) == "abcdexyz$"
    for names in ({}, {"tokenizer": Letters(), "tokenizer_or_processor": Letters()}):
        with pytest.raises(TypeError, match="exactly one"):
            call(**names)
    with pytest.raises(TypeError, match="preprocessing must be"):
        tokenize_prompt_completion_example(ROW, Letters())


def test_a_separator_space_is_dropped_only_if_the_tokenizer_adds_its_own(gpt2, llama2):
    row = {"prompt": "Say", "completion": "hello"}
    for tokenizer in (gpt2, llama2):
        ids = tokenize(row, tokenizer, {"separator": " "}).input_ids.tolist()
        assert ids == [*tokenizer.encode("Say hello", add_special_tokens=False), tokenizer.eos_token_id]
    declared = Letters()
    declared.space_sensitive = False
    assert spell(tokenize(row, declared, {"separator": "  "}).input_ids) == "Say hello$"


def test_other_tokenizer_interfaces(gpt2):
    class Nemo:
        eos_id = EOS
        text_to_ids = Letters().encode

    class Called:
        eos_token_id = EOS

        def __call__(self, text, add_special_tokens=True):
            return {"input_ids": [BOS] * add_special_tokens + list(text.encode())}

    assert [spell(tokenize(tokenizer=kind()).input_ids) for kind in (Nemo, Called)] == ["abcdexyz$"] * 2
    ids = tokenize(tokenizer=gpt2.backend_tokenizer, config={"add_eos": False}).input_ids.tolist()
    assert ids == gpt2.encode("abcde") + gpt2.encode("xyz")


LOSSES = [
    ({"add_bos": True, "add_sep": True, "add_eos": False}, {"max_length": 2}),
    ({}, {"skipped_tokens": [*b"xyz", EOS]}),
]


@pytest.mark.parametrize(("config", "arguments"), LOSSES)
def test_the_guard(config, arguments):
    with pytest.raises(NoSupervisionError, match="supervised token"):
        tokenize(config=config, **arguments)
    assert not tokenize(ROW | {"completion": " "}, config=config, **arguments).loss_mask.any()
    everything = {"skipped_tokens": range(256)}
    assert not tokenize(config=config | {"loss_mode": "full"}, **arguments | everything).loss_mask.any()


def test_a_trained_first_token_does_not_satisfy_the_guard():
    with pytest.raises(NoSupervisionError, match="supervised token"):
        tokenize({"prompt": "", "completion": "x"}, skipped_tokens=[EOS])


@pytest.mark.parametrize(
    ("row", "arguments", "cause"),
    [
        ({"prompt": "a"}, {}, "no column 'completion'"),
        (ROW | {"completion": 7}, {}, "must contain strings"),
        ({"messages": [{"role": "user", "content": "a"}]}, {}, "is a conversation"),
        (ROW, {"max_length": 0}, "positive"),
        (ROW, {"max_length": 2, "prefix_token_ids": [7, 8]}, "too short"),
        (ROW, {"max_length": 1}, "at least two tokens"),
        (ROW, {"tokenizer": "gpt2"}, "Expected a tokenizer"),
    ],
)
def test_bad_calls(row, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tokenize(row, **arguments)


def test_a_special_token_that_the_tokenizer_lacks(gpt2):
    with pytest.raises(ValueError, match="no SEP token"):
        tokenize(tokenizer=gpt2, config={"add_sep": True})
    with pytest.raises(ValueError, match="no SEP token"):
        make_sft_dataset([ROW], gpt2, preprocessing=Config(add_sep=True), on_invalid="drop")


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"prompt_column": " "}, ValueError),
        ({"completion_column": "prompt"}, ValueError),
        ({"loss_mode": "assistant"}, ValueError),
        ({"truncation_method": "middle"}, ValueError),
        *[({"prompt_template": bad}, ValueError) for bad in ("Q:", "{prompt}{a}", "{}", "{prompt", "{prompt.x}", None)],
        ({"separator": None}, TypeError),
        ({"add_bos": 1}, TypeError),
    ],
)
def test_bad_configurations(config, error):
    with pytest.raises(error, match=next(iter(config))):
        Config(**config)


_texts = st.text("ab é\n", min_size=1, max_size=12).map("x{}y".format)


@pytest.mark.parametrize("name", ["gpt2", "llama2-chat"])
@settings(max_examples=8)
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": _texts, "completion": _texts}), min_size=1, max_size=4),
    config=st.builds(
        partial(Config, prompt_template="Q: {prompt}"),
        separator=st.sampled_from(["", " ", "\n"]),
        loss_mode=st.sampled_from(["completion", "full"]),
        add_bos=st.booleans(),
        truncation_method=st.sampled_from(["left", "right"]),
    ),
    limit=st.none() | st.integers(3, 20),
)
def test_the_factory_gives_the_same_rows(name, rows, config, limit):
    tokenizer = resources.tokenizer(name)
    dataset = make_sft_dataset(rows, tokenizer, limit, preprocessing=config)
    for source, prepared in zip(rows, dataset, strict=True):
        result = tokenize_prompt_completion_example(source, tokenizer, config, max_length=limit)
        assert prepared["input_ids"] == result.input_ids.tolist()
        assert prepared["labels"] == [-100, *result.input_ids.where(result.loss_mask, -100)[1:].tolist()]


def test_the_guard_in_the_factory(gpt2):
    rows = [{"prompt": "Say it", "completion": completion} for completion in ("yes", "", "no")]
    options = {"preprocessing": Config(add_eos=False), "skipped_tokens": gpt2.encode("no")}
    with pytest.raises(NoSupervisionError, match=r"row 2.*supervised token"):
        make_sft_dataset(rows, gpt2, **options)
    report = read_report(make_sft_dataset(rows[:2], gpt2, 2, **options))
    assert (report.rows_kept, report.rows_dropped, report.rows_truncated) == (1, 1, 1)


@pytest.mark.parametrize("skipped", ["20", ["20"], [2.9], 20])
def test_skipped_tokens_must_be_a_list_of_ids(smol, skipped):
    with pytest.raises(SFTDataError, match="list of token ids"):
        make_sft_dataset([ROW], smol, skipped_tokens=skipped)
    with pytest.raises(SFTDataError, match="list of token ids"):
        tokenize(skipped_tokens=skipped)


@pytest.mark.parametrize(
    "option", [{"loss_on": "full"}, {"columns": {"prompt": "completion"}}, {"chat": True}, {"system": "Be brief."}]
)
def test_an_option_that_the_config_would_override_is_refused(smol, option):
    with pytest.raises(SFTDataError, match="preprocessing"):
        make_sft_dataset([ROW], smol, preprocessing=Config(), **option)


def test_a_lone_surrogate_names_its_row(smol):
    with pytest.raises(SFTDataError, match=r"row 1.*surrogate"):
        make_sft_dataset([ROW, {**ROW, "prompt": "a\ud800"}], smol, preprocessing=Config())
