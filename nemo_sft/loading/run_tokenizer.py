"""Which version of its rules a run's tokenizer uses: the model's own, or those that transformers 5 rebuilt."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from nemo_sft.loading.plans import Plan
from nemo_sft.tokenization.loading import LoadedTokenizer, layers_of, name_of
from nemo_sft.tokenization.text_rules import has_two_versions, restore_callers_rules, use_version

_log = logging.getLogger("nemo_sft")


class RunTokenizer:
    """Gives the tokenizer with which a trainer prepares its sources.

    llama.cpp splits text by the model's own rules, whatever a saved folder says, so those are the rules to train with.
    The caller's tokenizer is changed in place, so that the prompts which it writes later have the trained ids too.

    Args:
        load: Returns the tokenizer. It is called only when one is needed.
        trains_on_ids: Whether some training rows are tokenised already, perhaps by that tokenizer as it is.
    """

    def __init__(self, load: Callable[[], LoadedTokenizer], trains_on_ids: Callable[[], bool]) -> None:
        self._load, self._trains_on_ids = load, trains_on_ids
        self._inner: Any = None

    def __call__(self) -> LoadedTokenizer:
        tokenizer = self._load()
        if self._inner is None:
            self._inner = layers_of(tokenizer)[-1]
            if restore_callers_rules(self._inner, unless=self._trains_on_ids):
                _log.warning(
                    "transformers loaded %s without some rules of its tokenizer.json, by which servers split text. "
                    "The tokenizer now has them again.",
                    name_of(tokenizer),
                )
        return tokenizer

    def resume(self, state: Mapping[str, Any], plan: Callable[[], Plan], forget_rows: Callable[[], None]) -> None:
        """Go back to the rebuilt rules if only they give a checkpoint's rows, as for a run that 0.2.0 began."""
        if not has_two_versions(self._inner) or _has_rows_of(plan(), state):
            return
        if use_version(self._inner, rebuilt=True):
            forget_rows()
            if not _has_rows_of(plan(), state):
                use_version(self._inner, rebuilt=False)
                forget_rows()


def _has_rows_of(plan: Plan, state: Mapping[str, Any]) -> bool:
    saved, current = state.get("settings", {}), plan.identity(state.get("version", 0))
    return all(saved.get(name) == value for name, value in current.items() if name.endswith("fingerprint"))
