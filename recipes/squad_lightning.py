"""Fine-tune a model on SQuAD-format data with Lightning, on every GPU that it finds.

For the whole of SQuAD: --data squad --train-split train --val-split validation --seq-length 4096
"""

import argparse

import torch
from datasets import Dataset
from lightning import Trainer, seed_everything
from torch.utils.data import DataLoader
from torchmetrics.functional.text import squad
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from nemo_sft import PromptCollator, SFTDataModule, SFTModule, make_prompt_dataset, make_squad_dataset, samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=samples.SQUAD, help="a file, folder or hub name")
parser.add_argument("--output", default="outputs/squad_lightning")
parser.add_argument("--train-split", default="train[:80%]")
parser.add_argument("--val-split", default="train[80%:]")
parser.add_argument("--questions", type=int, help="how many held-out questions to answer and score; by default all")
parser.add_argument("--seq-length", type=int, default=1024)
parser.add_argument("--batch-size", type=int, default=1, help="packs a step, on each device")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=5e-5)


def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Dataset) -> dict[str, torch.Tensor]:
    """Exact match and F1 of the model's greedy answers."""
    replies = []
    for batch in DataLoader(prompts, batch_size=16, collate_fn=PromptCollator(tokenizer)):
        batch = {name: value.to(model.device) for name, value in batch.items()}
        output = model.eval().generate(**batch, max_new_tokens=30, do_sample=False)
        replies += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return squad(
        [{"id": str(n), "prediction_text": reply} for n, reply in enumerate(replies)],
        [{"id": str(n), "answers": {"text": texts or [""]}} for n, texts in enumerate(prompts["references"])],
    )


def main(args: argparse.Namespace) -> None:
    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, val = (
        make_squad_dataset(tokenizer, args.seq_length, dataset_name=args.data, split=split, pad=False)
        for split in (args.train_split, args.val_split)
    )
    prompts = make_prompt_dataset(args.data, tokenizer, args.seq_length, split=args.val_split, limit=args.questions)
    # The questions on a context share its tokens, which are computed once.
    data = SFTDataModule(
        train, val, tokenizer=tokenizer, seq_length=args.seq_length, batch_size=args.batch_size, share_prefixes=True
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
    # Lightning hands the model back on the CPU.
    scores_before = score(module.model.to(trainer.strategy.root_device), tokenizer, prompts)
    trainer.fit(module, datamodule=data)
    after = trainer.callback_metrics["val_loss"]
    scores_after = score(module.model.to(trainer.strategy.root_device), tokenizer, prompts)

    module.save_pretrained(args.output)
    if trainer.is_global_zero:
        for key, name in (("exact_match", "Exact match"), ("f1", "F1")):
            print(f"{name}: {scores_before[key]:.2f} before, {scores_after[key]:.2f} after")
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after. Saved to {args.output}")


if __name__ == "__main__":
    main(parser.parse_args())
