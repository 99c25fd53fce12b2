"""Batches on stock models and the stock Trainer, against each sequence run alone."""

import copy
import random
from inspect import signature

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import LabelSmoother

from nemo_sft import PackingCollator, PaddingCollator, SFTDataError, make_squad_dataset
from tests.batching.reference import row, tokens
from tests.models import tiny_model

_random = random.Random(0)
EXAMPLES = [
    ([_random.randrange(3, 128) for _ in range(length)], [at >= prompt for at in range(length)])
    for length, prompt in [(9, 4), (2, 1), (13, 0), (6, 5), (11, 3)]
]
ROWS = [row(*example, right=2) for example in EXAMPLES]
COLLATORS = {
    "one row": PackingCollator(tokens()),
    "several rows": PackingCollator(tokens(), 18),
    "padded": PaddingCollator(tokens(), pad_to_multiple_of=8),
}


def alone(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0]


def reference_loss(model, examples, smoothing=0.0):
    logits = torch.cat([alone(model, ids)[:-1][torch.tensor(trained[1:])] for ids, trained in examples])
    targets = [token for ids, trained in examples for token, flag in zip(ids[1:], trained[1:], strict=True) if flag]
    return F.cross_entropy(logits, torch.tensor(targets), label_smoothing=smoothing)


def logits_in(batch, logits, ids):
    flat = batch["input_ids"].flatten().tolist()
    (start,) = [at for at in range(len(flat)) if flat[at : at + len(ids)] == ids]
    return logits.flatten(0, 1)[start : start + len(ids)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "sliding", "moe"])
@pytest.mark.parametrize("collator", COLLATORS)
def test_logits_loss_and_gradients_are_those_of_the_unpacked_rows(kind, attention, collator):
    model = tiny_model(kind, attention=attention)
    assert model.config.use_cache
    batch = COLLATORS[collator](ROWS)
    output = model(**batch)
    for ids, _ in EXAMPLES:
        torch.testing.assert_close(logits_in(batch, output.logits, ids), alone(model, ids), atol=1e-4, rtol=0)
    expected, weights = reference_loss(model, EXAMPLES), list(model.parameters())
    torch.testing.assert_close(output.loss, expected)
    gradients = torch.autograd.grad(output.loss, weights)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, weights), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "sliding", "moe"])
@pytest.mark.parametrize("collator", ["one row", "several rows"])
@torch.no_grad()
def test_changing_a_sequence_leaves_its_neighbour_alone(kind, attention, collator):
    model, (ids, trained), watched = tiny_model(kind, attention=attention), EXAMPLES[0], EXAMPLES[1][0]
    batches = [COLLATORS[collator]([row(first, trained), *ROWS[1:]]) for first in (ids, ids[::-1])]

    def change(**overrides):
        before, after = (logits_in(batch, model(**batch | overrides).logits, watched) for batch in batches)
        return (before - after).abs().max()

    assert change() < 1e-5
    assert change(attention_mask=torch.ones_like(batches[0]["input_ids"])) > 1e-2  # The measure does see a leak.


@torch.no_grad()
def test_a_mostly_empty_pack_stays_within_learned_positions():
    model = tiny_model("gpt2", n_positions=512)
    loss = model(**PackingCollator(tokens(), 1200)(ROWS)).loss
    torch.testing.assert_close(loss, reference_loss(model, EXAMPLES))


def train_one_step(model, dataset, collator, folder, **arguments):
    """Plain gradient descent at rate 1, so the change in the weights is the gradient."""
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    descent = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "use_cpu": True}
    arguments = TrainingArguments(folder, **quiet, **descent, **arguments)
    return Trainer(model, arguments, train_dataset=dataset, data_collator=collator).train().training_loss


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("batching", [{}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}])
def test_a_stock_trainer_takes_the_reference_step(collator, smoothing, batching, tmp_path):
    if smoothing and batching and "num_items_in_batch" not in signature(LabelSmoother.__call__).parameters:
        pytest.skip("this release's Trainer sums smoothed losses over accumulated batches, whatever the collator")
    model = tiny_model()
    reference = copy.deepcopy(model)
    expected = reference_loss(reference, EXAMPLES, smoothing)
    expected.backward()
    dataset = Dataset.from_list([each | {"___PAD_TOKEN_IDS___": {"input_ids": 0}} for each in ROWS])
    loss = train_one_step(model, dataset, COLLATORS[collator], tmp_path, label_smoothing_factor=smoothing, **batching)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    stepped = [weight - weight.grad for weight in reference.parameters()]
    torch.testing.assert_close(list(model.parameters()), stepped, atol=1e-4, rtol=0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_stock_trainer_on_squad_rows(gpt2, smoothing, tmp_path):
    facts = [("Ada wrote it.", "Who?", "Ada"), ("It fell in May 1453.", "When did it fall?", "May 1453")]
    source = [
        {"context": context, "question": question, "answers": {"text": [answer]}} for context, question, answer in facts
    ]
    examples = []
    for context, question, answer in facts:
        prompt = gpt2.encode(f"Context: {context}\nQuestion: {question}\nAnswer:")
        reply = [*gpt2.encode(f" {answer}"), gpt2.eos_token_id]
        examples.append((prompt + reply, [False] * len(prompt) + [True] * len(reply)))
    model = tiny_model(vocab_size=len(gpt2))
    expected = reference_loss(model, examples, smoothing).item()
    dataset = make_squad_dataset(gpt2, seq_length=40, dataset_name=source)
    loss = train_one_step(model, dataset, PackingCollator(gpt2), tmp_path, label_smoothing_factor=smoothing)
    assert loss == pytest.approx(expected, abs=1e-5)


def test_a_pack_whose_columns_the_trainer_removed_is_refused(tmp_path):
    pack = {"input_ids": [11, 12, 13, 21, 22], "loss_mask": [0, 1, 1, 0, 1], "seq_lengths": [3, 2]}
    with pytest.raises(SFTDataError, match="Trainer removes a loss_mask"):
        train_one_step(tiny_model(), Dataset.from_list([pack]), PackingCollator(tokens()), tmp_path)
    model = tiny_model()
    expected = reference_loss(model, [([11, 12, 13], [False, True, True]), ([21, 22], [False, True])]).item()
    loss = train_one_step(model, [pack], PackingCollator(tokens()), tmp_path, remove_unused_columns=False)
    assert loss == pytest.approx(expected, abs=1e-5)
