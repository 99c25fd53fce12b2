"""A multimodal processor in place of a tokenizer, for text rows."""

import copy

import pytest
from transformers import AutoProcessor, CLIPImageProcessor, LlavaProcessor

from nemo_sft import PromptCompletionSFTPreprocessingConfig as Config
from nemo_sft import make_sft_dataset, make_squad_dataset, samples, tokenize_prompt_completion_example
from tests.tokenization.entry_points import check_every_entry_point

CHAT = [{"role": "user", "content": "What is Peru's capital?"}, {"role": "assistant", "content": "Lima, of course."}]
PAIR = {"prompt": "The capital of Peru is", "completion": " Lima"}
# It reads typed parts only, and writes no BOS.
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}:{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    " {{ part.text }}{% endfor %}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


@pytest.fixture(scope="module")
def smolvlm():
    try:
        return AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    except ValueError as error:
        if "torchvision" not in str(error):
            raise
        pytest.skip("this release of transformers needs torchvision to load SmolVLM's processor")


def llava(tokenizer, template, kind=LlavaProcessor):
    return kind(CLIPImageProcessor(), copy.deepcopy(tokenizer), chat_template=template)


def served(processor, messages, **options):
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return list(processor.apply_chat_template(parts, tokenize=True, **options)[0])


def expected_chat(processor):
    """The processor's own ids, trained from the end of its generation prompt to its stop token."""
    ids, start = served(processor, CHAT), len(served(processor, CHAT[:1], add_generation_prompt=True))
    end = ids.index(processor.tokenizer.eos_token_id, start)
    return ids, [start <= at <= end for at in range(len(ids))]


def prepared_chat(processor):
    (row,) = make_sft_dataset([{"messages": CHAT}], processor, shift_labels=False)
    return row["input_ids"], [label != -100 for label in row["labels"]]


def test_a_processor_serves_everywhere(smolvlm, tmp_path):
    pad_id = smolvlm.tokenizer.pad_token_id
    check_every_entry_point(smolvlm, {"messages": CHAT}, *expected_chat(smolvlm), pad_id, tmp_path)


def test_rows_without_a_template_are_those_of_its_tokenizer(smolvlm):
    tokenizer = smolvlm.tokenizer
    assert make_sft_dataset([PAIR], smolvlm).to_dict() == make_sft_dataset([PAIR], tokenizer).to_dict()
    ours, reference = (make_squad_dataset(each, dataset_name=samples.SQUAD) for each in (smolvlm, tokenizer))
    assert ours.to_dict() == reference.to_dict()
    result = tokenize_prompt_completion_example(PAIR, smolvlm, Config(separator=" "))
    assert result.input_ids.tolist() == [*tokenizer.encode("The capital of Peru is Lima"), tokenizer.eos_token_id]


def test_the_processor_s_template_comes_before_its_tokenizer_s(smol):
    processor = llava(smol, PARTS_TEMPLATE)
    assert prepared_chat(processor) == expected_chat(processor) != prepared_chat(smol)
    assert processor.tokenizer.chat_template == smol.chat_template
    assert prepared_chat(llava(smol, None)) == prepared_chat(smol)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_has_the_one_bos_that_the_processor_gives_it(llama2, opening, tmp_path):
    processor = llava(llama2, opening + PARTS_TEMPLATE)
    processor.tokenizer.pad_token = "<unk>"
    ids, trained = expected_chat(processor)
    assert ids.count(llama2.bos_token_id) == 1
    check_every_entry_point(processor, {"messages": CHAT}, ids, trained, 0, tmp_path)


def test_a_processor_that_adds_no_bos(llama2):
    class Bare(LlavaProcessor):
        def __call__(self, **arguments):
            return super().__call__(**arguments | {"add_special_tokens": False})

    processor = llava(llama2, PARTS_TEMPLATE, Bare)
    ids, trained = prepared_chat(processor)
    assert (ids, trained) == expected_chat(processor)
    assert llama2.bos_token_id not in ids


def test_the_processor_is_left_as_it_was(llama2):
    processor = llava(llama2, PARTS_TEMPLATE)
    processor.tokenizer.backend_tokenizer.enable_truncation(3)
    before = processor.tokenizer.backend_tokenizer.to_str()
    prepared_chat(processor)
    assert processor.tokenizer.backend_tokenizer.to_str() == before
