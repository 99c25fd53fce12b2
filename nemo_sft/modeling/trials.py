"""Measuring whether a model gives each example of a pack, a tree or a padded batch what the example gets alone.

Each form has two trials. The short one has a few dozen tokens, and goes by the logits. The long one finds what acts
only further in: compression, pooling and selection by blocks, and experts' capacity. It has a few hundred tokens, so it
runs only one layer of each kind, and goes by what the parts of those layers give.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_sft.batching.layouts import Batch
from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.attention import known_boundaries
from nemo_sft.modeling.limits import FormName, config_of, length_limits
from nemo_sft.modeling.models import is_flat_or_partitioned
from nemo_sft.modeling.pieces import Piece
from nemo_sft.modeling.probing import (
    Probe,
    fewer_layers,
    has_sharding_hooks,
    is_about_the_model,
    layer_lists,
    probing,
    relative_error,
)
from nemo_sft.modeling.terms import model_inputs
from nemo_sft.modeling.towers import language_model

_Rows = Sequence[Sequence[Tensor]]
# Shares of a token's logits that rounding alone does not reach.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1
_UNKNOWN_NOISE = 1.0
# The cells of a long trial's row. Its watched example is longer than a block of 128, and crosses one of 256.
_LONG = 320
_SHORT = 16
_LEAK = "a sequence's logits depend on the other sequences in its pack"


class CannotTry(Exception):
    """The model cannot be run here, even on one example alone: its weights are absent, or it needs another device."""


@contextmanager
def quick_trials(model: nn.Module) -> Iterator[None]:
    """Let all the trials that are made meanwhile run one layer of each kind. Raises `CannotTry` if none can be made."""
    with probing(model) as probe, fewer_layers(probe):
        _require_runnable(probe)
        yield


def pack_fault(model: nn.Module, batch_keys: Collection[str] | None = None, *, one_row: bool = True) -> str | None:
    """What is wrong with the model's packs, if anything. They hold `batch_keys`, as another collator's may.

    A model that takes only one packed row says so itself, which is no silent fault. It passes if `one_row` will do.
    """
    with probing(model, LayerProbe) as probe:
        probe.batch_keys = batch_keys
        before, watched, after, other = (probe.tokens(length) for length in (6, 7, 3, 14))
        alone, row = _alone(probe, watched), [before, watched, after]
        try:
            # With nothing before it, a sequence should differ from its solo run by rounding only.
            leading = probe.packed([[watched, before, after]])[0, : len(watched)]
        except Exception as error:
            return failure(error, "a packed batch")
        noise = relative_error(leading, alone).median().item()
        if fault := _find_fault(probe, [row], alone, noise, watched=1):
            return fault
        # Some kernels find the boundaries in a batch's first row only. This one ends in padding, as packs do.
        rows: _Rows = [other.split([5, 9]), row]
        try:
            probe.packed(rows)
        except Exception as error:
            if (fault := failure(error, "a batch of several packs")) and not one_row:
                return fault
        else:
            if fault := _find_fault(probe, rows, alone, noise, watched=1):
                return f"{fault}, in batches of several rows"
        return _long_trial(probe, "packs", _long_pack_fault)


def tree_fault(model: nn.Module) -> str | None:
    """What is wrong with the trees of a model that has packed attention, if anything."""
    with probing(model, _Trees) as probe:
        try:
            trunk, first, second, *_ = row = [probe.tokens(length) for length in (5, 9, 7, 3, 4)]
            # Nothing lies between the trunk and its first branch, so these should differ by rounding only.
            leading = _alone(probe, torch.cat([trunk, first]))
            noise = relative_error(probe.packed([row])[0, : len(leading)], leading).median().item()
            alone = _alone(probe, torch.cat([trunk, second]))[len(trunk) :]
            fault = _find_fault(probe, [row], alone, noise, watched=2, ancestors=1)
        except Exception as error:
            return failure(error, "a tree")
        return fault or _long_trial(probe, "trees", _long_tree_fault)


def piece_fault(model: nn.Module, ranks: int) -> str | None:
    """What is wrong once `ranks` ranks share each row of a model that is exact in trees. Every rank must call."""
    with probing(model, LayerProbe) as probe, fewer_layers(probe), probe.watching_layers():
        # A tree that reaches every piece. Those are short, so that most cells would miss a state from the piece before.
        trunk, first, second = (probe.tokens(length) for length in (ranks + 1, ranks, ranks - 1))
        depths = torch.cat([torch.arange(2 * ranks + 1), torch.arange(ranks + 1, 2 * ranks)]).cpu()[None]
        paths = [probe.alone(torch.cat([trunk, branch])) for branch in (first, second)]
        alone, piece = torch.cat([paths[0], paths[1][len(trunk) :]]), Piece(depths, ranks, probe.device)
        batch = piece.batch({"tree_ids": torch.cat([trunk, first, second])[None], "tree_depths": depths})
        try:
            with piece.running(), known_boundaries(batch):
                moved = logits_moved(probe, probe.logits(model_inputs(batch))[0], piece.own(alone[None])[0])
            fault = None if moved is None else f"cutting a row into pieces moves its logits by {moved:.1%}"
        except Exception as error:
            fault = failure(error, "a piece of a row")
    faults: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(faults, fault)
    return next(filter(None, faults), None)


def padding_fault(model: nn.Module) -> str | None:
    """What is wrong with the model's padded batches, if anything. Raises `PackingLeakError` if it is not causal."""
    with probing(model, _PaddedRows) as probe, fewer_layers(probe):
        _require_runnable(probe)
        with probe.watching_layers():
            fault = _padded_rows_fault(probe, _SHORT)
        return fault or _long_trial(probe, "padded rows", _padded_rows_fault)


def require_causal(model: nn.Module) -> None:
    """Raise `PackingLeakError` if a token's logits depend on later tokens."""
    with probing(model, _PaddedRows) as probe, fewer_layers(probe), probe.watching_layers():
        _require_causal(probe, probe.tokens(_SHORT // 2))


def _require_runnable(probe: Probe) -> None:
    if any(weight.is_meta for weight in probe.embedding.parameters()) and not hasattr(probe.embedding, "_hf_hook"):
        raise CannotTry("its weights are on the meta device")
    try:
        probe.alone(probe.tokens(_SHORT // 2))
    except Exception as error:
        raise CannotTry(f"it fails on one example ({type(error).__name__}: {error})") from error


def failure(error: Exception, batch: str) -> str:
    if not is_about_the_model(error):
        raise error
    return f"it fails on {batch} ({type(error).__name__}: {error})"


def _alone(probe: Probe, sequence: Tensor) -> Tensor:
    logits = probe.alone(sequence)
    if not logits.amax(-1).isfinite().all():
        raise ValueError("Isolation cannot be measured: the model's logits are not finite. Check its weights.")
    return logits


# The forms


class LayerProbe(Probe):
    """A probe of packs, which can look at the layers' outputs in place of the logits."""

    _watching = False

    @property
    def has_gradients(self) -> bool:
        """FSDP1 and ZeRO-3 gather weights for the trainer's backward pass only, and FSDP2 for a whole layer's."""
        if self._watching and has_sharding_hooks(self.model):
            return False
        return not is_flat_or_partitioned(self.model)

    @contextmanager
    def watching_layers(self) -> Iterator[None]:
        """Let `logits` give the outputs of the layers' parts in their place, as [rows, cells, parts, size].

        A fault is whole in the part where it enters, however little of it reaches the logits.
        """
        self._watching = True
        try:
            yield
        finally:
            self._watching = False

    def logits(self, batch: Batch) -> Tensor:
        if not self._watching:
            return super().logits(batch)
        shape, found = (*batch["input_ids"].shape, getattr(config_of(self.model), "hidden_size", None)), []

        def watch(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output := _first(output), Tensor) and output.shape == shape:
                found.append(output.to(self.device, torch.float32, copy=True))

        def starve(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """The output layer may cost more than all the layers that are run."""
            return (inputs[0][..., :1, :],) if found and len(inputs) == 1 else inputs

        with ExitStack() as hooks:
            lists = layer_lists(language_model(self.model) or self.model)  # A tower's outputs may have that shape too.
            for layer in (layer for layers in lists for layer in layers):
                for part in getattr(layer, "_fsdp_wrapped_module", layer).children():
                    hooks.enter_context(part.register_forward_hook(watch))
            if (head := getattr(self.model, "get_output_embeddings", lambda: None)()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(starve))
            logits = super().logits(batch)
        return torch.stack(found, 2) if found else logits


class _Trees(LayerProbe):
    def packed(self, rows: _Rows) -> Tensor:
        """The row is a trunk, its first and second branch, a branch of the second, and another tree."""
        (runs,), trunk = rows, len(rows[0][0])
        first_depths = (0, trunk, trunk, trunk + 2, 0)
        depths = [torch.arange(len(run), device="cpu") + depth for run, depth in zip(runs, first_depths, strict=True)]
        batch = {"tree_ids": torch.cat([*runs])[None], "tree_depths": torch.cat(depths)[None]}
        with known_boundaries(batch):
            return self.logits(model_inputs(batch))


class _PaddedRows(LayerProbe):
    def packed(self, rows: _Rows) -> Tensor:
        """Each row is one sequence, in pieces."""
        sequences = [torch.cat([*row]) for row in rows]
        ids = pad_sequence(sequences, batch_first=True)
        mask = pad_sequence([torch.ones_like(each) for each in sequences], batch_first=True)
        return self.logits({"input_ids": ids, "attention_mask": mask, "use_cache": False})


def _padded_rows_fault(probe: _PaddedRows, width: int) -> str | None:
    _require_causal(probe, watched := probe.tokens(width * 5 // 8 + 1))
    try:
        together = probe.packed([[probe.tokens(width)], [watched]])[1, : len(watched)]
    except Exception as error:
        return failure(error, "a padded batch")
    moved = logits_moved(probe, together, probe.alone(watched))
    return None if moved is None else f"padding and the other rows of a batch move a sequence's logits by {moved:.1%}"


def _require_causal(probe: _PaddedRows, sequence: Tensor) -> None:
    """Both signs must show. Scan kernels need not give gradients of exactly zero, and FP8 rounds by a whole tensor."""
    start, end = sequence.tensor_split([len(sequence) // 3])
    rows, others = [[start, end]], [[start, probe.tokens(len(end))]]
    # Other outputs may hold a score for each key, before any mask.
    size = getattr(config_of(probe.model), "hidden_size", None)
    watched = (0, slice(len(start)))
    if not _change_neighbours(probe, rows, others, watched, size)[1]:
        return
    if (measured := _follow_gradients(probe, rows, watched, shared=0)) is None or measured[1]:
        raise PackingLeakError(
            f"This {type(probe.model).__name__} cannot be trained to predict the next token: a token's logits depend "
            "on the tokens after it, so it would see its own targets.\nLoad it as a decoder, for example with "
            "is_decoder=True or is_causal=True, or use a causal model."
        )


# The long trial


def _long_trial(probe: Any, form: FormName, find_fault: Callable[[Any, int], str | None]) -> str | None:
    """Its size goes by the model alone, so that all ranks run the same, and the verdict holds for any batch."""
    if (width := _long_width(probe.model, form)) < 2 * _SHORT:
        return None
    with fewer_layers(probe), probe.watching_layers():
        try:
            fault = find_fault(probe, width)
        except PackingLeakError:
            raise
        except Exception as error:
            fault = failure(error, "a long row")
        if fault is None:
            return None
        try:
            probe.alone(probe.tokens(width))
        except Exception as error:
            if not is_about_the_model(error):
                raise
            return None  # The model takes no row this long, and will say so itself if it gets one.
    return f"{fault}, in rows of {width} tokens"


def _long_width(model: nn.Module, form: FormName) -> int:
    """Within the model's limits, and within any table of positions: on a GPU, a look beyond that ends the process."""
    if (config := config_of(model)) is None:
        return 0
    names = () if compat.rotary_settings(config) else ("max_position_embeddings", "max_target_positions", "max_seq_len")
    # Some tables keep their first entries for padding.
    tables = [size - 2 for name in names if (size := getattr(config, name, None) or 0) > 0]
    return min([_LONG, *tables, *(limit.tokens for limit in length_limits(model, form))])


def _long_pack_fault(probe: LayerProbe, width: int) -> str | None:
    row = probe.tokens(width).tensor_split([width // 3 | 1, width - 5])
    with _BestOnly():
        return _find_fault(probe, [row], probe.alone(row[1]), _UNKNOWN_NOISE, watched=1)


def _long_tree_fault(probe: _Trees, width: int) -> str | None:
    trunk, _, second, *_ = row = probe.tokens(width).tensor_split([width // 6, width // 2 + 1, width - 5, width - 2])
    with _BestOnly():
        alone = probe.alone(torch.cat([trunk, second]))[len(trunk) :]
        return _find_fault(probe, [row], alone, _UNKNOWN_NOISE, watched=2, ancestors=1)


class _BestOnly(TorchFunctionMode):
    """Makes each token's choice among keys take only the best one, in every place of the result.

    Sparse attention keeps some 2,000 keys, so in a trial it would keep all, and a wrong choice could not show.
    """

    _RANKINGS = (torch.topk, Tensor.topk, torch.sort, Tensor.sort)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in self._RANKINGS or not args or (scores := args[0]).ndim < 3 or not result[0].numel():
            return result
        descending = (kwargs or {}).get("largest" if func.__name__ == "topk" else "descending", func.__name__ == "topk")
        if not descending or (kwargs or {}).get("dim", -1) not in (-1, scores.ndim - 1) or len(args) > 2:
            return result
        best = scores.argmax(-1, keepdim=True).expand_as(result[1]).contiguous()
        return type(result)((scores.gather(-1, best), best))


# Measures


def _find_fault(
    probe: LayerProbe, rows: _Rows, alone: Tensor, noise: float, watched: int, ancestors: int = 0
) -> str | None:
    """What is wrong with the last row's sequence number `watched`, which should see that row's first `ancestors`."""
    starts = [0, *accumulate(map(len, rows[-1]))]
    cells = (-1, slice(starts[watched], starts[watched + 1]))
    if (measured := _follow_gradients(probe, rows, cells, starts[ancestors])) is None:
        others = [[probe.tokens(len(sequence)) for sequence in row] for row in rows]
        for kept in (*range(ancestors), watched):
            others[-1][kept] = rows[-1][kept]
        measured = _change_neighbours(probe, rows, others, cells)
    logits, leaks = measured
    if leaks:
        return _LEAK
    # Gradients do not show ignored positions, nor a path that cannot be differentiated.
    moved = logits_moved(probe, logits, alone, noise)
    return None if moved is None else f"packing a sequence moves its logits by {moved:.1%}"


def logits_moved(probe: Probe, logits: Tensor, reference: Tensor, noise: float = _UNKNOWN_NOISE) -> float | None:
    """How far the logits are from the reference's, if that is more than rounding. `noise` is rounding as measured."""
    if logits.shape != reference.shape:  # The model ran other parts for this batch, so there is nothing to compare.
        return None
    error = relative_error(logits, reference)
    if probe.precise:
        # A part's output may be next to nothing for a few tokens, and is then mostly rounding.
        moved, limit = (error if error.ndim == 1 else error.quantile(0.9, dim=0)).max(), _FLOAT32_TOLERANCE
    else:
        # Rounding can send a token to another expert, so single tokens prove nothing.
        moved, limit = error.median(0).values.max(), _HALF_TOLERANCE + min(4 * noise, 2 * _HALF_TOLERANCE)
    return None if moved <= limit else float(moved)


def _follow_gradients(
    probe: LayerProbe, rows: _Rows, watched: tuple[int, slice], shared: int
) -> tuple[Tensor, bool] | None:
    """The watched logits, and whether any gradient flows from them to another sequence; None if unmeasurable.

    Under isolation it is exactly zero in any precision, and a leak far too weak to move a bf16 logit still shows.
    """
    if not probe.has_gradients:
        return None
    shape = _shape(rows)
    embeddings: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.shape[:2] != shape:
            return output
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with probe.embedding.register_forward_hook(watch), torch.enable_grad():
        try:
            logits = probe.packed(rows)[watched]
            if not (embeddings and logits.requires_grad):
                return None
            with _Float32Products() if logits.is_cpu and not probe.precise else nullcontext():
                gradients = torch.autograd.grad(logits, embeddings, torch.randn_like(logits), materialize_grads=True)
        except NotImplementedError:  # A kernel with no backward pass on this device.
            return None
    reached = torch.stack(gradients).abs().gt(0).any(0)
    reached[watched] = reached[-1, :shared] = False
    return logits.detach(), bool(reached.any())


class _Float32Products(TorchDispatchMode):
    """On most CPUs, the matrix products of a backward pass are many times slower in half precision."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and args[0].dtype in (torch.bfloat16, torch.float16):
            return func(args[0].float(), args[1].float()).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _change_neighbours(
    probe: Probe, rows: _Rows, others: _Rows, watched: tuple[int, slice], size: int | None = None
) -> tuple[Tensor, bool]:
    """The watched logits, and whether other tokens in the other sequences change what is computed for them.

    The first activation that differs at all decides. A leak changes it outright, however little of that reaches the
    logits. Experts that get other batch sizes change only its rounding.
    """
    found = _activations(probe, rows, watched, size)
    for first, second in zip(found, _activations(probe, others, watched, size), strict=False):
        if not torch.equal(first, second):
            rounding = 4 * torch.finfo(torch.float16 if probe.precise else torch.bfloat16).eps
            return found[-1], bool(((first - second).norm(dim=-1) > rounding * first.norm(dim=-1)).any())
    return found[-1], False


def _activations(probe: Probe, rows: _Rows, watched: tuple[int, slice], size: int | None) -> list[Tensor]:
    """The watched tokens' part of each module's output (of `size`, if given) as computed, and then of the logits."""
    shape, found = _shape(rows), []

    def watch(module: nn.Module, inputs: object, output: object) -> None:
        output = _first(output)
        # A square output may be a convolution's, which has its tokens last.
        if isinstance(output, Tensor) and output.shape[:-1] == shape and output.shape[-1] != shape[1]:
            if size not in (None, output.shape[-1]):
                return
            found.append(output[watched].float().clone())

    with ExitStack() as hooks:
        for module in probe.model.modules():
            hooks.enter_context(module.register_forward_hook(watch))
        logits = probe.packed(rows)
    return [*found, logits[watched]]


def _first(output: object) -> object:
    return output[0] if isinstance(output, tuple) and output else output


def _shape(rows: _Rows) -> tuple[int, int]:
    return len(rows), max(sum(map(len, row)) for row in rows)
