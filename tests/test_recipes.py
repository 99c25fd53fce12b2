"""Each recipe runs as a user runs it. What it prints is checked on the model that it saved."""

import json
import re

import pytest
import torch
from peft import PeftModel
from torchmetrics.functional.text import squad
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_sft import make_preference_dataset, make_sft_dataset, samples
from tests import forks, resources
from tests.pairs.toy import dpo_loss
from tests.training.architectures import build

CLI = ["lightning_cli.py", "--config"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A tiny Llama, and SmolLM2's tokenizer and template cut down to a vocabulary of the samples' own."""
    folder = tmp_path_factory.mktemp("model")
    texts = [samples.SQUAD.read_text(), samples.CHAT.read_text()]
    tokenizer = resources.tokenizer("smol").train_new_from_iterator(texts, 1500, show_progress=False)
    tokenizer.save_pretrained(folder)
    build("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    log = tmp_path_factory.mktemp("recipes") / "log"
    return lambda script, *arguments: forks.run([f"recipes/{script}", *arguments], log)


def held_out_loss(folder, data):
    """The token mean over the last fifth of `data`, one unpacked row at a time."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = targets = 0
    for row in make_sft_dataset(data, tokenizer, split="train[80%:]", shift_labels=False):
        count = sum(label != -100 for label in row["labels"])
        with torch.no_grad():
            total += count * model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss.item()
        targets += count
    return total / targets


def printed_losses(printed):
    return [float(loss) for loss in re.search(r"Held-out loss: (\S+) before, (\S+) after", printed).groups()]


def check_losses(printed, original, saved, data):
    before, after = printed_losses(printed)
    assert after < before
    assert (before, after) == pytest.approx((held_out_loss(original, data), held_out_loss(saved, data)), abs=2e-4)


def greedy_answers(folder, rows):
    """One at a time, from the tokenizer's own prompts."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in rows:
        asked = [{"role": "user", "content": f"{row['context']} {row['question']}"}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        ids = prompt["input_ids"]
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
        yield tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def scores_of(answers, rows):
    scores = squad(
        [{"id": row["id"], "prediction_text": answer} for answer, row in zip(answers, rows, strict=True)],
        [{"id": row["id"], "answers": {"text": [each["text"] for each in row["answers"]]}} for row in rows],
    )
    return [scores["exact_match"].item(), scores["f1"].item()]


@pytest.fixture(scope="module")
def scored(tiny, tmp_path_factory):
    """The SQuAD sample, its held-out rows, and the untrained model's scores on them.

    Some of that model's answers, whole or in part, are made second gold answers, so that its scores are not 0.
    """
    paragraphs = [each for article in json.loads(samples.SQUAD.read_bytes())["data"] for each in article["paragraphs"]]
    rows = [{"context": each["context"], **question} for each in paragraphs for question in each["qas"]]
    held_out = rows[len(rows) * 4 // 5 :]
    answers = list(greedy_answers(tiny, held_out))
    for number in range(0, len(held_out), 3):
        held_out[number]["answers"].append({"text": answers[number] + " and more" * (number % 2)})
    path = tmp_path_factory.mktemp("squad") / "squad.json"
    path.write_text(json.dumps(rows))
    return path, held_out, scores_of(answers, held_out)


@pytest.mark.parametrize(
    "command",
    [
        ["squad_lightning.py", "--lr", "0.01"],
        ["squad_hf_trainer.py", "--lr", "0.01"],
        ["demo.py"],
    ],
    ids=lambda command: command[0],
)
def test_a_squad_recipe_scores_its_answers_before_and_after(command, scored, run, tiny, tmp_path):
    data, held_out, untrained = scored
    printed = run(*command, "--model", tiny, "--data", data, "--output", tmp_path)
    check_losses(printed, tiny, tmp_path, data)
    found = re.findall(r"^(?:Exact match|F1): (\S+) before, (\S+) after", printed, re.MULTILINE)
    before, after = ([float(score) for score in scores] for scores in zip(*found, strict=True))
    assert 0 < before[0] < before[1]
    assert before == pytest.approx(untrained, abs=0.006)
    assert after == pytest.approx(scores_of(list(greedy_answers(tmp_path, held_out)), held_out), abs=0.006)
    if command == ["demo.py"]:
        assert "<|im_start|>assistant\n[[Ilse Korrander<|im_end|>]]" in printed
        figures = re.search(r"(\S+) tokens in all, make (\d+) packs.*\n.* only (\S+) are.*\n.*fill: (\S+)%", printed)
        tokens, packs, cells, fill = (float(figure.replace(",", "")) for figure in figures.groups())
        assert cells < tokens / 2.5
        assert packs == -(-cells // 512)
        assert fill == pytest.approx(100 * cells / (packs * 512), abs=0.051)
        assert re.search(r"assistant\n\nReferences: .*\nAnswer before: .*\nAnswer after: ", printed)


@pytest.mark.parametrize(
    ("command", "data"),
    [
        pytest.param(["chat_lightning.py", "--lr", "0.01", "--seq-length", "256"], samples.CHAT, id="chat_lightning"),
        pytest.param([*CLI, "recipes/configs/squad.yaml", "--model.lr", "0.01"], samples.SQUAD, id="cli_squad"),
        pytest.param(
            [*CLI, "recipes/configs/chat_mixture_lora.yaml", "--model.lr", "0.01"], samples.CHAT, id="cli_lora"
        ),
    ],
)
def test_a_recipe_lowers_held_out_loss_and_saves_that_model(command, data, run, tiny, tmp_path):
    model_flag = "--model.model" if command[0] == CLI[0] else "--model"
    check_losses(run(*command, model_flag, tiny, "--output", tmp_path), tiny, tmp_path, data)
    assert not (tmp_path / "adapter_config.json").exists()


def test_other_data_and_a_template_of_ones_own(run, tiny, tmp_path):
    data, template, output = tmp_path / "sums.jsonl", tmp_path / "template.jinja", tmp_path / "model"
    data.write_text("\n".join(json.dumps({"instruction": f"{n} + 1?", "output": f"It is {n + 1}."}) for n in range(20)))
    template.write_text(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    printed = run("chat_lightning.py", "--model", tiny, "--data", data, "--chat-template", template, "--output", output)
    assert AutoTokenizer.from_pretrained(output).chat_template == template.read_text()
    assert printed_losses(printed)[1] == pytest.approx(held_out_loss(output, data), abs=2e-4)


def test_the_cli_runs_without_held_out_data(run, tiny, tmp_path):
    (config := tmp_path / "run.yaml").write_text(f"data: {{train: {samples.CHAT}, seq_length: 256}}")
    printed = run(*CLI, config, "--model.model", tiny, "--trainer.max_steps", 1, "--output", tmp_path)
    assert f"Saved to {tmp_path}" in printed
    assert "Held-out" not in printed
    assert (tmp_path / "model.safetensors").read_bytes() != (tiny / "model.safetensors").read_bytes()


def test_the_cli_resumes_to_the_same_model(run, tiny, tmp_path):
    command = [*CLI, "recipes/configs/chat_mixture_lora.yaml", "--model.model", tiny, "--model.schedule", "constant"]
    command += ["--model.warmup_steps", 0, "--model.lr", 0.01]
    run(*command, "--output", tmp_path / "whole")
    run(*command, "--output", tmp_path / "part", "--trainer.max_steps", 2)
    (checkpoint,) = tmp_path.glob("part/**/*.ckpt")
    run(*command, "--output", tmp_path / "resumed", "--resume", checkpoint)
    whole, part, resumed = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "part", "resumed")
    )
    assert part != whole == resumed


def test_the_squad_sample_is_sound_and_its_last_fifth_has_passages_of_its_own():
    paragraphs = [each for article in json.loads(samples.SQUAD.read_bytes())["data"] for each in article["paragraphs"]]
    rows = [(each["context"], question["answers"][0]) for each in paragraphs for question in each["qas"]]
    assert all(context.startswith(answer["text"], answer["answer_start"]) for context, answer in rows)
    cut = len(rows) * 4 // 5
    assert {context for context, _ in rows[:cut]}.isdisjoint(context for context, _ in rows[cut:])


def test_dpo_learns_which_side_is_preferred(run, tiny, tmp_path):
    rows = [{"question": f"Is {n} a number?", "chosen": "Yes, it is.", "rejected": "No."} for n in range(20)]
    written = [{"prompt": row["question"], "chosen": row["chosen"], "rejected": row["rejected"]} for row in rows]
    (data := tmp_path / "pairs.json").write_text(json.dumps([*written, written[0] | {"chosen": "No."}]))
    arguments = [
        "--on-invalid",
        "drop",
        "--seq-length",
        96,
        "--accumulation",
        2,
        "--lr",
        0.003,
        "--output",
        tmp_path / "saved",
    ]
    printed = run("dpo_lightning.py", "--model", tiny, "--data", data, *arguments)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    held_out = make_preference_dataset(rows, tokenizer).train_test_split(0.1, seed=0)["test"]
    loss = dpo_loss(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "saved"), held_out)
    assert float(re.search(r"Held-out loss: ([\d.]+)", printed)[1]) == pytest.approx(loss.item(), abs=2e-4)
    assert loss < 0.68
