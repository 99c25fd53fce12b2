"""Questions about images, trained by `PackedTrainer` and by the quickest of TRL's settings, on the real SmolVLM.

    python benchmarks/vqa.py            # both workloads
    python benchmarks/vqa.py shared     # five questions an image, share_prefixes=True
    python benchmarks/vqa.py single     # one question an image, no options
    On a GPU, add --steps 20 --images 16.

The questions are easy-vqa's, and an image is one tile of 512 pixels. Both trainers freeze the tower unless told
otherwise, train all other weights, and take as many steps with the same optimiser and precision, without activation
checkpointing. The script stops unless both train the same tokens and weights. The clock covers reading the images,
collating, forward, backward and the optimiser. It leaves out preparing the data and trying the model.

TRL cannot pack images. Its settings first race on a few examples, and the winner then runs in turns with
`PackedTrainer`. Joining an image's questions into one chat is no contender: each answer would see the earlier ones.
"""

import argparse
import tempfile
from collections import defaultdict
from statistics import median
from typing import Any

import easy_vqa
import numpy as np
import torch
from datasets import Dataset, Image, disable_progress_bars
from training import Result, train
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments
from trl import SFTConfig, SFTTrainer

from nemo_sft import PackedTrainer, make_sft_dataset

Rows = list[dict[str, str]]

# For each workload: questions an image, and images a step.
WORKLOADS = {"shared": (5, 2), "single": (1, 5)}
# Whether a step's rows go in one pass, and the loss.
TRL = {
    "TRL, padded": (True, None),
    "TRL, one row a pass": (False, None),
    "TRL, padded, with the model's own loss": (True, "nll"),
}
# Enough for one image and five questions.
CELLS_AN_IMAGE = 192


def questions(images: int, each: int) -> Rows:
    paths, asked = easy_vqa.get_train_image_paths(), defaultdict(list)
    for question, answer, image in zip(*easy_vqa.get_train_questions(), strict=True):
        asked[image].append({"image": paths[image], "question": question, "answer": answer})
    enough = [own for _, own in sorted(asked.items()) if len(own) >= each]
    return [row for own in enough[:images] for row in own[:each]]


class Race:
    """Each contender's method makes a trainer with new weights."""

    def __init__(self, args: argparse.Namespace, folder: str) -> None:
        self.args, self.processor = args, AutoProcessor.from_pretrained(args.model)
        images = self.processor.image_processor
        images.do_image_splitting, images.size = False, dict(images.max_image_size)
        gpu = torch.cuda.is_available()
        self._settings = {
            "output_dir": folder,
            "num_train_epochs": 1,
            "learning_rate": 2e-5,
            "use_cpu": not gpu,
            "bf16": gpu,
            "activation_checkpointing": False,
            "dataloader_num_workers": args.workers,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def ours(self, rows: Rows, images: int, shared: bool) -> PackedTrainer:
        options = {"share_prefixes": True, "seq_length": CELLS_AN_IMAGE * images} if shared else {}
        arguments = TrainingArguments(**self._settings, per_device_train_batch_size=1 if shared else images)
        trainer = PackedTrainer(
            self._model(), arguments, None, rows, None, self.processor, train_tower=self.args.train_tower, **options
        )
        # The first batch sets off the checks on the device.
        plan = trainer.get_train_dataloader().plan
        first = plan.layout.packed(plan.table().take(np.arange(1)), [0, 1], None)
        with torch.no_grad():
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(first))
        return trainer

    def trl(self, name: str, rows: Rows, steps: int) -> SFTTrainer:
        (padded, loss), a_step = TRL[name], -(-len(rows) // steps)
        config = SFTConfig(
            **self._settings | ({"loss_type": loss} if loss else {}),
            per_device_train_batch_size=a_step if padded else 1,
            gradient_accumulation_steps=1 if padded else a_step,
            max_length=None,
        )
        model = self._model()
        model.model.vision_model.requires_grad_(self.args.train_tower)
        return SFTTrainer(model, config, train_dataset=self._for_trl(rows), processing_class=self.processor)

    def _for_trl(self, rows: Rows) -> Dataset:
        """As strings, since of a chat TRL would also train the line break behind the stop token."""
        pairs = []
        for row in rows:
            chat = [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]},
                {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
            ]
            prompt = self.processor.apply_chat_template(chat[:1], add_generation_prompt=True)
            reply = self.processor.apply_chat_template(chat).removeprefix(prompt).rstrip("\n")
            pairs.append({"image": row["image"], "prompt": prompt, "completion": reply})
        return Dataset.from_list(pairs).cast_column("image", Image())

    def require_same_work(self, rows: Rows, ours: PackedTrainer, theirs: SFTTrainer) -> int:
        """The number of trained tokens."""
        trained = 0
        for own, other in zip(make_sft_dataset(rows, self.processor), theirs.train_dataset, strict=True):
            batch = theirs.data_collator([other])
            ids, labels = (batch[key][0].tolist() for key in ("input_ids", "labels"))
            if (ids, labels) != (own["input_ids"][: len(ids)], own["labels"][: len(ids)]):
                raise SystemExit("The two trainers would not train the same tokens.")
            trained += sum(label != -100 for label in own["labels"])
        own, other = ([weight.requires_grad for weight in each.model.parameters()] for each in (ours, theirs))
        if own != other:
            raise SystemExit("The two trainers would not train the same weights.")
        return trained

    def _model(self) -> Any:
        return AutoModelForImageTextToText.from_pretrained(self.args.model, dtype=torch.float32)


def print_table(title: str, runs: dict[str, list[Result]]) -> None:
    seconds = {name: median(run.seconds for run in own) for name, own in runs.items()}
    best = min(time for name, time in seconds.items() if name in TRL)
    print(f"\n{title}\n")
    print("| Contender | Steps | Tokens computed | Seconds | Against TRL's best, by medians |\n" + "| --- " * 5 + "|")
    for name, own in runs.items():
        each = ", ".join(f"{run.seconds:.1f}" for run in own)
        print(f"| {name} | {own[0].steps} | {own[0].cells:,} | {each} | {best / seconds[name]:.2f}x |")


def compare(race: Race, workload: str, winner: str) -> None:
    args, (each, images) = race.args, WORKLOADS[workload]
    images = args.images or images
    rows = questions(images * args.steps, each)
    ours = race.ours(rows, images, each > 1)
    steps = len(ours.get_train_dataloader())
    trained = race.require_same_work(rows, ours, race.trl(winner, rows, steps))
    del ours

    contenders = {"nemo_sft": lambda: race.ours(rows, images, each > 1), winner: lambda: race.trl(winner, rows, steps)}
    runs: dict[str, list[Result]] = {name: [] for name in contenders}
    for repeat in range(args.repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            runs[name].append(train(name, contenders[name]()))
    print_table(f"{workload}: {len(rows)} questions on {len(rows) // each} images, {trained:,} trained tokens", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--images", type=int, help="a step; by default 2 if shared, and 5 if single")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender, in turns")
    parser.add_argument("--train-tower", action="store_true")
    parser.add_argument("--workers", type=int, default=0, help="of each trainer's loader")
    args = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This measures one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        race, few = Race(args, folder), questions(args.images or 4, 1)
        # The first contender should not pay for memory that the process has never touched, or for tuning kernels.
        train("warming up", race.trl("TRL, padded", few[:1], 1))
        heats = {name: [train(name, race.trl(name, few, 1))] for name in TRL}
        gpu = torch.cuda.is_available()
        device = f"{torch.cuda.get_device_name()}, bf16" if gpu else f"CPU, {torch.get_num_threads()} threads, float32"
        print(f"\n{args.model}; {device}; tower {'trained' if args.train_tower else 'frozen'}")
        print_table(f"TRL's race: {len(few)} questions", heats)
        for workload in [args.workload] if args.workload else WORKLOADS:
            compare(race, workload, min(heats, key=lambda name: heats[name][0].seconds))


if __name__ == "__main__":
    main()
