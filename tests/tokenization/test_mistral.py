"""Transformers' tokenizer over mistral-common, with both kinds of vocabulary."""

import pickle
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import tokenization_mistral_common

from nemo_sft import PromptCompletionSFTPreprocessingConfig as Config
from nemo_sft import SFTDataError, make_sft_dataset, make_squad_dataset, samples, tokenize_prompt_completion_example
from nemo_sft.tokenization.interface import MarkedText
from nemo_sft.tokenization.loading import adapt
from tests.encoding.encoded import prepared
from tests.interop.packages import require
from tests.tokenization.entry_points import check_every_entry_point

Backend = getattr(tokenization_mistral_common, "MistralCommonBackend", None) or (
    tokenization_mistral_common.MistralCommonTokenizer
)
DATA = files("mistral_common") / "data"
PAIR = {"prompt": "Is [INST] café 你好 a word?", "completion": " No </s> 🙂"}
CHAT = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": "Hello"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tekken():
    return Backend(str(DATA / "tekken_240911.json"), mode=tokenization_mistral_common.ValidationMode.finetuning)


@pytest.fixture(scope="module")
def sentencepiece():
    require("sentencepiece")
    return Backend(str(DATA / "mistral_instruct_tokenizer_241114.model.v7"))


@pytest.fixture(scope="module", params=["tekken", "sentencepiece"])
def mistral(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def in_a_worker(mistral):
    return pickle.loads(pickle.dumps(adapt(mistral)))


def bare(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def test_it_serves_everywhere(mistral, tmp_path):
    ids = [1, *bare(mistral, PAIR["prompt"] + PAIR["completion"]), 2]
    trained = [at > len(bare(mistral, PAIR["prompt"])) for at in range(len(ids))]
    if mistral.pad_token_id >= 0:
        check_every_entry_point(mistral, PAIR, ids, trained, mistral.pad_token_id, tmp_path)
    else:
        check_every_entry_point(mistral, PAIR, ids, trained, 2, tmp_path, maxtext_pad_id=mistral.unk_token_id)


@given(*[st.lists(st.text() | st.sampled_from(["<s>", "[INST]", " ", "\n", "the"])).map("".join)] * 2)
def test_any_text_gets_its_ids_and_the_tokens_of_a_span_spell_it(mistral, in_a_worker, start, end):
    text = f"a{start}. word{end}"
    [(ids, [(first, last, _)])] = in_a_worker.encode(
        [MarkedText(text, [(len(start) + 2, len(text))], [(0, len(text))])]
    )
    assert ids.tolist() == bare(mistral, text)
    assert (ids[:first].tolist(), last) == (bare(mistral, f"a{start}."), len(ids))


def test_a_long_text_that_ends_in_eos_and_looks_like_marks(mistral, in_a_worker):
    text = "Tides 潮汐 </s> <q7x2> 80461739253905174629000002. " * 3000
    [row] = prepared(in_a_worker, {"text": text + "</s>\n"})
    assert (row.ids, row.notes) == ([1, *bare(mistral, text), 2], ["escaped_in_reply"])


def test_squad(mistral):
    for row in make_squad_dataset(mistral, dataset_name=samples.SQUAD, shift_labels=False):
        text = mistral.decode(row["input_ids"], skip_special_tokens=True)
        prompt = [1, *bare(mistral, text[: text.index("\nAnswer:") + 8])]
        assert row["input_ids"] == [1, *bare(mistral, text), 2]
        assert row["labels"] == [-100] * len(prompt) + row["input_ids"][len(prompt) :]


def test_bridge_s_preprocessing(mistral):
    config = Config(add_bos=True, strip_whitespace=False)
    ids = [1, *bare(mistral, PAIR["prompt"]), *bare(mistral, PAIR["completion"]), 2]
    assert tokenize_prompt_completion_example(PAIR, mistral, config).input_ids.tolist() == ids
    assert make_sft_dataset([PAIR], mistral, preprocessing=config, shift_labels=False)[0]["input_ids"] == ids


def test_a_chat_asks_for_a_template(mistral):
    with pytest.raises(SFTDataError, match="pass chat_template"):
        make_sft_dataset([{"messages": CHAT}], mistral)


def test_with_a_template_tekken_gives_its_own_ids(tekken):
    (row,) = make_sft_dataset([{"messages": CHAT}], tekken, chat_template=TEMPLATE, shift_labels=False)
    assert row["input_ids"] == tekken.apply_chat_template(CHAT, return_dict=False)
    assert [label for label in row["labels"] if label != -100] == [*bare(tekken, "Hello"), 2]


def test_sentencepiece_never_trains_a_template_s_control_tokens_as_text(sentencepiece):
    with pytest.raises(SFTDataError, match=r"'(<s>|\[/INST\])'.*tokenizer\.json"):
        make_sft_dataset([{"messages": CHAT}], sentencepiece, chat_template=TEMPLATE)
