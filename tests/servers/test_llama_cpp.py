"""llama.cpp builds each prompt with the ids that were trained, and stops. `make test-serving` runs this.

The models are tiny, with real tokenizers. Each learns one reply, so that a server which does not stop says more.
"""

import re
import shutil
from itertools import pairwise
from pathlib import Path

import mistral_common
import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer, LlamaTokenizerFast

from nemo_sft import PackedTrainer, SFTDataModule, SFTModule, make_chat_model, make_sft_dataset
from tests import resources
from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.models import tiny_model
from tests.servers.llama_cpp import convert, run_script, serving
from tests.serving.base import CHATML, FOREIGN
from tests.stand_ins import BASE, INSTRUCT
from tests.tokenization.published import copy_tokenizer
from tests.training import runs

REPLY, THOUGHT = "Done", "Hm"
TEXTS = [
    "Hello",
    "Steps:\n\n1. Mix\n\n2. Bake at 180",
    "Totals:  12345   678.90\t\t7 and 1,000,000",
    "def f(x):\n    return [\n        1,\n        22,\n    ]",
    "He's sure they'RE late...  really?!\r\n\r\n3 o'clock",
    "naïve Ünïcode — “quotes”\u00a0and ١٢٣  ½",
    "中文，日本語 한국어 हिन्दी ไทย\n\n2024年",
    "🙂👩‍👧 <b>a & b</b> {{ x }} \\n",
    "  leading and trailing  \n",
]
REQUESTS = [
    *({"messages": [user(text)]} for text in TEXTS),
    *({"messages": [system("Rules:\n\n1. Be brief."), user(text)]} for text in TEXTS[:3]),
    *({"messages": [user(first), assistant(REPLY), user(second)]} for first, second in pairwise(TEXTS[:4])),
]
_CALL = assistant("", tool_calls=[call({"item": "café  12"}, id="a")], weight=0)
_CALLS = assistant("Looking.", tool_calls=[call({"item": "tea"}, id="a"), call({"item": "米"}, id="b")], weight=0)
TOOL_REQUESTS = [
    {"tools": TOOLS, "messages": messages}
    for messages in (
        [user(TEXTS[1])],
        [system("Count."), user(TEXTS[2]), _CALL, tool('{"count":  17}', tool_call_id="a")],
        [user("Both?"), _CALLS, tool("3", tool_call_id="a"), tool("none\n\n0", tool_call_id="b")],
        [user("How many?"), _CALL, tool("17", tool_call_id="a"), assistant(REPLY), user(TEXTS[6])],
    )
]
STEPS, RATE = 30, 0.02


def rows(requests, **reply):
    return [each | {"messages": [*each["messages"], assistant(REPLY, **reply)]} for each in requests]


def stored(folder, tokenizer, kind="llama"):
    """A tiny model beside the tokenizer's files as they are published."""
    copy_tokenizer(tokenizer, folder)
    loaded = AutoTokenizer.from_pretrained(folder)
    tokens = {"bos_token_id": loaded.bos_token_id, "eos_token_id": loaded.eos_token_id}
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16, "tie_word_embeddings": False}
    tiny_model(kind, len(loaded), **tokens, **shape).save_pretrained(folder)
    return str(folder)


def trained_prompts(loader):
    """The ids before each trained reply, from the batches themselves."""
    found = set()
    for batch in loader:
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            ids, labels = list(map(int, ids)), list(map(int, labels))
            found |= {tuple(ids[:at]) for at in range(1, len(ids)) if labels[at] != -100 == labels[at - 1]}
    return found


def packed_trainer(folder, model, data, **options):
    settings = {"max_steps": STEPS, "optim": "adamw_torch", "learning_rate": RATE, "per_device_train_batch_size": 4}
    arguments = runs.training_arguments(folder, **settings, max_grad_norm=1)
    trainer = PackedTrainer(model, arguments, train_dataset=data, packing=False, **options)
    trainer.train()
    return trainer, trained_prompts(trainer.get_train_dataloader())


def lightning(model, tokenizer, data, lora=None):
    torch.manual_seed(0)
    module, data = (
        SFTModule(model, RATE, lora=lora),
        SFTDataModule(data, tokenizer=tokenizer, seq_length=None, packing=False, batch_size=4),
    )
    runs.lightning(max_steps=STEPS).fit(module, datamodule=data)
    return module, trained_prompts(data.train_dataloader())


def faults(server, requests, prompts, **more):
    """The requests whose prompt was not trained, and those whose answer does not end with the reply."""
    answers = [(each["messages"], *server.chat(each | more)) for each in requests]
    untrained = [messages for messages, ids, _ in answers if tuple(ids) not in prompts]
    ends = [(choice["finish_reason"], choice["message"]["content"].strip()) for *_, choice in answers]
    return untrained, [end for end in ends if end != ("stop", REPLY)]


def require_served(folder, prompts, requests=REQUESTS):
    with serving(convert(folder)) as server:
        assert faults(server, requests, prompts) == ([], [])


def test_a_whole_model_that_was_given_by_name(tmp_path):
    trainer, prompts = packed_trainer(tmp_path / "tuned", stored(tmp_path / "base", INSTRUCT), rows(REQUESTS))
    trainer.save_model()
    require_served(tmp_path / "tuned", prompts)


def test_a_whole_model_from_lightning_with_the_callers_tokenizer(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    module, prompts = lightning(stored(tmp_path / "base", INSTRUCT), tokenizer, rows(REQUESTS))
    tokenizer(TEXTS, truncation=True, padding="max_length", max_length=4)
    module.save_pretrained(tmp_path / "tuned")
    require_served(tmp_path / "tuned", prompts)


def test_an_adapter_on_its_base_model(tmp_path):
    base, lora = (
        stored(tmp_path / "base", INSTRUCT),
        LoraConfig(r=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer, prompts = packed_trainer(tmp_path / "adapter", base, rows(REQUESTS), peft_config=lora)
    trainer.save_model()
    with serving(convert(base), "--lora", convert(tmp_path / "adapter", base=base)) as server:
        assert faults(server, REQUESTS, prompts) == ([], [])


def test_a_base_model_with_new_tokens_and_a_merged_adapter(tmp_path):
    base = stored(tmp_path / "base", BASE)
    model, tokenizer, _ = make_chat_model(base, base, FOREIGN)
    module, prompts = lightning(model, tokenizer, rows(REQUESTS), lora={"r": 32, "target_modules": "all-linear"})
    module.save_pretrained(tmp_path / "merged", merge=True)
    require_served(tmp_path / "merged", prompts)


def test_a_template_whose_stop_token_is_not_eos(tmp_path):
    """llama.cpp does not know this tag by its name, as it does ChatML's."""
    template = "{{ eos_token }}" + CHATML.replace("<|im_end|>", "<empty_output>")
    base = stored(tmp_path / "base", BASE)
    trainer, prompts = packed_trainer(tmp_path / "tuned", base, rows(REQUESTS), chat_template=template)
    trainer.save_model()
    require_served(tmp_path / "tuned", prompts)


def test_sentencepiece_with_a_bos_that_the_template_does_not_write(tmp_path):
    (source := tmp_path / "sentencepiece").mkdir()
    shutil.copy(Path(mistral_common.__file__).parent / "data" / "tokenizer.model.v1", source / "tokenizer.model")
    settings = {"legacy": False, "add_prefix_space": False, "add_bos_token": True}
    LlamaTokenizerFast.from_pretrained(source, **settings).save_pretrained(source)
    base = stored(tmp_path / "base", source)
    model, tokenizer, _ = make_chat_model(base, base, CHATML)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    # llama.cpp follows tokenizer.model, from which transformers' conversion of this one departs in runs of spaces.
    requests = [each for each in REQUESTS if "  " not in str(each)]
    trainer, prompts = packed_trainer(tmp_path / "tuned", model, rows(requests), processing_class=tokenizer)
    trainer.save_model()
    require_served(tmp_path / "tuned", prompts, requests)


def test_the_guide(tmp_path, monkeypatch):
    """Its two steps teach nothing, so only the prompts are compared."""
    guide = (resources.ROOT / "docs/guides/serving.md").read_text("utf-8")
    python, shell = re.findall(r"^```\w+\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    (_, *converter), (_, _, model, *flags) = map(str.split, shell.splitlines())
    (tmp_path / BASE).parent.mkdir()
    stored(tmp_path / BASE, BASE)
    monkeypatch.chdir(tmp_path)
    exec(python, names := {})
    run_script(*converter)
    prompts = trained_prompts([make_sft_dataset(rows(REQUESTS), names["tokenizer"]).to_dict()])
    with serving(tmp_path / model, *flags) as server:
        assert [each for each in REQUESTS if tuple(server.prompt(each)) not in prompts] == []


@pytest.mark.parametrize("thinks", [False, True])
def test_tools_and_thinking(thinks, tmp_path):
    base = stored(tmp_path / "base", resources.shared("tokenizers/qwen3"), "qwen3")
    requests = REQUESTS + TOOL_REQUESTS
    data = rows(requests, reasoning_content=THOUGHT) if thinks else rows(requests)
    options = {"loss_on": "last_turn"} if thinks else {"chat_template_kwargs": {"enable_thinking": False}}
    trainer, prompts = packed_trainer(tmp_path / "tuned", base, data, **options)
    trainer.save_model()
    with serving(convert(tmp_path / "tuned"), *([] if thinks else ["--reasoning", "off"])) as server:
        assert faults(server, requests, prompts) == ([], [])
        if thinks:
            assert server.chat(requests[0])[1]["message"]["reasoning_content"].strip() == THOUGHT
        # The switch matters: the other way, no prompt is one that was trained.
        untrained, _ = faults(server, requests[:2], prompts, chat_template_kwargs={"enable_thinking": not thinks})
        assert len(untrained) == 2
