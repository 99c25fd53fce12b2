"""The cross entropy and its gradient, a few cells at a time.

A *tile* is as many cells as make an efficient matrix product. A *block* is the part of a tile that is cast to float32
at once. Nothing that is as wide as the vocabulary outlives its tile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import IGNORE
from nemo_sft.modeling.recording import Product, Recipe, autocast_to
from nemo_sft.modeling.terms import LossTerms, send

_TILE_BYTES = 2**28
_TILE_BYTES_ON_CPU = 2**27
_BLOCK_LOGITS = 2**24
# Few enough to stay in the cache. Larger blocks would also come fresh from the operating system each time.
_BLOCK_LOGITS_ON_CPU = 2**19
# Whether a GPU can add a product of half-precision matrices to a float32 one, with no matrix between.
_ADDS_TO_FLOAT32 = "dtype_out" in torch.ops.aten.addmm.overloads()


class Scores(NamedTuple):
    """How a model did on each of some loss terms. The tensors are on the logits' device, and have no gradient."""

    terms: LossTerms
    # Unweighted.
    losses: Tensor
    # Whether the target is the argmax of its cell's logits.
    correct: Tensor


# It is given the scores as a by-product of the loss.
Observer = Callable[[Scores], None]


class DeferredLogits(NamedTuple):
    """The logits of some cells, as the way to make them."""

    recipe: Recipe
    tensors: Sequence[Tensor]
    # What the model returned in their place, of shape [1, 1, vocabulary].
    stand_in: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensors[self.recipe.products[0].rows].shape[1], self.stand_in.shape[-1]

    def made(self, cells_at_once: int) -> Tensor:
        """All the logits, for comparison with the model's own."""
        products = [_tiler(self.recipe, each, self.tensors, cells_at_once) for each in self.recipe.products]
        tiles = [slice(first, first + cells_at_once) for first in range(0, self.shape[0], cells_at_once)]
        parts = (self.recipe.finish([each.forward(tile)[None] for each in products], self.tensors) for tile in tiles)
        return torch.cat([part[0].clone() for part in parts])


@torch.compiler.disable  # Every batch divides its terms otherwise, and each would be compiled afresh.
def summed_cross_entropy(
    logits: Tensor | DeferredLogits,
    terms: LossTerms,
    label_smoothing: float = 0.0,
    compact: Tensor | None = None,
    observer: Observer | None = None,
) -> Tensor:
    """The sum of weight x loss. Arguments are those of `term_losses`."""
    if isinstance(logits, DeferredLogits):
        return _tiled(logits, terms, label_smoothing, observer, summed=True)
    losses = term_losses(logits, terms, label_smoothing, compact, observer)
    return (losses if terms.weights is None else losses * send(terms.weights, losses.device)).sum()


@torch.compiler.disable
def term_losses(
    logits: Tensor | DeferredLogits,
    terms: LossTerms,
    label_smoothing: float = 0.0,
    compact: Tensor | None = None,
    observer: Observer | None = None,
) -> Tensor:
    """Each term's loss, unweighted. `logits` has one row a cell.

    `compact` holds the logits' values in a narrower type, and is kept for the backward pass in their place.
    """
    if isinstance(logits, DeferredLogits):
        return _tiled(logits, terms, label_smoothing, observer, summed=False)
    _require_in_range(terms, *logits.shape)
    return _TermLosses.apply(logits, compact, terms, label_smoothing, observer)


def _require_in_range(terms: LossTerms, cells: int, vocabulary: int) -> None:
    if ((terms.cells < 0) | (terms.cells >= cells)).any():
        raise ValueError(f"A loss term lies outside the {cells} cells that have logits.")
    # Such an id would pick a logit of another cell.
    if len(strays := terms.targets[(terms.targets < 0) | (terms.targets >= vocabulary)]):
        raise SFTDataError(
            f"This batch has the label {int(strays[0])}, but the model predicts ids from 0 to {vocabulary - 1}. "
            f"Use the model's own tokenizer, or call model.resize_token_embeddings. Untrained labels must be {IGNORE}."
        )


class _Blocks:
    """The cross entropy of each block of cells in turn. `upstream`, if given, is the gradient of each term's loss."""

    def __init__(
        self,
        shape: Sequence[int],
        like: Tensor,
        terms: LossTerms,
        smoothing: float,
        upstream: Tensor | None,
        observer: Observer | None = None,
    ) -> None:
        (cells, vocabulary), self._smoothing, self._upstream = shape, smoothing, upstream
        self.size = min(max((_BLOCK_LOGITS_ON_CPU if like.is_cpu else _BLOCK_LOGITS) // vocabulary, 1), cells or 1)
        self.losses = like.new_empty(len(terms), dtype=torch.promote_types(like.dtype, torch.float32))
        starts = torch.arange(0, cells + self.size, self.size, device="cpu")
        self._bounds = torch.searchsorted(terms.cells, starts).tolist()
        # Each term's row in its block, and its place in the flattened block.
        rows = terms.cells % self.size
        self._rows, self._places = send(torch.stack([rows, rows * vocabulary + terms.targets]), like.device)
        self._terms, self._vocabulary, self._observer = terms, vocabulary, observer
        # For an observer: the likeliest token of each term's cell.
        self._guesses = None if observer is None else torch.empty_like(self._rows)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each block's cells, and its terms."""
        for index, (first, end) in enumerate(pairwise(self._bounds)):
            yield slice(index * self.size, (index + 1) * self.size), slice(first, end)

    def score(self, logits: Tensor, own: slice) -> Tensor | None:
        """Fill in the losses of a block's terms. Given `upstream`, return the gradient of its logits."""
        rows, places, smoothing = self._rows[own], self._places[own], self._smoothing
        part = logits.to(self.losses.device).log_softmax(-1, dtype=self.losses.dtype)
        self.losses[own] = part.view(-1).gather(0, places) * (smoothing - 1)
        if smoothing:
            self.losses[own] -= smoothing * part.mean(-1).gather(0, rows)
        if self._guesses is not None:
            self._guesses[own] = _argmax(part).gather(0, rows)
        if self._upstream is None:
            return None
        part.exp_()
        if smoothing:
            part -= smoothing / part.shape[1]
        part *= part.new_zeros(len(part)).scatter_add_(0, rows, self._upstream[own])[:, None]
        part.view(-1).scatter_add_(0, places, self._upstream[own] * (smoothing - 1))
        return part

    def finish(self) -> Tensor:
        """Each term's loss, once all blocks are scored. The observer is told the scores."""
        if self._observer is not None:
            self._observer(Scores(self._terms, self.losses.detach(), self._guesses == self._places % self._vocabulary))
        return self.losses


def _argmax(rows: Tensor) -> Tensor:
    """On a processor, torch's own is not vectorised, and takes longer than the softmax."""
    return torch.from_numpy(rows.numpy().argmax(-1)) if rows.is_cpu else rows.argmax(-1)


class _TermLosses(torch.autograd.Function):
    """Autograd would keep every block's log-probabilities. This keeps the logits, and computes those again."""

    @staticmethod
    def forward(
        context: Any,
        logits: Tensor,
        compact: Tensor | None,
        terms: LossTerms,
        smoothing: float,
        observer: Observer | None,
    ) -> Tensor:
        context.save_for_backward(logits if compact is None else compact)
        context.terms, context.smoothing, context.dtype = terms, smoothing, logits.dtype
        blocks = _Blocks(logits.shape, logits, terms, smoothing, None, observer)
        for cells, own in blocks:
            blocks.score(logits[cells], own)
        return blocks.finish()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        (logits,) = context.saved_tensors
        gradient = torch.empty_like(logits, dtype=context.dtype)
        blocks = _Blocks(logits.shape, logits, context.terms, context.smoothing, upstream)
        for cells, own in blocks:
            gradient[cells] = cast(Tensor, blocks.score(logits[cells], own))
        return gradient, None, None, None, None


class _Job(NamedTuple):
    recipe: Recipe
    shape: tuple[int, int]
    terms: LossTerms
    smoothing: float
    # Each term's weight if the losses are summed, else None.
    weights: Tensor | None
    # Whether the gradients are made along with the losses.
    in_one_pass: bool


def _tiled(
    logits: DeferredLogits, terms: LossTerms, smoothing: float, observer: Observer | None, *, summed: bool
) -> Tensor:
    _require_in_range(terms, *logits.shape)
    recipe, weights = logits.recipe, None
    if summed:
        weights = torch.ones(len(terms), device="cpu") if terms.weights is None else terms.weights
        weights = send(weights, logits.tensors[0].device).to(torch.promote_types(logits.stand_in.dtype, torch.float32))
    # A sum's gradient is known but for one factor. In float16 that is the loss scale, without which it would underflow.
    early = summed and torch.is_grad_enabled() and all(each.dtype != torch.float16 for each in recipe.products)
    job = _Job(recipe, logits.shape, terms, smoothing, weights, early)
    return _TiledLosses.apply(job, observer, logits.stand_in, *logits.tensors)


class _TiledLosses(torch.autograd.Function):
    """Keeps the gradients if it could make them with the losses. Otherwise the backward pass makes each tile again."""

    @staticmethod
    def forward(context: Any, job: _Job, observer: Observer | None, stand_in: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        context.job, context.zeros = job, torch.zeros_like(stand_in)
        # A layer that is called again must drop out the same numbers.
        context.random = _random_state(tensors[0].device)
        early = job.in_one_pass and any(context.needs_input_grad)
        losses, gradients = _sweep(job, tensors, job.weights if early else None, observer)
        context.gradients = gradients if early else None
        return losses if job.weights is None else (losses * job.weights).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, so they serve once.
        job, gradients, context.gradients = context.job, context.gradients, None
        if gradients is not None:
            scaled = [None if each is None else each.mul_(upstream.to(each.device)) for each in gradients]
            return None, None, context.zeros, *scaled
        with _drawing_from(context.random, upstream.device):
            _, gradients = _sweep(
                job, context.saved_tensors, upstream if job.weights is None else upstream * job.weights
            )
        return None, None, context.zeros, *gradients


def _generator_of(device: torch.device) -> tuple[Any, list[torch.device]]:
    """The module that holds a device's random state, and the arguments that name the device to it."""
    return (torch, []) if device.type in ("cpu", "meta") else (torch.get_device_module(device), [device])


def _random_state(device: torch.device) -> Tensor:
    module, named = _generator_of(device)
    return module.get_rng_state(*named)


@contextmanager
def _drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    (module, named), current = _generator_of(device), _random_state(device)
    module.set_rng_state(state, *named)
    try:
        yield
    finally:
        module.set_rng_state(current, *named)


def _sweep(
    job: _Job, tensors: Sequence[Tensor], upstream: Tensor | None, observer: Observer | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Each term's loss and, given `upstream`, the gradient of each tensor that requires one."""
    recipe, (count, _), device = job.recipe, job.shape, tensors[0].device
    like = tensors[0].new_empty(0, dtype=recipe.products[0].dtype)
    blocks = _Blocks(job.shape, like, job.terms, job.smoothing, upstream, observer)
    # Tiles of equal size, so that the last is no sliver.
    room = _TILE_BYTES_ON_CPU if like.is_cpu else _TILE_BYTES
    tiles = -(-count * recipe.width * sum(each.dtype.itemsize for each in recipe.products) // room)
    blocks_a_tile = -(-count // (tiles * blocks.size))
    size, remaining = blocks_a_tile * blocks.size, iter(blocks)

    gradients = _Gradients(len(tensors))
    trained = [place for place in recipe.constants if tensors[place].requires_grad]
    leaves = [each.detach().requires_grad_() if place in trained else each for place, each in enumerate(tensors)]
    with autocast_to(None, device):
        tilers = [_tiler(recipe, each, tensors, min(size, count), upstream is not None) for each in recipe.products]
        for start in range(0, count, size):
            tile = slice(start, start + size)
            # Each block of these is overwritten with its gradient.
            products = [each.forward(tile) for each in tilers]
            for cells, own in islice(remaining, blocks_a_tile):
                parts = [each[None, cells.start - start : cells.stop - start] for each in products]
                with torch.set_grad_enabled(upstream is not None and bool(recipe.steps)):
                    inputs = [each.detach().requires_grad_(torch.is_grad_enabled()) for each in parts]
                    logits = recipe.finish(inputs, leaves)
                if (gradient := blocks.score(logits[0], own)) is None:
                    continue
                found: Sequence[Tensor] = [gradient]
                if recipe.steps:
                    inputs += [leaves[place] for place in trained]
                    found = torch.autograd.grad(logits, inputs, gradient[None].to(logits), materialize_grads=True)
                for part, each in zip(parts, found, strict=False):
                    part.copy_(each)
                for place, each in zip(trained, found[len(parts) :], strict=True):
                    gradients.add(place, each)
            if upstream is not None:
                for tiler, product in zip(tilers, products, strict=True):
                    tiler.backward(tile, product, gradients)
    return blocks.finish(), gradients.sums


class _Gradients:
    """The gradients of a recording's tensors. Tiles are added up in at least float32."""

    def __init__(self, count: int) -> None:
        self.sums: list[Tensor | None] = [None] * count

    def add(self, place: int, part: Tensor) -> None:
        total = self.sums[place]
        wide = torch.promote_types(part.dtype, torch.float32)
        self.sums[place] = part.to(wide, copy=True) if total is None else total.add_(part)

    def add_product(self, place: int, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, which is as large as the output layer, with no temporary where that can be avoided."""
        if (total := self.sums[place]) is None:
            self.sums[place] = (left @ right).to(torch.promote_types(left.dtype, torch.float32))
        elif total.dtype == left.dtype:
            total.addmm_(left, right)
        elif total.is_cuda and _ADDS_TO_FLOAT32:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total.add_(left @ right)

    def set_rows(self, place: int, rows: Tensor, tile: slice, part: Tensor) -> None:
        if (total := self.sums[place]) is None:
            total = self.sums[place] = torch.empty_like(rows, dtype=torch.promote_types(rows.dtype, torch.float32))
        total[:, tile] = part


class _LinearTiler:
    """Makes a plain product's tiles, all in the same memory."""

    def __init__(self, product: Product, tensors: Sequence[Tensor], size: int) -> None:
        self._product, self._tensors = product, tensors
        self._rows = tensors[product.rows].detach()[0].to(product.dtype)
        self._weight, *self._bias = (tensors[place].detach().to(product.dtype) for place in product.weights)
        self._tile = self._rows.new_empty(size, len(self._weight))

    def forward(self, tile: slice) -> Tensor:
        rows = self._rows[tile]
        if self._bias:
            return torch.addmm(self._bias[0], rows, self._weight.T, out=self._tile[: len(rows)])
        return torch.mm(rows, self._weight.T, out=self._tile[: len(rows)])

    def backward(self, tile: slice, upstream: Tensor, gradients: _Gradients) -> None:
        tensors, rows, (weight, *bias) = self._tensors, self._product.rows, self._product.weights
        if tensors[rows].requires_grad:
            gradients.set_rows(rows, tensors[rows], tile, upstream @ self._weight)
        if tensors[weight].requires_grad:
            gradients.add_product(weight, upstream.T, self._rows[tile])
        if bias and tensors[bias[0]].requires_grad:
            gradients.add(bias[0], upstream.sum(0))


class _LayerTiler:
    """Makes tiles by calling an output layer that is quantised, split between ranks, or otherwise its own."""

    def __init__(
        self,
        layer: torch.nn.Module,
        product: Product,
        tensors: Sequence[Tensor],
        autocast: torch.dtype | None,
        gradients: bool,
    ) -> None:
        self._layer, self._product, self._tensors = layer, product, tensors
        self._autocast, self._differentiates = autocast, gradients

    def forward(self, tile: slice) -> Tensor:
        self._rows = self._tensors[self._product.rows].detach()[:, tile].requires_grad_(self._differentiates)
        with torch.set_grad_enabled(self._differentiates), autocast_to(self._autocast, self._rows.device):
            self._result = self._layer(self._rows)
        return self._result.detach()[0].clone()

    def backward(self, tile: slice, upstream: Tensor, gradients: _Gradients) -> None:
        rows, weights = self._product.rows, self._product.weights
        inputs = [self._rows, *(each for each in self._layer.parameters() if each.requires_grad)]
        of_rows, *others = torch.autograd.grad(self._result, inputs, upstream[None], allow_unused=True)
        gradients.set_rows(rows, self._tensors[rows], tile, of_rows)
        for place, each in zip(weights, others, strict=True):
            if each is not None:
                gradients.add(place, each)


def _tiler(
    recipe: Recipe, product: Product, tensors: Sequence[Tensor], size: int, gradients: bool = False
) -> _LinearTiler | _LayerTiler:
    if product.layer is None:
        return _LinearTiler(product, tensors, size)
    return _LayerTiler(product.layer, product, tensors, recipe.autocast, gradients)
