"""One run, in order: claim the folder, check the data, settle the settings, load the model, train, and save."""

import inspect
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import accelerate
import torch
import transformers
from accelerate.utils import broadcast_object_list
from tqdm import tqdm
from transformers import AutoConfig, BitsAndBytesConfig, PreTrainedModel, TrainingArguments, get_scheduler, set_seed
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from nemo_sft.cli.flags import in_flags, with_objects
from nemo_sft.cli.train.callbacks import Checkpoints, Progress, evaluation_figures
from nemo_sft.cli.train.defaults import (
    SEED,
    USUAL_HELD_OUT,
    for_processes,
    length_limit,
    says_what_to_evaluate,
    share_to_hold_out,
    with_defaults,
)
from nemo_sft.cli.train.folder import RunFolder
from nemo_sft.cli.train.settings import TRAINER_ARGUMENTS, TRAINING_ARGUMENTS, Settings, each_source, require_known
from nemo_sft.cli.train.survey import Survey, all_sources, have_validation_folders, splits_of, survey_data
from nemo_sft.core.errors import OptionError, PackingLeakError, SFTDataError, amount, import_extra, printable
from nemo_sft.core.options import TABLE
from nemo_sft.modeling.models import load_model
from nemo_sft.modeling.precision import capability_of, choose_precision, trains_only_adapters
from nemo_sft.serving.chat_model import make_chat_model
from nemo_sft.serving.folder import require_mergeable
from nemo_sft.tokenization.loading import declared, load_tokenizer, loading
from nemo_sft.trainers.huggingface.trainer import PackedTrainer
from nemo_sft.trainers.waiting import with_all_ranks

Result = TypeVar("Result")

_SOURCES_SHOWN = 10
_QUIET = {"report_to": "none", "log_level": "error", "log_level_replica": "error"}
# What `from_pretrained` takes beside the fields of the model's configuration, and does not name in its signature.
_LOADING = (
    *("dtype", "torch_dtype", "attn_implementation", "experts_implementation", "use_kernels", "variant", "subfolder"),
    *("device_map", "max_memory", "proxies", "tp_plan", "tp_size", "distributed_config"),
)


def run(given: Settings, stdout: IO[str], advised: tuple[str, ...]) -> None:
    """Every process calls this. The first alone speaks, and keeps the folder's record."""
    device = _arguments({name: given[name] for name in given.keys() & {"use_cpu", "ddp_backend", "ddp_timeout"}})

    def say(text: str) -> None:
        if device.process_index == 0:
            tqdm.write(printable(text), stdout)
            stdout.flush()

    with ExitStack() as stack:
        stack.enter_context(_quiet(lambda text: say(in_flags(text, advised)), device.process_index == 0))
        _Run(given, device, say).carry_out(stack)


class _Run:
    def __init__(self, given: Settings, device: TrainingArguments, say: Callable[[str], None]) -> None:
        self._given, self._device, self._say = given, device, say
        self._folder = RunFolder(Path(given["output"]))
        self._model: Any = None

    def carry_out(self, stack: ExitStack) -> None:
        given, folder = self._given, self._folder
        _require_coherent(given)
        self._on_first(lambda: stack.enter_context(folder.held()))
        earlier = self._on_first(lambda: folder.earlier_run(given))
        self._config = self._load_config()
        self._tokenizer = self._load_tokenizer()
        if earlier is None:
            settings, survey = self._settle()
        else:
            settings = for_processes(earlier["resolved"], given, earlier["processes"], self._device.world_size)
            settings = settings | {name: value for name, value in given.items() if name != "lora"}
            survey = self._survey(settings)
            self._on_first(lambda: folder.require_same_data(survey.fingerprints))
            if "result" in earlier:
                self._say(f"This run is finished, so there is nothing to do.\n{earlier['result']}")
                self._say(f"The model is in {folder.path}")
                return
        checkpoint = self._on_first(folder.resume_point)
        trainer = self._trainer(settings, fresh=checkpoint is None)
        self._say(plan := _plan(trainer, settings))
        if earlier is None:
            # With the date stated, the data gives the same tokens on a later day.
            resolved = settings | ({"template_date": survey.date} if survey.date else {})
            report = f"{plan}\n\n{survey.report}"
            self._on_first(lambda: folder.begin(given, resolved, survey.fingerprints, self._device.world_size, report))
        else:
            self._say(f"Resuming from {checkpoint}")
        self._train(trainer, settings, checkpoint)

    def _on_first(self, work: Callable[[], Result]) -> Result:
        """Do it in the first process. All wait for it, and get its result or its refusal."""
        outcome: list[Any] = [None]
        with with_all_ranks(self._device.world_size):
            if self._device.process_index == 0:
                outcome[0] = work()
        return broadcast_object_list(outcome)[0]

    # The model

    def _loading(self) -> dict[str, Any]:
        """`from_pretrained`'s arguments."""
        given = self._given
        access = {"trust_remote_code": given.get("trust_remote_code", False), "token": given.get("hub_token")}
        return access | {"revision": None} | (given.get("model_init_kwargs") or {})

    def _access(self) -> dict[str, Any]:
        return {name: self._loading()[name] for name in ("trust_remote_code", "token", "revision")}

    def _load_config(self) -> Any:
        """The language model's configuration. A mistyped name shows here, before the data is read."""
        with loading("model", name := self._given["model"]):
            config = AutoConfig.from_pretrained(name, **self._access(), subfolder=self._loading().get("subfolder", ""))
        known = {*inspect.signature(PreTrainedModel.from_pretrained).parameters, *_LOADING, *config.to_dict()}
        keys = self._given.get("model_init_kwargs") or ()
        require_known(keys, sorted(known | set(self._access())), within="model_init_kwargs")
        return config.get_text_config()

    def _load_tokenizer(self) -> Any:
        """A borrowed chat template changes the model too, which is therefore loaded now."""
        given, template = self._given, self._given.get("chat_template")
        access = self._access() | ({"revision": None} if given.get("tokenizer") else {})
        tokenizer = load_tokenizer(given.get("tokenizer") or given["model"], **access)
        own = declared(tokenizer, "chat_template")
        is_jinja = template and ("{" in template or os.path.isfile(template) or template.endswith((".jinja", ".j2")))
        if template and not (own and (is_jinja or (isinstance(own, dict) and template in own))):
            lender = template if is_jinja else load_tokenizer(template, token=access["token"])
            self._model, tokenizer, _ = make_chat_model(self._load_model(given), tokenizer, lender)
        self._borrowed = self._model is not None
        return tokenizer

    def _load_model(self, settings: Settings) -> Any:
        arguments = {name: value for name, value in self._loading().items() if value is not None}
        if settings.get("quantization_config"):
            with _refusing():
                arguments["quantization_config"] = BitsAndBytesConfig(**settings["quantization_config"])
        asked = "fp16" if settings.get("fp16") else "no" if settings.get("bf16") is False else None
        precision = choose_precision(
            asked, capability_of(self._device.device), stored_in_bf16=True, sharded=_is_sharded(settings)
        )
        narrow = precision.frozen == torch.bfloat16 and trains_only_adapters(_lora_config(settings))
        set_seed(settings.get("seed", SEED))  # New weights must be the same on every rank and in every run.
        with loading("model", settings["model"]):
            return load_model(settings["model"], bf16_if_stored=narrow, **arguments)

    # The data

    def _options(self, settings: Settings) -> dict[str, Any]:
        options = {name: settings[name] for name in settings.keys() & TABLE.keys() - {"seq_length"}}
        if self._borrowed:  # It is the tokenizer's own now.
            del options["chat_template"]
        return {"progress": sys.stderr.isatty()} | with_objects(options)

    def _survey(self, settings: Settings) -> Survey:
        survey = partial(survey_data, settings, self._tokenizer, self._options(settings))
        first = None
        with with_all_ranks(self._device.world_size):
            if self._device.local_process_index == 0:  # It fills the cache for its node.
                first = survey(quiet=self._device.process_index > 0)
        with with_all_ranks(self._device.world_size):
            return first or survey(quiet=True)

    def _settle(self) -> tuple[Settings, Survey]:
        """The resolved settings of a new run. Rows are divided or cut only if some are too long to train."""
        given = self._given
        streams = any(each.get("streaming", given.get("streaming")) for each in all_sources(given))
        limit = given.get("longest_example") or length_limit(self._config, streams=streams)
        if streams and not given.get("seq_length"):
            given = given | {"seq_length": limit}
        if given.get("val_groups"):
            given = {"val_size": USUAL_HELD_OUT} | given
        is_open = not given.get("val_split") if given.get("val") else not (says_what_to_evaluate(given) or streams)
        if is_open and have_validation_folders(given):
            given = given | {"val_split": "validation"}
        survey = self._survey(given)
        # As a seq_length, the limit would make every pack that wide, and leave a small file few steps.
        if not given.get("seq_length") and survey.longest > limit:
            survey = self._survey(given := given | {"longest_example": limit})
        if survey.longest > (positions := getattr(self._config, "max_position_embeddings", None) or math.inf):
            excess = f"An example has {survey.longest:,} tokens, but the model has {positions:,} positions."
            warnings.warn(f"{excess} Lower seq_length.", stacklevel=2)
        if (share := share_to_hold_out(given, survey.size)) is not None:
            try:
                survey, given = self._survey(given | {"val_size": share}), given | {"val_size": share}
            except SFTDataError as error:  # The user did not ask for it, so it does not stop the run.
                warnings.warn(f"Nothing is held out. {error}", stacklevel=2)
        return with_defaults(given, survey.size, self._config, self._device), survey

    # Training

    def _trainer(self, settings: Settings, *, fresh: bool) -> PackedTrainer:
        splits = splits_of(settings)
        own = {
            name: settings[name]
            for name in settings.keys() & TRAINER_ARGUMENTS.keys()
            if name != "val_size" or settings[name]
        }
        evaluates = "eval" in splits or "val_size" in own
        # The folder deletes checkpoints itself.
        fixed = {"save_total_limit": None, "eval_on_start": evaluates and fresh and settings.get("eval_on_start", True)}
        arguments = _arguments(settings | fixed)
        model = self._load_model(settings) if self._model is None else self._model
        if (
            settings["gradient_checkpointing"]
            and "gradient_checkpointing" not in self._given
            and not model.supports_gradient_checkpointing
        ):
            settings["gradient_checkpointing"] = False
            arguments = _arguments(settings | fixed)
        if arguments.n_gpu > 1:
            self._say(
                f"Using 1 of {arguments.n_gpu} GPUs. For all: torchrun --nproc-per-node gpu -m nemo_sft train ..."
            )
            arguments._n_gpu = 1  # As Trainer does itself, to keep DataParallel off.
        with _refusing():
            trainer = PackedTrainer(
                model,
                arguments,
                train_dataset=splits["train"],
                eval_dataset=splits.get("eval"),
                processing_class=self._tokenizer,
                seq_length=settings.get("seq_length"),
                peft_config=_lora_config(settings),
                **own,
                **self._options(settings),
            )
        if _merges(settings):
            require_mergeable(trainer.model)
        return trainer

    def _train(self, trainer: PackedTrainer, settings: Settings, checkpoint: Path | None) -> None:
        folder, limit = self._folder, settings.get("save_total_limit")

        def note(step: int, best: int | None) -> None:
            self._on_first(lambda: folder.note_checkpoint(step, limit, best))

        for chatty in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(chatty)
        trainer.add_callback(
            checkpoints := Checkpoints(settings, trainer.accelerator, note, trainer.eval_dataset is not None)
        )
        if self._device.process_index == 0:
            trainer.add_callback(Progress(shown=settings.get("progress", True) and not settings.get("disable_tqdm")))
        transformers.utils.logging.disable_progress_bar()  # Each checkpoint's would break up the run's.
        try:
            trainer.train(checkpoint and str(checkpoint))
        except torch.OutOfMemoryError:
            raise OptionError(
                "The device is out of memory. Try --lora, --gradient-checkpointing, --per-device-train-batch-size 1 or "
                "a smaller --seq-length."
            ) from None
        except PackingLeakError as error:
            raise OptionError(str(error)) from error
        self._save(trainer, settings, keep_checkpoints=not checkpoints.only_to_resume)

    def _save(self, trainer: PackedTrainer, settings: Settings, *, keep_checkpoints: bool) -> None:
        folder, result = self._folder, _result(trainer)
        if _merges(settings):
            with warnings.catch_warnings(action="ignore"):  # They say to merge.
                trainer.save_model(folder.staging / "adapter")
        trainer.save_model(folder.staging, merge=_merges(settings))
        trainer.accelerator.wait_for_everyone()

        def finish() -> None:
            for pickled in folder.staging.rglob("training_args.bin"):  # The settings' file takes its place.
                pickled.unlink()
            trainer.state.save_to_json(folder.staging / "trainer_state.json")
            folder.finish(result, keep_checkpoints=keep_checkpoints)

        self._on_first(finish)
        adapter = f", and its adapter alone in {folder.path / 'adapter'}" if _merges(settings) else ""
        self._say(f"{result}\nThe model is in {folder.path}{adapter}")


def _require_coherent(given: Settings) -> None:
    sources = each_source(given["data"])
    for name in given.keys() & {"weights", "mix_by", "mix_size"} if len(sources) == 1 else ():
        raise OptionError(f"{name} is for a mixture, and the data is one source. Leave it out.")
    if "lora" not in given and (given.get("merge") or given.get("quantization_config")):
        raise OptionError("merge and quantization_config are for adapters. Add --lora, or leave them out.")
    for source in all_sources(given):
        if isinstance(place := source["source"], str) and Path(place) in Path(given["output"]).parents:
            raise OptionError(
                f"--output is within the data's folder {place}, and would be read as data. Choose another."
            )


def _is_sharded(settings: Settings) -> bool:
    launched = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    split = (settings.get("model_init_kwargs") or {}).keys() & {"tp_plan", "tp_size", "distributed_config"}
    return bool(settings.get("fsdp") or settings.get("deepspeed") or split) or any(launched)


def _merges(settings: Settings) -> bool:
    """A sharded model is merged only on request, since one host must hold all of it."""
    return "lora" in settings and settings.get("merge", not _is_sharded(settings))


def _lora_config(settings: Settings) -> Any:
    if "lora" not in settings:
        return None
    with _refusing():
        return import_extra("peft", "lora").LoraConfig(**{"task_type": "CAUSAL_LM"} | settings["lora"])


def _arguments(settings: Settings) -> TrainingArguments:
    """The settings that are Trainer's, under the names that this release of transformers has for them."""
    own = {name: settings[name] for name in settings.keys() & TRAINING_ARGUMENTS.keys()}
    names = inspect.signature(TrainingArguments).parameters
    # Without this, several processes on CPUs would each train alone.
    own.setdefault("use_cpu", not torch.accelerator.is_available())
    if own.get("gradient_checkpointing"):  # The reentrant kind, an old default, fails with adapters under DDP.
        own.setdefault("gradient_checkpointing_kwargs", {"use_reentrant": False})
    if "activation_checkpointing" in names:
        own = {name.replace("gradient_checkpointing", "activation_checkpointing"): value for name, value in own.items()}
    if "warmup_ratio" in names and 0 < own.get("warmup_steps", 0) < 1:
        own["warmup_ratio"] = own.pop("warmup_steps")
    with _refusing():
        if own.get("parallelism_config"):
            own["parallelism_config"] = accelerate.ParallelismConfig(**own["parallelism_config"])
        arguments = TrainingArguments(settings.get("output", "."), **_QUIET | own)
        # Trainer would find a fault in the schedule's settings only once it trains.
        optimizer = torch.optim.SGD([torch.zeros(1)], arguments.learning_rate)
        get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 10**9, dict(arguments.lr_scheduler_kwargs or {}))
    return arguments


def _plan(trainer: PackedTrainer, settings: Settings) -> str:
    args, loader = trainer.args, trainer.get_train_dataloader()
    weights = [(weight.numel(), weight.requires_grad) for weight in trainer.model.parameters()]
    trained, total = sum(count for count, trains in weights if trains), sum(count for count, _ in weights)
    how = f"LoRA of rank {settings['lora']['r']}" if "lora" in settings else "in full"
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "float32"
    lines = [("Model", f"{settings['model']}, {how}: {trained:,} of {total:,} weights train")]
    steps = f"{args.max_steps:,}"
    if loader.has_length:
        shares, in_epoch = trainer.shares(), math.ceil(len(loader) / args.gradient_accumulation_steps)
        examples, tokens, targets = (
            sum(getattr(each, name) for each in shares) for name in ("examples", "tokens", "supervised_tokens")
        )
        lines.append(
            ("Data", f"{amount(examples, 'example')} an epoch: {amount(tokens, 'token')}, {targets:,} supervised")
        )
        lines += [("", str(share)) for share in shares[:_SOURCES_SHOWN] if len(shares) > 1]
        lines += [("", f"and {len(shares) - _SOURCES_SHOWN:,} more sources")] * (len(shares) > _SOURCES_SHOWN)
        count = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
        epochs = f"{count / in_epoch:.3g} epochs of {amount(in_epoch, 'step')}"
        steps = f"{count:,} of about {tokens // in_epoch:,} tokens each: {epochs}"
    else:
        lines.append(("Data", "a stream, which is checked as it is read"))
    held_out = "nothing, so the run is not evaluated. Give --val" + " or --val-size" * loader.has_length
    if trainer.eval_dataset is not None:
        size = trainer.get_eval_dataloader().plan.size
        held_out = "a stream" if size is None else amount(size, "example")
    lines += [
        ("Held out", held_out),
        ("Steps", steps),
        ("Rate", f"{args.learning_rate:g}, on a {settings['lr_scheduler_type']} schedule"),
        (
            "Device",
            f"{args.world_size} x {args.device.type}, in {precision}"
            + ", recomputing activations" * settings["gradient_checkpointing"],
        ),
    ]
    return "\n".join(f"{label:<10}{text}" for label, text in lines)


def _result(trainer: PackedTrainer) -> str:
    """The held-out figures before training, and for the weights that are saved."""
    state = trainer.state
    by_step = {logs["step"]: logs for logs in state.log_history if "eval_loss" in logs}
    best = state.best_global_step if trainer.args.load_best_model_at_end else None
    lines = [
        f"Trained for {amount(state.global_step, 'step')}." + (f" The best, step {best:,}, is kept." if best else "")
    ]
    if (last := by_step.get(best or state.global_step)) is not None:
        first = by_step.get(0)
        before = evaluation_figures(first) if first else {}
        for name, after in evaluation_figures(last).items():
            lines.append(f"Held-out {name}: " + (f"{before[name]} before, " if first else "") + f"{after} after")
        if first and not last["eval_loss"] <= first["eval_loss"]:
            warnings.warn("The held-out loss did not fall. Try a lower --learning-rate, or fewer epochs.", stacklevel=2)
    return "\n".join(lines)


@contextmanager
def _refusing() -> Iterator[None]:
    """A library's verdict on a setting, as a message."""
    try:
        yield
    except SFTDataError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise OptionError(str(error)) from error


@contextmanager
def _quiet(say: Callable[[str], None], is_first: bool) -> Iterator[None]:
    """Say the package's log lines once each, and keep transformers' progress bars out of a log file."""
    said: set[str] = set()

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (line := record.getMessage()) not in said:
                said.add(line)
                say(line)

    log, theirs = logging.getLogger("nemo_sft"), transformers.utils.logging
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action=None if is_first else "ignore"))
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        log.addHandler(handler := Lines())
        stack.callback(log.removeHandler, handler)
        stack.callback(theirs.set_verbosity, theirs.get_verbosity())
        if theirs.is_progress_bar_enabled():
            stack.callback(theirs.enable_progress_bar)
        if not (is_first and sys.stderr.isatty()):
            theirs.disable_progress_bar()
        yield
