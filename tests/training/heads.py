"""Output layers of many kinds, and a loss written out on a model's own logits."""

from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional

from nemo_sft.modeling import tiles
from nemo_sft.modeling.terms import LossTerms
from tests.training import toy
from tests.training.packs import Operations

# No other dimension of the toy model is as large.
WIDTH = toy.VOCABULARY
TILE = 6


@contextmanager
def small_tiles():
    """Blocks of two cells, and tiles of at most `TILE` in float32."""
    with pytest.MonkeyPatch.context() as patch:
        for suffix in ("", "_ON_CPU"):
            patch.setattr(tiles, f"_BLOCK_LOGITS{suffix}", 2 * WIDTH)
            patch.setattr(tiles, f"_TILE_BYTES{suffix}", TILE * WIDTH * 4)
        yield


class Dequantise(torch.autograd.Function):
    """Multiplies as bitsandbytes does, which needs a GPU: with a backward pass of its own."""

    @staticmethod
    def forward(context, hidden, codes, scale):
        context.save_for_backward(codes, scale)
        return functional.linear(hidden, codes * scale)

    @staticmethod
    def backward(context, upstream):
        codes, scale = context.saved_tensors
        return upstream @ (codes * scale).to(upstream), None, None


class Quantised(nn.Module):
    def __init__(self, weight, dropout=0.0):
        super().__init__()
        self.register_buffer("scale", weight.detach().abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (weight.detach() / self.scale).round().to(torch.int8))
        self.bias, self.dropout = nn.Parameter(torch.linspace(-1, 1, len(weight))), nn.Dropout(dropout)

    def forward(self, hidden):
        return Dequantise.apply(self.dropout(hidden), self.codes, self.scale) + self.bias


def adapted(tied=False, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings)
    return get_peft_model(toy.model(tie_word_embeddings=tied), config)


def changed(change):
    torch.manual_seed(0)
    model = toy.model()
    change(model)
    return model


def after_the_head(action):
    def change(model):
        model.register_forward_hook(lambda _, __, outputs: setattr(outputs, "logits", action(model, outputs.logits)))
        model.temperature = nn.Parameter(torch.tensor(0.7))

    return changed(change)


def rule_out_in_place(model, logits):
    logits[:, :, 200:300] = -30.0
    return logits.mul_(model.temperature.detach())[..., :400]


HEADS = {
    "plain": toy.model,
    "tied": lambda: toy.model(tie_word_embeddings=True),
    "frozen": lambda: changed(lambda model: model.lm_head.requires_grad_(False)),
    "the only layer trained": lambda: changed(lambda model: model.model.requires_grad_(False)),
    "bias": lambda: changed(lambda model: setattr(model, "lm_head", nn.Linear(32, WIDTH))),
    "lora": lambda: adapted(target_modules=["q_proj", "lm_head"]),
    "dora": lambda: adapted(target_modules=["q_proj", "lm_head"], use_dora=True),
    "modules_to_save": lambda: adapted(modules_to_save=["lm_head"]),
    "trainable tokens": lambda: adapted(tied=True, trainable_token_indices=[7, 9, 20]),
    "quantised": lambda: changed(lambda model: setattr(model, "lm_head", Quantised(model.lm_head.weight))),
    "a learned temperature": lambda: after_the_head(lambda model, logits: (logits / model.temperature).tanh() * 5),
    "changed in place": lambda: after_the_head(rule_out_in_place),
}


def made_up(cells=30, seed=0):
    """A batch, and weighted terms on that many of its cells. Some cells have several."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 90, (2, 20), generator=generator)
    chosen = torch.randperm(40, generator=generator)[:cells]
    chosen = torch.cat([chosen, chosen[::3], chosen[::6]]).sort().values
    targets, weights = (
        torch.randint(90, chosen.shape, generator=generator),
        torch.rand(len(chosen), generator=generator),
    )
    return {"input_ids": ids}, LossTerms(chosen, targets, weights, chosen // 20)


def written_out(model, batch, terms, smoothing=0.1):
    logits = model(**batch, use_cache=False).logits.flatten(0, 1).float()
    cells, targets, weights = (each.to(logits.device) for each in (terms.cells, terms.targets, terms.weights))
    return (
        functional.cross_entropy(logits[cells], targets, reduction="none", label_smoothing=smoothing) * weights
    ).sum()


def with_gradients(model, loss):
    model.zero_grad()
    (0.3 * loss).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None} | {"": loss.detach()}


class Wide(Operations):
    """Also records the most cells that any logits had, and the multiplications of matrices as wide as they."""

    most_cells = multiplications = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        # A weight's transpose has the toy model's hidden size as its rows.
        if torch.is_tensor(result) and result.shape[-1:] == (WIDTH,) and result.shape[:-1].numel() != 32:
            self.most_cells = max(self.most_cells, result.shape[:-1].numel())
        if operator.name().startswith(("aten::mm", "aten::addmm")):
            left, right = args[-2:]
            self.multiplications += left.numel() * right.shape[1] * (WIDTH in (*left.shape, *right.shape))
        return result
