"""Run by test_isolation: on two ranks, a checked model must train to the same weights as an unchecked one."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils.rnn import pad_sequence

from nemo_sft import PackingLeakError, check_isolation
from nemo_sft.modeling.loss import batch_loss
from tests.batching.trees import ALL_CASES, tree_batch
from tests.training.architectures import VOCABULARY, build


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp2(model):
    (layers,) = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for layer in layers:
        fully_shard(layer)
    return fully_shard(model)


def trained_weights(wrap, check):
    model = wrap(build("llama"))
    check(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for ids in torch.randint(VOCABULARY, (2, 2, 1, 9)):
        ids = ids[dist.get_rank()]
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        check(model)
    return [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]


def assert_trees_train_as_their_examples(wrap):
    examples, weights = ALL_CASES[dist.get_rank() :: 2], []
    batch = tree_batch(examples)
    for loss in (
        lambda model: batch_loss(model, batch).cross_entropy / len(batch["term_cells"]),
        lambda model: model(**padded(examples)).loss,
    ):
        model = wrap(build("llama"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        loss(model).backward()
        optimizer.step()
        weights.append([weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()])
    torch.testing.assert_close(*weights)


def padded(examples):
    return {
        key: pad_sequence([torch.tensor(each[key]) for each in examples], batch_first=True, padding_value=fill)
        for key, fill in (("input_ids", 0), ("labels", -100))
    }


def run(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    # FSDP2 records events on its streams, which the CPU's lack in older releases of torch.
    for wrap in [torch.nn.parallel.DistributedDataParallel, fsdp1, fsdp2][
        : 2 + hasattr(torch.cpu.Stream, "record_event")
    ]:
        checked, unchecked = trained_weights(wrap, check_isolation), trained_weights(wrap, lambda model: None)
        torch.testing.assert_close(checked, unchecked, rtol=0, atol=0)
        assert_trees_train_as_their_examples(wrap)
        with pytest.raises(PackingLeakError):
            check_isolation(wrap(build("bloom")))
    for name in ("bloom", "mamba", "recurrent_gemma"):
        with pytest.raises(PackingLeakError):
            check_isolation(fsdp1(build(name).bfloat16()))
    for name in ("llama", "qwen3_moe"):
        check_isolation(fsdp1(build(name).bfloat16()))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
