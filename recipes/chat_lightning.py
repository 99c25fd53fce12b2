"""Fine-tune a model on conversations with Lightning, training what the assistant writes.

--data takes OpenAI messages, ShareGPT, Alpaca and the other formats, with the model's own chat template.
"""

import argparse
from pathlib import Path

import torch
from lightning import Trainer, seed_everything
from transformers import AutoTokenizer

from nemo_sft import SFTDataModule, SFTModule, samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=samples.CHAT, help="a file, glob, folder or hub name")
parser.add_argument("--output", default="outputs/chat_lightning")
parser.add_argument("--train-split", default="train[:80%]")
parser.add_argument("--val-split", default="train[80%:]")
parser.add_argument("--chat-template", type=Path, help="a Jinja file, for a model that has no template")
parser.add_argument("--seq-length", type=int, default=2048)
parser.add_argument("--batch-size", type=int, default=1, help="packs a step, on each device")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=5e-5)


def main(args: argparse.Namespace) -> None:
    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.chat_template:
        tokenizer.chat_template = args.chat_template.read_text(encoding="utf-8")
    data = SFTDataModule(
        {"source": args.data, "split": args.train_split},
        {"source": args.data, "split": args.val_split},
        tokenizer=tokenizer,
        seq_length=args.seq_length,
        batch_size=args.batch_size,
    )
    module = SFTModule(args.model, lr=args.lr, schedule="cosine", warmup_steps=0.1)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    trainer = Trainer(
        max_epochs=args.epochs,
        precision="bf16-mixed" if bf16 else "32-true",
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )

    before = trainer.validate(module, datamodule=data, verbose=False)[0]["val_loss"]
    trainer.fit(module, datamodule=data)
    after = trainer.callback_metrics["val_loss"]

    module.save_pretrained(args.output)
    if trainer.is_global_zero:
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after. Saved to {args.output}")


if __name__ == "__main__":
    main(parser.parse_args())
