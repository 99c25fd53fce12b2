"""The parts of a template that write out the tools, and all that the text of each depends on."""

from collections import defaultdict
from dataclasses import dataclass

from nemo_sft.templates.fast.compiler.scopes import Variable
from nemo_sft.templates.fast.compiler.survey import Survey


@dataclass
class Part:
    """Statements that assign to no variable outside them."""

    body: "Lines"
    # The list that they write to.
    output: str
    # The variables from outside that they read.
    reads: list[Variable]
    # Whether it is one pass of a loop. That is worth remembering even within another part, as lists share tools.
    is_pass: bool


# Statements, with each block as a list after its heading.
Lines = list["str | Lines | Part"]


class Dependencies:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        # The variables from outside that each macro reads.
        self.of_macro: dict[str, list[Variable]] = defaultdict(list)

    def inputs(self, part: Part) -> list[str] | None:
        """Code for the values that settle a part's text. None if it may do more than write, or is not worth it."""
        inputs, found = [], list(dict.fromkeys(part.reads))
        for variable in found:
            # The messages differ in every render, so remembering would only cost.
            if variable.has_state or "messages" in variable.name:
                return None
            if variable.name not in self._survey.macros:
                inputs.append(variable.code)
                continue
            # Only then is it sure which code is called, and that the part can see what that reads.
            if self._survey.macros[variable.name] > 1 or variable.level > 0:
                return None
            inputs.append(f"{variable.code} is UNDEFINED")
            found += [each for each in dict.fromkeys(self.of_macro[variable.name]) if each not in found]
        return inputs
