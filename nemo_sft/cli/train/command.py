"""The flags of `nemo-sft train`. Listing all of them takes transformers, so most are added only when one is used."""

import sys
from functools import partial
from itertools import pairwise
from typing import Any

import click

from nemo_sft.cli.flags import SectionedCommand, flag_of, given_flags, pipeline_flags
from nemo_sft.cli.output import explained

# What the trainer's messages may tell the user to pass.
_ADVISED = ("packing", "share_prefixes", "packed_attention", "train_tower", "val_size", "val_groups", "merge", "size")


class _TrainCommand(SectionedCommand):
    """Also takes each setting that `--help` does not list, and TRL's spellings `--max_steps` and `--bf16 True`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = {arg.partition("=")[0].replace("_", "-") for arg in args if arg.startswith("--")}
        if typed - {flag for param in self.get_params(ctx) for flag in (*param.opts, *param.secondary_opts)}:
            ctx.meta[__name__] = _unlisted_flags({param.name for param in self.params})
        switches = [param for param in self.get_params(ctx) if param.secondary_opts]
        opposite = {param.opts[0]: param.secondary_opts[0] for param in switches}
        words = [part for arg in args for part in (arg.split("=", 1) if _flag_in(arg) in opposite else [arg])]
        joined = words[:1]
        for earlier, word in pairwise(words):
            if _flag_in(earlier) not in opposite or word.lower() not in ("true", "false"):
                joined.append(word)
            elif word.lower() == "false":
                joined[-1] = opposite[_flag_in(earlier)]
        return super().parse_args(ctx, joined)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get(__name__, ())]


def _flag_in(arg: str) -> str:
    return arg.partition("=")[0].replace("_", "-")


def _unlisted_flags(listed: set[str | None]) -> list[click.Option]:
    from nemo_sft.cli.train.settings import flag_types, is_switch

    def flag(name: str, kind: Any) -> click.Option:
        spelt = flag_of(name)
        return click.Option([f"{spelt}/--no-{spelt[2:]}" if is_switch(kind) else spelt], default=None, hidden=True)

    return [flag(name, kind) for name, kind in flag_types().items() if name not in listed]


@click.command(cls=_TrainCommand, context_settings={"token_normalize_func": lambda word: word.replace("_", "-")})
@click.argument("data", metavar="DATA...", nargs=-1)
@click.option("-m", "--model", metavar="NAME", help="The model to start from: a hub name or a folder.")
@click.option("-o", "--output", metavar="FOLDER", help="For the tuned model, its checkpoints and its settings.")
@click.option("-c", "--config", metavar="FILE.yaml", help="Settings under the flags' names. Flags take precedence.")
@click.option("--val", metavar="SOURCE", multiple=True, help="Evaluate on this, and hold nothing out of DATA.")
@click.option("--val-split", metavar="SPLIT", help="The split to take of --val, or else of each DATA.")
@click.option("--val-size", metavar="N", help="The share or count to hold out, or 0. By default, a small share.")
@click.option("--sample-replies", metavar="N", help="Answer this many held-out prompts at each evaluation.")
@click.option("--weights", metavar="N,N", help="Each DATA's share of the examples. By default, each is read once.")
@click.option("--lora/--no-lora", default=None, help="Train adapters. --lora-r, --lora-alpha and the like set them.")
@click.option("--merge/--no-merge", default=None, help="Whether to merge adapters into the saved model. Default: yes.")
@click.option("--max-steps", metavar="N", help="Train for this many steps, whatever the epochs.")
@click.option("--num-train-epochs", metavar="N", help="By default 2, or 1 for more than ten million tokens.")
@click.option(
    "--learning-rate", metavar="RATE", help="By default 2e-4 for LoRA, else 1e-5 to 1e-4 by the model's size."
)
@click.option("-t", "--tokenizer", metavar="NAME", help="By default, the model's.")
@click.option("--trust-remote-code/--no-trust-remote-code", default=None, help="Run code that comes with the model.")
@partial(pipeline_flags, over_a_file=True)
def train(config: str | None, data: tuple[str, ...], val: tuple[str, ...], **flags: Any) -> None:
    """Check the data, train on it, evaluate, and save a folder that serves.

    \b
      nemo-sft train chats.jsonl --model Qwen/Qwen3-0.6B --output tuned
      torchrun --nproc-per-node 8 -m nemo_sft train --config run.yaml

    Run the same command again to resume. Every field of transformers' TrainingArguments and every argument of
    PackedTrainer is a flag too, such as --per-device-train-batch-size 2. For a base model, give --chat-template the
    name of a chat model to borrow from.
    """
    from nemo_sft.cli.train.leaving import leave_if_a_rank
    from nemo_sft.cli.train.run import run
    from nemo_sft.cli.train.settings import read_settings, tokens_in

    with explained(False, flags["token"]):
        settings = read_settings(config, given_flags({"data": list(data), "val": list(val), **flags}))
    stdout = sys.stdout
    with explained(False, " ".join(tokens_in(settings)), _ADVISED):
        run(settings, stdout, _ADVISED)
    leave_if_a_rank()
