"""Short runs of both trainers on rows with and without images, and the same steps taken by hand."""

import torch

from nemo_sft import PackedTrainer, SFTDataModule, SFTModule, make_sft_dataset
from tests.images.families import ask, picture, processors_own, say, tiny_model, tiny_processor
from tests.training import runs

WIDTH = 224
SIZES = [(40, 30), (20, 44), (48, 16)]


def chats(kinds):
    """For each digit, a question on the image of that number. For each "t", one of text alone."""
    return [
        [
            ask(*([] if kind == "t" else [picture(int(kind), SIZES[int(kind) % 3])]), f"Is it {number}?"),
            say("yes " * (number % 3) + "no"),
        ]
        for number, kind in enumerate(kinds)
    ]


def rows(kinds):
    return [{"messages": chat} for chat in chats(kinds)]


def part_of(name):
    if any(word in name for word in ("connector", "projector", "merger")):
        return "projector"
    return "tower" if "vision" in name or "visual" in name else "language"


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def moved(before, after):
    return {part_of(name) for name in after if not torch.equal(before[name], after[name])}


def summed_loss(model, family, chat):
    """One conversation, as the processor itself gives it; and its number of targets."""
    processor = tiny_processor(family)
    labels = torch.tensor(make_sft_dataset([{"messages": chat}], processor, shift_labels=False)[0]["labels"])
    logits = model(**processors_own(processor, [chat]), use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum"), int((labels != -100).sum())


def mean_loss(model, family, some_chats, factors=None):
    parts = [summed_loss(model, family, chat) for chat in some_chats]
    weighed = list(zip(parts, factors or [1] * len(parts), strict=True))
    return sum(loss * factor for (loss, _), factor in weighed) / sum(count * factor for (_, count), factor in weighed)


def by_hand(family, kinds, steps, *, train_tower=False, factors=None):
    """The weights after plain descent on these steps, each a list of row numbers."""
    model, every = tiny_model(family), chats(kinds)
    trained = [weight for name, weight in model.named_parameters() if train_tower or part_of(name) != "tower"]
    optimizer = torch.optim.SGD(trained, runs.LR)
    for step in steps:
        optimizer.zero_grad()
        mean_loss(model, family, [every[row] for row in step], factors and [factors[row] for row in step]).backward()
        optimizer.step()
    return weights(model)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-5)


def lightning(family, train, *callbacks, val=None, model=None, module=None, trainer=None, **options):
    """The module after a fit, and each step's row numbers."""
    settings = {"lr": runs.LR, "optimizer": torch.optim.SGD} | (module or {})
    trained = SFTModule(tiny_model(family) if model is None else model, **settings)
    data = SFTDataModule(train, val, **{"tokenizer": tiny_processor(family), "seq_length": WIDTH} | options)
    arguments = {"max_epochs": 1, "num_sanity_val_steps": 0} | (trainer or {})
    checkpoint = arguments.pop("ckpt_path", None)
    runs.lightning(*callbacks, **arguments).fit(trained, datamodule=data, ckpt_path=checkpoint, **runs.WEIGHTS_ONLY)
    return trained, steps_of(data, trained.trainer.global_step)


def packed_trainer(folder, family, train, model=None, arguments=None, **options):
    arguments = runs.training_arguments(folder, **{"data_seed": 0} | (arguments or {}))
    options = {"processing_class": tiny_processor(family), "seq_length": WIDTH} | options
    return PackedTrainer(tiny_model(family) if model is None else model, arguments, train_dataset=train, **options)


def steps_of(run, count):
    return [[origin.row for origin in run.origins(step)] for step in range(count)]
