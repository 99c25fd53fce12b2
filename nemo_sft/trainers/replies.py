"""A few held-out prompts, answered at each evaluation and shown beside their references.

A prompt is the tokens of an evaluated example before its first reply. The pipeline has made those the serving prompt,
so nothing is rendered or tokenised a second time.
"""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationConfig

from nemo_sft.batching.layouts import HuggingFaceLayout
from nemo_sft.core.errors import OptionError, Origin, printable
from nemo_sft.core.examples import UNKNOWN_TOKEN, Example, Examples
from nemo_sft.loading.data import Split
from nemo_sft.loading.plans import Plan, StreamPlan
from nemo_sft.modeling.models import is_sharded, pretrained_part, text_config
from nemo_sft.modeling.probing import has_sharding_hooks, probing
from nemo_sft.modeling.terms import move_batch
from nemo_sft.serving.stops import stops_of, trained_stops
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import LoadedTokenizer, declared
from nemo_sft.trainers.trial import say

# A reply may be this many times as long as its reference, so that a wordier one is still seen to stop.
_LONGEST_REPLY = 2
# Of an example that has no prompt, this many tokens are the reference.
_CONTINUATION = 64
_PROMPT_CHARACTERS_SHOWN = 400
# What `generate` leaves on a model, where a later pass would find it: image positions, and a static cache.
_LEFT_BY_GENERATE = ("rope_deltas", "_cache")


class Sample(NamedTuple):
    origin: Origin
    prompt: Example
    reference: np.ndarray
    # Whether the example is trained whole, as a document is, and so was cut in the middle.
    is_halved: bool


class Reply(NamedTuple):
    """A sample and the model's answer, as printable text."""

    origin: str
    prompt: str
    reference: str
    reply: str

    def __str__(self) -> str:
        prompt = self.prompt[-_PROMPT_CHARACTERS_SHOWN:]
        shown = self._replace(prompt=prompt if prompt == self.prompt else f"...{prompt}")._asdict()
        lines = [shown.pop("origin")]
        for name, text in shown.items():
            lines.append(f"  {name + ':':<11}" + text.replace("\n", "\n" + " " * 13))
        return "\n".join(lines)


class ReplySampler:
    """Answers the first `count` prompts of the evaluated splits, which have their plans, taking the sources in turn."""

    def __init__(self, count: int, splits: Sequence[Split], tokenizer: LoadedTokenizer) -> None:
        plans = [split.plan for split in splits if split.plan is not None]
        sources = [_samples(part) for plan in plans for part in plan.parts.values() or [plan]]
        self._samples = list(islice(filter(None, chain.from_iterable(zip_longest(*sources))), count))
        self._layout = HuggingFaceLayout(plans[0].layout.pad_id, processor=plans[0].layout.processor)
        self._stops = [
            id_ for each in splits for id_ in trained_stops(TrainingData.of(each.given, each.prepared).needs)
        ]
        self._decode = _decoder(tokenizer)

    def replies(self, model: nn.Module, root: nn.Module, cast: Callable[[Any], Any]) -> list[Reply]:
        """Every rank must call, since the layers of a sharded model run only together.

        Args:
            root: The trainer's outermost wrapper around `model`.
            cast: Gives a batch's pixels the type that the trainer would.
        """
        model = generating_part(model)
        stops = list(dict.fromkeys([*self._stops, *(stops_of(model) or ())]))
        together = dist.is_available() and dist.is_initialized() and (has_sharding_hooks(root) or is_sharded(model))
        replies = []
        with (
            _gathered_around(pretrained_part(model), root),
            probing(model) as probe,
            torch.compiler.set_stance("force_eager"),
        ):
            for sample in self._samples:
                inputs = self._layout.padded(Examples.join([sample.prompt]))
                del inputs["labels"]
                greedy = GenerationConfig(
                    max_new_tokens=_most_tokens(model, sample),
                    eos_token_id=stops or None,
                    pad_token_id=self._layout.pad_id,
                    do_sample=False,
                    use_cache=True,
                )
                with _generating_with(model, greedy):
                    inputs = cast(move_batch(inputs, probe.device))
                    ids = model.generate(**inputs, generation_config=greedy, synced_gpus=together)
                replies.append(self._as_text(sample, ids[0, len(sample.prompt.ids) :].tolist(), stops))
        return replies

    def _as_text(self, sample: Sample, reply: list[int], stops: Sequence[int]) -> Reply:
        origin = f"{sample.origin} (trained whole, so continued from its middle)" if sample.is_halved else sample.origin
        prompt, reference = (self._decode(ids.tolist()) for ids in (sample.prompt.ids, sample.reference))
        ending = "" if reply[-1] in stops else f" [cut after {len(reply):,} tokens]"
        return Reply(*map(printable, (str(origin), prompt, reference, self._decode(reply) + ending)))


def show(replies: Sequence[Reply], step: int) -> None:
    say("\n".join([f"Sample replies at step {step:,}:", *map(str, replies)]))


def as_markdown(replies: Sequence[Reply]) -> str:
    """A block of code, in which TensorBoard renders none of the data's markup."""
    return textwrap.indent("\n".join(map(str, replies)), "    ", lambda _: True)


def no_evaluation_data(argument: str) -> OptionError:
    return OptionError(
        f"sample_replies answers held-out prompts, and this run has none. Pass {argument} or val_size=, or set "
        "sample_replies=0."
    )


def generating_part(model: nn.Module) -> Any:
    """The model within the wrappers of DDP, FSDP and torch.compile. PEFT's stays."""
    if (found := next((each for each in model.modules() if hasattr(type(each), "generate")), None)) is None:
        raise OptionError(
            f"sample_replies needs a model that can generate, and this {type(model).__name__} has no such method. "
            "Set sample_replies=0."
        )
    return found


def _decoder(tokenizer: LoadedTokenizer) -> Callable[[list[int]], str]:
    if (decode := declared(tokenizer, "ids_to_text", "decode")) is None:
        raise OptionError(
            f"sample_replies needs a tokenizer that can decode, and this {type(tokenizer).__name__} has no such "
            "method. Pass the model's own tokenizer, or set sample_replies=0."
        )
    return decode


def _samples(plan: Plan) -> Iterator[Sample]:
    """A source's samples in its order. Examples that share a prompt, as a question's answers do, give one."""
    seen = set()
    for example, origin in _examples(plan):
        sample = _sample(example, origin)
        if sample is not None and (key := sample.prompt.keys.tobytes()) not in seen:
            seen.add(key)
            yield sample


def _examples(plan: Plan) -> Iterator[tuple[Example, Origin]]:
    if isinstance(plan, StreamPlan):
        for chunk in plan.stream.encode():
            yield from zip(chunk.examples, chunk.examples.origins or (), strict=True)
        return
    table = plan.table()
    for number in np.arange(len(table))[:, None]:
        yield table.take(number)[0], table.origins_of(number)[0]


def _sample(example: Example, origin: Origin) -> Sample | None:
    ids = example.ids[example.ids != UNKNOWN_TOKEN]
    # Nothing predicts the first token, so the second has the prompt's weight: 0, or `prompt_weight`.
    in_reply = example.weights > example.weights[1]
    if in_reply.any():
        start = int(in_reply.argmax())
        end = start + int(np.append(in_reply[start:], False).argmin())
    else:
        start = max([len(ids) // 2, *(image.end for image in example.images)])
        end = start + _CONTINUATION
    return Sample(origin, example.cut(start), ids[start:end], not in_reply.any()) if start < len(ids) else None


def _most_tokens(model: nn.Module, sample: Sample) -> int:
    """Learned positions end somewhere, though not before the reference does."""
    most, reference = _LONGEST_REPLY * len(sample.reference), len(sample.reference)
    positions = getattr(text_config(model), "max_position_embeddings", None)
    return min(most, max(positions - len(sample.prompt.ids), reference)) if positions else most


@contextmanager
def _generating_with(model: nn.Module, config: GenerationConfig) -> Iterator[None]:
    """Set the model's own settings aside, since `generate` would add their penalties and beams to `config`."""
    with ExitStack() as restore:
        for state in map(vars, model.modules()):
            for name in _LEFT_BY_GENERATE:
                if name not in state:
                    restore.callback(state.pop, name, None)
            for name in state.keys() & {"generation_config", *_LEFT_BY_GENERATE}:
                restore.callback(state.__setitem__, name, state[name])
            if "generation_config" in state:
                state["generation_config"] = config
        yield


@contextmanager
def _gathered_around(model: nn.Module, root: nn.Module) -> Iterator[None]:
    """`generate` does not pass through the FSDP wrappers around `model`, which hold weights such as the embeddings."""
    with ExitStack() as gathered:
        wrappers: list[Any] = [each for each in root.modules() if each is not model and _is_fsdp_unit(each)]
        for wrapper in (each for each in wrappers if any(inner is model for inner in each.modules())):
            if hasattr(type(wrapper), "summon_full_params"):
                gathered.enter_context(wrapper.summon_full_params(wrapper, recurse=False, writeback=False))
            else:
                wrapper.unshard()
                gathered.callback(wrapper.reshard)
        yield


def _is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "summon_full_params") or hasattr(type(module), "unshard")
