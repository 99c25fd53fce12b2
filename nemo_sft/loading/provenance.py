"""From a step's number to the origins of its examples."""

from collections.abc import Callable, Mapping
from typing import Any

from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.core.options import require_count
from nemo_sft.loading.history import RowRange
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.plans import Plan
from nemo_sft.loading.position import Position
from nemo_sft.packing.schedule import Geometry


def step_origins(loader: BatchLoader, step: int) -> list[Origin]:
    """On all ranks. A step that is not trained yet is the one that `loader` would come to."""
    step = require_count("step", step, minimum=0)
    rows = loader.history.find(step) or _future_step(loader, step)
    stretch = next(loader.plan.stretches(rows.start, rows.step_rows))
    members, offsets = stretch.packs
    return list(stretch.examples.origins_of(members[: offsets[rows.end - rows.first]]))


def loader_of_run(plan_for: Callable[[int], Plan], state: Mapping[str, Any]) -> BatchLoader:
    """A loader with a checkpoint's history and size of step, wherever it is opened. `plan_for` takes a batch size."""
    shape = state["step"]
    loader = BatchLoader(plan_for(shape["batch_size"]), Geometry(0, shape["world_size"], shape["accumulation"]))
    try:
        loader.load_state_dict(state)
    except SFTDataError as error:
        raise SFTDataError(f"origins needs what the checkpoint would resume with. {error}") from None
    return loader


def _future_step(loader: BatchLoader, step: int) -> RowRange:
    number, start = loader.history.next_step
    if step < number:
        raise OptionError(
            f"Step {step:,} is not on record: the run changed its accumulation then, or was resumed later from a "
            "checkpoint that does not tell it. Try checkpoint= with one from the run that trained that step."
        )
    while True:
        before = number
        for planned in loader.steps_from(start):
            if number == step:
                return planned.rows
            number += 1
        if number == before and not start.rows:
            raise OptionError(f"There is no step {step:,}: this run trains no batch.")
        # The epochs of prepared data are equally long, so most need not be planned.
        epochs = (step - number) // (number - before) if loader.plan.rows is not None and not start.rows else 0
        number, start = number + epochs * (number - before), Position(start.epoch + 1 + epochs)
