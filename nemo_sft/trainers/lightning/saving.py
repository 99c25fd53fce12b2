"""Checks a module's model against its training data, and saves it as a folder that serves as it was trained."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.images.stored import IMAGES_KEY
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.plans import Plan
from nemo_sft.modeling.models import is_sharded, mark_new_tokens, new_token_ids, train_new_tokens
from nemo_sft.modeling.precision import (
    capability_of,
    choose_precision,
    fit_in_bf16,
    frozen_weights,
    slow_precision_warning,
)
from nemo_sft.modeling.quantised import require_trainable
from nemo_sft.modeling.tower_passes import expect_images
from nemo_sft.modeling.towers import has_towers
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.serving.embeddings import has_frozen_embeddings, mark_unlearned_tokens
from nemo_sft.serving.folder import (
    gathered_state,
    has_adapters,
    require_mergeable,
    require_one_kind,
    without_wrappers,
    write_serving_files,
)
from nemo_sft.serving.merging import merged
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.serving.unsharding import merged_from
from nemo_sft.tokenization.loading import TokenizerLike, layers_of, load_tokenizer
from nemo_sft.trainers.tower import TowerSetting, prepare_for_images

_RECORD = "nemo_sft_serving"
_VERSION = 1
_NEW_TOKENS = "nemo_sft_new_token_ids"
# What each training loader of an SFTDataModule gives, and its tokenizer: `fit` may be handed the loader alone.
DATA_OF_LOADER: WeakKeyDictionary[BatchLoader, tuple[TrainingData, Any]] = WeakKeyDictionary()


class SavingModule(LightningModule):
    """The part of `SFTModule` that knows what the model was trained on, and saves the model to match."""

    model: nn.Module
    _tower: TowerSetting
    # The data of the latest training, or else of the checkpoint that was loaded.
    _trained_on: TrainingData | None = None
    _tokenizer: Any = None
    _saved_tokenizer: dict[str, Any] | None = None
    # The settings of that checkpoint's image processor, as JSON.
    _saved_image_settings: str | None = None

    def setup(self, stage: str) -> None:
        """The last chance to add parameters: the data is ready, and the model is not wrapped yet."""
        if stage == "fit":
            require_trainable(self.model)
            self._settle_precision()
        source = self.trainer.fit_loop._data_source
        # An SFTDataModule has seen to this. A subclass may make its own loader's data later in `setup`.
        is_known = not (hasattr(source.instance, "_training_data") or source.instance is self)
        if stage != "fit" or not is_known or not (has_frozen_embeddings(self.model) or has_towers(self.model)):
            return
        if isinstance(loader := source.dataloader(), BatchLoader):
            self._fit_to_data(loader.plan)
            return
        layout = getattr(getattr(loader, "collate_fn", None), "_layout", None)
        dataset, processor = getattr(loader, "dataset", None), getattr(layout, "processor", None)
        has_images = _shows_images(dataset)
        self._tower.apply(self.model, has_images or None)
        expect_images(self.model, processor, sharded=shards_weights(self.trainer), certain=has_images)
        self._train_unlearned_tokens(dataset)

    def _fit_to_data(self, plan: Plan) -> None:
        prepare_for_images(self.model, plan, sharded=shards_weights(self.trainer))
        self._tower.apply(self.model, plan.has_images)
        self._train_unlearned_tokens(plan)

    def _settle_precision(self) -> None:
        """A named model is loaded before the Trainer is known, so its frozen weights get their type only now."""
        trainer, strategy = self.trainer, self.trainer.strategy
        capability = capability_of(strategy.root_device)
        if capability is None or "model" not in getattr(self, "_arguments", ()):
            return
        asked = {"32-true": "no", "bf16-mixed": "bf16", "16-mixed": "fp16"}.get(trainer.precision)
        if asked is None:  # Lightning casts all the weights itself.
            return
        frozen = frozen_weights(self.model)
        sharded = shards_weights(trainer)
        precision = choose_precision(asked, capability, stored_in_bf16=fit_in_bf16(frozen), sharded=sharded)
        for weight in frozen:
            weight.data = weight.data.to(precision.frozen)
        if precision.is_slow and trainer.is_global_zero:
            warnings.warn(slow_precision_warning('Trainer(precision="bf16-mixed")'), stacklevel=2)

    def _train_unlearned_tokens(self, data: object) -> None:
        if has_frozen_embeddings(self.model):
            mark_unlearned_tokens(self.model, data, on_all_ranks=self.trainer.world_size > 1)
            if not is_sharded(self.model):
                train_new_tokens(self.model)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Spawned ranks send back only this, and the process that started them must know which rows they added."""
        state = super().state_dict(*args, **kwargs)
        spawns = self._trainer is not None and isinstance(self._trainer.strategy.launcher, _MultiProcessingLauncher)
        if spawns and not (args or kwargs) and (ids := new_token_ids(self.model)):
            state[_NEW_TOKENS] = torch.tensor(ids)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _NEW_TOKENS in state_dict:
            state_dict = dict(state_dict)
            mark_new_tokens(self.model, state_dict.pop(_NEW_TOKENS).tolist())
            if any("token_adapter" in name for name in state_dict):
                train_new_tokens(self.model)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _check_model_against_data(self) -> None:
        loader = self.trainer.train_dataloader
        if isinstance(loader, BatchLoader) and loader in DATA_OF_LOADER:
            data, self._tokenizer = DATA_OF_LOADER[loader]
            data.require_embeddings(self.model, loader.plan)
        else:
            data = TrainingData.of_dataset(getattr(loader, "dataset", None))
        self._trained_on = data
        data.teach_stops(self.model)
        if self.trainer.is_global_zero:
            data.warn_of_serving(self.model, "save_pretrained()")

    def save_pretrained(
        self, folder: str | os.PathLike, *, tokenizer: TokenizerLike | None = None, merge: bool = False
    ) -> None:
        """Save the weights, the tokenizer, the chat template that was trained and its stop tokens. Call on all ranks.

            trainer.fit(module, datamodule=data)
            module.save_pretrained("chat-model")

        Args:
            folder: A local folder, which the first rank writes.
            tokenizer: By default, the DataModule's; without one, that stored with the model.
            merge: Write a whole model in place of the adapters alone. The model in memory is unchanged.
        """
        folder, model = Path(folder).expanduser(), without_wrappers(self.model)
        if not hasattr(model, "save_pretrained"):
            raise OptionError(f"save_pretrained needs a transformers or PEFT model, not a {type(model).__name__}.")
        data, tokenizer = self._served_data(tokenizer)
        if merge := merge and has_adapters(model):
            require_mergeable(self)
        require_one_kind(folder, model, merge=merge)
        grouped = dist.is_available() and dist.is_initialized()
        writes = dist.get_rank() == 0 if grouped else self._trainer is None or self.trainer.is_global_zero
        state = self._gathered_weights(keep=writes) if is_sharded(self) else None
        if writes:
            if merge:
                model, state = merged(model) if state is None else merged_from(model, state), None
            model.save_pretrained(folder, state_dict=state)
            write_serving_files(folder, model, tokenizer, data)

    def _gathered_weights(self, *, keep: bool) -> dict[str, Tensor]:
        # FSDP must be asked at the top, which is around this module.
        root = self if self._trainer is None else self.trainer.strategy.model
        root = root if hasattr(root, "_fsdp_wrapped_module") else self
        state = gathered_state(root, keep=keep)  # type: ignore[arg-type]
        own = {name.replace("_orig_mod.", ""): value for name, value in state.items() if name.startswith("model.")}
        return {name.removeprefix("model."): value for name, value in own.items()}

    def _served_data(self, given: TokenizerLike | None) -> tuple[TrainingData, Any]:
        data, tokenizer = self._trained_on, self._tokenizer if given is None else load_tokenizer(given)
        # Spawned ranks send back their weights, and nothing else.
        source: Any = self._trainer.datamodule if self._trainer is not None else None  # type: ignore[attr-defined]
        if data is None and hasattr(source, "_training_data"):
            data = source._training_data()
        if tokenizer is None and (tokenizer := getattr(source, "tokenizer", None)) is None and self._saved_tokenizer:
            tokenizer = load_tokenizer(name) if (name := self._saved_tokenizer["name"]) else None
            if _facts_of(tokenizer) != self._saved_tokenizer:
                raise OptionError(
                    "The checkpoint was trained with a tokenizer that was made or changed in memory, so it cannot be "
                    "loaded by name. Make it again, and pass it to save_pretrained as tokenizer=."
                )
            if self._saved_image_settings and (images := getattr(tokenizer, "image_processor", None)):
                trained_with = type(images).from_dict(json.loads(self._saved_image_settings))
                tokenizer.image_processor = trained_with  # type: ignore[union-attr]
        return data or TrainingData({}), tokenizer

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint.get("state_dict", {}).pop(_NEW_TOKENS, None)
        if (data := self._trained_on) is not None:
            tokenizer = _facts_of(self._tokenizer) or self._saved_tokenizer
            images = getattr(self._tokenizer, "image_processor", None)
            needs = [each._asdict() for each in data.needs]
            checkpoint[_RECORD] = {
                "version": _VERSION,
                "needs": needs,
                "highest_id": data.highest_id,
                "tokenizer": tokenizer,
                "image_settings": images.to_json_string() if images else self._saved_image_settings,
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (record := checkpoint.get(_RECORD)) is not None:
            if record["version"] > _VERSION:
                raise SFTDataError("This checkpoint was written by a later release of nemo_sft. Upgrade to load it.")
            needs = list(map(ServingNeeds.from_plain, record["needs"]))
            self._trained_on = TrainingData({"train": needs}, record["highest_id"])
            self._saved_tokenizer, self._saved_image_settings = record["tokenizer"], record.get("image_settings")


def shards_weights(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy)


def _shows_images(dataset: Any) -> bool:
    """Whether a loader's dataset is made of prepared rows with images."""
    if isinstance(dataset, Subset | ConcatDataset):
        return any(map(_shows_images, dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]))
    if isinstance(dataset, list):
        return any(isinstance(row, Mapping) and IMAGES_KEY in row for row in dataset)
    return IMAGES_KEY in (getattr(dataset, "column_names", None) or ())


def _facts_of(tokenizer: Any) -> dict[str, Any] | None:
    """Enough to load a Hugging Face tokenizer again, and to notice that it had been changed."""
    if not hasattr(tokenizer, "save_pretrained"):
        return None
    inner = layers_of(tokenizer)[-1]
    roles = {role: getattr(inner, f"{role}_token_id", None) for role in ("bos", "eos")}
    return {"name": str(getattr(inner, "name_or_path", "")), "size": len(inner), **roles}
