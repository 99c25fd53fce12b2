"""Our rows in a stock Trainer and in TRL's SFTTrainer: trained rightly, or stopped."""

import copy

import pytest
import torch
from datasets import Dataset, concatenate_datasets, load_from_disk
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, DataLoader, random_split
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer, TrainerCallback
from trl import SFTTrainer, pack_dataset

from nemo_sft import PackingCollator, PaddingCollator, SFTDataError, make_sft_dataset, make_squad_dataset, samples
from tests.training import runs, toy
from tests.training.test_sft_config import config, small

EXAMPLES = toy.rows(8)
TOKENIZER = toy.tokenizer()
SEQ2SEQ = DataCollatorForSeq2Seq(TOKENIZER)


def rows(**options):
    return make_sft_dataset(EXAMPLES, TOKENIZER, 32, **options)


def shifted(**options):
    return rows(shift_labels=True, **options)


def stock(folder, dataset, collator=None, kind=Trainer, **changes):
    arguments = runs.training_arguments(folder, max_steps=1, per_device_train_batch_size=8, **changes)
    return kind(toy.model(), arguments, collator, dataset, dataset)


def trl(folder, dataset, collator=None, **changes):
    arguments = config(folder, max_steps=1, per_device_train_batch_size=8, **changes)
    return SFTTrainer(toy.model(), arguments, collator, dataset, processing_class=copy.deepcopy(TOKENIZER))


def assert_trains_exactly(trainer):
    trainer.train()
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), EXAMPLES, [range(8)], runs.LR)[0])


WRONG = {
    "TRL": lambda folder: trl(folder, shifted()),
    "TRL, packing": lambda folder: trl(folder, shifted(), packing=True),
    "TRL, all columns": lambda folder: trl(folder, shifted(), remove_unused_columns=False),
    "TRL, split": lambda folder: trl(folder, shifted().shuffle(0).train_test_split(2)["train"]),
    "TRL, stream": lambda folder: trl(folder, shifted(streaming=True)),
    "no collator": lambda folder: stock(folder, shifted(pad=True)),
    "seq2seq collator": lambda folder: stock(folder, shifted(), SEQ2SEQ),
    "a collator that makes labels": lambda folder: stock(
        folder, shifted(pad=True), DataCollatorForLanguageModeling(TOKENIZER, False)
    ),
    "own collator": lambda folder: stock(folder, shifted(), lambda batch: SEQ2SEQ(batch)),
    "a shifted layout": lambda folder: stock(folder, shifted(), PaddingCollator(TOKENIZER, layout="nemo")),
    "derived": lambda folder: stock(folder, shifted().select([3, 1, 2]).filter(bool).map(lambda _: {"n": 1}), SEQ2SEQ),
    "mapped by workers": lambda folder: stock(folder, shifted().map(lambda _: {"n": 1}, num_proc=2), SEQ2SEQ),
    "a slice, repeated": lambda folder: stock(folder, shifted().take(5).add_column("n", [1] * 5).repeat(2), SEQ2SEQ),
    "read by workers": lambda folder: stock(folder, shifted(streaming=True), SEQ2SEQ, dataloader_num_workers=1),
    "fewer columns": lambda folder: stock(folder, shifted().select_columns(["input_ids", "labels"]), SEQ2SEQ),
    "as tensors": lambda folder: stock(folder, shifted(pad=True).with_format("torch")),
    "made iterable": lambda folder: stock(folder, shifted().to_iterable_dataset(), SEQ2SEQ),
    "torch's subset": lambda folder: stock(folder, random_split(shifted(), [6, 2])[0], SEQ2SEQ),
    "torch's concatenation": lambda folder: stock(folder, ConcatDataset([shifted(), shifted()]), SEQ2SEQ),
    "stream": lambda folder: stock(folder, shifted(streaming=True, pad=True).shuffle(0)),
}


@pytest.mark.parametrize("use", WRONG)
def test_a_second_shift_is_refused(tmp_path, use):
    PackingCollator(TOKENIZER)([shifted()[0]])  # Used elsewhere, which does not help this trainer.
    with pytest.raises(SFTDataError, match="two tokens ahead"):
        WRONG[use](tmp_path).train()


def test_squad_rows_are_refused_too(tmp_path, smol):
    dataset = make_squad_dataset(smol, 256, dataset_name=samples.SQUAD)
    with pytest.raises(SFTDataError, match="shift_labels=False"):
        Trainer(small(smol), runs.training_arguments(tmp_path), train_dataset=dataset)


def test_packs_that_have_lost_their_labels_are_refused(tmp_path):
    """The packing of TRL 0.24 makes such rows."""
    with pytest.raises(SFTDataError, match="would train prompts too"):
        trl(tmp_path, pack_dataset(rows().select_columns("input_ids"), 32), dataset_kwargs=AS_THEY_ARE)


def aligned(row):
    return {"input_ids": [*row["input_ids"], row["labels"][-1]], "labels": [-100, *row["labels"]]}


def reloaded(folder, dataset):
    dataset.save_to_disk(folder / "saved")
    return load_from_disk(folder / "saved")


def through_parquet(folder):
    rows().to_parquet(folder / "rows.parquet")
    return Dataset.from_parquet(str(folder / "rows.parquet"), cache_dir=str(folder))


def of_both_kinds(folder):
    return reloaded(folder, concatenate_datasets([rows().take(4), shifted().skip(4)]))


AS_THEY_ARE = {"skip_prepare_dataset": True}
ON_EACH_RANK = {"accelerator_config": {"dispatch_batches": False}}
RIGHT = {
    "TRL": lambda folder: trl(folder, rows()),
    "TRL, from disk": lambda folder: trl(folder, reloaded(folder, rows())),
    "TRL, stream": lambda folder: trl(folder, rows(streaming=True)),
    "no collator": lambda folder: stock(folder, rows(pad=True)),
    "from disk": lambda folder: stock(folder, reloaded(folder, rows()).map(lambda _: {"n": 1}), SEQ2SEQ),
    "joined": lambda folder: stock(folder, concatenate_datasets([rows().take(3), rows().skip(3)]), SEQ2SEQ),
    "Parquet": lambda folder: stock(folder, through_parquet(folder), SEQ2SEQ),
    "made iterable": lambda folder: stock(folder, rows().to_iterable_dataset(), SEQ2SEQ),
    "our collator": lambda folder: stock(folder, rows(), PackingCollator(TOKENIZER)),
    "our collator, both kinds": lambda folder: stock(folder, of_both_kinds(folder), PackingCollator(TOKENIZER)),
    "shifted, TRL, packing collator": lambda folder: trl(folder, shifted(), PackingCollator(TOKENIZER)),
    "shifted, TRL, padding collator": lambda folder: trl(folder, shifted(), PaddingCollator(TOKENIZER)),
    "shifted, packing collator": lambda folder: stock(folder, shifted(pad=True), PackingCollator(TOKENIZER, 32)),
    "shifted, wrapped collator": lambda folder: stock(folder, shifted(), lambda rows: PackingCollator(TOKENIZER)(rows)),
    "aligned by map": lambda folder: stock(folder, shifted().map(aligned, remove_columns="attention_mask"), SEQ2SEQ),
    "shifted stream": lambda folder: stock(folder, shifted(streaming=True), PackingCollator(TOKENIZER), **ON_EACH_RANK),
    "PackedTrainer, both kinds": lambda folder: runs.packed_trainer(
        folder, of_both_kinds(folder), arguments={"per_device_train_batch_size": 8}, eval_dataset=shifted()
    ),
}


@pytest.mark.parametrize("use", RIGHT)
def test_right_uses_are_exact(tmp_path, use):
    assert_trains_exactly(RIGHT[use](tmp_path))


def nemo_loss(outputs, labels, **_):
    return cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


class NemoTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        return nemo_loss(model(inputs["input_ids"]), inputs["labels"])


def test_a_loss_of_ones_own_may_use_shifted_labels(tmp_path):
    assert_trains_exactly(stock(tmp_path, shifted(), SEQ2SEQ, NemoTrainer))
    assert_trains_exactly(
        stock(tmp_path, shifted(), SEQ2SEQ, lambda *given: Trainer(*given, compute_loss_func=nemo_loss))
    )
    (batch,) = DataLoader(shifted(pad=True).with_format("torch"), 8)
    model = toy.model()
    torch.testing.assert_close(nemo_loss(model(batch["input_ids"]), batch["labels"]), toy.token_mean(model, EXAMPLES))


def test_a_callback_may_read_shifted_rows(tmp_path):
    class Reader(TrainerCallback):
        def on_step_end(self, *_, **__):
            assert len(shifted()) == 8

    trainer = stock(tmp_path, rows(), SEQ2SEQ)
    trainer.add_callback(Reader())
    assert_trains_exactly(trainer)


def test_trls_max_length_cuts_prepared_rows(tmp_path):
    """As the manual warns."""
    examples = [{"input_ids": list(range(5, 25)), "labels": list(range(5, 25))}]
    trainer = trl(tmp_path, make_sft_dataset(examples, TOKENIZER), PackingCollator(TOKENIZER), max_length=8)
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].tolist() == [list(range(5, 13))]
