"""Each of transformers' tokenizer classes for causal models gives its own ids."""

import copy
import pickle

import pytest
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from nemo_sft import SFTDataError, make_sft_dataset
from nemo_sft.tokenization import fast
from nemo_sft.tokenization.loading import adapt
from tests.chats import assistant, user
from tests.tokenization.small_tokenizers import CLASS_NAMES, small_tokenizer

TEXT = "The mint is in  the shade,\n12 times."
HAS_SLOW_TWINS = "GPT2TokenizerFast" in CLASS_NAMES
GPT2 = "GPT2Tokenizer" + "Fast" * HAS_SLOW_TWINS
REFUSALS = (
    {"CodeLlamaTokenizer": "row 3: .*cannot write '<.turn.>' as ordinary text. Load its fast version"}
    if HAS_SLOW_TWINS
    else {"RoFormerTokenizer": "RoFormerTokenizer cannot be copied"}
)


@pytest.fixture(autouse=True)
def encoders_load_at_once(monkeypatch):
    monkeypatch.setattr(fast, "_WORTH_LOADING", 0)


def template(start, end):
    turn = start + "{{ m.role }}\n{{ m.content }}" + end
    return (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{start}assistant\n{{% endif %}}"
    )


def prepared(rows, tokenizer, **options):
    """Each row's ids and targets, which the fast path and a worker's copy of the reference must agree on."""
    # The first text is always left to the reference, to check the fast encoder.
    quick, exact = (
        make_sft_dataset([rows[0], *rows], given, shift_labels=False, fast=given is tokenizer, **options).to_list()[1:]
        for given in (tokenizer, pickle.loads(pickle.dumps(adapt(tokenizer))))
    )
    assert quick == exact
    return [(row["input_ids"], [label for label in row["labels"] if label != -100]) for row in quick]


def bare(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def with_tokens(name, folder, *tokens):
    try:
        tokenizer = small_tokenizer(name, folder)
    except ImportError as error:
        pytest.skip(str(error).strip()[:100])
    tokenizer.add_special_tokens({"eos_token": tokenizer.eos_token or "<|end|>"})
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    return tokenizer


@pytest.mark.parametrize("name", [name for name in CLASS_NAMES if not name.startswith("MistralCommon")])
def test_plain_rows_and_chats(name, tmp_path):
    tokenizer = with_tokens(name, tmp_path, "<|end|>", "<|turn|>")
    start, end, eos = tokenizer.convert_tokens_to_ids(["<|turn|>", "<|end|>", tokenizer.eos_token])
    chat, typed = ([user(request), assistant("the mint")] for request in ("Which herb?", "Is a<|turn|> one?"))
    rows = [{"text": TEXT}, {"messages": chat}, {"messages": typed}]
    options = {"chat_template": template("<|turn|>", "<|end|>")}
    if refusal := REFUSALS.get(name):
        with pytest.raises(SFTDataError, match=refusal):
            prepared(rows, tokenizer, **options)
        return
    (plain_ids, _), (chat_ids, trained), (typed_ids, typed_trained) = prepared(rows, tokenizer, **options)

    own = tokenizer.encode(TEXT)
    assert plain_ids == own + [eos] * (eos not in own[-2:])
    assert chat_ids == tokenizer.apply_chat_template(chat, return_dict=False, **options)
    assert trained == typed_trained == chat_ids[-len(trained) :]
    assert tokenizer.decode(trained).replace(" ", "") == "themint<|end|>"

    # A typed token has the ids that it would have if it were no token.
    unaware = with_tokens(name, tmp_path, "<|end|>")
    expected = unaware.apply_chat_template(typed, chat_template=template("<|end|>", "<|end|>"), return_dict=False)
    assert ([end if id_ == start else id_ for id_ in typed_ids], typed_ids.count(start)) == (expected, 2)


def test_mistrals_class(tmp_path):
    [name] = [name for name in CLASS_NAMES if name.startswith("MistralCommon")]
    tokenizer = small_tokenizer(name, tmp_path)
    rows = [{"text": TEXT}, {"messages": [user("Is [INST] one?"), assistant("the mint")]}]
    (plain_ids, _), (ids, trained) = prepared(rows, tokenizer, chat_template=template("[INST]", "</s>"))
    assert plain_ids == [1, *bare(tokenizer, TEXT), 2]
    assert make_sft_dataset(rows[:1], tmp_path / "tekken.json", shift_labels=False)[0]["input_ids"] == plain_ids
    assert ids == [3, *bare(tokenizer, "user\nIs [INST] one?"), 2, 3, *bare(tokenizer, "assistant\nthe mint"), 2]
    assert trained == [*bare(tokenizer, "the mint"), 2]


@pytest.mark.parametrize(
    ("place", "step"),
    [
        ("normalizer", normalizers.Replace("mint", "the")),
        ("normalizer", normalizers.Replace(Regex(" +"), " ")),
        ("normalizer", normalizers.Prepend("the")),
        ("pre_tokenizer", pre_tokenizers.Split("h", "isolated")),
        ("pre_tokenizer", pre_tokenizers.CharDelimiterSplit(",")),
        ("decoder", decoders.Replace("Ġ", " ")),
    ],
)
def test_a_step_on_its_own(place, step, tmp_path):
    tokenizer = small_tokenizer(GPT2, tmp_path)
    setattr(tokenizer.backend_tokenizer, place, step)
    assert prepared([{"text": TEXT}], tokenizer)[0][0] == [*tokenizer.encode(TEXT), tokenizer.eos_token_id]


def test_what_cannot_be_supported_is_refused_by_name(tmp_path):
    class Lowering:
        def normalize(self, text):
            text.lowercase()

    tokenizer = small_tokenizer(GPT2, tmp_path)
    endless = copy.deepcopy(tokenizer)
    endless.eos_token = endless.pad_token = None
    with pytest.raises(SFTDataError, match=f"{GPT2} with neither"):
        make_sft_dataset([{"text": TEXT}], endless)
    tokenizer.backend_tokenizer.normalizer = normalizers.Normalizer.custom(Lowering())
    with pytest.raises(SFTDataError, match=f"{GPT2} cannot be copied"):
        make_sft_dataset([{"text": TEXT}], tokenizer)
