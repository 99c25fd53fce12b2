"""Megatron-Bridge's own data code, run on our batches and files. It needs Python 3.12 and triton."""

import sys
from dataclasses import asdict
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nemo_sft
from tests import resources
from tests.batching.reference import predictions
from tests.interop.packages import require

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="Megatron-Bridge needs Python 3.12")

# These packages' __init__ files import every model, and with them CUDA libraries, so they are not run.
PACKAGES = ["", ".data", ".data.packing", ".training", ".training.utils", ".utils"]


@pytest.fixture(scope="module")
def bridge():
    """Imports one of Bridge's modules."""
    require("megatron.bridge")
    for name in (f"megatron.bridge{suffix}" for suffix in PACKAGES):
        parent = import_module(name.rpartition(".")[0])
        sys.modules[name] = module_from_spec(PathFinder.find_spec(name, parent.__path__))
    return lambda name: import_module(f"megatron.bridge.{name}")


@pytest.fixture(scope="module", params=["qwen3", "llama2-chat"])
def tokenizer(bridge, request):
    from megatron.core.tokenizers import MegatronTokenizer

    path = str(resources.shared(f"tokenizers/{request.param}"))
    return MegatronTokenizer.from_pretrained(path, {"library": "huggingface"})


@pytest.fixture(scope="module")
def dataset(tokenizer):
    rows = [{"prompt": "Count" + " on" * (n % 7), "completion": " one" * (n % 11 + 1)} for n in range(40)]
    return nemo_sft.make_sft_dataset(rows, tokenizer, shift_labels=False)


def predictions_of(dataset):
    return predictions((row["input_ids"], [label != -100 for label in row["labels"]]) for row in dataset)


def run_loop(bridge, batch, multiple):
    """What Bridge's loop would teach, and the real length of each segment that has any."""
    taught, lengths = [], []
    micro_batches, width = bridge("data.batch_utils").prepare_finetuning_batch(iter([batch]), len(batch["tokens"]), 0)
    for micro in micro_batches:
        params = bridge("training.utils.packed_seq_utils").get_packed_seq_params(micro)
        real, padded = bridge("training.utils.packed_seq_utils").get_packed_seq_q_cu_seqlens(params)
        assert (padded[-1], params.max_seqlen_q) == (width, padded.diff().max())
        assert not (padded % multiple).any()
        assert params.pad_between_seqs or torch.equal(real, padded)
        assert params.seq_idx is None or params.seq_idx.shape == (1, width)
        tokens, labels, mask = (micro[key][0].tolist() for key in ("tokens", "labels", "loss_mask"))
        for (start, end), length in zip(pairwise(padded.tolist()), real.diff().tolist(), strict=True):
            taught += [(tuple(tokens[start : at + 1]), labels[at]) for at in range(start, start + length) if mask[at]]
            if count := int((~micro["padding_mask"][0, start:end]).sum()):
                assert count == length
                lengths.append(count)
    return sorted(taught), sorted(lengths)


@pytest.mark.parametrize("multiple", [1, 8])
def test_its_loop_takes_our_batches(bridge, tokenizer, dataset, multiple):
    collate = nemo_sft.PackingCollator(tokenizer, 64, layout="megatron", shifted=False, pad_to_multiple_of=multiple)
    lengths = sorted(len(row["input_ids"]) for row in dataset)
    assert run_loop(bridge, collate(list(dataset)), multiple) == (predictions_of(dataset), lengths)


@pytest.mark.parametrize(("multiple", "name_eos"), [(1, False), (8, False), (8, True)])
def test_its_reader_takes_our_files(bridge, tokenizer, dataset, tmp_path, multiple, name_eos):
    path = tmp_path / "packs.parquet"
    options = {"pad_to_multiple_of": multiple, "tokenizer": tokenizer if name_eos else None}
    count = nemo_sft.write_packed_parquet(dataset, path, 64, **options)
    packs = bridge("data.packing.parquet").GPTSFTPackedParquetDataset(
        str(path),
        tokenizer,
        pad_seq_to_mult=multiple,
        max_seq_length=64,
        prompt_template="{input} {output}",
        label_key="output",
        truncation_field="input",
    )
    batch = packs.collate_fn([packs[index] for index in range(count)])
    lengths = sorted(len(row["input_ids"]) - 1 for row in dataset)
    assert run_loop(bridge, batch, multiple) == (predictions_of(dataset), lengths)


_texts = st.text("ab é\n", min_size=1, max_size=12).map("x{}y".format)


@given(
    row=st.fixed_dictionaries({"messages": _texts, "output": _texts}),
    fields=st.fixed_dictionaries(
        {
            "separator": st.sampled_from(["", " ", "\n"]),
            "loss_mode": st.sampled_from(["completion", "full"]),
            "add_sep": st.booleans(),
            "truncation_method": st.sampled_from(["left", "right"]),
        }
    ),
    limit=st.none() | st.integers(3, 20),
)
def test_its_function_gives_the_same_tensors(bridge, tokenizer, row, fields, limit):
    theirs = bridge("data.sft_processing")
    config = theirs.PromptCompletionSFTPreprocessingConfig(
        prompt_column="messages", completion_column="output", **fields
    )
    skipped = bridge("data.token_utils").extract_skipped_token_ids(tokenizer)
    arguments = {"tokenizer_or_processor": tokenizer, "preprocessing": config, "skipped_tokens": skipped}
    results = [
        asdict(system.tokenize_prompt_completion_example(row, **arguments, max_length=limit))
        for system in (nemo_sft, theirs)
    ]
    torch.testing.assert_close(*results)
