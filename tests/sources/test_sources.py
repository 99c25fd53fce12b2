import gzip
import json
import pickle
import subprocess
import sys

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_sft import make_sft_dataset
from nemo_sft.core.errors import OptionError, RowError, SFTDataError, SourceNotFoundError
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation
from nemo_sft.sources import sources
from nemo_sft.sources.hub import is_hub_name
from nemo_sft.sources.sources import open_source
from tests.formats.test_formats import A, U, calling
from tests.sources.rows import jsonl, numbered, read, rows_of, write

ROWS = numbered(37)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.chdir(tmp_path)


def fingerprint(source, **options):
    return open_source(source, Options(**options)).fingerprint()


@pytest.mark.parametrize(
    "split", ["train[:5]", "train[10%:]", "train[-7:]", "train[:-25%]", "train[:99]", "train[:2]+train[50%:]"]
)
def test_slices_choose_the_rows_that_datasets_would(tmp_path, split):
    write(tmp_path / "set/part-2.jsonl", jsonl(ROWS[:20]))
    write(tmp_path / "set/part-10.jsonl", jsonl(ROWS[20:]))
    bounds = datasets.ReadInstruction.from_spec(split).to_absolute({"train": len(ROWS)})
    expected = [row for bound in bounds for row in ROWS[bound.from_ : bound.to]]
    dataset = datasets.Dataset.from_list(ROWS)
    in_memory = [ROWS, iter(ROWS), dataset, datasets.DatasetDict(train=dataset), dataset.to_iterable_dataset()]
    for source in [*in_memory, "set", "set/*.jsonl", ["set/part-2.jsonl", tmp_path / "set/part-10.jsonl"]]:
        assert rows_of(source, split=split) == expected
    assert rows_of("set", split=split, limit=4) == expected[:4]


def test_origins_count_within_each_file(tmp_path):
    write(tmp_path / "a.jsonl", jsonl(ROWS[:2]))
    write(tmp_path / "b.jsonl", "\n" + jsonl(ROWS[:2]))
    assert [origin for origin, _ in read("*.jsonl", split="train[1:3]")] == [("a.jsonl", 1, 2), ("b.jsonl", 0, 2)]


def test_a_folder_keeps_held_out_files_out_of_training(tmp_path):
    names = ["extra.jsonl", "training.jsonl", "dev-v1.jsonl", "test/0.jsonl", ".hidden/a.jsonl", "README.md"]
    for index, name in enumerate(names):
        write(tmp_path / "set" / name, jsonl([ROWS[index]]))
    assert rows_of("set") == ROWS[:2]
    assert rows_of("set", split="validation") == [ROWS[2]]
    assert rows_of("set", split="test") == [ROWS[3]]
    with pytest.raises(SourceNotFoundError, match=r"no split 'other'.*'test', 'train', 'validation'"):
        read("set", split="other")


def test_saved_datasets_and_selections():
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset, test=dataset.select([5, 3])).save_to_disk(
        "saved", num_shards={"train": 3, "test": 1}
    )
    assert rows_of("saved") == rows_of("saved/train") == ROWS
    assert rows_of("saved", split="test") == rows_of(dataset.select([5, 3])) == [ROWS[5], ROWS[3]]
    assert rows_of(dataset.with_transform(lambda batch: {"text": batch["prompt"]}), limit=1) == [{"text": "q0"}]
    assert rows_of(dataset.to_iterable_dataset().map(lambda row: {"prompt": "p"}), limit=1) == [
        ROWS[0] | {"prompt": "p"}
    ]
    assert dataset.format["type"] is None


def test_fingerprints_follow_content_not_paths(tmp_path):
    a, b, c = (
        write(tmp_path / f"{name}.jsonl", jsonl(rows)) for name, rows in zip("abc", [ROWS, ROWS, ROWS[1:]], strict=True)
    )
    dataset = datasets.Dataset.from_list(ROWS)
    assert fingerprint(a) == fingerprint(b)
    assert fingerprint(ROWS) == fingerprint(json.loads(json.dumps(ROWS)))
    assert fingerprint(dataset) == fingerprint(datasets.Dataset.from_list(ROWS))
    others = [a, c, [a, c], [c, a], ROWS, ROWS[::-1], dataset, dataset.select([0, 1]), dataset.select([1, 0])]
    others += [dataset.to_iterable_dataset().skip(1), [{"x": None}], [{"x": float("nan")}], [{"x": 1}], [{"x": 1.0}]]
    prints = [*map(fingerprint, others), fingerprint(a, limit=3), fingerprint(a, split="train[1:]")]
    assert len(set(prints)) == len(prints)


def test_a_file_source_and_its_chunks_pickle_without_the_rows(tmp_path):
    source = open_source(write(tmp_path / "a.jsonl", jsonl(numbered(5000))), Options())
    assert len(pickle.dumps((source, next(source.chunks())))) < 3000


def test_rows_that_are_not_objects_or_never_end():
    cyclic = {"text": "a"}
    cyclic["self"] = [cyclic, cyclic]
    assert [row.reason for row in rows_of([cyclic, None])] == ["too_deep", "wrong_type"]
    assert fingerprint([cyclic]) != fingerprint([{"text": "a"}])


def arguments_read(source, **options):
    conversations = [read_conversation(row, Options(**options)) for row in rows_of(source)]
    return repr([each.messages[1].tool_calls[0].arguments for each in conversations])


def test_arguments_stay_as_written_wherever_they_can(tmp_path):
    written = [{"x": 1}, {"tint": None}, {"x": 1.5}]
    rows = [calling(arguments) for arguments in written]
    as_strings = datasets.Dataset.from_list([calling(json.dumps(arguments)) for arguments in written])
    texts = pa.array([list(map(json.dumps, row["messages"])) for row in rows])
    pq.write_table(pa.table({"messages": texts.cast(pa.list_(pa.json_()))}), "json.parquet")
    for source in (rows, write(tmp_path / "a.jsonl", jsonl(rows)), as_strings, "json.parquet"):
        assert arguments_read(source) == repr(written)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets has no Json feature")
def test_arguments_stay_as_written_in_a_json_feature():
    written = [{"x": 1}, {"tint": None}, {"x": 1.5}]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    dataset = datasets.Dataset.from_list([calling(arguments) for arguments in written], features)
    dataset.to_parquet("json.parquet")
    assert arguments_read(dataset) == arguments_read("json.parquet") == repr(written)


@pytest.mark.parametrize(
    ("written", "finding", "kept"),
    [
        ([{"x": 1}, {"y": 2}], "'y' is null", [{"x": 1, "y": None}, {"x": None, "y": 2}]),
        ([{"x": 1}, {"x": 1.5}], "may have been written 1", [{"x": 1.0}, {"x": 1.5}]),
    ],
)
def test_what_arrow_may_have_altered_is_never_trained_silently(written, finding, kept):
    dataset = datasets.Dataset.from_list([calling(arguments) for arguments in written])
    dataset.to_parquet("filled.parquet")
    for source in (dataset, "filled.parquet", dataset.to_iterable_dataset().map(lambda row: row)):
        with pytest.raises(RowError, match=f"{finding}.*ambiguous"):
            arguments_read(source)
        assert arguments_read(source, arrow_tools="clean") == repr(written)
        assert arguments_read(source, arrow_tools="keep") == repr(kept)


def test_filled_schemas_are_caught_too():
    tools = [[{"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}] for name in "xy"]
    rows = rows_of(datasets.Dataset.from_list([{"messages": [U, A], "tools": each} for each in tools]))
    with pytest.raises(RowError, match="Tool 0: 'y' is null"):
        read_conversation(rows[0], Options())
    assert [read_conversation(row, Options(arrow_tools="clean")).tools for row in rows] == tools


def labelled(names=("sun", "shade")):
    features = datasets.Features(question=datasets.Value("string"), answer=datasets.ClassLabel(names=list(names)))
    return datasets.Dataset.from_dict({"question": ["Fern?", "Sage?"], "answer": [1, 0]}, features)


def replies(source, tokenizer, **options):
    rows = make_sft_dataset(source, tokenizer, **options)
    return [tokenizer.decode([label for label in row["labels"] if label != -100][:-1]) for row in rows]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_class_is_trained_by_its_name(smol, streaming):
    dataset = labelled()
    dataset.save_to_disk("saved")
    dataset.to_parquet("classes.parquet")
    with open("classes.parquet", "rb") as plain, gzip.open("classes.parquet.gz", "wb") as packed:
        packed.write(plain.read())
    encoded = datasets.Dataset.from_dict({"question": ["Fern?", "Sage?"], "answer": ["shade", "sun"]})
    inputs = [dataset, "saved", "classes.parquet", "classes.parquet.gz", dataset.to_iterable_dataset()]
    for source in (*inputs, dataset.with_transform(dict), encoded.class_encode_column("answer")):
        assert replies(source, smol, streaming=streaming) == ["shade", "sun"]


def test_the_cache_tells_apart_the_names_of_classes(smol):
    for names in (["sun", "shade"], ["dry", "wet"]):
        assert replies(labelled(names), smol) == replies(labelled(names).to_iterable_dataset(), smol) == names[::-1]


def test_a_transform_and_a_kept_column_see_the_number_of_a_class(smol):
    def spelt(row):
        return row | {"answer": ["Sun.", "Shade."][row["answer"]]}

    assert replies(labelled(), smol, transform=spelt) == ["Shade.", "Sun."]
    assert list(make_sft_dataset(labelled(), smol, keep_columns=["answer"])["answer"]) == [1, 0]


def test_a_row_with_no_class_is_refused(smol):
    with pytest.raises(SFTDataError, match="row 0: 'answer' is -1, which is none of"):
        make_sft_dataset(labelled().map(lambda row: {"answer": -row["answer"]}), smol)


@pytest.mark.parametrize(
    ("column", "names", "trained"),
    [
        ("label", ["neg", "pos"], ["shade"]),
        ("label", ["False", "True"], ["shade"]),
        ("label", ["desirable", "undesirable"], ["sun"]),
        ("weight", ["off", "on"], ["shade"]),
        ("weight", ["1", "0"], ["sun"]),
    ],
)
def test_a_class_as_a_verdict_or_a_weight(smol, column, names, trained):
    dataset = labelled().add_column(column, [1, 0]).cast_column(column, datasets.ClassLabel(names=names))
    assert replies(dataset, smol, preference="chosen", on_unsupervised="drop") == trained


def test_a_class_within_messages():
    message = {"role": datasets.ClassLabel(names=["assistant", "user"]), "content": datasets.Value("string")}
    rows = [{"messages": [U | {"role": 1}, A | {"role": 0}]}]
    [row] = rows_of(datasets.Dataset.from_list(rows, datasets.Features(messages=[message])))
    for options in (Options(), Options(roles={0: "assistant", 1: "user"})):
        assert read_conversation(row, options).messages == read_conversation([U, A], Options()).messages


def test_paths_are_not_taken_for_hub_names(tmp_path):
    write(tmp_path / "data/train.jsonl", "")
    assert all(map(is_hub_name, ["squad", "rajpurkar/squad", "openai/gsm8k:main", "org/set-v1.5"]))
    for path in ["data/trian", "dta/train.jsonl", "train.jsnol", "a.jsonl.gz", "./set", "a/b/c", "set/*.json", ""]:
        with pytest.raises(SourceNotFoundError, match=r"No such file|No data file"):
            read(path)
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'data/train\.jsonl'"):
        read("data/trian.jsonl")


def test_an_unreachable_hub_set_names_both_readings():
    with pytest.raises(
        SourceNotFoundError, match=r"no file or folder 'squad'.*'rajpurkar/squad' from the Hugging Face"
    ):
        read("squad")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_hub_loader_on_a_local_repository(tmp_path, monkeypatch, streaming):
    write(tmp_path / "org/set/train.jsonl", jsonl(ROWS))
    write(tmp_path / "org/set/validation.jsonl", jsonl(ROWS[:3]))
    monkeypatch.setattr(sources, "is_hub_name", lambda name: True)
    assert rows_of("org/set", streaming=streaming) == ROWS
    assert read("org/set", split="validation[2:]", streaming=streaming) == [(("org/set", 2, None), ROWS[2])]
    assert (open_source("org/set", Options(streaming=streaming)).size is None) == streaming


def test_a_loading_script_is_never_run(tmp_path, monkeypatch):
    write(tmp_path / "org/set/set.py", "open('ran', 'w').close()")
    monkeypatch.setattr(sources, "is_hub_name", lambda name: True)
    # The consent that datasets 3 would otherwise ask for.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_TRUST_REMOTE_CODE", True, raising=False)
    monkeypatch.setattr(datasets.config, "HF_MODULES_CACHE", tmp_path / "modules")
    with pytest.raises(SourceNotFoundError, match=r"loading script.*pass the Dataset"):
        read("org/set")
    assert not (tmp_path / "ran").exists()


def test_a_set_written_by_a_newer_datasets_is_read_from_its_files(tmp_path, monkeypatch):
    metadata = {"huggingface": json.dumps({"info": {"features": {"prompt": {"_type": "NotYetInvented"}}}})}
    (tmp_path / "org/set").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(ROWS, metadata=metadata), "org/set/train.parquet")
    assert rows_of("org/set") == ROWS
    monkeypatch.setattr(sources, "is_hub_name", lambda name: True)
    with pytest.raises(SourceNotFoundError, match=r"newer release of `datasets`.*pass their folder"):
        read("org/set")


@pytest.mark.parametrize("name", ["json", "csv", "parquet", "text", "imagefolder", "pandas", "json:default"])
def test_the_name_of_a_reader_does_not_load_the_working_folder(tmp_path, name):
    write(tmp_path / "train.jsonl", jsonl(ROWS))
    with pytest.raises(OptionError, match=r"names a reader.*data_files="):
        read(name)


def test_data_files_choose_for_a_reader_or_in_a_folder(tmp_path):
    for index, name in enumerate(["set/a.jsonl", "set/b.jsonl", "set/c.jsonl", "other.jsonl"]):
        write(tmp_path / name, jsonl([ROWS[index]]))
    write(tmp_path / "lines.txt", "one\ntwo\n")
    assert rows_of("json", data_files="set/[ab].jsonl") == ROWS[:2]
    assert rows_of("json", data_files={"train": "other.jsonl", "test": ["set/c.jsonl"]}, split="test") == [ROWS[2]]
    assert rows_of("set", data_files=["c.jsonl", "a*"]) == [ROWS[2], ROWS[0]]
    assert rows_of("text", data_files="lines.txt") == [{"text": "one"}, {"text": "two"}]
    with pytest.raises(SourceNotFoundError, match="data_files has no split 'validation'"):
        read("json", data_files="other.jsonl", split="validation")
    with pytest.raises(OptionError, match=r"data_files applies only to a hub name, a folder"):
        read("other.jsonl", data_files="a.jsonl")


def test_a_token_that_has_no_use_is_announced_and_does_no_harm(tmp_path):
    with pytest.warns(UserWarning, match="token is not used"):
        assert rows_of(write(tmp_path / "a.jsonl", jsonl(ROWS)), token="hf_secret") == ROWS


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([], {}, SFTDataError, "empty"),
        (ROWS, {"split": "train[50:]"}, SFTDataError, "no rows in the chosen split"),
        (ROWS, {"split": "train[5]"}, OptionError, "split must look like"),
        (ROWS, {"split": "train[:101%]"}, OptionError, "percentage"),
        (ROWS, {"revision": "v1"}, OptionError, "revision applies only to a hub name"),
        ("a.jsonl", {"revision": "v1"}, OptionError, "revision applies only to a hub name"),
        (ROWS, {"data_files": "a.jsonl"}, OptionError, "data_files applies only"),
        ("org/set", {"data_files": []}, OptionError, "data_files must be"),
        ("org/set", {"data_files": {"train": 3}}, OptionError, "data_files must be"),
        ("pandas", {"data_files": "a.pkl"}, OptionError, "names a reader"),
        (ROWS[0], {}, OptionError, "not dict"),
        (None, {}, OptionError, "not NoneType"),
    ],
)
def test_bad_calls(source, options, error, message):
    with pytest.raises(error, match=message):
        read(source, **options)


def test_reading_loads_no_heavy_library():
    heavy = "{'torch', 'transformers', 'datasets', 'pandas', 'fsspec', 'aiohttp'}"
    code = f"import sys, nemo_sft.sources.sources; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
