"""Megatron-Core's own MegatronTokenizer, over each library that it wraps."""

import json
from importlib.resources import files

import pytest

from nemo_sft import PaddingCollator, SFTDataError, make_sft_dataset, tokenize_prompt_completion_example
from nemo_sft import PromptCompletionSFTPreprocessingConfig as Config
from tests import resources
from tests.batching.reference import row
from tests.interop.packages import require

DATA = files("mistral_common") / "data"
PAIR = {"prompt": "Say", "completion": "hello"}
FRAMED = Config(separator=" ", add_bos=True)


def megatron(library, path, **arguments):
    require("megatron.core")
    from megatron.core.tokenizers import MegatronTokenizer

    return MegatronTokenizer.from_pretrained(str(path), {"library": library}, **arguments)


def test_over_hugging_face_it_adds_no_bos_of_its_own(llama2):
    tokenizer = megatron("huggingface", resources.shared("tokenizers/llama2-chat"), include_special_tokens=True)
    result = tokenize_prompt_completion_example(PAIR, tokenizer, FRAMED)
    assert result.input_ids.tolist() == [*llama2.encode("Say hello"), 2]
    assert result.loss_mask.tolist() == [False, False, True, True]


def test_over_hugging_face_it_serves_the_factory(smol):
    tokenizer = megatron("huggingface", resources.HUB_TOKENIZERS["smol"])
    chats = [{"messages": [{"role": "user", "content": "Say"}, {"role": "assistant", "content": "hello"}]}]
    assert make_sft_dataset(chats, tokenizer).to_dict() == make_sft_dataset(chats, smol).to_dict()


def test_over_sentencepiece():
    require("sentencepiece")
    tokenizer = megatron("sentencepiece", DATA / "tokenizer.model.v1")
    ids = tokenize_prompt_completion_example(PAIR, tokenizer, FRAMED).input_ids.tolist()
    assert ids == [1, *tokenizer.tokenize("Say hello"), 2]
    with pytest.raises(SFTDataError, match="no SEP token"):
        tokenize_prompt_completion_example(PAIR, tokenizer, Config(add_sep=True))
    # Its pad id is -1.
    batch = PaddingCollator(tokenizer, pad_to_multiple_of=4)([row([5, 6, 7], [False, True, True])])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 2]]
    with pytest.raises(SFTDataError, match="Expected a Hugging Face tokenizer"):
        make_sft_dataset([PAIR], tokenizer)


def test_over_tiktoken(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(json.loads((DATA / "tekken_240911.json").read_bytes())["vocab"]))
    tokenizer = megatron("tiktoken", tmp_path / "vocab.json")
    ids = tokenize_prompt_completion_example(PAIR, tokenizer, FRAMED).input_ids.tolist()
    assert ids == [1, *tokenizer.tokenize("Say hello"), 2]


def test_the_null_tokenizer_ends_with_its_end_of_document():
    require("megatron.core")
    from megatron.core.tokenizers.text.text_tokenizer import TOKENIZER_MAPPING_LIBRARIES

    (library,) = (name for name in TOKENIZER_MAPPING_LIBRARIES if name.startswith("null"))  # Releases name it apart.
    tokenizer = megatron(library, "unused", vocab_size=100)
    result = tokenize_prompt_completion_example({"prompt": "5 6", "completion": "7"}, tokenizer, Config())
    assert result.input_ids.tolist() == [5, 6, 7, tokenizer.eod]
