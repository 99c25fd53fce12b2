"""Run by test_liger.py in a process of its own, since Liger replaces code in transformers for good."""

import sys
import warnings
from pathlib import Path

import torch
from peft import LoraConfig

from nemo_sft.modeling.loss import batch_loss
from tests.batching.trees import ALL_CASES, tree_batch
from tests.training import runs, toy
from tests.training.test_loss import filler

EXAMPLES = toy.rows(6, longest=12)
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
HEAD_ADAPTER = {"r": 2, "target_modules": ["lm_head"], "task_type": "CAUSAL_LM"}
# Triton's interpreter is slow, and cannot run the kernels of the norm and of SwiGLU.
LOSS_ONLY = {"liger_kernel_config": {"rope": False, "rms_norm": False, "swiglu": False}}


def train(folder, model, arguments, **options):
    projections = []
    model.lm_head.register_forward_hook(lambda head, *_: projections.append(head.training))
    arguments = {"use_liger_kernel": True, "gradient_accumulation_steps": 2, "logging_steps": 1} | arguments
    trainer = runs.packed_trainer(folder, EXAMPLES, model, arguments, eval_dataset=EXAMPLES[:2], **options)
    with warnings.catch_warnings(record=True) as caught:
        trainer.train()
    return {
        "steps": trainer.steps,
        "weights": toy.weights(trainer.model),
        "losses": [log["loss"] for log in trainer.state.log_history[:-1]],
        "eval_loss": trainer.evaluate()["eval_loss"],
        "projections in training": sum(projections),
        "warnings": " ".join(str(each.message) for each in caught),
    }


def main(folder):
    model = toy.model()
    results = {"smoothed": train(folder, model, {"label_smoothing_factor": 0.1} | LOSS_ONLY)}
    loss = batch_loss(model, filler(packing=True)).cross_entropy
    results["filler"] = [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
    model.load_state_dict(toy.model().state_dict())
    with warnings.catch_warnings(record=True) as caught:
        total = batch_loss(model.train(), batch := tree_batch(ALL_CASES)).cross_entropy
    results["tree"] = total.item() / len(batch["term_cells"]), " ".join(str(each.message) for each in caught)
    results["experts"] = train(folder, toy.model("moe", **BALANCED), LOSS_ONLY)
    results["head adapter"] = train(folder, toy.model(), LOSS_ONLY, peft_config=LoraConfig(**HEAD_ADAPTER))
    results["more kernels"] = train(folder, toy.model(), {"liger_kernel_config": {"rms_norm": False, "swiglu": False}})
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
