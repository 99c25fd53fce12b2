"""Recording how a model makes its logits, in place of making them.

The output layer is called once, as usual, so a sharded model gathers and releases its weights as usual. But a product
that is as wide as the vocabulary is only noted, and one row of zeros, the *stand-in*, takes its place. Whatever the
model then does to the stand-in is noted too. For Gemma 2 with an adapter on that layer, the notes read:

    products   0 = linear(hidden, weight)   1 = linear(adapted, lora_B)
    steps      2 = mul(1, scaling)   3 = add(0, 2)   4 = div(3, cap)   5 = tanh(4)   6 = mul(5, cap)

Those can be run again on any few rows.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

# Calls that give the same numbers again, unless they narrow the type.
_COPIES = {"to", "float", "contiguous", "clone", "view_as"}
# Calls that hand numbers to Python, which the stand-in does not have.
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__"}


@dataclass(frozen=True)
class _Made:
    """Refers to the result of a product or of a step."""

    number: int


@dataclass(frozen=True)
class _Held:
    """Refers to one of a recording's `tensors`."""

    place: int


@dataclass(frozen=True)
class Product:
    """A map from hidden states to the vocabulary. `rows` and `weights` are places in a recording's `tensors`."""

    result: _Made
    dtype: torch.dtype
    rows: int
    # A matrix and any bias; or, with `layer`, that layer's trainable weights.
    weights: tuple[int, ...]
    # An output layer with kernels or collectives of its own, which must be called for each tile.
    layer: nn.Module | None = None


@dataclass(frozen=True)
class _Step:
    result: _Made
    function: Callable[..., Any]
    # Positional and keyword arguments, with references in place of tensors.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    # Whether the result has the numbers of the first argument.
    copies: bool


@dataclass
class Recipe:
    """The way from a recording's tensors to the logits. It holds none of those tensors."""

    # The width of each product.
    width: int
    products: list[Product] = field(default_factory=list)
    steps: list[_Step] = field(default_factory=list)
    # The places of the tensors that steps read.
    constants: list[int] = field(default_factory=list)
    logits: _Made = field(default_factory=lambda: _Made(0))
    autocast: torch.dtype | None = None

    def finish(self, products: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """The logits of some rows, given their products. Shapes are [1, rows, width]."""
        # A step may work in place.
        made = {
            own.result: each.clone() if self.steps else each for own, each in zip(self.products, products, strict=True)
        }

        def value(each: object) -> object:
            return made[each] if isinstance(each, _Made) else tensors[each.place] if isinstance(each, _Held) else each

        with autocast_to(self.autocast, products[0].device):
            for step in self.steps:
                arguments, keywords = tree_map(value, step.arguments)
                made[step.result] = step.function(*arguments, **keywords)
        return made[self.logits]


def autocast_type(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager:
    """Autocast to this type, or no autocast. Without its cache, which may hold casts that have no gradient."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class Recording(TorchFunctionMode):
    """Notes the calls from the start of the output layer to the end of `watching`."""

    def __init__(self, width: int, *, copies_weights: bool = False) -> None:
        """`copies_weights` is for a sharded model, which frees a layer's weights when the layer returns."""
        super().__init__()
        self.recipe, self.tensors = Recipe(width), list[Tensor]()
        self._copies_weights, self._differentiating = copies_weights, torch.is_grad_enabled()
        self._rows: torch.Size | None = None
        # By `id`. Each tensor is kept, so that no other gets its id.
        self._made: dict[int, tuple[_Made, Tensor]] = {}
        self._count, self._followed = 0, True
        self._zero_3 = None if inspect.isbuiltin(functional.linear) else _Zero3Linear()

    @contextmanager
    def watching(self, head: nn.Module, *, whole: bool) -> Iterator[None]:
        """Record the head's call and what follows it. With `whole`, the head is one product, and is not looked into."""
        inputs: list[Tensor] = []

        def start(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            self._rows = arguments[0].shape[:-1]
            stack.enter_context(self)

        def shorten(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            inputs.append(arguments[0])
            return (arguments[0][:, :1],)

        def note_head(module: nn.Module, arguments: object, stand_in: Tensor) -> None:
            self._note_product(stand_in, inputs.pop(), [w for w in head.parameters() if w.requires_grad], head)
            stack.enter_context(self)

        with ExitStack() as stack:
            if whole:
                stack.enter_context(head.register_forward_pre_hook(shorten, prepend=True))
                stack.enter_context(head.register_forward_hook(note_head))
            else:
                stack.enter_context(head.register_forward_pre_hook(start))
                for layer in head.modules() if self._zero_3 is not None else ():
                    stack.enter_context(layer.register_forward_hook(self._note_zero_3_product, prepend=True))
            yield

    def leads_to(self, logits: Tensor) -> bool:
        """End the recipe at the stand-in that the model returned as its logits, if every call was followed there."""
        if self._zero_3 is not None and self._zero_3.skipped:
            return False
        if not self._followed or id(logits) not in self._made or logits.shape[:-1] != (1, 1):
            return False
        last, steps = self._made[id(logits)][0], self.recipe.steps
        # The loss needs no upcast, such as Accelerate makes of all outputs.
        while steps and steps[-1].copies and steps[-1].result == last:
            last = steps.pop().arguments[0][0]
        self.recipe.logits = last
        return True

    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, keywords = getattr(function, "__name__", ""), dict(kwargs or {})
        # Within an autograd.Function, whose backward pass is its own.
        enclosed = self._differentiating and not torch.is_grad_enabled()
        if not any(id(each) in self._made for each in tree_leaves((args, keywords))):
            if name == "linear" and not enclosed and self._is_product(*args, **keywords):
                return self._linear(*args, **keywords)
            if self._zero_3 is not None and not torch.is_grad_enabled():
                return self._zero_3.call(function, args, keywords, self._is_product)
            return function(*args, **keywords)
        result = function(*args, **keywords)
        if isinstance(result, Tensor) or name == "__setitem__":
            # Sharding's wrappers pass tensors through Functions that detach them.
            copies = id(args[0] if args else None) in self._made and (
                name in _COPIES or (name == "detach" and not torch.is_grad_enabled())
            )
            copies = copies and torch.promote_types(args[0].dtype, result.dtype) == result.dtype
            if copies and enclosed:
                function, args, keywords = Tensor.to, (args[0], result.dtype), {}
            arguments = tree_map(self._reference, (args, keywords))
            self.recipe.steps.append(_Step(self._number(result), function, arguments, copies))
            self._followed &= copies or not enclosed
        elif name in _READS or any(isinstance(each, Tensor) for each in tree_leaves(result)):
            self._followed = False
        return result

    def _is_product(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        plain = type(input) is Tensor and type(weight) in (Tensor, nn.Parameter)
        return plain and input.shape[:-1] == self._rows and weight.shape[:-1] == (self.recipe.width,)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weights = [weight] if bias is None else [weight, bias]
        dtype = input.dtype if input.dtype == torch.float64 else autocast_type(input.device) or input.dtype
        stand_in = _StandIn.apply(self.recipe.width, dtype, input, *weights)
        self._note_product(stand_in, input, [each.clone() if self._copies_weights else each for each in weights])
        return stand_in

    def _note_zero_3_product(self, layer: nn.Module, arguments: object, result: object) -> Tensor | None:
        skipped = self._zero_3 and self._zero_3.skipped.pop(id(result), None)
        return self._linear(*skipped[1:]) if skipped else None

    def _note_product(
        self, stand_in: Tensor, rows: Tensor, weights: Sequence[Tensor], layer: nn.Module | None = None
    ) -> None:
        first, self.recipe.autocast = len(self.tensors), autocast_type(rows.device)
        self.tensors += [rows, *weights]
        places = tuple(range(first + 1, len(self.tensors)))
        self.recipe.products.append(Product(self._number(stand_in), stand_in.dtype, first, places, layer))

    def _number(self, result: Tensor | None) -> _Made:
        made, self._count = _Made(self._count), self._count + 1
        if result is not None:
            self._made[id(result)] = made, result
        return made

    def _reference(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._made:
            return self._made[id(value)][0]
        self.recipe.constants.append(len(self.tensors))
        self.tensors.append(value.clone() if self._copies_weights else value)
        return _Held(len(self.tensors) - 1)


class _Zero3Linear:
    """ZeRO-3 replaces torch's `linear` with a Function, of which a mode sees only `input.matmul(weight.t()) += bias`.

    That product is skipped here, and is noted when its layer returns.
    """

    def __init__(self) -> None:
        # The latest transpose, and its weight.
        self._transposed: tuple[Any, Any] = None, None
        # By the id of what was returned in a product's place: that, the input, the weight and any bias.
        self.skipped: dict[int, list[Tensor]] = {}

    def call(
        self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], is_product: Callable[..., bool]
    ) -> Any:
        name, (transposed, weight) = getattr(function, "__name__", ""), self._transposed
        if name == "matmul" and args[-1] is transposed and is_product(args[0], weight):
            placeholder = args[0].new_zeros(1, 1, len(weight))
            self.skipped[id(placeholder)] = [placeholder, args[0], weight]
            return placeholder
        if name == "add_" and id(args[0]) in self.skipped:
            self.skipped[id(args[0])].append(args[1])
            return args[0]
        result = function(*args, **keywords)
        if name == "t":
            self._transposed = result, args[0]
        return result


class _StandIn(torch.autograd.Function):
    """Zeros that are tied to a product's inputs, but give them no gradient.

    FSDP and ZeRO-3 start a layer's backward pass when its output gets a gradient. The tie makes the real gradients of
    the layer's input and weights wait for that.
    """

    @staticmethod
    def forward(context: Any, width: int, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros((1, 1, width), dtype=dtype)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
