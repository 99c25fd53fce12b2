"""Packed and solo runs of a model, to compare."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_sft import use_packed_attention
from nemo_sft.modeling.probing import packed_inputs
from tests.training.architectures import VOCABULARY, build

HAS_KERNEL = torch.__version__ >= "2.11"


def pair(name, **overrides):
    """A model with packed attention, and an eager twin."""
    model, reference = (build(name, each, std=0.2, **overrides).eval() for each in (None, "eager"))
    assert use_packed_attention(model) is True
    return model, reference


def sequences(*rows):
    generator = torch.Generator().manual_seed(1)
    return [[torch.randint(3, VOCABULARY, (length,), generator=generator) for length in row] for row in rows]


def packed_logits(model, rows):
    batch = {
        key: value.to(model.device) if torch.is_tensor(value) else value for key, value in packed_inputs(rows).items()
    }
    return model(**batch).logits.flatten(0, 1)


def solo_logits(model, rows):
    return torch.cat([model(ids[None].to(model.device), use_cache=False).logits[0] for row in rows for ids in row])


def gradients(model, logits):
    logits.float().logsumexp(-1).mean().backward()
    return {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}


class Operations(TorchDispatchMode):
    """Records each operator that runs, the shapes that it gives, and whether its inputs share a device."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes, self.mixing_devices = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.add(operator.name())
        self.shapes.update(each.shape for each in tree_leaves(result) if torch.is_tensor(each))
        if len({each.device for each in tree_leaves(args) if torch.is_tensor(each) and each.ndim}) > 1:
            self.mixing_devices.add(operator.name())
        return result
