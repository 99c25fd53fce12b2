"""With no options, both trainers take the quickest exact form: trees, packs or padded rows."""

import json
import logging
import random
from collections import Counter

import pytest
import torch
from datasets import Dataset
from lightning.pytorch import LightningModule

from nemo_sft import (
    Mixture,
    PackedTrainer,
    PackingLeakError,
    PaddingCollator,
    SFTDataError,
    SFTModule,
    example_logprobs,
    make_preference_dataset,
    make_sft_dataset,
    token_mean_loss,
)
from tests.training import runs, toy
from tests.training.forms import (
    LONGROPE,
    TEMPLATE,
    TRAINERS,
    Run,
    answers,
    chats,
    examples_of,
    network,
    trained_numbers,
)


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.getMessage().startswith("Training on")]


@pytest.fixture(autouse=True)
def logs(caplog):
    caplog.set_level(logging.INFO, "nemo_sft")


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("source", ["rows", "shuffled dataset", "stream"])
def test_the_examples_of_a_row_share_their_prefix(tmp_path, caplog, kind, source):
    rows, options = chats(6), {"chat_template": TEMPLATE}
    train = rows
    if source == "shuffled dataset":
        train, options = make_sft_dataset(rows, toy.tokenizer(), **options).shuffle(0), {}
    elif source == "stream":
        train, options = toy.write_files(tmp_path / "files", rows, [4, 2]), options | {"streaming": True}
    steps = 4 if source == "stream" and kind == "transformers" else -1
    run, examples = Run(kind, tmp_path, network(), train, steps=steps, **options), examples_of(rows)

    assert run.forms == {"trees"}
    run.require_exact(network(), examples)
    computed = sum(batch["tree_ids"].numel() for batch in run.batches)
    assert sum(len(examples[number]["input_ids"]) for number in toy.flat(run.steps)) > 1.6 * computed
    (line,) = said(caplog)
    assert line.startswith("Training on trees of up to 96 tokens, 1 in a batch. The examples of a row share")


@pytest.mark.parametrize("kind", TRAINERS)
def test_rows_of_one_example_train_in_packs_with_packed_attention(tmp_path, caplog, kind):
    rows = answers(20)
    run = Run(kind, tmp_path, network(), rows, seq_length=32)
    assert run.steps == [
        trained_numbers(batch) for batch in toy.data(rows, seed=42 * (kind != "lightning")).train_dataloader()
    ]
    assert (run.forms, run.model.config._attn_implementation) == ({"packs"}, "packed_sdpa")
    run.require_exact(network(), rows)
    assert said(caplog) == [
        "Training on packs of up to 32 tokens, 1 in a batch. "
        "In this LlamaForCausalLM, packed examples cannot see each other."
    ]


@pytest.mark.parametrize("kind", TRAINERS)
def test_sharing_between_rows_is_only_suggested(tmp_path, caplog, kind):
    rows = toy.related_rows(60, contexts=4)
    run = Run(kind, tmp_path, network(), rows, steps=1)
    shared = toy.data(rows, seq_length=96, share_prefixes=True).train_dataloader()
    saving = sum(len(row["input_ids"]) - 1 for row in rows) / sum(batch["tree_ids"].numel() for batch in shared)

    (line,) = said(caplog)
    assert run.forms == {"packs"}
    assert float(line.split("share_prefixes=True would compute ")[1].split()[0]) == pytest.approx(saving, rel=0.15)


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "bamba"])
def test_a_model_that_leaks_trains_on_padded_rows(tmp_path, caplog, kind, name):
    rows = answers(14)
    run = Run(kind, tmp_path, network(name), rows, size=2, seq_length=40)
    assert run.forms == {"padded"}
    assert sorted(toy.flat(run.steps)) == list(range(14))
    assert all(batch["input_ids"].numel() <= 80 for batch in run.batches)
    run.require_exact(network(name), rows)
    (line,) = said(caplog)
    assert line.startswith("Training on padded rows of like length, up to 80 tokens a batch. Packs would be wrong")


@pytest.mark.parametrize("kind", TRAINERS)
def test_packs_that_were_asked_for_are_refused(tmp_path, kind):
    with pytest.raises(PackingLeakError, match="cannot train on packed batches"):
        Run(kind, tmp_path, network("lfm2"), answers(8), packing=True)


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_model_that_depends_on_length_is_exact(tmp_path, kind):
    short, mixed = answers(9, longest=14), answers(12, longest=30)
    packed = Run(kind, tmp_path / "short", network(**LONGROPE), short, size=2, seq_length=64)
    padded = Run(kind, tmp_path / "mixed", network(**LONGROPE), mixed, size=2, seq_length=64)

    assert (packed.forms, padded.forms) == ({"packs"}, {"padded"})
    packed.require_exact(network(**LONGROPE), short)
    # In float32, the reference's own rounding exceeds the tolerance.
    padded.require_exact(network(**LONGROPE).double(), mixed)
    for packing in (True, False):
        with pytest.raises(PackingLeakError, match='packing="by_length"'):
            Run(kind, tmp_path, network(**LONGROPE), mixed, size=2, packing=packing)


@pytest.mark.parametrize("kind", TRAINERS)
def test_dynamic_rotary_scaling_does_not_remember_an_earlier_batch(tmp_path, kind):
    dynamic = {
        "max_position_embeddings": 12,
        "rope_scaling": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
    }
    rows, reference = answers(10, longest=40), network(**dynamic)
    run = Run(kind, tmp_path, network(**dynamic), rows, seq_length=64)

    def afresh(module, inputs):
        module.model.rotary_emb = type(module.model.rotary_emb)(module.config)

    reference.register_forward_pre_hook(afresh)
    run.require_exact(reference, rows)


@pytest.mark.parametrize("kind", TRAINERS)
def test_trying_a_new_model_leaves_every_layer_in_its_balancing_loss(tmp_path, kind):
    experts = {
        "num_hidden_layers": 3,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.5,
        "router_jitter_noise": 0.0,
    }
    rows, reference = answers(4), network("mixtral", **experts)
    run = Run(kind, tmp_path, network("mixtral", **experts), rows, steps=1, seq_length=128)

    reference(**PaddingCollator(toy.tokenizer())(rows)).loss.backward()
    torch.optim.SGD(reference.parameters(), runs.LR).step()
    toy.assert_same_weights(toy.weights(run.model), toy.weights(reference))


@pytest.mark.parametrize("options", [{"packing": False}, {}, {"share_prefixes": True}])
def test_neftune_gives_packs_the_noise_of_padded_rows(tmp_path, options):
    rows, model, noise = answers(8), network(), []
    arguments = runs.training_arguments(tmp_path, neftune_noise_alpha=5.0, per_device_train_batch_size=8)

    def measure(module, inputs, kwargs):
        if module.training:
            noise.append((inputs[0] - model.model.embed_tokens.weight[ids[-1]]).abs().max().item())

    ids = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0]))
    model.model.layers[0].register_forward_pre_hook(measure, with_kwargs=True)
    PackedTrainer(model, arguments, None, rows, None, toy.tokenizer(), seq_length=256, **options).train()
    longest = max(len(row["input_ids"]) for row in rows)
    assert noise == [pytest.approx(5.0 / (longest * model.config.hidden_size) ** 0.5, rel=0.02)]


@pytest.mark.parametrize("seed", range(8))
def test_padded_batches_hold_about_as_many_tokens_as_packs(seed):
    rng = random.Random(seed)
    size, width, multiple = rng.choice([1, 2, 8]), rng.choice([512, 1024]), rng.choice([None, 16])
    lengths = [min(int(rng.lognormvariate(4.3, 0.6)) + 3, width) for _ in range(1500)]
    ids = [[1000 + number] * length for number, length in enumerate(lengths)]
    rows = Dataset.from_dict({"input_ids": ids, "labels": ids})
    settings = {"seq_length": width, "batch_size": size, "pad_to_multiple_of": multiple, "seed": seed}
    loader = toy.data(rows, packing="by_length", **settings).train_dataloader()
    epochs = [[batch["input_ids"] for batch in loader] for _ in range(2)]

    for batches in epochs:
        assert sorted(toy.flat(ids[:, 0].tolist() for ids in batches)) == list(range(1000, 2500))
        assert all(ids.numel() <= size * width and not ids.shape[1] % (multiple or 1) for ids in batches)
        assert len(batches) == len(loader) <= 1.35 * len(toy.data(rows, **settings).train_dataloader())
        assert len({ids.shape for ids in batches}) < 40
    first, second = ({frozenset(ids[:, 0].tolist()) for ids in batches if len(ids) > 3} for batches in epochs)
    assert len(first & second) < len(first) / 3


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize(
    ("name", "saved_with", "form"),
    [
        ("llama", {}, "trees"),
        ("lfm2", {}, "padded"),
        ("llama", {"share_prefixes": False}, "packs"),
        ("llama", {"packing": "by_length"}, "padded"),
    ],
)
def test_a_checkpoint_resumes_in_its_own_form(tmp_path, kind, name, saved_with, form):
    rows, options = chats(5), {"chat_template": TEMPLATE, "epochs": 2}
    whole = Run(kind, tmp_path, network(name), rows, **options, **saved_with)
    resumed = Run(kind, tmp_path, network(name), rows, resume=2, **options)

    assert whole.forms == resumed.forms == {form}
    assert resumed.steps == whole.steps[2:]
    toy.assert_same_weights(toy.weights(resumed.model), toy.weights(whole.model))
    checkpoint = tmp_path / ("checkpoint-2.ckpt" if kind == "lightning" else "checkpoint-2")
    later = toy.data(rows, seq_length=96, chat_template=TEMPLATE)
    if kind == "lightning":
        assert [origin.row for origin in later.origins(1, checkpoint=checkpoint)] == [
            origin.row for origin in whole.data.origins(1)
        ]
    if form != "padded":
        with pytest.raises(SFTDataError, match="share_prefixes was"):
            Run(kind, tmp_path, network(name), rows, resume=2, share_prefixes=True, **options)


def test_a_mixture_keeps_its_draws_and_its_repeats_apart(tmp_path):
    mixture = Mixture({"many": chats(12), "few": chats(1, first=48)}, {"many": 3, "few": 1})
    trees = Run("lightning", tmp_path, network(), mixture, chat_template=TEMPLATE)
    packs = toy.data(mixture, seq_length=96, chat_template=TEMPLATE).train_dataloader()

    assert trees.forms == {"trees"}
    assert Counter(toy.flat(trees.steps)) == Counter(toy.flat(map(trained_numbers, packs)))
    assert sum(48 in step for step in trees.steps) >= 3


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("source", ["stream", "mixture"])
def test_padded_rows_of_a_stream_or_mixture_are_exact_and_resume(tmp_path, kind, source):
    rows, options = toy.weighted(answers(30)), {"size": 2, "seq_length": 24, "steps": 5, "epochs": 9}
    train = Mixture([rows[:26], rows[26:]], [1, 1])
    if source == "stream":
        train, options = (
            toy.write_files(tmp_path / "files", rows, [7, 3, 20]),
            options | {"streaming": True, "buffer_size": 5},
        )
    whole = Run(kind, tmp_path / "run", network("lfm2"), train, **options)
    resumed = Run(kind, tmp_path / "run", network("lfm2"), train, resume=2, **options)

    assert whole.forms == {"padded"}
    assert resumed.steps == whole.steps[2:]
    whole.require_exact(network("lfm2"), rows)


def test_copies_of_a_row_are_not_brought_together(tmp_path):
    rows = make_sft_dataset(chats(6), toy.tokenizer(), chat_template=TEMPLATE).select([*range(24)] * 3)
    run = Run("lightning", tmp_path, network(), rows)
    assert run.forms == {"trees"}
    assert Counter(toy.flat(run.steps)) == dict.fromkeys(range(24), 3)
    assert sum(len(set(step)) for step in run.steps) > 60


class OwnModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=runs.LR)


class OwnStep(SFTModule):
    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss


class OwnLoss(PackedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def test_code_of_the_users_own_keeps_plain_packs(tmp_path, caplog):
    data = toy.data(chats(3), seq_length=96, chat_template=TEMPLATE)
    for module in (SFTModule(network()), OwnModule(), OwnStep(network()), SFTModule(network(), packed_attention=False)):
        runs.fit(module, data, max_steps=1)
    assert module.model.config._attn_implementation == "sdpa"
    arguments = network(), runs.training_arguments(tmp_path, max_steps=1), None, chats(3), None, toy.tokenizer()
    OwnLoss(*arguments, chat_template=TEMPLATE).train()
    PackedTrainer(*arguments, chat_template=TEMPLATE, compute_loss_func=lambda out, *_, **__: out.logits.mean()).train()

    first, *others = said(caplog)
    assert first.startswith("Training on trees")
    causes = ["OwnStep has a training_step", "need packed attention", "OwnLoss has a compute_loss", "compute_loss_func"]
    for line, cause in zip(others, causes, strict=True):
        assert line.startswith("Training on packs")
        assert cause in line


def test_a_module_of_the_users_own_can_ask_for_the_same_trees(tmp_path):
    class Tuner(OwnModule):
        def training_step(self, batch, batch_idx):
            return token_mean_loss(self, self.model, batch)

    default = Run("lightning", tmp_path, network(), chats(4), chat_template=TEMPLATE)
    data = toy.data(chats(4), seq_length=96, chat_template=TEMPLATE, share_prefixes="rows")
    assert runs.fit(Tuner(), data, max_epochs=1).steps == default.steps


@pytest.mark.parametrize(("name", "key"), [("llama", "tree_ids"), ("lfm2", "attention_mask")])
def test_the_sides_of_a_pair_share_their_prompt(name, key):
    rows = [
        {"prompt_ids": row["input_ids"], "chosen_ids": [7, 8 + number], "rejected_ids": [9] * (1 + number % 3)}
        for number, row in enumerate(toy.rows(9))
    ]
    scored, reference = [], network(name)

    class Scorer(SFTModule):
        def training_step(self, batch, batch_idx):
            assert key in batch
            logprobs = example_logprobs(self.model, batch)
            scored.extend(logprobs.view(-1, 2).tolist())
            return logprobs.sum() * 0

    def alone(prompt, side):
        example = {"input_ids": prompt + side, "labels": [-100] * len(prompt) + side}
        return -toy.token_mean(reference, [example]).item() * len(side)

    data = toy.data(make_preference_dataset(rows, toy.tokenizer()), seq_length=64)
    runs.lightning(max_epochs=1).fit(Scorer(network(name)), datamodule=data)
    expected = [[alone(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids")] for row in rows]
    torch.testing.assert_close(torch.tensor(sorted(scored)), torch.tensor(sorted(expected)), rtol=1e-4, atol=1e-4)


def with_an_outlier(count):
    long = [toy.FIRST_NUMBER + count, *[5, 6, 7] * 700, toy.FIRST_NUMBER + count]
    return [*answers(count), {"input_ids": long, "labels": [-100] * 2095 + long[2095:]}]


@pytest.mark.parametrize("options", [{}, {"share_prefixes": True}, {"packing": "by_length"}])
def test_an_outlier_does_not_widen_the_other_batches(tmp_path, options):
    rows = with_an_outlier(24)
    run = Run("transformers", tmp_path, network(), rows, size=3, seq_length=None, **options)

    *others, widest = sorted(batch["input_ids"].numel() for batch in run.batches)
    assert max(others) <= 3 * 21
    assert 2101 <= widest <= 2304
    assert sorted(toy.flat(run.steps)) == list(range(25))
    run.require_exact(network(), rows)


def test_a_checkpoint_keeps_the_width_that_an_outlier_set(tmp_path):
    rows = with_an_outlier(200)
    whole = Run("transformers", tmp_path, network(), rows, seq_length=2102, epochs=2)
    assert (
        json.loads((tmp_path / "checkpoint-2/data_position.json").read_text())["loader"]["settings"]["seq_length"]
        == 2102
    )
    assert Run("transformers", tmp_path, network(), rows, seq_length=None, epochs=2, resume=2).steps == whole.steps[2:]


def test_without_seq_length_a_pack_holds_the_tree_of_a_row(tmp_path):
    rows = chats(3, turns=12)
    run = Run("transformers", tmp_path, network(), rows, seq_length=None, chat_template=TEMPLATE)
    paths = [tuple(example["input_ids"][:-1]) for example in examples_of(rows)]
    distinct = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    assert sum(batch["tree_ids"].numel() for batch in run.batches) < 1.1 * len(distinct)
