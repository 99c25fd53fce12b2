"""Every public way in, held to one expected example."""

import pickle

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import nemo_sft
from tests.batching.reference import LAYOUTS, predictions, predictions_of_batch, row


def check_every_entry_point(tokenizer, source_row, ids, trained, pad_id, folder, maxtext_pad_id=None):
    expected = row(ids, trained, shifted=False)
    taught = predictions([(ids, trained)])

    dataset = nemo_sft.make_sft_dataset([source_row], tokenizer)
    for (prepared,) in (dataset, nemo_sft.make_sft_dataset([source_row], tokenizer, streaming=True)):
        assert {key: prepared[key] for key in expected} == expected
        assert prepared["___PAD_TOKEN_IDS___"]["input_ids"] == pad_id

    for layout in LAYOUTS:
        for collator in (nemo_sft.PackingCollator, nemo_sft.PaddingCollator):
            batch = pickle.loads(pickle.dumps(collator(tokenizer, layout=layout, pad_to_multiple_of=128)))([expected])
            assert predictions_of_batch(batch, layout) == taught
            if layout == "maxtext":
                assert batch["targets"][0, -1] == (pad_id if maxtext_pad_id is None else maxtext_pad_id)
            else:
                assert batch["input_ids"][0, -1] == pad_id

    data = nemo_sft.SFTDataModule([source_row], tokenizer=tokenizer, seq_length=128, streaming=True, num_workers=1)
    data.setup("fit")
    assert [predictions_of_batch(batch, "hf") for batch in data.train_dataloader()] == [taught]

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=max(*ids, pad_id) + 1, **sizes))
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[])
    trainer = nemo_sft.PackedTrainer(
        model, arguments, train_dataset=[source_row], processing_class=tokenizer, seq_length=128
    )
    assert [predictions_of_batch(batch, "hf") for batch in trainer.get_train_dataloader()] == [taught]

    report = nemo_sft.check_dataset([source_row], tokenizer)
    assert report.totals.supervised_tokens == len(taught)
    (pieces,) = nemo_sft.inspect_row([source_row], tokenizer).examples
    assert [token for piece in pieces for token in piece.ids] == ids
