"""Which parts of a model learn from images, and where its adapters stay. Both trainers decide that here."""

import re
from typing import Any

from torch import nn

from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import require_choice
from nemo_sft.loading.plans import Plan
from nemo_sft.modeling.models import remove_fresh_adapters
from nemo_sft.modeling.tower_passes import expect_images
from nemo_sft.modeling.towers import image_parts, thaw


class TowerSetting:
    """A trainer's `train_tower`. `peft_config` describes the adapters that the trainer itself added, if any.

    The model comes with its towers and projectors frozen, which is right for text.
    """

    def __init__(self, train_tower: bool, peft_config: Any = None) -> None:
        require_choice("train_tower", train_tower, (True, False))
        self._train_tower, self._peft_config = train_tower, peft_config
        # Whether the frozen tower has lost the adapters that it was given.
        self.removed_adapters = False

    def apply(self, model: nn.Module, has_images: bool | None = None) -> None:
        """Thaw what is to be trained. `has_images` is about the training data, and None where that is not known."""
        if not (self._train_tower or has_images):
            return
        towers, projectors = image_parts(model)
        if not self._train_tower:
            if self._peft_config is not None and towers:
                self._require_no_target_in_tower(model)
                self.remove_adapters(model)
            thaw(model, projectors.values())
            return
        if has_images is False:
            raise OptionError("train_tower=True needs images, and the training data has none. Leave it out.")
        if not towers:
            raise OptionError("train_tower=True needs a model with a vision tower, and this has none. Leave it out.")
        thaw(model, [*towers.values(), *projectors.values()])
        if not any(weight.requires_grad for weight in towers.values()):
            raise OptionError(
                "train_tower=True, but the tower came frozen, or no adapter is on it. Thaw it, give LoRA "
                'target_modules="all-linear", or leave out train_tower.'
            )

    def remove_adapters(self, model: nn.Module) -> None:
        """Frozen adapters would only cost time, and some servers refuse any that are on a tower."""
        if self._peft_config is not None and not self._train_tower:
            remove_fresh_adapters(model, image_parts(model).towers.values())
            self.removed_adapters = True

    def _require_no_target_in_tower(self, model: Any) -> None:
        """A target that names nothing but layers of the tower asks for it to be trained."""
        in_tower = {id(weight) for weight in image_parts(model).towers.values()}
        layers = {
            name: ids <= in_tower
            for name, module in model.get_base_model().named_modules()
            if (ids := {id(weight) for weight in module.parameters()})
        }
        targets = getattr(self._peft_config, "target_modules", None) or ()
        patterns = {targets: targets} if isinstance(targets, str) else {}
        for name in (*(() if patterns else targets), *(getattr(self._peft_config, "modules_to_save", None) or ())):
            patterns[name] = rf"(.*\.)?{re.escape(name)}"
        for target, pattern in sorted(patterns.items()):
            if {is_tower for name, is_tower in layers.items() if re.fullmatch(pattern, name)} == {True}:
                raise OptionError(
                    f"The adapters' target {target!r} names only layers of the vision tower, which is frozen. Pass "
                    "train_tower=True, or leave that target out."
                )


def prepare_for_images(holder: nn.Module, plan: Plan, *, sharded: bool) -> None:
    """Keep the ranks in step through batches without an image, if the plan may give others with one."""
    if plan.has_images is not False:
        expect_images(holder, plan.layout.processor, sharded=sharded, certain=bool(plan.has_images))
