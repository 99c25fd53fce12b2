"""Stored examples and their index: exact, opened without reading tokens, and never used when damaged."""

import json
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError, SFTDataModule, make_sft_dataset, samples
from nemo_sft.core.examples import Example, Examples
from nemo_sft.factories import prepare_examples
from nemo_sft.store.cache import CheckedFolder
from nemo_sft.store.dataset_view import indexed_table, table_of
from nemo_sft.store.imported import ImportedTable
from nemo_sft.store.stored import Shard, digests_of, index_of
from tests.batching.reference import row
from tests.training import toy

tokens = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 1, 1, 0.25])), min_size=2, max_size=6)


def contents(table):
    return [(example.ids.tolist(), example.weights.tolist()) for example in table.take(np.arange(len(table)))]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def flip_byte(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@settings(max_examples=60)
@given(st.lists(tokens, min_size=1, max_size=5))
def test_a_shard_keeps_weights_and_its_index_describes_them(tmp_path_factory, drawn):
    ids = [[token for token, _ in example] for example in drawn]
    weights = [[0, *(weight for _, weight in example[1:])] for example in drawn]
    kinds = [np.float32 if 0.25 in each else bool for each in weights]
    alone = list(map(Example, map(np.array, ids), map(np.array, weights, kinds)))
    examples, places = Examples.join(alone), np.array([(7, n, 2**33 + n) for n in range(len(ids))])
    folder = CheckedFolder(tmp_path_factory.mktemp("shard"))
    folder.write_table("shard", Shard(examples, index_of(examples, places), None).to_table())
    stored, index, _ = Shard.read(folder.path / "shard")
    assert [(each.ids.tolist(), each.weights.tolist()) for each in stored] == list(zip(ids, weights, strict=True))
    assert index["weight"].tolist() == list(map(sum, weights))
    assert index["targets"].tolist() == [np.count_nonzero(each) for each in weights]
    assert index["line"].tolist() == places[:, 2].tolist()
    # A digest is the example's own, whatever its neighbours, and tells apart all that train differently.
    assert index["digest"].tolist() == [digests_of(Examples.join([each]))[0] for each in alone]
    trained_parts = [
        (*zip(own, each, strict=True),)[: len(own) - (not each[-1])] for own, each in zip(ids, weights, strict=True)
    ]
    assert len(set(trained_parts)) == len(set(index["digest"].tolist()))


@pytest.fixture(scope="module")
def mixed_endings(tmp_path_factory):
    """Some examples end in a token that is not trained, and some came as shifted rows that do not record it."""
    rows = [row([100 + n, 3, 4, 5, 6 + n], [False, False, True, True, n % 3 == 0], n % 2 == 0) for n in range(24)]
    return toy.write_files(tmp_path_factory.mktemp("endings"), rows, [9, 1, 14])


derivations = st.sampled_from(
    [
        lambda rows: rows.select(range(len(rows) // 3, len(rows))),
        lambda rows: rows.shuffle(seed=0),
        lambda rows: concatenate_datasets([rows.select([0]), rows]),
        lambda rows: rows.shard(2, 0, contiguous=False),
        lambda rows: rows.with_format("numpy").with_format(None),
        lambda rows: pickle.loads(pickle.dumps(rows)),
    ]
)


@settings(max_examples=30)
@given(st.booleans(), st.booleans(), st.lists(derivations, max_size=3))
def test_the_index_gives_what_reading_the_rows_gives(mixed_endings, shifted, pad, steps):
    dataset = make_sft_dataset(mixed_endings, toy.tokenizer(), 8, shift_labels=shifted, pad=pad)
    for step in steps:
        dataset = step(dataset)
    indexed, scanned = indexed_table(dataset), ImportedTable(Dataset.from_list(dataset.to_list()), shifted)
    assert contents(indexed) == contents(scanned)
    for sizes in ("lengths", "known_lengths", "target_counts"):
        assert getattr(indexed, sizes).tolist() == getattr(scanned, sizes).tolist()
    assert indexed.fingerprint_of_tokens == scanned.fingerprint_of_tokens
    assert not shifted or indexed.fingerprint == scanned.fingerprint


def without_first_target(row):
    first = next(at for at, label in enumerate(row["labels"]) if label != -100)
    return {"labels": [-100 if at == first else label for at, label in enumerate(row["labels"])]}


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.map(without_first_target),
        lambda rows: rows.remove_columns("labels").add_column(
            "labels", [without_first_target(each)["labels"] for each in rows]
        ),
        lambda rows: concatenate_datasets([rows, rows.map(without_first_target)]),
    ],
)
def test_changed_rows_are_read_and_not_taken_from_the_index(mixed_endings, change):
    changed = change(make_sft_dataset(mixed_endings, toy.tokenizer()))
    expected = [sum(label != -100 for label in each["labels"]) for each in changed]
    assert table_of(changed).target_counts.tolist() == expected


def test_a_run_resumes_on_a_saved_copy_of_its_data(mixed_endings, tmp_path):
    make_sft_dataset(mixed_endings, toy.tokenizer(), 32, shift_labels=True).save_to_disk(tmp_path)
    first = toy.data(mixed_endings).train_dataloader()
    next(batches := iter(first))
    resumed = toy.data(load_from_disk(tmp_path))
    resumed.load_state_dict(first.state_dict())
    assert list(map(toy.numbers, resumed.train_dataloader())) == list(map(toy.numbers, batches))


@pytest.mark.parametrize("layout", ["hf", "nemo", "megatron", "maxtext"])
def test_a_source_and_its_dataset_give_the_same_run_although_their_last_token_is_untrained(smol, tmp_path, layout):
    def run(train, **options):
        loader = SFTDataModule(train, tokenizer=smol, seq_length=256, layout=layout, **options).train_dataloader()
        state = loader.state_dict()
        return state, [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in loader]

    def prepared(**options):
        return make_sft_dataset(samples.CHAT, smol, 256, **options)

    assert prepared()[0]["labels"][-1] == -100
    prepared().save_to_disk(tmp_path)
    expected = run(samples.CHAT)
    assert (
        run(prepared()) == run(prepared(pad=True).map(lambda _: {"n": 1})) == run(load_from_disk(tmp_path)) == expected
    )
    assert run(prepared(streaming=True))[1] == run(samples.CHAT, streaming=True)[1]
    assert run(prepared(shift_labels=False)) == run(samples.CHAT, shift_labels=False)
    assert run(prepared(shift_labels=layout in ("hf", "nemo"))) == expected


def test_a_streams_checkpoint_is_that_of_the_releases_whose_rows_were_shifted(smol):
    def state(train, **options):
        return SFTDataModule(train, tokenizer=smol, seq_length=256, **options).train_dataloader().state_dict()

    expected = state(samples.CHAT, streaming=True, shift_labels=True)
    assert (
        state(samples.CHAT, streaming=True)
        == state(make_sft_dataset(samples.CHAT, smol, 256, streaming=True))
        == expected
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes read as Linux does")
def test_a_warm_start_reads_neither_the_source_nor_a_shard(tmp_path, monkeypatch):
    source = tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps(each | {"unused": "x" * 20_000}) + "\n" for each in toy.rows(100)))
    time.sleep(0.05)  # A file that was written this instant is not trusted.
    cold = toy.data(source, cache_dir=tmp_path / "cache").train_dataloader()
    before = bytes_read()
    warm = toy.data(source, cache_dir=tmp_path / "cache").train_dataloader()
    assert (warm.state_dict(), len(warm)) == (cold.state_dict(), len(cold))
    assert bytes_read() - before < source.stat().st_size / 10
    assert "000000.arrow" not in [
        line[-12:] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    ]

    times = source.stat()
    source.write_text(source.read_text().replace("[100,", "[299,", 1))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    edited = toy.data(source, cache_dir=tmp_path / "cache").train_dataloader()
    assert sorted(toy.flat(map(toy.numbers, edited))) == [*range(1, 100), 199]


@pytest.mark.parametrize("victim", ["000002.arrow", "index", "examples.record"])
def test_damage_is_mended_on_opening_even_with_the_old_time_put_back(mixed_endings, tmp_path, victim):
    table = prepare_examples(mixed_endings, toy.tokenizer(), cache_dir=tmp_path)
    expected, path = contents(table), table.entry.path / victim
    whole, times = path.read_bytes(), path.stat()
    time.sleep(0.02)
    flip_byte(path, len(whole) // 2)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert contents(prepare_examples(mixed_endings, toy.tokenizer(), cache_dir=tmp_path)) == expected
    assert victim.endswith("record") or path.read_bytes() == whole


def test_damage_after_opening_stops_the_run_and_a_rerun_mends_it(mixed_endings, tmp_path):
    loader = toy.data(mixed_endings, cache_dir=tmp_path).train_dataloader()
    expected = list(map(toy.numbers, loader))
    [path] = tmp_path.rglob("000002.arrow")
    flip_byte(path, path.read_bytes().index(np.array([120, 3, 4], "<i4").tobytes()))
    loader.set_epoch(0)
    with pytest.raises(SFTDataError, match=r"000002\.arrow is damaged.*Run again"):
        list(loader)
    assert list(map(toy.numbers, toy.data(mixed_endings, cache_dir=tmp_path).train_dataloader())) == expected


def test_a_copied_cache_is_used_as_it_is(mixed_endings, tmp_path):
    expected = make_sft_dataset(mixed_endings, toy.tokenizer(), cache_dir=tmp_path / "a").to_dict()
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    files = {path: path.stat().st_ino for path in copy.rglob("*.arrow")}
    assert make_sft_dataset(mixed_endings, toy.tokenizer(), cache_dir=copy).to_dict() == expected
    assert {path: path.stat().st_ino for path in copy.rglob("*.arrow")} == files


def test_many_small_files_share_shards_and_keep_their_origins(tmp_path):
    for number, each in enumerate(toy.rows(200)):
        (tmp_path / f"{number}.jsonl").write_text("\n" + json.dumps(each))
    dataset = make_sft_dataset(tmp_path, toy.tokenizer(), shift_labels=False)
    assert (len(dataset.cache_files), dataset["input_ids"][:]) == (50, [each["input_ids"] for each in toy.rows(200)])
    expected = [(str(tmp_path / f"{number}.jsonl"), 0, 2) for number in range(200)]
    assert list(table_of(dataset).origins_of(np.arange(200))) == expected


@pytest.mark.parametrize("url", ["memory://cache", "s3://bucket/cache", Path("gs://bucket/cache")])
def test_a_url_is_no_place_to_write(mixed_endings, tmp_path, monkeypatch, url):
    from nemo_sft import write_packed_parquet

    dataset = make_sft_dataset(mixed_endings, toy.tokenizer())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SFTDataError, match="cache_dir must be a path on this machine"):
        make_sft_dataset(mixed_endings, toy.tokenizer(), cache_dir=url)
    with pytest.raises(SFTDataError, match="path must be a path on this machine"):
        write_packed_parquet(dataset, url, 32)
    monkeypatch.setenv("NEMO_SFT_CACHE", str(url))
    with pytest.raises(SFTDataError, match="NEMO_SFT_CACHE must be"):
        make_sft_dataset(mixed_endings, toy.tokenizer())
    assert not list(tmp_path.iterdir())
