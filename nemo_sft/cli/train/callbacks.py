"""What the command adds to Trainer's loop: when to save and evaluate, and a quiet account of progress."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm
from transformers import TrainerCallback

from nemo_sft.cli.train.settings import Settings

_SECONDS_BETWEEN_LINES = 60


class Checkpoints(TrainerCallback):
    """Saves by the clock too, and evaluates the last step. `note(step, best)` is told of each whole checkpoint."""

    def __init__(
        self, settings: Settings, accelerator: Any, note: Callable[[int, int | None], None], evaluates: bool
    ) -> None:
        self._minutes, self._accelerator, self._note = settings.get("save_minutes"), accelerator, note
        self._evaluates, self._since = evaluates, time.monotonic()
        # A single checkpoint serves only to resume, and goes once the model is saved.
        self.only_to_resume = settings.get("save_total_limit") == 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_evaluate |= self._evaluates and args.eval_strategy != "epoch"
            control.should_save &= args.load_best_model_at_end or not self.only_to_resume
        elif self._minutes:
            # Each rank has its own clock, and all must save together.
            is_due = torch.tensor(float(time.monotonic() - self._since > 60 * self._minutes), device=args.device)
            control.should_save |= bool(self._accelerator.reduce(is_due))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accelerator.wait_for_everyone()
        # Resumed at its last step, Trainer may take one more.
        if state.global_step < state.max_steps:
            self._note(state.global_step, state.best_global_step)
        self._since = time.monotonic()


class Progress(TrainerCallback):
    """A bar with the time that is left, which in a log file is a line now and then; and each evaluation's result."""

    def __init__(self, *, shown: bool) -> None:
        self._shown, self._loss, self._first = shown, "", 0
        self._began = self._last_line = 0.0
        self._bar: Any = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._began:  # Not sooner, or the first evaluation would count in the estimate.
            self._began = self._last_line = time.monotonic()
            self._first = state.global_step
            if self._shown and sys.stderr.isatty():
                self._bar = tqdm(
                    total=state.max_steps, initial=self._first, unit="step", smoothing=0, dynamic_ncols=True
                )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, now = state.global_step, time.monotonic()
        is_due = step in (self._first + 1, state.max_steps) or step % max(state.max_steps // 10, 1) == 0
        if self._bar is not None:
            self._bar.update()
        elif self._shown and (is_due or now - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line, meter = now, {"ascii": True, "unit": "step", "postfix": self._loss, "initial": self._first}
            print(tqdm.format_meter(step, state.max_steps, now - self._began, **meter), file=sys.stderr, flush=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            self._loss = f"loss {logs['loss']:.3f}"
            if self._bar is not None:
                self._bar.set_postfix_str(self._loss)
        elif "eval_loss" in logs:
            figures = ", ".join(f"{name} {value}" for name, value in evaluation_figures(logs).items())
            tqdm.write(f"Step {state.global_step:,}: held-out {figures}", sys.stderr)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.close()


def evaluation_figures(logs: dict[str, Any]) -> dict[str, str]:
    """The figures of one evaluation that a user reads, by name."""
    figures = {"loss": f"{logs['eval_loss']:.4f}"}
    if (accuracy := logs.get("eval_mean_token_accuracy")) is not None:
        figures["token accuracy"] = f"{accuracy:.1%}"
    sources = {name[5:-5]: value for name, value in logs.items() if name.endswith("_loss") and name != "eval_loss"}
    return figures | {f"loss of {name}": f"{value:.4f}" for name, value in sources.items() if len(sources) <= 10}
