"""What a Trainer must do to shard and write all of a model's weights, and to read back those that were renamed."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import Trainer

from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.models import core_model, is_sharded, token_layers
from nemo_sft.modeling.towers import are_of_text_alone, has_towers, media_parts, towers_thawed
from nemo_sft.serving.folder import gathered_state, has_adapters, require_mergeable
from nemo_sft.serving.merging import merged
from nemo_sft.serving.unsharding import merged_from


class ReloadingTrainer(Trainer):
    """The part of `PackedTrainer` that keeps towers frozen, and saves and loads all of a model's weights."""

    model: Any
    # Loads the model anew, as its language model alone. None unless it was given by name.
    _load_text_alone: Callable[[], Any] | None = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with towers_thawed(self.model):
            return super().create_optimizer(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._uses_fsdp2 and not is_sharded(model) and (layers := _tied_layers_with_rows(model)):
            if self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
                raise OptionError(
                    "The adapters train some tokens' rows of this model's tied embeddings, which Accelerate cannot "
                    "tie again after cpu_ram_efficient_loading. Turn that off in the FSDP configuration."
                )
            _show_tie(model, layers)
        return super()._wrap_model(model, *args, **kwargs)

    @property
    def _uses_fsdp2(self) -> bool:
        return getattr(self.accelerator, "is_fsdp2", False)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Tied layers hold their trained rows under two names, and FSDP2 cannot load a whole state with the second."""
        with ExitStack() as hooks:
            if self._uses_fsdp2 and self._gathers_to_save():
                hooks.enter_context(self.model.register_state_dict_post_hook(_name_rows_once))
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_weights(self, folder: Path, *, merge: bool, is_checkpoint: bool) -> Any:
        """Every rank must call. Returns the model that was written, on the ranks that write."""
        model, writes = self.accelerator.unwrap_model(self.model, keep_torch_compile=False), self.args.should_save
        if merge := merge and has_adapters(model):
            require_mergeable(self.model)
        # A checkpoint has the engine's own files.
        gathers = is_sharded(self.model) and (merge or not (is_checkpoint or self._gathers_to_save()))
        state = gathered_state(getattr(self.model, "_orig_mod", self.model), keep=writes) if gathers else None
        # FSDP gives the weights to the first rank alone, even with save_on_each_node.
        writes = writes and state != {}
        if merge and writes:
            model = merged(model) if state is None else merged_from(model, state)
            model.save_pretrained(folder)
        elif state is not None and writes:
            self._save(str(folder), state_dict=state)
        elif not merge and state is None:
            # As an internal call, it pushes nothing before the folder is whole.
            super().save_model(str(folder), _internal_call=True)
        return model

    def _gathers_to_save(self) -> bool:
        """Whether Trainer itself would write a sharded model's weights. With the engines' defaults it writes none."""
        if self.is_fsdp_enabled:
            return "FULL_STATE_DICT" in str(self.accelerator.state.fsdp_plugin.state_dict_type)
        if not self.is_deepspeed_enabled:
            return True
        engine = self.deepspeed
        return engine is not None and (has_adapters(self.model) or engine.zero_gather_16bit_weights_on_model_save())

    def _take_architecture_of(self, checkpoint: Path) -> None:
        """A run that began on the language model alone goes on with that."""
        if not (has_towers(self.model) and _is_of_text_alone(checkpoint, self.model)):
            return
        if self._load_text_alone is None or self.optimizer is not None:
            raise OptionError(
                f"{checkpoint} is of the language model alone, and this model has its towers too. Load the model with "
                "AutoModelForCausalLM, and pass that."
            )
        self.model = self.model_wrapped = self._load_text_alone()
        if self.place_model_on_device and not hasattr(self.model, "hf_quantizer"):
            self._move_model_to_device(self.model, self.args.device)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        frozen = [weight for part in media_parts(self.model) for weight in part.values() if not weight.requires_grad]
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._load_renamed_weights(Path(resume_from_checkpoint))
        for weight in frozen:  # PEFT thaws all of an adapter that it loads.
            weight.requires_grad_(False)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_renamed_weights(Path(self.state.best_model_checkpoint))

    def _load_renamed_weights(self, checkpoint: Path) -> None:
        """`save_pretrained` names weights as the model's first release did, and Trainer passes over unknown names."""
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # Both load files of their own.
            return
        model: Any = core_model(self.model)
        if _weight_names(checkpoint, "model") <= model.state_dict().keys() or not hasattr(model, "from_pretrained"):
            return
        saved = type(model).from_pretrained(checkpoint, dtype=model.dtype, trust_remote_code=False)
        model.load_state_dict(saved.state_dict())


def _tied_layers_with_rows(model: nn.Module) -> list[Any]:
    """The input embeddings and the head, if they are tied and the adapters train some tokens' rows in them."""
    layers = [layer for layer in token_layers(model).values() if hasattr(layer, "token_adapter")]
    weights = [layer.token_adapter.get_base_layer().weight for layer in layers]
    return layers if len(weights) == 2 and weights[0] is weights[1] else []


def _name_rows_once(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    first_names = dict(model.named_parameters())
    for name in [name for name in state if "trainable_tokens_delta" in name and name not in first_names]:
        del state[name]


def _show_tie(model: nn.Module, layers: list[Any]) -> None:
    """Until the model first runs, let these layers have the same `weight`.

    Accelerate shards them together only then, and FSDP2 fails otherwise. PEFT makes that attribute anew at each access.
    """

    def restore(*_: Any) -> None:
        hook.remove()
        for layer in layers:
            vars(layer).pop("weight", None)

    hook = model.register_forward_pre_hook(restore, prepend=True)
    for layer in layers:
        vars(layer)["weight"] = layer.token_adapter.get_base_layer().weight


def _is_of_text_alone(checkpoint: Path, model: nn.Module) -> bool:
    if (config := checkpoint / "config.json").exists():
        whole: Any = core_model(model)
        saved = json.loads(config.read_text("utf-8"))
        return "text_config" not in saved and saved.get("model_type") != whole.config.model_type
    return are_of_text_alone(_weight_names(checkpoint, "adapter_model"), model)


def _weight_names(checkpoint: Path, stem: str) -> set[str]:
    names: set[str] = set()
    for file in checkpoint.glob(f"{stem}*.safetensors"):
        with safe_open(file, "pt") as weights:
            names.update(weights.keys())
    return names
