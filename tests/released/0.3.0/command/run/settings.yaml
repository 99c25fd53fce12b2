data:
- source: /project/rows.jsonl
model: /project/model
output: /project/run
max_steps: 12
optim: sgd
learning_rate: 0.1
use_cpu: true
val_size: 0.1
lr_scheduler_type: cosine
warmup_steps: 0
per_device_eval_batch_size: 1
bf16: false
gradient_checkpointing: false
logging_steps: 1
eval_strategy: steps
report_to: none
seed: 42
eval_steps: 0.2
save_steps: 0.2
save_minutes: 20
save_total_limit: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
