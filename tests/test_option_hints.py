"""An editor, and `help`, show each option of a factory with its type and meaning."""

import inspect
from typing import Unpack, get_type_hints

import pytest

from nemo_sft import make_prompt_dataset, make_sft_dataset, make_squad_dataset
from nemo_sft.core.options import TYPES


@pytest.mark.parametrize("factory", [make_sft_dataset, make_squad_dataset, make_prompt_dataset])
def test_every_option_is_declared_with_its_type_and_meaning(factory):
    parameters = inspect.signature(factory).parameters
    assert parameters["options"].annotation.__origin__ is Unpack
    hints = get_type_hints(parameters["options"].annotation.__args__[0])
    types = {name: kind for name, kind in TYPES.items() if name not in parameters}
    assert hints == types
    described = dict(line.strip().split(": ", 1) for line in factory.__doc__.split("Keyword Args:\n")[1].splitlines())
    assert all(described[name].endswith(".") for name in hints)
