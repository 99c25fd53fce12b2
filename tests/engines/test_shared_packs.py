"""`sequence_parallel` on two and four processes, against plain descent on one example at a time."""

import os
from collections import defaultdict
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from nemo_sft import PackedTrainer, PackingLeakError, SFTDataError, example_logprobs
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.attention import use_packed_attention
from nemo_sft.modeling.trials import piece_fault
from tests.engines import sharding
from tests.engines.cases import RANK, play, results_of
from tests.pairs import toy as pairs
from tests.training import forms, runs, toy
from tests.training.launching import launch

WORLD = int(os.environ.get("WORLD_SIZE", 1))
ROWS = forms.answers(13)
# Each fills a pack, and only its last piece has targets.
LATE_TARGETS = [[*range(5 + number, 36 + number), toy.FIRST_NUMBER + number] for number in range(3)]
LATE_TARGETS = [{"input_ids": ids, "labels": [-100] * 29 + ids[29:]} for ids in LATE_TARGETS]
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
TWO_LAYERS = partial(toy.model, num_hidden_layers=2)


class Case(NamedTuple):
    rows: list = ROWS
    model: partial = TWO_LAYERS
    options: dict = {}  # noqa: RUF012
    batch_size: int = 1
    lora: bool = False
    checkpointing: bool = False

    @property
    def examples(self):
        return forms.examples_of(self.rows) if "chat_template" in self.options else self.rows

    def network(self):
        torch.manual_seed(0)
        return get_peft_model(self.model(), LoraConfig(**LORA)) if self.lora else self.model()


TREES = {"share_prefixes": True}
CASES = {
    "packs": Case(),
    "rows of an odd width": Case(options={"seq_length": 31}, batch_size=2),
    "weights": Case(toy.weighted(ROWS)),
    "weighted trees": Case(toy.weighted(toy.related_rows(17)), options=TREES, batch_size=2),
    "chosen trees": Case(forms.chats(3), options={"chat_template": forms.TEMPLATE, "seq_length": 96}),
    "lora and checkpointing": Case(lora=True, checkpointing=True),
    "checkpointed trees": Case(toy.related_rows(12), options=TREES, checkpointing=True),
    "sliding windows": Case(model=partial(forms.network, "gemma3_text")),
    "sliding windows in trees": Case(toy.related_rows(12), partial(TWO_LAYERS, "sliding"), TREES),
    "9 heads and 3 key heads": Case(
        model=partial(TWO_LAYERS, hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    ),
    "fewer heads than ranks": Case(model=partial(TWO_LAYERS, num_attention_heads=1, num_key_value_heads=1)),
    "sinks": Case(model=partial(forms.network, "gpt_oss", num_attention_heads=6, num_key_value_heads=2)),
    "values of another size": Case(model=partial(forms.network, "deepseek_v3")),
    "learned positions": Case(model=partial(TWO_LAYERS, "gpt2")),
    "pieces with no target": Case(LATE_TARGETS),
    "a stream": Case(options={"streaming": True, "buffer_size": 8}),
}
SHARDED = ["weights", "checkpointed trees", "lora and checkpointing"]
BALANCED = partial(toy.model, "moe", output_router_logits=True, router_aux_loss_coef=0.5)
BALANCING = {"packs": Case(model=BALANCED), "trees": Case(toy.related_rows(12), BALANCED, TREES, 2)}
# FSDP2 cannot restore an optimiser that has no state. A large epsilon keeps rounding errors small.
ADAMW = {"optim": "adamw_torch", "adam_epsilon": 0.1, "learning_rate": 0.01}
BF16 = {"lightning": {"precision": "bf16-mixed"}, "trainer": {"bf16": True}}
PAIRS, LONG_RUN = pairs.rows(14), forms.answers(40)


class Recorded(forms.Run):
    """Also the widths of the rows that the model is trained on."""

    def __init__(self, model):
        self.batches, self._steps, self.widths = [], defaultdict(list), []
        model.get_input_embeddings().register_forward_hook(self._note_width)

    def _note_width(self, layer, inputs, _):
        if layer.training:
            self.widths.append(inputs[0].shape[1])

    def outcome(self, model, **more):
        whole = [batch["input_ids"].shape[1] for batch in self.batches]
        seen = {"steps": self.steps, "forms": sorted(self.forms), "widths": self.widths, "whole": whole}
        return seen | {"weights": sharding.whole_weights(model), **more}


def in_lightning(case, sharing, folder, engine="ddp", resume=None, **settings):
    module = runs.sgd_module(case.network(), gradient_checkpointing=case.checkpointing)
    data = toy.data(case.rows, case.rows, sequence_parallel=sharing, batch_size=case.batch_size, **case.options)
    recorded = Recorded(module.model)
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0} | settings
    settings |= {"devices": WORLD, "strategy": sharding.strategy(engine)} if WORLD > 1 else {}
    savers = [ModelCheckpoint(folder, "last", every_n_train_steps=2)] if "max_steps" in settings else []
    metrics = runs.fit(module, data, recorded, *savers, ckpt_path=resume and resume / "last.ckpt", **settings).metrics
    logs = [each for step, each in metrics.items() if step and "train_loss" in each]
    return recorded.outcome(
        module.model,
        losses=[each["train_loss"] for each in logs],
        targets=[each.get("supervised_tokens") for each in logs],
        val_loss=float(module.trainer.callback_metrics.get("val_loss", 0)),
        origins=[[each.row for each in data.origins(step)] for step in recorded._steps],
    )


def in_packedtrainer(case, sharing, folder, engine="ddp", resume=None, **changes):
    changes = {"gradient_accumulation_steps": 2, "logging_steps": 1, "include_num_input_tokens_seen": True} | changes
    changes |= {"per_device_train_batch_size": case.batch_size, "gradient_checkpointing": case.checkpointing}
    changes |= {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    changes |= {"save_strategy": "steps", "save_steps": 2} if "max_steps" in changes else {}
    changes |= {"max_steps": 2, "save_strategy": "no"} if "streaming" in case.options else {}
    make = runs.training_arguments if engine == "ddp" else partial(sharding.arguments, engine)
    unset_hf_deepspeed_config()  # Under ZeRO-3's settings, a new model would get other random weights.
    model, arguments = case.network(), make(folder, data_seed=0, **changes)
    options = {"seq_length": 32, "sequence_parallel": sharing} | case.options
    trainer = PackedTrainer(model, arguments, None, case.rows, case.rows, toy.tokenizer(), **options)
    recorded, step = Recorded(model), trainer.training_step

    def recording(model, batch, *more):
        recorded.on_train_batch_start(trainer.state, None, batch, 0)
        return step(model, batch, *more)

    trainer.training_step = recording
    trainer.train(resume and str(resume / "checkpoint-2"))
    logs = [each for each in trainer.state.log_history if "loss" in each]
    return recorded.outcome(
        trainer.model,
        losses=[each["loss"] for each in logs],
        targets=[each["supervised_tokens"] for each in logs],
        val_loss=trainer.evaluate()["eval_loss"],
        origins=[[each.row for each in trainer.origins(step)] for step in recorded._steps],
        tokens_seen=trainer.state.num_input_tokens_seen,
        own_tokens=sum(batch["input_ids"].numel() for batch in recorded.batches),
    )


TRAINERS = {"lightning": in_lightning, "trainer": in_packedtrainer}


def dpo(sharing, folder):
    module = pairs.dpo_module()
    data = toy.data(PAIRS, PAIRS, seq_length=40, sequence_parallel=sharing)
    record = runs.fit(module, data, max_epochs=1, accumulate_grad_batches=2, devices=WORLD, strategy="ddp")
    val_loss = module.trainer.callback_metrics["val_loss"].item()
    return {"steps": record.steps, "weights": toy.weights(module), "val_loss": val_loss}


def own_loop(sharing, folder):
    model, steps = TWO_LAYERS(), []
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.01)
    for batch in toy.data(ROWS, sequence_parallel=sharing).train_dataloader():
        with pytest.raises(OptionError, match="each rank runs a piece"):
            model(**batch)
        optimizer.zero_grad()
        (-example_logprobs(wrapped, batch).sum() * WORLD / sharing).backward()
        optimizer.step()
        steps.append(forms.trained_numbers(batch))
    return {"steps": steps, "weights": toy.weights(model)}


def trials(sharing, folder):
    models = {name: forms.network(name) for name in ("llama", "recurrent_gemma")}
    assert all(map(use_packed_attention, models.values()))
    types = torch.float32, torch.bfloat16
    return {name: [piece_fault(model.to(each), sharing) for each in types] for name, model in models.items()}


def evaluated_first(sharing, folder):
    """Also a model that another trainer has evaluated."""
    results, model = {}, TWO_LAYERS()
    for name, network in {"own": TWO_LAYERS(), "other": model}.items():
        trainer = runs.packed_trainer(folder, ROWS, network, eval_dataset=ROWS[:3], sequence_parallel=sharing)
        (trainer if name == "own" else runs.packed_trainer(folder, ROWS, model)).predict(ROWS[:2])
        trainer.train()
        results[name] = {"steps": [sorted(set(step)) for step in trainer.steps], "weights": toy.weights(network)}
    return results


def other_data(sharing, folder):
    with pytest.raises(SFTDataError, match="ranks hold different training data"):
        in_lightning(Case(forms.answers(13, seed=RANK)), sharing, folder)
    with pytest.raises(OptionError, match=r"data_parallel_rank values \[0, 0\]"):
        in_lightning(Case(options={"data_parallel_rank": 0, "data_parallel_size": 2}), 1, folder)
    return {}


REFUSED = {
    "convolutional": partial(forms.network, "lfm2"),
    "recurrent": partial(forms.network, "mamba"),
    "rotary embedding changes": partial(forms.network, **forms.LONGROPE),
    "works in chunks": partial(forms.network, "llama4_text"),
    "attention cannot be replaced": partial(forms.network, "bloom"),
}


def refusals(sharing, folder):
    for run in TRAINERS.values():
        for reason, model in REFUSED.items():
            with pytest.raises(PackingLeakError, match=f"(?s)cannot share a pack between ranks.*{reason}"):
                run(Case(model=model), sharing, folder)
    return {}


def resumes(kind, sharing, later, folder, **settings):
    case = Case(LONG_RUN)
    return {
        "before": TRAINERS[kind](case, sharing, folder, max_steps=2, **settings),
        "after": TRAINERS[kind](case, later, folder / "later", resume=folder, **settings),
    }


def cases_of(part):
    """A part is named for its engine and its number of processes. A case's name starts with its group's size."""
    (engine, world), cases = part.split("-"), {}
    for sharing in {2, int(world)} if engine == "ddp" else {2}:
        for kind, run in TRAINERS.items():
            for name in CASES if engine == "ddp" else SHARDED:
                cases[f"{sharing}-{kind}-{name}"] = partial(run, CASES[name], sharing, engine=engine)
            if engine == "ddp":
                cases[f"{sharing}-resume-{kind}"] = partial(resumes, kind, sharing, int(world) // sharing)
        if engine == "ddp":
            cases |= {f"{sharing}-{each.__name__}": partial(each, sharing) for each in (dpo, own_loop, trials)}
        else:
            cases["2-sharded resume"] = partial(resumes, "trainer", 2, 1, engine=engine, **ADAMW)
    if part == "ddp-2":
        for kind, mixed in BF16.items():
            cases[f"2-bf16-{kind}"] = partial(TRAINERS[kind], CASES["checkpointed trees"], 2, **mixed)
        cases |= {f"2-balancing-{name}": partial(in_lightning, case, 2) for name, case in BALANCING.items()}
        cases |= {f"2-{each.__name__}": partial(each, 2) for each in (refusals, other_data)}
        cases |= {f"{sharing}-evaluated_first": partial(evaluated_first, sharing) for sharing in (1, 2)}
    return cases


PARTS = ["ddp-2", "ddp-4", *(f"{each}-{4 if each == 'fsdp2' else 2}" for each in sharding.ENGINES if each != "zero2")]


def every(*kinds):
    names = [(part, name) for part in PARTS for name in cases_of(part) if name.split("-")[1] in kinds]
    return pytest.mark.parametrize(("part", "name"), names)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch_once(part):
        folder = tmp_path_factory.mktemp(part)
        return folder, launch(__name__, part, folder, int(part[-1]), DS_ACCELERATOR="cpu")[1]

    def results(part, name):
        return results_of(launch_once(part)[1], name)

    results.folder = lambda part: launch_once(part)[0]
    return results


def steps_of(ranks, sharing):
    """The ranks of a group must have had the same batches."""
    assert all(rank["steps"] == ranks[number - number % sharing]["steps"] for number, rank in enumerate(ranks))
    return [toy.flat(parts) for parts in zip(*(rank["steps"] for rank in ranks[::sharing]), strict=True)]


def assert_same(weights, model):
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=3e-5)


@every(*TRAINERS)
def test_training_and_validation_equal_one_process(launched, part, name):
    ranks, sharing, case = launched(part, name), int(name[0]), CASES[name.split("-")[2]]
    steps, model, examples = steps_of(ranks, sharing), case.network(), case.examples
    losses = toy.descend(model, examples, steps, runs.LR)[1]
    if "trainer-a stream" not in name:
        assert sorted(toy.flat(steps)) == list(range(len(examples)))
    assert ranks[0]["forms"] == ["trees" if "trees" in name else "packs"]
    assert_same(ranks[0]["weights"], model)
    for rank in ranks:
        assert rank["losses"] == pytest.approx(losses, rel=2e-4)
        assert rank["val_loss"] == pytest.approx(toy.token_mean(model, examples).item(), rel=1e-4)
        assert rank["widths"] == [max(-(-width // sharing), 2) for width in rank["whole"]]


@every(*TRAINERS)
def test_a_pack_is_counted_once(launched, part, name):
    ranks, sharing, case = launched(part, name), int(name[0]), CASES[name.split("-")[2]]
    steps, first = steps_of(ranks, sharing), ranks[0]
    if "chosen trees" not in name:
        assert list(map(sorted, first["origins"])) == list(map(sorted, steps))
    counts = [sum(label != -100 for label in example["labels"][1:]) for example in case.examples]
    assert first["targets"] == [sum(counts[number] for number in step) for step in steps]
    if "tokens_seen" in first:
        assert first["tokens_seen"] == sum(rank["own_tokens"] for rank in ranks[::sharing])


@every("resume")
def test_a_run_resumes_with_other_groups_and_on_one_process(launched, tmp_path, part, name):
    ranks, sharing, kind = launched(part, name), int(name[0]), name.split("-")[2]
    before = steps_of([rank["before"] for rank in ranks], sharing)
    alone = TRAINERS[kind](Case(LONG_RUN), 1, tmp_path, resume=launched.folder(part) / name)
    for resumed, later in [([rank["after"] for rank in ranks], len(ranks) // sharing), ([alone], 1)]:
        steps, model = before + steps_of(resumed, later), TWO_LAYERS()
        assert len(steps) > len(before) == 2
        assert sorted(toy.flat(steps)) == list(range(len(LONG_RUN)))
        toy.descend(model, LONG_RUN, steps, runs.LR)
        assert_same(resumed[0]["weights"], model)


@every("sharded resume")
def test_a_sharded_run_resumes_with_other_groups(launched, part, name):
    before, after = ([rank[key] for rank in launched(part, name)] for key in ("before", "after"))
    steps = steps_of(before, 2) + steps_of(after, 1)
    assert len(steps) > 2
    assert sorted(toy.flat(steps)) == list(range(len(LONG_RUN)))
    optimizer = torch.optim.AdamW((model := TWO_LAYERS()).parameters(), 0.01, eps=0.1, weight_decay=0)
    for step in steps:
        optimizer.zero_grad()
        toy.token_mean(model, [LONG_RUN[number] for number in step]).backward()
        optimizer.step()
    assert_same(after[0]["weights"], model)


@every("bf16")
def test_mixed_precision_errs_as_little_as_on_one_process(launched, tmp_path, part, name):
    ranks, case = launched(part, name), CASES["checkpointed trees"]
    toy.descend(model := case.network(), case.examples, steps_of(ranks, 2), runs.LR)
    shared, alone = (
        torch.cat([(run["weights"][key] - exact).flatten() for key, exact in model.state_dict().items()]).norm()
        for run in (ranks[0], in_lightning(case, 1, tmp_path, **BF16["lightning"]))
    )
    assert alone / 2 < shared < 2 * alone


@every("balancing")
def test_a_balancing_loss_is_of_the_whole_pack(launched, tmp_path, part, name):
    """test_balancing.py holds one process to the model's own loss."""
    alone = in_lightning(BALANCING[name.split("-")[2]], 1, tmp_path)
    for rank in launched(part, name):
        assert rank["losses"] == pytest.approx(alone["losses"], rel=1e-5)
        torch.testing.assert_close(rank["weights"], alone["weights"], rtol=0, atol=3e-5)


@every("dpo")
def test_the_dpo_recipe_is_exact(launched, part, name):
    ranks, module = launched(part, name), pairs.dpo_module()
    optimizer = torch.optim.SGD([weight for weight in module.parameters() if weight.requires_grad], runs.LR)
    for step in steps_of(ranks, int(name[0])):
        optimizer.zero_grad()
        pairs.dpo_loss(module.model, [PAIRS[number // 2] for number in step if number % 2]).backward()
        optimizer.step()
    toy.assert_same_weights(ranks[0]["weights"], toy.weights(module))
    assert ranks[0]["val_loss"] == pytest.approx(pairs.dpo_loss(module.model, PAIRS).item(), rel=1e-4)


@every("own_loop")
def test_an_own_loop_is_exact(launched, part, name):
    ranks, model = launched(part, name), TWO_LAYERS()
    steps, optimizer = steps_of(ranks, int(name[0])), torch.optim.SGD(model.parameters(), 0.01)
    assert sorted(toy.flat(steps)) == list(range(len(ROWS)))
    for examples in ([ROWS[number] for number in step] for step in steps):
        optimizer.zero_grad()
        (toy.token_mean(model, examples) * sum(label != -100 for row in examples for label in row["labels"])).backward()
        optimizer.step()
    toy.assert_same_weights(ranks[0]["weights"], toy.weights(model))


@every("evaluated_first")
def test_gradients_are_averaged_after_an_evaluation(launched, part, name):
    for kind in ("own", "other"):
        ranks = [rank[kind] for rank in launched(part, name)]
        expected, _ = toy.descend(TWO_LAYERS(), ROWS, steps_of(ranks, int(name[0])), runs.LR)
        for rank in ranks:
            toy.assert_same_weights(rank["weights"], expected)


@every("trials")
def test_the_trial_in_pieces_finds_a_recurrent_layer_in_either_precision(launched, part, name):
    for rank in launched(part, name):
        assert rank["llama"] == [None, None]
        assert all("cutting a row into pieces" in fault for fault in rank["recurrent_gemma"])


@every("refusals", "other_data")
def test_what_would_be_inexact_is_refused_on_every_rank(launched, part, name):
    assert launched(part, name) == [{}, {}]


if __name__ == "__main__":
    play(cases_of)
    dist.destroy_process_group()
