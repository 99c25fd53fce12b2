"""A batch's placeholder for a tensor that other code would misread."""

import math
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from nemo_sft.core.errors import OptionError


class _MisreadError(OptionError, AttributeError):
    """An AttributeError too, since frameworks use `hasattr` to ask what each value of a batch can do."""


class Withheld:
    """Any use of it as a tensor raises, and says why. Trainers may count its cells."""

    _batch: ClassVar[str]
    _refusal: ClassVar[str]

    def __init__(self, key: str, shape: tuple[int, ...], weights: Tensor | None = None) -> None:
        self._key, self.shape, self._weights = key, torch.Size(shape), weights

    def unrounded(self, weights: Tensor) -> Tensor:
        """The batch's weights as they were made, if they have since only been cast, as true half precision does."""
        exact = self._weights
        if exact is None or weights.element_size() >= exact.element_size():
            return weights
        return exact if torch.equal(exact.to(weights.dtype), weights) else weights

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<no {self._key}: this batch is {self._batch}>"

    @classmethod
    def _refuse(cls, *_: object, **__: object) -> NoReturn:
        raise _MisreadError(cls._refusal)

    __torch_function__ = __getattr__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __array__ = _refuse
    __hash__ = object.__hash__
