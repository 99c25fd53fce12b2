# Full fine-tuning on SQuAD-format data. Paths are relative to the checkout, where you run:
#   python recipes/lightning_cli.py --config recipes/configs/squad.yaml
seed_everything: 0
output: outputs/squad
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 5.0e-5
  schedule: cosine
  warmup_steps: 0.1
data:
  # For the whole of SQuAD: source rajpurkar/squad, with the splits train and validation.
  train: {source: nemo_sft/samples/squad.json, split: "train[:80%]"}
  val: {source: nemo_sft/samples/squad.json, split: "train[80%:]"}
  seq_length: 1024
  # The questions on a context share its tokens, which are computed once.
  share_prefixes: true
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
