"""Short real training runs that record what they trained on."""

import inspect
from collections import defaultdict

import torch
from lightning.pytorch import Callback, Trainer
from transformers import TrainingArguments

from nemo_sft import PackedTrainer, SFTModule
from tests.training import toy

LR = 0.1
WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in inspect.signature(Trainer.fit).parameters else {}


class Record(Callback):
    def __init__(self):
        self.batches, self.epochs, self.rates, self.metrics = [], [], [], {}
        self._steps = defaultdict(list)

    @property
    def steps(self):
        return list(self._steps.values())

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(toy.numbers(batch))
        self.epochs.append(trainer.current_epoch)
        self._steps[trainer.global_step] += self.batches[-1]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metrics[trainer.global_step] = {name: float(value) for name, value in trainer.callback_metrics.items()}


def lightning(*callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(hasattr(callback, "dirpath") for callback in callbacks)
    return Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **quiet | arguments)


def sgd_module(network=None, **arguments):
    return SFTModule(toy.model() if network is None else network, LR, optimizer=torch.optim.SGD, **arguments)


def fit(module, data, *callbacks, ckpt_path=None, **arguments):
    record = Record()
    trainer = lightning(record, *callbacks, **arguments)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path, **WEIGHTS_ONLY)
    return record


class RecordingTrainer(PackedTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches, self._steps = [], defaultdict(list)

    @property
    def steps(self):
        return list(self._steps.values())

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.batches.append(toy.numbers(inputs))
        self._steps[self.state.global_step] += self.batches[-1]
        return super().training_step(model, inputs, num_items_in_batch)


def training_arguments(folder, **changes):
    plain_descent = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    small = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
    quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return TrainingArguments(str(folder), **plain_descent | small | quiet | changes)


def packed_trainer(folder, train, network=None, arguments=None, **options):
    return RecordingTrainer(
        toy.model() if network is None else network,
        training_arguments(folder, **arguments or {}),
        train_dataset=train,
        **{"processing_class": toy.tokenizer(), "seq_length": 32} | options,
    )
