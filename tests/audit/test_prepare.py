import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from nemo_sft import PromptCompletionSFTPreprocessingConfig, SFTDataModule, make_sft_dataset
from nemo_sft.samples import CHAT, SQUAD
from tests.audit.rows import MESSY


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*.arrow")}


@pytest.mark.parametrize(
    ("rows", "flags", "options"),
    [
        (MESSY[:1], "", {}),
        (
            MESSY,
            "--overflow fit --on-invalid drop --on-unsupervised drop --chat "
            "--skipped-tokens 9,3 --chat-template-kwargs think=False",
            {
                "overflow": "fit",
                "on_invalid": "drop",
                "on_unsupervised": "drop",
                "chat": True,
                "skipped_tokens": [3, 9],
                "chat_template_kwargs": {"think": False},
            },
        ),
        ([{"q": "a", "1": "b"}], "--columns prompt=q,completion=1", {"columns": {"prompt": "q", "completion": "1"}}),
        (
            [{"prompt": "a", "completion": "b"}],
            "--preprocessing add_bos=true",
            {"preprocessing": PromptCompletionSFTPreprocessingConfig(add_bos=True)},
        ),
    ],
)
def test_training_opens_the_entry_that_was_prepared(run, write, smol_folder, rows, flags, options):
    result = run("prepare", write(rows), "--seq-length", 64, "--cache-dir", "cache", "--json", *flags.split())
    before = files_in("cache")
    dataset = make_sft_dataset("train.jsonl", smol_folder, 64, cache_dir="cache", **options)
    SFTDataModule("train.jsonl", tokenizer=smol_folder, seq_length=64, cache_dir="cache", **options).setup("fit")
    assert files_in("cache") == before
    [prepared] = json.loads(result.stdout)["sources"]
    assert (prepared["cache"], prepared["examples"]) == (
        str(Path(dataset.cache_files[0]["filename"]).parent),
        len(dataset),
    )


def test_the_export_holds_every_example_of_every_source(run, tmp_path, smol):
    path = tmp_path / "new" / "packs.parquet"
    result = run("prepare", CHAT, SQUAD, "--seq-length", 256, "--export", path, "--export-mask", "aligned")
    assert f"Exported {pq.read_metadata(path).num_rows} packs" in result.stdout
    exported = make_sft_dataset(path, smol, mask_alignment="aligned")
    direct = [row for source in (CHAT, SQUAD) for row in make_sft_dataset(source, smol, 256)]

    def targets(rows):
        return sorted([label for label in row["labels"] if label != -100] for row in rows)

    assert targets(exported) == targets(direct)


@pytest.mark.parametrize("flag", [("--seed", 1), ("--export-mask", "aligned")])
def test_a_flag_of_the_export_is_refused_without_one(run, flag):
    assert f"{flag[0]} applies only to --export" in run("prepare", CHAT, *flag).stderr


def test_bad_rows_stop_it(run, write):
    result = run("prepare", write(MESSY))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "train.jsonl, row 1, line 3" in result.stderr
    assert "pass --on-invalid drop" in result.stderr
