"""The probability of the stop token after a reply, once LoRA has trained a base model on a chat template."""

import argparse
import tempfile

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, TrainingArguments

from nemo_sft import PackedTrainer

BASE = "HuggingFaceTB/SmolLM2-135M"


def chat(a: int, b: int) -> list[dict[str, str]]:
    turns = {"system": "Add.", "user": f"{a}+{b}?", "assistant": f"It is {a + b}."}
    return [{"role": role, "content": text} for role, text in turns.items()]


@torch.no_grad()
def stop_probability(model, tokenizer) -> float:
    """The mean over four sums that are not trained."""
    stop, total = tokenizer.convert_tokens_to_ids("<|im_end|>"), 0.0
    for b in range(4):
        before_the_stop = tokenizer.apply_chat_template(chat(9, b), return_dict=True)["input_ids"][:-2]
        total += model.eval()(torch.tensor([before_the_stop])).logits[0, -1].softmax(-1)[stop].item()
    return total / 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frozen", action="store_true", help="train no rows of the embeddings")
    lora = {"trainable_token_indices": []} if parser.parse_args().frozen else {}
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = AutoTokenizer.from_pretrained(f"{BASE}-Instruct").chat_template
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = PackedTrainer(
            BASE,
            TrainingArguments(folder, max_steps=30, learning_rate=1e-3, per_device_train_batch_size=1, **quiet),
            train_dataset=[{"messages": chat(a, b)} for a in range(1, 9) for b in range(1, 9)],
            processing_class=tokenizer,
            seq_length=64,
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora),
        )
        before = stop_probability(trainer.model, tokenizer)
        trainer.train()
    print(f"before: {before:.2g}, after: {stop_probability(trainer.model, tokenizer):.4f}")


if __name__ == "__main__":
    main()
