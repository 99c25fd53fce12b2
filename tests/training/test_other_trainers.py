"""Our rows in a stock Trainer and in TRL's SFTTrainer: trained rightly, or warned about."""

import copy
import warnings

import pytest
from torch.utils.data import ConcatDataset, random_split
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer, TrainerCallback
from trl import SFTTrainer

from nemo_sft import PackingCollator, PaddingCollator, make_sft_dataset, make_squad_dataset, samples
from tests.training import runs, toy
from tests.training.test_sft_config import config, small

EXAMPLES = toy.rows(8)
TOKENIZER = toy.tokenizer()
SEQ2SEQ = DataCollatorForSeq2Seq(TOKENIZER)


def rows(**options):
    return make_sft_dataset(EXAMPLES, TOKENIZER, 32, **options)


def stock(folder, dataset, collator=None, **changes):
    arguments = runs.training_arguments(folder, max_steps=1, per_device_train_batch_size=8, **changes)
    return Trainer(toy.model(), arguments, collator, dataset, dataset)


def trl(folder, dataset, collator=None, **changes):
    arguments = config(folder, max_steps=1, per_device_train_batch_size=8, **changes)
    return SFTTrainer(toy.model(), arguments, collator, dataset, processing_class=copy.deepcopy(TOKENIZER))


def train(make):
    """The trainer, and how often it was warned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = make()
        trainer.train()
    return trainer, sum("will train on the wrong targets" in str(each.message) for each in caught)


WRONG = {
    "TRL": lambda folder: trl(folder, rows()),
    "TRL, packing": lambda folder: trl(folder, rows(), packing=True),
    "TRL, all columns": lambda folder: trl(folder, rows(), remove_unused_columns=False),
    "TRL, split": lambda folder: trl(folder, rows().shuffle(0).train_test_split(2)["train"]),
    "TRL, stream": lambda folder: trl(folder, rows(streaming=True)),
    "no collator": lambda folder: stock(folder, rows(pad=True)),
    "seq2seq collator": lambda folder: stock(folder, rows(), SEQ2SEQ),
    "a collator that makes labels": lambda folder: stock(
        folder, rows(pad=True), DataCollatorForLanguageModeling(TOKENIZER, False)
    ),
    "own collator": lambda folder: stock(folder, rows(), lambda batch: SEQ2SEQ(batch)),
    "a shifted layout": lambda folder: stock(folder, rows(), PaddingCollator(TOKENIZER, layout="nemo")),
    "derived": lambda folder: stock(folder, rows().select([3, 1, 2]).filter(bool).map(lambda _: {"n": 1}), SEQ2SEQ),
    "fewer columns": lambda folder: stock(folder, rows().select_columns(["input_ids", "labels"]), SEQ2SEQ),
    "as tensors": lambda folder: stock(folder, rows(pad=True).with_format("torch")),
    "made iterable": lambda folder: stock(folder, rows().to_iterable_dataset(), SEQ2SEQ),
    "torch's subset": lambda folder: stock(folder, random_split(rows(), [6, 2])[0], SEQ2SEQ),
    "torch's concatenation": lambda folder: stock(folder, ConcatDataset([rows(), rows()]), SEQ2SEQ),
    "stream": lambda folder: stock(folder, rows(streaming=True, pad=True).shuffle(0)),
}


@pytest.mark.parametrize("use", WRONG)
def test_a_second_shift_gives_one_warning(tmp_path, use):
    PackingCollator(TOKENIZER)([rows()[0]])  # Used elsewhere, which does not help this trainer.
    assert train(lambda: WRONG[use](tmp_path))[1] == 1


def test_squad_rows_are_watched_too(tmp_path, smol):
    dataset = make_squad_dataset(smol, 256, dataset_name=samples.SQUAD)
    with pytest.warns(UserWarning, match="shift_labels=False"):
        Trainer(small(smol), runs.training_arguments(tmp_path), train_dataset=dataset)


def aligned(row):
    return {"input_ids": [*row["input_ids"], row["labels"][-1]], "labels": [-100, *row["labels"]]}


RIGHT = {
    "TRL, aligned rows": lambda folder: trl(folder, rows(shift_labels=False)),
    "TRL, packing collator": lambda folder: trl(folder, rows(), PackingCollator(TOKENIZER), max_length=None),
    "TRL, padding collator": lambda folder: trl(folder, rows(), PaddingCollator(TOKENIZER), max_length=None),
    "packing collator": lambda folder: stock(folder, rows(pad=True), PackingCollator(TOKENIZER, 32)),
    "wrapped collator": lambda folder: stock(folder, rows(), lambda batch: PackingCollator(TOKENIZER)(batch)),
    "aligned rows": lambda folder: stock(folder, rows(shift_labels=False), SEQ2SEQ),
    "aligned by map": lambda folder: stock(folder, rows().map(aligned, remove_columns="attention_mask"), SEQ2SEQ),
    "stream": lambda folder: stock(
        folder, rows(streaming=True), PackingCollator(TOKENIZER), accelerator_config={"dispatch_batches": False}
    ),
    "PackedTrainer": lambda folder: runs.packed_trainer(
        folder, rows(), arguments={"per_device_train_batch_size": 8}, eval_dataset=rows()
    ),
}


@pytest.mark.parametrize("use", RIGHT)
def test_right_uses_are_quiet_and_exact(tmp_path, use):
    trainer, warned = train(lambda: RIGHT[use](tmp_path))
    assert not warned
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), EXAMPLES, [range(8)], runs.LR)[0])


def test_a_stated_convention_and_a_callbacks_own_reading_are_quiet(tmp_path):
    class Reader(TrainerCallback):
        def on_step_end(self, *_, **__):
            assert len(rows()) == 8

    assert train(lambda: stock(tmp_path, rows(shift_labels=True), SEQ2SEQ))[1] == 0
    trainer = RIGHT["aligned rows"](tmp_path)
    trainer.add_callback(Reader())
    assert train(lambda: trainer)[1] == 0


def test_trls_max_length_cuts_prepared_rows(tmp_path):
    """As the manual warns."""
    examples = [{"input_ids": list(range(5, 25)), "labels": list(range(5, 25))}]
    trainer = trl(tmp_path, make_sft_dataset(examples, TOKENIZER), PackingCollator(TOKENIZER), max_length=8)
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].tolist() == [list(range(5, 14))]
