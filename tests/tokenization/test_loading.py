"""A tokenizer may be given by name wherever a loaded one may."""

import json

import pyarrow.parquet as pq
import pytest

import nemo_sft
from tests.resources import HUB_TOKENIZERS

ROWS = [{"prompt": "Say", "completion": " yes"}, {"prompt": "Say it again", "completion": " no"}]
ENTRY_POINTS = [
    lambda name: nemo_sft.make_sft_dataset(ROWS, name),
    lambda name: nemo_sft.check_dataset(ROWS, name),
    lambda name: nemo_sft.PackingCollator(name),
    lambda name: nemo_sft.SFTDataModule(ROWS, tokenizer=name, seq_length=16),
]


def test_a_name_gives_what_the_loaded_tokenizer_gives(gpt2, tmp_path):
    def results(tokenizer):
        dataset = nemo_sft.make_sft_dataset(ROWS, tokenizer)
        nemo_sft.write_packed_parquet(dataset, tmp_path / "p.parquet", 16, pad_to_multiple_of=8, tokenizer=tokenizer)
        batch = nemo_sft.PaddingCollator(tokenizer)(
            [{key: row[key] for key in ("input_ids", "labels")} for row in dataset]
        )
        return dataset.cache_files, batch["input_ids"].tolist(), pq.read_table(tmp_path / "p.parquet").to_pylist()

    assert results(HUB_TOKENIZERS["gpt2"]) == results(gpt2)


@pytest.mark.parametrize("call", ENTRY_POINTS)
def test_a_bad_name_is_an_os_error(call, tmp_path):
    (tmp_path / "vocab.json").write_text("{}")
    for name in (tmp_path / "nothing", tmp_path, tmp_path / "vocab.json"):
        with pytest.raises(OSError, match=name.name) as caught:
            call(name)
        assert isinstance(caught.value, nemo_sft.SFTDataError)


@pytest.mark.parametrize("call", ENTRY_POINTS)
def test_a_tokenizers_own_code_is_neither_run_nor_offered(call, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "y")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(OSError, match="trust_remote_code"):
        call(tmp_path)
    assert (asked, (tmp_path / "ran").exists()) == ([], False)
