"""Each way to give an image yields the batch that the processor makes of the same picture, and bad ones are named."""

import base64
import io
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from PIL import Image, ImageFile

from nemo_sft import (
    PromptCompletionSFTPreprocessingConfig,
    SFTDataError,
    make_preference_dataset,
    make_sft_dataset,
    read_report,
    tokenize_prompt_completion_example,
    write_packed_parquet,
)
from tests.images import families
from tests.images.checks import assert_gives, assert_same, batch_of, encoded, vqa, write_rows
from tests.images.families import ask, picture, say

CAT, DOG = picture(0), picture(1, (16, 48))
BASE64 = base64.b64encode(encoded(CAT)).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
TEXT, REPLY = {"type": "text", "text": "What is it?"}, {"role": "assistant", "content": "A cat."}
EXPECTED = [ask(CAT, "What is it?"), say("A cat.")]


@pytest.fixture
def folder(tmp_path):
    CAT.save(tmp_path / "cat.png")
    CAT.save(tmp_path / "caf\xe9.png")
    DOG.save(tmp_path / "dog.png")
    return tmp_path


def chat(content, **columns):
    return {"messages": [{"role": "user", "content": content}, REPLY], **columns}


def llava(request, **columns):
    return {"conversations": [{"from": "human", "value": request}, {"from": "gpt", "value": "A cat."}], **columns}


def gemini(part):
    return {
        "contents": [
            {"role": "user", "parts": [part, {"text": "What is it?"}]},
            {"role": "model", "parts": [{"text": "A cat."}]},
        ]
    }


SPELLINGS = {
    "LLaVA": llava("<image>\nWhat is it?", image="cat.png", id="7"),
    "Windows' line break": llava("<image>\r\nWhat is it?", image="cat.png"),
    "another form of an accent": vqa("cafe\u0301.png"),
    "LLaMA-Factory": chat("<image>What is it?", images=["cat.png"]),
    "a column and no mark": chat("What is it?", images=["cat.png"]),
    "TRL": chat([{"type": "image", "text": None, "index": 0}, TEXT], images=["cat.png"]),
    "question and answer": vqa("cat.png"),
    "Alpaca": {"instruction": "What is it?", "output": "A cat.", "image_path": "cat.png"},
    "prompt and completion": {"prompt": "<image>\nWhat is it?", "completion": "A cat.", "Image": "cat.png"},
    "a passage's absence": {"context": "", "question": "What is it?", "answer": "A cat.", "image": "cat.png"},
    "a list in a cell": vqa('["cat.png"]'),
    "bare base64": vqa(BASE64),
    "where it came from": vqa("cat.png") | {"image_url": "https://example.invalid/cat.png"},
    **{f"transformers' {key}": chat([{"type": "image", key: "cat.png"}, TEXT]) for key in ("image", "path", "url")},
    "transformers' base64": chat([{"type": "image", "base64": BASE64}, TEXT]),
    "OpenAI": chat([{"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}}, TEXT]),
    "Responses": chat([{"type": "input_image", "image_url": DATA_URL, "detail": "auto"}, TEXT]),
    "Anthropic": chat(
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT]
    ),
    "Bedrock": chat([{"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What is it?"}]),
    "Gemini": gemini({"inlineData": {"mimeType": "image/png", "data": BASE64}}),
    "Gemini's file": gemini({"file_data": {"mime_type": "image/png", "file_uri": "cat.png"}}),
    "Ollama": {"messages": [{"role": "user", "content": "What is it?", "images": [BASE64]}, REPLY]},
}


@pytest.mark.filterwarnings("ignore:.*image_url", "error")
def test_every_spelling_in_one_file(qwen, folder):
    source = write_rows(folder / "train.jsonl", SPELLINGS.values())
    with (
        pytest.warns(UserWarning, match="leaves unused the column 'image_url'"),
        pytest.warns(UserWarning, match="read without 'context'"),
    ):
        assert_gives(source, qwen, [EXPECTED] * len(SPELLINGS))


def test_objects_in_memory(qwen, folder):
    images = [CAT, Image.open(folder / "cat.png"), encoded(CAT), folder / "cat.png", (folder / "cat.png").as_uri()]
    for options in ({}, {"transform": lambda row: row}):
        assert_gives(list(map(vqa, images)), qwen, [EXPECTED] * len(images), **options)


def test_the_image_feature_and_parquet(qwen, folder):
    rows = [chat("What is it?", images=[image]) for image in (CAT, Image.open(folder / "cat.png"))]
    dataset = datasets.Dataset.from_list([*rows, chat("What is it?", images=[])])
    assert "Image" in str(dataset.features)
    dataset.to_parquet(folder / "train.parquet")
    chats = [EXPECTED, EXPECTED, [ask("What is it?"), say("A cat.")]]
    for source in (dataset, folder / "train.parquet", dataset.to_iterable_dataset(), dataset.with_transform(dict)):
        assert_gives(source, qwen, chats)


def test_several_images_go_to_their_marks_in_order(qwen, folder):
    turns = [
        ("user", "Is <image> like\n<image>\nthis?"),
        ("assistant", "No <image>."),
        ("user", "<image>"),
        ("assistant", "Yes."),
    ]
    row = {
        "messages": [{"role": role, "content": text} for role, text in turns],
        "images": ["cat.png", "dog.png", "cat.png"],
    }
    expected = [ask("Is ", CAT, " like", DOG, "this?"), say("No <image>."), ask(CAT), say("Yes.")]
    assert_gives([row], qwen, [expected], image_root=folder)
    parts = [{"type": "image", "index": 1}, {"type": "image", "index": 0}, TEXT]
    expected = [ask(DOG, CAT, "What is it?"), say("A cat.")]
    assert_gives([chat(parts, images=["cat.png", "dog.png"])], qwen, [expected], image_root=folder)


def test_an_image_in_a_tool_s_result(qwen):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    opening, image = [ask("Look."), say("") | {"tool_calls": [call]}], {"type": "image_url", "image_url": DATA_URL}
    result = {"type": "tool_result", "content": [{"type": "text", "text": "Seen:"}, image]}
    response = {"name": "look", "response": "Seen:", "parts": [{"inlineData": {"data": BASE64}}]}
    results = [
        {"role": "tool", "content": result["content"]},
        {"role": "user", "content": [result]},
        {"role": "user", "parts": [{"functionResponse": response}]},
    ]
    expected = [*opening, ask("Seen:", CAT) | {"role": "tool"}, say("A cat.")]
    assert_gives([{"messages": [*opening, each, REPLY]} for each in results], qwen, [expected] * 3)


def test_a_template_that_omits_an_image_is_refused(qwen):
    template = families.TEMPLATES["qwen2_5_vl"].replace("part.type == 'image'", "part.type == 'image' and loop.first")
    with pytest.raises(SFTDataError, match=r"row 0: it has 2 images, but the chat template writes .* 1 time"):
        make_sft_dataset([vqa([CAT, DOG])], qwen, chat_template=template)


def test_relative_paths_start_at_each_file_s_own_folder(qwen, tmp_path, monkeypatch):
    for name, image in (("a", CAT), ("b", DOG)):
        write_rows(tmp_path / name / "train.jsonl", [vqa("x.png")])
        image.save(tmp_path / name / "x.png")
    monkeypatch.chdir(tmp_path)
    with_dog = [ask(DOG, "What is it?"), say("A cat.")]
    assert_gives(["a/train.jsonl", "b/train.jsonl"], qwen, [EXPECTED, with_dog])
    # The two files are equal, and must not share a cache entry.
    assert_gives("a/train.jsonl", qwen, [EXPECTED])
    assert_gives("b/train.jsonl", qwen, [with_dog])
    assert_gives("a/train.jsonl", qwen, [with_dog], image_root="b")
    assert_gives([vqa("a/x.png")], qwen, [EXPECTED])


def test_a_column_of_another_name(qwen, folder):
    rows = [{"photo": str(folder / "cat.png"), "question": "What is it?", "answer": "A cat."}]
    for source in (rows, [rows[0] | {"photo": CAT}]):
        with pytest.raises(SFTDataError, match=r"'photo' holds images.*columns=\{\"images\": \"photo\"\}"):
            make_sft_dataset(source, qwen)
    assert_gives(rows, qwen, [EXPECTED], columns={"images": "photo"})
    rows = [{"file_name": "cat.png", "question": "What is it?", "answer": "A cat."}]
    with pytest.raises(SFTDataError, match="'file_name' holds images"):
        make_sft_dataset(rows, qwen)
    assert len(make_sft_dataset(rows, qwen.tokenizer)) == 1


# Pixels


def every_way(content, path):
    path.write_bytes(content)
    loaded = Image.open(io.BytesIO(content))
    loaded.load()
    return [vqa(each) for each in (str(path), content, Image.open(path), Image.open(io.BytesIO(content)), loaded)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(qwen, tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(io.BytesIO(encoded(DOG, kind))).transpose(Image.Transpose.ROTATE_270)
    rows = every_way(encoded(DOG, kind, exif=exif), tmp_path / "turned")
    assert_gives(rows, qwen, [[ask(upright, "What is it?"), say("A cat.")]] * len(rows))


def test_transparency_and_deep_grey(qwen, tmp_path):
    palette = Image.new("P", (16, 16))
    palette.putpalette([0, 0, 0])
    cases = {
        encoded(Image.new("RGBA", (16, 16), (0, 0, 0, 0))): (255, 255, 255),
        encoded(Image.new("LA", (16, 16), (0, 51))): (204, 204, 204),
        encoded(palette, "GIF", transparency=0): (255, 255, 255),
        encoded(Image.fromarray(np.full((16, 16), 0x8000, np.uint16))): (128, 128, 128),
        encoded(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), "TIFF"): (0, 255, 255),
    }
    for number, (content, colour) in enumerate(cases.items()):
        rows = every_way(content, tmp_path / str(number))
        assert_gives(rows, qwen, [[ask(Image.new("RGB", (16, 16), colour), "What is it?"), say("A cat.")]] * len(rows))


def test_preparing_decodes_no_pixels(qwen, tmp_path, monkeypatch):
    contents = [encoded(CAT, kind) for kind in ("JPEG", "PNG", "GIF", "BMP", "WEBP")]
    (tmp_path / "cat.jpg").write_bytes(contents[0])
    rows = list(map(vqa, [*contents, str(tmp_path / "cat.jpg"), Image.open(tmp_path / "cat.jpg")]))
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("An image was decoded."))
        assert len(make_sft_dataset(rows, qwen)) == 7


# Bad input


def test_bad_images_name_their_row_and_file_and_can_be_dropped(qwen, folder):
    large = picture(2, (300, 300))
    files = {
        "empty.png": b"",
        "page.png": b"<html></html>",
        "large.png": encoded(large),
        "thin.png": encoded(picture(2, (402, 2))),
    }
    files |= {f"cut.{kind}": encoded(CAT, kind)[:-200] for kind in ("jpeg", "png", "gif", "bmp", "webp", "tiff")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    os.mkfifo(folder / "pipe.png")
    expected = {"gone.png": "missing_image", "pipe.png": "missing_image", "large.png": "image_too_large"}
    expected = dict.fromkeys(files, "bad_image") | expected
    source = write_rows(folder / "train.jsonl", map(vqa, ["cat.png", *expected]))
    with pytest.raises(
        SFTDataError, match=r"train.jsonl, row 1, line 2: its image '.*empty.png' is not an image"
    ) as caught:
        make_sft_dataset(source, qwen, max_image_pixels=80_000)
    for problem, (name, reason) in zip(caught.value.problems, expected.items(), strict=True):
        assert (problem.reason, name in problem.detail) == (reason, True), name
    dataset = make_sft_dataset(source, qwen, max_image_pixels=80_000, on_invalid="drop")
    assert len(dataset) == 1
    assert read_report(dataset).reasons == {"bad_image": 9, "missing_image": 2, "image_too_large": 1}


def test_the_default_limit_is_read_from_the_header(qwen):
    for side in (9_000, 20_000):
        with pytest.raises(SFTDataError, match=r"max_image_pixels=80000000|larger than Pillow will open"):
            make_sft_dataset([vqa(b"P5 %d %d 255 " % (side, side))], qwen)


def test_data_after_a_jpeg_s_end_is_no_fault(qwen):
    content = encoded(CAT, "JPEG")
    assert_same(
        batch_of([vqa(content + b"a camera's notes")], qwen),
        {k: v for k, v in batch_of([vqa(content)], qwen).items() if k != "labels"},
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (llava("<image><image>What?", image="cat.png"), "mark 2 images, but the column 'image' holds 1"),
        (llava("<image>What?", images=["cat.png", "dog.png"]), "mark 1 image, but the column 'images' holds 2"),
        (llava("<image>\nWhat?", image=None), "mark 1 image, but the column 'image' holds 0"),
        (chat("<image>What?", images=[]), "mark 1 image, but the column 'images' holds 0"),
        (chat("What?<image>", images=None), "mark 1 image, but the column 'images' holds 0"),
        (chat([{"type": "image"}, TEXT]), "mark 1 image, but the row holds 0"),
        (chat([{"type": "image"}, TEXT], images=["cat.png"] * 2), "mark 1 image, but the column 'images' holds 2"),
        (vqa(7), "'image' must be a path"),
        (vqa("data:image/png;base64,A"), "not valid base64"),
        (chat([{"type": "input_image", "file_id": "file-1"}, TEXT]), "must be a path"),
        (vqa("s3://bucket/cat.png"), "neither a path nor an http"),
        ({"text": "A cat.", "image": "cat.png"}, "no request"),
        (
            {"messages": [ask("Draw."), ask("cat.png") | {"role": "assistant", "content": [{"image": "cat.png"}]}]},
            "a reply holds",
        ),
        (chat("Hear.", audio="a.wav"), "not audio, video"),
        (chat([{"type": "video", "video": "a.mp4"}, TEXT]), "not audio, video"),
        (chat([{"type": "input_audio", "input_audio": {"data": "AA"}}, TEXT]), "not audio, video"),
        (gemini({"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}), "'audio/wav' content"),
        (chat([{"type": "image_url", "image_url": "data:video/mp4;base64,AAAA"}, TEXT]), "'video/mp4' content"),
    ],
)
def test_bad_rows(qwen, folder, row, message):
    with pytest.raises(SFTDataError, match=f"row 0: .*{message}"):
        make_sft_dataset([row], qwen, image_root=folder)


@pytest.mark.parametrize("name", ["LLaVA", "Alpaca", "OpenAI", "Gemini"])
def test_a_plain_tokenizer_refuses_images(qwen, name):
    with pytest.raises(SFTDataError, match="Pass the model's processor"):
        make_sft_dataset([SPELLINGS[name]], qwen.tokenizer)


def test_what_cannot_hold_images_refuses_them(qwen, folder):
    with pytest.raises(SFTDataError, match="image_root applies to images"):
        make_sft_dataset([{"text": "a b"}], qwen.tokenizer, image_root=folder)
    with pytest.raises(SFTDataError, match="needs a chat template"):
        make_sft_dataset([vqa(CAT)], qwen, chat=False)
    pair = {"prompt": "What is it?", "chosen": "A cat.", "rejected": "A dog.", "images": [CAT]}
    with pytest.raises(SFTDataError, match="a preference pair cannot hold"):
        make_preference_dataset([pair], qwen)
    assert_gives([pair], qwen, [EXPECTED], preference="chosen")
    row, config = {"prompt": "What?", "completion": "A cat.", "image": CAT}, PromptCompletionSFTPreprocessingConfig()
    with pytest.raises(SFTDataError, match="joins only two texts"):
        make_sft_dataset([row], qwen, preprocessing=config)
    with pytest.raises(SFTDataError, match="joins only two texts"):
        tokenize_prompt_completion_example(row, qwen, config)
    with pytest.raises(SFTDataError, match="a packed file holds only tokens"):
        write_packed_parquet(make_sft_dataset([vqa(CAT)], qwen), folder / "packs.parquet", 256)


def test_an_ignored_column_is_not_read(qwen):
    for tokenizer in (qwen, qwen.tokenizer):
        assert "image_slots" not in make_sft_dataset([vqa("gone.png")], tokenizer, ignore=["image"]).column_names


# URLs


@pytest.fixture
def server(folder):
    """The folder on a loopback server. Yields its URL, and the paths that it has been asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        http.shutdown()


def test_a_url_is_fetched_only_if_allowed_and_never_served_stale(qwen, folder, server):
    url, asked = server
    rows = [vqa(f"{url}/cat.png")] * 3
    with pytest.raises(SFTDataError, match="allow_image_urls=True"):
        make_sft_dataset(rows, qwen)
    assert not asked
    assert_gives(rows, qwen, [EXPECTED] * 3, allow_image_urls=True)
    assert asked == ["/cat.png"]
    DOG.save(folder / "cat.png")
    assert_gives(rows, qwen, [[ask(DOG, "What is it?"), say("A cat.")]] * 3, allow_image_urls=True)
    with pytest.raises(SFTDataError, match=r"row 0: .*gone.png' cannot be fetched: .*404") as caught:
        make_sft_dataset([vqa(f"{url}/gone.png?key=secret")], qwen, allow_image_urls=True)
    assert "secret" not in str(caught.value)


def test_paths_in_a_file_at_a_url_start_there(qwen, folder, server):
    write_rows(folder / "train.jsonl", [vqa("cat.png")])
    with pytest.raises(SFTDataError, match="allow_image_urls=True"):
        make_sft_dataset(f"{server[0]}/train.jsonl", qwen)
    assert_gives(f"{server[0]}/train.jsonl", qwen, [EXPECTED], allow_image_urls=True)
