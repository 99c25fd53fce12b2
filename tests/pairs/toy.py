"""Small pairs that can be told apart in any batch, and references that use none of the code under test."""

import numpy as np
import torch

from tests.training import runs, toy


def rows(count, seed=0, first=0):
    """A side's last token is its example's number. Some pairs have one prompt, and some sides start alike."""
    rng = np.random.default_rng(seed)
    contexts = [[3, 4, *rng.integers(5, 99, rng.integers(1, 11)).tolist()] for _ in range(3)]

    def few(most):
        return rng.integers(5, 7, rng.integers(most)).tolist()

    return [
        {
            "prompt_ids": contexts[rng.integers(3)] + few(3),
            "chosen_ids": [*few(6), toy.FIRST_NUMBER + 2 * number],
            "rejected_ids": [*few(6), toy.FIRST_NUMBER + 2 * number + 1],
        }
        for number in range(first, first + count)
    ]


def numbers(batch):
    """In the order of the batch's examples."""
    if "term_examples" not in batch:
        return toy.numbers(batch)
    last = batch["term_targets"] >= toy.FIRST_NUMBER
    return (batch["term_targets"][last][batch["term_examples"][last].argsort()] - toy.FIRST_NUMBER).tolist()


def logprob(network, row, side):
    prompt, ids = row["prompt_ids"], row[f"{side}_ids"]
    logits = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    each = logits.log_softmax(-1)[range(len(ids)), ids]
    return (each * torch.tensor(row.get(f"{side}_mask", 1))).sum()


def dpo_loss(adapted, pairs, beta=0.1):
    """The mean over pairs, each side run alone."""

    def differences():
        return torch.stack([logprob(adapted, row, "chosen") - logprob(adapted, row, "rejected") for row in pairs])

    with torch.no_grad(), adapted.disable_adapter():
        reference = differences()
    return -torch.nn.functional.logsigmoid(beta * (differences() - reference)).mean()


def dpo_module():
    """With adapters that are not zero, so that the policy is not the reference."""
    from recipes.dpo_lightning import LORA, DPOModule

    with torch.random.fork_rng():
        torch.manual_seed(0)
        lora = LORA | {"init_lora_weights": False}
        return DPOModule(toy.model(), lr=runs.LR, optimizer=torch.optim.SGD, lora=lora)
