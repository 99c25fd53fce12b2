"""A tour in a few minutes on a CPU: see what a row trains, pack the rows, fine-tune, and ask a held-out question."""

import argparse
import logging
import warnings
from itertools import groupby

import torch
from lightning import Trainer, seed_everything
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from nemo_sft import SFTDataModule, SFTModule, make_squad_dataset, read_report, samples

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


def answer(model: PreTrainedModel, prompt: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    ids = torch.tensor([prompt], device=model.device)
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True).strip()


def main(args: argparse.Namespace) -> None:
    seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, val = (
        make_squad_dataset(tokenizer, SEQ_LENGTH, dataset_name=args.data, split=split, pad=False, shift_labels=False)
        for split in ("train[:80%]", "train[80%:]")
    )
    print(f"\n1. A training row. Only the tokens in [[double brackets]] are trained.\n\n{marked(train[0], tokenizer)}")

    data = SFTDataModule(train, val, tokenizer=tokenizer, seq_length=SEQ_LENGTH)
    packs, tokens = len(data.train_dataloader()), read_report(train).tokens
    print(f"\n2. {len(train)} rows, {tokens:,} tokens in all, make {packs} packs of {SEQ_LENGTH}.")
    print(f"   Packing fill: {tokens / (packs * SEQ_LENGTH):.1%}\n\n3. Training for one epoch.\n")

    module = SFTModule(args.model, lr=1e-4, schedule="cosine", warmup_steps=0.1, packed_attention=True)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    trainer = Trainer(
        max_epochs=1,
        devices=1,
        precision="bf16-mixed" if bf16 else "32-true",
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    row = val[0]
    prompt = row["input_ids"][: next(index for index, label in enumerate(row["labels"]) if label != -100)]
    loss_before = trainer.validate(module, datamodule=data, verbose=False)[0]["val_loss"]
    answer_before = answer(module.model, prompt, tokenizer)
    trainer.fit(module, datamodule=data)
    loss_after = trainer.callback_metrics["val_loss"]

    print(f"\n4. A held-out row.\n\n{marked(row, tokenizer)}\n")
    print(f"Answer before: {answer_before!r}\nAnswer after:  {answer(module.model, prompt, tokenizer)!r}\n")
    module.model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"Held-out loss: {loss_before:.4f} before, {loss_after:.4f} after. Saved to {args.output}")


if __name__ == "__main__":
    # Lightning's advice on hardware and workers would bury the tour.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    main(parser.parse_args())
