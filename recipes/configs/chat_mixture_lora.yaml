# LoRA on a mixture of conversations and SQuAD-format rows. Paths are relative to the checkout, where you run:
#   python recipes/lightning_cli.py --config recipes/configs/chat_mixture_lora.yaml
seed_everything: 0
output: outputs/chat_mixture_lora
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 5.0e-4
  schedule: cosine
  warmup_steps: 0.1
  gradient_checkpointing: true
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
data:
  train:
    class_path: nemo_sft.Mixture
    init_args:
      by: tokens # The weights are shares of the supervised tokens.
      sources:
        chat: {source: nemo_sft/samples/chat.jsonl, split: "train[:80%]", weight: 0.7}
        passages: {source: nemo_sft/samples/squad.json, split: "train[:40%]", weight: 0.3}
  val: {source: nemo_sft/samples/chat.jsonl, split: "train[80%:]"}
  seq_length: 512
trainer:
  max_epochs: 1
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 1
