"""Run by test_liger.py in a process of its own, since Liger replaces code in transformers for good."""

import sys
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
FORWARD_ONLY = {"liger_kernel_config": {"rope": False, "rms_norm": False, "swiglu": False}}


def train(folder, model, arguments, **options):
    made = [0]
    model.lm_head.register_forward_hook(lambda head, _, logits: made.append(head.training * logits.shape[1]))
    arguments = {"use_liger_kernel": True, "gradient_accumulation_steps": 2, "logging_steps": 1} | arguments
    trainer = runs.packed_trainer(folder, EXAMPLES, model, arguments, eval_dataset=EXAMPLES[:2], **options)
    trainer.train()
    return {
        "steps": trainer.steps,
        "weights": toy.weights(trainer.model),
        "losses": [log["loss"] for log in trainer.state.log_history[:-1]],
        "eval_loss": trainer.evaluate()["eval_loss"],
        "most logits": max(made),
        "forward": model.forward.__module__,
    }


def main(folder):
    model = toy.model()
    results = {"smoothed": train(folder, model, {"label_smoothing_factor": 0.1} | FORWARD_ONLY)}
    loss = batch_loss(model, filler(packing=True)).cross_entropy
    results["filler"] = [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
    model.load_state_dict(toy.model().state_dict())
    total = batch_loss(model.train(), batch := tree_batch(ALL_CASES)).cross_entropy
    results["tree"] = total.item() / len(batch["term_cells"])
    results["experts"] = train(folder, toy.model("moe", **BALANCED), FORWARD_ONLY)
    results["head adapter"] = train(folder, toy.model(), FORWARD_ONLY, peft_config=LoraConfig(**HEAD_ADAPTER))
    results["more kernels"] = train(folder, toy.model(), {"liger_kernel_config": {"rms_norm": False, "swiglu": False}})
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
