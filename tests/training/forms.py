"""Data with something to share, and runs of both stock trainers that record the form of their batches."""

import random
from collections import defaultdict

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import PackedTrainer, make_sft_dataset
from tests.training import architectures, runs, toy

# As reasoning models' templates do, this leaves out the reasoning of earlier replies, so each reply is an example.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}w3 {{ m.content }} {% else %}w4 "
    "{% if loop.last and m.reasoning_content %}w5 {{ m.reasoning_content }} w6 {% endif %}{{ m.content }} </s> "
    "{% endif %}{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
)
LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,  # transformers 4 reads it here.
    "rope_scaling": {
        "rope_type": "longrope",
        "rope_theta": 10_000.0,
        "factor": 4.0,
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
        "original_max_position_embeddings": 16,
    },
}
TRAINERS = ["lightning", "transformers"]


def chats(count, turns=4, seed=0, first=0):
    """Each reply ends with its number."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(f"w{rng.randrange(7, toy.FIRST_NUMBER)}" for _ in range(rng.randint(2, most)))

    def exchange(number):
        reply = {
            "role": "assistant",
            "reasoning_content": words(4),
            "content": f"{words(3)} w{toy.FIRST_NUMBER + number}",
        }
        return [{"role": "user", "content": words(6)}, reply]

    return [
        {"messages": toy.flat(exchange(first + chat * turns + turn) for turn in range(turns))} for chat in range(count)
    ]


def examples_of(rows):
    made = make_sft_dataset(rows, toy.tokenizer(), chat_template=TEMPLATE, shift_labels=False)
    return sorted(made, key=lambda example: max(example["labels"]))


def network(kind="llama", **overrides):
    return architectures.build(kind, std=0.2 if kind == "llama" else 0.05, vocab_size=toy.VOCABULARY, **overrides)


def trained_numbers(batch):
    """Those of `toy.rows`, which start with theirs; or else the numbers that are targets."""
    if "term_targets" in batch:
        return toy.numbers(batch)
    return toy.numbers({"input_ids": batch.get("weighted_labels", batch["labels"])}) or toy.numbers(batch)


class Run(Callback):
    """Trains with a stock trainer of either kind, and records the batches."""

    def __init__(
        self,
        kind,
        folder,
        model,
        train,
        *,
        size=1,
        steps=-1,
        resume=None,
        epochs=1,
        device="cpu",
        half=False,
        **options,
    ):
        self.model, self.batches, self._steps = model, [], defaultdict(list)
        options = {"seq_length": 96} | options
        if kind == "lightning":
            self.data = toy.data(train, batch_size=size, **options)
            saving = ModelCheckpoint(
                folder, "checkpoint-{step}", save_top_k=-1, every_n_train_steps=2, auto_insert_metric_name=False
            )
            path = resume and folder / f"checkpoint-{resume}.ckpt"
            trainer = runs.lightning(
                self,
                saving,
                max_epochs=epochs,
                max_steps=steps,
                accelerator=device,
                devices=1,
                precision="bf16-mixed" if half else "32-true",
            )
            trainer.fit(runs.sgd_module(model), datamodule=self.data, ckpt_path=path, **runs.WEIGHTS_ONLY)
            return
        settings = {"per_device_train_batch_size": size, "num_train_epochs": epochs, "max_steps": steps}
        arguments = runs.training_arguments(
            folder, save_strategy="steps", save_steps=2, use_cpu=device == "cpu", bf16=half, **settings
        )
        self.data = trainer = PackedTrainer(model, arguments, None, train, None, toy.tokenizer(), **options)
        step = trainer.training_step

        def recorded(model, batch, *more):
            self.on_train_batch_start(trainer.state, None, batch, 0)
            return step(model, batch, *more)

        trainer.training_step = recorded
        trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch)
        self._steps[trainer.global_step] += trained_numbers(batch)

    @property
    def steps(self):
        return list(self._steps.values())

    @property
    def forms(self):
        return {"trees" if "tree_ids" in each else "packs" if "seq_idx" in each else "padded" for each in self.batches}

    def require_exact(self, reference, examples):
        expected = toy.descend(reference, examples, self.steps, runs.LR)[0]
        toy.assert_same_weights(toy.weights(self.model), expected.float())


def answers(count, **arguments):
    """Rows whose number is also a target."""
    rows = toy.rows(count, **arguments)
    return [{key: [*values, row["input_ids"][0]] for key, values in row.items()} for row in rows]
