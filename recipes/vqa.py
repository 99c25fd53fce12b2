"""Teach SmolVLM to answer questions about images, and score its answers on images that it was not trained on.

With no --data it takes easy-vqa's drawn shapes (MIT), and finishes in minutes on a CPU. For all of them on a GPU:
--images 4000 --image-size 512 --seq-length 4096 --questions 2000 --workers 4. For several GPUs, use torchrun.
"""

import argparse
import math
import random
import re

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin, TrainingArguments

from nemo_sft import PackedTrainer, PromptCollator, make_prompt_dataset, make_sft_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--data", help='a file, folder or hub name, with rows such as {"image", "question", "answer"}')
parser.add_argument("--output", default="outputs/vqa")
parser.add_argument("--images", type=int, help="how many to use, of which a fifth is held out; 80, or all of --data")
parser.add_argument("--image-size", type=int, help="SmolVLM's longest edge in pixels; 256, or 512 with --data")
parser.add_argument("--seq-length", type=int, help="256, or 2048 with --data")
parser.add_argument("--questions", type=int, default=100, help="the most held-out questions to answer and score")
parser.add_argument("--max-new-tokens", type=int, default=12)
parser.add_argument("--batch-size", type=int, default=1, help="packs a step, on each device")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--train-tower", action="store_true", help="train the vision tower too")
parser.add_argument("--workers", type=int, default=0, help="processes that make the pixels")


def easy_vqa_rows(images: int) -> list[dict[str, str]]:
    import easy_vqa

    paths = easy_vqa.get_train_image_paths()
    return [
        # Asked so, the model's first answers are as short as the references.
        {"image": paths[image], "question": f"{question} Answer with one word.", "answer": answer}
        for question, answer, image in zip(*easy_vqa.get_train_questions(), strict=True)
        if image < images
    ]


def load_processor(name: str, longest_edge: int) -> ProcessorMixin:
    """SmolVLM scales every image up to 2,048 pixels and cuts it into tiles of 512. The tower's time goes by area."""
    processor = AutoProcessor.from_pretrained(name)
    images = processor.image_processor
    if tile := getattr(images, "max_image_size", {}).get("longest_edge"):
        images.size = {"longest_edge": min(longest_edge, images.size["longest_edge"])}
        if longest_edge < tile:
            images.max_image_size = {"longest_edge": longest_edge}
            processor.image_seq_len = processor.image_seq_len * longest_edge**2 // tile**2
    return processor


def split_by_image(examples: Dataset, prompts: Dataset, most: int | None) -> tuple[Dataset, Dataset]:
    """The examples to train on, and the prompts about held-out images. An image is known by its content."""
    if "image_slots" not in examples.column_names:
        raise SystemExit("This data has no images.")
    in_examples, in_prompts = (
        [{image["digest"] for image in own or ()} for own in rows["image_slots"]] for rows in (examples, prompts)
    )
    digests = sorted(set().union(*in_examples))
    used = random.Random(0).sample(digests, min(most or len(digests), len(digests)))
    held_out, trained = set(used[::5]), set(used) - set(used[::5])
    train = [number for number, own in enumerate(in_examples) if own <= trained]
    test = [number for number, own in enumerate(in_prompts) if own & held_out]
    if not (trained and train and test):
        raise SystemExit("There are too few images to hold some out.")
    return examples.select(train), prompts.select(test)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def accuracy(model: PreTrainedModel, processor: ProcessorMixin, prompts: Dataset, max_new_tokens: int) -> float:
    """The share of greedy answers that are a reference, apart from case and punctuation."""
    replies = []
    for batch in DataLoader(prompts, batch_size=16, collate_fn=PromptCollator(processor)):
        batch = {name: value.to(model.device) for name, value in batch.items()}
        output = model.eval().generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
        replies += processor.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    answered = zip(replies, prompts["references"], strict=True)
    return sum(words(reply) in map(words, references) for reply, references in answered) / len(replies)


def main(args: argparse.Namespace) -> None:
    data = args.data or easy_vqa_rows(args.images or 80)
    processor = load_processor(args.model, args.image_size or (512 if args.data else 256))
    seq_length = args.seq_length or (2048 if args.data else 256)
    examples, prompts = (make(data, processor, seq_length) for make in (make_sft_dataset, make_prompt_dataset))
    train, test = split_by_image(examples, prompts, args.images)
    test = test.shuffle(seed=0).select(range(min(args.questions, len(test))))

    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    settings = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        lr_scheduler_type="cosine",
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_num_workers=args.workers,
        dataloader_pin_memory=torch.cuda.is_available(),
        save_strategy="no",
    )
    # The questions about an image share it, so the tower runs once for them all.
    trainer = PackedTrainer(
        model,
        settings,
        train_dataset=train,
        processing_class=processor,
        seq_length=seq_length,
        share_prefixes=True,
        train_tower=args.train_tower,
    )
    trainer.args.warmup_steps = math.ceil(0.1 * args.epochs * len(trainer.get_train_dataloader()))

    before = accuracy(model, processor, test, args.max_new_tokens)
    trainer.train()
    after = accuracy(model, processor, test, args.max_new_tokens)

    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Trained on {len(train)} examples, and asked {len(test)} questions about other images.")
        print(f"Held-out accuracy: {before:.1%} before, {after:.1%} after. Saved to {args.output}")


if __name__ == "__main__":
    main(parser.parse_args())
