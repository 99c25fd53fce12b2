"""recipes/vqa.py, run as a user runs it. What it prints is checked through a plain pipeline."""

import json
import re
import runpy

import pytest
from transformers import pipeline

from nemo_sft import make_prompt_dataset, make_sft_dataset
from tests import forks
from tests.images.families import new_processor, picture, tiny_model, tiny_processor
from tests.resources import ROOT


@pytest.fixture(scope="module")
def recipe():
    return runpy.run_path(str(ROOT / "recipes" / "vqa.py"))


def test_a_users_file_is_learned_and_the_saved_folder_answers(tmp_path):
    tiny_model("idefics3").save_pretrained(tmp_path / "model")
    new_processor("idefics3").save_pretrained(tmp_path / "model")
    answers = {"Is it?": "y", "Which of the two?": "b"}
    for number in range(10):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [
        {"image": f"{n}.png", "question": asked, "answer": said} for n in range(10) for asked, said in answers.items()
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    places = ["--model", tmp_path / "model", "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "out"]
    settings = ["--image-size", 16, "--seq-length", 256, "--epochs", 25, "--lr", 0.01]
    printed = forks.run(["recipes/vqa.py", *places, *settings], tmp_path / "log")
    assert "Trained on 16 examples, and asked 4 questions" in printed
    assert re.search(r"accuracy: (\S+) before, (\S+) after", printed).groups() == ("0.0%", "100.0%")
    served = pipeline("image-text-to-text", tmp_path / "out")
    for asked, said in answers.items():
        chat = [{"role": "user", "content": [{"type": "image", "image": picture(0)}, {"type": "text", "text": asked}]}]
        assert served(text=chat, max_new_tokens=4, return_full_text=False)[0]["generated_text"].strip() == said


def test_easy_vqa_is_held_out_by_image(recipe):
    rows, processor = recipe["easy_vqa_rows"](10), tiny_processor("llava")
    parts = recipe["split_by_image"](make_sft_dataset(rows, processor), make_prompt_dataset(rows, processor), None)
    train, test = ({own[0]["image"]["path"] for own in part["image_slots"]} for part in parts)
    assert (len(train), len(test), len(train | test)) == (8, 2, 10)
    assert sum(map(len, parts)) == len(rows)
