"""Run by test_tiles.py as each of two ranks. test_deepspeed.py uses `verdict` too."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from nemo_sft.modeling.loss import batch_loss
from tests.training.heads import HEADS, TILE, Wide, made_up, small_tiles, written_out

RANK, LR = int(os.environ.get("RANK", 0)), 0.01
# The cells with a target on each rank, step by step.
STEPS = [(30, 0), (3, 20)]
KINDS = ["tied", "frozen", "bias", "lora", "modules_to_save", "trainable tokens"]


def trained_alone(model, ranks):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], LR)
    for step in STEPS:
        optimizer.zero_grad()
        (sum(written_out(model, *made_up(step[rank], rank)) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return model


def verdict(network, reference, descend, own=RANK):
    """Train `network` with `descend(loss)`. Its last loss shows whether its weights are then the reference's."""
    with small_tiles():
        for step in STEPS:
            batch, terms = made_up(step[own], own)
            descend(batch_loss(network, batch, 0.1, terms=terms).cross_entropy)
        batch, terms = made_up()
        with torch.no_grad():
            with Wide() as wide:
                loss = batch_loss(network, batch, 0.1, terms=terms).cross_entropy
            error = (network(**batch).logits - reference(**batch).logits).abs().max()
            error = max(error, (loss / written_out(reference, batch, terms) - 1).abs())
    return ("exact" if error < 5e-5 else f"{error:g} off") + (" and tiled" if wide.most_cells <= TILE else "")


def units(model, head):
    """An untied head may be gathered apart from the rest."""
    layers = [each for each in model.modules() if hasattr(each, "self_attn")]
    return [*layers, model.get_output_embeddings()] if head else layers


def fsdp1(model, head):
    chosen = units(model, head)
    policy = lambda module, recurse, **_: recurse or module in chosen  # noqa: E731
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp2(model, head):
    for each in [*units(model, head), model]:
        fully_shard(each, reshard_after_forward=True)
    return model


def split_head(model, head):
    mesh = init_device_mesh("cpu", (2,))
    return parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def ddp(model, head):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=head)


def compiled_ddp(model, head):
    return torch.compile(ddp(model, False), backend="eager")


def run(wrap, kind, head):
    # Tensor parallelism gives its ranks the same batches.
    ranks = [0] if wrap is split_head else [0, 1]
    network = wrap(HEADS[kind](), head)
    optimizer = torch.optim.SGD([each for each in network.parameters() if each.requires_grad], LR, foreach=False)

    def descend(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return verdict(network, trained_alone(HEADS[kind](), ranks), descend, RANK % len(ranks))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # FSDP2 records events on its streams, which the CPU's lack in older releases of torch.
    wraps = [ddp, fsdp1, fsdp2][: 2 + hasattr(torch.cpu.Stream, "record_event")]
    cases = [(wrap, kind, False) for wrap in wraps for kind in ("tied", "modules_to_save", "trainable tokens")]
    cases += [(wrap, kind, True) for wrap in wraps for kind in ("frozen", "bias", "lora")]
    cases += [(split_head, "bias", False), (compiled_ddp, "tied", False)]
    results = {(wrap.__name__, kind, head): run(wrap, kind, head) for wrap, kind, head in cases}
    torch.save(results, Path(sys.argv[2], f"{sys.argv[1]}-{RANK}.pt"))
