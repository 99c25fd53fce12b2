"""The parts of a multimodal model that text never reaches: its towers, which encode images or sound, and projectors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

# An attribute of a module: the names of its own parameters that `freeze_towers` froze.
_FROZEN = "_nemo_sft_frozen_parameters"
# What wrappers put into the name of a weight.
_WRAPPERS = ("base_model.model.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


class MediaParts(NamedTuple):
    """Parameters by their names in the model, with those of any adapters on them."""

    towers: dict[str, nn.Parameter]
    # These turn a tower's output into embeddings for the language model.
    projectors: dict[str, nn.Parameter]


def media_parts(model: nn.Module) -> MediaParts:
    """The parameters outside the language model and its head. A model of text alone has none.

    A tower is a transformers model of its own, and a projector is any other module beside the language model. Where
    there is no such module, as in Qwen-VL, the projectors are the layers with which a tower ends.
    """
    return _parts(model, *_towers_and_projectors(model, _beside_the_text(model)))


def image_parts(model: nn.Module) -> MediaParts:
    """`media_parts`, without those for sound."""
    return _parts(model, *image_modules(model))


def image_modules(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The towers and the projectors of `image_parts`. A projector may lie within its tower."""
    whole = next(iter(_models_in(model)), model)
    for_sound = {module for name, module in whole.named_modules() if "audio" in name}
    return _towers_and_projectors(model, [module for module in _beside_the_text(model) if module not in for_sound])


def language_model(model: nn.Module) -> nn.Module | None:
    """The part of a multimodal model that reads embeddings. A model of text alone has no such part."""
    whole, *parts = _models_in(model) or [None]
    if whole is None or (text_config := whole.config.get_text_config()) is whole.config:
        return None
    return next((part for part in parts if type(part.config) is type(text_config)), None)


def has_towers(model: nn.Module) -> bool:
    return bool(_beside_the_text(model))


def freeze_towers(model: nn.Module) -> None:
    """Freeze the towers and projectors. Text gives them no gradient: DDP would wait for one, and ZeRO decay them."""
    unused = {id(weight) for part in media_parts(model) for weight in part.values() if weight.requires_grad}
    for module in model.modules():
        if own := {name: weight for name, weight in module.named_parameters(recurse=False) if id(weight) in unused}:
            setattr(module, _FROZEN, {*vars(module).get(_FROZEN, ()), *own})
            for weight in own.values():
                weight.requires_grad_(False)


def thaw(model: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    """Undo `freeze_towers` for these weights. One that was frozen before it stays so."""
    wanted = set(map(id, weights))
    for weight in _frozen_here(model):
        if id(weight) in wanted:
            weight.requires_grad_(True)


@contextmanager
def towers_thawed(model: nn.Module) -> Iterator[None]:
    """Undo `freeze_towers` while an optimiser is made, so that its state has one shape, whether they are frozen or not.

    An optimiser neither moves a parameter that has no gradient, nor keeps any state for it.
    """
    frozen = _frozen_here(model)
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def optimised_parameters(model: nn.Module) -> list[nn.Parameter]:
    with towers_thawed(model):
        return [weight for weight in model.parameters() if weight.requires_grad]


def are_of_text_alone(weight_names: Iterable[str], model: nn.Module) -> bool:
    """Whether saved weights are named as in the language model alone, where `model` is the multimodal whole."""
    if not has_towers(model):
        return False
    paths = {_path(name) for name in _models_in(model)[0].state_dict(keep_vars=True)}
    return any(len(path) == 2 and path[0] == "model" and path not in paths for path in map(_path, weight_names))


def _frozen_here(model: nn.Module) -> list[nn.Parameter]:
    return [
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name in vars(module).get(_FROZEN, ()) and not weight.requires_grad
    ]


def _towers_and_projectors(model: nn.Module, modules: list[nn.Module]) -> tuple[list[nn.Module], list[nn.Module]]:
    towers = [module for module in modules if _models_in(module)]
    projectors = [module for module in modules if module not in towers]
    if towers and not projectors:
        width = getattr(_models_in(model)[0].config.get_text_config(), "hidden_size", 0)
        projectors = [layer for tower in towers for layer in _last_layers(tower, width)]
    return towers, projectors


def _parts(model: nn.Module, towers: list[nn.Module], projectors: list[nn.Module]) -> MediaParts:
    in_projectors = _ids(projectors)
    return MediaParts(_named(model, _ids(towers) - in_projectors), _named(model, in_projectors))


def _path(name: str) -> tuple[str, ...]:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return tuple(name.split(".")[:2])


def _models_in(module: nn.Module) -> list[Any]:
    """The transformers models within `module`, outermost first."""
    return [each for each in module.modules() if isinstance(each, PreTrainedModel)]


def _beside_the_text(model: nn.Module) -> list[nn.Module]:
    """The largest modules with parameters that hold no part of the language model or of its head."""
    if (language := language_model(model)) is None:
        return []
    whole = _models_in(model)[0]
    text = [language, whole.get_output_embeddings()]

    def beside(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if not any(module in text for module in child.modules()):
                yield child
            elif child not in text:
                yield from beside(child)

    return [module for module in beside(whole) if _ids([module]) - _ids(filter(None, text))]


def _last_layers(tower: nn.Module, width: int) -> list[nn.Module]:
    """The modules behind a tower's stack of blocks that give out the language model's `width`."""
    children = list(_models_in(tower)[0].children())
    stack = max(range(len(children)), key=lambda index: len(list(children[index].modules())), default=0)
    return [
        child
        for child in children[stack + 1 :]
        if any(getattr(layer, "out_features", None) == width for layer in child.modules())
    ]


def _ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(weight) for module in modules for weight in module.parameters()}


def _named(model: nn.Module, ids: set[int]) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if id(weight) in ids}
