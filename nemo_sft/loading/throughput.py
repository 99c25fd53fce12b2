"""The figures that both trainers log beside the loss."""

import time

from nemo_sft.loading.loader import Step


class Throughput:
    """Averages over the steps added since the last `take`. Every figure covers all ranks."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._since = time.perf_counter()

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def take(self) -> dict[str, float]:
        steps, since = self._steps, self._since
        self._steps, self._since = [], time.perf_counter()
        if not steps:
            return {}
        figures = {
            "tokens_per_second": sum(step.tokens for step in steps) / (self._since - since),
            "supervised_tokens": sum(step.targets for step in steps) / len(steps),
        }
        if fills := [step.fill for step in steps if step.fill is not None]:
            figures["fill"] = sum(fills) / len(fills)
        if cells := sum(step.cells or 0 for step in steps):
            figures["sharing"] = sum(step.tokens for step in steps) / cells
        return figures
