"""`check` and `inspect` say what the factory does, whatever the rows and the options."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import PromptCompletionSFTPreprocessingConfig as Config
from nemo_sft import SFTDataError, check_dataset, inspect_row, make_sft_dataset, read_report
from tests.audit.rows import chat, labelled
from tests.encoding.encoded import snapshot

PAIR = {"prompt": "long " * 60, "completion": "short"}
SHIFTED = {"input_ids": [5, 6, 7], "labels": [-100, 7, 8]}
# Its one target repeats the token before, so it passes as token-aligned too.
AMBIGUOUS = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
ROWS = [
    chat("Hi", "Hello."),
    chat("Unanswered"),
    chat("long " * 60, "Cut off."),
    chat("Hi", "long " * 60),
    chat("Hi", "Hello.", "more " * 9, "More.", "Bye", "Bye."),
    chat("<|im_end|>", "Typed."),
    {"context": "far " * 30 + "here " + "away " * 30, "question": "Where?", "answers": {"text": ["here"]}},
    PAIR,
    {"text": ""},
    {"what": 1},
    SHIFTED,
    AMBIGUOUS,
    # Packs in which one sequence is sound and the other is not.
    {"input_ids": [5, 6, 7, 8], "labels": [-100, 6, -100, -100], "seq_lengths": [2, 2]},
    {"input_ids": [5] * 72, "labels": [-100, 5] * 36, "seq_lengths": [2, 70]},
]
OPTIONS = {
    "seq_length": st.sampled_from([48, 60, None]),
    "overflow": st.sampled_from([None, "fit", "truncate", "cut", "drop", "error", "keep"]),
    "on_invalid": st.sampled_from(["drop", "error"]),
    "on_unsupervised": st.sampled_from(["drop", "error"]),
    "special_tokens_in_text": st.sampled_from([None, "escape", "error"]),
    "loss_on": st.sampled_from(["assistant", "last_turn", "full"]),
    "history": st.sampled_from([None, "template", "split", "rounds"]),
    "preprocessing": st.sampled_from([None, None, None, Config(loss_mode="full", truncation_method="left")]),
}
COUNTS = ("rows_read", "rows_kept", "rows_dropped", "rows_truncated", "examples", "tokens", "supervised_tokens")


@pytest.fixture(scope="module")
def tokenizer():
    return snapshot("smol")


def test_the_verdict_the_counts_and_the_tokens_are_the_factorys(tokenizer):
    seen = Counter()

    @settings(max_examples=120)
    @given(st.lists(st.sampled_from(ROWS), min_size=1, max_size=4), st.fixed_dictionaries(OPTIONS))
    def compare(rows, options):
        options = options | {"fast": False, "shift_labels": False}
        try:
            report = check_dataset(rows, tokenizer, **options)
        except TypeError as error:
            with pytest.raises(TypeError, match=str(error).split()[0]):
                make_sft_dataset(rows, tokenizer, **options)
            return
        shown = [inspect_row(rows, tokenizer, row=number, **options) for number in range(len(rows))]
        report._repr_html_()
        refused = {p for each in report.findings if each.outcome == "refused" for p in each.problems()}
        assert refused == {row.problems[0] for row in shown if row.outcome == "refused"}
        seen.update(["ok"] * report.ok + ["refused"] * bool(refused))
        errors = {each.kind for each in report.findings if each.severity == "error"}
        # A loss that the options ask for fails the check alone.
        asked = options["overflow"] or options["preprocessing"]
        if errors - {"replies_cut_off", "lost_reasoning"} - ({"targets_cut"} if asked else set()):
            with pytest.raises(SFTDataError) as caught:
                make_sft_dataset(rows, tokenizer, **options)
            assert not refused or refused == set(caught.value.problems)
            return
        dataset = make_sft_dataset(rows, tokenizer, **options)
        expected = read_report(dataset)
        assert [getattr(report.totals, name) for name in COUNTS] == [getattr(expected, name) for name in COUNTS]
        examples = [labelled(pieces) for row in shown if row.outcome == "kept" for pieces in row.examples]
        # The factory's rows give no label to a first token.
        assert [(ids, [-100, *labels[1:]]) for ids, labels in examples] == [
            (row["input_ids"], row["labels"]) for row in dataset
        ]
        seen["cut"] += expected.rows_truncated

    compare()
    assert min(seen["ok"], seen["refused"], seen["cut"]) >= 10


def test_token_rows_are_read_in_their_sources_convention(tokenizer):
    rows = [SHIFTED, AMBIGUOUS]
    [finding] = check_dataset(rows, tokenizer).findings
    assert (finding.title, finding.severity) == ("Labels that fit both conventions", "warning")
    assert [problem.origin.row for problem in finding.problems()] == [1]
    assert labelled(inspect_row(rows, tokenizer, row=1).examples[0]) == ([5, 6, 7, 7], [-100, -100, -100, 7])
    assert labelled(inspect_row(rows[1:], tokenizer).examples[0]) == ([5, 6, 7], [-100, -100, 7])


@pytest.mark.parametrize(
    "options",
    [
        {"preprocessing": Config(), "loss_on": "full"},
        {"preprocessing": Config(), "columns": {"prompt": "completion"}},
        {"preprocessing": Config(), "chat": True},
        {"preprocessing": Config(add_sep=True)},
        {"preprocessing": Config(add_bos=True), "seq_length": 1},
        {"preprocessing": "bridge"},
        {"cache_dir": "memory://cache"},
        {"keep_columns": ["labels"]},
    ],
)
def test_the_same_settings_are_refused(tokenizer, options):
    messages = set()
    for call in (make_sft_dataset, check_dataset, inspect_row):
        with pytest.raises(SFTDataError) as caught:
            call([PAIR], tokenizer, **options)
        assert isinstance(caught.value, TypeError)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_kept_column_must_be_filled(tokenizer):
    assert check_dataset([PAIR, chat("a", "b") | {"id": 7}], tokenizer, keep_columns=["id"]).ok
    for call in (make_sft_dataset, check_dataset):
        with pytest.raises(TypeError, match="keep_columns names 'id'"):
            call([PAIR], tokenizer, keep_columns=["id"])
