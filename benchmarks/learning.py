"""What sharing prefixes does to learning: held-out loss against steps and against CPU time.

    python benchmarks/learning.py [SQUAD.json]

Sharing is exact, so it changes one thing: related examples meet in a step. Each setting trains one epoch of the same
questions, in the order that its own SFTDataModule gives, cut into steps of the same number of examples. Whole articles
are held out. A seed changes the order only.

To fit on a CPU, only the model's top layers are trained. What the frozen layers below make of each token is computed
once, and the times are those of the top layers' steps. Pass --layers 30 to train every layer of the default model.
"""

import argparse
import copy
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_sft import SFTDataModule, make_squad_dataset, use_packed_attention
from nemo_sft.batching.layouts import HuggingFaceLayout, TreeLayout, count_targets, is_tree
from nemo_sft.core.examples import Example, Examples
from nemo_sft.modeling.loss import batch_loss

SEQ_LENGTH = 2048
# The most examples that run at once, to bound memory.
PASS_SIZE = 16


class Point(NamedTuple):
    step: int
    cpu_seconds: float
    loss: float


class Run(NamedTuple):
    curve: list[Point]
    cells: int
    contexts_a_step: float


class Questions:
    """The data, with each distinct prefix numbered. The top layers take those numbers in place of token ids."""

    def __init__(self, path: str, tokenizer: Any, articles: int, held_out_articles: int) -> None:
        data = json.loads(Path(path).read_text(encoding="utf-8"))["data"]
        owners = [
            (article, paragraph["context"])
            for article, each in enumerate(data)
            for paragraph in each["paragraphs"]
            for _ in paragraph["qas"]
        ]
        rows = make_squad_dataset(tokenizer, dataset_name=path, pad=False, shift_labels=False, progress=False)
        chosen = np.random.default_rng(0).permutation(len(data))[: articles + held_out_articles].tolist()
        kept = [(row, *owner) for row, owner in zip(rows, owners, strict=True) if owner[0] in chosen]
        self.rows = [{key: row[key] for key in ("input_ids", "labels")} for row, _, _ in kept]
        self.contexts = [context for _, _, context in kept]
        self.held_out = [index for index, (_, article, _) in enumerate(kept) if article in chosen[:held_out_articles]]
        self.train = sorted(set(range(len(kept))) - set(self.held_out))
        prefixes: dict[tuple[int, int], int] = {}
        self._examples = []
        for row in self.rows:
            number = -1
            numbers = [number := prefixes.setdefault((number, token), len(prefixes)) for token in row["input_ids"]]
            self._examples.append(Example(np.array(numbers), np.array(row["labels"]) != -100))
        self.last_token = torch.tensor([token for _, token in prefixes])

    def batches(self, indices: list[int], *, shared: bool) -> list[dict[str, Any]]:
        """Prefix numbers as inputs, and token ids as targets. There is no padding."""
        layout, key = (TreeLayout(0), "term_targets") if shared else (HuggingFaceLayout(0), "labels")
        made = []
        for first in range(0, len(indices), PASS_SIZE):
            examples = Examples.join([self._examples[index] for index in indices[first : first + PASS_SIZE]])
            batch = layout.packed(examples, [0, len(examples)], None)
            made.append(batch | {key: self.last_token[batch[key].clamp(min=0)].where(batch[key] >= 0, -100)})
        return made


@torch.no_grad()
def mean_loss(model: Any, batches: list[dict[str, Any]]) -> float:
    return float(sum(batch_loss(model, batch).cross_entropy for batch in batches) / sum(map(count_targets, batches)))


@torch.no_grad()
def top_layers(name: str, layers: int, questions: Questions) -> Any:
    """A model of the top layers, whose embedding of a prefix is what the layers below make of its last token."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    states, inputs, losses = torch.zeros(len(questions.last_token), model.config.hidden_size), [], []
    with model.model.layers[-layers].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        for indices in (questions.train, questions.held_out):
            batches, total = questions.batches(indices, shared=True), 0.0
            for batch in batches:
                total += batch_loss(model, batch | {"tree_ids": questions.last_token[batch["tree_ids"]]}).cross_entropy
                states[batch["tree_ids"]] = inputs[-1]
                inputs.clear()
            losses.append(float(total / sum(map(count_targets, batches))))
    model.model.embed_tokens = torch.nn.Embedding.from_pretrained(states)
    model.model.layers = model.model.layers[-layers:].requires_grad_()
    if abs(mean_loss(model, batches) - losses[-1]) > 1e-4 or not use_packed_attention(model):
        raise SystemExit(f"The top layers of {name} cannot be run apart from the rest.")
    return model


def epoch_order(questions: Questions, tokenizer: Any, cap: int | None, seed: int) -> list[int]:
    sharing = {} if cap is None else {"share_prefixes": True, "max_group_size": cap}
    rows = [questions.rows[index] for index in questions.train]
    data = SFTDataModule(rows, tokenizer=tokenizer, seq_length=SEQ_LENGTH, seed=seed, progress=False, **sharing)
    with warnings.catch_warnings(action="ignore"):  # That it has not trained.
        steps = [data.origins(step) for step in range(len(data.train_dataloader()))]
    return [questions.train[origin.row] for step in steps for origin in step]


def train(start: Any, questions: Questions, order: list[int], shared: bool, args: argparse.Namespace) -> Run:
    frozen = {id(weight): weight for weight in start.parameters() if not weight.requires_grad}
    model, held_out = copy.deepcopy(start, frozen), questions.batches(questions.held_out, shared=True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    steps = [part.tolist() for part in np.array_split(order, round(len(order) / args.examples_a_step))]
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=0.0, fused=True)
    # Up over a tenth of the steps, then down in a line.
    schedule = LambdaLR(optimizer, lambda step: min((step + 1) / (len(steps) / 10), 1 - step / len(steps)))
    marks = {round(len(steps) * part / args.evaluations) for part in range(1, args.evaluations + 1)}
    mean_loss(model, held_out[:1])  # The model is checked on its first tree, outside the clock.
    curve, seconds, cells = [], 0.0, 0
    for number, indices in enumerate(steps, 1):
        began, batches = time.process_time(), questions.batches(indices, shared=shared)
        for batch in batches:
            (batch_loss(model, batch).cross_entropy / sum(map(count_targets, batches))).backward()
            cells += batch["tree_ids" if is_tree(batch) else "input_ids"].numel()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds += time.process_time() - began
        if number in marks:
            curve.append(Point(number, seconds, mean_loss(model, held_out)))
    return Run(curve, cells, float(np.mean([len({questions.contexts[index] for index in step}) for step in steps])))


def print_table(results: dict[str, list[Run]]) -> None:
    steps = [point.step for point in next(iter(results.values()))[0].curve]
    print("| Setting | Contexts a step | Cells |", " | ".join(f"Step {step}" for step in steps), "|")
    print("| --- " * (3 + len(steps)) + "|")
    for name, runs in results.items():
        _, seconds, losses = np.array([run.curve for run in runs]).T
        spread = losses.std(axis=1, ddof=min(len(runs) - 1, 1))
        points = zip(losses.mean(axis=1), spread, seconds.mean(axis=1), strict=True)
        contexts, cells = np.mean([(run.contexts_a_step, run.cells) for run in runs], axis=0)
        curve = " | ".join(f"{loss:.3f} ± {deviation:.3f}, {spent:.0f} s" for loss, deviation, spent in points)
        print(f"| {name} | {contexts:.1f} | {cells:,.0f} | {curve} |")
    print("\nEach step's cell: the mean held-out loss, its standard deviation over seeds, and CPU seconds so far.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", help="a SQuAD file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=2, help="how many of the top layers to train")
    parser.add_argument("--articles", type=int, default=20, help="to train on")
    parser.add_argument("--held-out-articles", type=int, default=6)
    parser.add_argument("--examples-a-step", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--caps", type=int, nargs="+", default=[2, 4, 16], help="values of max_group_size")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--evaluations", type=int, default=4, help="in each run")
    args = parser.parse_args()
    torch.set_num_threads(1)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    questions = Questions(args.data or corpora.squad(), tokenizer, args.articles, args.held_out_articles)
    start = top_layers(args.model, args.layers, questions)
    before = mean_loss(start, questions.batches(questions.held_out, shared=True))
    print(
        f"{len(questions.train)} questions are trained; {len(questions.held_out)} held out, at a loss of {before:.3f}."
    )
    results: dict[str, list[Run]] = {}
    for seed in range(args.seeds):
        for cap in (None, *args.caps):
            name = "Not shared" if cap is None else f"max_group_size={cap}"
            run = train(start, questions, epoch_order(questions, tokenizer, cap, seed), cap is not None, args)
            results.setdefault(name, []).append(run)
            print(f"{name}, seed {seed}: {run}", file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
