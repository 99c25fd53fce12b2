"""`inspect` and `check` on rows with images."""

import base64
import io
import json
import re

import pytest
from click.testing import CliRunner
from PIL import Image
from rich.console import Console

from nemo_sft import check_dataset, inspect_row, make_sft_dataset
from nemo_sft.audit.render.terminal import print_row
from nemo_sft.cli import main
from tests.images import families
from tests.images.checks import vqa, write_rows
from tests.images.families import ask, picture, say


@pytest.fixture
def source(tmp_path):
    Image.new("RGB", (600, 300), (250, 0, 0)).save(tmp_path / "red.png")
    return write_rows(tmp_path / "train.jsonl", [vqa("red.png", f"Question {number}?") for number in range(4)])


def test_slots_are_folded_into_a_thumbnail(qwen, source):
    row, ids = inspect_row(source, qwen), make_sft_dataset(source, qwen)[0]["input_ids"]
    assert [id_ for piece in row.examples[0] for id_ in piece.ids] == ids
    slots = ids.count(qwen.image_token_id)
    assert f"⟦<|vision_start|>⟧⟦image: red.png, 600×300, {slots} tokens⟧⟦<|vision_end|>⟧" in str(row)
    assert "image_pad" not in str(row) + row._repr_html_()
    (data,) = re.findall(
        r'vision_start.*<img src="data:image/jpeg;base64,([^"]+)".*vision_end', row._repr_html_(), re.DOTALL
    )
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (thumbnail.size, thumbnail.getpixel((9, 9))) == ((240, 120), pytest.approx((250, 0, 0), abs=3))
    print_row(Console(file=(shown := io.StringIO()), color_system="truecolor", width=100), row)
    assert shown.getvalue().count("38;2;250;0;0;48;2;250;0;0m▀") == 40 * 10


@pytest.mark.parametrize("overflow", ["truncate", "cut"])
def test_an_image_that_is_cut_is_shown_as_cut(qwen, overflow):
    chat = [ask(picture(0), "One?"), say("1"), ask(picture(1, (16, 16)), "Two?"), say("2")]
    (pieces,) = inspect_row([{"messages": chat}], qwen, 46, overflow=overflow).examples
    shown = [(piece.image.width, piece.state, set(piece.ids)) for piece in pieces if piece.image]
    assert shown == [(40, "ignored", {qwen.image_token_id}), (16, "cut", {qwen.image_token_id})]


def test_a_check_counts_sharing_by_the_image(qwen, source):
    others = [vqa(picture(seed, (600, 300)), f"Question {seed}?") for seed in range(4)]
    same, different = (check_dataset(each, qwen).sharing for each in (source, others))
    (image,) = make_sft_dataset(source, qwen)[0]["image_slots"]
    assert different.cells - same.cells >= 3 * (image["end"] - image["start"])


@pytest.mark.usefixtures("smolvlm_loads")
def test_the_commands(source, tmp_path):
    families.tiny_processor("idefics3").save_pretrained(model := tmp_path / "model")
    write_rows(other := tmp_path / "other" / "train.jsonl", [vqa("red.png"), vqa("gone.png")])

    def run(*arguments):
        return CliRunner().invoke(main, [*map(str, arguments), "-t", str(model)])

    pieces = json.loads(run("inspect", source, "--json").stdout)["rows"][0]["examples"][0]
    assert [piece["image"]["path"] for piece in pieces if "image" in piece] == [str(tmp_path / "red.png")]
    checked = run("check", other, "--image-root", tmp_path, "--html", page := tmp_path / "page.html")
    assert checked.exit_code == 1
    assert re.search(r"Missing image +1 row.*row 1, line 2", checked.stdout, re.DOTALL)
    assert "img-src data:" in page.read_text()
    assert page.read_text().count("<img src=") == 1
