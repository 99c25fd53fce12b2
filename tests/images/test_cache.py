"""Images are known by their content: in the cache, in saved datasets, and when rows are compared."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from nemo_sft import Mixture, PaddingCollator, SFTDataError, SFTDataModule, check_dataset, make_sft_dataset, read_report
from nemo_sft.core.errors import Origin
from nemo_sft.core.examples import Example, Examples, ImageFile, PlacedImage
from nemo_sft.core.options import Options
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.store.dataset_view import table_of
from nemo_sft.store.prefixes import sort_by_prefix
from nemo_sft.store.stored import StoredTable
from tests.images import families
from tests.images.checks import assert_gives, assert_same, encoded, vqa, write_rows
from tests.images.families import ask, picture, processors_own, say

SAVED = Path(__file__).with_name("saved_images_v1")


def chats(*seeds):
    return [[ask(*[picture(seed)] * (seed is not None), "What is it?"), say("A cat.")] for seed in seeds]


def write(folder, *seeds):
    """A file of rows with an image each. BMP files of one size are equally long."""
    for number, seed in enumerate(seeds):
        picture(seed).save(folder / f"{number}.bmp")
    return write_rows(folder / "train.jsonl", [vqa(f"{number}.bmp") for number in range(len(seeds))])


def test_an_edited_image_is_never_served_stale(qwen, tmp_path):
    source = write(tmp_path, 0, 1)
    before = make_sft_dataset(source, qwen)
    assert make_sft_dataset(source, qwen).cache_files == before.cache_files
    for seed in (2, 3, 1):
        picture(seed).save(tmp_path / "1.bmp")
        assert_gives(source, qwen, chats(0, seed))
    assert table_of(make_sft_dataset(source, qwen)).fingerprint == table_of(before).fingerprint
    picture(4).save(tmp_path / "1.bmp")
    assert table_of(make_sft_dataset(source, qwen)).fingerprint != table_of(before).fingerprint
    with pytest.raises(SFTDataError, match=r"1.bmp' has changed since"):
        PaddingCollator(qwen)(list(before))
    with pytest.raises(SFTDataError, match=r"row 1: .*1.bmp' has changed"):
        make_sft_dataset(before, qwen)
    (tmp_path / "1.bmp").unlink()
    with pytest.raises(SFTDataError, match=r"row 1, line 2: .*cannot be read"):
        make_sft_dataset(source, qwen)


def test_a_dropped_row_returns_once_its_image_does(qwen, tmp_path):
    source = write(tmp_path, 0, 1)
    (tmp_path / "1.bmp").rename(tmp_path / "away")
    assert_gives(source, qwen, chats(0), on_invalid="drop")
    (tmp_path / "away").rename(tmp_path / "1.bmp")
    assert_gives(source, qwen, chats(0, 1), on_invalid="drop")


def test_rows_in_memory_are_known_by_their_images(qwen):
    for seed in (0, 1):
        assert_gives([vqa(picture(seed))], qwen, chats(seed))
        assert_gives([vqa(encoded(picture(seed), "BMP"))], qwen, chats(seed))


def test_a_processor_s_settings_are_in_the_key(qwen):
    rows = [vqa(picture(0))]
    for processor in (qwen, families.new_processor("qwen2_5_vl", max_pixels=256)):
        assert_gives(rows, processor, chats(0))


def test_the_cache_copies_an_embedded_image_once_and_makes_a_lost_copy_again(qwen, tmp_path):
    rows = [vqa(encoded(picture(0)))] * 3
    make_sft_dataset(rows, qwen, cache_dir=tmp_path)
    (copy,) = tmp_path.rglob("*.image")
    assert not any(rows[0]["image"] in file.read_bytes() for file in tmp_path.rglob("*.arrow"))
    copy.unlink()
    assert_gives(rows, qwen, chats(0, 0, 0), cache_dir=tmp_path)


def test_repeats_are_found_by_the_image_s_content(qwen, tmp_path):
    source = write(tmp_path, 0, 1, 0)
    assert_gives(source, qwen, chats(0, 1), dedupe=True)
    (finding,) = check_dataset(source, qwen, val=[vqa(picture(5))]).findings
    assert (finding.kind, [origin.row for origin in finding.origins]) == ("duplicate", [2])
    picture(2).save(tmp_path / "2.bmp")
    assert_gives(source, qwen, chats(0, 1, 2), dedupe=True)


def test_no_prefix_ends_inside_an_image():
    def example(digest):
        image = PlacedImage(1, 4, ImageFile(digest, 1, 1, "a.png"))
        return Example(np.array([5, 9, 9, 9, 6, 7], np.int32), np.ones(6, bool), [image])

    # The first two start alike.
    examples = Examples.join([example(digest * 16) for digest in ("00", "00", "11")] + [example("00" * 4 + "22" * 12)])
    assert sorted(sort_by_prefix(examples, examples.lengths).shared.tolist()) == [0, 1, 1, 6]


def test_shards_with_and_without_images(qwen, tmp_path):
    picture(0).save(tmp_path / "0.png")
    rows = [{"question": "What is it?", "answer": "A cat."}] * 4100
    source = write_rows(tmp_path / "train.jsonl", [vqa("0.png"), *rows, vqa("0.png")])
    dataset = make_sft_dataset(source, qwen, num_proc=1)
    assert len(dataset.cache_files) > 2
    assert isinstance(table := table_of(dataset), StoredTable)
    assert np.flatnonzero(table.image_slots).tolist() == [0, 4101]
    assert list(map(len, table.take(np.array([4101, 3000, 0])).images)) == [1, 0, 1]
    assert_same(
        PaddingCollator(qwen)([dataset[0], dataset[3000], dataset[-1]]), processors_own(qwen, chats(0, None, 0))
    )


def test_a_worker_prepares_images_from_a_pickled_pipeline(qwen):
    rows = [(Origin("list", 0), vqa(picture(0)))]
    pipeline = pickle.loads(pickle.dumps(Pipeline(qwen, Options())))
    assert pipeline.encode_rows(rows).examples.ids.tolist() == processors_own(qwen, chats(0))["input_ids"][0].tolist()


def only_batch(source, processor, **settings):
    module = SFTDataModule(
        source, tokenizer=processor, seq_length=256, batch_size=8, packing=False, shuffle=False, **settings
    )
    module.setup("fit")
    (batch,) = module.train_dataloader()
    return batch


def test_a_saved_dataset_holds_its_images(qwen, tmp_path):
    (tmp_path / "data").mkdir()
    parts = [write(tmp_path / "data", 0, 1), [vqa(picture(2))], [{"question": "What is it?", "answer": "A cat."}]]
    joined = datasets.concatenate_datasets(
        [make_sft_dataset(each, qwen, cache_dir=tmp_path / "data") for each in parts]
    )
    joined.save_to_disk(tmp_path / "saved")
    fingerprint = table_of(joined).fingerprint
    shutil.rmtree(tmp_path / "data")
    saved, expected = datasets.load_from_disk(tmp_path / "saved"), processors_own(qwen, chats(0, 1, 2, None))
    assert table_of(saved).fingerprint == fingerprint
    assert_same(PaddingCollator(qwen)(list(saved.with_format("torch"))), expected)
    assert_gives(tmp_path / "saved", qwen, chats(0, 1, 2, None))
    pixels = processors_own(qwen, chats(2, 0))["pixel_values"]
    assert torch.equal(only_batch(saved.select([2, 3, 0]), qwen)["pixel_values"], pixels)


def test_a_dataset_saved_with_version_1_opens(qwen):
    saved = datasets.load_from_disk(SAVED)
    assert '{"nemo_sft_images": 1}' in saved.info.description
    assert read_report(saved).rows_kept == 3
    expected = processors_own(qwen, chats(0, None, 1))
    assert_same(PaddingCollator(qwen)(list(saved)), expected)
    assert torch.equal(only_batch(saved, qwen)["pixel_values"], expected["pixel_values"])
    saved.info.description = saved.info.description.replace('"nemo_sft_images": 1', '"nemo_sft_images": 2')
    for use in (table_of, lambda rows: make_sft_dataset(rows, qwen)):
        with pytest.raises(SFTDataError, match="newer nemo_sft"):
            use(saved)


def test_a_mixture_of_text_and_images(qwen):
    batch = only_batch(Mixture({"text": [{"question": "2+2?", "answer": "4"}], "images": [vqa(picture(0))]}), qwen)
    assert len(batch["input_ids"]) == 2
    assert torch.equal(batch["pixel_values"], processors_own(qwen, chats(0))["pixel_values"])


def test_text_needs_no_pillow():
    program = (
        "import sys; sys.modules['PIL'] = None\n"
        "import nemo_sft.audit.check, nemo_sft.factories\n"
        "from nemo_sft.core.options import Options\n"
        "from nemo_sft.formats import read_conversation\n"
        "print(read_conversation({'question': 'a', 'answer': 'b', 'image': None}, Options()).messages[1].content)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "b\n"
