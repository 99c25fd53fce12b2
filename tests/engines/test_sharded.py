"""Both trainers under FSDP2 and ZeRO 2 and 3, on two processes, against plain descent on one example at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from nemo_sft import PackedTrainer
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.models import is_sharded
from tests.engines import sharding
from tests.engines.cases import play, results_of
from tests.images import training as images
from tests.images.families import tiny_model, tiny_processor
from tests.pairs import toy as pairs
from tests.serving import sharded
from tests.training import forms, runs, toy
from tests.training.launching import launch

ROWS, OTHER_ROWS = forms.answers(17), forms.answers(5, seed=1, longest=40)
CHATS, PAIRS, PICTURES = forms.chats(7), pairs.rows(22), "0ttt" + "t12"
# Adapters that start at zero would hide a wrong merge, and get no gradient for half of their weights.
LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}


class Case(NamedTuple):
    rows: list = ROWS
    form: str = "packs"
    model: Callable = toy.model
    options: dict = {}  # noqa: RUF012
    lora: bool = False
    # Those that the model never learned, whose rows PackedTrainer must add to the adapters.
    new_tokens: list | None = None

    @property
    def examples(self):
        return forms.examples_of(self.rows) if "chat_template" in self.options else self.rows

    def network(self):
        """With its adapters, if any."""
        torch.manual_seed(0)
        config = LoraConfig(**LORA, trainable_token_indices=self.new_tokens)
        return get_peft_model(self.model(), config) if self.lora else self.model()


TIED = partial(toy.model, tie_word_embeddings=True)
CASES = {
    "packs": Case(model=partial(toy.model, num_hidden_layers=2)),
    "lora": Case(model=TIED, lora=True),
    "weights": Case(toy.weighted(ROWS), model=TIED),
    "chosen trees": Case(CHATS, "trees", options={"chat_template": forms.TEMPLATE, "seq_length": 96}),
    "weighted trees": Case(toy.weighted(toy.related_rows(17)), "trees", options={"share_prefixes": True}),
    "chosen padding": Case(form="padded", model=partial(forms.network, "lfm2")),
    "new token": Case(model=sharded.network, lora=True, new_tokens=[toy.FIRST_NUMBER]),
}
FSDP_SETTINGS = {
    "sharded checkpoints": {"state_dict_type": "SHARDED_STATE_DICT"},
    "kept gathered": {"reshard_after_forward": False},
    "recomputed": {"activation_checkpointing": True},
    "loaded by one rank": {"cpu_ram_efficient_loading": True},
}


def record(trainer):
    """A subclass with a step of its own would be given no trees."""
    recorded, step = Recorded(), trainer.training_step

    def recording(model, batch, *more):
        recorded.on_train_batch_start(trainer.state, None, batch, 0)
        return step(model, batch, *more)

    trainer.training_step = recording
    return recorded


class Recorded(forms.Run):
    def __init__(self):
        self.batches, self._steps = [], defaultdict(list)

    def outcome(self, model, **more):
        weights = sharding.whole_weights(model)
        return {"steps": self.steps, "forms": sorted(self.forms), "weights": weights, **more}


def packed_trainer(engine, case, folder, settings=None, **changes):
    """The model is loaded by name, as ZeRO-3 then partitions it before there is an engine."""
    changes = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "logging_steps": 1} | changes
    arguments = sharding.arguments(engine, folder, settings, **changes)
    model = str(folder.parent / "models" / next(name for name, each in CASES.items() if each is case))
    options = {"seq_length": 32, "peft_config": LoraConfig(**LORA) if case.lora else None} | case.options
    return PackedTrainer(model, arguments, None, case.rows, case.rows, toy.tokenizer(), **options)


def in_packedtrainer(engine, case, folder, settings=None):
    trainer = packed_trainer(engine, case, folder, settings, eval_strategy="epoch")
    recorded = record(trainer)
    adapters = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters() if "lora_" in name}
    trainer.train()
    assert (trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled) == (engine == "fsdp2", engine != "fsdp2")
    logs = trainer.state.log_history
    results = {
        "losses": [log["loss"] for log in logs if "loss" in log],
        "val_loss": [log["eval_loss"] for log in logs if "eval_loss" in log][-1],
        "first adapters": adapters,
    }
    if case.rows is ROWS and case.form == "packs":
        # These examples are longer, so the model is tried again, now that it is wrapped.
        results["later loss"] = trainer.evaluate({"source": OTHER_ROWS, "overflow": "keep"})["eval_loss"]
        results["predicted loss"] = trainer.predict(ROWS[:5]).metrics["test_loss"]
    trainer.save_model(folder / "saved")
    trainer.save_model(folder / "merged", merge=True)
    return recorded.outcome(trainer.model, sharded=is_sharded(trainer.model), **results)


def in_lightning(engine, case, folder):
    module, recorded = runs.sgd_module(case.network()), Recorded()
    data = toy.data(case.rows, case.rows, **case.options)
    metrics = fit(engine, module, data, recorded).metrics
    module.save_pretrained(folder / "saved")
    module.save_pretrained(folder / "merged", merge=True)
    return recorded.outcome(
        module.model,
        sharded=is_sharded(module),
        losses=[each["train_loss"] for step, each in metrics.items() if step],
        val_loss=module.trainer.callback_metrics["val_loss"].item(),
    )


def fit(engine, module, data, *callbacks):
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    return runs.fit(module, data, *callbacks, devices=2, strategy=sharding.strategy(engine), **settings)


def two_steps(engine, folder, options=None, evaluates_first=False, **changes):
    arguments = sharding.arguments(engine, folder, max_steps=2, gradient_accumulation_steps=2, **changes)
    model = str(folder.parent / "models" / "packs")
    trainer = PackedTrainer(model, arguments, None, ROWS, ROWS, toy.tokenizer(), seq_length=32, **options or {})
    recorded = record(trainer)
    if evaluates_first:
        trainer.evaluate()
    trainer.train()
    return recorded.outcome(trainer.model, val_loss=trainer.evaluate()["eval_loss"])


def resumed(engine, case, folder, settings=None):
    """With AdamW and a schedule, whose states must come back too."""
    changes = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    results = {}
    for run, checkpoint in {"whole": None, "resumed": str(folder / "checkpoint-1")}.items():
        saves = {} if checkpoint else {"save_strategy": "steps", "save_steps": 1}
        trainer = packed_trainer(engine, case, folder, settings, **changes | saves)
        recorded = record(trainer)
        trainer.train(checkpoint)
        results[run] = recorded.outcome(trainer.model)
    return results


def new_token_loaded_by_one_rank(folder):
    with pytest.raises(OptionError) as refusal:
        packed_trainer("fsdp2", CASES["new token"], folder, FSDP_SETTINGS["loaded by one rank"]).train()
    return {"message": str(refusal.value)}


def dpo(engine, options, folder):
    module = pairs.dpo_module()
    recorded = fit(engine, module, toy.data(PAIRS, PAIRS, seq_length=40, **options))
    loss = module.trainer.callback_metrics["val_loss"].item()
    return {"steps": recorded.steps, "weights": sharding.whole_weights(module.model), "val_loss": loss}


def with_images(engine, folder):
    rows, arguments = images.rows(PICTURES), sharding.arguments(engine, folder, per_device_eval_batch_size=1)
    model = str(folder.parent / "models" / "llava")
    options = {"seq_length": images.WIDTH, "packing": False, "shuffle": False, "train_tower": True}
    trainer = PackedTrainer(model, arguments, None, rows, rows, tiny_processor("llava"), **options)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(folder / "saved")
    return {"steps": images.steps_of(trainer, 4), "weights": sharding.whole_weights(trainer.model), "val_loss": loss}


@cache
def cases_of(engine):
    """Each name starts with its kind. A name's second part is that of one of `CASES`."""
    cases = {}
    for name, case in CASES.items():
        if not case.new_tokens:
            cases[f"lightning-{name}"] = partial(in_lightning, engine, case)
    for name, options in {"packs": {"share_prefixes": False}, "trees": {"share_prefixes": True}}.items():
        cases[f"dpo-{name}"] = partial(dpo, engine, options)
    for name, case in CASES.items():
        if engine != "zero3" or not case.new_tokens:  # There, PEFT adds a token's row only on a GPU.
            cases[f"trainer-{name}"] = partial(in_packedtrainer, engine, case)
    for name in ("packs", "lora"):
        cases[f"resume-{name}"] = partial(resumed, engine, CASES[name])
    cases["steps-stream"] = partial(two_steps, engine, options={"streaming": True, "buffer_size": 8})
    if engine == "fsdp2":  # Trainer refuses the first with ZeRO-2, and the second with DeepSpeed on a CPU.
        cases["steps-evaluated first"] = partial(two_steps, engine, evaluates_first=True)
        cases["resume-new token"] = partial(resumed, engine, CASES["new token"])
        cases["refused-new token"] = new_token_loaded_by_one_rank
        cases["steps-bf16"] = partial(two_steps, engine, bf16=True)
    cases["images"] = partial(with_images, engine)
    for setting, settings in FSDP_SETTINGS.items() if engine == "fsdp2" else ():
        for name in ("packs", "lora"):
            cases[f"trainer-{name}-{setting}"] = partial(in_packedtrainer, engine, CASES[name], settings=settings)
            if "checkpoints" in setting:
                cases[f"resume-{name}-{setting}"] = partial(resumed, engine, CASES[name], settings=settings)
    return cases


def every(*kinds):
    names = [(engine, name) for engine in sharding.ENGINES for name in cases_of(engine) if name.startswith(kinds)]
    return pytest.mark.parametrize(("engine", "name"), names)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """DeepSpeed replaces torch's `linear` for good, so each engine has its own processes."""

    @cache
    def launch_once(engine):
        folder = tmp_path_factory.mktemp(engine)
        for name, case in CASES.items():
            case.model().save_pretrained(folder / "models" / name)
        tiny_model("llava").save_pretrained(folder / "models" / "llava")
        try:
            return folder, launch(__name__, engine, folder, DS_ACCELERATOR="cpu")[1]
        except AssertionError as error:
            return folder, [{name: {"failure": str(error)} for name in cases_of(engine)}]

    def results(engine, name):
        folder, ranks = launch_once(engine)
        return folder / name, results_of(ranks, name)

    return results


def steps_of(ranks):
    return [toy.flat(parts) for parts in zip(*(rank["steps"] for rank in ranks), strict=True)]


def assert_same(weights, model):
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=3e-5)


def descended(case, ranks):
    model = case.network()
    model.load_state_dict(ranks[0].get("first adapters", {}), strict=False)
    return model, toy.descend(model, case.examples, steps_of(ranks), runs.LR)[1]


@every("lightning", "trainer")
def test_training_and_evaluation_are_exact(launched, engine, name):
    (_, ranks), case = launched(engine, name), CASES[name.split("-")[1]]
    first, (model, losses) = ranks[0], descended(case, ranks)
    assert first["sharded"] == (engine != "zero2")
    assert first["forms"] == [case.form]
    assert sorted(toy.flat(steps_of(ranks))) == sorted([*range(len(case.examples))] * 2)
    assert_same(first["weights"], model)
    assert first["losses"] == pytest.approx(losses, rel=1e-4)
    evaluated = {"val_loss": case.examples, "later loss": OTHER_ROWS, "predicted loss": ROWS[:5]}
    for key in evaluated.keys() & first:
        assert [rank[key] for rank in ranks] == pytest.approx([toy.token_mean(model, evaluated[key]).item()] * 2, 1e-4)


@every("lightning", "trainer")
def test_saved_folders_load_with_the_trained_weights(launched, engine, name):
    (folder, ranks), case = launched(engine, name), CASES[name.split("-")[1]]
    model, _ = descended(case, ranks)
    load = partial(PeftModel.from_pretrained, case.model()) if case.lora else AutoModelForCausalLM.from_pretrained
    assert_same(load(folder / "saved").state_dict(), model)
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    assert_same(merged.state_dict(), model.merge_and_unload() if case.lora else model)
    assert merged.config.architectures == [type(merged).__name__]
    assert all((folder / each / "tokenizer.json").exists() for each in ("saved", "merged"))


@every("steps")
def test_packedtrainer_takes_two_right_steps(launched, engine, name):
    (_, ranks), close = launched(engine, name), 0.01 if "bf16" in name else 3e-5
    model, _ = descended(CASES["packs"], ranks)
    assert len(steps_of(ranks)) == 2
    torch.testing.assert_close(ranks[0]["weights"], dict(model.state_dict()), rtol=0, atol=close)
    assert ranks[0]["val_loss"] == pytest.approx(toy.token_mean(model, ROWS).item(), rel=close)


@every("resume")
def test_packedtrainer_resumes_within_an_epoch(launched, engine, name):
    _, ranks = launched(engine, name)
    for rank in ranks:
        assert len(rank["whole"]["steps"]) >= 4
        assert rank["resumed"]["steps"] == rank["whole"]["steps"][1:]
    torch.testing.assert_close(ranks[0]["resumed"]["weights"], ranks[0]["whole"]["weights"], rtol=0, atol=0)


@every("refused")
def test_what_accelerate_cannot_shard_is_refused_with_a_remedy(launched, engine, name):
    for rank in launched(engine, name)[1]:
        assert "cpu_ram_efficient_loading. Turn that off" in rank["message"]


@every("dpo")
def test_the_dpo_recipe_is_exact(launched, engine, name):
    (_, ranks), model = launched(engine, name), pairs.dpo_module().model
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], runs.LR)
    steps = [[number // 2 for number in step if number % 2] for step in steps_of(ranks)]
    assert sorted(toy.flat(steps)) == sorted([*range(len(PAIRS))] * 2)
    for step in steps:
        optimizer.zero_grad()
        pairs.dpo_loss(model, [PAIRS[number] for number in step]).backward()
        optimizer.step()
    assert_same(ranks[0]["weights"], model)
    assert ranks[0]["val_loss"] == pytest.approx(pairs.dpo_loss(model, PAIRS).item(), rel=1e-4)


@every("images")
def test_packedtrainer_trains_a_tower_though_a_rank_often_has_no_image(launched, engine, name):
    folder, (first, _) = launched(engine, name)
    model = tiny_model("llava")
    model.load_state_dict(images.by_hand("llava", PICTURES, first["steps"], train_tower=True), strict=False)
    assert_same(first["weights"], model)
    assert_same(type(model).from_pretrained(folder / "saved").state_dict(), model)
    assert first["val_loss"] == pytest.approx(images.mean_loss(model, "llava", images.chats(PICTURES)).item(), rel=1e-4)


if __name__ == "__main__":
    play(cases_of)
