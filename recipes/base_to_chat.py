"""Turn a base model into a chat model with PackedTrainer, and ask the saved folder a question through a plain pipeline.

--data takes OpenAI messages, ShareGPT, Alpaca and the other formats. For several GPUs, launch it with torchrun.
"""

import argparse

import torch
from transformers import TrainingArguments, pipeline

from nemo_sft import PackedTrainer, make_chat_model, samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--template", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model, or a Jinja file")
parser.add_argument("--data", default=samples.CHAT, help="a file, glob, folder or hub name")
parser.add_argument("--limit", type=int, help="use only this many rows")
parser.add_argument("--output", default="outputs/base_to_chat")
parser.add_argument("--seq-length", type=int, default=512)
parser.add_argument("--batch-size", type=int, default=1, help="packs a step, on each device")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--ask", nargs="+", default=["What is the capital of France?", "Name three kinds of fruit."])
parser.add_argument("--max-new-tokens", type=int, default=100)


def main(args: argparse.Namespace) -> None:
    model, tokenizer, _ = make_chat_model(args.model, args.model, args.template)
    settings = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        save_strategy="no",
    )
    trainer = PackedTrainer(
        model,
        settings,
        train_dataset=args.data,
        processing_class=tokenizer,
        seq_length=args.seq_length,
        limit=args.limit,
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Saved to {args.output}")
        ask(args.output, args.ask, args.max_new_tokens)


def ask(folder: str, questions: list[str], most: int) -> None:
    """Nothing here names a template or a stop token: the folder holds them."""
    generate = pipeline("text-generation", folder)
    for question in questions:
        chat = [{"role": "user", "content": question}]
        (result,) = generate(chat, max_new_tokens=most, do_sample=False, return_tensors=True)
        prompt = generate.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        reply = result["generated_token_ids"][len(prompt["input_ids"]) :]
        ending = f"stopped after {len(reply)} tokens" if len(reply) < most else f"reached the limit of {most} tokens"
        print(f"> {question}\n{generate.tokenizer.decode(reply)}\n({ending})")


if __name__ == "__main__":
    main(parser.parse_args())
