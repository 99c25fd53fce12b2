"""Weighted training against each example run alone; and an error wherever a weight would be lost."""

import pickle
import warnings

import pytest
import torch
from datasets import Dataset, concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset
from transformers import Trainer, default_data_collator

from nemo_sft import (
    Mixture,
    PackingCollator,
    PaddingCollator,
    SFTDataError,
    make_sft_dataset,
    token_mean_loss,
    write_packed_parquet,
)
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import terms_of
from tests.resources import ROOT
from tests.training import runs, toy
from tests.training.test_other_trainers import SEQ2SEQ, stock, trl

TOKENIZER = toy.tokenizer()
PLAIN = toy.related_rows(14)
EXAMPLES = toy.weighted(PLAIN)
# A step's weights add up to far less than 1.
LIGHT = toy.weighted(PLAIN, scale=1e-4)
POWERS = {"token": 0, "sqrt": 0.5, "example": 1}


def prepared(rows=EXAMPLES, **options):
    return make_sft_dataset(rows, TOKENIZER, 32, **options)


def assert_descended(model, examples, steps, losses=None, weigh_by="token", smoothing=0.0):
    examples = [example | {"power": example.get("power", POWERS[weigh_by])} for example in examples]
    assert sorted(toy.flat(steps)) == list(range(len(examples)))
    weights, expected = toy.descend(toy.model(), examples, steps, runs.LR, smoothing)
    toy.assert_same_weights(toy.weights(model), weights)
    if losses is not None:
        assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": False, "weigh_by": "example"},
        {"share_prefixes": True, "weigh_by": "sqrt"},
        {"streaming": True, "weigh_by": "example"},
        {"streaming": True, "share_prefixes": True},
    ],
    ids=str,
)
def test_both_trainers_descend_the_weighted_mean_and_validate_on_the_plain_one(tmp_path, options):
    weigh_by = options.get("weigh_by", "token")
    module = runs.sgd_module(label_smoothing=0.1)
    record = runs.fit(module, toy.data(LIGHT, LIGHT, **options), max_epochs=1, accumulate_grad_batches=3)
    losses = [metrics["train_loss"] for step, metrics in record.metrics.items() if step]
    assert_descended(module, LIGHT, record.steps, losses, weigh_by, 0.1)
    assert module.trainer.callback_metrics["val_loss"].item() == pytest.approx(toy.token_mean(module, PLAIN).item())

    arguments = {"gradient_accumulation_steps": 3, "max_steps": len(record.steps), "logging_steps": 1, "data_seed": 0}
    trainer = runs.packed_trainer(tmp_path, LIGHT, arguments=arguments, eval_dataset=LIGHT, **options)
    trainer.train()
    assert_descended(trainer.model, LIGHT, trainer.steps, [x["loss"] for x in trainer.state.log_history[:-1]], weigh_by)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(toy.token_mean(trainer.model, PLAIN).item())


def test_a_mixture_of_weighted_and_plain_sources():
    parts = {"a": prepared(EXAMPLES[:5]), "b": PLAIN[5:10], "c": {"source": PLAIN[10:], "weigh_by": "example"}}
    module = runs.sgd_module()
    record = runs.fit(module, toy.data(Mixture(parts)), max_epochs=1, accumulate_grad_batches=2)
    assert_descended(module, [*EXAMPLES[:5], *PLAIN[5:10], *(row | {"power": 1} for row in PLAIN[10:])], record.steps)


def test_the_prompt_is_trained_but_not_validated(tmp_path):
    options = {"prompt_weight": 0.2, "weigh_by": "sqrt"}
    spelt = [
        row | {"labels": row["input_ids"], "loss_weights": [0.2 if label == -100 else 1.0 for label in row["labels"]]}
        for row in PLAIN
    ]
    for data in (PLAIN, prepared(PLAIN), prepared(PLAIN, streaming=True)):
        module = runs.sgd_module()
        record = runs.fit(module, toy.data(data, data, batch_size=4, **options), max_epochs=1)
        assert_descended(module, spelt, record.steps, weigh_by="sqrt")
        assert module.trainer.callback_metrics["val_loss"].item() == pytest.approx(toy.token_mean(module, PLAIN).item())
    with pytest.warns(UserWarning, match="val was prepared with prompt_weight"):
        toy.data(None, prepared(PLAIN, **options)).val_dataloader()


class Own(LightningModule):
    def __init__(self, layout):
        super().__init__()
        self.model, self.layout = toy.model().train(), layout

    def training_step(self, batch, index):
        if self.layout == "hf":
            return token_mean_loss(self, self.model, batch)
        losses = cross_entropy(self.model(batch["input_ids"]).logits.mT, batch["labels"], reduction="none")
        return token_mean_loss(self, (losses * batch["loss_mask"]).sum(), batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), runs.LR)


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_a_module_of_ones_own(layout):
    module, data = Own(layout), toy.data(LIGHT, LIGHT, layout=layout, packing=False, batch_size=2)
    assert_descended(module, LIGHT, runs.fit(module, data, max_epochs=1, accumulate_grad_batches=3).steps)
    assert module.trainer.callback_metrics["val_loss"].item() == pytest.approx(
        toy.token_mean(module.model, PLAIN).item()
    )

    module, record = Own(layout), runs.Record()
    loader = DataLoader(prepared(LIGHT), 5, collate_fn=PaddingCollator(TOKENIZER, layout=layout))
    runs.lightning(record, max_epochs=1, limit_val_batches=0).fit(module, loader)
    assert_descended(module, LIGHT, record.steps)
    if layout == "hf":
        (found,) = runs.lightning().validate(module, loader, verbose=False)
        assert found["val_loss"] == pytest.approx(toy.token_mean(module.model, PLAIN).item())
    else:
        with pytest.raises(SFTDataError, match="plain token mean"):
            runs.lightning().validate(module, loader)


def test_a_loader_of_ones_own_with_accumulation(tmp_path):
    loader = DataLoader(LIGHT, 3, collate_fn=PackingCollator(TOKENIZER, shifted=False))
    module, record = runs.sgd_module(), runs.Record()
    runs.lightning(record, max_epochs=1, accumulate_grad_batches=2).fit(module, loader)
    assert_descended(module, LIGHT, record.steps)

    trainer = runs.packed_trainer(tmp_path, LIGHT, arguments={"gradient_accumulation_steps": 2})
    trainer.get_train_dataloader = lambda: loader
    trainer.train()
    assert_descended(trainer.model, LIGHT, trainer.steps)


def terms(source, **options):
    """The weights of each example's targets, by its number."""
    found = {}
    for batch in toy.data(source, **options).train_dataloader():
        own = terms_of(batch)
        for example in own.examples.unique():
            mine = own.examples == example
            weights = torch.ones(len(own)) if own.weights is None else own.weights
            found[int(own.targets[mine].max()) - toy.FIRST_NUMBER] = weights[mine].tolist()
    return found


def expected_terms(examples, power=0):
    found = {}
    for row in examples:
        weights = zip(row.get("loss_weights", [1] * 99), row["labels"], strict=False)
        weights = [weight * row.get("weight", 1) for weight, label in weights if label != -100]
        found[row["input_ids"][-1] - toy.FIRST_NUMBER] = pytest.approx([w / len(weights) ** power for w in weights])
    return found


@settings(max_examples=25)
@given(
    weigh_by=st.sampled_from(list(POWERS)),
    rows=st.fixed_dictionaries({"shift_labels": st.booleans(), "pad": st.booleans()}),
    order=st.lists(st.integers(0, 13), min_size=1, unique=True),
    mapped=st.booleans(),
    batches=st.sampled_from([{}, {"packing": False}, {"packing": "first_fit"}, {"share_prefixes": True}]),
    batch_size=st.integers(1, 3),
)
def test_each_target_keeps_its_weight_on_any_road(weigh_by, rows, order, mapped, batches, batch_size):
    dataset = prepared(weigh_by=weigh_by, **rows).select(order)
    dataset = dataset.map(lambda row: row, keep_in_memory=True) if mapped else dataset
    found = terms(dataset, batch_size=batch_size, **batches)
    assert found == expected_terms([EXAMPLES[number] for number in order], POWERS[weigh_by])


def test_weights_survive_saving_joining_and_shards_without_any(tmp_path):
    whole = expected_terms([*PLAIN[:7], *EXAMPLES[7:]])
    files = prepared(toy.write_files(tmp_path / "files", [*PLAIN[:7], *EXAMPLES[7:]], [7, 7]))
    assert all(files["loss_weights"])
    files.save_to_disk(tmp_path / "saved")
    joined = concatenate_datasets([prepared(PLAIN[:7]), prepared(EXAMPLES[7:])])
    joined.save_to_disk(tmp_path / "joined")
    saved = [load_from_disk(tmp_path / name) for name in ("saved", "joined")]
    for dataset in (files, pickle.loads(pickle.dumps(files)), joined, *saved, prepared(files), prepared(joined)):
        assert terms(dataset) == whole
    assert terms(list(prepared(streaming=True))) == expected_terms(EXAMPLES)
    states = [toy.data(each).train_dataloader().state_dict() for each in (files, saved[0], prepared(PLAIN))]
    assert states[0] == states[1]
    with pytest.raises(SFTDataError, match="fingerprint"):
        toy.data(files).train_dataloader().load_state_dict(states[2])


def test_columns_that_are_added_or_changed_later_are_obeyed_or_refused():
    doubled = expected_terms([row | {"weight": 2 * row.get("weight", 1)} for row in EXAMPLES])
    assert terms(prepared().add_column("weight", [2] * 14)) == doubled
    assert terms(prepared().map(lambda row: {"loss_weights": [2 * each for each in row["loss_weights"]]})) == doubled
    plain = prepared(PLAIN)
    halves = plain.add_column("loss_weights", [[0.5] * len(ids) for ids in plain["input_ids"]])
    assert terms(halves) == expected_terms([row | {"weight": 0.5} for row in PLAIN])
    lost = prepared().select_columns(["input_ids", "labels"])
    for lose in (terms, prepared):
        with pytest.raises(SFTDataError, match="has lost their column"):
            lose(lost)
    for dataset in (lost, prepared()):
        assert terms(dataset, ignore=["loss_weights"]) == expected_terms(PLAIN)
        assert terms(prepared(dataset, ignore=["loss_weights"])) == expected_terms(PLAIN)
    with pytest.raises(SFTDataError, match="without their loss weights"):
        next(iter(DataLoader(prepared().with_format("torch", ["input_ids", "labels"]), collate_fn=OURS)))
    for change in (lambda weights: weights[1:], lambda weights: [-each for each in weights]):
        with pytest.raises(SFTDataError, match=r"row 0.*loss_weights"):
            terms(prepared().map(lambda row, change=change: {"loss_weights": change(row["loss_weights"])}))


def test_scaling_is_never_applied_twice(tmp_path):
    prepared(weigh_by="example").save_to_disk(tmp_path / "saved")
    saved = load_from_disk(tmp_path / "saved")
    assert terms(prepared(), weigh_by="example") == expected_terms(EXAMPLES, 1)
    for again in (saved, tmp_path / "saved", prepared(saved), prepared(saved, weigh_by="example")):
        assert terms(again, weigh_by="example") == expected_terms(EXAMPLES, 1)
    joined = concatenate_datasets([saved, prepared(PLAIN)])
    for dataset, weigh_by in ((saved, "sqrt"), (joined, "example"), (prepared(joined), "example")):
        with pytest.raises(SFTDataError, match="a second time"):
            terms(dataset, weigh_by=weigh_by)
    with pytest.raises(SFTDataError, match="have their weights already"):
        terms(prepared(), prompt_weight=0.1)


def test_a_stored_copy_of_the_first_format_opens():
    saved = load_from_disk(ROOT / "tests/store/saved_weights_v1")
    assert terms(saved, weigh_by="example") == {0: [0.25, 0.25], 1: [1, 0.5]}


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_true_half_precision_does_not_round_the_weights(share_prefixes):
    batch = next(iter(toy.data(LIGHT, share_prefixes=share_prefixes).train_dataloader()))
    key = "term_weights" if share_prefixes else "loss_weights"
    assert torch.equal(terms_of(batch | {key: batch[key].half()}).weights, terms_of(batch).weights)
    model = toy.model()
    torch.testing.assert_close(batch_loss(model, batch | {key: batch[key] * 2})[0], 2 * batch_loss(model, batch)[0])


def reloaded(folder):
    prepared().save_to_disk(folder / "saved")
    return load_from_disk(folder / "saved")


OURS = PackingCollator(TOKENIZER)
LOSING = {
    "stock collator": lambda folder: stock(folder, prepared(), SEQ2SEQ),
    "all columns": lambda folder: stock(folder, prepared(pad=True), remove_unused_columns=False),
    "our collator": lambda folder: stock(folder, prepared().shuffle(0).map(lambda row: row), OURS),
    "our collator, all columns": lambda folder: stock(folder, prepared(), OURS, remove_unused_columns=False),
    "our collator, from disk": lambda folder: stock(folder, reloaded(folder), OURS),
    "our collator, a list": lambda folder: stock(folder, Subset(prepared().to_list(), range(8)), OURS),
    "our collator, row weights": lambda folder: stock(folder, Dataset.from_list(LIGHT), OURS),
    "subset": lambda folder: stock(folder, Subset(prepared(), range(8)), SEQ2SEQ),
    "stream": lambda folder: stock(folder, prepared(streaming=True), SEQ2SEQ),
    "made a stream": lambda folder: stock(folder, prepared().to_iterable_dataset(), SEQ2SEQ),
    "TRL": lambda folder: trl(folder, prepared()),
    "TRL, packing": lambda folder: trl(folder, prepared(), packing=True),
    "TRL, stream": lambda folder: trl(folder, prepared(streaming=True)),
    "TRL, our collator, from disk": lambda folder: trl(folder, reloaded(folder), OURS),
}


@pytest.mark.parametrize("name", LOSING)
def test_a_trainer_that_would_lose_the_weights_is_stopped(tmp_path, name):
    with pytest.raises(SFTDataError, match=r"loss weights.*PackedTrainer"):
        LOSING[name](tmp_path).train()


class WeighingTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        labels, weights = inputs.get("weighted_labels", inputs["labels"])[:, 1:], inputs["loss_weights"][:, 1:]
        each = cross_entropy(model(inputs["input_ids"]).logits[:, :-1].transpose(1, 2), labels, reduction="none")
        return (each * weights).sum() / weights.sum()


@pytest.mark.parametrize("collator", [PaddingCollator(TOKENIZER), default_data_collator])
def test_a_loss_of_ones_own_may_use_the_weights_if_they_reach_it(tmp_path, collator):
    dataset = prepared(EXAMPLES[:8], pad=True).select_columns([*KEPT, "attention_mask", "loss_weights"])
    trainer = stock(tmp_path, dataset, collator, WeighingTrainer, remove_unused_columns=False)
    trainer.train()
    assert_descended(trainer.model, EXAMPLES[:8], [range(8)])
    with pytest.raises(SFTDataError, match="remove_unused_columns=False"):
        stock(tmp_path, dataset, collator, WeighingTrainer).train()
    with pytest.raises(SFTDataError, match="a collator that passes them on"):
        stock(tmp_path, dataset, lambda rows: {}, WeighingTrainer, remove_unused_columns=False).train()


def test_without_the_column_a_stock_trainer_trains_every_target_alike(tmp_path):
    trainer = stock(tmp_path, prepared(EXAMPLES[:8]).remove_columns("loss_weights"), SEQ2SEQ)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer.train()
    assert_descended(trainer.model, PLAIN[:8], [range(8)])


def test_whatever_else_has_no_room_for_weights_refuses_them(tmp_path):
    batch = next(iter(toy.data(EXAMPLES).train_dataloader()))
    with pytest.raises(SFTDataError, match="token_mean_loss"):
        toy.model()(**batch)
    for layout in ("nemo", "maxtext"):
        with pytest.raises(SFTDataError, match=f'layout="{layout}" has no room'):
            toy.data(EXAMPLES, layout=layout).setup("fit")
        with pytest.raises(SFTDataError, match=f'layout="{layout}" has no room'):
            PackingCollator(TOKENIZER, layout=layout)(prepared().to_list())
        assert len(list(toy.data(None, EXAMPLES, layout=layout).val_dataloader()))
    with pytest.raises(SFTDataError, match="only 0 and 1"):
        write_packed_parquet(prepared(), tmp_path / "packs.parquet", 32)
    with pytest.raises(SFTDataError, match="compute_loss_func"):
        runs.packed_trainer(tmp_path, EXAMPLES, compute_loss_func=lambda *_, **__: 0).train()


KEPT = ["input_ids", "labels"]
WEIGHTED = {
    "dataset": lambda folder: prepared(),
    "from disk": reloaded,
    "stream": lambda folder: prepared(streaming=True),
    "made a stream": lambda folder: prepared().to_iterable_dataset(),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("kind", WEIGHTED)
def test_a_lost_column_is_refused_on_every_route_until_it_is_given_up(tmp_path, kind, mapped):
    whole = WEIGHTED[kind](tmp_path)
    assert "loss_weights" in next(iter(DataLoader(whole, 14, collate_fn=OURS)))
    others = [name for name in next(iter(whole)) if name not in KEPT]
    lost = whole.map(lambda row: {}, remove_columns=others) if mapped else whole.select_columns(KEPT)
    routes = [
        terms,
        prepared,
        lambda rows: runs.packed_trainer(tmp_path, rows).train(),
        lambda rows: stock(tmp_path, rows, OURS).train(),
        lambda rows: list(DataLoader(rows, 14, collate_fn=OURS)),
    ]
    if isinstance(lost, Dataset):
        routes.append(lambda rows: write_packed_parquet(rows, tmp_path / "packs.parquet", 32))
        routes.append(lambda rows: list(DataLoader(Subset(rows, range(8)), 8, collate_fn=OURS)))
    if kind == "dataset":
        routes.append(lambda rows: terms(rows.to_iterable_dataset()))
    for route in routes:
        with pytest.raises(SFTDataError, match="loss weights"):
            route(lost)
    given_up = prepared(lost, ignore=["loss_weights"])
    assert terms(lost, ignore=["loss_weights"]) == terms(given_up) == expected_terms(PLAIN)
    assert "loss_weights" not in next(iter(DataLoader(given_up, 14, collate_fn=OURS)))


def test_only_removing_the_column_by_itself_gives_the_weights_up(tmp_path):
    whole = prepared()
    assert terms(whole.remove_columns("loss_weights")) == expected_terms(PLAIN)
    assert write_packed_parquet(whole.remove_columns(["loss_weights"]), tmp_path / "packs.parquet", 32)
    with pytest.raises(SFTDataError, match="has lost their column"):
        list(DataLoader(whole.remove_columns(["attention_mask", "loss_weights"]), collate_fn=list))
