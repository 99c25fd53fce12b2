"""`nemo-sft train`, from a file to a folder that serves."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, pipeline

from nemo_sft import Mixture, PackedTrainer, samples
from tests.cli.runs import files_of, logged, reply_loss, settings_of, train, weights
from tests.images import families
from tests.serving import base
from tests.sources.server import serving
from tests.training.architectures import build

SHORT = "--model tiny --output out --max-steps 2"


def write_rows(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def printed_losses(printed):
    return [float(loss) for loss in re.search(r"Held-out loss: (\S+) before, (\S+) after", printed).groups()]


def test_with_no_options_it_plans_trains_evaluates_and_saves(here):
    printed = train("chats.jsonl --model tiny --output out")
    trained, held_out = (int(re.search(rf"{label} +(\d+) examples", printed)[1]) for label in ("Data", "Held out"))
    assert trained + held_out == 24
    assert 2 <= held_out <= 4
    steps = int(re.search(r"Steps +(\d+) of about", printed)[1])
    assert max(logged("out", "eval_loss")) == steps == 2 * trained
    assert f"{steps}/{steps} [" in printed
    assert "Training on packs" in printed
    assert "Warning" not in printed
    before, after = printed_losses(printed)
    assert after < before
    assert "rows: 24 read, 24 kept" in Path("out/data_report.txt").read_text()
    assert not list(here.glob("out/checkpoint-*"))


def test_settings_reach_the_trainer_and_the_resolved_ones_repeat_the_run(here):
    shutil.copy(samples.SQUAD, "squad.json")
    Path("edits.py").write_text("def loud(row):\n    return row | {'question': row['question'].upper()}\n")
    Path("run.yaml").write_text("""
model: tiny
data:
  chats: {source: chats.jsonl, weight: 3}
  passages: {source: squad.json, weight: 1, limit: 8, transform: "edits.py:loud"}
mix_by: tokens
val_size: 0
system: Be brief.
seq_length: 384
share_prefixes: false
learning_rate: 1
weight_decay: 1e-1
max_steps: 3
""")
    printed = train(
        "--config run.yaml --output out --learning_rate 1e-2 --per-device-train-batch-size=2 --shuffle False"
    )
    assert re.search(r"passages: \d+ examples an epoch .* from 8, \d+ of them repeats", printed)

    def loud(row):
        return row | {"question": row["question"].upper()}

    data = Mixture(["chats.jsonl", {"source": "squad.json", "limit": 8, "transform": loud}], [3, 1], by="tokens")
    arguments = {"learning_rate": 0.01, "weight_decay": 0.1, "max_steps": 3, "per_device_train_batch_size": 2}
    arguments |= {"lr_scheduler_type": "cosine", "report_to": [], "save_strategy": "no", "use_cpu": True}
    options = {"system": "Be brief.", "seq_length": 384, "share_prefixes": False, "shuffle": False}
    trainer = PackedTrainer("tiny", TrainingArguments("python", **arguments), train_dataset=data, **options)
    trainer.train()
    saved = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)

    os.chdir("tiny")
    train("--config ../out/settings.yaml --output ../again")
    assert weights("../again") == weights("../out")


def test_lora_is_saved_merged_and_alone(here):
    printed = train(f"chats.jsonl {SHORT} --val val.jsonl --lora-r 4 --learning-rate 1e-2 --gradient-checkpointing")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), "out/adapter")
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].lora_alpha) == (4, 8)
    before, after = printed_losses(printed)
    assert before == pytest.approx(reply_loss("tiny", "val.jsonl"), abs=2e-4)
    assert after == pytest.approx(reply_loss("out", "val.jsonl"), abs=2e-4)
    assert after == pytest.approx(reply_loss("tiny", "val.jsonl", adapted), abs=2e-4)
    assert after < before - 0.01


def test_a_base_model_borrows_a_template_and_learns_to_stop(here):
    base.stored("base")
    write_rows("two.jsonl", base.CHATS)
    Path("chat.jinja").write_text(base.FOREIGN)
    line = "two.jsonl --model base --output out --max-steps 60 --learning-rate 0.03 --per-device-train-batch-size 2"
    assert "Give --chat-template the name of a chat model" in train(line, 2)
    train(f"{line} --chat-template chat.jinja")
    assert base.answers("out") == base.ANSWERS


def test_a_model_that_cannot_pack_trains_on_padded_rows(here):
    tokenizer = AutoTokenizer.from_pretrained("tiny")
    tokenizer.save_pretrained("bloom")
    build("bloom", vocab_size=len(tokenizer)).save_pretrained("bloom")
    printed = train("chats.jsonl --model bloom --output out --val val.jsonl --max-steps 2")
    assert "Training on padded rows" in printed
    assert printed_losses(printed)[1] == pytest.approx(reply_loss("out", "val.jsonl"), abs=2e-4)


def test_images(here):
    families.tiny_model("idefics3").save_pretrained("vision")
    families.new_processor("idefics3").save_pretrained("vision")
    families.picture(0).save("0.png")
    write_rows("images.jsonl", [{"image": "0.png", "question": "Is it?", "answer": "y"}])
    train("images.jsonl --model vision --output out --max-steps 12 --learning-rate 0.02")
    chat = [families.ask(families.picture(0), "Is it?")]
    (answer,) = pipeline("image-text-to-text", "out", device="cpu")(text=chat, max_new_tokens=4, return_full_text=False)
    assert answer["generated_text"].strip() == "y"


def test_a_row_beyond_the_models_positions_is_divided_and_sets_no_width(here):
    write_rows("long.jsonl", [{"text": "The ferry sails at noon. " * 200}])
    train(f"long.jsonl {SHORT}")
    assert settings_of("out")["longest_example"] == 512
    assert "continued: 1 row," in Path("out/data_report.txt").read_text()


def test_rows_that_cannot_be_kept_apart_are_all_trained(here):
    write_rows("same.jsonl", [{"prompt": "Where to?", "completion": "North.", "trip": n // 3} for n in range(30)])
    printed = train(f"same.jsonl {SHORT} --ignore trip")
    assert "Nothing is held out" in printed
    assert re.search(r"Data +30 examples", printed)
    assert "without a leak" in train(f"same.jsonl {SHORT}0 --output asked --ignore trip --val-size 0.1", 1)


def test_a_column_names_the_groups_and_replies_are_shown(here):
    write_rows("trips.jsonl", [{"prompt": f"Trip {n}?", "completion": "North.", "trip": n // 3} for n in range(60)])
    printed = train(f"trips.jsonl {SHORT} --val-groups trip --sample-replies 1")
    held_out = [int(row) for row in re.findall(r"trips.jsonl, row (\d+)", Path("out/data_report.txt").read_text())]
    assert len(held_out) == 3 * len({row // 3 for row in held_out}) > 0
    assert re.search(rf"Held out +{len(held_out)} examples", printed)
    assert re.search(rf"Sample replies at step 2:\n.*trips.jsonl, row {held_out[0]},", printed)
    assert "Held-out token accuracy" in printed


def test_a_stream_from_a_private_url_leaves_no_secret(here):
    shutil.copy("chats.jsonl", "private.jsonl")
    with serving(here) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/private.jsonl?key=hunter2"
        line = f"{url} --streaming --model tiny --output out --hub-token hunter2 --save-steps 1"
        assert "Pass --max-steps" in train(line, 2)
        printed = train(f"{line} --max-steps 2")
    assert "hunter2" not in printed
    assert "checkpoint-1/training_args.bin" in files_of("out")
    assert [name for name, content in files_of("out").items() if b"hunter2" in content] == []


@pytest.mark.parametrize(
    ("line", "exit_code", "message"),
    [
        ("bad.jsonl", 1, "bad.jsonl, row 1, line 2"),
        ("chats.jsonl --val bad.jsonl", 1, "--on-invalid drop"),
        ("pairs.jsonl", 1, "--preference chosen"),
        ("chat.jsonl", 2, "Did you mean 'chats.jsonl'?"),
        ("chats.jsonl --model ./absent", 2, "Cannot load the model './absent'"),
        ("chats.jsonl --learning-rat 1", 2, "--learning-rate"),
        ("chats.jsonl --model-init-kwargs '{attn_implementaton: eager}'", 2, "Did you mean 'attn_implementation'?"),
        ("chats.jsonl --lora-target-modules absent", 2, "absent"),
        ("chats.jsonl --lr-scheduler-type cosine_with_min_lr", 2, "min_lr"),
        ("chats.jsonl --optim adam", 2, "adamw_torch"),
        ("chats.jsonl --weights 1,2", 2, "the data is one source"),
        ("chats.jsonl --sheet a", 2, "does not apply"),
        (".", 2, "would be read as data"),
        ("", 2, "Give DATA"),
    ],
)
def test_a_refusal_says_why_and_leaves_no_folder(here, line, exit_code, message):
    Path("bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{oops\n')
    write_rows("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert message in train(f"--model tiny --output runs/first {line}", exit_code)
    assert not Path("runs").exists()


def test_val_split_an_adapter_alone_and_a_template_that_prints_the_date(here):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + base.CHATML)
    line = (
        f"chats.jsonl {SHORT} --split train[:20] --val-split train[20:] --lora --no-merge --chat-template dated.jinja"
    )
    printed = train(line)
    assert re.search(r"Data +20 examples.*\nHeld out +4 examples", printed)
    assert {"adapter_config.json", "config.json"} & files_of("out").keys() == {"adapter_config.json"}
    assert re.match(r"\d{4}-\d\d-\d\d", settings_of("out")["template_date"])
    assert "This run is finished" in train(line)


def test_a_stream_that_stops_at_a_bad_row_goes_on_as_its_message_says(here):
    rows = [json.dumps({"text": f"Row {number}"}) for number in range(6000)]
    rows[3000] = rows[3000][:-9]
    Path("rows.jsonl").write_text("\n".join(rows))
    line = "rows.jsonl --model tiny --streaming --buffer-size 200 --max-steps 9 --save-steps 2 --output"
    assert "pass --on-invalid drop" in train(f"{line} out", 1)
    assert "Resuming from" in train(f"{line} out --on-invalid drop")
    train(f"{line} unbroken --on-invalid drop")
    assert weights("out") == weights("unbroken")


@pytest.mark.parametrize(
    ("name", "flags"), [("validation/a.jsonl", ""), ("dev.jsonl", ""), ("val.jsonl", "--val data --split train")]
)
def test_a_folders_own_validation_split_is_evaluated(here, name, flags):
    Path("data/validation").mkdir(parents=True)
    shutil.copy("chats.jsonl", "data/train.jsonl")
    shutil.copy("val.jsonl", f"data/{name}")
    printed = train(f"data {SHORT} {flags}")
    assert "Data      24 examples" in printed
    assert printed_losses(printed)[1] == pytest.approx(reply_loss("out", "val.jsonl"), abs=1e-3)


def test_a_doubt_about_the_held_out_rows_is_a_warning_and_stays_in_the_folder(here):
    passages = [" ".join(f"{word} {number}" for number in range(45)) for word in ("ferry", "train", "coach")]
    rows = [{"prompt": f"{text}. What follows {n}?", "completion": "More."} for text in passages for n in range(40)]
    Path("few.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert re.search(r"Warning: In \d+ held-out rows, .* Give --val-groups a", train(f"few.jsonl {SHORT}"))
    assert "held-out rows, a long text" in Path("out/data_report.txt").read_text()


def test_a_folder_with_one_split_is_not_evaluated_on_itself(here):
    Path("data").mkdir()
    shutil.copy("chats.jsonl", "data/validation.jsonl")
    assert "Held out for validation: " in train(f"data {SHORT}")


def test_a_mixture_may_hold_a_stream(here):
    Path("run.yaml").write_text("data: [{source: chats.jsonl, streaming: true}, val.jsonl]\nweights: [3, 1]")
    assert "Trained for 2 steps" in train(f"--config run.yaml {SHORT}")
    assert weights("out") != weights("tiny")


@pytest.mark.parametrize("flags", ["", "--lora"])
def test_the_saved_model_still_keeps_a_cache(here, flags):
    train(f"chats.jsonl --model tiny --output out --max-steps 1 {flags}")
    assert AutoModelForCausalLM.from_pretrained("out")(torch.tensor([[1, 2]])).past_key_values is not None


def test_a_test_set_without_answers_is_refused_in_few_words(here):
    Path("test.csv").write_text("question\n" + "".join(f"What is {number}?\n" for number in range(12)))
    refusal = train("chats.jsonl --model tiny --val test.csv --output out", 1)
    assert "A loss needs answers" in refusal
    assert refusal.count("test.csv") == 1
