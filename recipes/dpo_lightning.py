"""Train LoRA adapters on preference pairs with DPO. The reference is the same model with its adapters switched off.

--data takes rows with a chosen and a rejected side, in any format of docs/formats.md.
"""

import argparse
from typing import Any

import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from nemo_sft import SFTDataModule, SFTModule, example_logprobs, make_preference_dataset, read_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", required=True, help="a file, glob, folder or hub name")
parser.add_argument("--output", default="outputs/dpo_lightning")
parser.add_argument("--seq-length", type=int, default=1024, help="of a prompt and one side; a pack is twice as wide")
parser.add_argument("--accumulation", type=int, default=4, help="packs a step, on each device")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help="default: use the model's template, if any")
parser.add_argument("--on-invalid", choices=["error", "drop"], default="error", help="as for identical sides")
parser.add_argument("--on-unsupervised", choices=["error", "drop"], default="error", help="for a side with no target")

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


class DPOModule(SFTModule):
    """SFTModule's adapters, optimiser, checkpoints and saving, with another loss."""

    def __init__(self, model: Any, beta: float = 0.1, **arguments: Any) -> None:
        super().__init__(model, **{"lora": LORA} | arguments)
        self.beta = beta
        # Or the policy and the reference would differ by noise.
        for layer in self.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0

    def margins(self, batch: dict[str, Any]) -> torch.Tensor:
        """One for each pair. A rank's filler batch has none."""
        with torch.no_grad(), self.model.disable_adapter():
            reference = example_logprobs(self.model, batch)
        rewards = self.beta * (example_logprobs(self.model, batch) - reference)
        return rewards[0::2] - rewards[1::2]

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        losses = -logsigmoid(self.margins(batch))
        if len(losses):
            self.log("pack_loss", losses.mean(), prog_bar=True, batch_size=len(losses))
        # Packs hold unequal numbers of pairs. This undoes Lightning's mean over batches, for one over the step's pairs.
        scale = self.trainer.world_size * self.trainer.accumulate_grad_batches / batch["pairs_in_step"]
        if isinstance(self.trainer.strategy, DeepSpeedStrategy):  # It takes that mean a second time.
            scale = scale * self.trainer.accumulate_grad_batches
        return losses.sum() * scale

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        margins, pairs = self.margins(batch), batch["pairs_in_step"]
        sums = {"val_loss": -logsigmoid(margins).sum(), "val_accuracy": (margins > 0).sum()}
        means = {name: total * self.trainer.world_size / pairs for name, total in sums.items()}
        self.log_dict(means, batch_size=pairs, sync_dist=True, prog_bar=True)


def main(args: argparse.Namespace) -> None:
    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    faults = {"overflow": "drop", "on_invalid": args.on_invalid, "on_unsupervised": args.on_unsupervised}
    pairs = make_preference_dataset(args.data, tokenizer, args.seq_length, chat=args.chat, **faults)
    splits = pairs.train_test_split(0.1, seed=0)
    data = SFTDataModule(splits["train"], splits["test"], tokenizer=tokenizer, seq_length=2 * args.seq_length)
    module = DPOModule(args.model, args.beta, lr=args.lr, schedule="cosine", warmup_steps=0.1)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    trainer = Trainer(
        max_epochs=args.epochs,
        accumulate_grad_batches=args.accumulation,
        precision="bf16-mixed" if bf16 else "32-true",
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )

    trainer.fit(module, datamodule=data)
    loss, accuracy = (trainer.callback_metrics[name] for name in ("val_loss", "val_accuracy"))

    module.save_pretrained(args.output)
    if trainer.is_global_zero:
        print(read_report(pairs))
        print(f"Held-out loss: {loss:.4f}, accuracy: {accuracy:.1%}. Saved to {args.output}")


if __name__ == "__main__":
    main(parser.parse_args())
