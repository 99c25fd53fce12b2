"""A tour in a few minutes on a CPU: see what a row trains, pack the rows, fine-tune, and ask held-out questions."""

import argparse
import logging
import warnings
from itertools import groupby

import torch
from datasets import Dataset
from lightning import Trainer, seed_everything
from torch.utils.data import DataLoader
from torchmetrics.functional.text import squad
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from nemo_sft import (
    PromptCollator,
    SFTDataModule,
    SFTModule,
    make_prompt_dataset,
    make_squad_dataset,
    read_report,
    samples,
)

SEQ_LENGTH = 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=samples.SQUAD, help="SQuAD-format data; its last fifth is held out")
parser.add_argument("--output", default="outputs/demo")


def marked(row: dict, tokenizer: PreTrainedTokenizerBase) -> str:
    """The row's text, with its trained tokens in double brackets."""
    text = ""
    for trained, run in groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != -100):
        piece = tokenizer.decode([token for token, _ in run])
        text += f"[[{piece}]]" if trained else piece
    return text


def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Dataset) -> tuple[list[str], dict]:
    """The model's greedy answers, and their exact match and F1."""
    replies = []
    for batch in DataLoader(prompts, batch_size=16, collate_fn=PromptCollator(tokenizer)):
        batch = {name: value.to(model.device) for name, value in batch.items()}
        output = model.eval().generate(**batch, max_new_tokens=30, do_sample=False)
        replies += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies, squad(
        [{"id": str(n), "prediction_text": reply} for n, reply in enumerate(replies)],
        [{"id": str(n), "answers": {"text": texts or [""]}} for n, texts in enumerate(prompts["references"])],
    )


def main(args: argparse.Namespace) -> None:
    seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, val = (
        make_squad_dataset(tokenizer, SEQ_LENGTH, dataset_name=args.data, split=split, pad=False, shift_labels=False)
        for split in ("train[:80%]", "train[80%:]")
    )
    print(f"\n1. A training row. Only the tokens in [[double brackets]] are trained.\n\n{marked(train[0], tokenizer)}")

    data = SFTDataModule(train, val, tokenizer=tokenizer, seq_length=SEQ_LENGTH, share_prefixes=True)
    packs, tokens = len(data.train_dataloader()), read_report(train).tokens
    cells = sum(batch["tree_ids"].numel() for batch in data.train_dataloader())
    print(f"\n2. {len(train)} rows, {tokens:,} tokens in all, make {packs} packs of {SEQ_LENGTH}.")
    print(f"   The questions on a passage share its tokens, so only {cells:,} are computed.")
    print(f"   Packing fill: {cells / (packs * SEQ_LENGTH):.1%}\n\n3. Training for two epochs.\n")

    module = SFTModule(args.model, lr=1e-4, schedule="cosine", warmup_steps=0.1)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    trainer = Trainer(
        max_epochs=2,
        devices=1,
        precision="bf16-mixed" if bf16 else "32-true",
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    prompts = make_prompt_dataset(args.data, tokenizer, SEQ_LENGTH, split="train[80%:]")
    device = trainer.strategy.root_device
    loss_before = trainer.validate(module, datamodule=data, verbose=False)[0]["val_loss"]
    answers_before, scores_before = score(module.model.to(device), tokenizer, prompts)
    trainer.fit(module, datamodule=data)
    loss_after = trainer.callback_metrics["val_loss"]
    answers_after, scores_after = score(module.model.to(device), tokenizer, prompts)

    print(f"\n4. The first of {len(prompts)} held-out prompts.\n\n{tokenizer.decode(prompts[0]['input_ids'])}")
    print(f"References:    {prompts[0]['references']}")
    print(f"Answer before: {answers_before[0]!r}\nAnswer after:  {answers_after[0]!r}\n")
    module.save_pretrained(args.output)
    for key, name in (("exact_match", "Exact match"), ("f1", "F1")):
        print(f"{name}: {scores_before[key]:.2f} before, {scores_after[key]:.2f} after")
    print(f"Held-out loss: {loss_before:.4f} before, {loss_after:.4f} after. Saved to {args.output}")


if __name__ == "__main__":
    # Lightning's advice on hardware and workers would bury the tour.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    main(parser.parse_args())
