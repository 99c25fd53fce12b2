"""Fine-tune a model on SQuAD-format data with a stock Hugging Face Trainer. For several GPUs, launch it with torchrun.

For the whole of SQuAD: --data squad --train-split train --val-split validation --batch-size 32
"""

import argparse
import math
import os

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from torchmetrics.functional.text import squad
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from nemo_sft import (
    PackingCollator,
    PromptCollator,
    check_isolation,
    make_prompt_dataset,
    make_squad_dataset,
    samples,
    use_packed_attention,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=samples.SQUAD, help="a file, folder or hub name")
parser.add_argument("--output", default="outputs/squad_hf_trainer")
parser.add_argument("--train-split", default="train[:80%]")
parser.add_argument("--val-split", default="train[80%:]")
parser.add_argument("--questions", type=int, help="how many held-out questions to answer and score; by default all")
parser.add_argument("--seq-length", type=int, default=1024, help="the most tokens that an example may have")
parser.add_argument("--batch-size", type=int, default=4, help="examples a step, on each device, joined into one pack")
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
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, val = (
        make_squad_dataset(tokenizer, args.seq_length, dataset_name=args.data, split=split, pad=False)
        for split in (args.train_split, args.val_split)
    )
    prompts = make_prompt_dataset(args.data, tokenizer, args.seq_length, split=args.val_split, limit=args.questions)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    steps = args.epochs * math.ceil(len(train) / args.batch_size / int(os.environ.get("WORLD_SIZE", 1)))
    settings = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.lr,
        lr_scheduler_type="cosine",
        warmup_steps=math.ceil(0.1 * steps),
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_pin_memory=torch.cuda.is_available(),
        save_strategy="no",
    )
    if settings.n_gpu > 1:
        parser.error("Trainer would split each pack with DataParallel. Use torchrun, or set CUDA_VISIBLE_DEVICES.")
    trainer = Trainer(
        model, settings, PackingCollator(tokenizer), train_dataset=train, eval_dataset=val, processing_class=tokenizer
    )
    use_packed_attention(model)
    check_isolation(model)

    before, scores_before = trainer.evaluate()["eval_loss"], score(model, tokenizer, prompts)
    trainer.train()
    after, scores_after = trainer.evaluate()["eval_loss"], score(model, tokenizer, prompts)

    trainer.save_model()
    if trainer.is_world_process_zero():
        for key, name in (("exact_match", "Exact match"), ("f1", "F1")):
            print(f"{name}: {scores_before[key]:.2f} before, {scores_after[key]:.2f} after")
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after. Saved to {args.output}")


if __name__ == "__main__":
    main(parser.parse_args())
